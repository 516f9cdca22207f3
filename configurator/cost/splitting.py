"""The pipeline splits that are worth costing, by what each layer takes in time and memory."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from configurator.blocks.ops import Number
from configurator.cost.constants import Constants, Values, constants_for
from configurator.cost.job import Job
from configurator.cost.layer_bytes import bytes_by_kind
from configurator.cost.layer_time import Timer
from configurator.cost.memory import loss_bytes, state_bytes
from configurator.cost.shard import Shard
from configurator.layouts.architecture_rules import may_have_mtp_before_loss, needs_even_split
from configurator.layouts.balancing import Bounds, best_stages, fastest_rounds
from configurator.layouts.columns import Column, Layouts
from configurator.layouts.splits import Split, even_split, splits
from configurator.recipes.schema import Layout, Recipe
from configurator.sizing.counts import loss_in_layers

_SECOND, _MIB = 10**6, 2**20  # loads are whole microseconds and mebibytes


class Loads(NamedTuple):
    """For the embedding, each layer, the prediction layers together, and the loss."""

    microseconds: Column
    standing_mib: Column  # whatever the micro-batches in flight
    saved_mib: Column  # for each of those


def loads_of(shard: Shard, constants: Constants) -> Loads:
    """Return the loads under one layout. Which split is best depends on tp, ep and mbs."""
    stack, timer = shard.job.stack, Timer(shard, constants)

    def row(first: Number, kinds: Sequence[Number], last: Number, unit: float) -> Column:
        each = np.hstack(kinds)
        loads = np.hstack([first, each[list(stack.order)], each[-1] * stack.mtp_layers, last])
        return np.maximum(np.round(loads * unit), 0).astype(np.int64)

    seconds = [kind.total.both for kind in timer.layers(stack.counts)]
    first, last = (end.total.both for end in timer.ends())
    states = [state_bytes(shard, kind.dense, kind.expert) for kind in shard.layer_parameters]
    words = state_bytes(shard, shard.word_parameters, 0)
    if stack.has_mtp:
        states[-1] = states[-1] + words / stack.mtp_layers
    return Loads(
        row(first, seconds, last, _SECOND),
        row(words, states, words + loss_bytes(shard), 1 / _MIB),
        row(0, [kind.saved for kind in bytes_by_kind(shard)], 0, 1 / _MIB),
    )


def split_options(recipe: Recipe, pp: int, vpp: int, loads: Loads | None) -> tuple[Split, ...]:
    """Return the splits to choose from, the one that is likely fastest first.

    Without `loads`, the layers are taken to cost alike.
    """
    model = recipe.model
    if needs_even_split(recipe) and (even := even_split(model.layers, pp, vpp)):
        return (Split(even),)
    by_count = splits(model.layers, pp, vpp, loss_in_layers(model, recipe.training))
    if loads is None or pp == 1:
        return tuple(map(Split, by_count))
    options = _balanced(recipe, pp, vpp, loads)
    # Anyone would try the even split, and it needs no flag.
    options += [Split(x) for x in by_count[-1:] if not options or even_split(model.layers, pp, vpp)]
    return tuple(dict.fromkeys(options))


def own_split_options(
    recipe: Recipe, job: Job, layout: Layout, values: Values
) -> tuple[Split, ...]:
    """Return the splits to choose from for one layout, by its own loads."""
    loads = None
    if job.stack.is_mixed and layout.pp > 1:
        loads = loads_of(Shard(job, Layouts.of([layout])), constants_for(values, job))
    return split_options(recipe, layout.pp, layout.vpp, loads)


def _balanced(recipe: Recipe, pp: int, vpp: int, loads: Loads) -> list[Split]:
    cuts = _cuts(recipe, pp, vpp)
    if len(cuts) <= pp * vpp:
        return []

    def sums(load: Column) -> list[int]:
        return [0, *itertools.accumulate(np.add.reduceat(load, cuts[:-1]).tolist())]

    seconds = sums(loads.microseconds)
    if vpp > 1:
        found = [fastest_rounds(seconds, pp, vpp)]
    else:
        held = [sums(loads.standing_mib + (pp - n) * loads.saved_mib) for n in range(pp)]
        found = [best_stages([seconds] * pp, held), best_stages(held, [seconds] * pp)]
    return [_split_at(recipe.model.layers, pp, [cuts[n] for n in bounds]) for bounds in found]


def _cuts(recipe: Recipe, pp: int, vpp: int) -> Bounds:
    """Return the places in `Loads` at which a chunk may start, and the end."""
    model, layers = recipe.model, recipe.model.layers
    ends_may_be_alone = vpp > 1 and not model.hybrid_pattern
    cuts = [0, *range(1 if ends_may_be_alone else 2, layers + 1)]
    if ends_may_be_alone or (model.mtp_layers and not model.hybrid_pattern):
        cuts.append(layers + 1)
    if may_have_mtp_before_loss(recipe, pp):
        cuts.append(layers + 2)
    return [*cuts, layers + 3]


def _split_at(layers: int, pp: int, starts: Bounds) -> Split:
    before = [min(max(start - 1, 0), layers) for start in starts]
    sizes = [end - start for start, end in itertools.pairwise(before)]
    return Split(tuple(tuple(sizes[rank::pp]) for rank in range(pp)), starts[-2] == layers + 2)
