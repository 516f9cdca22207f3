"""What many_runs.py can change in its ranks, to reach paths that a tiny model on a CPU misses."""

import functools
import json
import shutil
import sys
import threading
from collections import Counter
from unittest import mock

import torch
from megatron.core import dist_checkpointing
from megatron.core import optimizer as megatron_optimizer
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedBase
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt import gpt_model
from megatron.core.optimizer import distrib_optimizer
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.token_dispatcher import MoEAllGatherTokenDispatcher
from torch.utils.data import DataLoader

from configurator.errors import ConfiguratorError
from configurator.files.checkpoint_folders import saved_steps
from configurator.train import (
    checkpoints,
    layer_specs,
    loading,
    loop,
    optimization,
    transformer_config,
)
from configurator.train.latent_experts import WholeLinear
from configurator.train.shards import optimizer_parts
from configurator.train.weights import sharded_weights, sharding_metadata


def forget_balance_losses():
    """Megatron's record of them is sized for the layers of the first model of the process."""
    try:
        from megatron.core.transformer.moe.moe_logging import destroy_moe_metrics_tracker
    except ImportError:
        moe_utils.get_moe_layer_wise_logging_tracker().clear()
    else:
        destroy_moe_metrics_tracker()


def without_loader_workers():
    """Read the samples in the rank itself. Forking the workers takes a sixth of a tiny run."""

    def loader(*args, **kwargs):
        return DataLoader(*args, **kwargs | {"num_workers": 0, "multiprocessing_context": None})

    loading.DataLoader = loader


def with_loader_workers():
    loading.DataLoader = DataLoader


def small_buckets():
    """A tiny model then has a dozen, as a real one does."""
    optimization.DistributedDataParallelConfig = functools.partial(
        optimization.DistributedDataParallelConfig, bucket_size=20_000
    )


def without_architecture_fixes():
    """Leave latent attention, the router and the prediction layers as Megatron has them."""
    layer_specs.with_whole_down_projections = lambda spec, *_, **__: spec
    multi_latent_attention.TELinear = WholeLinear  # or it could not be built at all
    patched = (
        (TopKRouter, "_apply"),
        (gpt_model, "roll_tensor"),
        (LanguageModule, "setup_embeddings_and_output_layer"),
    )
    for owner, name in patched:
        setattr(owner, name, getattr(owner, name).__wrapped__)


def also_save_through_megatron():
    """Save twice more, in the `fully_reshardable` form: as format 1 did, and with our fix."""
    real_save = checkpoints.save
    fixed = DistributedOptimizer.sharded_param_state_fully_reshardable
    metadata = {"distrib_optim_sharding_type": "fully_reshardable"}

    def save(parent, recipe, progress, chunks, optimizer, *kept):
        folder = real_save(parent, recipe, progress, chunks, optimizer, *kept)
        for name, method in (("format-1", fixed.__wrapped__), ("fixed", fixed)):
            weights, other = sharded_weights(chunks), parent.parent / name / folder.name
            state = [
                method(part, weights, metadata=metadata | sharding_metadata())
                for part in optimizer_parts(optimizer)
            ]
            shards = [x for x in nested_values(state) if isinstance(x, ShardedBase)]
            other.mkdir(parents=True, exist_ok=True)
            dist_checkpointing.save({"weights": weights, "optimizer": shards}, str(other))
            if torch.distributed.get_rank() == 0:
                shutil.copy(folder / "recipe.yaml", other)
                described = json.loads((folder / "checkpoint.json").read_text())
                (other / "checkpoint.json").write_text(json.dumps(described | {"format": 1}))
        return folder

    checkpoints.save = save


class FusedAdam(torch.optim.Optimizer):
    """Keeps its state as Transformer Engine's and Apex's do: one step count for a group."""

    def __init__(self, params, lr, weight_decay, betas, eps, **_):
        defaults = {"lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            step = group["step"] = group.get("step", 0) + 1
            beta1, beta2 = group["betas"]
            for weight in group["params"]:
                state = self.state[weight]
                mean = state.setdefault("exp_avg", torch.zeros_like(weight))
                square = state.setdefault("exp_avg_sq", torch.zeros_like(weight))
                mean.lerp_(weight.grad, 1 - beta1)
                square.lerp_(weight.grad.square(), 1 - beta2)
                scale = (square / (1 - beta2**step)).sqrt() + group["eps"]
                update = mean / (1 - beta1**step) / scale + group["weight_decay"] * weight
                weight.sub_(group["lr"] * update)


def as_on_a_gpu():
    """For a GPU's recipe: its initialisation, fused Adam, fusions and closing report."""
    megatron_optimizer.USING_PYTORCH_OPTIMIZER, megatron_optimizer.Adam = False, FusedAdam
    distrib_optimizer.Adam = FusedAdam
    torch.cuda.mem_get_info = lambda: (70 * 2**30, 80 * 2**30)
    torch.cuda.memory_reserved = torch.cuda.max_memory_reserved = lambda: 9 * 2**30
    real_config = transformer_config.transformer_config
    fusions = "activation_func", "bias_activation_fusion", "bias_dropout_fusion"
    fusions += ("gradient_accumulation_fusion",)  # the rest need Transformer Engine

    def with_fusions(recipe, *, with_engine):
        # Without its checks, which would ask for Transformer Engine.
        with mock.patch.object(transformer_config.TransformerConfig, "__post_init__"):
            fields = vars(real_config(recipe, with_engine=True))
        config = real_config(recipe, with_engine=with_engine)
        vars(config).update({name: fields[name] for name in fusions})
        return config

    loop.transformer_config = with_fusions


def with_a_host():
    """Let the optimizer that offloads take the model's tensors for a GPU's, and copy them."""
    real_split = HybridDeviceOptimizer._get_sub_optimizer_param_groups

    def split(self, fraction):
        on_gpu = {id(x) for group in self.param_groups for x in group["params"]}
        with mock.patch.object(torch.Tensor, "is_cuda", property(lambda x: id(x) in on_gpu)):
            return real_split(self, fraction)

    HybridDeviceOptimizer._get_sub_optimizer_param_groups = split
    torch.Tensor.pin_memory = lambda tensor: tensor


def with_late_writes():
    """Hold each background save until the next step has changed the tensors that it saves.

    In a run named `diverging` that step fails, and in `full-disk` the save of step 4. What
    `train` raised goes into failure.json, with the checkpoints that there were by then.
    """
    real_write, real_step, real_train = checkpoints._write, loop.Trainer._step, loop.Trainer.train
    steps_taken = threading.Condition()
    last_step = {}

    def step(self, batches):
        record = real_step(self, batches)
        with steps_taken:
            last_step[self.session.checkpoints] = record["step"]
            steps_taken.notify()
        if self.session.out.name == "diverging" and record["step"] == 3:
            raise ConfiguratorError("It diverged.")
        return record

    def write(parent, recipe, progress, *contents):
        if threading.current_thread() is not threading.main_thread():
            with steps_taken:
                assert steps_taken.wait_for(lambda: last_step[parent] > progress.step, 120)
            (parent.parent / f"background-{progress.step}").touch()
        if parent.parent.name == "full-disk" and progress.step == 4:
            with mock.patch.object(checkpoints, "write_boxes", side_effect=OSError("No space")):
                return real_write(parent, recipe, progress, *contents)
        return real_write(parent, recipe, progress, *contents)

    def train(self, stop):
        try:
            real_train(self, stop)
        except ConfiguratorError as error:
            if torch.distributed.get_rank() == 0:
                failure = [str(error), list(saved_steps(self.session.checkpoints))]
                (self.session.out / "failure.json").write_text(json.dumps(failure))

    checkpoints._write, loop.Trainer._step, loop.Trainer.train = write, step, train


def counting_calls():
    """Write to calls.json how often rank 0 called each module, and some of Megatron's functions."""
    from megatron.core.fusions.fused_cross_entropy import calculate_gradients

    calls, real_train = Counter(), loop.Trainer.train

    def count(owner, name):
        real = getattr(owner, name)

        def counted(*args, **kwargs):
            calls[name] += 1
            return real(*args, **kwargs)

        setattr(owner, name, counted)

    count(gpt_model.GPTModel, "build_schedule_plan")
    count(sys.modules[calculate_gradients.__module__], "calculate_gradients")  # of the fused loss
    count(MoEAllGatherTokenDispatcher, "token_dispatch")

    def train(self, stop):
        calls.clear()
        for name, module in self.chunks[0].named_modules():
            module.register_forward_pre_hook(lambda *_, name=name: calls.update([name]))
        real_train(self, stop)
        if torch.distributed.get_rank() == 0:
            (self.session.out / "calls.json").write_text(json.dumps(calls))

    loop.Trainer.train = train
