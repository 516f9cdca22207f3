"""The layout rules of DeepSpeed and Lightning, which use only data parallelism."""

import numpy as np

from configurator.cost.deepspeed import host_bytes
from configurator.cost.job import GIB, job_of
from configurator.cost.shard import Shard
from configurator.layouts.columns import (
    ALL_LAYERS,
    ON_DEVICE,
    OPTIMIZER_ON_HOST,
    PARAMETERS_ON_HOST,
    SELECTIVE,
    Column,
    Layouts,
)
from configurator.layouts.rules import RULES, Rule
from configurator.layouts.space import FEATURE_AXES, Pins
from configurator.recipes.schema import OFFLOAD_MODES, Layout, Recipe

_SPLITTING_AXES = ("tp", "pp", "vpp", "cp", "ep", "etp")
_SHARED_WITH_MEGATRON = ("batch", "sequence_parallel_tp")


def host_memory_gib(recipe: Recipe, x: Layouts) -> Column:
    """Return the host memory that one node needs. Only `zero` and `offload` bear on it."""
    plain = Layouts.of([Layout()] * len(x)).replace(zero=x.zero, offload=x.offload)
    return np.asarray(host_bytes(Shard(job_of(recipe), plain)) / GIB)


def _unsplit(axis: str) -> Rule:
    return Rule(
        f"data_parallel_{axis}",
        (axis,),
        lambda r, x: x.columns[axis] == 1,
        f"{axis}={{{axis}}} needs a Megatron engine: plain DeepSpeed and Lightning do not split "
        "a model that way",
    )


def _plain(axis: str) -> Rule:
    setting = f"{axis}=true" if axis in ("ep_overlap", "cuda_graphs") else axis
    setting += f"={{{axis}}}" if axis in ("dispatcher", "loss") else ""
    return Rule(
        f"data_parallel_{axis}",
        (axis,),
        lambda r, x: x.columns[axis] == 0,
        f"{setting} needs a Megatron engine: plain DeepSpeed and Lightning have no such setting",
    )


DEEPSPEED_RULES = (
    *map(_unsplit, _SPLITTING_AXES),
    *map(_plain, FEATURE_AXES),
    *(rule for rule in RULES if rule.name in _SHARED_WITH_MEGATRON),
    Rule(
        "whole_layer_recompute",
        ("recompute",),
        lambda r, x: x.recompute != SELECTIVE,
        "recompute=selective needs a Megatron engine: transformers recomputes whole layers",
    ),
    Rule(
        "every_layer_recompute",
        ("recompute_layers",),
        lambda r, x: x.recompute_layers == ALL_LAYERS,
        "recompute_layers={recompute_layers} needs a Megatron engine: transformers recomputes "
        "every layer or none",
    ),
    Rule(
        "offload_stage",
        ("zero", "offload"),
        lambda r, x: (x.offload != OPTIMIZER_ON_HOST) | (x.zero > 0),
        "offload=optimizer needs zero=1, 2 or 3",
    ),
    Rule(
        "parameter_offload_stage",
        ("zero", "offload"),
        lambda r, x: (x.offload != PARAMETERS_ON_HOST) | (x.zero == 3),
        "offload=parameters needs zero=3",
    ),
    Rule(
        "host_memory",
        ("zero", "offload"),
        lambda r, x: (host_memory_gib(r, x) <= r.cluster.node_memory_gib) | r.cluster.gpu.is_cpu,
        "zero={zero} with offload={offload} needs more than a node's {cluster.node_memory_gib:.0f} "
        "GiB of host memory; if it has more, set cluster.host_memory_gib",
    ),
)
LIGHTNING_RULES = (
    Rule(
        "lightning_cpu_zero",
        ("zero",),
        lambda r, x: (x.zero == 0) | (not r.cluster.gpu.is_cpu),
        "zero={zero} needs GPUs or engine=deepspeed: on a CPU, Lightning has only DDP",
    ),
    *DEEPSPEED_RULES,
)


def search_values(recipe: Recipe) -> Pins:
    on_cpu = recipe.cluster.gpu.is_cpu  # there the host is the device, so nothing is gained
    # DeepSpeed's stage 0 would add up gradients in bf16, which only the user may choose.
    training = recipe.training
    mixes = (training.precision, training.grad_precision) == ("bf16", "fp32")
    lowest = int(mixes and recipe.launch.engine == "deepspeed")
    return {
        **dict.fromkeys(_SPLITTING_AXES, (1,)),
        **{axis: (getattr(Layout, axis),) for axis in FEATURE_AXES},
        "zero": tuple(range(lowest, 4)),
        "offload": OFFLOAD_MODES[: ON_DEVICE + 1] if on_cpu else OFFLOAD_MODES,
        "recompute": ("none", "full"),
        "recompute_layers": (None,),
    }
