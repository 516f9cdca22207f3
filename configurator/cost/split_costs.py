"""What the layers of a mixed stack cost, to split a pipeline by and to bound its step time.

Such a stack has many layouts that would be fast if only they fitted or split evenly. The bound sees
both, at a small part of the price of costing a layout.
"""

from typing import NamedTuple

import numpy as np

from configurator.blocks.ops import Number
from configurator.cost.constants import Constants
from configurator.cost.layer_bytes import bytes_by_kind
from configurator.cost.layer_time import Timer
from configurator.cost.memory import FRAGMENTATION, loss_bytes, process_bytes, state_bytes
from configurator.cost.shard import Shard
from configurator.cost.stages import chunk_contents
from configurator.cost.step_time import pipeline_hop_seconds, slowdown
from configurator.layouts.columns import Column
from configurator.layouts.splits import Split


class Loads(NamedTuple):
    """For the embedding, each layer, the prediction layers together, and the loss."""

    microseconds: Column
    standing_mib: Column  # whatever the micro-batches in flight
    saved_mib: Column  # for each of those


class SplitCosts:
    """For layouts that have their coarse axes, whatever their ZeRO stage and recomputation."""

    def __init__(self, shard: Shard, constants: Constants) -> None:
        def by_kind(values: list[Number]) -> Column:
            return np.array(np.broadcast_arrays(*values, shard.tp)[:-1])

        job, stack, timer = shard.job, shard.job.stack, Timer(shard, constants)
        times = [kind.total for kind in timer.layers(stack.counts)]
        kept = bytes_by_kind(shard)
        is_partly_recomputed = np.array([[not layer.is_mtp] for layer in stack.kinds])
        self._stack, self._microbatches = stack, shard.microbatches
        self._seconds = by_kind([x.both for x in times])
        self._again = by_kind([x.forward for x in times]) * is_partly_recomputed
        self._end_seconds = by_kind([end.total.both for end in timer.ends()])
        self._hop_seconds = pipeline_hop_seconds(shard, constants, np.inf)  # as hidden as can be
        self._slowdown = slowdown(job, constants)
        self._state = by_kind(
            [state_bytes(shard, x.dense, x.expert) for x in shard.layer_parameters]
        )
        self._words = state_bytes(shard, shard.word_parameters, 0)
        self._loss_bytes, self._room = loss_bytes(shard), job.memory_bytes - process_bytes(job)
        saved, checkpoint = by_kind([x.saved for x in kept]), by_kind([x.checkpoint for x in kept])
        selective = saved - by_kind([sum(x.saved_by_module.values()) for x in kept])
        # [recomputation, kind, layout]
        self._kept = (1 + FRAGMENTATION) * np.array([saved, selective, checkpoint])
        self._most_freed = ((self._kept[0] - self._kept[2]) * is_partly_recomputed).max(axis=0)

    def loads(self, row: int) -> Loads:
        """Return the loads under one layout. Which split is best depends on its tp, ep and mbs."""
        stack, words = self._stack, self._words[row]

        def in_order(first: float, kinds: Column, mtp: float, last: float, unit: float) -> Column:
            mtp = (kinds[-1] * stack.mtp_layers + mtp) * stack.has_mtp
            loads = np.hstack([first, kinds[list(stack.order)], mtp, last])
            return np.asarray(np.round(loads / unit), dtype=np.int64)

        embedding, loss = self._end_seconds[:, row]
        return Loads(
            in_order(embedding, self._seconds[:, row], 0, loss, 1e-6),
            in_order(words, self._state[:, row], words, words + self._loss_bytes[row], 2**20),
            in_order(0, self._kept[0, :, row], 0, 0, 2**20),
        )

    def floor_seconds(self, split: Split, rows: Column) -> Column:
        """Return seconds that a step takes with the recomputation that it cannot avoid.

        They are infinite for the rows that cannot fit.
        """
        stack, count = self._stack, self._microbatches[rows]
        chunks = chunk_contents(
            stack.order, split.chunk_layers, stack.mtp_layers, split.mtp_before_loss
        )
        _, pp, vpp = chunks.shape
        layers = self._fewest_recomputed_layers(chunks, rows)
        share = np.minimum(layers / np.max(split.chunk_layers), 1)
        seconds = np.tensordot(
            chunks, self._seconds[:, rows] + share * self._again[:, rows], (0, 0)
        )
        seconds[0, 0] += self._end_seconds[0, rows]
        seconds[-1, -1] += self._end_seconds[1, rows]
        period, crossing = seconds.max(axis=0).sum(axis=0), seconds.sum(axis=(0, 1))
        hops = (count * (vpp - 1) + pp - 1) * self._hop_seconds[rows]
        step = count * period + (crossing - period) / vpp + hops
        return np.where(layers < np.inf, step * self._slowdown, np.inf)

    def _fewest_recomputed_layers(self, chunks: Column, rows: Column) -> Column:
        """Return how many layers of each chunk must be recomputed for the end of the warm-up."""
        _, pp, vpp = chunks.shape
        later_ranks = np.arange(pp)[::-1]
        in_flight = np.full((pp, vpp), pp)
        in_flight[:, -1] = np.minimum((1 + (vpp > 1)) * later_ranks + 1, pp)
        # A step of few micro-batches cannot fill the pipeline.
        filled = np.minimum(self._microbatches[rows] / in_flight.max(axis=1)[:, None], 1)
        room = self._room - chunks.sum(axis=2).T @ self._state[:, rows]
        room[[0, -1]] -= self._words[rows]
        room[-1] -= self._loss_bytes[rows]
        held = (chunks * in_flight).sum(axis=2).T
        plain, selective, full = filled * (held @ self._kept[:, :, rows]) - room
        freed_by_one = filled * in_flight.sum(axis=1)[:, None] * self._most_freed[rows]
        layers = np.ceil((plain / freed_by_one).max(axis=0) - 1e-9)
        return np.select([full.max(axis=0) > 0, selective.max(axis=0) > 0], [np.inf, layers], 0)
