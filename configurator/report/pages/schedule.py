"""Megatron's pipeline schedules, pass by pass: 1F1B, and interleaved where a stage has chunks.

The order is that of megatron/core/pipeline_parallel/schedules.py.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from configurator.cost.constants import constants_for
from configurator.cost.layer_time import Timer
from configurator.cost.shard import Shard
from configurator.cost.stages import chunk_contents, summed
from configurator.cost.step_time import recompute_seconds
from configurator.layouts.columns import Layouts
from configurator.planning.launch_estimate import launched_job
from configurator.planning.ranking import Candidate


class Seconds(NamedTuple):
    forward: float
    backward: float


class Task(NamedTuple):
    is_forward: bool
    microbatch: int
    chunk: int


class Pass(NamedTuple):
    task: Task
    start: float
    end: float


def chunk_seconds(candidate: Candidate) -> list[list[Seconds]]:
    """Return the cost model's times for one micro-batch in each chunk of each stage."""
    layout, job = candidate.layout, launched_job(candidate.recipe)
    constants = constants_for(candidate._estimate.calibration.constants, job)
    shard = Shard(job, Layouts.of([layout]))
    timer = Timer(shard, constants)
    kinds = timer.layers(job.stack.counts)
    chunks = chunk_contents(
        job.stack.order, candidate.recipe.chunk_layers, job.stack.mtp_layers, layout.mtp_before_loss
    )
    forward = summed(chunks, [kind.total.forward for kind in kinds])
    backward = summed(chunks, [kind.total.backward for kind in kinds])
    backward += summed(
        chunks, recompute_seconds(shard, np.maximum(candidate.recipe.chunk_layers, 1), kinds)
    )
    for place, end in zip((np.s_[0, :1], np.s_[-1, -1:]), timer.ends(), strict=True):
        forward[place] += end.total.forward
        backward[place] += end.total.backward
    by_stage = zip(
        (forward * constants.pace).tolist(), (backward * constants.pace).tolist(), strict=True
    )
    return [list(map(Seconds, *stage)) for stage in by_stage]


def _order(stage: int, pp: int, vpp: int, microbatches: int) -> list[Task]:
    """Return a stage's tasks: forward passes to fill the pipeline, then 1F1B, then the rest."""
    turns = [
        (microbatch, chunk)
        for first in range(0, microbatches, pp)
        for chunk in range(vpp)
        for microbatch in range(first, min(first + pp, microbatches))
    ]
    later_stages = pp - stage - 1
    warmup = min(2 * later_stages + (vpp - 1) * pp if vpp > 1 else later_stages, len(turns))
    forward = [Task(True, microbatch, chunk) for microbatch, chunk in turns]
    backward = [Task(False, microbatch, vpp - 1 - chunk) for microbatch, chunk in turns]
    steady = [task for pair in zip(forward[warmup:], backward, strict=False) for task in pair]
    return forward[:warmup] + steady + backward[len(turns) - warmup :]


def simulate(seconds: Sequence[Sequence[Seconds]], microbatches: int) -> list[list[Pass]]:
    """Return each stage's passes. A pass starts when its stage is free and its input is ready."""
    pp, vpp = len(seconds), len(seconds[0])
    waiting = [deque(_order(stage, pp, vpp, microbatches)) for stage in range(pp)]
    passes: list[list[Pass]] = [[] for _ in range(pp)]
    ended: dict[tuple[bool, int, int], float] = {}
    woken = deque([0])
    while woken:
        stage = woken.popleft()
        while waiting[stage]:
            is_forward, microbatch, chunk = waiting[stage][0]
            place, direction = chunk * pp + stage, 1 if is_forward else -1
            source = place - direction
            arrival = ended.get((is_forward, microbatch, source)) if 0 <= source < pp * vpp else 0
            if arrival is None:
                break
            start = max(arrival, passes[stage][-1].end if passes[stage] else 0)
            end = start + seconds[stage][chunk][not is_forward]
            ended[is_forward, microbatch, place] = end
            passes[stage].append(Pass(waiting[stage].popleft(), start, end))
            woken.append((stage + direction) % pp)
    assert not any(waiting), "Megatron's order has no deadlock"
    return passes
