"""The layouts of a script's job, by how many of its settings they change."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from configurator.cost.calibration import Calibration
from configurator.layouts.columns import AXES, Column, Layouts
from configurator.layouts.software import Software
from configurator.layouts.space import FEATURE_AXES, RECOMPUTE_AXES, SAVING_AXES
from configurator.layouts.splits import Split, even_split, is_even
from configurator.planning.launch_estimate import costed_job
from configurator.planning.search import Search
from configurator.recipes.schema import RECOMPUTE_MODES, Layout
from configurator.review.imported import Imported
from configurator.review.proposals import (
    asks_for_sequence_parallel,
    etp_follows_tp,
    fixes_padded_vocab,
)

# Each is one change, as are sequence parallelism, etp, the split and recomputation.
_SINGLE_AXES = tuple(
    x for x in AXES if x not in ("sequence_parallel", "etp", "vpp", *RECOMPUTE_AXES)
)
MOST_CHANGES = len(_SINGLE_AXES) + 4


class ScriptSearch(Search):
    """A search around a script's own layout."""

    def __init__(self, job: Imported, held: set[str], calibration: Calibration) -> None:
        recipe, own = job.recipe, job.recipe.layout
        # Each proposal is read back with all of the script's flags, also after they were fixed.
        recipe = replace(recipe, launch=replace(recipe.launch, extra_args=()))
        if not fixes_padded_vocab(job):
            recipe = replace(recipe, model=replace(recipe.model, padded_vocab=None))
        held = held | {*RECOMPUTE_AXES} if "recompute" in held else held
        pins = {
            "zero": tuple({own.zero, max(own.zero, 1)}),  # less sharding is never faster by much
            "recompute": RECOMPUTE_MODES,
            **{axis: (getattr(own, axis),) for axis in held},
        }
        axes = (*FEATURE_AXES, "offload", "recompute_layers")
        also = {axis: (getattr(Layout, axis), getattr(own, axis)) for axis in axes}
        self._script, self._own, self._rebalances = job, Layouts.of([own]), False
        super().__init__(recipe, pins, calibration.constants, also)
        self.listed = ()

    def assume(self, software: Software, *, rebalances: bool = False) -> None:
        """Cost layouts with `software`. Unless `rebalances`, a split is the script's or even."""
        self._rebalances, self.space.keeps = rebalances, None
        self._cost_as(costed_job(replace(self._script, recipe=self.recipe, software=software)))

    def _split_options(self, pp: int, vpp: int) -> tuple[Split, ...]:
        own = self.recipe.layout
        if not self._rebalances and (pp, vpp) == (own.pp, own.vpp) and own.chunk_layers:
            return (Split(own.chunk_layers, own.mtp_before_loss),)
        if not self._rebalances and (even := even_split(self.recipe.model.layers, pp, vpp)):
            return (Split(even),)
        return super()._split_options(pp, vpp)

    def _count_changes(self, x: Layouts) -> Column:
        """Return how many settings each row changes, on the axes that it has so far."""
        own, script, has = self._own, self._script, x.columns.keys()

        def differs(*axes: str) -> Column:
            each = (x.columns[axis] != own.columns[axis] for axis in axes if axis in has)
            return np.asarray(np.any([np.zeros(len(x), bool), *each], axis=0))

        changed = [*map(differs, _SINGLE_AXES), differs(*RECOMPUTE_AXES)]
        if {"tp", "sequence_parallel"} <= has:
            changed.append((x.tp > 1) & (x.sequence_parallel != asks_for_sequence_parallel(script)))
        if {"tp", "etp"} <= has and self.recipe.model.experts:
            changed.append(x.etp != (x.tp if etp_follows_tp(script) else own.etp))
        if "pp" in has:
            split = differs("vpp")
            if "split" in has:
                chunks = self.recipe.layout.chunk_layers
                spelled_out = [each != chunks and not is_even(each) for each, _ in self.splits]
                split |= np.array(spelled_out, dtype=bool)[x.split]
            changed.append((x.pp > 1) & split)
        return np.asarray(np.sum(changed, axis=0))

    def fitting_within(self, changes: int, seconds: float) -> Iterator[Layouts]:
        """Yield the layouts that fit, are that fast, and change that many settings.

        It follows `assume`.
        """
        self.space.keeps = lambda x: self._count_changes(x) <= changes
        waiting = [(0, self._refining.first)]
        stages = self._refining.stages(SAVING_AXES)
        while waiting:
            number, table = waiting.pop()
            table = table.select(table.lower_bound <= seconds)
            size = stages[number].batch_rows * 10
            for start in range(0, len(table), size):
                partial, x = stages[number].refine(table.select(np.s_[start : start + size]))
                waiting += [(number + 1, partial)] if partial else []
                if x and (
                    x := x.select((self._count_changes(x) == changes) & (x.seconds <= seconds))
                ):
                    yield x
