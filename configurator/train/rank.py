"""One rank's process: its device, its process group, and the signal to stop."""

import contextlib
import datetime
import logging
import os
import re
import resource
import signal
import sys
import threading
import warnings
from collections.abc import Iterator

from configurator.megatron.run_length import TIMEOUT_MINUTES
from configurator.recipes.schema import Recipe
from configurator.train import megatron_fixes, without_triton
from configurator.train.session import Session

# Rank 0 may index a large text while the others wait.
TIMEOUT = datetime.timedelta(minutes=TIMEOUT_MINUTES)
# Warnings that say nothing about the job. Every other one reaches the user.
HARMLESS_WARNINGS = (
    # The trainer says once that Transformer Engine is missing, and it needs no Apex.
    "Transformer Engine and Apex are not installed",
    "Apex is not installed",
    # engines/environment.py sets it on the GPUs where it matters.
    ".* it is recommended to set the environment variable CUDA_DEVICE_MAX_CONNECTIONS",
    "`sequence_parallel` is set to `True`, but tensor model parallel size is 1",  # at etp 1
    "If you are using transformer_engine as the",  # advice on recomputation, which the plan weighs
    "full scope is deprecated",  # about Megatron's own default for CUDA graphs
    r"`torch.distributed.\w+` is deprecated",  # about Megatron's calls
    "The .grad attribute of a Tensor that is not a leaf",  # Megatron clears it on views of weights
    # From 0.17 on, about parts that the trainer does not use, and removals that come after 0.21.
    "absl.logging is not installed",
    "MimoModelConfig is experimental",
    r"\w+ was called without `\w+` and falls back to the global process groups",
    "SequentialMLP is deprecated",  # the only experts without Transformer Engine
    "GPTModel IS DEPRECATED",
    "DistributedDataParallel: full_param_layout not provided",
)
# Megatron gives the last two through these.
_LOGGERS = ("models.gpt.gpt_model", "distributed.distributed_data_parallel")


def _hide_harmless_warnings() -> None:
    harmless = "|".join(HARMLESS_WARNINGS)
    warnings.filterwarnings("ignore", harmless)
    for name in _LOGGERS:
        logger = logging.getLogger(f"megatron.core.{name}")
        logger.addFilter(lambda record: not re.match(harmless, record.getMessage()))


@contextlib.contextmanager
def process_group(recipe: Recipe) -> Iterator[None]:
    """Import torch and megatron, patched for the device, and join the ranks. Once a process."""
    on_cpu = recipe.cluster.gpu.is_cpu
    if on_cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    _hide_harmless_warnings()
    megatron_fixes.install()
    without_triton.apply()
    # gloo, which indexing and checkpoints use on GPUs too, opens a socket to every other rank.
    with contextlib.suppress(ValueError):  # macOS refuses its own hard limit
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    import torch

    from configurator.train import cpu_patches, without_transformer_engine

    if on_cpu:
        cpu_patches.apply()
    else:
        # Slurm may show each task only its own GPU.
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if without_transformer_engine.is_needed():
        without_transformer_engine.apply()
    torch.distributed.init_process_group("gloo" if on_cpu else "nccl", timeout=TIMEOUT)
    yield
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def run(session: Session) -> None:
    logger = logging.getLogger("configurator")
    if os.environ["RANK"] == "0":
        logger.addHandler(logging.StreamHandler(sys.stdout))
    logger.setLevel(logging.INFO if os.environ["RANK"] == "0" else logging.CRITICAL)
    logger.propagate = False
    with process_group(session.recipe):
        from configurator.train.loop import Trainer

        trainer, stop = Trainer(session), threading.Event()
        for number in megatron_fixes.STOP_SIGNALS:
            signal.signal(number, lambda *_: stop.set())
        trainer.train(stop)
