"""Filling a rank's shards from whole tensors, so that no layout changes the model."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, apply_factories

from configurator.recipes.schema import Model
from configurator.train import recurrent_weights

# A tensor's key, the numbers of its layer and expert, and its shape, to the whole tensor.
Source = Callable[[str, tuple[int, ...], tuple[int, ...]], torch.Tensor]

_VOCABULARY_KEYS = ("word_embeddings.weight", "output_layer.weight")
_WRITES_TO_RESIDUAL = tuple(
    f"{x}.weight" for x in ("linear_proj", "linear_fc2", "out_proj", "fc2_latent_proj")
)


def sharding_metadata() -> dict[str, Any]:
    return {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "singleton_local_shards": False,
    }


def sharded_weights(chunks: Sequence[Any]) -> dict[str, dict[str, Any]]:
    """Return each chunk's sharded state dict, without `_extra_state`, which only fp8 uses."""
    return {
        f"chunk{number}": {
            name: shard
            for name, shard in chunk.sharded_state_dict(metadata=sharding_metadata()).items()
            if not isinstance(shard, ShardedObject) and not name.endswith("_extra_state")
        }
        for number, chunk in enumerate(chunks)
    }


def derived_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "big") // 2


def random_source(model: Model, seed: int, device: torch.device) -> Source:
    """Return a source of initial weights, with Megatron's distributions and a seed each."""
    blocks = model.layers if model.hybrid_pattern else 2 * model.layers

    def draw(key: str, index: tuple[int, ...], shape: tuple[int, ...]) -> torch.Tensor:
        generator = torch.Generator(device).manual_seed(derived_seed(seed, key, index))
        if (special := recurrent_weights.draw(model, key, shape, generator)) is not None:
            return special
        if len(shape) == 1 and not key.endswith("softmax_offset"):
            is_scale = not key.endswith("bias") and not model.zero_centered_norm
            return torch.full(shape, float(is_scale), device=device)
        if key.endswith(_VOCABULARY_KEYS):
            shape = (model.vocab, *shape[1:])
        scaled_down = math.sqrt(blocks) if key.endswith(_WRITES_TO_RESIDUAL) else 1
        whole = torch.empty(shape, device=device)
        return whole.normal_(std=model.init_std / scaled_down, generator=generator)

    return draw


@torch.no_grad()
def fill(chunks: Sequence[Any], source: Source) -> None:
    """Fill this rank's shards from `source`. Rows that pad the vocabulary become zero."""
    shards = sharded_weights(chunks)
    apply_factories(shards)  # a gated FFN's weight becomes two views, gate and up
    for shard in nested_values(shards):
        leading = shard.prepend_axis_num
        index = tuple(map(int, shard.global_offset[:leading]))
        whole = source(shard.key, index, tuple(shard.global_shape[leading:]))
        spans = zip(shard.global_offset[leading:], shard.local_shape, strict=True)
        part = whole[tuple(slice(start, start + length) for start, length in spans)]
        shard.data.zero_()
        shard.data[: len(part)].copy_(part)
