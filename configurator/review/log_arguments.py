"""The block of arguments that Megatron prints when it starts."""

import ast
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from configurator.errors import InputError, shown
from configurator.files.log_text import log_decoder, plain_text
from configurator.shell.launch_line import Launched

MAX_SEARCHED_BYTES = 2**26  # NCCL's debug lines from thousands of ranks can come first
_PIECE_BYTES = 2**20  # a block has under 100 KiB, which leaves room for other ranks' lines
_HEAD_LETTERS = 2**16
_MAX_LINE_LETTERS = 20_000

# `  name ...... value`, after any prefix. Name and dots fill 48 columns, so long names have none.
_ROW = re.compile(r"(?<![^\s:\]|])(?:([a-zA-Z_]\w{0,46}) \.+|([a-z]\w{47,99}) )(?: (.*))?$")
_LANDMARK = re.compile(r"\bnum_layers \.{3}")
START, END = "- arguments -", "- end of arguments -"
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,30})(\.\d+)?(e[-+]?\d+)?")


def pieces_of(path: Path) -> Iterator[str]:
    """Yield the start of a file of any size and encoding, as text."""
    try:
        if path.exists() and not path.is_file():  # a pipe would block
            raise InputError(f"{shown(path, 200)}: is not a plain file. Give a script or a log.")
        with path.open("rb") as stream:
            piece = stream.read(_PIECE_BYTES)
            decoder = log_decoder(piece)
            while piece and stream.tell() <= MAX_SEARCHED_BYTES:
                yield plain_text(decoder.decode(piece))
                piece = stream.read(_PIECE_BYTES)
    except OSError as error:
        raise InputError(f"{shown(path, 200)}: cannot be read: {error.strerror}.") from None


def head_of(path: Path) -> str:
    return next(pieces_of(path), "")[:_HEAD_LETTERS]


def _block_in(path: Path) -> str:
    """Return the text around the first block of arguments, or nothing if there is none."""
    pieces, before = pieces_of(path), ""
    for text in pieces:
        if "num_layers ..." in before[-100:] + text:
            return plain_text(before + text + next(pieces, ""))  # for a colour cut in two
        before = text
    return ""


def _value_of(text: str) -> Any:
    """Parse a value as str() printed it: text has no quotes, and enums have their class."""
    if text in ("None", "True", "False"):
        return {"None": None, "True": True, "False": False}[text]
    if number := _NUMBER.fullmatch(text):
        return float(text) if any(number.groups()) else int(text)
    if text.startswith(("[", "(", "{")):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                value = ast.literal_eval(text)
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return text
        if isinstance(value, list | tuple):
            return list(value)
    return text


def read_log(path: Path) -> Launched | None:
    """Return the arguments in a log, or None if the file has no block of them."""
    return read_block(_block_in(path))


def read_block(text: str) -> Launched | None:
    """Return the first block of arguments in a text, or None if it has none."""
    landmark = _LANDMARK.search(text)
    if not landmark:
        return None
    start, end = text.rfind(START, 0, landmark.start()), text.find(END, landmark.end())
    logged: dict[str, Any] = {}
    for line in text[max(start, 0) : end if end > 0 else None].splitlines():
        if len(line) <= _MAX_LINE_LETTERS and (row := _ROW.search(line.rstrip())):
            logged.setdefault(row[1] or row[2], _value_of(row[3] or ""))
    if not logged:
        return None
    notes = []
    if end < 0 <= start:
        notes.append("The block of arguments is cut short, so its last values are missing.")
    elif START in text[end + len(END) :]:
        notes.append("The log has several blocks of arguments, and the first was read.")
    world_size = logged.get("world_size")
    gpus = world_size if type(world_size) is int and world_size > 0 else None
    return Launched("log", logged=logged, gpus=gpus, notes=tuple(notes))
