"""The itemised time and memory of recipes, by the same formulas that the search uses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from configurator.cost.calibration import Calibration
from configurator.cost.constants import constants_for
from configurator.cost.job import GIB, Job, job_of
from configurator.cost.memory import memory
from configurator.cost.shard import Shard
from configurator.cost.stages import Stages, stages_in
from configurator.cost.step_time import step_time
from configurator.layouts.columns import Layouts
from configurator.recipes.schema import Recipe


@dataclass(frozen=True)
class Estimate:
    seconds: dict[str, float]  # by what the time goes to
    stage_gib: tuple[dict[str, float], ...]  # for each pipeline stage, by what the memory holds
    calibration: Calibration  # knows how far to trust it
    with_headroom_gib: float = 0  # what a GPU must have for the fit not to be tight
    tight: bool = False  # the GPU has less, so the memory model's error could decide the fit

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def peak_memory_gib(self) -> float:
        return max(sum(stage.values()) for stage in self.stage_gib)

    @property
    def error_gib(self) -> float:
        """How far the real peak may lie from the estimated one."""
        return self.with_headroom_gib - self.peak_memory_gib


def estimate(
    recipes: Sequence[Recipe], calibration: Calibration, as_run: Job | None = None
) -> list[Estimate]:
    """Return the estimates of legal recipes that differ only in layout and vocabulary padding.

    `as_run` is for a job whose software is not the one that we plan for.
    """
    padding = np.array([recipe.model.padded_vocab or 0 for recipe in recipes])
    job = replace(as_run or job_of(recipes[0]), padded_vocab=padding)
    shard = Shard(job, Layouts.of([recipe.layout for recipe in recipes]))
    stages = Stages.stacked([stages_in(job.stack, recipe.layout) for recipe in recipes])
    seconds = vars(step_time(shard, stages, constants_for(calibration.constants, job)))
    held = memory(shard, stages)
    gib = {item: column / GIB for item, column in held.items.items()}
    with_headroom = [held.with_headroom[: x.layout.pp, row].max() for row, x in enumerate(recipes)]
    return [
        Estimate(
            seconds={item: float(column[row]) for item, column in seconds.items()},
            stage_gib=tuple(
                {item: float(column[stage, row]) for item, column in gib.items()}
                for stage in range(recipe.layout.pp)
            ),
            calibration=calibration,
            with_headroom_gib=float(with_headroom[row] / GIB),
            tight=bool(with_headroom[row] > job.memory_bytes),
        )
        for row, recipe in enumerate(recipes)
    ]
