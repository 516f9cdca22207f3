"""Hugging Face safetensors, read as the whole tensors that Megatron's checkpoint keys name."""

import functools
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open

from configurator.errors import InputError
from configurator.huggingface.weight_files import check_weights
from configurator.huggingface.weight_map import Part
from configurator.recipes.schema import Model
from configurator.train.checkpoint_keys import map_key

if TYPE_CHECKING:  # it imports Megatron, which a job's conversion step may lack
    from configurator.train.weights import Source


def open_weights(path: Path, model: Model, fresh: "Source") -> "Source":
    """Return a source of the folder's weights. Prediction layers that it lacks are `fresh`."""
    stored, weights, _ = check_weights(path, model)

    @functools.cache
    def opened(file: Path) -> Any:
        return safe_open(file, framework="pt")

    def load(part: Part) -> torch.Tensor:
        place = stored[part.name]
        lazy = opened(place.file).get_slice(place.name)
        tensor: torch.Tensor = lazy[:] if part.at is None else lazy[part.at]
        return tensor.t() if part.transposed else tensor

    def read(key: str, index: tuple[int, ...], shape: tuple[int, ...]) -> torch.Tensor:
        name = map_key(key, index)
        if weight := weights.get(name):
            whole = torch.cat([load(part) for part in weight.parts])
            if weight.rows is not None:
                whole = whole[torch.from_numpy(weight.rows)]
            return whole.float() + weight.offset if weight.offset else whole
        prediction_layer = re.match(r"mtp\.layers\.\d+\.", name)
        if prediction_layer and f"{prediction_layer[0]}eh_proj.weight" not in weights:
            return fresh(key, index, shape)
        # Megatron has one switch for several biases; one that the model lacks is zero.
        if name.endswith(".bias") and f"{name.removesuffix('bias')}weight" in weights:
            return torch.zeros(shape)
        raise InputError(f"{path} has no tensor for {key}. Plan with model={path}.")

    return read
