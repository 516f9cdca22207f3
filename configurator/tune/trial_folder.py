"""One trial: its short recipe, its folder, and its result."""

import itertools
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from configurator.engines.command import RECIPE_NAME, SCRIPT_NAME
from configurator.files.manifest import Content
from configurator.files.recipe_file import comment_lines, recipe_text
from configurator.files.writing import write_folder
from configurator.launchers import launch_files, slurm
from configurator.launchers.shell import quoted
from configurator.recipes.schema import Checkpoints, Recipe, Schedule
from configurator.tune import logs, trial_runner
from configurator.tune.records import LOG_NAME, Metric, Option, Result, Start, Starter

_UNRECORDED = ".unrecorded"  # holds the job's digest until the result is in the history
_BRIDGE_RAMP = "train.rampup_batch_size="
_LOADING = ("--load", "--exit-on-missing-checkpoint")


def shortened(recipe: Recipe, steps: int, data_cache: Path) -> Recipe:
    """Return a trial's recipe: `steps` steps at the last batch, without saves or validation."""
    training, schedule = recipe.training, recipe.training.schedule
    warmup_steps = min(schedule.warmup_steps, steps - 1)
    # The same slope as the real warm-up: at the full rate, the loss could overflow.
    lr = training.lr * (warmup_steps / schedule.warmup_steps if warmup_steps else 1)
    short = replace(
        training,
        tokens=steps * training.gbs * training.seq,
        batch_schedule=(),
        branch=None,
        lr=max(lr, 1e-12),
        schedule=replace(
            schedule, warmup_steps=warmup_steps, decay_steps=None, decay_shape=Schedule.decay_shape
        ),
        validation=replace(training.validation, share=0),
        checkpoints=Checkpoints(save=False),
        data_cache=training.data_cache or str(data_cache),
    )
    launch = recipe.launch
    if launch.engine == "megatron-lm":
        launch = replace(launch, extra_args=_without_load(launch.extra_args))
    elif launch.engine == "bridge":  # with a ramp, the first steps would not have the full batch
        words = (x for x in launch.extra_args if not x.lstrip("+").startswith(_BRIDGE_RAMP))
        launch = replace(launch, extra_args=tuple(words))
    return replace(recipe, training=short, launch=launch)


def _without_load(words: Sequence[str]) -> tuple[str, ...]:
    """Drop --load, with which Megatron-LM would find the trial's steps already done."""
    return tuple(
        word
        for before, word in itertools.pairwise(("", *words))
        if before != "--load" and word.split("=")[0] not in _LOADING
    )


def command_files(start: Start, recipe: Recipe, comments: Sequence[str]) -> dict[str, Content]:
    """Return the files that a user's command needs. Under Slurm it becomes launch.sh."""
    if recipe.launch.launcher != "slurm":
        return {**start.files}
    lines = [f"export {name}={quoted(value)}" for name, value in recipe.launch.env.items()]
    lines.append(f"exec {' '.join(map(quoted, start.words))}")
    return {
        **start.files,
        SCRIPT_NAME: "#!/usr/bin/env bash\n" + comment_lines(comments) + "\n".join(lines) + "\n",
        slurm.SBATCH_NAME: slurm.sbatch_text(recipe, comments, task_per_gpu=False),
    }


@dataclass(frozen=True, kw_only=True)
class Trials:
    out: Path
    digest: str
    metric: Metric
    steps: int
    starter: Starter | None  # None: the recipe's own engine
    runs_to_its_end: bool = False  # and counts at the time limit with any figure, as in Paddle

    def folder(self, option: Option) -> Path:
        return self.out / "trials" / option.name

    def is_unrecorded(self, option: Option) -> bool:
        """Return whether a killed tuner left this trial finished, or still with Slurm."""
        folder = self.folder(option)
        mark = folder / _UNRECORDED
        is_ours = mark.is_file() and mark.read_text(errors="replace") == self.digest
        return is_ours and bool(
            trial_runner.earlier_ending(folder) or trial_runner.is_submitted(folder)
        )

    def forget(self, option: Option) -> None:
        (self.folder(option) / _UNRECORDED).unlink(missing_ok=True)

    def run(self, option: Option, limit_seconds: float, cancel_at: float) -> Result:
        """Run a trial, or collect one that a killed tuner left. `cancel_at` is monotonic time."""
        folder, recipe = self.folder(option), option.recipe
        files = [folder / "metrics.jsonl", folder / LOG_NAME]
        words = () if self.is_unrecorded(option) else self._prepared(option)

        def has_enough() -> bool:
            return not self.runs_to_its_end and len(logs.samples(files, self.metric)) >= self.steps

        ending = trial_runner.earlier_ending(folder)
        if ending is None and (recipe.launch.launcher == "slurm" or not words):
            script = folder / slurm.SBATCH_NAME
            ending = trial_runner.run_on_slurm(
                script,
                folder,
                limit_seconds=limit_seconds,
                cancel_at=cancel_at,
                has_enough=has_enough,
            )
        elif ending is None:
            ending = trial_runner.run_locally(
                words,
                folder,
                limit_seconds=min(limit_seconds, cancel_at - time.monotonic()),
                env=recipe.launch.env,
                has_enough=has_enough,
            )
        enough = 1 if self.runs_to_its_end else self.steps
        gbs, seq = recipe.training.gbs, recipe.training.seq
        return logs.result_of(files, self.metric, gbs, seq, ending=ending, enough_samples=enough)

    def _prepared(self, option: Option) -> Sequence[str]:
        """Write the trial's folder anew, and return the command that starts it on this machine."""
        folder = self.folder(option)
        recipe = shortened(option.recipe, self.steps, self.out / "data-cache")
        comments = [f"A trial of {option.name}, for {self.steps} steps."]
        if self.starter:
            start = self.starter(replace(option, recipe=recipe), folder, False)
            words, files = start.words, command_files(start, recipe, comments)
        else:
            words = ["bash", "--", str(folder / SCRIPT_NAME)]
            files = {**launch_files(recipe, comments), RECIPE_NAME: recipe_text(recipe, comments)}
        shutil.rmtree(folder, ignore_errors=True)
        write_folder(folder, {**files, _UNRECORDED: self.digest}, overwrite=True)
        return words
