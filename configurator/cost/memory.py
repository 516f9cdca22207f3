"""Peak memory of each pipeline stage, counted from the tensors that Megatron allocates."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np

from configurator.blocks.ops import FP32_BYTES, Number
from configurator.cost import deepspeed, transformers_layers
from configurator.cost.headroom import (
    WITH_HEADROOM,
    Exposure,
    allowed_bytes,
    expected_bytes,
    routing_bytes,
)
from configurator.cost.job import GIB
from configurator.cost.layer_bytes import (
    LayerBytes,
    bytes_by_kind,
    graph_buffer_bytes,
    kept_bytes,
    offloaded_bytes,
    saved_bytes,
)
from configurator.cost.model_state import model_state
from configurator.cost.process_memory import megatron_process_bytes, process_bytes
from configurator.cost.shard import Shard
from configurator.cost.stages import Stages, heaviest_sum, largest_present, mean_stage, summed
from configurator.layouts.columns import ALLGATHER, Column
from configurator.recipes.schema import Model

# cuBLAS and Transformer Engine workspaces: what stays allocated between steps beyond the state.
WORKSPACE_BYTES = 0.11 * GIB

# By loss, the fp32 copies of the logits at its peak. One of them stays for the backward pass.
# Megatron's fused loss is compiled, and allocates a second one. Transformer Engine's needs none.
FP32_LOGITS = np.array([1, 2, 0])


@dataclass(frozen=True)
class Memory:
    """Bytes at each stage's peak, as [stage, layout]."""

    # The first two are not items.
    exposure: Exposure
    expected: Column  # the allowances for it, which are part of `allocator`
    weights: Column
    gradients: Column
    optimizer: Column
    activations: Column
    logits: Column
    buffers: Column
    allocator: Column  # fragmentation, the pool of CUDA graphs, and room for uneven routing
    cuda: Column  # outside the allocator

    @property
    def items(self) -> dict[str, Column]:
        return {item.name: getattr(self, item.name) for item in fields(self)[2:]}

    @cached_property
    def total(self) -> Column:
        return np.asarray(sum(self.items.values()))

    @cached_property
    def with_headroom(self) -> Column:
        """What a GPU must have for the fit not to be tight."""
        return np.asarray(self.total - self.expected + allowed_bytes(WITH_HEADROOM, self.exposure))

    @property
    def allocated(self) -> Column:
        """What torch.cuda.max_memory_allocated reports."""
        return np.asarray(self.reserved - self.allocator)

    @property
    def reserved(self) -> Column:
        return np.asarray(self.total - self.cuda)


class _Counted(NamedTuple):
    tensors: tuple[Number, ...]  # the items of `Memory` up to the logits
    buffers: Number
    cuda: Number
    exposure: Exposure
    of_graphs: Number = 0  # beyond what the same job takes without them


class _Layers(NamedTuple):
    """Bytes of the layers of each stage."""

    in_flight: Number  # what they keep of all micro-batches
    backward: Number  # what the backward pass of one adds to that
    chunk: Number  # what a chunk keeps of one micro-batch


def loss_bytes(shard: Shard) -> Number:
    """Return the peak bytes of the logits, including those kept by each prediction layer."""
    job, value, copies = shard.job, shard.job.value_bytes, FP32_LOGITS[shard.layouts.loss]
    count = shard.values(job.stack.output_layer.output)
    at_peak = count * (value + FP32_BYTES * copies)
    going_back = value * (count + shard.trained.word_parameters)
    staying = count * np.where(copies, FP32_BYTES, value)
    return np.maximum(at_peak, going_back) + job.stack.mtp_layers * staying


def memory(shard: Shard, stages: Stages) -> Memory:
    job, model = shard.job, shard.job.transformers_model
    counted = _transformers_memory(shard, model) if model else _megatron_memory(shard, stages)
    expected = expected_bytes(counted.exposure, job.memory_bytes)
    allocator = expected + counted.of_graphs + job.traits.cached_bytes
    items = expected, *counted.tensors, counted.buffers, allocator, counted.cuda
    return Memory(counted.exposure, *np.broadcast_arrays(*items, stages.is_last)[:-1])


def _transformers_memory(shard: Shard, model: Model) -> _Counted:
    job, state = shard.job, deepspeed.state(shard)
    activations, logits, backward = transformers_layers.pass_bytes(shard, model)
    temporary = np.maximum(logits, backward)
    transient = np.maximum(activations + temporary, state.stepping)
    in_a_pass = transient > state.stepping
    activations, logits = activations * in_a_pass, logits * (in_a_pass & (logits >= backward))
    standing = np.where(job.on_cpu, 0, WORKSPACE_BYTES) + state.buckets
    return _Counted(
        (state.weights, state.gradients, state.optimizer, activations, logits),
        standing + transient - activations - logits,
        process_bytes(job, groups=1),
        Exposure(
            np.logical_not(job.on_cpu),
            transient,
            temporary + job.value_bytes * shard.word_parameters,
        ),
    )


def _megatron_memory(shard: Shard, stages: Stages) -> _Counted:
    job, x = shard.job, shard.layouts
    state, kinds = model_state(shard, stages), bytes_by_kind(shard)
    in_flight = np.minimum(stages.in_flight, stages.layers[:, None] * shard.microbatches)
    layers = _layers(shard, stages, kinds, in_flight)
    activations = layers.in_flight + stages.is_last * saved_bytes(shard, job.stack.last.ops)
    routed, routing = _routed(shard, stages, kinds, in_flight)

    # Three moments compete for the peak: the loss, a layer's backward pass, the optimizer's step.
    logits = stages.is_last * loss_bytes(shard)
    gathered = _gathered_token_values(shard)
    # The allgather dispatcher sums the experts' outputs for all those tokens, in fp32.
    backward = layers.backward + state.backward + gathered * (job.value_bytes + FP32_BYTES)
    word_gradient = job.value_bytes * shard.trained.word_parameters
    backward = np.maximum(backward, stages.is_first * (word_gradient - layers.chunk))
    temporary = np.maximum(logits, backward)
    standing = _standing_bytes(shard, stages, in_flight) + gathered * job.value_bytes
    passing, stepping = activations + temporary, state.stepping
    if np.any(job.software.dense_mask):
        # The stages that read data get it whole, and then keep the rows of their part of it.
        mask = job.software.dense_mask * (stages.is_first | stages.is_last) * x.mbs * job.seq**2.0
        standing, stepping = standing + mask / x.cp, np.maximum(stepping, mask * (x.cp > 1))
    transient, in_a_pass = np.maximum(passing, stepping), passing >= stepping
    of_graphs: Number = 0
    if x.cuda_graphs.any():
        # All but the routed experts is in the graphs' own pool, which no other moment can borrow.
        static = heaviest_sum(in_flight, [graph_buffer_bytes(shard, y) for y in job.stack.kinds])
        apart = np.maximum(
            passing + np.minimum(logits, layers.backward), activations - routed + state.stepping
        )
        of_graphs = x.cuda_graphs * (static + apart - transient)
    largest = temporary + (stages.is_first | stages.is_last) * word_gradient
    largest = largest * np.logical_not(job.software.expandable_segments)
    activations, logits = activations * in_a_pass, logits * (in_a_pass & (logits >= backward))
    return _Counted(
        (state.weights, state.gradients, state.optimizer + state.uneven, activations, logits),
        standing + transient - activations - logits,
        megatron_process_bytes(shard),
        Exposure(np.logical_not(job.on_cpu), transient, largest, transient * x.ep_overlap, routing),
        of_graphs,
    )


def _layers(
    shard: Shard, stages: Stages, kinds: Sequence[LayerBytes], in_flight: Column
) -> _Layers:
    x, kept = shard.layouts, kept_bytes(shard, kinds)
    # The largest chunk has the smallest share, so it stands for all.
    overall = shard.recomputed_shares(np.maximum(stages.largest_chunk, 1))
    each = zip(kinds, kept, _recomputed_shares(shard, stages, overall), strict=True)
    means = [own + share * (kind.checkpoint - own) for kind, own, share in each]
    total = heaviest_sum(in_flight, means)
    # What was recomputed or offloaded comes back to life after the layers that were kept have gone.
    backward = [
        kind.working + kind.saved - own * (share < 1)
        for kind, own, share in zip(kinds, kept, overall, strict=True)
    ]
    if x.activation_offload.any():
        # One layer's modules stay, so that the backward pass need not wait for them. A whole
        # layer comes back only in the place of one that has gone.
        sent = offloaded_bytes(shard, kinds)
        total = total + (x.activation_offload < 0) * largest_present(stages, sent)
        is_count = x.activation_offload > 0
        backward = [size - is_count * own for size, own in zip(backward, sent, strict=True)]
    if x.ep_overlap.any():
        # The warm-up runs one more chunk, which makes up for forward and backward passes now
        # alternating by layer. So only the layer that is going forward is extra.
        pairs = zip(backward, kinds, strict=True)
        backward = [size + x.ep_overlap * kind.saved for size, kind in pairs]
    return _Layers(total, largest_present(stages, backward), summed(stages.layers, kept) / x.vpp)


def _routed(
    shard: Shard, stages: Stages, kinds: Sequence[LayerBytes], in_flight: Column
) -> tuple[Number, Number]:
    """Return the routed activations in flight, and their standard deviation over the GPUs."""
    if not shard.job.stack.has_experts:
        return 0, 0
    parts = [kind.routed for kind in kinds]
    routed = _layers(shard, stages, parts, in_flight)
    layers = summed(stages.layers, [bool(x.saved_by_group) for x in parts])
    return routed.in_flight, routing_bytes(shard, routed.in_flight, layers, routed.backward)


def _gathered_token_values(shard: Shard) -> Number:
    """Return the values that the allgather dispatcher gathers, into a buffer that stays."""
    x, exchange = shard.layouts, shard.job.stack.to_experts
    if exchange is None:
        return 0
    gathers = (x.dispatcher == ALLGATHER) & (x.ep * x.etp > 1)
    return gathers * shard.group_tokens * exchange.tensor.width


def _standing_bytes(shard: Shard, stages: Stages, in_flight: Column) -> Number:
    """Return the bytes of workspaces, and of what pipeline stages send."""
    job = shard.job
    sent_tensors: Number = 2
    if np.any(job.traits.keeps_stage_outputs):
        microbatches = in_flight.sum(axis=0).max(axis=0) / np.maximum(stages.layers.sum(axis=0), 1)
        sent_tensors = sent_tensors + job.traits.keeps_stage_outputs * microbatches
    sent_bytes = (shard.layouts.pp > 1) * job.value_bytes * shard.values(job.stack.hidden_states)
    workspaces = np.where(job.on_cpu, 0, WORKSPACE_BYTES) + job.traits.bucket_bytes
    return workspaces + _stand_in_gradient_bytes(shard) + sent_tensors * sent_bytes


def _recomputed_shares(shard: Shard, stages: Stages, overall: list[Column]) -> list[Column]:
    """Return the share of each kind that a stage recomputes: those that come first in a chunk."""
    x = shard.layouts
    if not (shard.job.stack.is_mixed and np.any(x.recompute_layers)):
        return overall
    leading = stages.recomputed_share(np.arange(len(x)), x.recompute_layers)
    return [np.where(x.recompute_layers, *pair) for pair in zip(leading, overall, strict=True)]


def _stand_in_gradient_bytes(shard: Shard) -> Number:
    """Return the bytes of the one gradient that Transformer Engine keeps for each weight shape."""
    shapes = {op.name: op for block in shard.job.stack.layer_blocks for op in block.linears}
    trained = [op for op in shapes.values() if np.all(op.trained)]
    return shard.job.value_bytes * shard.parameters(trained).split


def memory_lower_bound_bytes(shard: Shard) -> Column:
    """Return a lower bound on the heaviest stage's bytes, under any split or recomputation.

    Some stage holds at least the mean of the state. Its backward pass also needs all that one of
    its layers saves, which may be one of the lightest kind.
    """
    job, x = shard.job, shard.layouts
    if job.transformers_model:  # there are few enough layouts to weigh them all
        return np.zeros(len(x))
    state = model_state(shard, mean_stage(job.stack, x.pp))
    one_layer = np.min([kind.saved for kind in bytes_by_kind(shard)], axis=0)
    return np.ravel(sum(state[:3]) + one_layer + process_bytes(job))
