"""The stages of the search. Each adds axes to partial layouts and tightens their lower bounds.

A lower bound assumes the best value of every axis that its row still lacks.
"""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from configurator.cost.layer_time import Timer
from configurator.cost.memory import memory_lower_bound_bytes
from configurator.cost.shard import Shard
from configurator.cost.split_bounds import Outline, SavingOptions, SplitBounds, outline_of
from configurator.cost.split_candidates import split_options
from configurator.cost.split_costs import Loads, SplitCosts
from configurator.cost.time_bounds import lower_bound_seconds, lower_bound_under_any_experts
from configurator.layouts.columns import AXES, NONE, Column, Layouts
from configurator.layouts.space import (
    DENSE_AXES,
    OFFLOAD_AXES,
    RECOMPUTE_AXES,
    SAVING_AXES,
)
from configurator.planning.costing import BATCH_ROWS, COSTED_COLUMNS, Costing
from configurator.planning.frontier import Refined, Stage
from configurator.planning.shown_layouts import rounded
from configurator.recipes.schema import RECOMPUTE_MODES

# For each pp, how many rows are compared to choose the layer costs that split the pipeline:
# before and after the experts' axes are added.
PROMISING_DENSE_ROWS, PROMISING_ROWS = 12, 200
_EXPERT_AXES = ("ep", "etp", "dispatcher", "ep_overlap")
_KERNEL_AXES = ("zero", "cuda_graphs", "loss")


class Refining:
    def __init__(self, costing: Costing, listed: Sequence[str]) -> None:
        self._costing, self._space, self._job = costing, costing.space, costing.job
        self._listed = listed
        self._outlines: dict[int, Outline] = {}
        self._ways: SavingOptions | None = None
        self.considered = 0  # whole layouts

    def stages(self, needless: Sequence[str]) -> list[Stage]:
        """Return the stages. A layout with headroom tries no memory savings but `needless`."""
        # Each call has the fixed cost of thousands of rows. These sizes make two passes the rule.
        return [
            Stage(self._add_experts, 400 if self._job.stack.has_experts else BATCH_ROWS),
            Stage(self._add_pipeline, 2000),
            Stage(partial(self._add_kernels, needless), 250),
            Stage(self._add_recomputation, 500),
        ]

    @cached_property
    def first(self) -> Layouts:
        """The combinations of the dense axes and of all that are pinned."""
        space, job, c = self._space, self._job, self._costing.constants
        table = space.extended(Layouts(), [*space.single, *DENSE_AXES, *self._listed])
        if not table or job.transformers_model:  # which has few enough layouts to cost them all
            return table.replace(lower_bound=np.zeros(len(table)))
        if "loss" not in table.columns:
            losses, rows = space.values["loss"], self.optimistic(table)
            shards = (Shard(job, rows.replace(loss=np.full(len(rows), x))) for x in losses)
            seconds = [Timer(shard, c).ends()[1].total.both for shard in shards]
            table = table.replace(fastest_loss=np.array(losses)[np.argmin(seconds, axis=0)])
        if job.stack.has_experts:
            return table.replace(
                lower_bound=lower_bound_under_any_experts(job, self.optimistic(table), c)
            )
        return table.replace(lower_bound=self.time_bounds(table))

    def optimistic(self, table: Layouts) -> Layouts:
        """Complete each row with the fastest value of each missing axis, and no memory savings."""
        values, columns = self._space.values, table.columns
        fill = {axis: min(values[axis]) for axis in AXES if axis not in columns}
        fill |= {"cuda_graphs": max(values["cuda_graphs"])} if "cuda_graphs" in fill else {}
        fill |= dict.fromkeys(SAVING_AXES, 0)
        filled = {axis: np.full(len(table), value) for axis, value in fill.items()}
        if "loss" in fill and "fastest_loss" in columns:
            filled["loss"] = table.fastest_loss
        return Layouts(**{axis: columns[axis] for axis in AXES if axis in columns} | filled)

    def time_bounds(self, table: Layouts) -> Column:
        c = self._costing.constants
        bounds = [lower_bound_seconds(self._job, self.optimistic(x), c) for x in _parts(table)]
        return np.concatenate([np.zeros(0), *bounds])

    def memory_bounds(self, table: Layouts) -> Column:
        """Return a lower bound on each row's bytes, whatever its missing axes become."""
        values, bounds = self._space.values, [np.zeros(0)]
        for x in _parts(table):
            # Stages above 1 need pp=1, and stage 1 is never heavier than 0.
            most = max(values["zero"])
            zero = np.where((x.pp > 1) & (most > 1), int(1 in values["zero"]), most)
            lightest = {"zero": zero, "offload": max(values["offload"])}
            fill = {
                axis: x.columns.get(axis, np.zeros(len(x), int) + n) for axis, n in lightest.items()
            }
            bounds.append(
                memory_lower_bound_bytes(Shard(self._job, self.optimistic(x).replace(**fill)))
            )
        return np.concatenate(bounds)

    def with_experts(self, table: Layouts) -> Layouts:
        """Return the rows with the experts' axes, unless they cannot fit."""
        table = self._space.extended(table, ["ep", "etp"])
        table = table.select(self.memory_bounds(table) <= self._job.memory_bytes)
        table = self._space.extended(table, _EXPERT_AXES)
        if not self._job.stack.has_experts or self._job.transformers_model:
            return table
        return table.replace(lower_bound=self.time_bounds(table))

    def _add_experts(self, table: Layouts) -> Refined:
        return Refined(self.with_experts(table))

    def _add_pipeline(self, coarse: Layouts) -> Refined:
        """Add vpp and the split, with the `SplitBounds` of each way to save memory."""
        values = self._space.wanted
        table = self._space.extended(coarse.replace(origin=np.arange(len(coarse))), ["vpp"])
        table = self._costing.with_splits(table)
        origins = table.columns.pop("origin")
        shape = (len(table), 2, *(len(values[axis]) for axis in OFFLOAD_AXES), len(RECOMPUTE_MODES))
        bounds, added = np.zeros(shape), np.zeros((len(table), shape[2]))
        if table and not self._job.transformers_model:
            costs = self._split_costs(coarse)
            used, first, places = np.unique(table.split, return_index=True, return_inverse=True)
            for number, row in zip(used.tolist(), origins[first].tolist(), strict=True):
                if number not in self._outlines:
                    self._outlines[number] = outline_of(self._costing.splits[number], costs, row)
            outlines = Outline.side_by_side([self._outlines[number] for number in used.tolist()])
            self._ways = self._ways or SavingOptions(costs, values)
            of_splits = SplitBounds(costs, self._ways)
            bounds = of_splits.seconds(outlines, places, origins, table.vpp)
            added = of_splits.offload_seconds.T[origins]
        least = bounds[..., list(values["recompute"])].min(axis=(2, 3, 4), initial=np.inf)
        table = _raised(table.replace(bounds=bounds, offload_seconds=added), least)
        return Refined(table)

    def _split_costs(self, table: Layouts) -> SplitCosts:
        return SplitCosts(Shard(self._job, self.optimistic(table)), self._costing.constants)

    def _add_kernels(self, needless: Sequence[str], table: Layouts) -> Refined:
        """Add ZeRO, graphs and the loss, and cost each row without memory savings.

        That time is a lower bound for the same row with any savings.
        """
        space, costing = self._space, self._costing
        bounds, added = table.columns.pop("bounds"), table.columns.pop("offload_seconds")
        table = space.extended(table.replace(parent=np.arange(len(table))), _KERNEL_AXES)
        if max(space.values["zero"]) > 1 and not self._job.transformers_model:
            table = table.select(self.memory_bounds(table) <= self._job.memory_bytes)
        # Each way of saving, where it is legal and could fit.
        ways = space.extended(
            table.replace(origin=np.arange(len(table))), [*OFFLOAD_AXES, "recompute"]
        )
        offload, activations = (self._places(ways, axis) for axis in OFFLOAD_AXES)
        least = bounds[ways.parent, :, offload, activations, ways.recompute]
        ways = _raised(ways.replace(added=added[ways.parent, offload]), least)

        origins, places = np.unique(ways.origin, return_inverse=True)
        zeros = np.zeros(len(origins), dtype=np.int64)
        plain = costing.timed(table.select(origins).replace(**dict.fromkeys(SAVING_AXES, zeros)))
        self.considered += len(plain)
        ways = ways.replace(
            origin=places,
            lower_bound=np.maximum(ways.lower_bound, plain.seconds[places] + ways.added),
        )
        is_plain = (ways.recompute == NONE) & (ways.offload == 0) & (ways.activation_offload == 0)
        legal = space.extended(ways.select(is_plain), RECOMPUTE_AXES).origin
        weighed = costing.weighed(plain.select(legal))
        is_needed = ~np.isin(places, legal[~weighed.tight])
        if needless:
            is_needed |= np.all(
                [ways.columns[x] == 0 for x in OFFLOAD_AXES if x not in needless], axis=0
            )
        return Refined(
            ways.select(is_needed & ~is_plain), _costed(weighed.select(costing.fits(weighed)))
        )

    def _places(self, table: Layouts, axis: str) -> Column:
        """Return the index of each row's value among the values of `axis`."""
        is_value = np.equal.outer(table.columns[axis], self._space.values[axis])
        return np.asarray(is_value.argmax(axis=1))

    def _add_recomputation(self, table: Layouts) -> Refined:
        table = self._space.extended(table, RECOMPUTE_AXES)
        self.considered += len(table)
        return Refined(fitting=_costed(self._costing.fitting(table)))

    @cached_property
    def likely_loads(self) -> dict[int, Loads]:
        """By pp, the layers' loads under the most promising layout with that many stages."""
        dense = _lowest_by_pp(self.first.select(self.first.pp > 1), PROMISING_DENSE_ROWS)
        table = self._space.extended(dense, _EXPERT_AXES)
        if not table:
            return {}
        table = _lowest_by_pp(table.replace(lower_bound=self.time_bounds(table)), PROMISING_ROWS)
        costs = self._split_costs(table)
        pps, first, places = np.unique(table.pp, return_index=True, return_inverse=True)
        outlines = [
            outline_of(split_options(self._space.recipe, pp, 1, costs.loads(row))[0], costs, row)
            for pp, row in zip(pps.tolist(), first.tolist(), strict=True)
        ]
        of_splits = SplitBounds(
            costs, SavingOptions(costs, self._space.wanted | dict.fromkeys(OFFLOAD_AXES, (0,)))
        )
        rows = np.arange(len(table))
        bounds = of_splits.seconds(Outline.side_by_side(outlines), places, rows, np.ones(len(rows)))
        bounds = bounds[:, 0].min(axis=(1, 2, 3))
        best = np.lexsort((rounded(bounds), table.pp))[first]
        return dict(zip(pps.tolist(), map(costs.loads, best.tolist()), strict=True))


def _raised(table: Layouts, bounds: Column) -> Layouts:
    """Return the rows that could fit, with their lower bounds raised to `bounds` [row, aim]."""
    table = table.replace(
        lower_bound=np.maximum(table.lower_bound, bounds[:, 0]), headroom_lower_bound=bounds[:, 1]
    )
    return table.select(table.lower_bound < np.inf)


def _costed(table: Layouts) -> Layouts:
    return Layouts(**{name: table.columns[name] for name in COSTED_COLUMNS})


def _parts(table: Layouts) -> list[Layouts]:
    return [table.select(np.s_[n : n + BATCH_ROWS]) for n in range(0, len(table), BATCH_ROWS)]


def _lowest_by_pp(table: Layouts, count: int) -> Layouts:
    """Return the `count` rows of each pp with the lowest bounds, sorted by pp and bound."""
    order = np.lexsort((rounded(table.lower_bound + 1e-12), table.pp))
    pp = table.pp[order]
    return table.select(order[np.arange(len(pp)) - np.searchsorted(pp, pp) < count])
