"""The layouts of a script's job, by how many of its settings they change."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from configurator.cost.calibration import Calibration
from configurator.cost.constants import constants_for
from configurator.cost.memory import memory_floor_bytes
from configurator.cost.step_time import time_floor_seconds
from configurator.layouts.columns import Column, Layouts
from configurator.layouts.software import Software
from configurator.layouts.splits import Split, even_split, is_even
from configurator.planning.as_launched import costed_job
from configurator.planning.search import Search
from configurator.recipes.schema import RECOMPUTE_MODES
from configurator.review.imported import Imported
from configurator.review.proposals import (
    asks_for_sequence_parallel,
    etp_follows_tp,
    fixes_padded_vocab,
)

MOST_CHANGES = 10  # the seven coarse axes, the split, ZeRO and recomputation


class ScriptSearch(Search):
    """A search around a script's own layout."""

    def __init__(self, job: Imported, held: set[str], calibration: Calibration) -> None:
        recipe, own = job.recipe, job.recipe.layout
        # Each proposal is read back with all of the script's flags, also after they were fixed.
        recipe = replace(recipe, launch=replace(recipe.launch, extra_args=()))
        if not fixes_padded_vocab(job):
            recipe = replace(recipe, model=replace(recipe.model, padded_vocab=None))
        pins = {
            "zero": tuple({own.zero, max(own.zero, 1)}),  # less sharding is never faster by much
            "recompute": RECOMPUTE_MODES,
            "recompute_layers": tuple({None, own.recompute_layers}),
            **{axis: (getattr(own, axis),) for axis in held},
        }
        super().__init__(recipe, pins, calibration.constants)
        self._tries_partial_recompute = "recompute" not in held
        self._script, self._calibration, self._own = job, calibration, Layouts.of([own])
        self._rebalances = False
        self._coarse_changes = self._count_coarse_changes(self._coarse)

    def assume(self, software: Software, *, rebalances: bool = False) -> None:
        """Cost layouts with `software`. Unless `rebalances`, a split is the script's or even."""
        self.job = costed_job(replace(self._script, recipe=self.recipe, software=software))
        self.constants = constants_for(self._calibration.constants, self.job)
        if rebalances != self._rebalances:
            self._rebalances, self._split_numbers = rebalances, {}

    def _split_options(self, pp: int, vpp: int) -> tuple[Split, ...]:
        own = self.recipe.layout
        if not self._rebalances and (pp, vpp) == (own.pp, own.vpp) and own.chunk_layers:
            return (Split(own.chunk_layers, own.mtp_before_loss),)
        if not self._rebalances and (even := even_split(self.recipe.model.layers, pp, vpp)):
            return (Split(even),)
        return super()._split_options(pp, vpp)

    def _count_coarse_changes(self, x: Layouts) -> Column:
        own, script = self._own, self._script
        changed = [x.columns[axis] != own.columns[axis] for axis in ("tp", "pp", "cp", "ep", "mbs")]
        changed.append((x.tp > 1) & (x.sequence_parallel != asks_for_sequence_parallel(script)))
        if self.recipe.model.experts:
            changed.append(x.etp != (x.tp if etp_follows_tp(script) else own.etp))
        return np.asarray(np.sum(changed, axis=0))

    def _count_changes(self, x: Layouts) -> Column:
        own, chunks = self._own, self.recipe.layout.chunk_layers
        spelled_out = np.array([each != chunks and not is_even(each) for each, _ in self.splits])
        split = (x.pp > 1) & ((x.vpp != own.vpp) | spelled_out[x.split])
        recompute = (x.recompute != own.recompute) | (x.recompute_layers != own.recompute_layers)
        return np.asarray(self._count_coarse_changes(x) + split + recompute + (x.zero != own.zero))

    def fitting_within(self, changes: int, seconds: float) -> Iterator[Layouts]:
        """Yield the layouts that fit, are that fast, and change that many settings."""
        rows, zeros = np.flatnonzero(self._coarse_changes <= changes), self.space.values["zero"]
        rows = rows[self._coarse_changes[rows] >= changes - 3]
        if len(rows):
            lightest = memory_floor_bytes(self._coarse_shard(rows, max(zeros)))
            fastest = time_floor_seconds(self._coarse_shard(rows, min(zeros)), self.constants)
            rows = rows[(lightest <= self.job.memory_bytes) & (fastest <= seconds)]
        for batch in self._batches(rows):
            table = self._fitting(self._coarse.select(batch))
            if table is not None:
                table = table.select(
                    (self._count_changes(table) == changes) & (table.seconds <= seconds)
                )
                if len(table):
                    yield table
