"""Which layout to try next. docs/tuning.md explains the method."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from configurator.cost.calibration import Calibration
from configurator.cost.job import GIB
from configurator.layouts.columns import Column, Layouts
from configurator.measurements.prediction import Predictor
from configurator.measurements.runs import Run
from configurator.recipes.schema import Layout
from configurator.tune.posterior import Speeds, chance_to_fit, likeness_of
from configurator.tune.records import OUT_OF_MEMORY

MARGIN = 0.02  # a smaller gain is not worth a trial
LIKELY = 0.05  # nor is a smaller chance of that gain
FAILS_ALIKE = 0.25  # the chance that what broke one trial breaks a very similar one too
FEATURE_FAILS = 0.5  # the chance that a feature which has never run here is what broke a trial

# By the run's index: a positive cost, lower being better, or the status of a failure.
Outcomes = Mapping[int, float | str]


class Choice(NamedTuple):
    index: int  # type: ignore[assignment]  # into runs; it hides tuple.index
    chance: float  # that it runs, and beats the best so far by MARGIN; 1 before any success
    expected_seconds: float  # in the costs' unit, once there is a cost


class Chooser:
    """Chooses among one job's layouts. It is stateless, and ignores measurements in `runs`."""

    def __init__(
        self, runs: Sequence[Run], calibration: Calibration, *, costs_are_seconds: bool = True
    ) -> None:
        predictor, values = Predictor(runs), calibration.constants
        layouts, self.peak_gib = predictor.layouts_and_peak_gib(values)
        self._fill = self.peak_gib * GIB / runs[0].job.memory_bytes
        self._likeness = likeness_of(layouts)
        self._features = _features_of(layouts)
        self._speeds = Speeds(predictor, values, self._likeness, in_seconds=costs_are_seconds)

    def ruled_out_gib(self, outcomes: Outcomes) -> float:
        """Return the predicted peak from which on nothing more is tried, or infinity.

        It is the least that ran out of memory, but never as little as has been seen to fit.
        """
        overflowed_gib = self.peak_gib[_overflowed(outcomes)].min(initial=math.inf)
        fitted_gib = self.peak_gib[list(_costs(outcomes))].max(initial=0)
        return max(float(overflowed_gib), math.nextafter(fitted_gib, math.inf))

    def next(self, outcomes: Outcomes) -> Choice | None:
        """Return the most promising untried layout, or None if all are tried or ruled out."""
        limit_gib, costs = self.ruled_out_gib(outcomes), _costs(outcomes)
        left = self.peak_gib < limit_gib
        left[list(outcomes)] = False
        if not left.any():
            return None
        # What overflowed with less than another fitted in has a fault of its own.
        full = [n for n in _overflowed(outcomes) if self.peak_gib[n] >= limit_gib]
        broken = sorted(set(outcomes) - set(costs) - set(full))
        works = chance_to_fit(self._fill, list(costs), full)
        works *= np.prod(1 - FAILS_ALIKE * self._likeness[broken], axis=0)
        unproven = self._features[~self._features[:, list(costs)].any(axis=1)]
        works *= (1 - FEATURE_FAILS) ** (unproven[:, broken].sum(axis=1) @ unproven)
        if costs:
            log_cost, faster = self._speeds.forecast(costs, MARGIN)
            merit = works * faster
        else:
            log_cost = self._speeds.log_seconds
            merit = works / np.exp(log_cost)  # the throughput to expect
        index = int(np.where(left, merit, -1).argmax())
        return Choice(index, float(merit[index]) if costs else 1.0, math.exp(log_cost[index]))


def _features_of(layouts: Sequence[Layout]) -> Column:
    """Return [feature, layout]: which layouts use each feature that a cluster may lack."""
    x = Layouts.of(layouts)
    features = [x.ep_overlap, x.cuda_graphs, x.activation_offload, x.offload]
    features += [column == n for column in (x.dispatcher, x.loss) for n in set(column) - {0}]
    return np.asarray(np.array(features) != 0)


def _costs(outcomes: Outcomes) -> dict[int, float]:
    return {n: cost for n, cost in sorted(outcomes.items()) if not isinstance(cost, str)}


def _overflowed(outcomes: Outcomes) -> list[int]:
    return sorted(n for n, outcome in outcomes.items() if outcome == OUT_OF_MEMORY)
