"""Finds single settings that would speed a plan up: a library, engine, release or precision.

Each setting needs a search of its own, so only those are planned that the winner's step time makes
promising. That can miss a gain, but never overstates one.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from configurator.engines import has_more_layouts_later
from configurator.engines.megatron_models import on_release
from configurator.errors import InputError
from configurator.layouts.dispatchers import usable_libraries
from configurator.megatron.releases import NEWEST, releases_from, series
from configurator.planning.attempts import faster_plan
from configurator.planning.differences import FP8_RECIPE
from configurator.planning.fixes import runs_as_well
from configurator.planning.ranking import Candidate, candidate_of
from configurator.planning.request import Request
from configurator.planning.request_options import STATE_KEYS, Option, with_training
from configurator.recipes.kernels import kernels_of, precision_refusals
from configurator.recipes.schema import FP8_RECIPES, QUANTIZED_PRECISIONS, Recipe

LEAST_SPEEDUP = 1.05
LEAST_OVER_EARLIER = 1.02  # for a later release or a lower precision to be worth more than another
# From here on, the search for an expert model is so long that there is time for only one more.
GPUS_OF_SLOW_SEARCH = 512
_PAID_FOR_MEMORY = ("recompute", "offload")


class Extra(NamedTuple):
    setting: str  # what to add to the command
    best: Candidate  # the winner then
    speedup: float  # in tokens a second
    changes_numerics: bool


class _Suggestion(NamedTuple):
    path: str  # of the key that it sets
    option: Option
    is_fallback: bool = True  # it is planned only if no earlier value of its key has gained


def extras_of(request: Request, best: Candidate, paths_set: Collection[str]) -> list[Extra]:
    """Return the settings that make a plan faster, the largest gain first. Each is really planned.

    None changes one of `paths_set`, the keys that the user or a file of theirs has set.
    """
    request = replace(request, top=1)
    if best.recipe.cluster.gpu.is_cpu or not best.recipe.launch.runs_megatron:
        return []

    def is_allowed(idea: _Suggestion) -> bool:
        moves_engine = idea.option[1].engine != request.engine
        return idea.path not in paths_set and not (moves_engine and "launch.engine" in paths_set)

    installations, numerics = (
        list(filter(is_allowed, ideas(request, best))) for ideas in (_installations, _numerics)
    )
    if best.recipe.model.experts and best.recipe.cluster.gpus >= GPUS_OF_SLOW_SEARCH:
        installations, numerics = installations[:1], []
    extras = _planned(installations, best, False) + _planned(numerics, best, True)
    return sorted(extras, key=lambda extra: -extra.speedup)


def _planned(ideas: Iterable[_Suggestion], best: Candidate, changes_numerics: bool) -> list[Extra]:
    found, to_beat = [], dict[str, float]()
    for path, (setting, request), is_fallback in ideas:
        if is_fallback and path in to_beat:
            continue
        try:
            plan = faster_plan(request, best, to_beat.get(path, LEAST_SPEEDUP))
        except InputError:  # it clashes with something else that was set
            continue
        if plan and runs_as_well(plan.best.recipe, best.recipe):
            speedup = plan.best.tokens_per_second / best.tokens_per_second
            found.append(Extra(setting, plan.best, speedup, changes_numerics))
            to_beat[path] = speedup * LEAST_OVER_EARLIER
    return found


def _is_worth_halving(best: Candidate, *items: str) -> bool:
    """Return whether halving these items of the step time would gain `LEAST_SPEEDUP`."""
    seconds = sum(best._estimate.seconds[item] for item in items)
    return best.step_seconds >= LEAST_SPEEDUP * (best.step_seconds - seconds / 2)


def _speedup_as(best: Candidate, recipe: Recipe) -> float:
    """Return the speed-up of the winner's own layout under a changed recipe."""
    return best.step_seconds / candidate_of(recipe, best._estimate.calibration).step_seconds


def _installations(request: Request, best: Candidate) -> Iterator[_Suggestion]:
    """Yield the promising settings that leave numerics alone, the likeliest first."""
    recipe, cluster, launch = best.recipe, best.recipe.cluster, best.recipe.launch
    if recipe.model.experts and not cluster.libraries and "dispatcher" not in request.pins:
        for name in usable_libraries(cluster.gpu):
            yield _Suggestion(
                "cluster.libraries", (f"libraries=[{name}]", request.with_libraries(name))
            )
    # It has CUDA graphs and FSDP.
    if launch.engine == "megatron-core" and _is_worth_halving(best, "launch", *_PAID_FOR_MEMORY):
        engine = request.nvidia_engine
        yield _Suggestion("launch.engine", (f"engine={engine}", request.with_engine(engine)))
    for release in _promising_releases(best):
        option = f"megatron={series(release)}", request.with_release(release)
        yield _Suggestion("launch.megatron", option)


def _promising_releases(best: Candidate) -> list[str]:
    """Return the oldest release that runs the winner as fast as any, and one with more layouts."""
    recipe, releases = best.recipe, []
    later = releases_from(recipe.launch.own_megatron)[1:]
    if not later:
        return []
    if (most := _speedup_as(best, on_release(recipe, NEWEST))) >= LEAST_SPEEDUP:
        gains = ((x, _speedup_as(best, on_release(recipe, x))) for x in later)
        releases.append(next(x for x, gain in gains if gain * LEAST_OVER_EARLIER >= most))
    # Only the newest overlaps the experts' traffic under full recomputation.
    if has_more_layouts_later(recipe) or (recipe.model.experts and best.layout.recompute == "full"):
        releases.append(NEWEST)
    return list(dict.fromkeys(releases))


def _numerics(request: Request, best: Candidate) -> Iterator[_Suggestion]:
    """Yield the promising settings that change what the model learns, the likeliest first."""
    recipe, training = best.recipe, best.recipe.training
    if training.precision == "bf16" and _is_worth_halving(best, "matmul"):
        for name in filter(recipe.cluster.gpu.tflops, QUANTIZED_PRECISIONS):
            option = with_training(request, precision=name)
            yield _Suggestion("training.precision", option, is_fallback=False)
    for name in _faster_fp8_recipes(best):
        yield _Suggestion(FP8_RECIPE, (f"fp8_recipe={name}", replace(request, fp8_recipe=name)))
    for key, item in zip(STATE_KEYS, ("dp", "optimizer"), strict=True):
        if getattr(training, key) == "fp32" and _is_worth_halving(best, item, *_PAID_FOR_MEMORY):
            yield _Suggestion(f"training.{key}", with_training(request, **{key: "bf16"}))


def _faster_fp8_recipes(best: Candidate) -> list[str]:
    recipe, own, gains = best.recipe, kernels_of(best.recipe).fp8_recipe, {}
    for name in FP8_RECIPES if own else ():
        other = replace(recipe, kernels=replace(recipe.kernels, fp8_recipe=name))
        if name != own and not precision_refusals(other):
            gains[name] = _speedup_as(best, other)
    return sorted((x for x in gains if gains[x] >= LEAST_SPEEDUP), key=lambda x: -gains[x])
