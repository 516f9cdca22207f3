"""Reads a log of any size or encoding as lines of plain text."""

import re
from pathlib import Path

from configurator.files.log_text import log_decoder, plain_text

END_BYTES = 2**24  # of a larger log, this much is read from each end
END_LINES = 100_000  # likewise

# torchrun's [default0]: and [rank0]:, Open MPI's [1,0]<stdout>:, srun --label's 0:
RANK_PREFIX = re.compile(r"(?: *(?:\[(?:rank|default) ?\d+\]:?|\[\d+,\d+\]<std\w+>:|\d+: ))*")


def lines_of(file: Path) -> list[str]:
    """Return a log's lines, or none if it cannot be read. The last is empty unless it was cut."""
    try:
        if not file.is_file():  # a pipe would block
            return []
        with file.open("rb") as stream:
            size = file.stat().st_size
            head = stream.read(END_BYTES if size > 2 * END_BYTES else size)
            decoder = log_decoder(head)
            text = decoder.decode(head)
            if size > 2 * END_BYTES:
                stream.seek((size - END_BYTES) // 4 * 4)  # between two units of UTF-16 or UTF-32
                tail = decoder.decode(stream.read(END_BYTES + 3))
                whole_until = max(text.rfind("\n"), text.rfind("\r")) + 1
                text = text[:whole_until] + re.sub(r"\A[^\r\n]*(?=[\r\n])", "", tail)
    except OSError:
        return []
    *head_lines, rest = plain_text(text).split("\n", END_LINES)
    return head_lines + rest.rsplit("\n", END_LINES)[-END_LINES:]


def split_rank(line: str) -> tuple[str, str]:
    prefix = RANK_PREFIX.match(line)
    end = prefix.end() if prefix else 0
    return line[:end].strip(), line[end:]
