"""Seconds that the host takes to launch a layer's kernels, forward and backward together."""

import numpy as np

from configurator.blocks.ops import Linear, Number
from configurator.blocks.stack import Layer
from configurator.cost.constants import Constants
from configurator.cost.kernel_time import local_experts
from configurator.cost.shard import Shard


def launch_seconds(shard: Shard, c: Constants, layer: Layer) -> Number:
    """Return the host's time to launch a layer. The constants are for a layer of two blocks."""
    job, x = shard.job, shard.layouts
    seconds = c.layer_launch_seconds + c.tp_launch_seconds * (x.tp > 1)
    seconds = (seconds + c.quantize_launch_seconds * job.fp8) * len(layer.blocks) / 2
    seconds = seconds + c.scan_launch_seconds * sum(len(block.scans) for block in layer.blocks)
    adapters = sum(isinstance(op, Linear) and op.name.endswith("lora_a") for op in layer.ops)
    seconds = seconds + c.adapter_launch_seconds * adapters
    seconds = seconds * np.where(x.cuda_graphs, c.graph_launch_share, 1)
    # A graph has fixed shapes, so it ends where tokens are routed.
    for op in layer.expert_exchanges:
        each = c.expert_launch_seconds * (1 + job.fp8) * local_experts(shard, op.experts)
        routing = c.routing_launch_seconds + c.overlap_launch_seconds * x.ep_overlap + each
        seconds = seconds + np.where(job.software.fused_experts, 0, routing)
    return seconds * c.host_slowdown


def routing_wait_seconds(shard: Shard, c: Constants, layer: Layer) -> Number:
    """Return how long the GPU idles in a forward pass while the host learns the experts' loads."""
    waits = len(layer.expert_exchanges) * np.logical_not(shard.job.software.fused_experts)
    return waits * c.routing_wait_seconds * c.host_slowdown
