"""The tensors that a folder's safetensors files hold, read from their headers alone."""

import json
from pathlib import Path
from typing import NamedTuple

from configurator.errors import InputError
from configurator.files.reading import read_text

FETCH = "Download the weights again."
_MAX_INDEX_BYTES = 100 * 2**20  # safetensors' own limit on a header


class Stored(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def stored_tensors(path: Path, folder: Path) -> list[Stored]:
    """List the tensors of `path`, which is `folder` or a file in it, and of its other shards."""
    return [tensor for file in _weight_files(path, folder) for tensor in _read_header(file)]


def _weight_files(path: Path, folder: Path) -> list[Path]:
    index, whole = folder / "model.safetensors.index.json", folder / "model.safetensors"
    if path.is_dir() and whole.exists():
        return [whole]
    if index.exists() and (path.is_dir() or path.suffix == ".safetensors"):
        try:
            names = json.loads(read_text(index, _MAX_INDEX_BYTES))["weight_map"].values()
            shards = sorted({folder / name for name in names})
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f"{index} holds no weight_map that can be read. {FETCH}") from None
        if path.is_dir() or path in shards:
            return shards
    if path.suffix == ".safetensors" and path.is_file():
        return [path]
    pickles = (".bin", ".pt", ".pth")
    if any(file.suffix in pickles for file in (folder.iterdir() if path.is_dir() else [path])):
        raise InputError(
            f"{path} has only pickled weights, and loading a pickle can run code. Download "
            "model.safetensors, or write it with transformers' save_pretrained."
        )
    raise InputError(f"{path} has no weights. Name a folder with model.safetensors or its shards.")


def _read_header(file: Path) -> list[Stored]:
    try:
        size = file.stat().st_size
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length) if length < _MAX_INDEX_BYTES else b"")
        tensors = {name: entry for name, entry in header.items() if name != "__metadata__"}
        needed = 8 + length + max(entry["data_offsets"][1] for entry in tensors.values())
        stored = [Stored(file, name, tuple(x["shape"]), x["dtype"]) for name, x in tensors.items()]
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}. {FETCH}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(
            f"{file} is truncated or no safetensors file; perhaps a Git LFS pointer. {FETCH}"
        ) from None
    if size != needed:
        fault = "truncated" if size < needed else "damaged"
        raise InputError(f"{file} is {fault}: it has {size:,} bytes, not {needed:,}. {FETCH}")
    return stored
