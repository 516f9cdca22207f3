"""GPU memory outside torch's allocator: the CUDA context, and the libraries' own buffers."""

import numpy as np

from configurator.blocks.ops import Number
from configurator.cost.job import GIB, Job
from configurator.cost.shard import Shard
from configurator.layouts.columns import DEEPEP, HYBRIDEP

# The CUDA context with its kernels, and buffers for each NCCL group. What the driver keeps for
# itself is in neither: a GPU's `memory_gib` already leaves it out.
CUDA_CONTEXT_BYTES = 1.25 * GIB
COMMUNICATOR_BYTES = 0.4 * GIB
CPU_PROCESS_BYTES = 0.5 * GIB  # Python with torch and Megatron, in place of those and of workspaces

# From the buffer size hints of DeepEP 1.2.1, on its default 20 SMs. Each channel has a queue of
# tokens for each GPU of the node, and beyond one node two for each node.
DEEPEP_CHANNELS, DEEPEP_NODE_GPUS = 10, 8
DEEPEP_NVLINK_QUEUE_TOKENS, DEEPEP_RDMA_QUEUE_TOKENS = 288, 128
DEEPEP_TOKEN_HEADER_BYTES = 2048  # room for 128 choices, probabilities and scales
HYBRIDEP_OVERHEAD = 1.1  # for probabilities and RDMA, in the examples of its documentation


def process_bytes(job: Job, groups: Number = 0) -> Number:
    """Return the fixed bytes of a process that has `groups` NCCL groups."""
    on_gpu = CUDA_CONTEXT_BYTES + COMMUNICATOR_BYTES * groups * (job.gpus > 1)
    return np.where(job.on_cpu, CPU_PROCESS_BYTES, on_gpu)


def megatron_process_bytes(shard: Shard) -> Number:
    x = shard.layouts
    # Experts that are shared out have groups for their tokens, their replicas and their balance.
    groups = 1 + (x.tp > 1) + (x.cp > 1) + 2 * (x.pp > 1) + 3 * (x.ep > 1) + (x.etp > 1)
    total = process_bytes(shard.job, groups) + shard.overlaps_tp * _user_buffer_bytes(shard)
    return total + _dispatcher_bytes(shard)


def _user_buffer_bytes(shard: Shard) -> Number:
    """Return the bytes of the buffers of tp overlap.

    Transformer Engine's `initialize_ub` makes each as large as a whole micro-batch: eight for
    all-gathers, which hold fp8 in an fp8 job, and four for reduce-scatters, which never do.
    """
    job, hidden = shard.job, shard.job.stack.hidden_states
    bytes_each = 8 * (job.value_bytes - job.fp8) + 4 * job.value_bytes
    return bytes_each * shard.rows(hidden) * hidden.width


def _dispatcher_bytes(shard: Shard) -> Number:
    x, exchange = shard.layouts, shard.job.stack.to_experts
    if exchange is None or x.dispatcher.max() < DEEPEP:
        return 0
    ranks, token_bytes = x.ep * x.etp, shard.job.value_bytes * exchange.tensor.width
    nodes = np.where(ranks > DEEPEP_NODE_GPUS, ranks / DEEPEP_NODE_GPUS, 0)
    queued = DEEPEP_NVLINK_QUEUE_TOKENS * np.minimum(ranks, DEEPEP_NODE_GPUS)
    queued = queued + 2 * DEEPEP_RDMA_QUEUE_TOKENS * nodes
    deepep = DEEPEP_CHANNELS * queued * (token_bytes + DEEPEP_TOKEN_HEADER_BYTES)
    # HybridEP has room for every token of its group to choose this GPU.
    hybridep = HYBRIDEP_OVERHEAD * shard.group_tokens * token_bytes
    return (x.dispatcher == DEEPEP) * deepep + (x.dispatcher == HYBRIDEP) * hybridep
