"""Finds the nearest changes that give a failed request a plan, by planning each one."""

import itertools
import math
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from configurator.engines.megatron_data import names_text
from configurator.errors import InputError
from configurator.launchers import support_of
from configurator.launchers.shell import quoted
from configurator.layouts.pins import set_axes
from configurator.megatron.releases import releases_from, series
from configurator.planning.attempts import attempt, days_if_late, stated_rate_days
from configurator.planning.ranking import Candidate
from configurator.planning.request import MAX_DAYS, Request
from configurator.planning.request_options import (
    STATE_KEYS,
    Option,
    combined_options,
    enough_gpus,
    higher_precisions,
    larger_hosts,
    more_sharding,
    other_batches,
    other_engines,
    other_gpu_counts,
    smaller_sizes,
    unpinned,
    with_training,
)
from configurator.planning.resolving import resolve
from configurator.planning.search import Search
from configurator.recipes.schema import Recipe

MOST_PINS_SUGGESTED = 3
MOST_FLAGS_TRIED = 20

Fix = tuple[str, Candidate]
Change = TypeVar("Change")


def nearest_fixes(request: Request, recipe: Recipe, *, out_of_memory: bool) -> list[Fix]:
    """Return small changes that give the request a plan: at most one of each kind."""
    # A size that `days` decided would move with every fix, so the fixes name it.
    kept = "" if request.size_is_typed else f"{request.size_setting} "
    request = replace(request, top=1, size_is_typed=True)
    # Of each list of options, the first that works is shown.
    fixes = pin_fixes(request)
    lists: list[Iterable[Option]] = []
    if request.batch_is_fixed:
        lists += [other_batches(request, recipe.training, larger) for larger in (True, False)]
    if out_of_memory:
        fixes += _states_in_bf16(request, recipe)
        lists.append(more_sharding(request, recipe))
    else:
        if not recipe.launch.extra_args:  # no other engine would take the same
            lists.append(other_engines(request, recipe))
        lists += [[option] for option in higher_precisions(request, recipe)]
    lists.append(_later_releases(request, recipe))
    if not recipe.cluster.gpu.is_cpu:  # for offloading, or for a save
        lists.append(larger_hosts(request))
    # Fewer can need less memory too: a count with an odd factor may allow little sharding.
    lists += [other_gpu_counts(request, larger=larger) for larger in (False, True)]
    fixes += [fix for options in lists if (fix := _first_that_works(options))]
    if not fixes:
        illegal, options = illegal_pins(request), combined_options(request, recipe)
        combined = (_with_fewest_unpinned(request, option, illegal) for option in options)
        fixes = list(itertools.islice(filter(None, combined), 1))
    if not fixes and request.days and not kept:  # then the deadline has to move as well
        unhurried = nearest_fixes(replace(request, days=None), recipe, out_of_memory=out_of_memory)
        for change, best in unhurried:
            days = math.ceil(stated_rate_days(request, best.recipe) or best.days)
            fixes += [(f"{change} days={days}", best)] if days <= MAX_DAYS else []
    fixes = [(kept + change, best) for change, best in fixes]
    if kept and out_of_memory and (fix := _first_that_works(smaller_sizes(request))):
        fixes.insert(0, fix)
    return fixes


def deadline_fixes(request: Request, recipe: Recipe, needed_days: float) -> list[Fix]:
    """Return the changes of `days`, `tokens` or `gpus` with which a late plan is in time."""
    assert request.days is not None
    share, request = request.days / needed_days, replace(request, top=1)
    days = math.ceil(needed_days)
    counts = (float(f"{recipe.training.tokens * share * x / 1e9:.2g}") for x in (1, 0.95, 0.5))
    lists: list[Iterable[Option]] = [
        [(f"days={days}", replace(request, days=days))] if days <= MAX_DAYS else [],
        ((f"tokens={n:g}B", request.with_training(tokens=round(n * 1e9))) for n in counts),
        enough_gpus(request, request.cluster.gpus / share),
    ]
    return [fix for options in lists if (fix := _first_that_works(options))]


def _first_that_works(options: Iterable[Option]) -> Fix | None:
    for change, request in options:
        try:
            _, plan = attempt(request)
        except InputError:  # the change clashes with something else that was set
            continue
        if plan and not days_if_late(request, plan):
            return change, plan.best
    return None


def _minimal_subset(
    changes: list[Change], suffice: Callable[[list[Change]], object]
) -> list[Change]:
    """Drop changes one at a time for as long as the rest still `suffice`."""
    for change in list(changes):
        fewer = [other for other in changes if other != change]
        if suffice(fewer):
            changes = fewer
    return changes


def pin_fixes(request: Request) -> list[Fix]:
    """Return the pins to set to auto: each that is enough alone, or else several together."""
    alone = (_first_that_works([unpinned(request, [axis])]) for axis in set_axes(request.pins))
    fixes = list(itertools.islice(filter(None, alone), MOST_PINS_SUGGESTED))
    if fixes or len(request.pins) < 2:
        return fixes
    together = _with_fewest_unpinned(request, ("", request), [])
    return [together] if together else []


def _with_fewest_unpinned(request: Request, option: Option, illegal: list[str]) -> Fix | None:
    """Plan the option without the `illegal` pins, and without as few others as possible."""
    words, changed = option
    pinned = [x for x in set_axes(request.pins) if changed.pins.get(x) is request.pins[x]]

    def fix_without(axes: list[str]) -> Fix | None:
        unpins, freed = unpinned(changed, [x for x in pinned if x in axes or x in illegal])
        return _first_that_works([(f"{unpins} {words}".strip(), freed)])

    others = [axis for axis in pinned if axis not in illegal]
    return fix_without(others) and fix_without(_minimal_subset(others, fix_without))


def extra_args_fixes(request: Request, search: Search) -> list[Fix]:
    """Return changes to `extra_args` that give a plan: flags to add, or flags to drop."""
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
        dropped = (
            _minimal_subset(starts, fix_without) if len(starts) <= MOST_FLAGS_TRIED else starts
        )
        fixes.append(fix_without(dropped))
    return list(filter(None, fixes))


def _later_releases(request: Request, recipe: Recipe) -> Iterator[Option]:
    """Yield the later releases of Megatron, if the newest has a plan. Each allows more layouts."""
    later = map(series, releases_from(recipe.launch.own_megatron)[1:])
    options = [(f"megatron={release}", request.with_release(release)) for release in later]
    if recipe.launch.runs_megatron and _first_that_works(options[-1:]):
        yield from options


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


def search_without(request: Request, axes: list[str]) -> Search:
    freed = unpinned(request, axes)[1]
    return freed.search(resolve(freed)[0])


def illegal_pins(request: Request) -> list[str]:
    """Return the axes whose pins leave no legal layout, or none if the cause lies elsewhere."""

    def is_legal_without(axes: list[str]) -> bool:
        try:
            return search_without(request, axes).any_legal()
        except InputError:
            return False

    axes = set_axes(request.pins)
    return _minimal_subset(axes, is_legal_without) if axes and is_legal_without(axes) else []
