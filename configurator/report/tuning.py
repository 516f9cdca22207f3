"""A tuning run, as text and as data: predicted against measured, and the failures apart."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configurator.report.plan_data import layout_data
from configurator.report.tables import figure, rounded, table_text
from configurator.sizing.counts import flops_per_sequence
from configurator.tune.loop import Tried
from configurator.tune.records import (
    CRASH,
    NO_METRIC,
    OK,
    OUT_OF_MEMORY,
    TIMEOUT,
    Metric,
    Option,
    Result,
)

NO_LOG = "no_log"  # only of a candidate that was to be launched by hand
FAILURES = {
    OUT_OF_MEMORY: "ran out of memory",
    CRASH: "crashed",
    TIMEOUT: "timed out",
    NO_METRIC: "never printed the metric",
    NO_LOG: "has no log",
}


@dataclass(frozen=True)
class Tuning:
    tried: Sequence[Tried]  # in the order of their trials
    metric: Metric
    history: Path
    recipe_file: Path | None  # the winner's
    notes: Sequence[str]
    log_of: Callable[[Option], Path | None]
    extras: Callable[[Option], dict[str, Any]] = lambda _: {}

    @property
    def ranked(self) -> list[Tried]:
        """The trials that succeeded, best first."""
        succeeded = (trial for trial in self.tried if trial.result.status == OK)
        return sorted(succeeded, key=lambda x: x.result.value or 0, reverse=self.metric.maximize)

    @property
    def failures(self) -> list[Tried]:
        return [trial for trial in self.tried if trial.result.status != OK]


def _value_text(value: float) -> str:
    """Return a metric's value, of any size or sign. Rates in the thousands get no exponent."""
    return figure(value) if 1000 <= value < 1e15 else f"{value:.4g}"


def outcome_text(result: Result, metric: Metric) -> str:
    if result.status != OK:
        return FAILURES.get(result.status, result.status)
    value = result.value or 0
    return f"{metric.name} {_value_text(value)}" if metric.name else f"{value:.3g} s a step"


def rates(trial: Tried, seconds: float | None) -> dict[str, float] | None:
    if not seconds:
        return None
    recipe = trial.option.recipe
    samples = recipe.training.gbs / seconds
    flops = samples * flops_per_sequence(recipe.model, recipe.training) / recipe.cluster.gpus
    return {
        "step_seconds": rounded(seconds),
        "samples_per_second": rounded(samples),
        "tflops_per_gpu": rounded(flops / 1e12),
    }


def _trial_data(tuning: Tuning, trial: Tried) -> dict[str, Any]:
    option, result = trial.option, trial.result
    log = tuning.log_of(option)
    return {
        "name": option.name,
        "status": result.status,
        "layout": layout_data(option.recipe),
        **tuning.extras(option),
        "value": result.value,
        "predicted": rates(trial, trial.predicted_seconds),
        "measured": rates(trial, result.step_seconds),
        "predicted_memory_gib": rounded(trial.predicted_gib),
        "measured_memory_gib": result.peak_memory_gib,
        "detail": result.detail,
        "log": log and str(log),
    }


def tuning_document(tuning: Tuning) -> dict[str, Any]:
    ranked, metric = tuning.ranked, tuning.metric
    return {
        "metric": metric.name or "step_seconds",
        "direction": "max" if metric.maximize else "min",
        "best": ranked[0].option.name if ranked else None,
        "recipe": tuning.recipe_file and str(tuning.recipe_file),
        "history": str(tuning.history),
        "notes": list(tuning.notes),
        "trials": [_trial_data(tuning, trial) for trial in tuning.tried],
    }


def tuning_rows(tuning: Tuning) -> list[dict[str, Any]]:
    def flat(data: dict[str, Any]) -> dict[str, Any]:
        kinds = ("predicted", "measured")
        figures = {
            f"{x}_{key}": (data[x] or {}).get(key) for x in kinds for key in data["predicted"]
        }
        return (
            {k: data[k] for k in ("name", "status", "value")} | figures | {"detail": data["detail"]}
        )

    return [flat(_trial_data(tuning, x)) for x in (*tuning.ranked, *tuning.failures)]


def table_rows(tuning: Tuning) -> list[dict[str, Any]]:
    """Return a row for each trial that succeeded, with cells of the form measured (predicted)."""
    titles = {"step_seconds": "step s", "samples_per_second": "samples/s"}
    titles["tflops_per_gpu"] = "TFLOP/s a GPU"
    rows = []
    for rank, trial in enumerate(tuning.ranked, start=1):
        measured = rates(trial, trial.result.step_seconds)
        row: dict[str, Any] = {"#": rank, "layout": trial.option.name}
        if tuning.metric.name:
            row[f"{tuning.metric.name} "] = _value_text(trial.result.value or 0)
        for key, predicted in (rates(trial, trial.predicted_seconds) or {}).items():
            row[titles[key]] = f"{figure(measured[key]) if measured else '-'} ({figure(predicted)})"
        rows.append(row)
    return rows


def print_tuning(tuning: Tuning) -> None:
    if rows := table_rows(tuning):
        print("Measured values, with the prediction in brackets:\n")
        print(table_text(rows, left=["layout"], bold_first=True))
        print()
    if tuning.failures:
        print("Failures:" if rows else "No trial succeeded:")
    for option, result, _, _ in tuning.failures:
        log = tuning.log_of(option)
        line = f"  {option.name} {outcome_text(result, tuning.metric)}."
        print(f"{line} See {log}" if log else line)
        if result.detail:
            print(textwrap.indent(result.detail, "    "))
    if tuning.failures:
        print()
    print(*tuning.notes, f"History: {tuning.history}", sep="\n")
    if tuning.recipe_file:
        print(f"Recipe: {tuning.recipe_file}")
