"""The layouts that are worth a trial."""

from dataclasses import replace

from configurator.layouts.pins import Pins
from configurator.layouts.space import FEATURE_AXES
from configurator.planning.attempts import attempt
from configurator.planning.planner import answer
from configurator.planning.request import Request
from configurator.recipes.schema import Layout, Recipe
from configurator.tune.layout_names import with_named_layout
from configurator.tune.records import Option

SHORTLIST = 300
PLAIN_FEATURES = {axis: getattr(Layout(), axis) for axis in (*FEATURE_AXES, "offload")}


def plain_pins(recipe: Recipe) -> Pins:
    """Return the pins that leave out Megatron's features, and its FSDP."""
    if not recipe.launch.runs_megatron:
        return {}
    return {axis: (value,) for axis, value in PLAIN_FEATURES.items()} | {"zero": (0, 1)}


def shortlist(request: Request) -> list[Option]:
    """Return the layouts to choose from, or raise `NoPlanError` with the nearest fixes.

    The fastest are variants of a few, so the best of each different layout is added, and the best
    without features, in case the cluster cannot run one.
    """
    candidates = list(answer(replace(request, top=SHORTLIST)).candidates)
    best = candidates[0].recipe
    different = replace(request.with_training(gbs=best.training.gbs), top=SHORTLIST // 4)
    plain = replace(different, pins={**plain_pins(best), **request.pins})
    for other in [different] if plain == different else [different, plain]:
        _, plan = attempt(other)
        candidates += plan.candidates if plan else ()
    options: dict[str, Option] = {}
    for candidate in candidates:
        options.setdefault(candidate.name, Option(candidate.name, candidate.recipe))
    return list(options.values())


def named(name: str, base: Recipe, pins: Pins) -> list[Option]:
    """Return the layout of this name, if it is legal and the pins allow it."""
    recipe = with_named_layout(base, name)
    if recipe and all(getattr(recipe.layout, axis) in values for axis, values in pins.items()):
        return [Option(name, recipe)]
    return []


def lighter_than(request: Request, failed: Option, peak_gib: float) -> list[Option]:
    """Return layouts that need less memory than one that ran out of it.

    The shortlist may have none, since it assumed that the GPU holds more.
    """
    cluster, gbs = request.cluster, failed.recipe.training.gbs
    memory_gib = cluster.gpu.memory_gib * min(peak_gib / cluster.rank_memory_gib, 1) * 0.97
    smaller = replace(cluster, gpu=replace(cluster.gpu, memory_gib=max(memory_gib, 0.1)))
    _, plan = attempt(replace(request.with_training(gbs=gbs), cluster=smaller, top=SHORTLIST // 6))
    candidates = plan.candidates if plan else ()
    return [Option(x.name, replace(x.recipe, cluster=cluster)) for x in candidates]
