"""Fits the time model's constants to measured step times, regularized towards their priors.

The solver is Gauss-Newton on logarithms, reweighted so that large errors count linearly. It is
short enough to spare the planner a dependency on SciPy.
"""

import itertools
import math

import numpy as np

from configurator.cost.constants import Values, prior_of
from configurator.layouts.columns import Column
from configurator.measurements.prediction import Predictor

NOISE = 0.03  # an error of this share is ordinary; larger ones lose influence
ITERATIONS = 40


def fit(
    predictor: Predictor,
    start: Values,
    *,
    freedom: float = 1.0,
    weights: Column | None = None,
    contrasts: Column | None = None,
    frozen: tuple[str, ...] = (),
    guess: Values | None = None,
) -> dict[str, float]:
    """Return `start` with the constants that the runs use fitted to their step times.

    A constant is believed to lie within a quarter of its range of its start, times `freedom`.
    Each row of `contrasts` is a weighted sum of the runs' log errors that should be zero too.
    Keys that begin with one of `frozen` stay as they are. A `guess` only saves iterations.
    """
    runs = predictor.runs
    is_used = np.abs(predictor.slopes(start)).max(axis=1) > 1e-6
    is_fitted = is_used & [not key.startswith(frozen) for key in predictor.keys]
    keys = list(itertools.compress(predictor.keys, is_fitted))
    priors = [prior_of(key) for key in keys]
    centre = np.log([start.get(key, prior.value) for key, prior in zip(keys, priors, strict=True)])
    low, high = np.log([prior.low for prior in priors]), np.log([prior.high for prior in priors])
    spread = (high - low) / 4 * np.array([1 if key.startswith("pace") else freedom for key in keys])
    measured = np.log([run.step_seconds or math.nan for run in runs])
    weight = np.ones(len(runs)) if weights is None else weights
    if contrasts is not None:
        weight = np.concatenate([weight, np.abs(contrasts).max(axis=1)])
        contrasts = contrasts / np.abs(contrasts).max(axis=1, keepdims=True)

    def values_at(point: Column) -> dict[str, float]:
        return {**start, **dict(zip(keys, np.exp(point).tolist(), strict=True))}

    def run_errors_at(point: Column) -> Column:
        return np.asarray((np.log(predictor.step_seconds(values_at(point))) - measured) / NOISE)

    def with_contrasts(errors: Column) -> Column:
        return errors if contrasts is None else np.append(errors, errors @ contrasts.T, axis=-1)

    def loss_at(point: Column) -> float:
        misfit = weight @ np.hypot(with_contrasts(run_errors_at(point)), 1)
        return float(misfit + np.sum(((point - centre) / spread) ** 2) / 2)

    point = centre if guess is None else np.log([guess[key] for key in keys])
    loss = loss_at(point)
    for _ in range(ITERATIONS):
        errors = with_contrasts(run_errors_at(point))
        slopes = with_contrasts(predictor.slopes(values_at(point))[is_fitted] / NOISE)
        weighted = slopes * (weight / np.hypot(errors, 1))
        gradient = weighted @ errors + (point - centre) / spread**2
        curvature = weighted @ slopes.T + np.diag(spread**-2.0)
        free = ~((point <= low) & (gradient > 0) | (point >= high) & (gradient < 0))
        step = np.zeros_like(point)
        step[free] = np.linalg.solve(curvature[np.ix_(free, free)], -gradient[free])
        trials = [np.clip(point + size * step, low, high) for size in (2, 1, 0.5, 0.1)]
        best_loss, best = min(((loss_at(x), x) for x in trials), key=lambda pair: pair[0])
        if best_loss > loss * (1 - 1e-4):
            break
        point, loss = best, best_loss
    return {key: float(f"{value:.4g}") for key, value in values_at(point).items()}
