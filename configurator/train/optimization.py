"""Megatron's data parallelism and the optimizer, set up for a recipe."""

from collections.abc import Sequence
from typing import Any

from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer.module import Float16Module

from configurator.megatron.settings import megatron_config, section_of
from configurator.recipes.muon import uses_muon
from configurator.recipes.schema import Recipe
from configurator.train.muon import Muon

# torch's default. Megatron's is 2**32, and wastes its first steps on coming down.
INITIAL_LOSS_SCALE = 2.0**16


def replicated(recipe: Recipe, config: Any, chunks: Sequence[Any]) -> list[Any]:
    """Wrap each chunk for data parallelism, and in 16 bits for its casts."""
    settings = DistributedDataParallelConfig(**section_of(megatron_config(recipe), "ddp"))
    in_16_bits = config.bf16 or config.fp16
    return [
        # Later chunks' traffic overlaps with other chunks, so buckets would gain them nothing.
        DistributedDataParallel(
            config, settings, Float16Module(config, x) if in_16_bits else x, disable_bucketing=n > 0
        )
        for n, x in enumerate(chunks)
    ]


def _adamw(recipe: Recipe, config: Any, replicas: Sequence[Any]) -> Any:
    fields = section_of(megatron_config(recipe), "optimizer")
    fields |= {"params_dtype": config.params_dtype, "initial_loss_scale": INITIAL_LOSS_SCALE}
    settings = OptimizerConfig(**fields)
    return get_megatron_optimizer(settings, list(replicas), use_gloo_process_groups=False)


def optimizer_for(recipe: Recipe, config: Any, replicas: Sequence[Any]) -> Any:
    """Build the optimizer, and tell the schedules how to scale losses and finish gradients."""
    ddp = replicas[0].ddp_config
    if uses_muon(recipe):
        optimizer = Muon(recipe, [replica.module for replica in replicas])
    else:
        optimizer = _adamw(recipe, config, replicas)

    def of_each(method: str) -> Any:
        methods = [getattr(replica, method) for replica in replicas]
        return methods if len(methods) > 1 else methods[0]

    config.grad_scale_func = optimizer.scale_loss
    config.finalize_model_grads_func = finalize_model_grads
    if ddp.overlap_grad_reduce:
        config.no_sync_func, config.grad_sync_func = of_each("no_sync"), of_each("start_grad_sync")
    # An interleaved schedule fetches a chunk's weights while the chunk before it computes.
    if ddp.overlap_param_gather and ddp.align_param_gather:
        config.param_sync_func = of_each("start_param_sync")
    return optimizer
