"""What planning says about a run's schedule: where it decays, and whether a branch can start."""

from dataclasses import replace

from configurator.errors import InputError, shown
from configurator.fields import value_at
from configurator.recipes.batch_schedule import tokens_text
from configurator.recipes.schema import Recipe, Training

# With any other of these a branch would not be where its trunk was, in the data or on the schedule.
_KEPT_BY_BRANCH = (
    *("mode", "optimizer.name", "lr", "schedule.warmup_steps"),
    *("seq", "batch_schedule", "gbs", "tokens", "seed"),
)


def _stable_steps(training: Training) -> str:
    first, last = max(training.schedule.warmup_steps, 1), training.steps - training.decay_steps
    if not training.is_stable_after(last):
        return f"under schedule.decay={training.decay}, no step of that run is stable"
    return f"that run is stable from step {first:,} to {last:,}"


def require_stable_trunk(trunk: Training, branch: Training) -> None:
    """Raise InputError unless `branch` starts at the trunk's peak rate, with its settings."""
    where = f"branch={shown(branch.branch, 200)}"
    if not trunk.is_stable_after(branch.first_step):
        raise InputError(
            f"{where} is not at the peak rate, so the rate would jump: {_stable_steps(trunk)}. "
            "Name a stable checkpoint, or start from its weights alone with init=."
        )
    for key in _KEPT_BY_BRANCH:
        if (before := value_at(trunk, key)) != (now := value_at(branch, key)):
            hint = " schedule.decay_steps sets the branch's length." if key == "tokens" else ""
            raise InputError(
                f"{where} must keep its trunk's {key}, which is {shown(before)} and not "
                f"{shown(now)}.{hint}"
            )


def jump_of_rate(saved: Training, resumed: Training, steps_done: int) -> str | None:
    """Return why the learning rate would jump on resuming under wsd, or None if it would not.

    A user who sets another lr has chosen the jump, so that also gives None.
    """
    if resumed.decay != "wsd" or saved.lr != resumed.lr:
        return None
    warmups = saved.schedule.warmup_steps, resumed.schedule.warmup_steps
    if steps_done <= min(warmups) or _decay_of(saved) == _decay_of(resumed):
        return None
    if not saved.is_stable_after(steps_done):
        return f"the checkpoint is not at the peak rate: {_stable_steps(saved)}"
    if steps_done > (start := resumed.steps - resumed.decay_steps):
        tokens = resumed.samples_after(steps_done + resumed.decay_steps) * resumed.seq
        return (
            f"this recipe's decay begins after step {start:,}, before the checkpoint. For one that "
            f"begins there, set tokens={tokens_text(tokens)} "
            f"schedule.decay_steps={resumed.decay_steps}"
        )
    return None


def _decay_of(training: Training) -> tuple[object, ...]:
    schedule = replace(training.schedule, decay=training.decay, decay_steps=None, warmup_steps=0)
    return schedule, training.steps, training.decay_steps


def schedule_notes(recipe: Recipe, stored: Recipe | None) -> list[str]:
    """Return the plan's notes on its schedule. A branch of a stored recipe is checked first."""
    training, notes = recipe.training, []
    start, shape = training.steps - training.decay_steps, training.schedule.decay_shape
    if training.branch and stored and not stored.training.branch:
        require_stable_trunk(stored.training, training)
    if training.decay == "wsd":
        lead = "The branch goes on from" if training.branch else "The rate holds its peak until"
        notes.append(
            f"{lead} step {start:,}, and decays ({shape}) over {training.decay_steps:,} steps to "
            f"{training.lr * training.schedule.min_lr_fraction:.3g}."
        )
    last = training.phases[-1].gbs
    if last != training.gbs:
        notes.append(
            f"The run ends at a batch of {last}, before batch_schedule reaches {training.gbs}."
        )
    return notes
