"""Finds the fastest layouts that fit, out of all legal ones.

Large jobs have billions of legal layouts. They are refined in order of a lower bound on their step
time, until that bound passes the slowest layout wanted. The result is that of costing them all.
"""

import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from configurator.cost.constants import Values, constants_for
from configurator.cost.distinct_layouts import distinct_rows
from configurator.cost.job import Job
from configurator.cost.split_candidates import split_options
from configurator.engines import engine_for
from configurator.layouts.auto import auto_rules, auto_values
from configurator.layouts.columns import AXES, FULL, NONE, Layouts
from configurator.layouts.space import FINE_AXES, RECOMPUTE_AXES, Pins, Space
from configurator.layouts.splits import Split
from configurator.planning.costing import Costing
from configurator.planning.frontier import Frontier
from configurator.planning.launch_estimate import launched_job, search_terms
from configurator.planning.refining import Refining
from configurator.planning.shown_layouts import EVERY_LAYOUT, PARALLEL_AXES, Choices
from configurator.recipes.schema import Recipe

FEW_CHOICES = 10  # with fewer ways to parallelize, micro-batches are choices too
COARSE_ROWS = 200  # that are refined at once where no step time bounds them
HEAP_KEPT_BYTES = 30 * 2**20
_COUNTING_AXES = ("recompute_layers", "activation_offload")


class Search:
    """The search for one recipe's layouts.

    The tables that it returns also have `split`, `peak_bytes`, `tight` and `seconds`. Under a batch
    schedule, those are the seconds of the run's mean step.
    """

    def __init__(
        self, recipe: Recipe, pins: Pins, values: Values, also: Pins | None = None
    ) -> None:
        """Set up the search. An unpinned axis takes the values of `auto` and of `also`."""
        # Freeing one large block makes glibc keep as much for reuse (see M_MMAP_THRESHOLD in
        # mallopt(3)). Otherwise it returns every batch's arrays, and page faults double the time.
        np.empty(HEAP_KEPT_BYTES, dtype=np.uint8)
        self.recipe, self._values = recipe, values
        engine = engine_for(recipe)
        self.terms = search_terms(recipe)
        flag_pins, flag_rules = (self.terms.pins, self.terms.rules) if self.terms else ({}, ())
        given = {**engine.search_values(recipe), **flag_pins, **pins}
        tried, asked = dict(auto_values(recipe, given)), {*given}
        for axis, own in (also or {}).items():
            tried[axis] = tuple(dict.fromkeys([*tried.get(axis, ()), *own]))
            asked |= {axis} if any(own) else set()
        rules = (*engine.rules, *flag_rules, *auto_rules(asked))
        self.space = Space(recipe, {**tried, **given}, rules)
        self.listed = tuple(axis for axis in AXES if len(pins.get(axis, ())) > 1)
        self.turned_down: list[str] = []  # why layouts that it found failed with extra_args
        self._counted_axes = [axis for axis in _COUNTING_AXES if axis not in given]
        # A step's time is linear in its micro-batches, so the mean step stands for the whole run.
        mean_gbs = recipe.training.mean_gbs if recipe.training.batch_grows else 0
        self._cost_as(replace(launched_job(recipe), mean_gbs=mean_gbs))

    def _cost_as(self, job: Job) -> None:
        self.job, self.constants = job, constants_for(self._values, job)
        self._costing = Costing(
            self.space, job, self.constants, self._split_options, self._counted_axes
        )
        self._refining = Refining(self._costing, self.listed)

    @property
    def splits(self) -> list[Split]:
        return self._costing.splits

    @property
    def considered(self) -> int:
        return self._refining.considered

    def _split_options(self, pp: int, vpp: int) -> tuple[Split, ...]:
        loads = self._refining.likely_loads.get(pp) if self.job.stack.is_mixed and pp > 1 else None
        return split_options(self.recipe, pp, vpp, loads)

    @cached_property
    def choices(self) -> Choices:
        """How layouts are grouped into rows: by parallelism and by the values of pinned lists."""
        first, axes = self._refining.first, [*PARALLEL_AXES, *self.listed]
        if not self.recipe.launch.runs_megatron:
            return Choices([*axes, "mbs", "zero", "offload", "recompute"])
        rows, _ = distinct_rows([first.columns[axis] for axis in axes if axis in first.columns])
        grids = self.space.extended(first.select(rows[: 10 * FEW_CHOICES]), ["ep"])
        return Choices(axes if len(grids) >= FEW_CHOICES else [*axes, "mbs", "etp"])

    def frontier(
        self, choices: Choices | None = None, only: tuple[str, int] | None = None
    ) -> Frontier:
        """Start a branch and bound over all layouts, or those with one (axis, value)."""
        first = self._refining.first
        if only:
            first = first.select(first.columns[only[0]] == only[1])
        # `extra_args` may enlarge the model, so that a layout with headroom fails after all.
        needless = RECOMPUTE_AXES if self.terms or choices is EVERY_LAYOUT else ()
        return Frontier(first, self._refining.stages(needless), choices or self.choices)

    def fastest(self, count: int) -> Layouts | None:
        """Return the `count` fastest layouts and a few more, however alike; None if none fits."""
        return self.frontier(EVERY_LAYOUT).leaders(count)

    def any_legal(self) -> bool:
        return self.space.any_legal()

    def could_reach(self, step_seconds: float) -> bool:
        """Return whether the lower bounds allow a step this fast. False is certain; True is not."""
        first = self._refining.first
        rows = np.argsort(first.lower_bound, kind="stable")[
            : (first.lower_bound <= step_seconds).sum()
        ]
        parts = (rows[n : n + COARSE_ROWS] for n in range(0, len(rows), COARSE_ROWS))
        tables = (self._refining.with_experts(first.select(part)) for part in parts)
        return any((table.lower_bound <= step_seconds).any() for table in tables)

    def every_fitting(self) -> Layouts:
        """Return every legal layout that fits, by brute force: the reference for the search."""
        table = self.space.refined(self.space.coarse())
        return self._costing.fitting(self._costing.with_splits(table))

    def costed_sample(self, most: int) -> tuple[Layouts | None, int]:
        """Return at most `most` legal layouts, fitting or not, and how many each stands for.

        Each has the fastest of its splits that fits, or else the lightest, and is timed at `gbs`.
        """
        table, stride = self.space.sample(most)
        if not table:
            return None, stride
        table = self._costing.with_splits(table.replace(origin=np.arange(len(table))))
        costing = copy.copy(self._costing)
        costing.job = replace(self.job, mean_gbs=0)
        table = costing.timed(costing.weighed(table))
        excess_bytes = np.maximum(table.peak_bytes - self.job.memory_bytes, 0)
        best_first = np.lexsort((np.round(table.seconds, 9), excess_bytes))
        _, best_split = np.unique(table.origin[best_first], return_index=True)
        return table.select(best_first[best_split]), stride

    def lightest(self) -> Layouts | None:
        """Return the layout that needs least memory, fitting or not; None if none is legal."""
        if not self.any_legal():
            return None
        coarse, best = self.space.coarse(), None
        bounds = self._refining.memory_bounds(coarse)
        in_order = np.argsort(bounds, kind="stable")
        for start in range(0, len(coarse), COARSE_ROWS):
            rows = in_order[start : start + COARSE_ROWS]
            if best is not None and not len(rows := rows[bounds[rows] < best.peak_bytes[0]]):
                break
            table = self._costing.with_splits(self._light(coarse.select(rows)))
            table = self._costing.weighed(table)
            table = table if best is None else Layouts.joined([best, table])
            best = table.select(np.array([np.round(table.peak_bytes).argmin()])) if table else None
        return best

    def _light(self, table: Layouts) -> Layouts:
        """Complete the rows, skipping the options that spend memory to gain speed."""
        values = self.space.values
        only = {axis: [min(values[axis])] for axis in ("dispatcher", "ep_overlap", "cuda_graphs")}
        if 1 in values["zero"]:
            only["zero"] = [zero for zero in values["zero"] if zero]
        only["recompute"] = [NONE, FULL]
        table = self.space.extended(table, FINE_AXES, only) or self.space.refined(table)
        return table.select((table.recompute == FULL) | (table.activation_offload > 0)) or table
