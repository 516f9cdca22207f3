"""Run Megatron-Bridge's own setup and training loop on a CPU, on one rank.

Only for a child of training_worker.py: the patches here are never undone.
"""

import functools
import importlib
import os
import signal
import sys
from pathlib import Path

import torch
from megatron.bridge.peft import utils as peft_utils
from megatron.bridge.training import eval as evaluation
from megatron.bridge.training import gpt_step, initialize, setup, train
from megatron.bridge.training.callbacks import Callback
from megatron.bridge.training.finetune import finetune
from megatron.bridge.training.pretrain import pretrain
from megatron.bridge.training.utils import train_utils

from configurator.train import feature_fixes, megatron_fixes, megatron_lm_on_cpu
from tests.support.real_bridge.stand_ins import on_gpu
from tests.support.real_megatron.stand_ins import TRANSFORMER_ENGINE

_WITHOUT_KERNELS = (
    "dist.distributed_backend=gloo",
    "model.apply_rope_fusion=false",
    "model.gradient_accumulation_fusion=false",
    "model.moe_permute_fusion=false",
)


def _nothing(*_, **__):
    pass


def _install_fixes(job_folder):
    """Do as the job's sitecustomize.py does, which a forked process does not run."""
    folder = Path(job_folder) / "megatron_fixes"
    sys.path.insert(0, str(folder))
    names = {file.stem for file in folder.glob("*_fixes.py")} - {"feature_fixes"}
    feature_fixes.install(megatron_fixes, *map(importlib.import_module, sorted(names)))


def _multiply_in_fp32(left, right, real_matmul=torch.matmul):
    """Round only the result, as a GPU does. Most CPUs are many times slower in bf16."""
    return real_matmul(left.float(), right.float()).to(left.dtype)


def _do_without_gpu():
    torch.matmul = torch.Tensor.matmul = _multiply_in_fp32
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=store)
    # From `initialize`, since `setup` took the function before the job's fixes wrapped it.
    setup.initialize_megatron = functools.partial(
        initialize.initialize_megatron, allow_no_cuda=True
    )
    for name in ("_initialize_distributed", "_set_random_seed"):
        setattr(initialize, name, megatron_lm_on_cpu._as_if_on_one_gpu(getattr(initialize, name)))
    initialize.compile_helpers = setup.set_jit_fusion_options = _nothing
    train_utils.report_memory = lambda *_, **__: {}
    for module in (train, evaluation):  # ModelOpt's, which has no use without a teacher
        module.get_tensor_shapes_adjust_fn_for_distillation = _nothing
    torch.nn.Module.cuda = lambda module, *_, **__: module
    peft_utils.version = lambda _: TRANSFORMER_ENGINE
    megatron_lm_on_cpu._borrow_indexer()
    megatron_lm_on_cpu._teach_optimizer_torchs_adam()


class _Recorder(Callback):
    """Notes each step, and sends this process SIGTERM during the step `stop_at`."""

    def __init__(self, stop_at):
        self.steps, self.samples, self.stop_at = [], [], stop_at
        stock = gpt_step.get_batch_from_iterator

        def get_batch(*args, **kwargs):
            batch = stock(*args, **kwargs)
            self.samples += batch["tokens"].tolist()
            return batch

        gpt_step.get_batch_from_iterator = get_batch

    def on_train_step_start(self, context):
        self.samples, self.lr = [], float(context.optimizer.param_groups[0]["lr"])

    def on_train_step_end(self, context):
        self.steps.append(
            {
                "number": context.state.train_state.step + 1,
                "loss": float(context.loss_dict["lm loss"]),
                "grad_norm": float(context.grad_norm),
                "lr": self.lr,
                "samples": list(self.samples),
            }
        )
        if self.steps[-1]["number"] == self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)


def steps_of(start, read_config):
    """Return the steps that one start of a job takes."""
    argv = start["argv"]
    os.environ.update(start["env"], WORLD_SIZE="1", RANK="0", LOCAL_RANK="0")
    _install_fixes(os.environ["JOB_DIR"])
    _do_without_gpu()
    config, recorder = read_config([*argv, *_WITHOUT_KERNELS]), _Recorder(start.get("stop_at"))
    run = pretrain if argv[argv.index("--mode") + 1] == "pretrain" else finetune
    try:
        with on_gpu("NVIDIA H100", 9):
            run(config, gpt_step.forward_step, [recorder])
    except SystemExit as stop:
        if stop.code:
            raise
    return recorder.steps
