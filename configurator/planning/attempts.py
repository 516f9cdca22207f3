"""Plans a request unchanged, on the oldest Megatron release that has a layout for it."""

from dataclasses import replace

from configurator.engines import (
    has_more_layouts_later,
    on_oldest_release,
)
from configurator.megatron.releases import NEWEST, releases_from
from configurator.planning.branch_layouts import branch_warnings
from configurator.planning.launch_estimate import start_warnings
from configurator.planning.ranking import Candidate, Plan, ranked
from configurator.planning.request import Request
from configurator.planning.resolving import resolve
from configurator.planning.search import Search
from configurator.recipes.catalog import FAMILIES
from configurator.recipes.schema import (
    Recipe,
)
from configurator.sizing.budget import estimate_training_time
from configurator.sizing.counts import active_parameters, parameters
from configurator.sizing.selection import SCALING


def attempt(request: Request) -> tuple[Search, Plan | None]:
    """Return the request's search, and its plan or None. The search can explain a None.

    If the request names no release, it takes the first that has a layout which no later release
    refuses.
    """
    search, plan = _attempt(request)
    if not _release_may_move(request, search.recipe):
        return search, plan
    if plan is None:
        later = releases_from(search.recipe.launch.megatron)[1:]
        search, plan = _attempt(request.with_release(NEWEST))
        if plan is None:
            return search, None
        search, plan = next(x for x in (_attempt(request.with_release(n)) for n in later) if x[1])
    assert plan is not None
    lasting = on_oldest_release(plan.best.recipe).launch.megatron
    if lasting == search.recipe.launch.megatron:
        return search, plan
    return _attempt(request.with_release(lasting))


def _release_may_move(request: Request, recipe: Recipe) -> bool:
    if not request.release_is_open or recipe.launch.megatron == NEWEST:
        return False
    return request.pins_features or has_more_layouts_later(recipe)


def recipe_as_planned(request: Request) -> Recipe:
    """Return the recipe without a layout, on the release that planning would take."""
    recipe = resolve(request)[0]
    if _release_may_move(request, recipe):
        search, plan = attempt(replace(request, top=1))
        return search.recipe if plan else recipe
    return recipe


def faster_plan(request: Request, rival: Candidate, speedup: float) -> Plan | None:
    """Return the request's plan if it is `speedup` times as fast as `rival`, or else None."""
    recipe = resolve(request)[0]
    if request.release_is_open and recipe.launch.megatron != rival.recipe.launch.megatron:
        plan = attempt(request)[1]  # whose release may have to move as well
    else:
        seconds = recipe.training.gbs * recipe.training.seq / (speedup * rival.tokens_per_second)
        plan = ranked(request.search(recipe), request.top, request.calibration, seconds)
    is_faster = plan and plan.best.tokens_per_second > speedup * rival.tokens_per_second
    return plan if is_faster else None


def _attempt(request: Request) -> tuple[Search, Plan | None]:
    recipe, notes = resolve(request)
    search = request.search(recipe)
    plan = ranked(search, request.top, request.calibration)
    if plan is None:
        return search, None
    best = plan.best.recipe
    notes += (*start_warnings(best), *branch_warnings(best, request.base))
    return search, replace(plan, notes=notes)


def stated_rate_days(request: Request, recipe: Recipe) -> float | None:
    """Return the days at the request's `tflops`, by active parameters, or None without it."""
    if request.tflops is None:
        return None
    model = recipe.model
    active_share = active_parameters(model) / parameters(model)
    total = None if request.sizing == SCALING else request.size_billions
    billions = (total or parameters(model) / 1e9) * active_share
    family = model.family if model.family in FAMILIES else "gpt3"
    tokens_billions = recipe.training.own_tokens / 1e9
    return estimate_training_time(
        billions, recipe.cluster.gpus, request.tflops, tokens_billions, family
    )


def days_if_late(request: Request, plan: Plan) -> float | None:
    """Return the days that a plan takes if they exceed the request's `days`, or else None."""
    days = stated_rate_days(request, plan.best.recipe) or plan.best.days
    return days if request.days and request.size_is_typed and days > request.days else None
