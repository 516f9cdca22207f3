"""Memory and traffic of the model state under DeepSpeed 0.20 and Lightning's DDP.

The counts follow DeepSpeed's source, and the tests hold them against its real tensors.
"""

from typing import NamedTuple

import numpy as np

from configurator.blocks.ops import FP32_BYTES, Number
from configurator.cost.constants import Constants
from configurator.cost.network import Group, exposed_seconds
from configurator.cost.shard import Shard
from configurator.cost.stages import summed
from configurator.layouts.columns import ON_DEVICE, PARAMETERS_ON_HOST

# The emitted config reads these too. DeepSpeed's defaults, 5e8 and 1e9, cost gigabytes.
REDUCE_BUCKET_PARAMETERS = 100_000_000
ALLGATHER_BUCKET_PARAMETERS = 100_000_000
PREFETCH_BUCKET_PARAMETERS = 50_000_000
MAX_LIVE_PARAMETERS = 300_000_000  # also stage3_max_reuse_distance
SUB_GROUP_PARAMETERS = 100_000_000  # that stage 3 updates at once
STAGE_0_BUCKET_PARAMETERS = 500_000_000  # fixed in its engine

# From DeepSpeed's estimate_zero3_model_states_mem_needs: the master weights, their gradients and
# Adam's moments; the weights too; and its allowance for buffers.
HOST_OPTIMIZER_BYTES = 16
HOST_BUFFER_FACTOR = 1.5
# Assumed, not fitted: the published runs have no offload.
PCIE_EFFICIENCY = 0.4  # two GPUs often share one link to the host
HOST_MEMORY_BYTES_PER_SECOND = 100e9  # of a node
HOST_ADAM_BYTES_PER_PARAMETER = 28 + 4 + 2  # the update, the norm and the cast back


class ZeroState(NamedTuple):
    """Bytes on one GPU."""

    weights: Number
    gradients: Number
    optimizer: Number
    buckets: Number
    stepping: Number  # while gradients are reduced and applied, when no activations are left


def _parameters(shard: Shard) -> Number:
    layers = [kind.total for kind in shard.layer_parameters]
    return summed(shard.job.stack.counts, layers) + sum(shard.end_parameters)


def autocasts(shard: Shard) -> Number:
    """Return where the job runs under Lightning's DDP, which keeps fp32 weights and autocasts."""
    return shard.job.ddp_at_zero_0 & (shard.layouts.zero == 0)


def _offloads(shard: Shard, at_least: int = ON_DEVICE + 1) -> Number:
    return (shard.layouts.offload >= at_least) & np.logical_not(shard.job.on_cpu)


def _accumulates_whole_in_fp32(shard: Shard) -> Number:
    return (shard.layouts.zero == 1) & (shard.job.grad_bytes > shard.job.value_bytes)


def state(shard: Shard) -> ZeroState:
    job, zero, value = shard.job, shard.layouts.zero, shard.job.value_bytes
    whole = _parameters(shard)
    on_gpu, share = ~_offloads(shard), whole / shard.dp
    largest = np.max([shard.word_parameters, *(x.expert for x in shard.layer_parameters)], axis=0)
    gathered = np.minimum(MAX_LIVE_PARAMETERS + 2 * largest, whole)
    in_fp32 = _accumulates_whole_in_fp32(shard)
    # Two buckets fill in turn, and one is copied for sending. A larger weight goes by itself.
    bucket = np.minimum(3 * REDUCE_BUCKET_PARAMETERS + largest, REDUCE_BUCKET_PARAMETERS + whole)
    is_mixed = value < FP32_BYTES
    flattened = np.where(is_mixed, whole, np.minimum(whole, STAGE_0_BUCKET_PARAMETERS))
    ddp = ZeroState(FP32_BYTES * whole, FP32_BYTES * whole, 2 * FP32_BYTES * whole, 0, 0)
    adam = 3 * FP32_BYTES * share * on_gpu
    stages = [
        ZeroState(
            value * whole,
            value * whole,
            (2 + is_mixed) * FP32_BYTES * whole,
            0,
            FP32_BYTES * flattened,
        ),
        ZeroState(
            value * whole,
            (value + FP32_BYTES * in_fp32) * whole,
            adam,
            value * bucket * ~(in_fp32 & on_gpu),  # that one reduces a 16-bit copy of them all
            np.where(in_fp32, value * whole, FP32_BYTES * share) * on_gpu,
        ),
        ZeroState(
            value * whole,
            value * share * on_gpu,
            adam,
            value * bucket,
            (value + FP32_BYTES) * share * on_gpu,
        ),
        ZeroState(
            value * (share * ~_offloads(shard, PARAMETERS_ON_HOST) + gathered),
            job.grad_bytes * share * on_gpu,
            adam,
            value * bucket + job.grad_bytes * largest,
            FP32_BYTES * np.minimum(SUB_GROUP_PARAMETERS + largest, share) * on_gpu,
        ),
    ]
    choice = np.where(autocasts(shard), len(stages), zero)
    return ZeroState(*(np.choose(choice, options) for options in zip(*stages, ddp, strict=True)))


def host_bytes(shard: Shard) -> Number:
    """Return a node's host bytes: the offloaded state, or the model that each rank builds."""
    job, whole = shard.job, _parameters(shard)
    ranks = np.minimum(job.gpus, job.gpus_per_node)
    each = HOST_OPTIMIZER_BYTES + job.value_bytes * _offloads(shard, PARAMETERS_ON_HOST)
    offloaded = _offloads(shard) * each * HOST_BUFFER_FACTOR * whole / shard.dp
    built = np.where(autocasts(shard), FP32_BYTES, job.value_bytes) * whole
    return ranks * np.maximum(offloaded, built * (shard.layouts.zero < 3))


def replica_seconds(shard: Shard, c: Constants, forward: Number, backward: Number) -> Number:
    """Return the exposed time of the traffic between replicas.

    `forward` and `backward` are of one micro-batch. Below stage 3, DeepSpeed all-reduces.
    """
    job, zero, count = shard.job, shard.layouts.zero, shard.microbatches
    once = Group(shard, c, shard.dp, 1).gather_seconds(_parameters(shard) * job.value_bytes)

    def exposed(traffic: Number, cover: Number) -> Number:
        return exposed_seconds(traffic, cover, c.dp_hidden * job.software.dp_overlap)

    after_backward = _accumulates_whole_in_fp32(shard) & ~_offloads(shard)
    stages = [
        2 * once,
        exposed(2 * once, backward * ~after_backward) * np.where(_offloads(shard), count, 1) + once,
        exposed(2 * once, backward) * count + once,
        (exposed(once, forward) + exposed(2 * once, backward)) * count,
    ]
    ddp = exposed(2 * once * FP32_BYTES / job.value_bytes, backward)
    return np.where(autocasts(shard), ddp, np.choose(zero, stages))


def offload_seconds(shard: Shard) -> Number:
    """Return the time of offloading: traffic over PCIe, and Adam on the node's shared host."""
    job, count = shard.job, shard.microbatches
    # Gradients go down with every micro-batch, and their running sum comes up to meet them.
    gradient_bytes = 2 * job.value_bytes * (count - 1) + FP32_BYTES
    weight_bytes = job.value_bytes * np.where(_offloads(shard, PARAMETERS_ON_HOST), 2 * count, 1)
    copying = (gradient_bytes + weight_bytes) / (job.pcie_bytes_per_second * PCIE_EFFICIENCY)
    ranks = np.minimum(job.gpus, job.gpus_per_node)
    updating = ranks * HOST_ADAM_BYTES_PER_PARAMETER / HOST_MEMORY_BYTES_PER_SECOND
    return _offloads(shard) * _parameters(shard) / shard.dp * (copying + updating)
