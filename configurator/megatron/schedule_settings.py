"""The rows of Megatron's settings for a run's length, its rate, a growing batch and a branch.

Megatron turns iterations into samples by one global batch, so under a batch schedule every length
is given in samples.
"""

from collections.abc import Callable
from typing import Any

from configurator.megatron.run_length import steps_to_run
from configurator.megatron.setting import LIKE_FIELD, Setting
from configurator.recipes.schema import Recipe, Training

BATCH_SCHEDULE_SINCE = "0.18"  # from then on --rampup-batch-size is ignored


def decay_style(training: Training) -> str:
    return "WSD" if training.decay == "wsd" else training.decay


def _row(
    field: str, section: str, source: Callable[[Recipe], Any], flag: str = LIKE_FIELD, **more: Any
) -> Setting:
    return Setting(field, source, flag, sections=section, is_costed=False, **more)


def _length(
    name: str, section: str, steps: Callable[[Recipe], range | None]
) -> tuple[Setting, Setting]:
    """Return the `_iters` and `_samples` settings of a range of steps. A job sets one of them."""

    def iterations(recipe: Recipe) -> int | None:
        own = steps(recipe)
        return None if own is None or recipe.training.batch_grows else len(own)

    def samples(recipe: Recipe) -> int | None:
        own, training = steps(recipe), recipe.training
        if own is None or not training.batch_grows:
            return None
        return training.samples_after(own.stop) - training.samples_after(own.start)

    return _row(f"{name}_iters", section, iterations), _row(f"{name}_samples", section, samples)


def _decay(recipe: Recipe) -> range | None:
    training = recipe.training
    return range(training.steps - training.decay_steps, training.steps) or None


def _batch_schedule(recipe: Recipe) -> str | None:
    training = recipe.training
    entries = (f"{tokens}:{gbs}" for tokens, gbs in training.batch_schedule)
    return ",".join(entries) if training.batch_grows else None


def _of_branch(source: Callable[[Training], Any]) -> Callable[[Recipe], Any]:
    return lambda r: source(r.training) if r.training.branch else None


RUN_LENGTH = (
    *_length("train", "train", lambda r: range(steps_to_run(r))),
    *_length("lr_decay", "scheduler", lambda r: range(r.training.steps)),
)
RATE_SCHEDULE = (
    _row("lr_decay_style", "scheduler", lambda r: decay_style(r.training)),
    *_length("lr_warmup", "scheduler", lambda r: range(r.training.schedule.warmup_steps)),
    *_length("lr_wsd_decay", "scheduler", _decay),
    # Always given, since Megatron's own default is exponential.
    _row(
        "lr_wsd_decay_style", "scheduler", lambda r: _decay(r) and r.training.schedule.decay_shape
    ),
)
GROWING_BATCH = (
    _row("step_batch_size_schedule", "train", _batch_schedule, since=BATCH_SCHEDULE_SINCE),
    # Without --global-batch-size, which the schedule excludes, it would be one micro-batch.
    _row(
        "eval_global_batch_size",
        "validation",
        lambda r: r.training.gbs if r.training.batch_grows else None,
        since=BATCH_SCHEDULE_SINCE,
    ),
)
BRANCH = (
    _row("ckpt_step", "checkpoint", _of_branch(lambda x: x.first_step)),
    # The run keeps its trunk's length, by which Megatron shuffles the data, and ends early.
    _row("exit_interval", "train", _of_branch(lambda x: x.steps)),
    _row(
        "override_opt_param_scheduler",
        "scheduler",
        _of_branch(lambda _: True),
        "--override-opt_param-scheduler",
    ),
)
