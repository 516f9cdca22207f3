"""Fixes that let Megatron-LM and Megatron-Bridge follow a batch schedule to its end.

Jobs carry this file, so it imports only the standard library. See feature_fixes.py.
"""

import importlib
from collections.abc import Callable
from typing import Any

Wrap = Callable[[Any, str], Callable[[Callable[..., Any]], None]]

_CALCULATORS = "megatron.core.num_microbatches_calculator"


class _Microbatches(int):
    """A count of micro-batches that Megatron-LM's loop does not see change."""

    def __ne__(self, other: object) -> bool:
        return not isinstance(other, _Microbatches) and int(self) != other


def _go_on_at_larger_batch(training: Any, wrap: Wrap) -> None:
    """From 0.20.1 on, Megatron-LM saves and exits with 0 whenever the batch grows.

    That is meant for a new start on more GPUs, and would look like the end of the run.
    """
    if hasattr(training, "is_batch_size_transition"):  # 0.21
        wrap(training, "is_batch_size_transition")(lambda *_, **__: False)
    else:
        wrap(training, "get_num_microbatches")(lambda original: _Microbatches(original()))


def _count_steps_before_start_up(container: Any, wrap: Wrap) -> None:
    """0.21 counts a run's steps with the global calculator before there is one, and fails."""

    @wrap(getattr(container, "PretrainConfigContainer", None), "_resolve_scheduler_step_fields")
    def _(original: Any, self: Any) -> None:
        calculators: Any = importlib.import_module(_CALCULATORS)
        before = calculators._GLOBAL_NUM_MICROBATCHES_CALCULATOR
        if self.train.step_batch_size_schedule:
            own = container._build_step_batch_size_calculator(self)
            calculators._GLOBAL_NUM_MICROBATCHES_CALCULATOR = own
        try:
            original(self)
        finally:
            calculators._GLOBAL_NUM_MICROBATCHES_CALCULATOR = before


def _calculator_arguments(config: Any) -> dict[str, Any]:
    return {
        "micro_batch_size": config.train.micro_batch_size,
        "data_parallel_size": config.data_parallel_size,
        "decrease_batch_size_if_needed": False,
        "seq_length": config.model.seq_length,
    }


def _count_bridge_steps(config: Any, wrap: Wrap) -> None:
    """Bridge divides a run's samples by its last batch, and so would end it early."""

    @wrap(config.ConfigContainer, "validate")
    def _(original: Any, self: Any) -> None:
        original(self)
        train = self.train
        if not (train.step_batch_size_schedule and train.train_samples):
            return
        calculator = importlib.import_module(_CALCULATORS).StepBatchsizeNumMicroBatchesCalculator(
            rank=-1,  # rank 0 would log the schedule
            schedule=train.step_batch_size_schedule,
            **_calculator_arguments(self),
        )
        samples, train.train_iters = 0, 0
        while samples < train.train_samples:
            calculator.update(samples, consistency_check=False)
            samples += calculator.get_current_global_batch_size()
            train.train_iters += 1


def _pass_schedule_on(initialize: Any, wrap: Wrap) -> None:
    """Bridge 0.7 and 0.8 have the key `train.step_batch_size_schedule`, and never read it."""
    configs = []

    @wrap(initialize, "initialize_megatron")
    def _note(original: Any, cfg: Any, *args: Any, **kwargs: Any) -> Any:
        configs.append(cfg)
        return original(cfg, *args, **kwargs)

    @wrap(initialize, "init_num_microbatches_calculator")
    def _start(original: Any, rank: int, *args: Any, **kwargs: Any) -> Any:
        config = configs[-1]
        if not (schedule := config.train.step_batch_size_schedule):
            return original(rank, *args, **kwargs)
        return original(rank, step_batch_size_schedule=schedule, **_calculator_arguments(config))


FIXES = {
    "megatron.bridge.training.config": _count_bridge_steps,
    "megatron.bridge.training.initialize": _pass_schedule_on,
    "megatron.training.config.container": _count_steps_before_start_up,
    "megatron.training.training": _go_on_at_larger_batch,
}
