"""Decides what one start of the trainer does. Every rank decides alike, and writes nothing."""

from dataclasses import dataclass, replace
from pathlib import Path

from configurator.errors import InputError, shown
from configurator.fields import value_at
from configurator.files.checkpoint_folders import (
    DEFAULT_FOLDER,
    EXAMPLES_POINTER_FILE,
    FIXED_IN_A_RUN,
    Checkpoint,
    Progress,
    find_checkpoint,
    require_same_model,
    saved_steps,
)
from configurator.files.reading import path_exists, user_path
from configurator.planning.initial_weights import initial_weights
from configurator.planning.schedules import jump_of_rate, require_stable_trunk
from configurator.recipes.schema import Recipe


@dataclass(frozen=True, kw_only=True)
class Options:
    out: Path
    steps: int | None = None
    resume: str | None = None
    load_optimizer: bool = True
    load_scheduler: bool = True
    overwrite: bool = False
    requeued: bool = False  # Slurm started the same command again


@dataclass(frozen=True, kw_only=True)
class Session:
    recipe: Recipe
    out: Path
    checkpoints: Path
    data_cache: Path
    last_step: int
    start: Progress
    weights: Checkpoint | Path | None  # ours, a Hugging Face folder, or random ones
    load_optimizer: bool
    saves_start: bool  # steps=0 asks for the initial weights as a checkpoint
    superseded: tuple[Path, ...]  # checkpoints of another run, which `overwrite` gave up
    notes: tuple[str, ...]

    @property
    def steps_left(self) -> int:
        return max(self.last_step - self.start.step, 0)


def session_of(recipe: Recipe, options: Options) -> Session:
    training = recipe.training
    folder = training.checkpoints.folder
    checkpoints = user_path(folder) if folder else options.out / DEFAULT_FOLDER
    elsewhere = "Set checkpoints= to another folder" if folder else "Choose another out"
    if (checkpoints / EXAMPLES_POINTER_FILE).exists():
        raise InputError(f"{checkpoints} holds a run of DeepSpeed or Lightning. {elsewhere}.")
    if options.requeued and saved_steps(checkpoints):  # how to begin was for the first start
        options = Options(out=options.out, steps=options.steps)
    last_step = training.steps if options.steps is None else options.steps
    if last_step > training.steps:
        raise InputError(
            f"steps={last_step} lies beyond the recipe's last step, {training.steps}. "
            "Raise tokens for a longer schedule."
        )
    resumed = _checkpoint_to_resume(recipe, options, checkpoints, elsewhere)
    if resumed is None and not (options.load_optimizer and options.load_scheduler):
        raise InputError("load_optimizer and load_scheduler go with resume=. Leave them out.")
    start, notes = _continued(resumed, recipe, options) if resumed else (Progress(), [])
    own = resumed is not None and resumed.folder.parent.resolve() == checkpoints.resolve()
    superseded = [x for step, x in saved_steps(checkpoints).items() if not own or step > start.step]
    if superseded and not options.overwrite:
        raise InputError(
            f"{checkpoints} holds checkpoints that this run would replace, such as "
            f"{max(superseded).name}. {elsewhere}, or add overwrite=true."
        )
    weights = resumed or initial_weights(recipe)
    if isinstance(weights, Checkpoint) and weights.folder.resolve() in map(
        Path.resolve, superseded
    ):
        raise InputError(f"{weights.folder} would be overwritten by this run. {elsewhere}.")
    return Session(
        recipe=recipe,
        out=options.out,
        checkpoints=checkpoints,
        data_cache=user_path(training.data_cache)
        if training.data_cache
        else options.out / "data-cache",
        last_step=last_step,
        start=start,
        weights=weights,
        load_optimizer=resumed is not None and options.load_optimizer,
        saves_start=last_step == 0 and resumed is None,
        superseded=tuple(superseded),
        notes=tuple(notes),
    )


def _checkpoint_to_resume(
    recipe: Recipe, options: Options, checkpoints: Path, elsewhere: str
) -> Checkpoint | None:
    """Return the checkpoint named by resume=, or else the run's latest, or its trunk's."""
    if options.resume:
        found = find_checkpoint(user_path(options.resume)) if path_exists(options.resume) else None
        if found is None:
            raise InputError(
                f"resume={shown(options.resume, 200)} holds no checkpoint. "
                "Name an earlier job's out folder."
            )
    else:
        found = None if options.overwrite else find_checkpoint(checkpoints)
    if found is None:
        return _trunk_checkpoint(recipe, checkpoints, elsewhere)
    require_same_model(found, recipe.model)
    before, now = found.recipe.training, recipe.training
    if before.optimizer.name != now.optimizer.name and options.load_optimizer:
        raise InputError(
            f"{found.folder} was trained with {before.optimizer.name}, and has no state for "
            f"{now.optimizer.name}. Add resume={found.folder} load_optimizer=false to keep only "
            f"its weights and its place, or set training.optimizer.name={before.optimizer.name}."
        )
    changed = [x for x in FIXED_IN_A_RUN if value_at(before, x) != value_at(now, x)]
    if changed and not options.resume:
        raise InputError(
            f"{checkpoints} holds a run with another {changed[0]}. {elsewhere}, add "
            f"resume={checkpoints} to go on from it, or overwrite=true to replace it."
        )
    if options.load_scheduler and (why := jump_of_rate(before, now, found.progress.schedule_steps)):
        raise InputError(
            f"The learning rate would jump on resuming {found.folder}, since {why}. To warm up "
            "anew instead, add load_scheduler=false beside resume=."
        )
    return found


def _trunk_checkpoint(recipe: Recipe, checkpoints: Path, elsewhere: str) -> Checkpoint | None:
    """Return the checkpoint that a branch begins at, or None for a run that is no branch."""
    training = recipe.training
    if not training.branch:
        return None
    found = find_checkpoint(user_path(training.branch)) if path_exists(training.branch) else None
    if found is None or found.progress.step != training.first_step:
        raise InputError(
            f"branch={shown(training.branch, 200)} is not our trainer's checkpoint of step "
            f"{training.first_step}. Name one of the trunk's, or use the trunk's engine."
        )
    if found.folder.parent.resolve() == checkpoints.resolve():
        raise InputError(f"The branch would save into its trunk, {checkpoints}. {elsewhere}.")
    require_same_model(found, recipe.model)
    trunk = found.recipe.training
    # The trunk may have been made longer since. Our order of data does not depend on that.
    require_stable_trunk(trunk, replace(training, tokens=trunk.tokens))
    # Steps that fp16 skipped must not keep the decay from reaching its end.
    return found._replace(progress=replace(found.progress, schedule_steps=found.progress.step))


def _continued(found: Checkpoint, recipe: Recipe, options: Options) -> tuple[Progress, list[str]]:
    start, before, now = found.progress, found.recipe.training, recipe.training
    notes = [f"Resuming after step {start.step}, from {found.folder}."]
    if not options.load_optimizer:
        start = replace(start, optimizer_steps=0, loss_scale=None)
        notes.append("The optimizer starts afresh.")
    if not options.load_scheduler:
        start = replace(start, schedule_steps=0)
        notes.append("The learning-rate schedule starts afresh.")
    if now.branch and start.step == now.first_step:
        notes.append(f"The decay branches off here, and ends after step {now.steps}.")
    elif (before.lr, before.schedule, before.steps) != (now.lr, now.schedule, now.steps):
        notes.append(
            f"The recipe's schedule wins (peak lr {now.lr:g}, {now.steps} steps) over the "
            f"checkpoint's (peak lr {before.lr:g}, {before.steps} steps)."
        )
    if (before.data, before.seq) != (now.data, now.seq):
        start = replace(start, samples=0)
        notes.append("The data or seq differs from the checkpoint's, so the data starts afresh.")
    elif before.is_on_chats != now.is_on_chats:
        start = replace(start, samples=0)
        notes.append(f"mode={now.mode} reads other samples, so the data starts afresh.")
    return start, notes
