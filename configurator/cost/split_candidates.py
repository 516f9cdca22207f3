"""The pipeline splits that are worth costing, by what each layer takes in time and memory."""

import itertools

import numpy as np

from configurator.cost.constants import Values, constants_for
from configurator.cost.job import Job
from configurator.cost.shard import Shard
from configurator.cost.split_costs import Loads, SplitCosts
from configurator.layouts.architecture_rules import may_have_mtp_before_loss, needs_even_split
from configurator.layouts.balancing import Bounds, best_stages, fastest_rounds
from configurator.layouts.columns import Column, Layouts
from configurator.layouts.splits import Split, even_split, is_even, splits
from configurator.recipes.schema import Layout, Recipe
from configurator.sizing.counts import loss_in_layers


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
    # Splits by count stall an interleaved pipeline least, and the even one needs no flag.
    for chunks in by_count:
        is_legal = all(map(all, chunks)) or not model.hybrid_pattern
        if not options or (is_legal and (chunks == by_count[0] or is_even(chunks))):
            options.append(Split(chunks))
    return tuple(dict.fromkeys(options))


def own_split_options(
    recipe: Recipe, job: Job, layout: Layout, values: Values
) -> tuple[Split, ...]:
    """Return the candidate splits for one layout, balanced by its own layer costs."""
    loads = None
    if job.stack.is_mixed and layout.pp > 1:
        loads = SplitCosts(Shard(job, Layouts.of([layout])), constants_for(values, job)).loads(0)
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
