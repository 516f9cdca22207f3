"""The tuning loop: runs trials until nothing left is likely to win, or a limit is reached."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from configurator.cost.calibration import Calibration
from configurator.measurements.prediction import Predictor
from configurator.measurements.runs import planned_run
from configurator.tune.history import History
from configurator.tune.next_trial import LIKELY, Chooser
from configurator.tune.records import OK, OUT_OF_MEMORY, TIMEOUT, Metric, Option, Result
from configurator.tune.trial_folder import Trials


class Limits(NamedTuple):
    trials: int  # in the history, so those of earlier starts count
    trial_seconds: float
    total_seconds: float = math.inf  # of this start
    first_trial_seconds: float | None = None


class Tried(NamedTuple):
    option: Option
    result: Result
    predicted_seconds: float  # before any trial
    predicted_gib: float


def with_predictions(
    results: Sequence[tuple[Option, Result]], calibration: Calibration
) -> list[Tried]:
    if not results:
        return []
    predictor = Predictor([planned_run(option.name, option.recipe) for option, _ in results])
    seconds = predictor.step_seconds(calibration.constants).tolist()
    gib = predictor.memory_gib_and_fits(calibration.constants)[0].tolist()
    return [Tried(*pair, *both) for pair, *both in zip(results, seconds, gib, strict=True)]


def _costs(results: Mapping[int, Result], metric: Metric) -> dict[int, float | str]:
    """Return each trial's cost (positive, lower is better), or its status if it failed.

    If any value of the metric is not positive, ratios mean nothing, and all costs are 1.
    """
    values = {n: x.value or 0 for n, x in results.items() if x.status == OK}
    has_ratios = all(value > 0 for value in values.values())
    costs = {n: (1 / x if metric.maximize else x) if has_ratios else 1.0 for n, x in values.items()}
    return {n: costs.get(n, result.status) for n, result in results.items()}


@dataclass
class Tuner:
    options: list[Option]
    trials: Trials
    history: History
    limits: Limits
    calibration: Calibration
    lighter_than: Callable[[Option, float], Sequence[Option]]  # given its predicted GiB
    on_start: Callable[[int, Option], None]  # with the trial's number
    on_result: Callable[[Result], None]

    @property
    def tried(self) -> list[Tried]:
        """The trials in the history, in order, without those that the request no longer allows."""
        known = {option.name: option for option in self.options}
        results = [(known[name], x) for name, x in self.history.results.items() if name in known]
        return with_predictions(results, self.calibration)

    def run(self) -> str:
        """Run trials, and return a sentence that says why they stopped."""
        deadline = time.monotonic() + self.limits.total_seconds
        for name, result in self.history.results.items():
            self._widen_after(name, result)
        while True:
            done = self.history.results
            left_over = (
                x for x in self.options if x.name not in done and self.trials.is_unrecorded(x)
            )
            option = next(left_over, None)
            if option is None:
                option, chance = self._chosen()
                if option is None:
                    return "Every layout is tried, or ruled out by memory."
                if chance < LIKELY:
                    return "No layout left is likely to win."
                if len(done) >= self.limits.trials:
                    return "That is the limit of trials; raise trials= to go on."
            if not self._try(option, deadline):
                return "It stopped at total_time; the same command goes on."

    def _chosen(self) -> tuple[Option | None, float]:
        metric, done = self.trials.metric, self.history.results
        results = {n: done[x.name] for n, x in enumerate(self.options) if x.name in done}
        runs = [planned_run(option.name, option.recipe) for option in self.options]
        chooser = Chooser(runs, self.calibration, costs_are_seconds=metric.name is None)
        choice = chooser.next(_costs(results, metric))
        return (self.options[choice.index], choice.chance) if choice else (None, 0)

    def _try(self, option: Option, deadline: float) -> bool:
        """Run and record a trial. Return False, recording nothing, if the deadline cut it short."""
        limits, number = self.limits, len(self.history.results) + 1
        own_seconds = (number == 1 and limits.first_trial_seconds) or limits.trial_seconds
        if time.monotonic() >= deadline:
            return False
        self.on_start(number, option)
        result = self.trials.run(option, own_seconds, deadline)
        counts = result.status != TIMEOUT or time.monotonic() < deadline
        if counts:
            self.history.record(option, self.trials.metric, result)
            self.on_result(result)
            self._widen_after(option.name, result)
        self.trials.forget(option)
        return counts

    def _widen_after(self, name: str, result: Result) -> None:
        known = {option.name: option for option in self.options}
        if result.status == OUT_OF_MEMORY and name in known:
            [failed] = with_predictions([(known[name], result)], self.calibration)
            lighter = self.lighter_than(failed.option, failed.predicted_gib)
            self.options += [option for option in lighter if option.name not in known]
