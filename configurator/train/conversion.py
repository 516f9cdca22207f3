"""Converts a checkpoint to a Hugging Face folder, holding only a few matrices at a time."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open

from configurator.errors import InputError, named_in, shown
from configurator.files.atomic_folders import whole_folder
from configurator.files.checkpoint_folders import Checkpoint
from configurator.huggingface.export import Export, plan_export
from configurator.huggingface.weight_files import check_weights
from configurator.huggingface.weight_headers import Stored, stored_tensors
from configurator.huggingface.weight_map import WORDS_KEY, Part
from configurator.huggingface.weight_names import short_name
from configurator.report.progress import bytes_display
from configurator.train.checkpoint_weights import CheckpointWeights
from configurator.train.huggingface_export import stored_parts, trained_model
from configurator.train.model_files import model_files, tokenizer_for
from configurator.train.model_origin import (
    MODEL_FILES,
    Origin,
    lost_init,
    origin_of,
    read_origin,
    write_files,
)
from configurator.train.safetensors_writer import DTYPES, Entry, ShardWriter

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Conversion:
    """Works out what to write, and refuses what it cannot, before any weight is read."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        init: Path | None = None,  # where the folder that the run began from is now
        tokenizer: str | None = None,  # None: the run's; empty: none
        precision: str | None = None,
    ) -> None:
        self._precision = PRECISIONS[precision] if precision else None
        self._origin = read_origin(init) if init else origin_of(checkpoint)
        self._originals = _tensors_at_hand(self._origin)
        if init and self._originals:
            check_weights(init, checkpoint.recipe.model)
        self.warnings: list[str] = []
        with named_in(checkpoint.folder):
            self._export = self._planned(checkpoint)
        self._weights = CheckpointWeights(checkpoint.folder)
        self._require_same_weights()
        self._tokenizer = tokenizer_for(checkpoint, self._origin, tokenizer, init)
        if self._origin is None and (lost := lost_init(checkpoint)):
            self.warnings.append(
                f"The run began from {shown(lost, 200)}, which leads to no Hugging Face folder "
                "now, so config.json is made from the recipe alone. If there was one, add init= "
                "with its place, to keep its model type and generation config."
            )
        launch = checkpoint.recipe.launch
        if launch.engine == "megatron-lm" and launch.extra_args:
            self.warnings.append("config.json follows the recipe, but not the job's extra_args.")
        if self._tokenizer is None and tokenizer is None:
            self.warnings.append(
                "The run names no tokenizer, so the folder has none. Add tokenizer= with the one "
                "that made its data."
            )

    @property
    def model_type(self) -> str:
        return str(self._export.config["model_type"])

    def _planned(self, checkpoint: Checkpoint) -> Export:
        (model, notes), origin = trained_model(checkpoint.recipe), self._origin
        shapes = {x.name: x.shape for x in origin.tensors} if origin else {}
        export = plan_export(model, origin and origin.config, shapes)
        if origin and export.carried and not self._originals:
            self.warnings.append(
                f"{origin.folder} no longer holds the weights that the run began from, so those "
                f"that it did not train are left out, such as {min(export.carried)}. Add init= "
                "with that folder's place now to keep them."
            )
            export = plan_export(model, origin.config, {})
        self.warnings += [*notes, *export.notes]
        return export

    def _require_same_weights(self) -> None:
        saved, export = self._weights.places, self._export
        faults = [f"it lacks {key}" for key in export.keys if key not in saved]
        faults += [f"it also has {x}" for x in saved if not (export.takes(x) or export.omits(x))]
        if faults:
            raise InputError(
                f"{self._weights.folder} does not hold the model of its recipe: {faults[0]}. "
                "Use the recipe that it was trained with."
            )

    def _original(self, name: str) -> torch.Tensor | None:
        return _values_of(self._originals[name]) if name in self._originals else None

    def _parts(self) -> Iterator[tuple[Part, torch.Tensor]]:
        return stored_parts(self._export, self._weights.read, self._original)

    def _entries(self) -> dict[str, Entry]:
        """Return each tensor's shape and type. Only a `precision` that was asked for rounds."""
        export, dtypes = self._export, self._exact_dtypes()
        stored = {short_name(x.name): x.dtype for x in self._origin.tensors} if self._origin else {}
        before = {x: DTYPES[stored[short_name(x)]] for x in dtypes if short_name(x) in stored}
        main = self._main_name
        if main not in before:  # the model has become one of another type
            before = {}
        if self._precision:
            # Makers keep a few sensitive tensors wider than the rest.
            wide = {x for x in before if before[x].itemsize > before[main].itemsize}
            dtypes |= dict.fromkeys(dtypes.keys() - wide - {*export.fp32_names}, self._precision)
        elif before and before[main].itemsize <= dtypes[main].itemsize:
            dtypes |= before if self._fits(before, dtypes) else {}
        entries = {name: Entry(shape, dtypes[name]) for name, shape in export.shapes.items()}
        carried = (self._originals[name] for name in export.carried)
        return entries | {x.name: Entry(x.shape, DTYPES[x.dtype]) for x in carried}

    @property
    def _main_name(self) -> str:
        """The embedding's name. Its dtype is taken as the model's."""
        return self._export.weights[WORDS_KEY].parts[0].name

    def _exact_dtypes(self) -> dict[str, torch.dtype]:
        """Return the checkpoint's types, but fp32 where adding an offset would round."""
        copies = {part.name: self._weights.dtype(key) for part, key in self._export.copies.items()}
        return copies | {
            part.name: torch.float32 if weight.offset else self._weights.dtype(key)
            for key, weight in self._export.weights.items()
            for part in weight.parts
        }

    def _fits(self, other: dict[str, torch.dtype], own: dict[str, torch.dtype]) -> bool:
        """Return whether the `other` dtypes hold every value exactly."""
        narrowed = {x for x in other if torch.promote_types(own[x], other[x]) != other[x]}
        if not narrowed:
            return True
        total = sum(Entry(shape, own[x]).nbytes for x, shape in self._export.shapes.items())
        with bytes_display("Reading", total) as advance:
            for part, tensor in self._parts():
                if part.name in narrowed and not torch.equal(tensor.to(other[part.name]), tensor):
                    return False
                advance(tensor.nbytes)
        return True

    def write(self, out: Path, *, overwrite: bool) -> str:
        """Write the folder, whole or not at all, and return a summary of it."""
        entries = self._entries()
        dtype = str(entries[self._main_name].dtype).removeprefix("torch.")
        files = model_files(self._export.config, dtype, self._origin, self._tokenizer)
        total_bytes = sum(entry.nbytes for entry in entries.values())
        folder = Path(os.path.realpath(out))
        with _as_input_error(out), whole_folder(folder, MODEL_FILES, overwrite=overwrite) as draft:
            _require_room(draft, out, total_bytes + sum(map(len, files.values())))
            self._write_weights(ShardWriter(draft, entries), entries, total_bytes)
            write_files(draft, files)
        tokenizer = "with" if self._tokenizer else "without"
        return f"{len(entries)} tensors in {dtype}, {_size(total_bytes)}, {tokenizer} a tokenizer"

    def _write_weights(self, writer: ShardWriter, entries: dict[str, Entry], total: int) -> None:
        with bytes_display("Writing", total) as advance:
            for part, tensor in self._parts():
                values = _cast(part.name, tensor, entries[part.name].dtype)
                writer.write(part.name, values, part.at)
                advance(values.nbytes)
            for name in self._export.carried:
                writer.write(name, _values_of(self._originals[name]))
                advance(entries[name].nbytes)
        writer.require_complete()


def _tensors_at_hand(origin: Origin | None) -> dict[str, Stored]:
    """Return the origin's tensors by name, if its folder still has them all."""
    if origin is None or not origin.tensors:
        return {}
    with contextlib.suppress(InputError, OSError):
        if {*stored_tensors(origin.tensors[0].file, origin.folder)} == {*origin.tensors}:
            return {tensor.name: tensor for tensor in origin.tensors}
    return {}


def _values_of(stored: Stored) -> torch.Tensor:
    with safe_open(stored.file, framework="pt") as file:
        tensor: torch.Tensor = file.get_tensor(stored.name)
    return tensor


def _cast(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    values = tensor.to(dtype)
    if dtype == torch.float16 != tensor.dtype and values.isinf().any():
        raise InputError(f"{name} has values too large for precision=fp16. Use bf16.")
    return values


def _size(count_bytes: int) -> str:
    return f"{count_bytes / 1e9:.2f} GB" if count_bytes >= 1e9 else f"{count_bytes / 1e6:.1f} MB"


def _require_room(draft: Path, out: Path, needed_bytes: int) -> None:
    disk = shutil.disk_usage(draft)
    if disk.total and needed_bytes > disk.free:  # a mounted bucket reports no size
        raise InputError(
            f"out={shown(out, 200)} needs {_size(needed_bytes)}, and its disk has "
            f"{_size(disk.free)} free. Make room, or choose another out."
        )


@contextlib.contextmanager
def _as_input_error(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_taken = error.errno in (errno.ENOTEMPTY, errno.EEXIST)
        cause = "another process wrote it meanwhile" if is_taken else error.strerror
        raise InputError(
            f"out={shown(out, 200)} cannot be written: {cause}. What it held is intact. Make "
            "room, or choose another out."
        ) from None
