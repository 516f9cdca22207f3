"""Lower bounds on the step time of layouts that have only their first few axes."""

from dataclasses import replace

import numpy as np

from configurator.blocks.ops import ROUTED, TO_EXPERTS_AND_BACK, Block, Collective, Linear, Number
from configurator.cost.constants import Constants
from configurator.cost.distinct_layouts import distinct_rows
from configurator.cost.job import Job
from configurator.cost.kernel_time import KernelTimer
from configurator.cost.layer_time import TIMED_AXES, Timer
from configurator.cost.passes import Passes
from configurator.cost.shard import Shard
from configurator.cost.stages import summed
from configurator.cost.step_time import pipeline_hop_seconds, slowdown
from configurator.cost.traffic import TrafficTimer
from configurator.layouts.columns import Column, Layouts
from configurator.layouts.space import COARSE_AXES

# Only the overlap of the experts' traffic makes a layer's time depend on the pipeline.
_LAYER_AXES = [axis for axis in (*COARSE_AXES, *TIMED_AXES) if axis not in ("pp", "ep_overlap")]


def lower_bound_seconds(job: Job, layouts: Layouts, c: Constants, spared: Number = 0) -> Column:
    """Return a lower bound on step time, for any split, vpp, ZeRO, recomputation or offloading.

    Wherever the kinds of layer stand, the slowest chunks take at least a stage's mean share of a
    micro-batch's work, less the `spared` seconds.
    """
    shard, stack, pp = Shard(job, layouts), job.stack, layouts.pp
    stage = np.maximum(_work_seconds(shard, c) - spared, 0) / pp
    count, hop = shard.timed_microbatches, pipeline_hop_seconds(shard, c, np.inf)
    units = len(stack.order) + 2 + stack.has_mtp  # each may be a chunk
    most_chunks = np.maximum(np.where(shard.microbatches % pp == 0, units // pp, 1), 1)
    # More chunks shorten the bubble and add hops. The sum is least where the two are equal.
    chunks = np.clip(np.sqrt((pp - 1) * stage / np.maximum(count * hop, 1e-30)), 1, most_chunks)
    step = count * (stage + (chunks - 1) * hop) + (pp - 1) * (stage / chunks + hop)
    return np.asarray(step * slowdown(job, c))


def _work_seconds(shard: Shard, c: Constants) -> Number:
    """Return the least seconds of one micro-batch in all layers and both ends."""
    x, counts = shard.layouts, shard.job.stack.counts
    rows, places = distinct_rows([x.columns[axis] for axis in _LAYER_AXES])
    timer = Timer(Shard(shard.job, x.select(rows).replace(ep_overlap=0 * rows)), c)
    kinds = timer.layers(counts)
    work = summed(counts, [kind.total.both for kind in kinds])
    work = (work + sum(end.total.both for end in timer.ends()))[places]
    if not x.ep_overlap.any():
        return work
    traffic = summed(counts, [kind.items.get("ep", Passes()).both for kind in kinds])
    cover = summed(counts, [kind.total.both * ("ep" in kind.items) for kind in kinds]) - traffic
    traffic, cover = Passes(traffic[places]), Passes(cover[places])
    left = TrafficTimer(shard, c, KernelTimer(shard, c)).overlapped_ep(traffic, cover)
    return work - traffic.both + left.both


def _with_one_expert(block: Block) -> Block:
    """Return the block with all routed tokens in one local GEMM, and nothing to put in order."""
    ops = (op._replace(experts=1) if isinstance(op, Linear) else op for op in block.ops)
    stays = (x for x in ops if not (isinstance(x, Collective) and x.pattern == TO_EXPERTS_AND_BACK))
    return block._replace(ops=tuple(x for x in stays if getattr(x, "name", "") != "permute"))


def lower_bound_under_any_experts(job: Job, layouts: Layouts, constants: Constants) -> Column:
    """Return the bound for any ep, etp and dispatcher, without enumerating those axes."""
    stack, ones = job.stack, np.ones(len(layouts), dtype=np.int64)
    blocks = {id(block): _with_one_expert(block) for block in stack.layer_blocks}
    kinds = [x._replace(blocks=tuple(blocks[id(block)] for block in x.blocks)) for x in stack.kinds]
    # With etp, a GPU has only part of that expert's weights to read, and to add gradients to.
    weights = sum(
        count * op.input.width * op.output.width
        for count, kind in zip(stack.counts, kinds, strict=True)
        for op in kind.ops
        if isinstance(op, Linear) and op.input.rows == ROUTED
    )
    return lower_bound_seconds(
        replace(job, stack=stack._replace(kinds=tuple(kinds))),
        layouts.replace(ep=ones, etp=ones, dispatcher=0 * ones, ep_overlap=0 * ones),
        constants,
        weights * (3 * job.value_bytes + 2 * job.grad_bytes) / job.memory_bytes_per_second,
    )
