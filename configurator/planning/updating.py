"""Replans a stored job, and keeps its layout while that is as good as any other."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from configurator.errors import NoPlanError
from configurator.layouts.columns import AXES
from configurator.layouts.pins import Pins
from configurator.layouts.rules import data_parallel
from configurator.planning.attempts import attempt, days_if_late
from configurator.planning.check import judge
from configurator.planning.differences import departures, with_padding_of
from configurator.planning.no_plan import lateness
from configurator.planning.planner import answer
from configurator.planning.ranking import Candidate, Plan
from configurator.planning.request import Request
from configurator.recipes.layout import LIBRARIES
from configurator.recipes.schema import Recipe


def request_for(recipe: Recipe, request: Request) -> Request:
    """Return the request that lays out `recipe`, with the pins and calibration of `request`."""
    return Request(
        base=recipe,
        cluster=recipe.cluster,
        renews_kernels=True,
        pins=request.pins,
        top=request.top,
        calibration=request.calibration,
    )


def updated_plan(stored: Recipe, wanted: Recipe, request: Request, *, keeps_layout: bool) -> Plan:
    """Rank the layouts of `wanted`. The stored one leads if it works and ties with the best.

    With `keeps_layout` it leads whenever it works, even against the request's pins.
    """
    plan = _ranked(stored, wanted, request, keeps_layout)
    if days := days_if_late(request, plan):
        raise NoPlanError(lateness(request, plan.best.recipe, days))
    return plan


def _ranked(stored: Recipe, wanted: Recipe, request: Request, keeps_layout: bool) -> Plan:
    again = request_for(with_padding_of(stored, wanted), request)
    own = next(_stored_layouts(stored, again), None)
    if own and keeps_layout:
        return _led_by(own, attempt(again)[1], request.top)
    try:
        plan = answer(again)
    except NoPlanError:  # the new tp may not divide the old padding
        return answer(request_for(wanted, request))
    limit_seconds = plan.best.step_seconds * (1 + request.calibration.tie_share)
    if own and own.step_seconds <= limit_seconds and _is_allowed(own.recipe, request.pins):
        return _led_by(own, plan, request.top)
    return plan


def _is_allowed(recipe: Recipe, pins: Pins) -> bool:
    """Return whether the layout obeys the pins, and needs no library that the cluster lacks."""
    lacking = {*LIBRARIES} - {*recipe.cluster.libraries, *pins.get("dispatcher", ())}
    return recipe.layout.dispatcher not in lacking and not departures(recipe, recipe, pins)


def _stored_layouts(stored: Recipe, again: Request) -> Iterator[Candidate]:
    """Yield the stored layout if it is legal and fits, and then the same with another split."""
    assert isinstance(again.base, Recipe)
    layout = replace(stored.layout, dp=data_parallel(again.cluster.gpus, stored.layout))
    if again.base.model.padded_vocab is not None:
        problems, candidate = judge(replace(again.base, layout=layout), again.calibration)
        if candidate and not problems:
            yield candidate
    pins = {axis: (getattr(layout, axis),) for axis in AXES}
    with contextlib.suppress(NoPlanError):
        if plan := attempt(replace(again, pins=pins, top=1))[1]:
            yield plan.best


def _led_by(first: Candidate, plan: Plan | None, top: int) -> Plan:
    others = [x for x in (plan.candidates if plan else ()) if x.name != first.name]
    return Plan((first, *others)[:top], plan.considered if plan else 1)
