"""The error messages for a request that has no plan, or none within its deadline."""

from dataclasses import replace

from configurator.cost.job import GIB
from configurator.layouts.pins import pin_text
from configurator.planning.fixes import (
    Fix,
    deadline_fixes,
    extra_args_fixes,
    illegal_pins,
    nearest_fixes,
    pin_fixes,
    search_without,
)
from configurator.planning.launch_estimate import room_text
from configurator.planning.ranking import recipe_of
from configurator.planning.request import Request
from configurator.planning.request_options import unpinned
from configurator.planning.search import Search
from configurator.recipes.schema import Cluster, Recipe


def refusal(request: Request, search: Search) -> str:
    """Return the message for a search that found no plan, with the fixes that give one."""
    problem, out_of_memory = why_no_plan(search)
    fixes = extra_args_fixes(request, search)
    if search.terms and search.terms.flag_problems:
        if not fixes:
            return f"{problem}\nCorrect those flags, or leave them out."
    elif fixes and not out_of_memory:  # no other batch or cluster is needed
        fixes = [*pin_fixes(replace(request, top=1)), *fixes]
    else:
        fixes += nearest_fixes(request, search.recipe, out_of_memory=out_of_memory)
    if not fixes and (axes := illegal_pins(request)):
        remaining = why_no_plan(search_without(request, axes))[0]
        problem += f"\n{unpinned(request, axes)[0]} makes it legal, but is not enough. {remaining}"
    return _with_fixes(problem, fixes, search.recipe.cluster)


def why_no_plan(search: Search) -> tuple[str, bool]:
    """Return why the search found no plan, and whether the reason is memory."""
    recipe, cluster = search.recipe, search.recipe.cluster
    job = f"{recipe.model.name} on {cluster.gpus} x {cluster.gpu.name}"
    if search.turned_down:
        reason = search.turned_down[0]
        return f"Megatron would refuse every layout tried for {job}: {reason}.", False
    lightest = search.lightest()
    if lightest is None:
        assert search.space.dead_end is not None
        problem = f"No layout is legal for {job}: {search.space.dead_end[1]}."
    else:
        needed_gib, gpu_gib = lightest.peak_bytes[0] / GIB, cluster.rank_memory_gib
        problem = (
            f"Nothing fits for {job}: {needed_gib - gpu_gib:.1f} GiB short. The layout with the "
            f"least memory, {recipe_of(search, lightest, 0).layout.name}, needs "
            f"{needed_gib:.1f} GiB {room_text(cluster)}."
        )
    flag_pins = search.terms.pins if search.terms else {}
    single = {axis: values[0] for axis, values in flag_pins.items() if len(values) == 1}
    if decided := [f"{axis}={pin_text(axis, x)}" for axis, x in single.items() if x]:
        problem += f" The flags in extra_args allow only {' '.join(decided)}."
    return problem, lightest is not None


def lateness(request: Request, recipe: Recipe, needed_days: float) -> str:
    """Return the message for a plan that misses the request's `days`, with fixes."""
    assert request.days is not None
    problem = (
        f"{recipe.model.name} takes {needed_days:.4g} days on {recipe.cluster.gpus} x "
        f"{recipe.cluster.gpu.name}, more than days={request.days:g}."
    )
    return _with_fixes(problem, deadline_fixes(request, recipe, needed_days), recipe.cluster)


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
