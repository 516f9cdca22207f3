"""Replay the tuner on the sweeps of data/runs.csv. --write updates docs/tuning.md.

python scripts/replay.py [--write]
"""

import argparse
import itertools
import math
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accuracy import markdown
from published import Fitter, grouped, published_runs
from scoring import answers

from configurator.cost.calibration import Calibration, shipped_calibration
from configurator.measurements.runs import Run
from configurator.tune.next_trial import LIKELY, MARGIN, Choice, Chooser

PAGE = Path(__file__).parent.parent / "docs" / "tuning.md"
MIN_ROWS = 10
NEAR = 1.02  # times the sweep's best step time
THRESHOLDS = sorted({0.02, LIKELY, 0.1, 0.2, 0.3})


class Sweep(NamedTuple):
    name: str
    runs: list[Run]
    calibration: Calibration  # fitted without the sweep's model

    @property
    def slowdowns(self) -> list[float]:
        """Each row's step time over the best; infinite for a failure."""
        seconds = [run.step_seconds or math.inf for run in self.runs]
        return [x / min(seconds) for x in seconds]


def model_of(run: Run) -> Hashable:
    """Return what runs of one model share. They may differ in depth, heads and vocabulary."""
    model = run.recipe.model
    return model.hidden, model.active_ffn, bool(model.experts), model.shared_expert_ffn


def left_out_sweeps(fold_of: Callable[[Run], Hashable]) -> list[Sweep]:
    runs, fitter, shipped = (
        published_runs("runs.csv"),
        Fitter(published_runs()),
        shipped_calibration(),
    )
    calibrations: dict[Hashable, Calibration] = {}
    sweeps = []
    for name, members in grouped(runs, lambda run: run.row.cells.get("sweep")).items():
        if len(members) < MIN_ROWS:
            continue
        if (fold := fold_of(runs[members[0]])) not in calibrations:
            constants = fitter.constants(lambda x, own=fold: fold_of(x) == own, shipped.constants)
            calibrations[fold] = replace(shipped, constants=constants)
        sweeps.append(Sweep(str(name), [runs[n] for n in members], calibrations[fold]))
    return sweeps


def tuned(sweep: Sweep, *, costs_are_seconds: bool = True) -> list[Choice]:
    """Every choice of a tuner that never stops early. It sees a result only after the trial."""
    unmeasured = [
        replace(run, status="ok", step_seconds=None, peak_memory_gib=None) for run in sweep.runs
    ]
    chooser = Chooser(unmeasured, sweep.calibration, costs_are_seconds=costs_are_seconds)
    outcomes: dict[int, float | str] = {}
    choices = []
    while choice := chooser.next(outcomes):
        run = sweep.runs[choice.index]
        outcomes[choice.index] = run.step_seconds or run.status
        choices.append(choice)
    return choices


def trials_needed(sweep: Sweep, order: Sequence[int]) -> float:
    slowdowns = sweep.slowdowns
    return next((count for count, n in enumerate(order, 1) if slowdowns[n] <= NEAR), math.inf)


def trials_at_random(sweep: Sweep) -> float:
    """The exact mean: g good rows cut the others into g + 1 stretches of equal mean length."""
    return (len(sweep.runs) + 1) / (sum(x <= NEAR for x in sweep.slowdowns) + 1)


def trials_as_predicted(sweep: Sweep) -> float:
    """Fastest first, and what is said not to fit last."""
    found = answers(sweep.runs, sweep.calibration)
    order = sorted(range(len(found)), key=lambda n: (not found[n].fits, found[n].seconds))
    return trials_needed(sweep, order)


def trials_tuned(sweep: Sweep, choices: Sequence[Choice]) -> float:
    return trials_needed(sweep, [choice.index for choice in choices])


def stopped(sweep: Sweep, choices: Sequence[Choice], threshold: float) -> tuple[int, float]:
    """The trials run before a chance falls below the threshold, and the throughput lost."""
    count = next((n for n, x in enumerate(choices) if x.chance < threshold), len(choices))
    return count, 1 - 1 / min(sweep.slowdowns[choice.index] for choice in choices[:count])


def chances_and_wins(sweep: Sweep, choices: Sequence[Choice]) -> list[tuple[float, bool]]:
    """For each trial but the first: the chance that was given, and whether it came true."""
    slowdowns = np.array(sweep.slowdowns)[[choice.index for choice in choices]]
    wins = slowdowns[1:] < (1 - MARGIN) * np.minimum.accumulate(slowdowns)[:-1]
    return [(choice.chance, win) for choice, win in zip(choices[1:], wins, strict=True)]


def nine_in_ten(counts: Sequence[float]) -> float:
    """The least count that at least nine sweeps in ten stay within."""
    return sorted(counts)[math.ceil(0.9 * len(counts)) - 1]


def _figures(*values: float) -> list[str]:
    return [f"{round(value, 1):g}" for value in values]


def tables(sweeps: Sequence[Sweep]) -> dict[str, str]:
    played = [(sweep, tuned(sweep)) for sweep in sweeps]
    orders = {
        "Random order": [trials_at_random(sweep) for sweep in sweeps],
        "Predicted order, no learning": [trials_as_predicted(sweep) for sweep in sweeps],
        "The tuner": [trials_tuned(*pair) for pair in played],
        "The tuner, on a metric of unknown unit": [
            trials_tuned(sweep, tuned(sweep, costs_are_seconds=False)) for sweep in sweeps
        ],
    }
    stops = []
    for threshold in THRESHOLDS:
        counts, losses = zip(*(stopped(*pair, threshold) for pair in played), strict=True)
        stops.append(
            [
                f"{threshold:.0%}" + " (the tuner's)" * (threshold == LIKELY),
                *_figures(float(np.median(counts)), nine_in_ten(counts)),
                f"{sum(loss <= 1 - 1 / NEAR for loss in losses)} of {len(sweeps)}",
                100 * float(np.mean(losses)),
                100 * max(losses),
            ]
        )
    bets = np.array([bet for pair in played for bet in chances_and_wins(*pair)])
    bands = []
    for low, high in itertools.pairwise([0, LIKELY, 0.2, math.inf]):
        band = bets[(low <= bets[:, 0]) & (bets[:, 0] < high)]
        bands.append([f"{low:.0%} to {min(high, 1):.0%}", len(band), *100 * band.mean(axis=0)])
    return {
        "trials": markdown(
            ["Trials to come within 2%", "Median", "Nine in ten", "Worst", "Sweeps within 4"],
            [
                [
                    title,
                    *_figures(float(np.median(counts)), nine_in_ten(counts), max(counts)),
                    f"{sum(count <= 4 for count in counts)} of {len(counts)}",
                ]
                for title, counts in orders.items()
            ],
        ),
        "stopping": markdown(
            ["Stop below", "Trials, median", "Nine in ten", "Within 2%", "Mean loss", "Worst loss"],
            stops,
        ),
        "chances": markdown(["Chance given", "Trials", "Mean chance", "Won"], bands),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    write = parser.parse_args().write
    for name, table in tables(left_out_sweeps(model_of)).items():
        print(table)
        if write:
            place = re.compile(rf"(<!-- {name} -->\n\n)(\|.*\n)*")
            PAGE.write_text(place.sub(rf"\g<1>{table}", PAGE.read_text()))


if __name__ == "__main__":
    main()
