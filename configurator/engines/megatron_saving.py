"""The host memory that the Megatron engines need to save checkpoints and to offload."""

import numpy as np

from configurator.blocks.ops import FP32_BYTES
from configurator.cost.host_memory import HOST_AXES, host_bytes
from configurator.cost.job import GIB, job_of
from configurator.cost.model_state import ADAM_MOMENT_BYTES
from configurator.cost.shard import Shard
from configurator.cost.stages import summed
from configurator.layouts.columns import ON_DEVICE, Column, Layouts
from configurator.layouts.rules import Rule
from configurator.recipes.schema import Layout, Recipe

# Megatron stages each tensor in pinned memory, which torch rounds up to a power of two. Our own
# trainer copies to plain memory.
_PINNED_ROUNDING = 2
_OPTIMIZER_BYTES = FP32_BYTES + ADAM_MOMENT_BYTES  # with the master weight
# By engine, the argument with which a job's schedule replaces that of its checkpoint.
SCHEDULE_OVERRIDES = {
    "megatron-lm": "--override-opt_param-scheduler",
    "bridge": "scheduler.override_opt_param_scheduler=true",
}


def _saved_gib_per_gpu(recipe: Recipe, pp: Column) -> Column:
    """Return what a GPU of the largest stage writes. All GPUs of a stage write a like share."""
    job = job_of(recipe)
    whole = Shard(job, Layouts.of([Layout()])).trained  # LoRA saves only its adapters
    in_layers = summed(job.stack.counts, [kind.total for kind in whole.layer_parameters])
    share = np.ceil(job.stack.depth / pp) / job.stack.depth
    stage = share * in_layers + np.where(pp > 1, whole.word_parameters, sum(whole.end_parameters))
    saved_bytes = job.value_bytes + _OPTIMIZER_BYTES
    return np.asarray(stage * saved_bytes / np.maximum(job.gpus // pp, 1) / GIB)


def save_host_gib(recipe: Recipe, x: Layouts) -> Column:
    """Return the most host memory that a save takes on one node."""
    rounding = 1 if recipe.launch.engine == "megatron-core" else _PINNED_ROUNDING
    copies = recipe.training.checkpoints.save * rounding * recipe.cluster.ranks_per_node
    return copies * _saved_gib_per_gpu(recipe, x.pp)


def save_host_gib_of(recipe: Recipe) -> float | None:
    """Return `save_host_gib` for a recipe's own layout, or None outside Megatron's engines."""
    if not recipe.launch.runs_megatron:
        return None
    return float(save_host_gib(recipe, Layouts.of([recipe.layout]))[0])


def _save_fits(recipe: Recipe, x: Layouts) -> Column:
    cluster = recipe.cluster
    # State that does not even fit the GPUs is refused for that, which is the better advice.
    overfills_gpu = _saved_gib_per_gpu(recipe, x.pp) > cluster.gpu.memory_gib
    fits = save_host_gib(recipe, x) <= cluster.node_memory_gib
    return np.asarray(fits | overfills_gpu | cluster.gpu.is_cpu)


def _offload_fits(recipe: Recipe, x: Layouts) -> Column:
    offloads = (x.offload != ON_DEVICE) | (x.activation_offload != 0)
    fits, cluster = ~offloads, recipe.cluster
    if offloads.any():
        plain = Layouts.of([Layout()]).select(np.zeros(offloads.sum(), dtype=int))
        rows = plain.replace(**{axis: x.columns[axis][offloads] for axis in HOST_AXES})
        job, saving_gib = job_of(recipe), save_host_gib(recipe, rows)
        if recipe.launch.engine != "megatron-core":  # Megatron stages only what is on the GPU
            weights = job.value_bytes / (job.value_bytes + _OPTIMIZER_BYTES)
            saving_gib = saving_gib * np.where(rows.offload == ON_DEVICE, 1, weights)
        kept_gib = cluster.ranks_per_node * host_bytes(Shard(job, rows)) / GIB
        fits[offloads] = (kept_gib + saving_gib <= cluster.node_memory_gib) | cluster.gpu.is_cpu
    return np.asarray(fits)


_MORE_MEMORY = (
    "needs more than a node's {cluster.node_memory_gib:.0f} GiB of host memory; if it has more, "
    "set cluster.host_memory_gib"
)
SAVE_RULE = Rule(
    "save_host_memory",
    ("pp",),
    _save_fits,
    f"with pp={{pp}}, saving a checkpoint {_MORE_MEMORY}",
)
HOST_RULES = (
    SAVE_RULE,
    Rule(
        "offload_host_memory",
        HOST_AXES,
        _offload_fits,
        f"what offload and activation_offload keep on the host, with a save, {_MORE_MEMORY}",
    ),
)
