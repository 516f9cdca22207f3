"""What a launch file says, apart from its comments and spacing, and how two of them differ."""

import contextlib
import difflib
import io
import itertools
import json
import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from configurator.errors import InputError, shown
from configurator.files.reading import MAX_FILE_BYTES, read_text
from configurator.secrets import may_hold_secret, may_name_secret

# Quoted text and escapes, which stay; or else a comment, as the shell and YAML have them.
_QUOTED_OR_COMMENT = re.compile(
    r"""(\$'(?:\\.|[^'\\])*'|'[^']*'|"(?:\\.|[^"\\])*"|\\.)|(?<!\S)#.*"""
)
# What a line sets, as in `--lr 0.1`, `export A=1`, `#SBATCH --nodes=2` and `lr: 0.1`.
_SETTING = re.compile(r"\s*(?:export |#SBATCH |- )?[^\s=:]*")
_MOST_LINES_COMPARED = 5000  # finding the smallest difference takes quadratic time
_MOST_LINES_SHOWN = 8
_MOST_BUNDLED_FILES = 5000


def text_or_empty(path: Path) -> str:
    try:
        return read_text(path) if path.is_file() else ""
    except (InputError, OSError):
        return ""


def bundled_texts(source: Path | bytes) -> dict[str, str]:
    """Read the files at the top of a SageMaker bundle, without the copies of our own code."""
    texts = {}
    with contextlib.suppress(OSError, EOFError, tarfile.TarError, zlib.error):
        stream = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
        with stream, tarfile.open(fileobj=stream, mode="r|gz") as archive:
            for member in itertools.islice(archive, _MOST_BUNDLED_FILES):
                is_wanted = "/" not in member.name and not member.name.endswith(".py")
                if is_wanted and member.isfile() and (file := archive.extractfile(member)):
                    texts[member.name] = file.read(MAX_FILE_BYTES).decode(errors="replace")
    return texts


def has_megatron_flags(text: str) -> bool:
    return any(line.startswith("--num-attention-heads ") for line in statements(text))


def statements(text: str) -> list[str]:
    """Return the lines of a script or of YAML that have an effect, or the values of JSON."""
    try:
        return list(_values(json.loads(text), ""))
    except (ValueError, RecursionError):
        lines = (_without_comment(line).rstrip() for line in text.split("\n"))
    is_script = text.startswith("#!")  # its indentation means nothing
    return [line.lstrip() if is_script else line for line in lines if line]


def _without_comment(line: str) -> str:
    is_directive = line.startswith("#SBATCH")
    return line[:is_directive] + _QUOTED_OR_COMMENT.sub(lambda x: x[1] or "", line[is_directive:])


def _values(document: Any, path: str) -> Iterator[str]:
    if isinstance(document, dict) and document:
        for key in sorted(document):
            yield from _values(document[key], f"{path}.{key}" if path else key)
    elif isinstance(document, list) and any(isinstance(item, dict) for item in document):
        for number, item in enumerate(document):
            yield from _values(item, f"{path}[{number}]")
    else:
        yield f"{path}: {json.dumps(document)}"


def differences(found_text: str, expected_text: str) -> list[str]:
    """Describe the lines that differ, each in words that follow "it".

    Changed values come first, since a file of another release also has or lacks whole lines.
    """
    found, expected = statements(found_text), statements(expected_text)
    if found == expected:
        return []
    found, expected = found[:_MOST_LINES_COMPARED], expected[:_MOST_LINES_COMPARED]
    changed, others = [], []
    for tag, a, b, c, d in difflib.SequenceMatcher(None, found, expected, False).get_opcodes():
        if tag == "equal":
            continue
        lacking = expected[c:d]
        settings = list(map(_setting_of, lacking))
        for line in found[a:b]:
            if (setting := _setting_of(line)) in settings:
                wanted = lacking.pop(settings.index(setting))
                settings.remove(setting)
                changed.append(f"has {_quoted(line)} where the recipe leads to {_quoted(wanted)}")
            else:
                others.append(f"also has {_quoted(line)}")
        others += [f"lacks {_quoted(line)}" for line in lacking]
    lines = [*changed, *others] or ["differs near its end"]
    if len(lines) > _MOST_LINES_SHOWN + 1:
        lines[_MOST_LINES_SHOWN:] = [f"differs in {len(lines) - _MOST_LINES_SHOWN} more lines"]
    return lines


def _setting_of(line: str) -> str:
    return match[0] if (match := _SETTING.match(line)) else line


def _quoted(line: str) -> str:
    names = re.findall(r"([\w-]{1,100})[=: ]", line[:4096])
    if may_hold_secret(line) or any(map(may_name_secret, names)):
        return "a line that may hold a secret"
    return f"`{shown(line.strip(), 120)}`"
