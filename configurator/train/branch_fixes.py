"""Fixes that make a job of Megatron-LM or Megatron-Bridge a branch of another.

Its flags load one step of the trunk, save elsewhere, and exit at the end of the decay. By itself
Megatron would do that again at every start, and begin at random if the step were not there.
Jobs carry this file, so it imports only the standard library. See feature_fixes.py.
"""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Wrap = Callable[[Any, str], Callable[[Callable[..., Any]], None]]

_TRACKER = "latest_checkpointed_iteration.txt"
_from_trunk: list[Path] = []  # the checkpoint of this start, until its rate has been compared


def _choose_checkpoint(checkpoint: Any, last_step: int) -> None:
    """Load the branch's own checkpoint if it has one. `checkpoint` has Megatron's keys."""
    if not checkpoint.ckpt_step:
        return
    trunk, own = Path(checkpoint.load), checkpoint.save and Path(checkpoint.save)
    if own and own.resolve() == trunk.resolve():
        sys.exit(f"The branch would save into its trunk, {trunk}. Give it another folder.")
    if own and (own / _TRACKER).is_file():
        step = int((own / _TRACKER).read_text())
        if step >= last_step:  # Megatron would go on to the next multiple of its exit interval
            print(f"The branch has ended: {own} holds step {step}.", flush=True)
            sys.exit(0)
        checkpoint.load, checkpoint.ckpt_step = checkpoint.save, None
        return
    folder = trunk / f"iter_{checkpoint.ckpt_step:07}"
    if not (folder.is_dir() and (trunk / _TRACKER).is_file()):
        sys.exit(f"The branch starts from {folder}, which is missing, or has no {_TRACKER} by it.")
    _from_trunk[:] = [folder]


def _choose_for_megatron_lm(arguments: Any, wrap: Wrap) -> None:
    @wrap(arguments, "validate_args")
    def _(original: Any, args: Any, *more: Any, **kwargs: Any) -> Any:
        _choose_checkpoint(args, args.exit_interval)
        return original(args, *more, **kwargs)


def _choose_for_bridge(config: Any, wrap: Wrap) -> None:
    @wrap(config.ConfigContainer, "validate")
    def _(original: Any, self: Any) -> None:
        _choose_checkpoint(self.checkpoint, self.train.exit_interval)
        original(self)


def _refuse_jump_of_rate(module: Any, wrap: Wrap) -> None:
    """Compare the rate that came with the trunk's optimizer with the one that the branch sets."""

    def rates(scheduler: Any) -> list[float]:
        return [float(group["lr"]) for group in scheduler.optimizer.param_groups]

    @wrap(module.OptimizerParamScheduler, "step")
    def _(original: Any, self: Any, increment: int) -> None:
        if not (_from_trunk and self.num_steps + increment):
            original(self, increment)
            return
        folder, saved = _from_trunk.pop(), rates(self)
        original(self, increment)
        for before, now in zip(saved, rates(self), strict=True):
            # A group that is still at the start of the warm-up has loaded no rate.
            if before != self.init_lr and not math.isclose(before, now, rel_tol=1e-6):
                raise RuntimeError(
                    f"{folder} was saved at lr {before:.6g}, and the branch would jump to "
                    f"{now:.6g}. Branch from a checkpoint between the warm-up and the decay."
                )


FIXES = {
    "megatron.bridge.training.config": _choose_for_bridge,
    "megatron.core.optimizer_param_scheduler": _refuse_jump_of_rate,
    "megatron.training.arguments": _choose_for_megatron_lm,
}
