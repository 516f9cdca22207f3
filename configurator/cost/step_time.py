"""Seconds of one training step, along its critical path."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from configurator.blocks.ops import Number
from configurator.cost import deepspeed
from configurator.cost.constants import Constants
from configurator.cost.distinct_layouts import once_each
from configurator.cost.job import Job
from configurator.cost.layer_bytes import offloaded_bytes
from configurator.cost.layer_time import TIMED_AXES, LayerTime, Timer
from configurator.cost.network import Group, exposed_seconds
from configurator.cost.passes import Passes
from configurator.cost.shard import Shard
from configurator.cost.stages import Stages, heaviest, summed
from configurator.cost.update_time import UpdateTimer, host_update_seconds
from configurator.layouts.columns import Column


@dataclass(frozen=True)
class StepTime:
    """Seconds a step, on the slowest stage. Traffic counts as far as nothing hides it."""

    matmul: Column
    attention: Column
    memory_bound: Column
    recompute: Column
    launch: Column
    tp: Column
    cp: Column
    ep: Column
    pp: Column
    bubble: Column
    dp: Column
    optimizer: Column
    offload: Column
    stragglers: Column

    @property
    def total(self) -> Column:
        return np.asarray(sum(getattr(self, item.name) for item in fields(self)))


def recompute_seconds(
    shard: Shard, chunk_layers: Number, kinds: Sequence[LayerTime]
) -> list[Number]:
    """Return what recomputation adds to a layer of each kind, on average in such a chunk."""
    shares = shard.recomputed_shares(chunk_layers)
    return [
        share * kind.total.forward + shard.selectively_recomputed(kind.forward_by_module)
        for share, kind in zip(shares, kinds, strict=True)
    ]


def offloading_passes(job: Job, c: Constants, kind: LayerTime, sent_bytes: Number) -> Passes:
    """Return the time that a layer waits for its activations to go to the host and back."""
    seconds = sent_bytes / (job.pcie_bytes_per_second * c.host_link_efficiency)
    covers = kind.total.forward, kind.total.backward
    return Passes(*(exposed_seconds(seconds, cover, c.offload_hidden) for cover in covers))


def _with_offload(shard: Shard, c: Constants, kinds: Sequence[LayerTime]) -> list[LayerTime]:
    return [
        replace(x, items={**x.items, "offload": offloading_passes(shard.job, c, x, sent_bytes)})
        for x, sent_bytes in zip(kinds, offloaded_bytes(shard), strict=True)
    ]


def _with_recomputed_kinds(shard: Shard, stages: Stages) -> Stages:
    """Return the stages with a second copy of each kind, which counts its recomputed layers.

    A chunk of many light layers recomputes a smaller share than one of a few heavy layers.
    """
    x, kinds = shard.layouts, shard.job.stack.kinds
    counted = np.array([not kind.is_mtp for kind in kinds], dtype=float)

    def extended(layers: Column, chunks: Number) -> Column:
        own = (layers.T * counted).T
        share = np.minimum(x.recompute_layers * chunks / np.maximum(own.sum(axis=0), 1), 1)
        return np.concatenate([layers, own * share])

    single = ("last_round", "first_round", "embedding_chunk", "loss_chunk")
    chunks = {"early_rounds": x.vpp - 1, "all_layers": x.pp * x.vpp} | dict.fromkeys(single, 1)
    return replace(
        stages, **{name: extended(getattr(stages, name), n) for name, n in chunks.items()}
    )


def step_time(
    shard: Shard, stages: Stages, constants: Constants, *, is_itemised: bool = True
) -> StepTime:
    """Return the step time by item. Without `is_itemised` only `total` is valid, but sooner."""
    job, x, c, count = shard.job, shard.layouts, constants, shard.timed_microbatches
    # Jobs that are stacked have no one order of layers.
    counts = job.stack.counts if job.stack.order else stages.all_layers

    def timed(few: Shard) -> list[LayerTime]:
        timer = Timer(few, c)
        parts = [*timer.layers(counts), *timer.ends()]
        return parts if is_itemised else [replace(x, items={"matmul": x.total}) for x in parts]

    parts = once_each(shard, TIMED_AXES, timed)
    kinds, ends = parts[:-2], parts[-2:]
    plain = [kind.total.both for kind in kinds]
    if np.any(x.activation_offload):
        kinds = _with_offload(shard, c, kinds)
    if job.stack.is_mixed and np.any(x.recompute_layers):
        stages = _with_recomputed_kinds(shard, stages)
        again = [*recompute_seconds(shard, np.inf, kinds), *(kind.total.forward for kind in kinds)]
        kinds = [*kinds, *[LayerTime({}, {})] * len(kinds)]
    else:
        again = recompute_seconds(shard, stages.round_layers / x.vpp, kinds)
    seconds = [kind.total.both + more for kind, more in zip(kinds, again, strict=True)]
    embedding_seconds, output_seconds = (end.total.both for end in ends)

    # Each round waits for its slowest chunk, which may be the one with the embedding or the loss.
    early, last = heaviest(stages.early_rounds, seconds), heaviest(stages.last_round, seconds)
    rounds_seconds = summed(early + last, seconds)
    # Only the interleaved schedule sends while it computes. What is recomputed covers the replicas'
    # traffic, and cannot cover this too.
    chunk_seconds = summed(stages.all_layers[: len(plain)], plain) / (x.pp * x.vpp)
    hop = pipeline_hop_seconds(shard, c, (x.vpp > 1) * chunk_seconds)
    spared_hop = hop / 2  # the chunks at the ends have only one neighbour
    to_embedding = stages.embedding_chunk - heaviest(stages.first_round, seconds)
    to_loss = stages.loss_chunk - last
    embedding_lag = summed(to_embedding, seconds) + embedding_seconds - spared_hop * (x.pp > 2)
    loss_lag = summed(to_loss, seconds) + output_seconds - spared_hop * (x.pp > 2)
    are_rivals = (x.pp > 1) & (x.vpp == 1)  # in the same round
    embedding_is_slowest = (embedding_lag > 0) & ~(are_rivals & (loss_lag >= embedding_lag))
    loss_is_slowest = (loss_lag >= 0) & ~(are_rivals & embedding_is_slowest)
    layers = early + last + embedding_is_slowest * to_embedding + loss_is_slowest * to_loss
    period = summed(layers, seconds) + loss_is_slowest * output_seconds
    period = period + embedding_is_slowest * embedding_seconds
    # One micro-batch has to cross the whole pipeline, in pieces of 1 / vpp.
    crossing = summed(stages.all_layers, seconds) + embedding_seconds + output_seconds
    bubble = np.maximum(crossing - period, 0) / x.vpp + (x.pp - 1) * hop
    bubble = bubble + count * stages.stall_layers / stages.round_layers * rounds_seconds

    items = {item.name: np.zeros(len(x)) for item in fields(StepTime)}
    slowest = [*layers, embedding_is_slowest, loss_is_slowest]
    for runs, part in zip(slowest, [*kinds, *ends], strict=True):
        for item, passes in part.items.items():
            items[item] += count * runs * passes.both
    items["recompute"] = count * summed(layers, again)
    items["launch"] += c.step_launch_seconds
    end_is_slowest = embedding_is_slowest | loss_is_slowest | (x.pp == 2)
    items["pp"] = count * (x.vpp * hop - spared_hop * end_is_slowest)
    items["pp"] += _tied_embedding_seconds(shard, c)
    items["bubble"] = bubble
    update = UpdateTimer(shard, c, stages)
    forward = summed(layers, [kind.total.forward for kind in kinds])
    if job.transformers_model:
        items["dp"] = deepspeed.replica_seconds(shard, c, forward, period - forward)
        items["offload"] = deepspeed.offload_seconds(shard)
    else:
        items["dp"] = update.replica_seconds(Passes(forward, period - forward))
        items["offload"] += update.offload_seconds()
    items["optimizer"] = update.optimizer_seconds()
    items["stragglers"] = sum(items.values()) * c.straggler_share * np.log2(job.gpus)
    return StepTime(**{name: column * c.pace for name, column in items.items()})


def _pipeline_group(shard: Shard, constants: Constants) -> Group:
    pp = shard.layouts.pp
    return Group(shard, constants, pp, np.maximum(shard.job.gpus // pp, 1))


def pipeline_hop_seconds(shard: Shard, c: Constants, cover: Number) -> Number:
    """Return the time to send a chunk's activations and gradients, beside `cover` s of work."""
    job, x = shard.job, shard.layouts
    sent = job.stack.hidden_states
    boundary_bytes = shard.rows(sent) * sent.width * job.value_bytes
    boundary_bytes = boundary_bytes / np.where(job.traits.slices_pipeline_sends, shard.tp, shard.sp)
    sending = 2 * _pipeline_group(shard, c).send_seconds(boundary_bytes)
    return exposed_seconds(sending, cover, c.pp_hidden) + c.chunk_launch_seconds * (x.pp > 1)


def _tied_embedding_seconds(shard: Shard, c: Constants) -> Number:
    """Return the time in which the first and the last stage sum their copies' gradients."""
    gradient_bytes = shard.word_parameters * shard.job.grad_bytes
    tied = shard.job.stack.output_layer.tied | shard.job.stack.has_mtp
    return tied * _pipeline_group(shard, c).send_seconds(gradient_bytes)


def offload_lower_bound_seconds(shard: Shard, c: Constants) -> Number:
    """Return a lower bound on the seconds that offloading adds to a step, under any split.

    Recomputation can leave no activations to send, so this counts only the optimizer.
    """
    kinds, job = shard.trained.layer_parameters, shard.job
    each = [kind.dense / shard.replicas + kind.expert / shard.expert_replicas for kind in kinds]
    updated = summed(job.stack.counts, each) / shard.layouts.pp
    return updated * host_update_seconds(shard, c) * slowdown(job, c)


def slowdown(job: Job, constants: Constants) -> Number:
    """Return the factor by which the cluster's own slowdown and stragglers lengthen a step."""
    return constants.pace * (1 + constants.straggler_share * np.log2(job.gpus))
