"""Scoring predictions against the published runs. Errors and shares are percentages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from published import SIDE_SOURCES, Fitter, grouped, is_main, measured_in, source_of, sweeps_of

from configurator.cost.calibration import Calibration, shipped_calibration
from configurator.measurements.calibrating import calibrate
from configurator.measurements.prediction import Predictor
from configurator.measurements.runs import Run
from configurator.planning.shown_layouts import SAFETY_PRICE

CALIBRATION_RUNS = 5

Samples = dict[str, list[float]]  # by figure, one value for each run or sweep that it covers


class Answer(NamedTuple):
    run: Run
    seconds: float
    seconds_range: tuple[float, float]
    memory_gib: float
    fits: bool
    tight: bool


def answers(runs: Sequence[Run], calibration: Calibration) -> list[Answer]:
    predictor, values = Predictor(runs), calibration.constants
    seconds = predictor.step_seconds(values)
    ranges = map(calibration.range_of, seconds, (run.recipe for run in runs))
    memory = predictor.memory_gib_and_fits(values)
    return list(map(Answer, runs, seconds, ranges, *memory, predictor.tight(values)))


def left_out_calibrations(runs: Sequence[Run], sources: Sequence[str]) -> dict[str, Calibration]:
    """Return for each source the calibration of all other runs, with the shipped ranges."""
    fitter, shipped = Fitter(runs), shipped_calibration()
    return {
        name: replace(
            shipped,
            constants=fitter.constants(
                lambda x, name=name: source_of(x) == name, shipped.constants
            ),
            **measured_in([run for run in runs if source_of(run) != name]),
        )
        for name in sources
    }


def timed_main_sources(runs: Sequence[Run]) -> list[str]:
    return sorted({source_of(run) for run in runs if run.step_seconds and is_main(run)})


def left_out_answers(runs: Sequence[Run], calibrations: dict[str, Calibration]) -> list[Answer]:
    by_source = grouped(runs, source_of).items()
    return [
        answer
        for name, members in by_source
        for answer in answers(
            [runs[n] for n in members], calibrations.get(name, shipped_calibration())
        )
    ]


def calibrated_answers(runs: Sequence[Run], calibrations: dict[str, Calibration]) -> list[Answer]:
    """Calibrate on five runs of one source, GPU and kind of model, and predict its other runs."""
    found, random = [], np.random.default_rng(0)

    def cluster_of(run: Run) -> object:
        kind = source_of(run), run.recipe.cluster.gpu.name, bool(run.recipe.model.experts)
        return run.step_seconds and source_of(run) in calibrations and kind

    for (source, *_), members in grouped(runs, cluster_of).items():
        if len(members) >= 2 * CALIBRATION_RUNS:
            own = [runs[n] for n in random.permutation(members)]
            outcome = calibrate(own[:CALIBRATION_RUNS], calibrations[source])
            found += answers(own[CALIBRATION_RUNS:], outcome.calibration)
    return found


def _lost_throughput(sweep: Sequence[Answer], picks: int) -> float:
    """Against the sweep's measured best. A pick that ran out of memory loses everything."""
    fitting = sorted(
        (x for x in sweep if x.fits), key=lambda x: x.seconds * (1 + SAFETY_PRICE * x.tight)
    )
    fastest = min(x.run.step_seconds or np.inf for x in sweep)
    return min((1 - fastest / (x.run.step_seconds or np.inf) for x in fitting[:picks]), default=1)


def samples(found: Sequence[Answer]) -> Samples:
    timed = [x for x in found if x.run.step_seconds]
    weighed = [x for x in found if x.run.peak_memory_gib and x.run.memory_kind == "allocated"]
    ran, failed = ([x for x in found if x.run.status == status] for status in ("ok", "oom"))
    sweeps = [[found[n] for n in sweep] for sweep in sweeps_of([x.run for x in found])]
    return {
        "time": [abs(x.seconds / x.run.step_seconds - 1) for x in timed],
        "in_range": [x.seconds_range[0] <= x.run.step_seconds <= x.seconds_range[1] for x in timed],
        "memory": [abs(x.memory_gib / x.run.peak_memory_gib - 1) for x in weighed],
        "first_pick": [_lost_throughput(sweep, 1) for sweep in sweeps],
        "three_picks": [_lost_throughput(sweep, 3) for sweep in sweeps],
        "oom_fits": [x.fits for x in failed],
        "oom_safe": [x.fits and not x.tight for x in failed],
        "ran_refused": [not x.fits for x in ran],
        "ran_tight": [x.tight for x in ran],
    }


def percent(values: Sequence[float]) -> float | None:
    return 100 * float(np.mean(values)) if len(values) else None


def by_source(found: Sequence[Answer]) -> dict[str, Samples]:
    groups = sorted(grouped([x.run for x in found], source_of).items())
    return {str(name): samples([found[n] for n in members]) for name, members in groups}


def by_row(found: Sequence[Answer]) -> Samples:
    """Return the samples of all main sources together."""
    return samples([x for x in found if is_main(x.run)])


def overall(found: Sequence[Answer]) -> dict[str, float | None]:
    """Return each figure's mean over the main sources, so that no large one decides it."""
    main = [own for source, own in by_source(found).items() if source not in SIDE_SOURCES]
    return {name: percent([np.mean(x[name]) for x in main if x[name]]) for name in main[0]}
