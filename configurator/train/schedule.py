"""The learning rate and the samples of each step."""

import itertools
from collections.abc import Iterator
from typing import Any

from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from configurator.megatron.schedule_settings import decay_style
from configurator.recipes.schema import Recipe, Training


class _Scheduler(OptimizerParamScheduler):  # type: ignore[misc]
    """Megatron's scheduler, advanced in steps, so that a resume with another batch keeps its place.

    Under a batch schedule the rate follows the samples that those steps take, as in Megatron-LM.
    """

    def __init__(self, optimizer: Any, training: Training) -> None:
        self._place = training.samples_after if training.batch_grows else int
        self._steps_done, weight_decay = 0, training.optimizer.weight_decay
        end = self._place(training.steps)
        super().__init__(
            optimizer,
            init_lr=0.0,
            max_lr=training.lr,
            min_lr=training.lr * training.schedule.min_lr_fraction,
            lr_warmup_steps=self._place(training.schedule.warmup_steps),
            lr_decay_steps=end,
            lr_decay_style=decay_style(training),
            wsd_decay_steps=end - self._place(training.steps - training.decay_steps),
            lr_wsd_decay_style=training.schedule.decay_shape,
            start_wd=weight_decay,
            end_wd=weight_decay,
            wd_incr_steps=end,
            wd_incr_style="constant",
        )

    def step(self, increment: int) -> None:
        self._steps_done += increment
        super().step(self._place(self._steps_done) - self.num_steps)


def scheduler_for(recipe: Recipe, optimizer: Any, steps_done: int) -> Any:
    scheduler = _Scheduler(optimizer, recipe.training)
    scheduler.step(steps_done)
    return scheduler


def training_batches(
    training: Training, steps_done: int, first_sample: int, count: int
) -> Iterator[range]:
    """Yield the samples of each of the next `count` steps."""
    phases = training.phases_between(steps_done, steps_done + count)
    for gbs in itertools.chain.from_iterable(itertools.starmap(itertools.repeat, phases)):
        yield range(first_sample, first_sample + gbs)
        first_sample += gbs


def validation_batches(training: Training) -> Iterator[range]:
    """Yield the samples of each batch: always the same ones, whatever the batch of the steps."""
    gbs = training.gbs
    return (range(n * gbs, (n + 1) * gbs) for n in range(training.validation.batches))
