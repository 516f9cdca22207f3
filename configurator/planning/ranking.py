"""The plan: candidates in order, each a complete recipe with its estimate."""

from dataclasses import dataclass, field, replace
from typing import Annotated, NamedTuple

import numpy as np

from configurator.cost.calibration import Calibration
from configurator.cost.estimate import Estimate, estimate
from configurator.fields import Range
from configurator.layouts.columns import AXES, Layouts
from configurator.planning.frontier import Frontier
from configurator.planning.launch_estimate import extra_args_problems, launched_job
from configurator.planning.modify import rewritten
from configurator.planning.search import Search
from configurator.planning.shown_layouts import EVERY_LAYOUT, by_speed, winner
from configurator.recipes.schema import Layout, Recipe
from configurator.sizing.budget import SECONDS_PER_DAY
from configurator.sizing.counts import step_seconds_at_peak

DEFAULT_TOP = 10
MOST_CHOICES = 100  # a larger `top` asks for a list of the fastest layouts, however alike
MOST_FAILURES = 100  # of layouts whose flags are read back with extra_args, before it gives up
Top = Annotated[int, Range(1, 10**6)]


class TimedPhase(NamedTuple):
    gbs: int
    steps: int
    step_seconds: float

    @property
    def days(self) -> float:
        return self.steps * self.step_seconds / SECONDS_PER_DAY


@dataclass(frozen=True)
class Candidate:
    """One ranked layout: a complete recipe, with its predicted time and memory."""

    recipe: Recipe
    _estimate: Estimate = field(repr=False)
    _phase_seconds: tuple[float, ...] = field(default=(), repr=False)  # under a batch schedule

    @property
    def name(self) -> str:
        return self.recipe.layout.name

    @property
    def layout(self) -> Layout:
        return self.recipe.layout

    @property
    def step_seconds(self) -> float:
        """Predicted seconds per step at `gbs`, which is the last batch of a batch schedule."""
        return self._estimate.step_seconds

    @property
    def step_seconds_range(self) -> tuple[float, float]:
        """The likely range of the step time. docs/cost-model.md gives its coverage."""
        return self._estimate.calibration.range_of(self.step_seconds, self.recipe)

    @property
    def peak_memory_gib(self) -> float:
        """Peak GiB on a GPU of the heaviest stage, including the allocator, CUDA and NCCL."""
        return self._estimate.peak_memory_gib

    @property
    def tight(self) -> bool:
        """Whether it fits with less headroom than the memory model's error calls for."""
        return self._estimate.tight

    @property
    def tokens_per_second(self) -> float:
        return self.recipe.training.gbs * self.recipe.training.seq / self.step_seconds

    @property
    def mfu(self) -> float:
        """Model FLOPs as a share of the cluster's peak at the recipe's precision."""
        return step_seconds_at_peak(self.recipe) / self.step_seconds

    @property
    def phases(self) -> tuple[TimedPhase, ...]:
        """The batches of the run in their order. There is one, without a batch schedule."""
        phases = self.recipe.training.phases
        seconds = self._phase_seconds or [self.step_seconds] * len(phases)
        return tuple(TimedPhase(*x, each) for x, each in zip(phases, seconds, strict=True))

    @property
    def days(self) -> float:
        return sum(phase.days for phase in self.phases)


@dataclass(frozen=True)
class Plan:
    """The result of planning: the candidates, best first, and notes for the user."""

    candidates: tuple[Candidate, ...]
    considered: int  # legal layouts that were costed
    notes: tuple[str, ...] = ()

    @property
    def best(self) -> Candidate:
        return self.candidates[0]


def _candidates(recipes: list[Recipe], calibration: Calibration) -> tuple[Candidate, ...]:
    job, training = launched_job(recipes[0]), recipes[0].training
    phases = training.phases if training.batch_grows else ()
    by_phase = [estimate(recipes, calibration, replace(job, gbs=x.gbs)) for x in phases]
    return tuple(
        Candidate(recipes[row], own, tuple(each[row].step_seconds for each in by_phase))
        for row, own in enumerate(estimate(recipes, calibration, job))
    )


def candidate_of(recipe: Recipe, calibration: Calibration) -> Candidate:
    return _candidates([recipe], calibration)[0]


def ranked(
    search: Search, top: int, calibration: Calibration, under_seconds: float = np.inf
) -> Plan | None:
    """Return a plan of the winner and then the others by speed, or None if nothing fits.

    It also returns None, quickly, if the winner cannot beat `under_seconds`.
    """
    is_list = top > MOST_CHOICES
    shown = _leaders(search, search.frontier(), 1 if is_list else top, calibration, under_seconds)
    if shown is None or shown.seconds[0] >= under_seconds:
        return None
    if not is_list:
        shown = _with_listed_values(search, shown, top, calibration)
    elif others := _leaders(search, search.frontier(EVERY_LAYOUT), top, calibration):
        is_other = np.any([others.columns[axis] != shown.columns[axis] for axis in AXES], axis=0)
        shown = Layouts.joined([shown, by_speed(others.select(is_other))]).select(np.s_[:top])
    recipes = [recipe_of(search, shown, row) for row in range(len(shown))]
    return Plan(_candidates(recipes, calibration), search.considered)


def _leaders(
    search: Search,
    frontier: Frontier,
    top: int,
    calibration: Calibration,
    under_seconds: float = np.inf,
) -> Layouts | None:
    """Return the winner and the fastest others, of those that `check` passes with `extra_args`.

    Rules on axes cannot foresee all: a flag may clash with one split, or enlarge the model.
    """
    passed: set[int] = set()
    failures = 0
    while table := frontier.leaders(top, under_seconds):
        first = winner(table)
        table = table.select(np.array([first, *np.delete(np.arange(len(table)), first)][:top]))
        if not search.terms:
            return table
        for row, number in enumerate(table.number.tolist()):
            if number not in passed:
                problems = extra_args_problems(recipe_of(search, table, row), calibration)
                search.turned_down += problems[:1]
                passed |= set() if problems else {number}
        has_passed = np.isin(table.number, list(passed))
        failures += int((~has_passed).sum())
        if has_passed.all() or failures >= MOST_FAILURES:
            return table.select(has_passed) or None
        frontier.reject(table.select(~has_passed))
    return None


def _with_listed_values(
    search: Search, shown: Layouts, top: int, calibration: Calibration
) -> Layouts:
    """Make each value of a pinned list appear, by replacing the slowest redundant rows."""

    def values_in(table: Layouts) -> set[tuple[str, int]]:
        return {(axis, value) for axis in search.listed for value in table.columns[axis].tolist()}

    if len(shown) < top:  # then it has every choice
        return shown
    for axis, value in [(name, x) for name in search.listed for x in search.space.values[name]]:
        present, rows = values_in(shown), np.arange(len(shown))
        if (axis, value) in present:
            continue
        fewer = (shown.select(rows != row) for row in rows[:0:-1])
        rest = next((table for table in fewer if values_in(table) == present), None)
        if rest and (own := _leaders(search, search.frontier(only=(axis, value)), 1, calibration)):
            others = by_speed(Layouts.joined([rest.select(np.s_[1:]), own]))
            shown = Layouts.joined([rest.select(np.s_[:1]), others])
    return shown


def recipe_of(search: Search, table: Layouts, row: int) -> Recipe:
    layout = table.values(row) | search.splits[table.split[row]].layout_fields
    return rewritten(replace(search.recipe, layout=Layout()), layout)
