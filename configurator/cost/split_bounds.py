"""Lower bounds on the step time of layouts with a pipeline split, for each way to save memory.

Many layouts would be fast if only they fitted or split evenly. These bounds see both, far more
cheaply than costing a layout. They follow `step_time` and `memory`, and leave out only terms that
would raise them; the tests compare them with both.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from configurator.blocks.ops import Number
from configurator.blocks.stack import Order
from configurator.cost import headroom
from configurator.cost.layer_bytes import LayerBytes, offloaded_bytes
from configurator.cost.memory import loss_bytes
from configurator.cost.process_memory import megatron_process_bytes, process_bytes
from configurator.cost.shard import Shard
from configurator.cost.split_costs import SplitCosts
from configurator.cost.stages import chunk_contents, leading_shares, stall_layers
from configurator.cost.step_time import (
    offload_lower_bound_seconds,
    offloading_passes,
    pipeline_hop_seconds,
    slowdown,
)
from configurator.layouts.columns import FULL, NONE, SELECTIVE, Column
from configurator.layouts.splits import Split

ROWS_AT_ONCE = 1500  # whose arrays stay in the cache


class Outline(NamedTuple):
    """A sample of a split's chunks and stages, enough to bound its time and memory from below.

    Layers are counted by kind. The outlines of several rows have those as their last axis.
    """

    # [2, kind + 2]: a chunk from each round, with its embedding and loss; the second has the loss
    paths: Column
    largest_chunk: Column  # of any stage
    stall_share: Column
    layers: Column  # [stage, kind], of the first stage, the fullest in between, and the last
    held: Column  # [stage, kind], at the end of the warm-up
    chunks_held: Column  # [stage]
    microbatches_held: Column  # [stage]
    own_largest_chunk: Column  # [stage]
    # [stage, kind]: how much a kind's share among a chunk's first layers can exceed their share
    lead: Column

    @classmethod
    def side_by_side(cls, outlines: Sequence["Outline"]) -> "Outline":
        return cls(*(np.moveaxis(np.array(x), 0, -1).copy() for x in zip(*outlines, strict=True)))

    def taken(self, places: Column) -> "Outline":
        return Outline(*(x.take(places, axis=-1) for x in self))


class _Contents(NamedTuple):
    chunks: Column  # [chunk, rank, kind + 2], with the embedding and the loss
    stages: Outline  # of every stage, and without paths


@functools.lru_cache(maxsize=1024)
def _contents(order: Order, mtp_layers: int, is_mixed: bool, split: Split) -> _Contents:
    sizes = np.array(split.chunk_layers)
    kinds = chunk_contents(order, sizes, mtp_layers, split.mtp_before_loss)
    pp, vpp = sizes.shape
    chunks = np.concatenate([kinds, np.zeros((2, pp, vpp))])
    chunks[-2, 0, 0] = chunks[-1, -1, -1] = 1
    in_flight = np.full((pp, vpp), pp)
    in_flight[:, -1] = np.minimum((1 + (vpp > 1)) * np.arange(pp)[::-1] + 1, pp)
    largest, lead = np.maximum(sizes.max(axis=1), 1), np.zeros((pp, len(kinds)))
    if is_mixed:
        shares = leading_shares(order, sizes, kinds)
        lead = (shares - np.arange(1, shares.shape[1] + 1)[:, None] / largest).max(axis=1).T
    stages = Outline(
        paths=chunks[:0],
        largest_chunk=largest.max(),
        stall_share=np.asarray(stall_layers(sizes) / sizes.max(axis=0).sum()),
        layers=kinds.sum(axis=2).T,
        held=(kinds * in_flight).sum(axis=2).T,
        chunks_held=in_flight.sum(axis=1),
        microbatches_held=in_flight.max(axis=1),
        own_largest_chunk=largest,
        lead=lead,
    )
    return _Contents(chunks.T, stages)


def outline_of(split: Split, costs: SplitCosts, row: int) -> Outline:
    """Return the outline of the chunks and stages that are worst under the layout in `row`.

    It is a valid lower bound under every other layout too.
    """
    stack = costs.stack
    chunks, every = _contents(stack.order, stack.mtp_layers, stack.is_mixed, split)
    vpp, pp, _ = chunks.shape
    rounds = chunks[np.arange(vpp), (chunks @ costs.seconds[:, row]).round(9).argmax(axis=1)]
    path = rounds.sum(axis=0)
    sizes = (every.layers @ costs.state[:-1, row] + every.held @ costs.saved[:, row]).round()
    stages = np.array([0, 1 + sizes[1:-1].argmax() if pp > 2 else 0, pp - 1])
    paths = np.array([path, path - rounds[-1] + chunks[-1, -1]])
    return Outline(paths, *every[1:3], *(by_stage[stages] for by_stage in every[3:]))


class SavingOptions:
    """Each combination of recomputation and activation offloading that a search can try.

    The first saves nothing. The last recomputes every layer, and so offloads none.
    """

    def __init__(self, costs: SplitCosts, values: Mapping[str, Sequence[int]]) -> None:
        self.values, offloads = values, values["activation_offload"]
        recomputed = [(NONE, 0)]
        if SELECTIVE in values["recompute"]:
            recomputed += [(SELECTIVE, modules) for modules in values["recompute_modules"]]
        # Each with its place among `offloads`, or else the place after them.
        ways = [(len(offloads), NONE, 0, 0)]
        for place, offload in enumerate(offloads):
            ways += [(place, *x, offload) for x in (recomputed[:1] if offload > 0 else recomputed)]
        ways.append(([*offloads, 0].index(0), FULL, 0, 0))
        self.places, self.modes, modules, self.offloads = np.array(ways).T
        # The cost formulas say what each does to a byte or a second of each part: [way, part].
        x = costs.shard.layouts.select(np.zeros(len(ways), dtype=np.int64))
        x = x.replace(
            recompute=self.modes, recompute_modules=modules, activation_offload=self.offloads
        )
        shard = Shard(costs.shard.job, x)
        self.groups = list(dict.fromkeys(x for kind in costs.bytes for x in kind.saved_by_group))
        self.modules = list(
            dict.fromkeys(x for kind in costs.times for x in kind.forward_by_module)
        )
        units = [LayerBytes(1, {group: 1}, 0, 0) for group in self.groups]

        def by_way(parts: Sequence[Number]) -> Column:
            return np.array([np.zeros(len(ways)) + part for part in parts]).reshape(-1, len(ways)).T

        # Of a count of layers, few or all may have to go. So it keeps nothing, and takes no time.
        is_counted = ((self.offloads > 0) | (self.modes == FULL))[:, None]
        sent = by_way([offloaded_bytes(shard, [unit])[0] for unit in units])
        freed = by_way([shard.recomputes(group.module) for group in self.groups])
        self.kept, self.sent = (1 - sent - freed) * ~is_counted, sent * ~is_counted
        self.repeated = by_way([shard.recomputes(module) for module in self.modules])


class SplitBounds:
    """Bounds for the layouts of `costs`, under any saving option, loss and ZeRO stage."""

    def __init__(self, costs: SplitCosts, ways: SavingOptions) -> None:
        self._costs, self._ways, values = costs, ways, ways.values
        shard, c = costs.shard, costs.constants
        job, x = shard.job, shard.layouts

        def by_kind(parts: Sequence[Any], amounts: Sequence[Mapping[Any, Number]]) -> Column:
            return np.array(
                [costs.stacked([own.get(part, 0) for part in parts]) for own in amounts]
            )

        # [way, kind, layout]
        saved = by_kind(ways.groups, [kind.saved_by_group for kind in costs.bytes])
        self._kept = (ways.kept @ saved).swapaxes(0, 1).copy()
        self._kept[-1] = costs.stacked([kind.checkpoint for kind in costs.bytes])
        is_routed = [group.is_routed for group in ways.groups]
        self._routed = ((ways.kept * is_routed) @ saved).swapaxes(0, 1).copy()
        forward = by_kind(ways.modules, [kind.forward_by_module for kind in costs.times])
        self._added = (ways.repeated @ forward).swapaxes(0, 1).copy()
        for n, (time, kind) in enumerate(zip(costs.times, job.stack.kinds, strict=True)):
            if ways.sent.any():
                self._added[:, n] += offloading_passes(job, c, time, ways.sent @ saved[n]).both
            # Megatron recomputes prediction layers only where it recomputes every layer.
            self._added[-1, n] = time.total.forward * (not kind.is_mtp)

        # As if one way had the best of all. Most rows that it cannot fit are then spared the rest.
        self._lightest = self._kept.min(axis=0, keepdims=True), self._routed[-1:]

        is_shardable = (x.pp == 1) & (
            max(values["zero"]) > 1
        )  # then only `memory_lower_bound_bytes` knows
        self._states = [
            ~is_shardable * (costs.state_with(n) if n else costs.state) for n in values["offload"]
        ]
        self._room = job.memory_bytes - np.where(
            is_shardable, process_bytes(job), megatron_process_bytes(shard)
        )
        self._loss_bytes = np.min(
            [loss_bytes(costs.shard_with(loss=n)) for n in values["loss"]], axis=0
        )
        self._backward, self._routed_backward = (
            costs.stacked([kind.working + x.ep_overlap * kind.saved for kind in kinds])
            for kinds in (costs.bytes, [kind.routed for kind in costs.bytes])
        )
        self._spread = headroom.routing_bytes(shard, 0, 1, 1)
        self._hop_seconds = pipeline_hop_seconds(shard, c, np.inf)  # as hidden as can be
        # [offload, layout]: what it adds to a step at least
        self.offload_seconds = costs.stacked(
            [
                n and offload_lower_bound_seconds(costs.shard_with(offload=n), c)
                for n in values["offload"]
            ]
        )

    def seconds(self, outlines: Outline, splits: Column, rows: Column, vpp: Column) -> Column:
        """Return lower bounds on the step time of `rows`, each with its outline and vpp.

        They are [row, aim, offload, activation_offload, recompute]: first to fit, then to leave
        headroom. They are infinite where that is out of reach.
        """
        shape = (2, len(self._states), len(self._ways.values["activation_offload"]), 3)
        bounds, possible = np.full((len(rows), *shape), np.inf), []
        for start in range(0, len(rows), 4 * ROWS_AT_ONCE):
            part = np.s_[start : start + 4 * ROWS_AT_ONCE]
            fits, _ = self._fits(outlines.taken(splits[part]), rows[part], self._lightest)
            possible.append(start + np.flatnonzero(fits.any(axis=(0, 1, 2))))
        places = np.concatenate(possible)
        for own in (places[n : n + ROWS_AT_ONCE] for n in range(0, len(places), ROWS_AT_ONCE)):
            seconds = self._seconds(outlines.taken(splits[own]), rows[own], vpp[own])
            bounds[own] = np.moveaxis(seconds, -1, 0)
        return bounds

    def _seconds(self, outline: Outline, rows: Column, vpp: Column) -> Column:
        costs, ways = self._costs, self._ways
        fits, share = self._fits(outline, rows, (self._kept, self._routed))
        count, pp = costs.shard.timed_microbatches[rows], costs.shard.layouts.pp[rows]
        seconds, added = costs.seconds.take(rows, -1), self._added.take(rows, -1)
        counts = np.array(costs.stack.counts, dtype=float)
        period, more_period = _dot(outline.paths, seconds), _dot(outline.paths[:, :-2], added)
        crossing, more_crossing = np.append(counts, [1, 1]) @ seconds, counts @ added
        rest = count * outline.stall_share * _dot(outline.paths[:1, :-2], seconds[:-2])[0]
        rest += (count * (vpp - 1) + pp - 1) * self._hop_seconds[rows] + crossing / vpp

        def step(in_period: Column, in_crossing: Column) -> Column:
            slowest = (period + in_period).max(axis=-2)
            return np.asarray((count - 1 / vpp) * slowest + in_crossing / vpp + rest)

        steps = np.where(fits, step(more_period, more_crossing), np.inf)
        in_part = step(share[:, :, None] * more_period[-1], share * more_crossing[-1])
        steps[:, :, -1] = np.where(fits[:, :, -1], in_part, np.inf)
        offloads = ways.values["activation_offload"]
        bounds = np.full((*share.shape[:2], len(offloads) + 1, 3, len(rows)), np.inf)
        for n, (place, mode) in enumerate(zip(ways.places, ways.modes, strict=True)):
            own = bounds[:, :, place, mode]
            np.minimum(own, steps[:, :, n], out=own)
        bounds = bounds[:, :, :-1] * slowdown(costs.shard.job, costs.constants)
        bounds[:, :, np.array(offloads) > 0] += np.where(pp > 1, np.inf, 0)
        return np.asarray(bounds + self.offload_seconds[:, None, None, rows])

    def _fits(
        self, outline: Outline, rows: Column, ways: tuple[Column, Column]
    ) -> tuple[Column, Column]:
        """Return what fits, as [aim, offload, way, row], and the least share to recompute."""
        shard, stack = self._costs.shard, self._costs.stack
        job, kept = shard.job, ways[0].take(rows, -1)
        # A step of few micro-batches cannot fill the pipeline.
        filled = np.minimum(shard.microbatches[rows] / outline.microbatches_held, 1)
        held, has_kind = outline.held * filled[:, None], outline.layers > 0
        temporary = (has_kind * self._backward[:, rows]).max(axis=1)
        temporary[-1] = np.maximum(temporary[-1], self._loss_bytes[rows])
        transient = _dot(held, kept) + temporary
        routing = np.zeros((len(kept), 1, 1))
        if stack.has_experts:
            layers = np.maximum((outline.layers * (self._routed[0][:, rows] > 0)).sum(axis=1), 1)
            one_layer = (has_kind * self._routed_backward[:, rows]).max(axis=1)
            routing = _dot(held, ways[1].take(rows, -1)) ** 2 / layers + one_layer**2
            routing = np.sqrt(routing) * self._spread[rows]
        # Both ends hold a matrix of words, and prediction layers in a pipeline one more.
        vocabularies, rooms = np.array([[1], [0], [1]]), []
        if stack.has_mtp and not stack.output_layer.tied:
            is_later = shard.layouts.pp[rows] > np.array([[np.inf], [2], [1]])
            vocabularies = vocabularies + has_kind[:, -1] * is_later
        for state in (x.take(rows, -1) for x in self._states):
            rooms.append(self._room[rows] - _dot(outline.layers, state[:-1]))
            rooms[-1] -= vocabularies * state[-1]
        is_layer = np.array([[not kind.is_mtp] for kind in stack.kinds])
        # Two bounds on what n recomputed layers free: n times the most that one can, and their
        # share of all that can be freed, with each kind's lead. An encoder's go with a decoder's.
        freed = (kept[0] - kept[-1]) * is_layer
        by_one = outline.chunks_held * filled * freed.max(axis=0) * len(stack.order) / stack.depth
        by_one, by_share = (
            np.maximum(by_one, 1),
            np.maximum(_dot(held, freed) / outline.own_largest_chunk, 1),
        )
        by_lead = _dot(held * outline.lead, freed)
        fits, shares = [], []
        likely_routing = np.minimum(routing, headroom.MAX_ROUTING_SHARE * job.memory_bytes)
        for share, own in ((headroom.EXPECTED, likely_routing), (headroom.WITH_HEADROOM, routing)):
            growth = 1 + share.transient + share.streams * shard.layouts.ep_overlap[rows]
            fixed = share.base * (not job.on_cpu)
            fixed += share.temporary * temporary * (not job.software.expandable_segments)
            needed = growth * transient + share.routing * own
            unrecomputed = growth * transient[0] + share.routing * own[-1]
            for room in (x - fixed for x in rooms):
                fits.append((needed <= room).all(axis=1))
                excess = (unrecomputed - room) / growth
                layers = np.maximum(excess / by_one, (excess - by_lead) / by_share).max(axis=0)
                layers = np.ceil(layers - 1e-9)
                shares.append(np.minimum(np.maximum(layers, 1) / outline.largest_chunk, 1))
        return np.reshape(fits, (2, len(rooms), *fits[0].shape)), np.reshape(
            shares, (2, len(rooms), -1)
        )


def _dot(counts: Column, costs: Column) -> Column:
    """Return the costs of [n, kind, row] layers, as [..., n, row]."""
    return np.asarray(np.einsum("nkr,...kr->...nr", counts, costs))
