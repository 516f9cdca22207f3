"""Adjusting the shipped constants to a few of a user's runs, and finding out whether it helped."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from configurator.cost.calibration import Calibration, StepRange
from configurator.errors import InputError, shown
from configurator.layouts.columns import Column
from configurator.measurements.fitting import fit
from configurator.measurements.prediction import Predictor
from configurator.measurements.runs import Run
from configurator.sizing.counts import step_seconds_at_peak

MIN_RUNS = 2
MAX_RUNS = 5000
FOLDS = 8
MOST_TIMES_SLOWER = 100  # than predicted; milliseconds read as seconds give about 1000
# Shipped constants are known about this much better than before any measurement.
FREEDOM = 0.3
# The shipped error counts as this many runs, so that a few lucky ones cannot narrow the range.
SHIPPED_RANGE_RUNS = 4
_DEVIATIONS_IN_RANGE = 1.28  # of a normal distribution, for its central 80%


class Outcome(NamedTuple):
    calibration: Calibration  # the shipped constants if fitting did not help
    runs: int
    # Mean relative errors of step time, each run predicted by a fit that did not see it.
    error_before: float
    error_after: float

    @property
    def helps(self) -> bool:
        return self.error_after < self.error_before


def _folds(runs: Sequence[Run]) -> Column:
    """Return each run's fold. Repeats of a run stay together: one would give the other away."""
    numbers: dict[Hashable, int] = {}
    distinct = [numbers.setdefault((run.job, run.layouts), len(numbers)) for run in runs]
    if len(numbers) < MIN_RUNS:
        raise InputError(
            f"Calibration needs at least {MIN_RUNS} different runs with step_seconds, so that one "
            f"can be left out to test it; there {'is' if len(numbers) == 1 else 'are'} "
            f"{len(numbers)}. Five or more layouts work best."
        )
    return np.asarray(np.array(distinct) % FOLDS)


def _require_plausible(run: Run, seconds: float, predicted_seconds: float) -> None:
    least_seconds = step_seconds_at_peak(run.recipe)
    if seconds < least_seconds and not run.recipe.cluster.gpu.is_cpu:  # its peak is only nominal
        problem = f"is less than the {least_seconds:.3g} s that the cards need at their peak"
    elif seconds > MOST_TIMES_SLOWER * predicted_seconds:
        problem = f"is over {MOST_TIMES_SLOWER} times the predicted {predicted_seconds:.3g} s"
    else:
        return
    raise InputError(
        f"Row {shown(run.row.id)}: step_seconds={seconds:g} {problem}. Give seconds for a whole "
        "global batch, and check gbs and gpus; nothing was written."
    )


def calibrate(all_runs: Sequence[Run], start: Calibration) -> Outcome:
    runs = [run for run in all_runs if run.step_seconds and run.status == "ok"]
    if len(runs) > MAX_RUNS:
        raise InputError(f"Calibration takes at most {MAX_RUNS:,} runs; there are {len(runs):,}.")
    folds = _folds(runs)
    measured = np.array([run.step_seconds for run in runs])
    predictor = Predictor(runs)
    before = predictor.step_seconds(start.constants)
    for run, seconds, predicted in zip(runs, measured, before, strict=True):
        _require_plausible(run, seconds, predicted)
    after = np.empty_like(before)
    for fold in np.unique(folds):
        others = [run for run, own in zip(runs, folds, strict=True) if own != fold]
        fitted = fit(others, start.constants, freedom=FREEDOM)
        after[folds == fold] = predictor.step_seconds(fitted)[folds == fold]
    errors = (float(np.mean(np.abs(seconds / measured - 1))) for seconds in (before, after))
    outcome = Outcome(start, len(runs), *errors)
    if not outcome.helps:
        seen, usual = _pooled_range(np.log(measured / before), start.step_range), start.step_range
        wider = StepRange(min(seen.low, usual.low), max(seen.high, usual.high))
        return outcome._replace(calibration=replace(start, step_range=wider))
    calibration = replace(
        start,
        constants=fit(runs, start.constants, freedom=FREEDOM),
        measured_gpus=tuple(sorted({run.recipe.cluster.gpu.name for run in runs})),
        step_range=_pooled_range(np.log(measured / after), start.step_range),
    )
    return outcome._replace(calibration=calibration)


def _pooled_range(log_errors: Column, shipped: StepRange) -> StepRange:
    shipped_width = np.log(shipped.high / shipped.low) / 2
    squares = (
        np.sum((_DEVIATIONS_IN_RANGE * log_errors) ** 2) + SHIPPED_RANGE_RUNS * shipped_width**2
    )
    factor = min(float(np.exp(np.sqrt(squares / (len(log_errors) + SHIPPED_RANGE_RUNS)))), 50)
    return StepRange(round(1 / factor, 3), round(factor, 3))
