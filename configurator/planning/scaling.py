"""How many GPUs: the fewest that finish in time, and how a job scales over several counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from configurator.errors import InputError, NoPlanError
from configurator.planning.attempts import attempt, days_if_late, stated_rate_days
from configurator.planning.no_plan import refusal, why_no_plan
from configurator.planning.ranking import Candidate, Plan
from configurator.planning.request import Request
from configurator.planning.request_options import MOST_GPUS_SUGGESTED
from configurator.planning.resolving import resolve, tokens_ratio
from configurator.planning.search import Search
from configurator.recipes.batch_schedule import samples_in
from configurator.recipes.schema import MAX_GPUS, Cluster
from configurator.sizing.budget import SECONDS_PER_DAY
from configurator.sizing.counts import step_seconds_at_peak

HOURS_PER_DAY = 24
# How much more efficient an odd count of nodes is allowed to be than the round counts near it.
EFFICIENCY_ALLOWANCE = 1.15


@dataclass(frozen=True)
class ScalingPoint:
    cluster: Cluster
    best: Candidate | None
    days: float | None = None
    problem: str | None = None  # why there is no plan, or none in time
    price: float | None = None  # of a GPU for an hour
    efficiency: float | None = None  # a GPU's throughput, against the fewest GPUs of its kind

    @property
    def gpu_hours(self) -> float | None:
        return self.days and self.days * HOURS_PER_DAY * self.cluster.gpus

    @property
    def cost(self) -> float | None:
        return None if self.price is None or not self.gpu_hours else self.price * self.gpu_hours


def point_of(
    request: Request, search: Search, plan: Plan | None, price: float | None
) -> ScalingPoint:
    if plan is None:
        return ScalingPoint(request.cluster, None, problem=why_no_plan(search)[0])
    days = stated_rate_days(request, plan.best.recipe) or plan.best.days
    is_late = days_if_late(request, plan) is not None
    problem = f"It takes longer than days={request.days:g}." if is_late else None
    return ScalingPoint(request.cluster, plan.best, days, problem, price)


def _kind(cluster: Cluster) -> Cluster:
    """Return the cluster without its size, as a key for its GPU, node and network."""
    return replace(cluster, gpus=1)


def with_efficiencies(points: Sequence[ScalingPoint]) -> list[ScalingPoint]:
    """Set each point's efficiency relative to the smallest cluster of the same kind.

    It compares MFU, which stays comparable when `days` gives each GPU count another model size.
    """
    planned = [(point.cluster, point.best.mfu) for point in points if point.best]
    most_first = sorted(planned, key=lambda pair: -pair[0].gpus)
    baseline = {_kind(cluster): mfu for cluster, mfu in most_first}
    return [
        replace(x, efficiency=x.best.mfu / baseline[_kind(x.cluster)]) if x.best else x
        for x in points
    ]


def scaling_around(request: Request, best: Candidate, price: float | None) -> list[ScalingPoint]:
    """Plan the same job and batch on a quarter to four times the GPUs."""
    gpus = request.cluster.gpus
    fixed = replace(request.with_training(gbs=best.recipe.training.gbs), days=None, top=1)
    counts = [gpus * x // 4 for x in (1, 2, 4, 8, 16) if gpus * x % 4 == 0]
    points = []
    for option in (fixed.with_gpus(count) for count in counts if count <= MAX_GPUS):
        try:
            search, plan = attempt(option)
        except InputError:  # a count that the engine or the launcher cannot take
            continue
        points.append(point_of(option, search, plan, price))
    return with_efficiencies(points)


def with_fewest_nodes(request: Request) -> Request:
    """Return the request with the fewest whole nodes that finish within `days`.

    Time does not fall monotonically with nodes, because some counts divide badly. So round counts
    are planned until one is in time. Then every smaller count is tried, starting where the best
    efficiency seen, plus an allowance, would be enough.
    """
    assert request.days is not None
    node, days, one = request.cluster.gpus_per_node, request.days, replace(request, top=1)
    recipe = resolve(one.with_gpus(node))[0]
    full_steps = samples_in(recipe.training.phases) / recipe.training.gbs
    days_at_peak = step_seconds_at_peak(recipe) * full_steps / SECONDS_PER_DAY
    days_on_one_node = stated_rate_days(request, recipe) or days_at_peak
    at_least = max(math.floor(days_on_one_node / days), 1)
    most_nodes = max(MOST_GPUS_SUGGESTED // node, 1)
    ladder = sorted(x << n for x in (1, 3) for n in range(18) if at_least <= x << n <= most_nodes)
    seen: list[ScalingPoint] = []
    for enough in ladder:
        seen.append(_point(one.with_gpus(enough * node)))
        if not seen[-1].problem:
            break
    else:
        raise NoPlanError(_never_in_time(one, seen, at_least))
    least_node_days = min(x.days * x.cluster.nodes for x in seen if x.days)
    start = max(at_least, math.floor(least_node_days / days / EFFICIENCY_ALLOWANCE))
    nodes = next((n for n in range(start, enough) if _is_in_time(one.with_gpus(n * node))), enough)
    note = f"gpus={nodes * node} is the fewest whole nodes ({nodes}) that finish in {days:g} days."
    if not (request.tokens_are_typed or tokens_ratio(request, recipe.model)):
        note += f" That assumes the model's default, tokens={recipe.training.tokens / 1e9:g}B."
    return replace(request.with_gpus(nodes * node), notes=(*request.notes, note))


def _point(request: Request) -> ScalingPoint:
    search, plan = attempt(request)
    if plan is None:
        return ScalingPoint(request.cluster, None, problem="no plan")
    return point_of(request, search, plan, None)


def _is_in_time(request: Request) -> bool:
    assert request.days is not None
    if request.tflops is None:
        recipe = resolve(request)[0]
        search = request.search(recipe)
        if not search.could_reach(request.days * SECONDS_PER_DAY / recipe.training.own_steps):
            return False
    return not _point(request).problem


def _never_in_time(request: Request, seen: Sequence[ScalingPoint], at_least: int) -> str:
    planned = [(point.days, point.cluster.gpus) for point in seen if point.days]
    if seen and not planned:  # then time is not what is lacking
        first = request.with_gpus(seen[0].cluster.gpus)
        return refusal(replace(first, days=None), attempt(first)[0])
    gpu = request.cluster.gpu.name
    start = (
        f"No number of {gpu} GPUs up to {MOST_GPUS_SUGGESTED:,} finishes in days={request.days:g}"
    )
    if not planned:
        gpus = at_least * request.cluster.gpus_per_node
        return (
            f"{start}: even at peak FLOP/s it would take {gpus:,} GPUs. "
            "Raise days, or lower tokens."
        )
    days, gpus = min(planned)
    return (
        f"{start}. The fastest that was tried, gpus={gpus}, takes {days:.4g} days. "
        "Raise days, lower tokens, or raise gbs so that more GPUs have work."
    )
