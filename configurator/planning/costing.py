"""Adds pipeline splits, peak memory and step time to tables of complete layouts."""

from collections.abc import Callable, Sequence

import numpy as np

from configurator.cost.constants import Constants
from configurator.cost.job import Job
from configurator.cost.memory import memory
from configurator.cost.shard import Shard
from configurator.cost.stages import Stages, stages_of
from configurator.cost.step_time import step_time
from configurator.layouts.columns import ALL_LAYERS, AXES, FULL, Column, Layouts
from configurator.layouts.space import Space
from configurator.layouts.splits import Split
from configurator.recipes.schema import MAX_LAYERS

BATCH_ROWS = 20_000  # layouts costed at once: enough for NumPy, and small enough for the cache
FEW_ROWS = 500
MOST_STAGE_VALUES = 2**21  # in the largest array of one go
COSTED_COLUMNS = (*AXES, "split", "peak_bytes", "tight", "seconds")


class Costing:
    """Costs tables of layouts for one job. A table's `split` column indexes `splits`."""

    def __init__(
        self,
        space: Space,
        job: Job,
        constants: Constants,
        split_options: Callable[[int, int], Sequence[Split]],
        counted_axes: Sequence[str],
    ) -> None:
        """Set up costing. Each of `counted_axes` is a layer count to minimize, subject to fit."""
        self.space, self.job, self.constants = space, job, constants
        self.splits: list[Split] = []
        self._split_options, self._counted_axes = split_options, counted_axes
        self._split_numbers: dict[int, range] = {}
        self._stacked: tuple[Column, Stages] | None = None

    def with_splits(self, table: Layouts) -> Layouts:
        """Return each row once for each split that is worth trying with its pp and vpp."""
        keys, places = np.unique(table.pp * (2 * MAX_LAYERS) + table.vpp, return_inverse=True)
        numbers = [self._splits_of(key) for key in keys.tolist()]
        first = np.array([each.start for each in numbers], dtype=np.int64)[places]
        rows, options = _repeated(np.array([len(each) for each in numbers], dtype=np.int64)[places])
        return table.select(rows).replace(split=first[rows] + options)

    def _splits_of(self, key: int) -> range:
        if key not in self._split_numbers:
            start = len(self.splits)
            self.splits += self._split_options(*divmod(key, 2 * MAX_LAYERS))
            self._split_numbers[key] = range(start, len(self.splits))
        return self._split_numbers[key]

    def weighed(self, table: Layouts) -> Layouts:
        """Add the columns `peak_bytes` and `tight`. A layout that does not fit is also tight."""

        def peaks(shard: Shard, stages: Stages) -> list[Column]:
            held = memory(shard, stages)
            return [held.total.max(axis=0), held.with_headroom.max(axis=0)]

        peak_bytes, with_headroom = self._costed(table, peaks, 2)
        return table.replace(peak_bytes=peak_bytes, tight=with_headroom > self.job.memory_bytes)

    def timed(self, table: Layouts) -> Layouts:
        def total(shard: Shard, stages: Stages) -> list[Column]:
            return [step_time(shard, stages, self.constants, is_itemised=False).total]

        return table.replace(seconds=self._costed(table, total, 1)[0])

    def fits(self, weighed: Layouts) -> Column:
        return np.asarray(weighed.peak_bytes <= self.job.memory_bytes)

    def fitting(self, table: Layouts) -> Layouts:
        """Return, timed, the rows that fit and their variants that recompute or offload less."""
        table = self.weighed(table)
        table = table.select(self.fits(table))
        return self.timed(Layouts.joined([table, self._with_fewer_layers(table)]))

    def _with_fewer_layers(self, fitting: Layouts) -> Layouts:
        """Return the rows with the fewest layers that fit, and the fewest that leave headroom."""
        x, trials = fitting, []
        if len(x) > FEW_ROWS:  # then it pays to rule out first what has headroom without any
            x = x.select((x.recompute == FULL) | (x.activation_offload > 0))
            is_full = x.recompute == FULL
            without = x.replace(
                recompute=x.recompute * ~is_full, activation_offload=x.activation_offload * is_full
            )
            x = x.select(self.weighed(without).tight)
        for axis in self._counted_axes:
            if axis == "recompute_layers":
                counts = np.array([max(map(max, each.chunk_layers)) for each in self.splits] or [0])
                counts = (
                    counts[x.split] * (x.recompute == FULL) * (x.recompute_layers == ALL_LAYERS)
                )
            else:
                counts = np.maximum(x.columns[axis], 0)
            rows, layers = _repeated(counts * (counts > 1))
            trial = x.select(rows).replace(**{axis: layers}, layers=layers)
            trial = trial.replace(recompute=trial.recompute * (layers > 0))
            if trial:
                trials.append(trial.select((layers == 0) | self.space.allows(trial, axis)))
        if not trials:
            return x.select(np.s_[:0])
        trial = self.weighed(Layouts.joined(trials))
        layers = trial.columns.pop("layers")
        origins = np.cumsum(layers == 0)
        is_fewest = np.zeros(len(trial), dtype=bool)
        for rows in (np.flatnonzero(self.fits(trial)), np.flatnonzero(~trial.tight)):
            is_fewest[rows[np.unique(origins[rows], return_index=True)[1]]] = True
        return trial.select(is_fewest & (layers > 0))

    def _costed(
        self, table: Layouts, cost: Callable[[Shard, Stages], list[Column]], figures: int
    ) -> Column:
        """Return `cost` for each row, as [figure, row]. Large tables are costed in parts."""
        results = np.zeros((figures, len(table)))
        if not table:
            return results
        used, stages = self._stages_for(table.split)
        size = min(MOST_STAGE_VALUES // stages.in_flight[..., 0].size + 1, BATCH_ROWS)
        table = Layouts(**{name: table.columns[name] for name in (*AXES, "split")})
        # The formulas skip what no row of a part has, and offloaded activations take them longest.
        in_order = np.argsort(table.activation_offload != 0, kind="stable")
        for rows in (in_order[n : n + size] for n in range(0, len(table), size)):
            x = table if len(table) <= size else table.select(rows)
            own = stages.take(np.searchsorted(used, x.split), x.recompute_layers)
            results[:, np.s_[:] if x is table else rows] = cost(Shard(self.job, x), own)
        return results

    def _stages_for(self, splits: Column) -> tuple[Column, Stages]:
        """Return split numbers that include `splits`, and their stacked `Stages`."""
        used = np.flatnonzero(np.bincount(splits))
        if self._stacked is None or not set(used.tolist()) <= set(self._stacked[0].tolist()):
            each = [stages_of(self.job.stack, *self.splits[n], heaviest_only=True) for n in used]
            self._stacked = used, Stages.stacked(each)
        return self._stacked


def _repeated(counts: Column) -> tuple[Column, Column]:
    """Return each row's index repeated `counts[row]` times, and each copy's number."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
