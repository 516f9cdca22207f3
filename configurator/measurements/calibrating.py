"""Adjusting the shipped constants to a few of a user's runs, and finding out whether it helped."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from configurator.cost.calibration import Calibration, StepRange, features_of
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
# The error that is left on a calibrated cluster, as a rule (docs/cost-model.md). It counts as so
# many runs, so that a few lucky ones cannot narrow the range much further.
USUAL_ERROR, USUAL_ERROR_RUNS = 0.08, 4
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
    """Return each run's cross-validation fold. Repeats of a run share a fold."""
    numbers: dict[Hashable, int] = {}
    distinct = [numbers.setdefault((run.job, run.layouts), len(numbers)) for run in runs]
    if len(numbers) < MIN_RUNS:
        raise InputError(
            f"Calibration needs at least {MIN_RUNS} different runs with step_seconds, so that one "
            f"can be left out to test it; there {'is' if len(numbers) == 1 else 'are'} "
            f"{len(numbers)}. Five or more layouts work best."
        )
    return np.asarray(np.array(distinct) % FOLDS)


def implausibility(run: Run, predicted_seconds: float) -> str | None:
    """Return why a run's step time cannot be right, as the end of a sentence, or None."""
    seconds, least_seconds = run.step_seconds or 0, step_seconds_at_peak(run.recipe)
    least_seconds /= 1 + (run.job.lora_rank > 0 or run.job.packed)  # they skip some of the FLOPs
    if seconds < least_seconds and not run.recipe.cluster.gpu.is_cpu:  # its peak is only nominal
        return f"is less than the {least_seconds:.3g} s that the GPUs need at their peak"
    if seconds > MOST_TIMES_SLOWER * predicted_seconds:
        return f"is over {MOST_TIMES_SLOWER} times the predicted {predicted_seconds:.3g} s"
    return None


def calibrate(all_runs: Sequence[Run], start: Calibration) -> Outcome:
    runs = [run for run in all_runs if run.step_seconds and run.status == "ok"]
    if len(runs) > MAX_RUNS:
        raise InputError(f"Calibration takes at most {MAX_RUNS:,} runs; there are {len(runs):,}.")
    folds = _folds(runs)
    measured = np.array([run.step_seconds for run in runs])
    predictor = Predictor(runs)
    before = predictor.step_seconds(start.constants)
    for run, predicted in zip(runs, before, strict=True):
        if problem := implausibility(run, predicted):
            raise InputError(
                f"Row {shown(run.row.id)}: step_seconds={run.step_seconds:g} {problem}. Give "
                "seconds for a whole global batch, and check gbs and gpus; nothing was written."
            )
    after = np.empty_like(before)
    for fold in np.unique(folds):
        fitted = fit(predictor, start.constants, freedom=FREEDOM, weights=1.0 * (folds != fold))
        after[folds == fold] = predictor.step_seconds(fitted)[folds == fold]
    errors = (float(np.mean(np.abs(seconds / measured - 1))) for seconds in (before, after))
    outcome = Outcome(start, len(runs), *errors)
    log_errors = np.log(measured / (after if outcome.helps else before))
    has_experts = np.array([run.recipe.model.experts > 0 for run in runs])
    ranges: dict[str, Any] = {}
    for name, own in (("step_range", ~has_experts), ("expert_step_range", has_experts)):
        if own.any() and outcome.helps:
            ranges[name] = _pooled_range(log_errors[own], USUAL_ERROR)
        elif own.any():  # the cluster stays uncalibrated, and so does its usual error
            usual = getattr(start, name)
            error = np.log(usual.high / usual.low) / 2 / _DEVIATIONS_IN_RANGE
            ranges[name] = _pooled_range(log_errors[own], error).including(usual)
    if not outcome.helps:
        return outcome._replace(calibration=replace(start, **ranges))
    calibration = replace(
        start,
        constants=fit(predictor, start.constants, freedom=FREEDOM),
        measured_gpus=tuple(sorted({run.recipe.cluster.gpu.name for run in runs})),
        measured_features=tuple(sorted({x for run in runs for x in features_of(run.recipe)})),
        **ranges,
    )
    return outcome._replace(calibration=calibration)


def _pooled_range(log_errors: Column, usual_error: float) -> StepRange:
    squares = np.sum(log_errors**2) + USUAL_ERROR_RUNS * usual_error**2
    deviation = np.sqrt(squares / (len(log_errors) + USUAL_ERROR_RUNS))
    factor = min(float(np.exp(_DEVIATIONS_IN_RANGE * deviation)), 50)
    return StepRange(round(1 / factor, 3), round(factor, 3))
