"""Many runs costed at once, row by row, with the search's own formulas."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from configurator.cost.constants import PRIORS, Constants, Values, key_of
from configurator.cost.job import GIB, Job
from configurator.cost.job_columns import form_of, rows_of, stacked
from configurator.cost.memory import Memory, memory
from configurator.cost.shard import Shard
from configurator.cost.stages import Stages, stages_in
from configurator.cost.step_time import step_time
from configurator.layouts.columns import Column, Layouts
from configurator.measurements.runs import Run
from configurator.recipes.schema import Layout

_NUDGE = 1e-4


class _Batch(NamedTuple):
    """Rows whose models have the same ops, and so can be costed as one job."""

    rows: Column
    shard: Shard
    stages: Stages
    memory: Memory


def _batches(jobs: Sequence[Job], layouts: Sequence[Layout]) -> list[_Batch]:
    rows_by_form = defaultdict(list)
    for row, job in enumerate(jobs):
        rows_by_form[form_of(job)].append(row)
    batches = []
    for rows in rows_by_form.values():
        shard = Shard(stacked([jobs[n] for n in rows]), Layouts.of([layouts[n] for n in rows]))
        stages = Stages.stacked(
            [stages_in(jobs[n].stack, layouts[n], heaviest_only=True) for n in rows]
        )
        batches.append(_Batch(np.array(rows), shard, stages, memory(shard, stages)))
    return batches


class Predictor:
    """Predicts many runs under any constants. What does not depend on them is computed once."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = runs
        self._run_of_row = np.repeat(np.arange(len(runs)), [len(run.layouts) for run in runs])
        self._first_rows = np.flatnonzero(np.diff(self._run_of_row, prepend=-1))
        self._layouts = [layout for run in runs for layout in run.layouts]
        jobs = [run.job for run in runs for _ in run.layouts]
        self._batches = _batches(jobs, self._layouts)
        self._place_of_row = np.argsort(np.concatenate([batch.rows for batch in self._batches]))
        self._peak_bytes = self._by_row([x.memory.total.max(axis=0) for x in self._batches])
        room_bytes = [job.memory_bytes for job in jobs]
        self._excess_bytes = np.maximum(self._peak_bytes - room_bytes, 0)
        wanted_bytes = self._by_row([x.memory.with_headroom.max(axis=0) for x in self._batches])
        self._is_tight = (wanted_bytes > room_bytes) & (self._excess_bytes == 0)
        # For each constant, the keys that these runs use, and which of them each row uses.
        self._keys = {}
        for name in PRIORS:
            used = [key_of(name, run.job) for run in runs]
            keys, key_of_run = np.unique(used, return_inverse=True)
            self._keys[name] = keys.tolist(), key_of_run[self._run_of_row]
        # A fit tries four points, and then asks for the errors and the slopes at the best.
        self._recent_seconds = functools.lru_cache(maxsize=4)(self._seconds_by_row)

    @property
    def keys(self) -> list[str]:
        return [key for keys, _ in self._keys.values() for key in keys]

    def _by_row(self, of_batches: Sequence[Column]) -> Column:
        return np.asarray(np.concatenate(of_batches)[self._place_of_row])

    def _constants_by_row(self, values: Values) -> Column:
        """Return [constant, row]."""
        return np.array(
            [
                np.array([values.get(key, PRIORS[name].value) for key in keys])[key_of_row]
                for name, (keys, key_of_row) in self._keys.items()
            ]
        )

    def _seconds_by_row(self, items: tuple[tuple[str, float], ...]) -> Column:
        table = self._constants_by_row(dict(items))
        return self._by_row(
            [
                step_time(x.shard, x.stages, Constants(*table[:, x.rows])).total
                for x in self._batches
            ]
        )

    def _seconds_and_rows(self, values: Values) -> tuple[Column, Column]:
        seconds = self._recent_seconds(tuple(values.items()))
        rows = np.lexsort((seconds, self._excess_bytes, self._run_of_row))[self._first_rows]
        return seconds[rows], rows

    def step_seconds(self, values: Values) -> Column:
        return self._seconds_and_rows(values)[0]

    def slopes(self, values: Values) -> Column:
        """Return d log(time) / d log(constant), as [key, run].

        A run reads one key of each constant, so it is costed once for each, in one go.
        """
        (seconds, chosen), table = self._seconds_and_rows(values), self._constants_by_row(values)
        count = len(PRIORS)
        nudged = np.empty((count, len(self.runs)))
        for batch in self._batches:
            places = np.flatnonzero(np.isin(batch.rows, chosen))
            copies, rows = np.tile(places, count), batch.rows[places]
            shard = Shard(rows_of(batch.shard.job, copies), batch.shard.layouts.select(copies))
            factors = np.exp(_NUDGE * np.eye(count)).repeat(len(places), axis=1)
            constants = Constants(*(table[:, batch.rows[copies]] * factors))
            total = step_time(shard, rows_of(batch.stages, copies), constants).total
            nudged[:, self._run_of_row[rows]] = total.reshape(count, -1)
        by_constant = np.log(nudged / seconds) / _NUDGE
        return np.concatenate(
            [
                slope * (key_of_row[chosen] == np.arange(len(keys))[:, None])
                for slope, (keys, key_of_row) in zip(by_constant, self._keys.values(), strict=True)
            ]
        )

    def layouts_and_peak_gib(self, values: Values) -> tuple[list[Layout], Column]:
        """Return the layout that stands for each run, and all that its heaviest rank holds."""
        rows = self._seconds_and_rows(values)[1]
        return [self._layouts[row] for row in rows], self._peak_bytes[rows] / GIB

    def tight(self, values: Values) -> Column:
        """Return whether each run fits, but with less than its headroom to spare."""
        return np.asarray(self._is_tight[self._seconds_and_rows(values)[1]])

    def memory_gib_and_fits(self, values: Values) -> tuple[Column, Column]:
        """Return each run's GiB, by its `memory_kind` and `memory_rank`, and whether it fits."""
        rows, peaks = self._seconds_and_rows(values)[1], np.zeros(len(self._layouts))
        for batch in self._batches:
            held = batch.memory
            kinds = {
                "allocated": held.allocated,
                "reserved": held.reserved,
                "nvidia-smi": held.total,
            }
            for column, row in enumerate(batch.rows):
                run = self.runs[self._run_of_row[row]]
                stages = kinds[run.memory_kind][:, column]
                by_rank = {"first": stages[0], "last": stages[-1]}
                peaks[row] = by_rank.get(run.memory_rank, stages.max())
        return peaks[rows] / GIB, self._excess_bytes[rows] == 0
