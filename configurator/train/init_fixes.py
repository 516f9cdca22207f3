"""Fixes that let Megatron-LM and Megatron-Bridge start from weights that another program saved.

A job with `init` carries this file, so it imports only the standard library: see feature_fixes.py.
"""

import argparse
import dataclasses
import functools
import importlib
import itertools
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

Wrap = Callable[[Any, str], Callable[[Callable[..., Any]], None]]

_keys = importlib.import_module(f"{__package__}.checkpoint_keys".lstrip("."))
_OF_THE_MODEL = ("embedding.", "encoder.", "decoder.", "output_layer.")
_VOCABULARY = ("word_embeddings.weight", "output_layer.weight")
_WAY_OUT = "Plan with the model that these weights belong to."


@functools.cache
def _vocab() -> int:
    return int(Path(__file__).with_name("vocab_size.txt").read_bytes())


class _StoredWeights:
    """A checkpoint's tensors, each under the one name that it has however it was saved."""

    def __init__(self, folder: Any, tensors: dict[str, Any]) -> None:
        self.folder = folder
        self.shapes = {key: tuple(tensor.global_shape) for key, tensor in tensors.items()}
        self.places = {
            _keys.map_key(key, index): (key, index)
            for key, shape in self.shapes.items()
            if "optimizer" not in key
            for index in itertools.product(*map(range, shape[: _keys.stacked_axes(key)]))
        }
        self.used: set[str] = set()

    def _may_lack(self, name: str) -> bool:
        """Prediction layers may start afresh, and a bias that a model does not have stays zero."""
        if layer := re.match(r"mtp\.layers\.\d+\.", name):
            return f"{layer[0]}eh_proj.weight" not in self.places or name.endswith(".bias")
        return name.endswith(".bias") and f"{name.removesuffix('bias')}weight" in self.places

    def request(self, shard: Any) -> Any:
        """Return the shard as it lies in this checkpoint, or None if it keeps its own values."""
        axes = _keys.stacked_axes(shard.key)
        name = _keys.map_key(shard.key, tuple(map(int, shard.global_offset[:axes])))
        if name not in self.places:
            if self._may_lack(name):
                return None
            raise RuntimeError(f"{self.folder} has no tensor for {name}. {_WAY_OUT}")
        self.used.add(name)
        key, index = self.places[name]
        stack, stored = self.shapes[key][: len(index)], self.shapes[key][len(index) :]
        shape = tuple(map(int, shard.global_shape[axes:]))
        # Megatron takes a vocabulary of any length, and fills it up with zeros.
        is_padded = name.endswith(_VOCABULARY) and stored[1:] == shape[1:] and stored[0] >= _vocab()
        if (
            stored != shape
            and not is_padded
            and (name.endswith(_VOCABULARY) or not shard.allow_shape_mismatch)
        ):
            raise RuntimeError(f"{self.folder} has {name} as {stored}, not {shape}. {_WAY_OUT}")
        cuts = shard.axis_fragmentations
        return dataclasses.replace(
            shard,
            key=key,
            global_shape=(*stack, *shape),
            global_offset=(*index, *shard.global_offset[axes:]),
            axis_fragmentations=cuts and (*stack, *cuts[axes:]),
            prepend_axis_num=shard.prepend_axis_num - axes + len(index),
        )

    def require_all_used(self) -> None:
        """Raise if no rank wants one of the weights, or if the ranks found different ones."""
        torch = importlib.import_module("torch")
        device = "cpu" if torch.distributed.get_backend() == "gloo" else "cuda"

        def highest(values: list[int]) -> list[int]:
            tensor = torch.tensor(values, device=device)
            torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX)
            return list(tensor.tolist())

        digest = zlib.crc32(Path(self.folder).resolve().name.encode(errors="replace"))
        if highest([digest, -digest]) != [digest, -digest]:
            raise RuntimeError(f"Not all nodes found {self.folder}. Has its run just saved again?")
        names = sorted(name for name in self.places if name.startswith(_OF_THE_MODEL))
        for name, is_used in zip(names, highest([int(x in self.used) for x in names]), strict=True):
            if not is_used:
                raise RuntimeError(
                    f"The model has no place for {name} of {self.folder}. {_WAY_OUT}"
                )


def _as_stored(package: Any, stored: _StoredWeights, value: Any) -> Any:
    """Return an entry of a model's sharded state dict, as a request to this checkpoint."""
    mapping, utils = package.mapping, package.dict_utils
    if isinstance(value, mapping.ShardedTensor):
        return stored.request(value) or mapping.LocalNonpersistentObject(value.data)
    if isinstance(value, mapping.ShardedTensorFactory):
        if not all(map(stored.request, utils.nested_values(value.build()))):
            return mapping.LocalNonpersistentObject(value.data)
        return dataclasses.replace(
            value,
            build_fn=lambda *args: utils.dict_list_map_outplace(
                stored.request, value.build_fn(*args)
            ),
        )
    if isinstance(value, mapping.ShardedObject):  # fp8's scales, which only that run's layers saved
        return mapping.LocalNonpersistentObject(value.data)
    return value


def _completed(common: dict[str, Any]) -> dict[str, Any]:
    """Add what only Megatron-LM saves. It would take a checkpoint without a version for ancient."""
    common.setdefault("checkpoint_version", 3.0)
    if "iteration" not in common:
        common.setdefault("args", argparse.Namespace())
    return common


def _load_any_names(package: Any, wrap: Wrap) -> None:
    @wrap(package, "load_common_state_dict")
    def _common(original: Any, *args: Any, **kwargs: Any) -> Any:
        return _completed(original(*args, **kwargs))

    @wrap(package, "load")
    def _load(original: Any, wanted: Any, folder: Any, *args: Any, **kwargs: Any) -> Any:
        chunks = [name for name in wanted if re.fullmatch(r"model\d*", name)]
        # All ranks must decide alike, and one with nothing to train has no optimizer to load.
        if "opt_param_scheduler" in wanted or not chunks:  # the job goes on from a checkpoint
            return original(wanted, folder, *args, **kwargs)
        stored = _StoredWeights(folder, package.load_tensors_metadata(str(folder)))
        as_stored = functools.partial(_as_stored, package, stored)
        for name in chunks:
            package.dict_utils.dict_list_map_inplace(as_stored, wanted[name])
        stored.require_all_used()
        loaded = original(wanted, folder, *args, **kwargs)
        _completed(loaded[0] if isinstance(loaded, tuple) else loaded)
        return loaded


def _hide_padded_vocabulary(language_module: Any, wrap: Wrap) -> None:
    """Keep the rows that pad the vocabulary out of the softmax.

    Their logit is 0. Weights that never saw them may give every real token a far lower one.
    """

    @wrap(language_module.LanguageModule, "compute_language_model_loss")
    def _(original: Any, self: Any, labels: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, "encoder"):  # for masking, Megatron may put tokens into those rows
            first_id = self.pg_collection.tp.rank() * logits.shape[-1]
            lowest = language_module.torch.finfo(logits.dtype).min
            logits.data[..., max(_vocab() - first_id, 0) :] = lowest  # and so a gradient of 0
        return original(self, labels, logits, *args, **kwargs)


def _pad_vocabulary_on_one_rank(param_mapping: Any, wrap: Wrap) -> None:
    """Bridge pads Hugging Face's vocabulary only while it splits it, and so not at tp=1."""

    @wrap(param_mapping.ColumnParallelMapping, "hf_to_megatron")
    def _(original: Any, self: Any, hf_weights: Any, megatron_module: Any) -> Any:
        weight = original(self, hf_weights, megatron_module)
        if self.tp_size > 1 or not self.megatron_param.endswith(_VOCABULARY):
            return weight
        rows = max(len(megatron_module.weight) - len(weight), 0)
        return param_mapping.torch.nn.functional.pad(weight, (0, 0, 0, rows)) if rows else weight


FIXES = {
    "megatron.bridge.models.conversion.param_mapping": _pad_vocabulary_on_one_rank,
    "megatron.core.dist_checkpointing": _load_any_names,
    "megatron.core.models.common.language_module.language_module": _hide_padded_vocabulary,
}
