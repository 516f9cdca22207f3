"""Bytes that one layer keeps of one micro-batch, in Megatron's modules."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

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
from configurator.cost.shard import Shard


class LayerBytes(NamedTuple):
    saved: Number  # for the backward pass, without recomputation
    saved_by_module: dict[str, Number]  # the parts of it that selective recomputation can free
    routed: Number  # the part of it that depends on routing
    checkpoint: Number  # the input, which is all that full recomputation keeps
    working: Number  # how far gradients take the layer's backward pass above `saved`


class _BlockBytes(NamedTuple):
    saved: Number
    saved_by_module: dict[str, Number]
    routed: Number
    gradients: Number


def bytes_by_kind(shard: Shard) -> list[LayerBytes]:
    """Return the bytes of one layer of each kind."""
    stack = shard.job.stack
    distinct = {id(block): block for block in stack.layer_blocks}  # kinds share blocks
    by_id = {key: _block_bytes(shard, block) for key, block in distinct.items()}
    return [_layer_bytes(shard, x, [by_id[id(block)] for block in x.blocks]) for x in stack.kinds]


def _layer_bytes(shard: Shard, layer: Layer, blocks: Sequence[_BlockBytes]) -> LayerBytes:
    saved: Number = 0
    working: Number = 0
    by_module: dict[str, Number] = {}
    for block in reversed(blocks):
        # By the time of a block's backward pass, the later blocks have freed what they saved.
        working, saved = np.maximum(working, block.gradients - saved), saved + block.saved
        by_module |= {name: by_module.get(name, 0) + x for name, x in block.saved_by_module.items()}
    checkpoint = shard.job.value_bytes * shard.values(layer.input)
    return LayerBytes(saved, by_module, sum(x.routed for x in blocks), checkpoint, working)


def _block_bytes(shard: Shard, block: Block) -> _BlockBytes:
    ops = block.ops
    return _BlockBytes(
        saved=saved_bytes(shard, ops) + sum(_bytes_around(shard, op) for op in block.scores),
        saved_by_module={
            module: saved_bytes(shard, [op for op in ops if op.module == module])
            for module in {op.module for op in ops if op.module}
        },
        routed=saved_bytes(shard, [op for op in ops if _is_routed(op)]),
        gradients=functools.reduce(np.maximum, _gradient_bytes(shard, ops), 0),
    )


def saved_bytes(shard: Shard, ops: Sequence[Op]) -> Number:
    """Return the bytes that these ops save, and that recomputing them would free."""
    total: Number = 0
    for op in ops:
        if isinstance(op, Scores):
            total = total + _score_bytes(shard, op)
        elif isinstance(op, Linear | Scan | Elementwise) and np.count_nonzero(op.saved):
            total = total + op.saved * shard.values(op.output)
    return total


def _is_routed(op: Op) -> bool:
    return isinstance(op, Linear | Elementwise) and op.output.rows == ROUTED


def _score_bytes(shard: Shard, op: Scores) -> Number:
    job = shard.job
    # The softmax, then the mask and the result of dropout; a fused kernel keeps one fp32 a row.
    bytes_each = job.value_bytes + op.dropout * (1 + job.value_bytes)
    unfused = bytes_each * shard.rows(op.key) / shard.layouts.mbs
    return shard.score_rows(op) * np.where(job.software.fused_attention, FP32_BYTES, unfused)


def _bytes_around(shard: Shard, op: Scores) -> Number:
    """Return the bytes of attention's inputs and output, which stay even if it is recomputed."""
    inputs = shard.values(op.query) + shard.values(op.key) + shard.values(op.value)
    # Context parallelism keeps its own copy of the output.
    return shard.job.value_bytes * (inputs + shard.values(op.output) * (1 + (shard.cp > 1)))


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
