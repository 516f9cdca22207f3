"""Answers a request with a ranking, after choosing the size or GPU count that a deadline allows."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from configurator.engines.command import support_notes
from configurator.errors import InputError, NoPlanError, suggestion
from configurator.fields import checked_as
from configurator.launchers import refusals_of, support_of
from configurator.layouts.columns import AXES
from configurator.layouts.pins import read_libraries, read_pins
from configurator.megatron.releases import AUTO
from configurator.planning.attempts import attempt, days_if_late, stated_rate_days
from configurator.planning.batches import BATCH_TOLERANCE, even_batch
from configurator.planning.no_plan import lateness, refusal
from configurator.planning.ranking import DEFAULT_TOP, Plan, Top
from configurator.planning.request import Request
from configurator.planning.resolving import resolve, tokens_ratio
from configurator.planning.scaling import with_fewest_nodes
from configurator.recipes.family import Family
from configurator.recipes.schema import Recipe
from configurator.sizing.budget import days_per_billion_parameters
from configurator.sizing.counts import active_parameters, parameters
from configurator.sizing.selection import BANDS
from configurator.sizing.shape import require_sizes

SIZE_RESOLUTION = 1.02  # the search for a size stops when it is known this closely
MOST_SIZES_TRIED = 20
IDLE_MFU = 0.1
WORTH_SUGGESTING = 1.1  # the gain in throughput from which another batch is pointed out


def plan(
    base: Recipe,
    *,
    top: int = DEFAULT_TOP,
    megatron: str | None = None,
    libraries: Sequence[str] | None = None,
    **axes: Any,
) -> Plan:
    """Rank the layouts of a recipe; its own layout is ignored, and all else is kept.

    Each axis (`tp`, `mbs`, `recompute`, ...) takes one value or a list. `megatron` is a release or
    "auto"; without it the recipe's stays, unless that cannot build the model. `libraries` takes
    the place of the cluster's. Raises `NoPlanError`, with the nearest fixes, if nothing is legal or
    nothing fits.
    """
    for axis in axes:
        if axis not in AXES:
            raise InputError(f"{axis} is not a layout key. {suggestion(axis, AXES)}")
    top = checked_as("top", top, Top)
    if megatron is None and refusals_of(base):
        megatron = AUTO  # if the release is not the cause, the same refusal follows
    launch = {} if megatron is None else {"megatron": megatron}
    cluster = base.cluster
    if libraries is not None:
        cluster = replace(cluster, libraries=read_libraries("libraries", libraries))
    request = Request(base, cluster, launch=launch, pins=read_pins(axes), top=top)
    found = answer(request)
    notes = [*found.notes, *request.calibration.feature_notes(found.best.recipe)]
    if base.model.has_extensions:
        notes += support_notes(support_of(found.best.recipe))
    return replace(found, notes=tuple(notes))


def answer(request: Request) -> Plan:
    """Plan a request. Raises `NoPlanError` if nothing fits or finishes in time."""
    request = within_budget(request)
    search, found = attempt(request)
    if found is None:
        raise NoPlanError(refusal(request, search))
    if days := days_if_late(request, found):
        raise NoPlanError(lateness(request, found.best.recipe, days))
    return replace(found, notes=(*found.notes, *_better_batch(request, found), *_idle_gpus(found)))


def within_budget(request: Request) -> Request:
    """Return the request with its open size, or else its open GPU count, chosen to meet `days`."""
    if request.days and request.size_is_open:
        return replace(_with_budget_size(request), gpus_are_open=False)
    if request.days and request.gpus_are_open and not request.cluster.gpu.is_cpu:
        return with_fewest_nodes(request)
    return request


def _with_budget_size(request: Request) -> Request:
    """Return the request with the largest model size that finishes within `days`."""
    family, days = request.base, request.days
    assert days and isinstance(family, Family)
    require_sizes(family)
    template = family.preset(family.template)
    ratio = tokens_ratio(request, template.model)
    # Without a stated rate, half the peak is only where the search for a size starts.
    tflops = request.tflops or request.cluster.gpu.fp16_tflops / 2
    tokens_billions = ratio or _tokens_billions(request, family)
    size = days / days_per_billion_parameters(request.cluster.gpus, tflops, tokens_billions)
    size *= (
        family.budget_size_factor * parameters(template.model) / active_parameters(template.model)
    )
    if ratio:  # those were the tokens of size=1, and days grow with the square of the size
        size = math.sqrt(size)
    request = replace(request, size_is_typed=False)
    largest = family.bands[-1].limit_billions * 0.99
    if request.tflops and request.sizing == BANDS and not ratio:  # as NeMo solves the rule
        size = round(min(size, largest), 2)
        if template.model.experts:
            size = _size_by_active_share(request, family, size, days)
        if not size:
            raise NoPlanError(_no_size(request, family, days))
    else:
        size = _largest_size(request, family, min(size, largest), days)
    if request.tflops:
        note = f"By the rule of thumb at {tflops:g} TFLOP/s a GPU, {days:g} days allow size={size}."
    else:
        note = f"size={size:g} is the largest that is predicted to finish in {days:g} days."
    if size >= largest / SIZE_RESOLUTION and request.sizing == BANDS:
        note += " That is the largest size of this family."
    if not (request.tokens_are_typed or ratio):
        note += f" That assumes the family's default, tokens={tokens_billions:g}B."
    return replace(_with_size(request, family, size), notes=(*request.notes, note))


def _with_size(request: Request, family: Family, size: float) -> Request:
    """Return the request with a size, plus one parameter if the size would name a preset."""
    count = round(size * 1e9) + (request.sizing == BANDS and size in family.published_sizes)
    return replace(request, size_billions=count / 1e9)


def _size_by_active_share(request: Request, family: Family, size: float, days: float) -> float:
    """Shrink an expert model's size until the rule of thumb says that it finishes in time.

    The rule counts active parameters, whose share is known only once the model has a shape.
    """
    while size:
        trial = _with_size(request, family, size)
        if (needed_days := stated_rate_days(trial, resolve(trial)[0]) or 0) <= days:
            break
        size = math.floor(100 * size * days / needed_days) / 100
    return size


def _largest_size(request: Request, family: Family, size: float, days: float) -> float:
    """Return the largest size that fits and finishes in `days`, by bisection from `size`."""
    tokens_grow = tokens_ratio(request, family.preset(family.template).model) is not None
    finishes, too_large = 0.0, math.inf
    unplanned, any_planned = None, False
    for _ in range(MOST_SIZES_TRIED):
        size = float(f"{size:.3g}")
        trial = replace(_with_size(request, family, size), top=1)
        needed_days = None
        with contextlib.suppress(InputError):
            if request.tflops:
                needed_days = stated_rate_days(trial, resolve(trial)[0])
            else:
                search, found = attempt(trial)
                unplanned, any_planned = unplanned or (trial, search), any_planned or bool(found)
                needed_days = found.best.days if found else None
        if needed_days is not None and needed_days <= days:
            finishes = size
        else:
            too_large = size
        if too_large <= finishes * SIZE_RESOLUTION:
            break
        if finishes and too_large < math.inf:
            size = math.sqrt(finishes * too_large)
        else:
            ratio = days / needed_days if needed_days else 0.5
            ratio = math.sqrt(ratio) if tokens_grow else ratio
            size *= max(ratio, 1.1) if finishes else min(ratio, 0.9)
    if finishes:
        return finishes
    if unplanned is None:
        resolve(request)  # raises if the mistake is not the size
    elif not any_planned:  # then time is not what is lacking
        raise NoPlanError(refusal(*unplanned))
    raise NoPlanError(_no_size(request, family, days))


def _tokens_billions(request: Request, family: Family) -> float:
    customary = family.preset(family.template).training.tokens
    return float(request.training.get("tokens", customary) / 1e9)


def _no_size(request: Request, family: Family, days: float) -> str:
    ratio = tokens_ratio(request, family.preset(family.template).model)
    tokens = f"{ratio:g}x" if ratio else f"{_tokens_billions(request, family):g}B"
    return (
        f"No model of this family finishes in days={days:g} on {request.cluster.gpus} x "
        f"{request.cluster.gpu.name}. Raise days or gpus, or go below tokens={tokens}."
    )


def _idle_gpus(found: Plan) -> tuple[str, ...]:
    gbs, cluster = found.best.recipe.training.gbs, found.best.recipe.cluster
    if gbs >= cluster.gpus or found.best.mfu >= IDLE_MFU or cluster.gpu.is_cpu:
        return ()
    return (f"gbs={gbs} cannot keep {cluster.gpus} GPUs busy. Use fewer, or a larger batch.",)


def _better_batch(request: Request, found: Plan) -> tuple[str, ...]:
    """Return a note if a nearby batch would be notably faster. The batch itself is kept."""
    gbs, gpus = found.best.recipe.training.gbs, request.cluster.gpus
    batches = {even := even_batch(gbs, gpus) if request.batch_is_fixed else gbs}
    share, rest = divmod(even, gpus)
    if not rest and share % 2 and share > 1 / BATCH_TOLERANCE:  # 43 allows only mbs=1 and 43
        batches |= {even - gpus, even + gpus}
    gains = {}
    for batch in sorted(batches - {gbs}):
        with contextlib.suppress(InputError):
            if other := attempt(replace(request.with_training(gbs=batch), top=1))[1]:
                gains[batch] = other.best.tokens_per_second / found.best.tokens_per_second
    better, gain = max(gains.items(), key=lambda pair: pair[1], default=(gbs, 1))
    if gain < WORTH_SUGGESTING:
        return ()
    return (
        f"gbs={gbs} limits the layouts on these GPUs; gbs={better} would be {gain - 1:.0%} faster.",
    )
