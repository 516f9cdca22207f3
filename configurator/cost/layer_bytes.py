"""Bytes that one layer keeps of one micro-batch, in Megatron's modules."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from configurator.blocks.ops import (
    ETP,
    FP32_BYTES,
    ROUTED,
    TP,
    Block,
    Elementwise,
    Linear,
    Number,
    Op,
    Scan,
    Scores,
)
from configurator.blocks.stack import Layer
from configurator.cost.distinct_layouts import once_each
from configurator.cost.shard import Shard
from configurator.layouts.columns import ALLTOALL, has_module

_Key = TypeVar("_Key")
# torch rounds each pinned tensor up to a power of two, which adds this much where sizes vary.
PINNED_ROUNDING = 1 / np.log(2)


class SavedGroup(NamedTuple):
    """Saved tensors that every layout treats alike."""

    module: str
    offload: str
    is_routed: bool = False  # their size depends on routing


class LayerBytes(NamedTuple):
    saved: Number  # for the backward pass, without recomputation
    saved_by_group: dict[SavedGroup, Number]
    checkpoint: Number  # the input, which is all that full recomputation keeps
    working: Number  # how far gradients take the layer's backward pass above `saved`

    @property
    def saved_by_module(self) -> dict[str, Number]:
        """The parts that selective recomputation can free."""
        return _added_up((x.module, size) for x, size in self.saved_by_group.items() if x.module)

    @property
    def routed(self) -> "LayerBytes":
        """The same layer, with only those saved tensors whose size depends on routing."""
        groups = {group: size for group, size in self.saved_by_group.items() if group.is_routed}
        return LayerBytes(sum(groups.values()), groups, 0, self.working if groups else 0)


class _BlockBytes(NamedTuple):
    saved_by_group: dict[SavedGroup, Number]
    gradients: Number


def _added_up(pairs: Iterable[tuple[_Key, Number]]) -> dict[_Key, Number]:
    sums: dict[_Key, Number] = {}
    for key, amount in pairs:
        sums[key] = sums[key] + amount if key in sums else amount
    return sums


def bytes_by_kind(shard: Shard) -> list[LayerBytes]:
    """Return the bytes of one layer of each kind."""
    return once_each(shard, (), _bytes_by_kind)


def _bytes_by_kind(shard: Shard) -> list[LayerBytes]:
    stack = shard.job.stack
    distinct = {id(block): block for block in stack.layer_blocks}  # kinds share blocks
    by_id = {key: _block_bytes(shard, block) for key, block in distinct.items()}
    return [_layer_bytes(shard, x, [by_id[id(block)] for block in x.blocks]) for x in stack.kinds]


def _layer_bytes(shard: Shard, layer: Layer, blocks: Sequence[_BlockBytes]) -> LayerBytes:
    saved: Number = 0
    working: Number = 0
    for block in reversed(blocks):
        # By the time of a block's backward pass, the later blocks have freed what they saved.
        working = np.maximum(working, block.gradients - saved)
        saved = sum(block.saved_by_group.values(), saved)
    by_group = _added_up(pair for block in blocks for pair in block.saved_by_group.items())
    checkpoint = shard.job.value_bytes * shard.values(layer.input)
    return LayerBytes(saved, by_group, checkpoint, working)


def _block_bytes(shard: Shard, block: Block) -> _BlockBytes:
    gradients = functools.reduce(np.maximum, _gradient_bytes(shard, block.ops), 0)
    return _BlockBytes(_added_up(_saved_tensors(shard, block.ops)), gradients)


def kept_bytes(shard: Shard, kinds: Sequence[LayerBytes]) -> list[Number]:
    """Return what a layer of each kind keeps on the GPU, unless it is recomputed in full."""
    return [
        kind.saved - sent - shard.selectively_recomputed(kind.saved_by_module)
        for kind, sent in zip(kinds, offloaded_bytes(shard, kinds), strict=True)
    ]


def offloaded_bytes(shard: Shard, kinds: Sequence[LayerBytes] | None = None) -> list[Number]:
    """Return the bytes of one micro-batch that a layer of each kind sends to the host and back.

    Under a count of layers it is the mean over all layers, though only that many send anything.
    """
    stack, offload = shard.job.stack, shard.layouts.activation_offload
    if not offload.any():
        return [0] * len(stack.kinds)
    share = np.clip(offload / stack.layer_count, 0, 1)

    @functools.cache
    def sent_share(group: SavedGroup) -> Number:
        is_named = has_module("activation_offload", offload, *group.offload.split())
        return (share + is_named) * ~shard.recomputes(group.module)

    return [
        sum(size * sent_share(group) for group, size in kind.saved_by_group.items())
        for kind in kinds or bytes_by_kind(shard)
    ]


def pinned_bytes(shard: Shard, layer: Layer) -> LayerBytes:
    """Return what a layer's saved tensors take in pinned memory."""
    groups = _added_up(
        (group, PINNED_ROUNDING * size if group.is_routed else _next_power_of_two(size))
        for group, size in _saved_tensors(shard, layer.ops)
    )
    return LayerBytes(sum(groups.values()), groups, 0, 0)


def _next_power_of_two(size: Number) -> Number:
    fraction, exponent = np.frexp(size)  # a power of two has the fraction 0.5
    return np.ldexp(np.ceil(2 * fraction), exponent - 1)


def graph_buffer_bytes(shard: Shard, layer: Layer) -> Number:
    """Return the static inputs and outputs of a layer's CUDA graph, beyond what the layer saves.

    Each micro-batch in flight has its own, until its backward pass.
    """
    value, x = shard.job.value_bytes, shard.layouts
    total = value * shard.values(layer.input)  # the output, which is copied to the next graph
    for op in (op for block in layer.blocks for op in block.scores[:1]):
        total = total + shard.rows(op.query) * shard.length(op.key.rows)  # a mask, though unused
    if layer.to_experts:  # it ends with the tokens in order for sending
        is_graphed = (x.dispatcher == ALLTOALL) & ~shard.recomputes("moe")
        total = total + is_graphed * value * shard.values(layer.to_experts.tensor) / x.etp
    return total


def saved_bytes(shard: Shard, ops: Sequence[Op]) -> Number:
    """Return the bytes that these ops save."""
    return sum(size for _, size in _saved_tensors(shard, ops))


def _saved_tensors(shard: Shard, ops: Sequence[Op]) -> Iterator[tuple[SavedGroup, Number]]:
    job = shard.job
    for op in ops:
        if isinstance(op, Scores):
            yield SavedGroup(op.module, "core_attn"), _score_bytes(shard, op)
            # Its inputs and output stay even if it is recomputed.
            inputs = shard.values(op.query) + shard.values(op.key) + shard.values(op.value)
            yield SavedGroup(op.input_module, "core_attn"), job.value_bytes * inputs
            # With an all-to-all over cp, the output is kept from before it and from after.
            copies = 1 + ((shard.cp > 1) & job.software.cp_all_to_all)
            yield SavedGroup("", "attn_proj"), job.value_bytes * copies * shard.values(op.output)
        elif isinstance(op, Linear | Scan | Elementwise) and np.count_nonzero(op.saved):
            offload = "" if isinstance(op, Scan) else op.offload
            group = SavedGroup(op.module, offload, is_routed=op.output.rows == ROUTED)
            yield group, op.saved * shard.values(op.output)


def _score_bytes(shard: Shard, op: Scores) -> Number:
    job = shard.job
    # The softmax, then the mask and the result of dropout; a fused kernel keeps one fp32 a row.
    bytes_each = job.value_bytes + op.dropout * (1 + job.value_bytes)
    unfused = bytes_each * shard.rows(op.key) / shard.layouts.mbs
    return shard.score_rows(op) * np.where(job.software.fused_attention, FP32_BYTES, unfused)


def _gradient_bytes(shard: Shard, ops: Sequence[Op]) -> Iterator[Number]:
    """Yield the bytes that the widest ops hold for a moment going backward."""
    job = shard.job
    for op in ops:
        if isinstance(op, Scores) and not np.all(job.software.fused_attention):
            # The gradients on both sides of the softmax.
            scores = shard.score_rows(op) * shard.length(op.key.rows)
            yield np.where(job.software.fused_attention, 0, 2 * job.value_bytes * scores)
        elif isinstance(op, Scan):
            # It computes its input and the states again, and the gradients of both.
            states = FP32_BYTES * op.state_values * shard.rows(op.input) / shard.tp
            yield 2 * (states + job.value_bytes * shard.values(op.input))
        elif isinstance(op, Linear) and op.output.split in (TP, ETP):
            # The output's gradient, and the gathered input or the routed rows' two gradients.
            copies = 2 if op.input.rows == ROUTED else shard.sp > 1
            width = shard.width(op.output) + copies * op.input.width
            yield job.value_bytes * shard.rows(op.input) * width
