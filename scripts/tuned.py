"""NVIDIA's tuned layouts against our own first picks for the same jobs.

python scripts/tuned.py
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from published import published_runs, source_of

from configurator import Candidate
from configurator.cost.calibration import shipped_calibration
from configurator.errors import ConfiguratorError
from configurator.measurements.prediction import Predictor
from configurator.measurements.runs import Run
from configurator.megatron.releases import OLDEST
from configurator.planning.attempts import attempt
from configurator.planning.request import Request
from configurator.recipes.layout import LIBRARIES
from configurator.recipes.schema import Kernels, Launch, Layout, Recipe

TUNED_SOURCES = {"dgxc", "bridge", "nemo-24.07", "bridge-perf", "mcore-recipes"}
DEGREES = ("tp", "pp", "vpp", "cp", "ep", "etp", "mbs", "zero")


class Case(NamedTuple):
    run: Run
    theirs: Candidate | None  # None if we say that their layout is illegal or does not fit
    ours: Candidate | None

    @property
    def gap(self) -> float:
        """How much slower we predict their layout to be than our first pick."""
        if not (self.theirs and self.ours):
            return np.inf
        return self.theirs.step_seconds / self.ours.step_seconds - 1


def _recipe(run: Run, layout: Layout) -> Recipe:
    """Return the job as someone would plan it who has the run's libraries and release."""
    recipe, software = run.recipe, run.job.software
    release = max(f"0.{software.megatron_series}", OLDEST)
    return replace(
        recipe,
        training=replace(
            recipe.training, grad_precision="fp32" if run.job.grad_bytes == 4 else "bf16"
        ),
        cluster=replace(recipe.cluster, libraries=tuple({layout.dispatcher} & {*LIBRARIES})),
        kernels=Kernels(
            fp8_recipe=software.fp8_recipe if recipe.training.precision == "fp8" else None,
            expandable_segments=recipe.model.experts > 0 or None,
        ),
        launch=Launch(engine="megatron-lm", megatron=release),
    )


def _best(recipe: Recipe, pins: dict[str, tuple[object, ...]]) -> Candidate | None:
    try:
        _, plan = attempt(Request(recipe, recipe.cluster, pins=pins, top=1))
    except ConfiguratorError:
        return None
    return plan and plan.best


def tuned_cases(runs: Sequence[Run]) -> list[Case]:
    """Return each tuned job once, planned freely and with its degrees, mbs and ZeRO pinned."""
    tuned = [run for run in runs if source_of(run) in TUNED_SOURCES]
    layouts, _ = Predictor(tuned).layouts_and_peak_gib(shipped_calibration().constants)
    cases, picks = {}, {}
    for run, layout in zip(tuned, layouts, strict=True):
        recipe = _recipe(run, layout)
        pins = {axis: (getattr(layout, axis),) for axis in DEGREES}
        if repr(recipe) not in picks:
            picks[repr(recipe)] = _best(recipe, {})
        if (key := repr((recipe, pins))) not in cases:
            cases[key] = Case(run, _best(recipe, pins), picks[repr(recipe)])
    return list(cases.values())


def main() -> None:
    for case in tuned_cases(published_runs()):
        cells, names = case.run.row.cells, (x.name if x else "none" for x in case[1:])
        print(cells["id"], cells["model"], cells["gpu"], f"{case.gap:+.0%}", *names, sep="\t")


if __name__ == "__main__":
    main()
