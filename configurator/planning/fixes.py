"""Why a request has no plan, and the nearest changes that do. Each change is really planned."""

import itertools
import math
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from configurator.cost.job import GIB
from configurator.engines.megatron_data import names_text
from configurator.errors import InputError
from configurator.launchers import support_of
from configurator.launchers.shell import quoted
from configurator.layouts.pins import RECOMPUTE_DETAILS, pin_text, set_axes, without
from configurator.layouts.space import divisors
from configurator.megatron.releases import releases_from, series
from configurator.planning.attempts import attempt, days_if_late, stated_rate_days
from configurator.planning.launch_estimate import room_text
from configurator.planning.ranking import Candidate, recipe_of
from configurator.planning.request import MAX_DAYS, Request
from configurator.planning.resolving import resolve
from configurator.planning.search import Search
from configurator.recipes.batch_schedule import batch_schedule_text
from configurator.recipes.kernels import kernels_of
from configurator.recipes.schema import MAX_BATCH, Cluster, Recipe, Training

MOST_GPUS_SUGGESTED = 2**17
MOST_CPU_RANKS_SUGGESTED = 8
MOST_PINS_SUGGESTED = 3
MOST_NODES_TRIED = 4
MOST_FLAGS_TRIED = 20
MOST_BATCHES_TRIED = 12  # in each direction
STATE_KEYS = ("grad_precision", "optimizer_state_precision")  # each halves a part of the state

Option = tuple[str, Request]  # what to type, and the request that it makes
Fix = tuple[str, Candidate]
Change = TypeVar("Change")


def refusal(request: Request, search: Search) -> str:
    problem, out_of_memory = why_no_plan(search)
    fixes = _other_extra_args(request, search)
    if search.terms and search.terms.flag_problems:
        if not fixes:
            return f"{problem}\nCorrect those flags, or leave them out."
    elif fixes and not out_of_memory:  # no other batch or cluster is needed
        fixes = [*_releases(replace(request, top=1)), *fixes]
    else:
        fixes += nearest_fixes(request, search.recipe, out_of_memory=out_of_memory)
    if not fixes and (axes := _illegal_pins(request)):
        remaining = why_no_plan(_search_without(request, axes))[0]
        problem += f"\n{_released(request, axes)[0]} makes it legal, but is not enough. {remaining}"
    return _with_fixes(problem, fixes, search.recipe.cluster)


def _search_without(request: Request, axes: list[str]) -> Search:
    freed = _released(request, axes)[1]
    return freed.search(resolve(freed)[0])


def _illegal_pins(request: Request) -> list[str]:
    """Return the axes whose pins leave no legal layout, or none if the cause lies elsewhere."""

    def is_legal_without(axes: list[str]) -> bool:
        try:
            return _search_without(request, axes).any_legal()
        except InputError:
            return False

    axes = set_axes(request.pins)
    return _needed(axes, is_legal_without) if axes and is_legal_without(axes) else []


def why_no_plan(search: Search) -> tuple[str, bool]:
    """Return why the search found no plan, and whether the reason is memory."""
    recipe, cluster = search.recipe, search.recipe.cluster
    job = f"{recipe.model.name} on {cluster.gpus} x {cluster.gpu.name}"
    if search.turned_down:
        return f"No layout was found that starts for {job}: {search.turned_down[0]}.", False
    lightest = search.lightest()
    if lightest is None:
        assert search.space.dead_end is not None
        problem = f"No layout is legal for {job}: {search.space.dead_end[1]}."
    else:
        needed_gib, gpu_gib = lightest.peak_bytes[0] / GIB, cluster.rank_memory_gib
        problem = (
            f"Nothing fits for {job}: {needed_gib - gpu_gib:.1f} GiB short. The lightest layout, "
            f"{recipe_of(search, lightest, 0).layout.name}, needs {needed_gib:.1f} GiB of memory "
            f"{room_text(cluster)}."
        )
    flag_pins = search.terms.pins if search.terms else {}
    single = {axis: values[0] for axis, values in flag_pins.items() if len(values) == 1}
    if decided := [f"{axis}={pin_text(axis, x)}" for axis, x in single.items() if x]:
        problem += f" extra_args leave only {' '.join(decided)}."
    return problem, lightest is not None


def lateness(request: Request, recipe: Recipe, needed_days: float) -> str:
    """The refusal of a request that has a plan, but none that ends within its days."""
    assert request.days is not None
    share, request = request.days / needed_days, replace(request, top=1)
    problem = (
        f"{recipe.model.name} takes {needed_days:.4g} days on {recipe.cluster.gpus} x "
        f"{recipe.cluster.gpu.name}, more than days={request.days:g}."
    )
    days = math.ceil(needed_days)
    counts = (float(f"{recipe.training.tokens * share * x / 1e9:.2g}") for x in (1, 0.95, 0.5))
    lists: list[Iterable[Option]] = [
        [(f"days={days}", replace(request, days=days))] if days <= MAX_DAYS else [],
        ((f"tokens={n:g}B", request.with_training(tokens=round(n * 1e9))) for n in counts),
        _enough_gpus(request, request.cluster.gpus / share),
    ]
    fixes = [fix for options in lists if (fix := _first_that_works(options))]
    return _with_fixes(problem, fixes, recipe.cluster)


def _enough_gpus(request: Request, at_this_speed: float) -> Iterator[Option]:
    """Yield round GPU counts, and the first whole nodes that would do at the same efficiency."""
    cluster = request.cluster
    counts = set(_round_counts(cluster, larger=True))
    if not cluster.gpu.is_cpu and at_this_speed < MOST_GPUS_SUGGESTED:
        nodes = math.ceil(at_this_speed / cluster.gpus_per_node)
        counts |= {(nodes + more) * cluster.gpus_per_node for more in range(MOST_NODES_TRIED)}
    hopeful = sorted(n for n in counts if n >= at_this_speed / 2)  # fewer cannot catch up
    return _on_gpus(request, hopeful)


def _with_fixes(problem: str, fixes: list[Fix], cluster: Cluster) -> str:
    if not fixes:
        larger = "GPUs, as with gpu=h100" if cluster.gpu.is_cpu else "a GPU with more memory"
        return f"{problem}\nTry a smaller model or {larger}."
    width = max(len(change) for change, _ in fixes)
    lines = [
        f"  {change:{width}}  ({best.step_seconds:.3g} s a step, {best.name})"
        for change, best in fixes
    ]
    return "\n".join([problem, "Each of these gives a plan:", *lines])


def nearest_fixes(request: Request, recipe: Recipe, *, out_of_memory: bool) -> list[Fix]:
    # A size that `days` decided would move with every fix, so the fixes name it.
    kept = "" if request.size_is_typed else f"{request.size_setting} "
    request = replace(request, top=1, size_is_typed=True)
    # Of each list of options, the first that works is shown.
    fixes = _releases(request)
    lists: list[Iterable[Option]] = []
    if request.batch_is_fixed:
        lists += [_other_batches(request, recipe.training, larger) for larger in (True, False)]
    if out_of_memory:
        fixes += _states_in_bf16(request, recipe)
        lists.append(_more_sharding(request, recipe))
    else:
        if not recipe.launch.extra_args:  # no other engine would take the same
            lists.append(_other_engines(request, recipe))
        lists += [[option] for option in _plainer_numerics(request, recipe)]
    lists.append(_later_releases(request, recipe))
    if not recipe.cluster.gpu.is_cpu:  # for offloading, or for a save
        lists.append(_larger_hosts(request))
    # Fewer can need less memory too: a count with an odd factor may allow little sharding.
    lists += [_other_gpu_counts(request, larger=larger) for larger in (False, True)]
    fixes += [fix for options in lists if (fix := _first_that_works(options))]
    if not fixes:
        illegal, options = _illegal_pins(request), _combinations(request, recipe)
        combined = (_with_fewest_releases(request, option, illegal) for option in options)
        fixes = list(itertools.islice(filter(None, combined), 1))
    if not fixes and request.days and not kept:  # then the deadline has to move as well
        unhurried = nearest_fixes(replace(request, days=None), recipe, out_of_memory=out_of_memory)
        for change, best in unhurried:
            days = math.ceil(stated_rate_days(request, best.recipe) or best.days)
            fixes += [(f"{change} days={days}", best)] if days <= MAX_DAYS else []
    fixes = [(kept + change, best) for change, best in fixes]
    if kept and out_of_memory and (fix := _first_that_works(_smaller_sizes(request))):
        fixes.insert(0, fix)
    return fixes


def _first_that_works(options: Iterable[Option]) -> Fix | None:
    for change, request in options:
        try:
            _, plan = attempt(request)
        except InputError:  # the change clashes with something else that was set
            continue
        if plan and not days_if_late(request, plan):
            return change, plan.best
    return None


def _needed(changes: list[Change], suffice: Callable[[list[Change]], object]) -> list[Change]:
    """Reduce changes that suffice together, until none of the rest can be left out."""
    for change in list(changes):
        fewer = [other for other in changes if other != change]
        if suffice(fewer):
            changes = fewer
    return changes


def _releases(request: Request) -> list[Fix]:
    """Find the pins to release: each that is enough alone, or else several together."""
    alone = (_first_that_works([_released(request, [axis])]) for axis in set_axes(request.pins))
    fixes = list(itertools.islice(filter(None, alone), MOST_PINS_SUGGESTED))
    if fixes or len(request.pins) < 2:
        return fixes
    together = _with_fewest_releases(request, ("", request), [])
    return [together] if together else []


def _with_fewest_releases(request: Request, option: Option, illegal: list[str]) -> Fix | None:
    """Plan the option without the `illegal` pins, and without those others that are in its way."""
    words, changed = option
    pinned = [x for x in set_axes(request.pins) if changed.pins.get(x) is request.pins[x]]

    def fix_without(axes: list[str]) -> Fix | None:
        releases, freed = _released(changed, [x for x in pinned if x in axes or x in illegal])
        return _first_that_works([(f"{releases} {words}".strip(), freed)])

    others = [axis for axis in pinned if axis not in illegal]
    return fix_without(others) and fix_without(_needed(others, fix_without))


def _other_extra_args(request: Request, search: Search) -> list[Fix]:
    """Find `extra_args` that plan: with the flags that they lack, or without those in the way."""
    if search.terms is None:
        return []
    from configurator.review import proposals  # slow to import

    request, carried = replace(request, top=1), request.carried_args
    typed = search.recipe.launch.extra_args[len(carried) :]

    def fix_with(words: Sequence[str]) -> Fix | None:
        launch = {**request.launch, "extra_args": [*carried, *words]}
        change = f"extra_args={quoted(shlex.join(words)) if words else 'null'}"
        return _first_that_works([(change, replace(request, launch=launch))])

    starts = proposals.argument_starts(typed, search.recipe.launch.engine)

    def fix_without(dropped: list[int]) -> Fix | None:
        spans = itertools.pairwise([*starts, len(typed)])
        return fix_with([x for n, end in spans if n not in dropped for x in typed[n:end]])

    lacking = proposals.words_to_add(search.terms.flag_problems)
    fixes = [fix_with([*typed, *lacking])] if lacking else []
    if other := search.terms.overridden:  # the search knows only what keys say
        own, flagged = vars(search.recipe.training), vars(other.training)
        keys = {key: flagged[key] for key in ("seq", "gbs") if flagged[key] != own[key]}
        words = " ".join(f"{key}={value}" for key, value in keys.items())
        fixes.append(_first_that_works([(words, request.with_training(**keys))] if keys else []))
    if typed and fix_without(starts):
        dropped = _needed(starts, fix_without) if len(starts) <= MOST_FLAGS_TRIED else starts
        fixes.append(fix_without(dropped))
    return list(filter(None, fixes))


def _later_releases(request: Request, recipe: Recipe) -> Iterator[Option]:
    """Yield the later releases of Megatron, if the newest has a plan. Each allows more layouts."""
    later = map(series, releases_from(recipe.launch.own_megatron)[1:])
    options = [(f"megatron={release}", request.with_release(release)) for release in later]
    if recipe.launch.runs_megatron and _first_that_works(options[-1:]):
        yield from options


def _plainer_numerics(request: Request, recipe: Recipe) -> Iterator[Option]:
    """Yield the ways back from low precision, whose kernels rule out some shapes and features."""
    if kernels_of(recipe).fp8_recipe not in (None, "tensorwise"):
        yield "fp8_recipe=tensorwise", replace(request, fp8_recipe="tensorwise")
    if recipe.training.is_quantized:
        words = "precision=bf16 fp8_recipe=auto" if request.fp8_recipe else "precision=bf16"
        yield words, replace(request.with_training(precision="bf16"), fp8_recipe=None)
    if recipe.training.optimizer_state_precision != "fp32":
        fp32 = request.with_training(optimizer_state_precision="fp32")
        yield "optimizer_state_precision=fp32", fp32


def _smaller_sizes(request: Request) -> Iterator[Option]:
    for steps in range(1, 25):
        smaller = replace(
            request, size_billions=float(f"{(request.size_billions or 1) * 0.75**steps:.2g}")
        )
        yield smaller.size_setting, smaller


def _released(request: Request, axes: list[str]) -> Option:
    if "recompute" in axes:
        axes = list(dict.fromkeys([*axes, *(x for x in RECOMPUTE_DETAILS if x in request.pins)]))
    pins = without(request.pins, axes)
    return " ".join(f"{axis}=auto" for axis in axes), replace(request, pins=pins)


def _other_batches(request: Request, training: Training, larger: bool) -> Iterator[Option]:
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
    """Return the option with each batch a multiple of `unit`; None if that is no other one."""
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


def _other_gpu_counts(request: Request, *, larger: bool) -> Iterator[Option]:
    return _on_gpus(request, _round_counts(request.cluster, larger=larger))


def _round_counts(cluster: Cluster, *, larger: bool) -> Sequence[int]:
    """Nearest first. On GPUs, powers of two and three times those: in a node, then in nodes."""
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
    """Return the option that sets these keys, with the engine for them if ours cannot run them."""
    words = " ".join(f"{key}={value}" for key, value in changes.items())
    return _on_engine_for((words, request.with_training(**changes)))


def _on_engine_for(option: Option) -> Option:
    words, request = option
    if request.engine != "megatron-core" or not request.beyond_our_trainer:
        return option
    return f"{words} engine={request.nvidia_engine}", request.with_engine(request.nvidia_engine)


def runs_as_well(recipe: Recipe, before: Recipe) -> bool:
    """Return whether the job has no obstacle or substitution that it did not have before."""
    if names_text(recipe) and recipe.launch.engine != before.launch.engine:
        return False  # only our trainer tokenizes text
    new, old = support_of(recipe), support_of(before)
    return {*new.obstacles, *new.substitutions} <= {*old.obstacles, *old.substitutions}


def _states_in_bf16(request: Request, recipe: Recipe) -> list[Fix]:
    """Find whether gradients or Adam's moments in bf16 are enough, or else both."""

    def fixes_with(keys: Sequence[str]) -> list[Fix]:
        fix = _first_that_works([with_training(request, **dict.fromkeys(keys, "bf16"))])
        return [fix] if fix and runs_as_well(fix[1].recipe, recipe) else []

    keys = [key for key in STATE_KEYS if getattr(recipe.training, key) == "fp32"]
    alone = [fix for key in keys for fix in fixes_with([key])]
    return alone if alone or len(keys) < 2 else fixes_with(keys)


def _more_sharding(request: Request, recipe: Recipe) -> Iterator[Option]:
    if not recipe.launch.runs_megatron:
        yield from _other_engines(request, recipe)
    elif 3 not in request.pins.get("zero", ()):
        yield from _fully_sharded(request, recipe)


def _larger_hosts(request: Request) -> Iterator[Option]:
    for gib in (2**n for n in range(6, 13) if 2**n > request.cluster.node_memory_gib):
        cluster = replace(request.cluster, host_memory_gib=gib)
        yield f"cluster.host_memory_gib={gib}", replace(request, cluster=cluster)


def _with_engine(request: Request, engine: str) -> Option:
    return f"engine={engine}", request.with_engine(engine)


def _other_engines(request: Request, recipe: Recipe) -> Iterator[Option]:
    if recipe.launch.engine != "megatron-core":
        yield _with_engine(request, "megatron-core")
    else:
        yield _with_engine(request, request.nvidia_engine)


def _fully_sharded(request: Request, recipe: Recipe) -> Iterator[Option]:
    """Yield Megatron's ZeRO 3, which is searched only on request, and takes no CPU or `init`."""
    if recipe.cluster.gpu.is_cpu or recipe.training.init or not recipe.launch.runs_megatron:
        return
    yield _on_engine_for(("zero=3", replace(request, pins={**request.pins, "zero": (3,)})))


def _combinations(request: Request, recipe: Recipe) -> Iterator[Option]:
    """Yield options for when no single change is enough, mildest first. Pins may have to go too."""
    free = replace(request, pins={})
    starts = [("", request), *_fully_sharded(request, recipe)]
    if not recipe.launch.runs_megatron:
        starts += _other_engines(request, recipe)
    if request.batch_is_fixed:
        for words, option in _other_batches(free, recipe.training, larger=True):
            yield words, replace(option, pins=request.pins)
    if request.pins:
        yield from starts[1:]
    for start_words, start in starts:
        for more, option in _other_gpu_counts(start, larger=True):
            larger = _with_batches_rounded(option, recipe.training, option.cluster.gpus, up=True)
            if request.batch_is_fixed and larger:
                more, option = f"{more} {larger[0]}", larger[1]
            yield f"{start_words} {more}".strip(), option
    seq = recipe.training.seq
    for shorter in (seq >> halvings for halvings in range(1, 12) if seq >> halvings >= 512):
        yield f"seq={shorter}", request.with_training(seq=shorter)
