"""What the cost formulas need to know about pipeline splits.

Which chunk is slowest, and at which moment a stage holds most, depends on what each kind of layer
costs, and so on the layout. A split therefore lists every mix of kinds that could be the heaviest.
With one kind of layer there is only one such mix.
"""

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from configurator.blocks.ops import Number
from configurator.blocks.stack import Order, Stack
from configurator.cost.shard import Shard
from configurator.layouts.columns import Column
from configurator.layouts.splits import ChunkLayers, Split
from configurator.recipes.schema import Layout


@dataclass(frozen=True)
class Stages:
    """Pipeline splits as arrays, mostly counts of layers of each kind."""

    layers: Column  # [kind, stage, layout]
    in_flight: Column  # [kind, mix, stage, layout], summed over plenty of micro-batches
    # [kind, n, stage, layout]: the least share of a chunk's layers that are among its first n + 1.
    # Only a stack of several kinds has more than one n.
    leading_share: Column
    # [stage, layout]
    largest_chunk: Column
    is_first: Column
    is_last: Column
    has_last_layer: Column
    # [kind, mix, layout]: one chunk from each round but the last, and one from the last
    early_rounds: Column
    last_round: Column
    first_round: Column  # which is part of the one or the other
    # [kind, layout]
    embedding_chunk: Column
    loss_chunk: Column
    all_layers: Column
    # [layout]
    round_layers: Column  # the largest chunk of each round, summed
    stall_layers: Column  # waited for in every micro-batch, where rounds differ in size

    def take(self, splits: Column, recompute_layers: Column) -> "Stages":
        """Return a split for each layout, with only the leading share that the layout needs."""
        arrays = {name: x for name, x in vars(self).items() if x is not self.leading_share}
        share = self.recomputed_share(splits, recompute_layers)[:, None]
        return Stages(leading_share=share, **{k: x.take(splits, -1) for k, x in arrays.items()})

    def recomputed_share(self, splits: Column, recompute_layers: Column) -> Column:
        """Return the `leading_share` of `recompute_layers` layers, as [kind, stage, layout]."""
        n = np.clip(recompute_layers - 1, 0, self.leading_share.shape[1] - 1)
        return self.leading_share.swapaxes(1, 2)[:, :, n, splits]

    @classmethod
    def stacked(cls, parts: Sequence["Stages"]) -> "Stages":
        """Return the splits side by side."""
        return cls(*(_side_by_side([getattr(x, f.name) for x in parts]) for f in fields(cls)))


def _side_by_side(arrays: Sequence[Column]) -> Column:
    """Join along the last axis. Missing stages and mixes repeat the last: no maximum changes."""
    for axis in range(arrays[0].ndim - 1):
        indices = np.arange(max(array.shape[axis] for array in arrays))
        arrays = [
            array if array.shape[axis] == len(indices) else array.take(indices, axis, mode="clip")
            for array in arrays
        ]
    return np.concatenate(arrays, axis=-1)


def summed(layers: Column | Sequence[int], costs: Sequence[Number]) -> Number:
    """Return the sum over the kinds of layer of count times cost."""
    first, *others = (count * cost for count, cost in zip(layers, costs, strict=True))
    return sum(others, first)


def heaviest_sum(mixes: Column, costs: Sequence[Number]) -> Number:
    """Return the cost of the costliest mix."""
    return functools.reduce(np.maximum, (summed(mix, costs) for mix in mixes.swapaxes(0, 1)))


def heaviest(mixes: Column, costs: Sequence[Number]) -> Column:
    """Return the costliest mix, as [kind, layout]."""
    if mixes.shape[1] == 1:
        return mixes[:, 0]
    return np.take_along_axis(mixes, summed(mixes, costs).argmax(axis=0)[None, None], axis=1)[:, 0]


def largest_present(stages: Stages, costs: Sequence[Number]) -> Number:
    """Return the cost of one layer of the costliest kind that each stage has."""
    present = ((count > 0) * cost for count, cost in zip(stages.layers, costs, strict=True))
    return functools.reduce(np.maximum, present)


def _contenders(mixes: Column) -> Column:
    """Return those of [kind, mix] that could be the costliest, whatever each kind costs."""
    if len(mixes) == 1:
        return np.asarray(mixes.max(axis=1, keepdims=True))
    return _contenders_among(_distinct(mixes))


def _distinct(mixes: Column) -> frozenset[tuple[float, ...]]:
    return frozenset(zip(*mixes.tolist(), strict=True))


@functools.lru_cache(maxsize=4096)
def _contenders_among(mixes: frozenset[tuple[float, ...]]) -> Column:
    """Return the mixes that could be costliest, as [kind, mix].

    A mix is dropped if another, or a blend of two others, has at least as many layers of each kind.
    """
    kept: list[tuple[float, ...]] = []
    for mix in sorted(mixes, reverse=True):
        if not any(all(map(operator.ge, other, mix)) for other in kept):
            kept.append(mix)
            # With two kinds this leaves the convex hull. With more it leaves some that cannot win.
            while len(kept) > 2 and _is_below_a_blend(kept[-2], kept[-3], kept[-1]):
                del kept[-2]
    return np.array(kept).T


def _is_below_a_blend(mix: Sequence[float], a: Sequence[float], b: Sequence[float]) -> bool:
    """Return whether `mix` is dominated by the blend of `a` and `b` that ties on the first kind."""
    of_a, of_b = mix[0] - b[0], a[0] - mix[0]
    counts = zip(mix, a, b, strict=True)
    return a[0] > b[0] and all(n * (of_a + of_b) <= x * of_a + y * of_b for n, x, y in counts)


@functools.lru_cache(maxsize=64)
def _kinds_before(order: Order, kinds: int) -> Column:
    """Return how many layers of each kind come before each place, as [kind, place]."""
    is_kind = np.equal.outer(range(kinds), order)
    return np.concatenate([np.zeros((kinds, 1)), is_kind.cumsum(axis=1)], axis=1)


def _chunk_ends(sizes: Column) -> Column:
    return sizes.T.cumsum().reshape(sizes.T.shape).T


def chunk_contents(
    order: Order,
    chunk_layers: ChunkLayers | Column,
    mtp_layers: int = 0,
    mtp_before_loss: bool = False,
) -> Column:
    """Return the layers of each chunk, as [kind, rank, chunk].

    The split of an encoder-decoder counts the encoder's layers. The decoder's go with them in
    proportion, which matters only to runs of other software: Megatron cannot pipeline them.
    """
    sizes = np.array(chunk_layers)
    depth, ends = sizes.sum(), _chunk_ends(sizes)
    before = _kinds_before(order, max(order) + 1 + (mtp_layers > 0))
    uncounted = before[:, -1] - before[:, depth]
    chunks = before[:, ends] - before[:, ends - sizes] + uncounted[:, None, None] * sizes / depth
    if mtp_layers:
        chunks[-1, -1 - mtp_before_loss, -1] = mtp_layers
    return np.asarray(chunks)


def leading_shares(order: Order, sizes: Column, chunks: Column) -> Column:
    """Return `Stages.leading_share`, as [kind, n, rank]. It is 1 for a kind that a rank lacks."""
    if len(chunks) == 1 or sizes.sum() < len(order):
        return np.ones((len(chunks), 1, len(sizes)))
    before, starts = _kinds_before(order, len(chunks)), _chunk_ends(sizes) - sizes
    ends = starts + np.minimum(np.arange(1, sizes.max() + 1)[:, None, None], sizes)
    leading, counts = before[:, ends] - before[:, None, starts], chunks[:, None]
    return np.asarray(np.where(counts, leading / np.maximum(counts, 1), 1).min(axis=3))


def _in_flight(chunks: Column) -> Column:
    """Return the layers whose activations a rank holds under 1F1B, as [kind, rank, moment]."""
    _, pp, vpp = chunks.shape
    ranks = np.arange(pp)[:, None]
    if vpp == 1:
        return np.asarray(chunks * (pp - ranks))
    # Interleaved: pp micro-batches pass one chunk before the next, in reverse going backward.
    # After its warm-up a rank alternates, and the mix of chunks repeats every pp * vpp steps.
    warmup = 2 * (pp - ranks - 1) + (vpp - 1) * pp
    order = np.arange(2 * pp * vpp + pp) // pp % vpp
    made = np.cumsum(chunks[:, :, order], axis=2)
    going_back = chunks[:, :, vpp - 1 - order]
    freed = np.cumsum(going_back, axis=2) - going_back
    # The mix changes evenly until either pass moves to another chunk, so only then can it peak.
    turns = pp * np.arange(vpp)
    steps = np.hstack([np.tile(turns, (pp, 1)), turns + (-warmup - 1) % pp])
    return np.asarray(made[:, ranks, warmup + steps] - freed[:, ranks, steps])


def stall_layers(sizes: Column) -> float:
    """Return how long a rank that is ahead by small chunks waits for its neighbours' large ones.

    The form comes from an event simulation of the schedule, which the tests repeat.
    """
    pp, rounds = len(sizes), sizes.max(axis=0)
    waited = (rounds.max() - rounds.min()) * (pp - rounds.min() - 2)
    # Chunks that are lighter than their round take up some of it.
    slack = min(pp * rounds.sum() - sizes.sum(), 3)
    return float(max(waited - slack, 0) / pp)


def _early_rounds(chunks: Column) -> Column:
    """Return the sums of one chunk from each round but the last, as [kind, mix]."""
    if len(chunks) == 1:
        return np.asarray(chunks[:, :, :-1].max(axis=1).sum(axis=1, keepdims=True))
    sums = np.zeros((len(chunks), 1))
    # Rounds that offer the same chunks all have the same slowest one.
    for in_round, repeats in Counter(map(_distinct, chunks.transpose(2, 0, 1)[:-1])).items():
        added = repeats * _contenders_among(in_round)
        sums = _contenders((sums[:, :, None] + added[:, None]).reshape(len(chunks), -1))
    return sums


def _heaviest_ranks(loads: Column, in_flight: Column) -> Column:
    """Return the ends of the pipeline, and the ranks that no earlier one outweighs in every way."""
    # [a, b]: a has all of b's loads, and for each of b's mixes in flight one that is as large.
    outweighs = (loads[:, :, None] >= loads[:, None]).all(axis=0)
    covers = (in_flight[:, :, None, :, None] >= in_flight[:, None, :, None, :]).all(axis=0)
    is_lighter = np.triu(outweighs & covers.any(axis=0).all(axis=0), k=1)[:, :-1].any(axis=0)
    return np.append(np.flatnonzero(~is_lighter), loads.shape[1] - 1)


def stages_of(
    stack: Stack,
    chunk_layers: ChunkLayers | None,
    mtp_before_loss: bool = False,
    *,
    heaviest_only: bool = False,
) -> Stages:
    """Return the `Stages` of one split, where None means no pipeline.

    With `heaviest_only`, stages that cannot hold the most memory are left out.
    """
    split = Split(chunk_layers or ((stack.depth,),), mtp_before_loss)
    return _stages_of(stack.order, stack.mtp_layers, split, heaviest_only)


def stages_in(stack: Stack, layout: Layout, *, heaviest_only: bool = False) -> Stages:
    """Return the `Stages` of a layout's split."""
    return stages_of(
        stack, layout.chunk_layers, layout.mtp_before_loss, heaviest_only=heaviest_only
    )


@functools.lru_cache(maxsize=4096)
def _stages_of(order: Order, mtp_layers: int, split: Split, heaviest_only: bool) -> Stages:
    sizes = np.array(split.chunk_layers)
    chunks = chunk_contents(order, split.chunk_layers, mtp_layers, split.mtp_before_loss)
    layers, largest_chunk, moments = chunks.sum(axis=2), sizes.max(axis=1), _in_flight(chunks)
    if len(chunks) == 1:
        in_flight = moments.max(axis=2)[:, None]
    else:
        in_flight = _side_by_side([_contenders(x)[:, :, None] for x in moments.swapaxes(0, 1)])
    pp = len(sizes)
    leading_share = leading_shares(order, sizes, chunks)
    has_last_layer = np.arange(pp) == np.flatnonzero(sizes.T)[-1] % pp
    loads = np.vstack(
        [layers, largest_chunk, has_last_layer * (mtp_layers > 0), -leading_share.reshape(-1, pp)]
    )
    ranks = _heaviest_ranks(loads, in_flight) if heaviest_only else np.arange(pp)
    one_split = {
        "layers": layers[:, ranks],
        "in_flight": in_flight[:, :, ranks],
        "leading_share": leading_share[:, :, ranks],
        "largest_chunk": largest_chunk[ranks].astype(float),
        "is_first": ranks == 0,
        "is_last": ranks == pp - 1,
        "has_last_layer": has_last_layer[ranks],
        "early_rounds": _early_rounds(chunks),
        "last_round": _contenders(chunks[:, :, -1]),
        "first_round": _contenders(chunks[:, :, 0]),
        "embedding_chunk": chunks[:, 0, 0],
        "loss_chunk": chunks[:, -1, -1],
        "all_layers": layers.sum(axis=1),
        "round_layers": sizes.max(axis=0).sum(),
        "stall_layers": stall_layers(sizes),
    }
    return Stages(**{name: np.asarray(array)[..., None] for name, array in one_split.items()})


def mean_stage(stack: Stack, pp: Column) -> Stages:
    """Return an average stage without embedding or head, for counting parameters only."""
    nowhere = np.zeros((1, len(pp)), dtype=bool)
    layers = np.array(stack.counts)[:, None, None] / pp
    places = dict.fromkeys(("is_first", "is_last", "has_last_layer"), nowhere)
    return replace(stages_of(stack, None), layers=layers, **places)


def stage_parameters(shard: Shard, stages: Stages) -> tuple[Column, Column]:
    """Return the dense and the expert parameters on one GPU of each stage."""
    kinds, (first, last) = shard.layer_parameters, shard.end_parameters
    # A pipeline keeps a second copy of tied embeddings on its last stage.
    copy = shard.word_parameters * (shard.job.stack.output_layer.tied & (shard.layouts.pp > 1))
    dense = summed(stages.layers, [kind.dense for kind in kinds])
    dense = dense + stages.is_first * first + stages.is_last * (last + copy)
    if shard.job.stack.has_mtp:
        dense = dense + _parameters_around_mtp(shard, stages)
    return dense, summed(stages.layers, [kind.expert for kind in kinds])


def _parameters_around_mtp(shard: Shard, stages: Stages) -> Number:
    """Return the prediction layers' copy of the embeddings, and move the last norm before them."""
    stack = shard.job.stack
    has_words = stages.is_first | (stages.is_last & stack.output_layer.tied)
    copy = (stages.layers[-1] > 0) * ~has_words * shard.end_parameters[0]
    norm = shard.parameters(stack.last.ops[:1]).dense
    return copy + norm * stages.has_last_layer - norm * stages.is_last
