"""The files that a recipe's data names, and the checks on them that need no torch."""

import struct
from pathlib import Path

from configurator.chats.checks import check_chat_data
from configurator.errors import InputError
from configurator.files.reading import user_path
from configurator.recipes.schema import Recipe

# The format of _IndexWriter in megatron/core/datasets/indexed_dataset.py.
_HEADER = struct.Struct("<9sQBQQ")
_TOKEN_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 8: 2}  # by type code; 6 and 7 are floats
_REMAKE = "Copy it again, or make it anew with Megatron's tools/preprocess_data.py."


def check_data(recipe: Recipe) -> None:
    """Refuse what can be seen to be wrong without reading the data through."""
    _check_room_for_objective(recipe)
    check_chat_data(recipe)
    training = recipe.training
    for source in training.data:
        try:
            if prefix := indexed_prefix(source.path):
                _check_indexed(prefix)
            else:
                _check_text(user_path(source.path))
        except OSError as error:
            raise InputError(
                f"Cannot read the data {error.filename or source.path}: {error.strerror}. "
                "Name a text file, a JSONL file, or a .bin and .idx pair that can be read."
            ) from None
        if not training.tokenizer and not (prefix and recipe.model.architecture == "decoder"):
            reason = "masking needs the special tokens" if prefix else "it is text"
            raise InputError(
                f"{source.path} needs a tokenizer, since {reason}. "
                "Set training.tokenizer to a Hugging Face name or folder."
            )


def indexed_prefix(given: str) -> str | None:
    """Return the path without .bin or .idx, or None if it names no such pair."""
    path = user_path(given)
    if path.suffix in (".bin", ".idx") and not Path(f"{path}.idx").exists():
        return str(path.with_suffix(""))
    paired = any(Path(f"{path}{suffix}").exists() for suffix in (".bin", ".idx"))
    return str(path) if paired and not path.is_file() else None


def _check_room_for_objective(recipe: Recipe) -> None:
    model, training = recipe.model, recipe.training
    if training.is_on_chats and training.seq < 2:
        raise InputError("seq=1 leaves no room for a question and its answer. Raise it.")
    if model.architecture == "decoder":
        return
    for key, value, least in (
        ("seq", training.seq, 5),
        ("decoder_seq", training.decoder_seq, 3),
        ("model.vocab", model.vocab, 8),
    ):
        if value is not None and value < least:
            raise InputError(
                f"{key}={value} leaves no room beside the special tokens. Raise it to {least}."
            )


def _check_text(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"The data {path} is not a plain file. Name each file that it holds.")
    with path.open("rb") as file:
        if not file.read(1):
            raise InputError(f"The data {path} is empty. Name a file that holds text.")


def _check_indexed(prefix: str) -> None:
    index, tokens = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
    with index.open("rb") as file, tokens.open("rb"):
        header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        magic, version, code, sequences, boundaries = _HEADER.unpack(header)
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _TOKEN_BYTES:
            raise InputError(f"{index} is not a Megatron index of token ids. {_REMAKE}")
        if index.stat().st_size < _HEADER.size + 12 * sequences + 8 * boundaries:
            raise InputError(f"{index} is truncated. {_REMAKE}")

        def last(stop: int, size: int) -> int:
            file.seek(_HEADER.size + stop - size)
            return int.from_bytes(file.read(size), "little")

        needed = sequences and last(12 * sequences, 8) + last(4 * sequences, 4) * _TOKEN_BYTES[code]
        if not needed:
            raise InputError(f"{index} lists no tokens. {_REMAKE}")
        if last(12 * sequences + 8 * boundaries, 8) != sequences:
            raise InputError(f"{index} does not end its last document. {_REMAKE}")
    if (size := tokens.stat().st_size) < needed:
        raise InputError(f"{tokens} is truncated: it has {size:,} of {needed:,} bytes. {_REMAKE}")
