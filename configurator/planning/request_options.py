"""Changes to a request that are worth trying, each with the keys that a user would type."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from configurator.launchers.shell import quoted
from configurator.layouts.pins import RECOMPUTE_DETAILS, without
from configurator.layouts.space import divisors
from configurator.planning.request import Request
from configurator.recipes.batch_schedule import batch_schedule_text
from configurator.recipes.kernels import kernels_of
from configurator.recipes.schema import MAX_BATCH, Cluster, Recipe, Training

MOST_GPUS_SUGGESTED = 2**17
MOST_CPU_RANKS_SUGGESTED = 8
MOST_NODES_TRIED = 4
MOST_BATCHES_TRIED = 12  # in each direction

STATE_KEYS = ("grad_precision", "optimizer_state_precision")  # each halves a part of the state
Option = tuple[str, Request]  # what to type, and the request that it makes


def enough_gpus(request: Request, at_this_speed: float) -> Iterator[Option]:
    """Yield round GPU counts, and the first whole nodes that would do at the same efficiency."""
    cluster = request.cluster
    counts = set(_round_counts(cluster, larger=True))
    if not cluster.gpu.is_cpu and at_this_speed < MOST_GPUS_SUGGESTED:
        nodes = math.ceil(at_this_speed / cluster.gpus_per_node)
        counts |= {(nodes + more) * cluster.gpus_per_node for more in range(MOST_NODES_TRIED)}
    hopeful = sorted(n for n in counts if n >= at_this_speed / 2)  # fewer cannot catch up
    return _on_gpus(request, hopeful)


def higher_precisions(request: Request, recipe: Recipe) -> Iterator[Option]:
    """Yield ways back from low precision, whose kernels rule out some shapes and features."""
    if kernels_of(recipe).fp8_recipe not in (None, "tensorwise"):
        yield "fp8_recipe=tensorwise", replace(request, fp8_recipe="tensorwise")
    if recipe.training.is_quantized:
        words = "precision=bf16 fp8_recipe=auto" if request.fp8_recipe else "precision=bf16"
        yield words, replace(request.with_training(precision="bf16"), fp8_recipe=None)
    if recipe.training.optimizer_state_precision != "fp32":
        fp32 = request.with_training(optimizer_state_precision="fp32")
        yield "optimizer_state_precision=fp32", fp32


def smaller_sizes(request: Request) -> Iterator[Option]:
    for steps in range(1, 25):
        smaller = replace(
            request, size_billions=float(f"{(request.size_billions or 1) * 0.75**steps:.2g}")
        )
        yield smaller.size_setting, smaller


def unpinned(request: Request, axes: list[str]) -> Option:
    """Return the option that sets these axes to auto."""
    if "recompute" in axes:
        axes = list(dict.fromkeys([*axes, *(x for x in RECOMPUTE_DETAILS if x in request.pins)]))
    pins = without(request.pins, axes)
    return " ".join(f"{axis}=auto" for axis in axes), replace(request, pins=pins)


def other_batches(request: Request, training: Training, larger: bool) -> Iterator[Option]:
    """Yield larger or smaller batches that the GPUs can divide, nearest first."""
    units = {
        dp * mbs for dp in divisors(request.cluster.gpus) for mbs in request.pins.get("mbs", [1])
    }
    if training.batch_schedule:  # the least change first
        rounded = (_with_batches_rounded(request, training, x, up=larger) for x in sorted(units))
        options = [*dict(filter(None, rounded)).items()]
        yield from [*options[:MOST_BATCHES_TRIED], *options[MOST_BATCHES_TRIED:][-1:]]
        return
    gbs = training.gbs
    sizes = {(gbs // unit + 1) * unit if larger else (gbs - 1) // unit * unit for unit in units}
    nearest_first = sorted((n for n in sizes if 0 < n <= MAX_BATCH), key=lambda n: abs(n - gbs))
    for size in [*nearest_first[:MOST_BATCHES_TRIED], *nearest_first[MOST_BATCHES_TRIED:][-1:]]:
        yield f"gbs={size}", request.with_training(gbs=size)


def _with_batches_rounded(
    request: Request, training: Training, unit: int, *, up: bool
) -> Option | None:
    """Return the option with each batch a multiple of `unit`, or None if each already is."""
    rounded = {x: (-(-x // unit) if up else x // unit) * unit for x in training.batches}
    if training.batch_divisor % unit == 0 or not all(0 < x <= MAX_BATCH for x in rounded.values()):
        return None
    gbs = rounded[training.gbs]
    if not training.batch_schedule:
        return f"gbs={gbs}", request.with_training(gbs=gbs)
    schedule = [[tokens, rounded[batch]] for tokens, batch in training.batch_schedule]
    words = f"batch_schedule={quoted(batch_schedule_text(schedule))}"
    return words, request.with_training(batch_schedule=schedule, gbs=gbs)


def _on_gpus(request: Request, counts: Iterable[int]) -> Iterator[Option]:
    return ((f"gpus={count}", request.with_gpus(count)) for count in counts)


def other_gpu_counts(request: Request, *, larger: bool) -> Iterator[Option]:
    return _on_gpus(request, _round_counts(request.cluster, larger=larger))


def _round_counts(cluster: Cluster, *, larger: bool) -> Sequence[int]:
    """Return larger or smaller GPU counts to try, nearest first.

    They are powers of two and three times those: of GPUs within a node, and then of nodes.
    """
    gpus, node = cluster.gpus, cluster.gpus_per_node
    if cluster.gpu.is_cpu:  # any count, but only as many as one machine is likely to run
        ranks = range(1, MOST_CPU_RANKS_SUGGESTED + 1)
        return ranks[gpus:] if larger else ranks[: gpus - 1][::-1]
    ladder = [factor << doublings for factor in (1, 3) for doublings in range(18)]
    counts = {n for n in ladder if n < node and node % n == 0} | {n * node for n in ladder}
    if larger:
        return sorted(n for n in counts if gpus < n <= MOST_GPUS_SUGGESTED)
    return sorted((n for n in counts if gpus / 2 <= n < gpus), reverse=True)


def with_training(request: Request, **changes: str) -> Option:
    """Return the option that sets these training keys, and an engine that can run them."""
    words = " ".join(f"{key}={value}" for key, value in changes.items())
    return _on_engine_for((words, request.with_training(**changes)))


def _on_engine_for(option: Option) -> Option:
    words, request = option
    if request.engine != "megatron-core" or not request.beyond_our_trainer:
        return option
    return f"{words} engine={request.nvidia_engine}", request.with_engine(request.nvidia_engine)


def more_sharding(request: Request, recipe: Recipe) -> Iterator[Option]:
    if not recipe.launch.runs_megatron:
        yield from other_engines(request, recipe)
    elif 3 not in request.pins.get("zero", ()):
        yield from _fully_sharded(request, recipe)


def larger_hosts(request: Request) -> Iterator[Option]:
    for gib in (2**n for n in range(6, 13) if 2**n > request.cluster.node_memory_gib):
        cluster = replace(request.cluster, host_memory_gib=gib)
        yield f"cluster.host_memory_gib={gib}", replace(request, cluster=cluster)


def _with_engine(request: Request, engine: str) -> Option:
    return f"engine={engine}", request.with_engine(engine)


def other_engines(request: Request, recipe: Recipe) -> Iterator[Option]:
    if recipe.launch.engine != "megatron-core":
        yield _with_engine(request, "megatron-core")
    else:
        yield _with_engine(request, request.nvidia_engine)


def _fully_sharded(request: Request, recipe: Recipe) -> Iterator[Option]:
    """Yield the option zero=3, which is not available on a CPU or with `init`."""
    if recipe.cluster.gpu.is_cpu or recipe.training.init or not recipe.launch.runs_megatron:
        return
    yield _on_engine_for(("zero=3", replace(request, pins={**request.pins, "zero": (3,)})))


def combined_options(request: Request, recipe: Recipe) -> Iterator[Option]:
    """Yield combinations of changes, mildest first, for when no single change is enough."""
    free = replace(request, pins={})
    starts = [("", request), *_fully_sharded(request, recipe)]
    if not recipe.launch.runs_megatron:
        starts += other_engines(request, recipe)
    if request.batch_is_fixed:
        for words, option in other_batches(free, recipe.training, larger=True):
            yield words, replace(option, pins=request.pins)
    if request.pins:
        yield from starts[1:]
    for start_words, start in starts:
        for more, option in other_gpu_counts(start, larger=True):
            larger = _with_batches_rounded(option, recipe.training, option.cluster.gpus, up=True)
            if request.batch_is_fixed and larger:
                more, option = f"{more} {larger[0]}", larger[1]
            yield f"{start_words} {more}".strip(), option
    seq = recipe.training.seq
    for shorter in (seq >> halvings for halvings in range(1, 12) if seq >> halvings >= 512):
        yield f"seq={shorter}", request.with_training(seq=shorter)
