"""Bytes of the weights, gradients and optimizer state that Megatron keeps on one GPU."""

from typing import NamedTuple

import numpy as np

from configurator.blocks.ops import FP4_BYTES, FP32_BYTES, Number
from configurator.cost import muon
from configurator.cost.job import Job
from configurator.cost.shard import Shard
from configurator.cost.stages import Stages, largest_present, stage_parameters, summed
from configurator.layouts.columns import ON_DEVICE

ADAM_MOMENT_BYTES = 2 * FP32_BYTES
FSDP_GATHERED_LAYERS = 2  # the one at work, and the one being fetched or reduced
MXFP8_BYTES = 1 + 1 / 32  # with a scale for every 32 values


class ModelState(NamedTuple):
    """Bytes on one GPU."""

    weights: Number
    gradients: Number
    optimizer: Number
    backward: Number  # more while layers go backward
    stepping: Number  # more while the optimizer steps or is saved, when no activations are left
    # More of `optimizer` on the replica that has most. Unlike the first three, it is no sum over
    # layers, so the search's lower bounds leave it out.
    uneven: Number = 0


class _Count(NamedTuple):
    """Numbers of parameters of a stage."""

    held: Number
    sharded: Number  # one replica's share of them
    gathered: Number  # whole at any moment under FSDP, of those in layers


def model_state(shard: Shard, stages: Stages) -> ModelState:
    job, zero, trained = shard.job, shard.layouts.zero, shard.trained
    count = _count(shard, stages)
    weights = _weight_bytes(shard, stages, count)
    if trained is not shard:
        count = _count(trained, stages)
    grad_bytes = job.grad_bytes
    grad_bytes = grad_bytes + job.traits.keeps_both_gradients * (grad_bytes - job.value_bytes)
    gradients, backward = count.held, 0
    if zero.max() >= 2:
        # FSDP reduces the output layer's gradient only at the end of the backward pass.
        own = count.sharded + stages.is_last * trained.word_parameters
        gradients, backward = np.where(zero >= 2, own, count.held), (zero >= 2) * count.gathered
    optimized = np.where(zero >= 1, count.sharded, count.held)
    each = _optimizer_bytes(shard, under_fsdp=zero >= 2)
    optimizer, stepping, uneven = optimized * each, optimized * _stepping_bytes(shard), 0
    if np.any(job.muon):
        spared = job.muon * job.moment_bytes * _on_gpu(shard)  # a matrix has no second moment
        optimizer = optimizer - spared * muon.matrix_parameters(shard, stages)
        uneven = job.muon * muon.uneven_bytes(shard, stages, each, each - spared)
        copies = _stepping_bytes(shard) * muon.uneven_bytes(shard, stages, 1, 1)
        stepping = stepping + job.muon * (copies + muon.workspace_bytes(shard, stages, count.held))
    gradients, backward = gradients * grad_bytes, backward * grad_bytes
    return ModelState(weights, gradients, optimizer, backward, stepping, uneven)


def state_bytes(shard: Shard, dense: Number, expert: Number) -> Number:
    """Return a lower bound on the bytes of `dense` and `expert` parameters, with AdamW's state."""
    job, sharded = shard.job, dense / shard.replicas + expert / shard.expert_replicas
    is_trained = job.lora_rank == 0
    optimizer = sharded * _optimizer_bytes(shard)
    gradients = (dense + expert) * job.grad_bytes
    return (dense + expert) * (job.value_bytes - job.fp8) + is_trained * (gradients + optimizer)


def _count(shard: Shard, stages: Stages) -> _Count:
    dense, expert = stage_parameters(shard, stages)
    gathered: Number = 0
    if shard.layouts.zero.max() >= 2:
        layers = [kind.total for kind in shard.layer_parameters]
        gathered = FSDP_GATHERED_LAYERS * largest_present(stages, layers)
    return _Count(dense + expert, dense / shard.replicas + expert / shard.expert_replicas, gathered)


def _weight_bytes(shard: Shard, stages: Stages, count: _Count) -> Number:
    job, zero, kinds = shard.job, shard.layouts.zero, shard.layer_parameters
    value = job.value_bytes
    if zero.max() < 3 and not np.any(job.fp8):
        return count.held * value
    in_layers = summed(stages.layers, [kind.total for kind in kinds])
    quantized = job.fp8 * summed(stages.layers, [kind.split + kind.expert for kind in kinds])
    # Gathered in fp8, weights have no 16-bit copy. Nor have frozen ones.
    recipe = job.software.fp8_recipe
    can_gather = (zero >= 1) & (_on_gpu(shard) | (recipe == "delayed")) & np.logical_not(job.muon)
    can_gather = can_gather & ((recipe != "mxfp8") | job.software.gathers_mxfp8 | (zero >= 2))
    replaced = quantized * ((can_gather | (job.lora_rank > 0)) & np.logical_not(job.fp4))
    copies = _quantized_bytes(job)
    whole = (count.held - replaced) * value + quantized * copies
    # FSDP shards one copy, and keeps what lies outside the layers whole throughout the step.
    each = value - (value - 1) * replaced / np.maximum(in_layers, 1)
    sharded = (count.sharded + count.gathered) * each + (count.held - in_layers) * value
    return np.where(zero >= 3, sharded + (quantized - replaced) * copies, whole)


def _quantized_bytes(job: Job) -> Number:
    """Return the bytes of a quantized weight, for the forward GEMM and the transposed one.

    Blocks are scaled along one side, so each GEMM needs its own copy. Under one scale for the
    tensor, only Blackwell's GEMMs can read a weight both ways.
    """
    recipe = job.software.fp8_recipe
    fp8 = np.where(recipe == "blockwise", 2, 1 + job.fp8_keeps_transpose)
    return np.where(job.fp4, 2 * FP4_BYTES, np.where(recipe == "mxfp8", 2 * MXFP8_BYTES, fp8))


def _on_gpu(shard: Shard) -> Number:
    """Return where the optimizer is on the GPU. A CPU's host is the device itself."""
    return (shard.layouts.offload == ON_DEVICE) | shard.job.on_cpu


def _optimizer_bytes(shard: Shard, under_fsdp: Number = False) -> Number:
    """Return the bytes of the moments and the master weight."""
    job = shard.job
    # The precision-aware optimizer keeps only the half of a master weight that bf16 lacks.
    is_whole = (job.moment_bytes == FP32_BYTES) | (job.fp8 > 0) | under_fsdp
    master = np.where(is_whole, FP32_BYTES, 2) * (job.value_bytes < FP32_BYTES)
    return (2 * job.moment_bytes + master) * _on_gpu(shard)


def _stepping_bytes(shard: Shard) -> Number:
    """Return the bytes of fp32 copies: of 16-bit gradients to step, or moments to save."""
    job = shard.job
    of_gradient = FP32_BYTES * (job.grad_bytes < FP32_BYTES)
    return np.where(job.moment_bytes < FP32_BYTES, ADAM_MOMENT_BYTES, of_gradient) * _on_gpu(shard)
