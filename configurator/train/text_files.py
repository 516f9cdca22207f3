"""The documents of a text or JSONL file of any size, as people's editors save them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from configurator.chats.records import is_jsonl
from configurator.errors import InputError
from configurator.fields import NOT_TEXT
from configurator.files.encoding import encoding_of

# Megatron shuffles and holds out whole documents, so a long text is handed to it in pieces.
PIECE_CHARACTERS = 2**14
# Unmarked UTF-16 shows by the zero bytes of its ASCII, which more Chinese text would drown.
_SAMPLE_BYTES = 64


class Piece(NamedTuple):
    text: str
    ends_document: bool


def read_pieces(path: Path) -> Iterator[Piece]:
    """Yield a file's text. Each line of a JSONL file is a document, and a text file is one."""
    with path.open("rb") as raw:
        encoding = encoding_of(raw.read(_SAMPLE_BYTES))
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            yield from _records(path, file) if is_jsonl(path) else _pieces(path, file)
    except UnicodeError:
        raise InputError(f"{path} breaks off or changes its encoding. Save it as UTF-8.") from None


def _check_is_text(path: Path, text: str, first_line: int) -> None:
    if found := NOT_TEXT.search(text):  # undecodable bytes are read as surrogates
        line = first_line + text.count("\n", 0, found.start())
        raise InputError(f"{path}: line {line} is not UTF-8 text. Unpack it, or save it as UTF-8.")


def _pieces(path: Path, file: TextIO) -> Iterator[Piece]:
    line, text = 1, file.read(PIECE_CHARACTERS).lstrip("\ufeff")
    while more := file.read(PIECE_CHARACTERS - len(text) or 1):
        text += more
        if len(text) > PIECE_CHARACTERS:
            _check_is_text(path, text, line)
            half = PIECE_CHARACTERS // 2
            cuts = (text.rfind("\n", half, -1) + 1, text.rfind(" ", half), PIECE_CHARACTERS)
            cut = next(cut for cut in cuts if cut > 0)
            yield Piece(text[:cut], ends_document=False)
            line, text = line + text.count("\n", 0, cut), text[cut:]
    _check_is_text(path, text, line)
    if text.strip():
        yield Piece(text.rstrip("\x1a"), ends_document=True)  # DOS editors end with Ctrl-Z


def _records(path: Path, file: TextIO) -> Iterator[Piece]:
    advice = 'Write one object a line, such as {"text": "..."}.'
    for number, line in enumerate(file, 1):
        # Files that were joined end to end have a byte order mark in the middle.
        if not (line := line.strip().strip("\ufeff\x1a")):
            continue
        _check_is_text(path, line, number)
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "too large or too deep")
            raise InputError(f"{path}: line {number} is not JSON ({problem}). {advice}") from None
        text = record.get("text") if isinstance(record, dict) else None
        if not isinstance(text, str):
            raise InputError(f'{path}: line {number} has no string under "text". {advice}')
        if text.strip():
            # Scraped text holds halves of surrogate pairs, which tokenizers refuse.
            yield Piece(NOT_TEXT.sub("\ufffd", text), ends_document=True)
