"""Seconds that a step spends on gradients and weights: between replicas, and in the optimizer."""

import numpy as np

from configurator.blocks.ops import FP32_BYTES, Number
from configurator.cost import deepspeed
from configurator.cost.constants import Constants
from configurator.cost.muon import orthogonalizing_seconds
from configurator.cost.network import Group, exposed_seconds
from configurator.cost.passes import Passes
from configurator.cost.shard import Shard
from configurator.cost.stages import Stages, stage_parameters
from configurator.layouts.columns import ON_DEVICE

# Beside its two moments, which it reads and writes, Adam reads a weight and a gradient and writes
# the weight; then come the norm, the clipping and the cast back.
UPDATE_BYTES_PER_PARAMETER = 12 + 4 + 8 + 6
# NVIDIA gives a Grace 384 to 512 GB/s, and no node has fewer than one for two GPUs.
GRACE_BYTES_PER_SECOND_PER_GPU = 384e9 / 2


class UpdateTimer:
    """Times the gradient reduction and the optimizer step of the stage with most parameters."""

    def __init__(self, shard: Shard, constants: Constants, stages: Stages) -> None:
        self._shard, self._c, self._stages = shard, constants, stages
        self._held = self._trained = [x.max(axis=0) for x in stage_parameters(shard, stages)]
        if shard.trained is not shard:
            self._trained = [x.max(axis=0) for x in stage_parameters(shard.trained, stages)]
        dense, expert = self._trained
        self._sharded = dense / shard.replicas + expert / shard.expert_replicas
        self._updated = np.where(shard.layouts.zero > 0, self._sharded, dense + expert)

    def replica_seconds(self, passes: Passes) -> Number:
        """Return the time to reduce gradients and gather weights, given a micro-batch's passes."""
        shard, c = self._shard, self._c
        job, x = shard.job, shard.layouts
        groups = [Group(shard, c, shard.replicas, x.tp)]
        if np.any(self._held[1]):
            groups.append(Group(shard, c, shard.expert_replicas, x.ep * x.etp))

        def collective(counts: list[Number], bytes_each: Number) -> Number:
            pairs = zip(groups, counts, strict=False)
            return sum(group.gather_seconds(n * bytes_each) * (n > 0) for group, n in pairs)

        # An interleaved rank is done with most chunks' gradients well before its last micro-batch.
        window = 1 + (np.minimum(x.pp, shard.microbatches) - 1) * (1 - 1 / x.vpp)

        hidden = np.where(x.zero >= 2, c.fsdp_hidden, c.dp_hidden) * job.software.dp_overlap

        def exposed(traffic: Number, cover: Number) -> Number:
            return exposed_seconds(traffic, window * cover, hidden)

        reduce = collective(self._trained, job.grad_bytes)
        gathered = self._trained
        if self._trained is not self._held:
            gathered = [np.where(x.zero == 3, *x2) for x2 in zip(self._held, gathered, strict=True)]
        gathers_fp8 = job.fp8 * (x.zero == 1) * (job.software.fp8_recipe != "mxfp8")
        gather = collective(gathered, job.value_bytes - gathers_fp8 * np.logical_not(job.muon))
        # ZeRO 0 and Muon all-reduce. From 2 on every micro-batch reduces, and at 3 also gathers
        # twice. Muon gathers within its step, where nothing hides that.
        all_reduces = np.logical_or(x.zero == 0, job.muon)
        back = exposed(reduce * (1 + all_reduces) + gather * (x.zero == 3), passes.backward)
        gather = gather * (x.zero > 0)
        forth = np.where(job.muon, gather, exposed(gather, passes.forward))
        # FSDP clears a bucket for each layer's gradients, and copies them into it.
        copied_bytes = (job.value_bytes + 2 * job.grad_bytes) * sum(self._trained) * (x.zero >= 2)
        back = back + copied_bytes / (job.memory_bytes_per_second * c.memory_efficiency)
        again = shard.timed_microbatches - 1
        return back * (1 + again * (x.zero >= 2)) + forth * (1 + again * (x.zero == 3))

    def optimizer_seconds(self) -> Number:
        shard, c = self._shard, self._c
        job = shard.job
        # The whole gradient buffer is zeroed, then checked for NaN, then scaled.
        gradients = np.where(shard.layouts.zero > 1, self._sharded, sum(self._trained))
        update_bytes = UPDATE_BYTES_PER_PARAMETER + 4 * job.moment_bytes
        moved_bytes = self._updated * update_bytes + 4 * job.grad_bytes * gradients
        seconds = moved_bytes / (job.memory_bytes_per_second * c.memory_efficiency)
        if np.any(job.muon):
            seconds = seconds + job.muon * orthogonalizing_seconds(shard, self._stages, c)
        return seconds

    def offload_seconds(self) -> Number:
        return self._updated * host_update_seconds(self._shard, self._c)


def host_update_seconds(shard: Shard, c: Constants) -> Number:
    """Return the time to send one gradient to the host, run Adam there, and fetch the weight."""
    job, x = shard.job, shard.layouts
    if not np.any(x.offload):
        return 0
    copying = 2 * FP32_BYTES / (job.pcie_bytes_per_second * c.host_link_efficiency)
    shared = deepspeed.HOST_MEMORY_BYTES_PER_SECOND / np.minimum(job.gpus, job.gpus_per_node)
    host_rate = np.where(job.host_cpu == "grace", GRACE_BYTES_PER_SECOND_PER_GPU, shared)
    return (x.offload != ON_DEVICE) * (
        copying + deepspeed.HOST_ADAM_BYTES_PER_PARAMETER / host_rate
    )
