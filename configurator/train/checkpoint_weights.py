"""A checkpoint's weights, one layer's or expert's tensor at a time, whatever layout saved them."""

import itertools
import re
from pathlib import Path

import torch

from configurator.errors import InputError, shown
from configurator.train.checkpoint_keys import map_key, stacked_axes
from configurator.train.stored_tensors import Box, StoredTensors

_NO_WEIGHT = re.compile(r"(^|\.)optimizer\.|_extra_state")


class CheckpointWeights:
    """Reads a checkpoint's weights by their keys in the weight map, never the optimizer's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self._stored = StoredTensors(folder)
        except Exception as error:  # a pickle can fail in any way
            raise self._damaged(error) from error
        self.places = {
            map_key(key, index): (key, index)
            for key, tensor in self._stored.tensors.items()
            if not _NO_WEIGHT.search(key)
            for index in itertools.product(*map(range, tensor.size[: stacked_axes(key)]))
        }
        self._require_files()

    def _require_files(self) -> None:
        keys, needed_bytes = {key for key, _ in self.places.values()}, dict[str, int]()
        for entry, place in self._stored.index.storage_data.items():
            if entry.fqn in keys:
                end, name = place.offset + place.length, place.relative_path
                needed_bytes[name] = max(needed_bytes.get(name, 0), end)
        for name, needed in needed_bytes.items():
            if not (self.folder / name).is_file():
                raise InputError(
                    f"{self.folder} lacks {name}. If each node saved to a disk of its own, copy "
                    "all their files into one folder. Otherwise name an earlier checkpoint."
                )
            if (self.folder / name).stat().st_size < needed:
                raise self._damaged(f"{name} ends too early")

    def dtype(self, name: str) -> torch.dtype:
        return self._stored.dtype(self.places[name][0])

    def read(self, name: str) -> torch.Tensor:
        key, index = self.places[name]
        whole_shape = tuple(self._stored.tensors[key].size)
        tensor = torch.empty(whole_shape[len(index) :], dtype=self.dtype(name))
        offset, data = (*index, *[0] * tensor.ndim), tensor[(None,) * len(index)]
        try:
            self._stored.read_into(Box(key, whole_shape, offset, data))
        except (OSError, RuntimeError, ValueError) as error:
            raise self._damaged(error) from error
        return tensor

    def _damaged(self, cause: object) -> InputError:
        return InputError(
            f"{self.folder} cannot be read; it may be damaged ({shown(cause, 200)}). Copy it "
            "again, or name an earlier checkpoint."
        )
