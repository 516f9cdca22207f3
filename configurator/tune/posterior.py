"""What the trials so far say about the untried layouts: how fast they are, and whether they fit.

RESIDUAL, the two reaches, NOISE and ROUGHNESS were chosen on the published sweeps (docs/tuning.md).
PEAK_ERROR is the memory model's error. MINOR_STEP and LIMIT_ERROR are a judgement.
Errors are in logarithms, so relative.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from configurator.cost.constants import Values, prior_of
from configurator.layouts.columns import (
    ALLGATHER,
    DEEPEP,
    HYBRIDEP,
    SELECTIVE,
    Column,
    Layouts,
    has_module,
    recomputed_share,
)
from configurator.measurements.calibrating import FREEDOM
from configurator.measurements.prediction import Predictor
from configurator.recipes.layout import RECOMPUTABLE_MODULES, Layout

# What no constant explains is a smooth trend and a local deviation, each of this size.
RESIDUAL = 0.08
TREND_REACH, LOCAL_REACH = 4.0, 0.5  # layouts this many doublings apart share 1/e of it
MINOR_STEP = 0.01  # in doublings: a change that leaves the groups and the micro-batch as they are
NOISE = 0.02  # between repeats of one trial
# On one cluster all these errors may be this many times as large. Each step from 1 halves the odds.
ROUGHNESS = (0.25, 0.5, 1, 2, 4, 8, 16)
SLOWDOWN_ERROR = 0.1  # of all layouts together, where the calibration suits the cluster
ANY_SLOWDOWN = 3.0  # where it does not, or the unit is unknown: so wide that only trials set it

LIMIT_ERROR = 0.05  # of the predicted peak at which a GPU really is full
PEAK_ERROR = 0.02  # of one layout's predicted peak against another's


class Forecast(NamedTuple):
    log_cost: Column
    chance: Column  # of being faster than the best so far by the margin, noise apart


def likeness_of(layouts: Sequence[Layout]) -> Column:
    """Return the correlation between the prediction errors of each pair of layouts."""
    x = Layouts.of(layouts)
    dp, layers = np.array([(y.dp, sum(map(sum, y.chunk_layers or ((1,),)))) for y in layouts]).T
    recomputed = recomputed_share(x, layers / (x.pp * x.vpp))
    degrees = np.log2([x.tp, x.pp, x.cp, x.ep, x.etp, dp, x.mbs])
    # From ZeRO 2 on, every micro-batch talks to the other replicas.
    major = [*degrees, recomputed, np.maximum(x.zero, 1), x.offload]
    major += [x.dispatcher == kind for kind in (ALLGATHER, DEEPEP, HYBRIDEP)]
    major += [x.ep_overlap, x.activation_offload != 0]
    minor = [np.log2(x.vpp), x.zero > 0, x.sequence_parallel, x.recompute == SELECTIVE]
    minor += [
        x.cuda_graphs,  # the same kernels: what they gain is in the host's constants
        x.loss,
        *(has_module("recompute_modules", x.recompute_modules, y) for y in RECOMPUTABLE_MODULES),
    ]
    places = np.vstack([major, MINOR_STEP * np.array(minor)])
    doublings = sum(np.abs(axis[:, None] - axis) for axis in places)
    return np.asarray((np.exp(-doublings / TREND_REACH) + np.exp(-doublings / LOCAL_REACH)) / 2)


def _log_deviation(key: str) -> float:
    """Return the standard deviation of a constant's logarithm; 0 for the overall slowdown."""
    prior = prior_of(key)
    return 0 if key.startswith("pace") else FREEDOM * math.log(prior.high / prior.low) / 4


class Speeds:
    """A mixture of Gaussian processes around the cost model, linearised in its constants."""

    def __init__(
        self, predictor: Predictor, values: Values, likeness: Column, *, in_seconds: bool
    ) -> None:
        self._predictor, self._values, self._in_seconds = predictor, values, in_seconds
        self._deviations = np.array([_log_deviation(key) for key in predictor.keys])
        self._residual = 2 * RESIDUAL**2 * likeness
        self.log_seconds = np.log(predictor.step_seconds(values))
        self._effects = predictor.slopes(values) * self._deviations[:, None]
        self._shipped = self.log_seconds, self._effects.T @ self._effects + self._residual

    def _refitted(self, tried: Sequence[int], log_costs: Column) -> tuple[Column, Column]:
        """Return the prior mean and covariance, linearised at the constants that fit the trials.

        A layer takes as long as the slower of host and GPU, so the shipped constants' tangent
        alone would go on crediting a faster host where the GPU is already the limit.
        """
        effects, keys = self._effects[:, tried], self._predictor.keys
        shared = self._shipped[1][np.ix_(tried, tried)] + ANY_SLOWDOWN**2
        errors = log_costs - self.log_seconds[tried]
        weights = np.linalg.solve(shared + NOISE**2 * np.eye(len(tried)), errors - errors.mean())
        priors = [prior_of(key) for key in keys]
        start = np.array([self._values.get(k, x.value) for k, x in zip(keys, priors, strict=True)])
        low, high = np.array([(x.low, x.high) for x in priors]).T
        moved = start * np.exp(effects @ weights * self._deviations)
        moved = np.clip(moved, np.minimum(low, start), np.maximum(high, start))
        values = {**self._values, **dict(zip(keys, moved.tolist(), strict=True))}
        slopes = self._predictor.slopes(values)
        mean = np.log(self._predictor.step_seconds(values)) - np.log(moved / start) @ slopes
        effects = slopes * self._deviations[:, None]
        return mean, effects.T @ effects + self._residual

    def forecast(self, costs: Mapping[int, float], margin: float) -> Forecast:
        """Predict every layout's cost, and its chance to beat the best by `margin`.

        A process for each tangent, roughness and prior of the slowdown is weighed by its evidence.
        """
        tried = sorted(costs)
        log_costs = np.log([costs[n] for n in tried])
        best = tried[log_costs.argmin()]
        tangents = self._shipped, self._refitted(tried, log_costs)
        evidence, means, chances = [], [], []
        for (log_seconds, own), roughness in itertools.product(tangents, ROUGHNESS):
            errors = log_costs - log_seconds[tried]
            gap_variance = np.diag(own) + own[best, best] - 2 * own[best]
            priors = [(errors.mean(), ANY_SLOWDOWN / roughness)]
            if self._in_seconds:
                priors.append((0.0, SLOWDOWN_ERROR))
            for slowdown, slowdown_error in priors:
                shared = own[tried] + slowdown_error**2
                root = np.linalg.cholesky(shared[:, tried] + NOISE**2 * np.eye(len(tried)))
                whitening = np.linalg.inv(root)
                surprises, gains = whitening @ (errors - slowdown), whitening @ shared
                mean = log_seconds + slowdown + surprises @ gains
                left = gap_variance - np.sum((gains - gains[:, [best]]) ** 2, axis=0)
                spread = roughness * np.sqrt(np.maximum(left, 1e-12))
                misfit = surprises @ surprises / roughness**2 / 2
                log_prior = -abs(math.log(roughness))
                evidence.append(log_prior - misfit - np.log(roughness * np.diag(root)).sum())
                means.append(mean)
                chances.append(_normal_below((mean[best] - mean + math.log1p(-margin)) / spread))
        weights = _shares(np.array(evidence))
        return Forecast(weights @ means, weights @ chances)


def chance_to_fit(fill: Column, fitted: Sequence[int], overflowed: Sequence[int]) -> Column:
    """Return each layout's chance to fit, having learned at which `fill` the GPUs overflow.

    `fill` is the predicted peak over the capacity.
    """
    log_fill = np.log(fill)
    limits = np.arange(min(log_fill.min(), 0) - 1, max(log_fill.max(), 0) + 1, PEAK_ERROR / 2)
    # A logistic curve's deviation is pi / sqrt(3) times its scale.
    room = (limits - log_fill[:, None]) / PEAK_ERROR * math.pi / math.sqrt(3)
    log_fits = -np.logaddexp(0, -room)
    # Student's t with three degrees: a GPU that others use too may be full at half.
    log_posterior = -2 * np.log1p((limits / LIMIT_ERROR) ** 2 / 3)
    log_posterior += log_fits[list(fitted)].sum(axis=0) + (log_fits - room)[list(overflowed)].sum(
        axis=0
    )
    return np.asarray(np.exp(log_fits) @ _shares(log_posterior))


def _shares(log_weights: Column) -> Column:
    weights = np.exp(log_weights - log_weights.max())
    return np.asarray(weights / weights.sum())


def _normal_below(deviations: Column) -> Column:
    return np.array([math.erfc(x) / 2 for x in (-deviations / math.sqrt(2)).tolist()])
