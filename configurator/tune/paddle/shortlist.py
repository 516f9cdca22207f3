"""Paddle's candidates as recipes for our cost model, and those of them worth keeping."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from configurator.cost.calibration import Calibration
from configurator.cost.constants import constants_for
from configurator.cost.job import job_of
from configurator.cost.memory import memory
from configurator.cost.shard import Shard
from configurator.cost.stages import Stages, stages_in
from configurator.cost.step_time import step_time
from configurator.layouts.columns import Column, Layouts
from configurator.recipes.schema import Layout, Recipe
from configurator.tune.paddle.space import Choice
from configurator.tune.records import Option

MAX_OPTIONS = 600


def nearest_layout(choice: Choice, layers: int, sequence_parallel: bool) -> Layout:
    """Return the layout of ours that is nearest to a Paddle candidate.

    Our ZeRO shards over all replicas or none. With any sharding, a GPU holds at most half of the
    state, so all is the nearer of the two.
    """
    pp, vpp = choice.pp_degree, choice.vpp_degree
    recompute = "full" if choice.recompute_granularity == "full" else "selective"
    return Layout(
        tp=choice.mp_degree,
        pp=pp,
        vpp=vpp,
        dp=choice.replicas,
        mbs=choice.micro_batch_size,
        zero=choice.sharding_stage if choice.sharding_degree > 1 else 0,
        sequence_parallel=sequence_parallel and choice.mp_degree > 1,
        recompute=recompute if choice.use_recompute else "none",
        chunk_layers=((layers // (pp * vpp),) * vpp,) * pp if pp > 1 else None,
    )


def shortlist(
    choices: Sequence[Choice], base: Recipe, calibration: Calibration, sequence_parallel: bool
) -> list[Option]:
    """Return the fastest that fit, in order; or, if none does, the lightest."""
    layers = base.model.layers
    layouts = [nearest_layout(choice, layers, sequence_parallel) for choice in choices]
    job, columns = job_of(base), Layouts.of(layouts)
    stages = Stages.stacked([stages_in(job.stack, x, heaviest_only=True) for x in layouts])
    constants = constants_for(calibration.constants, job)
    seconds = step_time(Shard(job, columns), stages, constants).total
    sharded, unsharded = (
        memory(Shard(job, x), stages).total.max(axis=0)
        for x in (columns, columns.replace(zero=np.zeros_like(columns.zero)))
    )
    # Memory is linear in the share of the state held: 1 / sharding, between 1 / replicas and 1.
    dp = np.array([choice.dp_degree for choice in choices])
    replicas = np.array([choice.replicas for choice in choices])
    peak_bytes = sharded + (unsharded - sharded) * (dp - 1) / np.maximum(replicas - 1, 1)
    fits = peak_bytes <= job.memory_bytes
    # Of those that cost the same to us, the widest sharding is the likeliest to fit.
    rows = np.lexsort((dp, seconds))
    if fits.any():
        rows = _fastest_and_fallbacks(rows[fits[rows]], peak_bytes)
    else:
        rows = np.lexsort((seconds, peak_bytes))[:MAX_OPTIONS]
    return [Option(choices[row].name, replace(base, layout=layouts[row])) for row in rows]


def _fastest_and_fallbacks(rows_by_time: Column, peak_bytes: Column) -> Column:
    """Keep the fastest rows, and for a smaller GPU each that is lighter than all faster ones."""
    lightest_yet = np.minimum.accumulate(peak_bytes[rows_by_time])
    is_fallback = np.diff(lightest_yet, prepend=np.inf) < 0
    kept = np.argsort(~is_fallback, kind="stable")[:MAX_OPTIONS]
    return np.asarray(rows_by_time[np.sort(kept)])
