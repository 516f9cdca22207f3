"""Hugging Face safetensors, read as the whole tensors that Megatron's checkpoint keys name."""

import functools
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from configurator.errors import InputError
from configurator.huggingface.weight_files import check_weights
from configurator.huggingface.weight_map import Part
from configurator.recipes.schema import Model
from configurator.train.weights import Source

# Megatron's other names for what the map has one key for. Checkpoints name a norm after the
# product that Transformer Engine fuses it with.
_SYNONYMS = {
    r"\.(transformer_layer|mtp_model_layer)\.(?!layers)": ".layers.0.",
    r"\.mtp_model_layer\.": ".",
    r"\.final_norm\.": ".final_layernorm.",
    r"(?<=\d\.)norm\.": "input_layernorm.",
    r"(self_attention|mixer)\.(linear_qkv|in_proj)\.layer_norm_": "input_layernorm.",
    r"mlp\.linear_fc1\.layer_norm_": "pre_mlp_layernorm.",
    r"linear_(q|kv)_up_proj\.layer_norm_": r"\1_layernorm.",
}


def _map_key(key: str, index: tuple[int, ...]) -> str:
    """Return the map's key for a shard. Like layers, and experts, are stacked under one key."""
    if re.match(r"decoder\.layers\.\D", key):
        key = key.replace("layers.", f"layers.{index[0]}.", 1)
    if ".experts.experts." in key:
        key = key.replace(".experts.experts.", f".experts.{index[-1]}.")
    for pattern, replacement in _SYNONYMS.items():
        key = re.sub(pattern, replacement, key)
    return key


def open_weights(path: Path, model: Model, fresh: Source) -> Source:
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
        name = _map_key(key, index)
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
