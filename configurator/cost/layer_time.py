"""Seconds that each kind of layer, and the model's two ends, take on one micro-batch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from configurator.blocks.head import LOSS
from configurator.blocks.ops import (
    KV_HEADS,
    ROUTED,
    TO_EXPERTS_AND_BACK,
    Collective,
    Elementwise,
    Linear,
    Lookup,
    Number,
    Op,
    Scan,
    Scores,
)
from configurator.blocks.stack import Layer
from configurator.cost.constants import Constants
from configurator.cost.host_time import launch_seconds, routing_wait_seconds
from configurator.cost.kernel_time import KernelTimer
from configurator.cost.passes import Passes
from configurator.cost.shard import Shard
from configurator.cost.stages import summed
from configurator.cost.traffic import TrafficTimer
from configurator.layouts.columns import Column

# Beside the coarse axes, a `Timer` reads only these.
TIMED_AXES = ("zero", "dispatcher", "ep_overlap", "cuda_graphs", "loss")


@dataclass(frozen=True)
class LayerTime:
    items: dict[str, Passes]  # by item of the step time; traffic as far as nothing hides it
    forward_by_module: dict[str, Number]

    @cached_property
    def total(self) -> Passes:
        return sum(self.items.values(), Passes())


class Timer:
    """Prices ops on one GPU."""

    def __init__(self, shard: Shard, constants: Constants) -> None:
        self._shard, self._job, self._c = shard, shard.job, constants
        self._kernels = KernelTimer(shard, constants)
        self._traffic = TrafficTimer(shard, constants, self._kernels)
        self._prices_by_id: dict[int, list[tuple[str, Passes]]] = {}  # of ops that kinds share

    def layers(self, counts: Column | Sequence[int]) -> list[LayerTime]:
        """Return the time of one layer of each kind, given the `counts` of each in the model.

        The host runs ahead of the GPU from layer to layer, so the GPU waits for it only if kernels
        are short on average. That wait is shared among the kinds in proportion to their host time.
        """
        shard, c, layers = self._shard, self._c, self._job.stack.kinds
        kinds = [self._on_gpu(layer) for layer in layers]
        hosts = [launch_seconds(shard, c, layer) for layer in layers]
        host = summed(counts, hosts)
        forward = summed(counts, [kind.total.forward for kind in kinds])
        backward = summed(counts, [kind.total.backward for kind in kinds])
        waits = Passes(
            _soft_max(forward, host * c.forward_launch_share) - forward,
            _soft_max(backward, host * (1 - c.forward_launch_share)) - backward,
        )
        return [
            replace(
                kind, items={**kind.items, "launch": kind.items["launch"] + waits * (own / host)}
            )
            for kind, own in zip(kinds, hosts, strict=True)
        ]

    def _on_gpu(self, layer: Layer) -> LayerTime:
        items: dict[str, Passes] = defaultdict(Passes)
        forward_by_module: dict[str, Number] = defaultdict(float)
        tp_traffic, dense_gemms = Passes(), Passes()
        for op in layer.ops:
            if id(op) not in self._prices_by_id:
                self._prices_by_id[id(op)] = list(self._prices(op))
            for item, seconds in self._prices_by_id[id(op)]:
                forward = seconds.forward
                if item == "tp" and isinstance(op, Collective):
                    tp_traffic += seconds
                    forward = forward * (1 - self._c.tp_hidden * self._shard.overlaps_tp)
                else:
                    items[item] += seconds
                if item == "matmul" and isinstance(op, Linear) and op.input.rows != ROUTED:
                    dense_gemms += seconds
                # The scores' gather comes before their module.
                if op.module and not (item == "tp" and isinstance(op, Scores)):
                    forward_by_module[op.module] = forward_by_module[op.module] + forward
        items["tp"] += self._traffic.exposed_tp(tp_traffic, dense_gemms)
        if "ep" in items and np.any(self._shard.layouts.ep_overlap):
            cover = sum((x for item, x in items.items() if item != "ep"), Passes())
            items["ep"] = self._traffic.overlapped_ep(items["ep"], cover)
        items["launch"] = Passes(routing_wait_seconds(self._shard, self._c, layer))
        return LayerTime(items, forward_by_module)

    def ends(self) -> tuple[LayerTime, LayerTime]:
        """Return the time of the embedding and of the head. Nothing hides their traffic."""
        stack, c = self._job.stack, self._c
        first, last = self._end(stack.first.ops), self._end(stack.last.ops)
        # The host reads each loss, and only then fetches and launches the next micro-batch.
        last["launch"] = Passes(c.microbatch_wait_seconds * c.host_slowdown)
        return LayerTime(first, {}), LayerTime(last, {})

    def _end(self, ops: Sequence[Op]) -> dict[str, Passes]:
        items: dict[str, Passes] = defaultdict(Passes)
        for op in ops:
            for item, seconds in self._prices(op):
                items[item] += seconds
        return items

    def _prices(self, op: Op) -> Iterator[tuple[str, Passes]]:
        """Yield the op's seconds, by item of the step time."""
        shard, kernels, traffic = self._shard, self._kernels, self._traffic
        if isinstance(op, Linear):
            if op.timed:
                yield "matmul", kernels.gemms(op)
                if np.any(op.fp8) or (op.input.rows == ROUTED and np.any(op.bias)):
                    yield "memory_bound", kernels.around_gemms(op)
        elif isinstance(op, Elementwise):
            if op.name == LOSS or np.count_nonzero(op.passes):
                yield "memory_bound", kernels.elementwise(op)
        elif isinstance(op, Lookup):
            yield "memory_bound", kernels.lookup(op)
        elif isinstance(op, Scores):
            attention = kernels.attention(op)
            yield "attention", attention
            if np.any(shard.cp > 1):
                yield "cp", traffic.cp(op, attention)
            if op.key.split == KV_HEADS and np.any(op.key.heads < shard.tp):
                yield "tp", traffic.shared_heads(op)
        elif isinstance(op, Scan):
            yield "attention", kernels.scan(op)
            if np.any(shard.cp > 1):
                yield "cp", traffic.scan_cp(op)
        elif op.pattern == TO_EXPERTS_AND_BACK:
            yield "ep", traffic.ep(op)
        else:
            yield "tp", traffic.tp(op)


def _soft_max(a: Number, b: Number) -> Number:
    """Return the 8-norm: the larger one, and a little more where the two are close."""
    for _ in range(3):
        a, b = a * a, b * b
    return np.sqrt(np.sqrt(np.sqrt(a + b)))
