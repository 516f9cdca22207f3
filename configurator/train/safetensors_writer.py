"""Sharded safetensors, written a tensor or an expert's slice at a time.

The library's writer needs a whole file's tensors in memory. The format needs only their shapes:
a file is the length of a JSON header, the header, and the values in row order.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

SHARD_BYTES = 5 * 10**9  # a larger tensor gets a file of its own
INDEX_FILE = "model.safetensors.index.json"
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ALIGNMENT_BYTES = 8


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class ShardWriter:
    """Writes the headers and the index at once, and then takes the values in any order."""

    def __init__(self, folder: Path, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        self._starts: dict[str, tuple[Path, int]] = {}
        self._missing_bytes = {name: entry.nbytes for name, entry in entries.items()}
        shards = _shards_of(entries)
        for number, names in enumerate(shards, 1):
            place = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
            self._write_header(folder / f"model{place}.safetensors", names)
        index = {
            "metadata": {"total_size": sum(self._missing_bytes.values())},
            "weight_map": {name: self._starts[name][0].name for name in sorted(entries)},
        }
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")

    def _write_header(self, file: Path, names: list[str]) -> None:
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        # With the widest first, each tensor starts at a multiple of its values' size.
        for name in sorted(names, key=lambda x: -self._entries[x].dtype.itemsize):
            entry = self._entries[name]
            offsets = [end, end := end + entry.nbytes]
            dtype = _DTYPE_NAMES[entry.dtype]
            header[name] = {"dtype": dtype, "shape": entry.shape, "data_offsets": offsets}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _ALIGNMENT_BYTES)
        start = file.write_bytes(len(text).to_bytes(8, "little") + text)
        self._starts |= {name: (file, start + header[name]["data_offsets"][0]) for name in names}

    def write(self, name: str, tensor: torch.Tensor, at: int | None = None) -> None:
        """Write a tensor, or its slice `at` on the first axis."""
        entry, (file, start) = self._entries[name], self._starts[name]
        expected = entry if at is None else entry._replace(shape=entry.shape[1:])
        if (tuple(tensor.shape), tensor.dtype) != expected:
            raise ValueError(f"{name} is {tuple(tensor.shape)} of {tensor.dtype}, not {expected}")
        with file.open("r+b") as stream:
            stream.seek(start + (at or 0) * tensor.nbytes)
            stream.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        self._missing_bytes[name] -= tensor.nbytes

    def require_complete(self) -> None:
        """Raise if a tensor was left out, which would otherwise read as zeros."""
        if names := [name for name, count in self._missing_bytes.items() if count]:
            raise ValueError(f"{names[0]} was not written exactly once")


def _shards_of(entries: Mapping[str, Entry]) -> list[list[str]]:
    shards: list[list[str]] = []
    room_bytes = -1
    for name, entry in entries.items():
        if entry.nbytes > room_bytes:
            shards.append([])
            room_bytes = SHARD_BYTES
        shards[-1].append(name)
        room_bytes -= entry.nbytes
    return shards
