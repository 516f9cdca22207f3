"""Branch and bound on tables: partial layouts are refined only while they could matter."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from configurator.layouts.columns import Column, Layouts
from configurator.planning.shown_layouts import (
    Choices,
    by_speed,
    safe_lower_bound,
    safe_seconds,
    winning_seconds,
    with_tightness,
)

GROWTH = 3  # of a stage's batch from one pass to the next
MOST_GROWTH = GROWTH**4
_RANK_PRICE = 0.005  # spreads a batch over many choices, so that a limit is soon known
_SLACK = 1.01  # a batch also takes rows that nearly matter, as they often soon do
_ROUNDING = 1 + 1e-8


class Refined(NamedTuple):
    partial: Layouts | None = None  # for the next stage
    fitting: Layouts | None = None  # whole layouts, with their `seconds`


class Stage(NamedTuple):
    """A step of the search that adds axes. No completion of a row beats its `lower_bound`."""

    refine: Callable[[Layouts], Refined]
    batch_rows: int  # in the first pass


class _Limits(NamedTuple):
    """The step times within which a choice is among the fastest, or could be the winner."""

    seconds: float
    safe_seconds: float

    def admit(self, seconds: Column, safe_seconds: Column) -> Column:
        return np.asarray((seconds <= self.seconds) | (safe_seconds <= self.safe_seconds))


class Frontier:
    """The rows that wait for each stage, and the layouts found so far. Nothing is thrown away."""

    def __init__(self, first: Layouts, stages: Sequence[Stage], choices: Choices) -> None:
        self._stages, self._choices = stages, choices
        self._waiting: dict[int, Layouts] = {0: self._scored(first)}
        self._found: Layouts | None = None
        self._best: Layouts | None = None  # of each choice

    def leaders(self, count: int, under_seconds: float = np.inf) -> Layouts | None:
        """Return the `count` fastest choices and all that could be the winner, fastest first.

        It is None if no choice fits and beats `under_seconds`.
        """
        growth, is_settled = 1, False
        while not is_settled:
            is_settled = True
            for number, stage in enumerate(self._stages):
                limits = self._limits(count, under_seconds)
                if batch := self._take(number, limits, stage.batch_rows * growth):
                    self._keep(number + 1, stage.refine(batch))
                    is_settled = False
            growth = min(growth * GROWTH, MOST_GROWTH)
        best = self._best
        if not best or best.seconds.min() >= under_seconds:
            return None
        limits = self._limits(count, under_seconds)
        return by_speed(best.select(limits.admit(best.seconds, safe_seconds(best))))

    def reject(self, layouts: Layouts) -> None:
        """Forget some of the leaders, so that other variants of them can take their place."""
        assert self._found is not None
        self._found = self._found.select(~np.isin(self._found.number, layouts.number))
        self._best = self._choices.best_of_each(self._found)

    def _limits(self, count: int, under_seconds: float) -> _Limits:
        best = self._best
        if not best or best.seconds.min() >= under_seconds:
            return _Limits(under_seconds, 0)
        last = np.partition(best.seconds, count - 1)[count - 1] if len(best) >= count else np.inf
        safest = winning_seconds(best) * self._choices.has_prices
        return _Limits(last * _ROUNDING, safest * _ROUNDING)

    def _matters(self, table: Layouts, limits: _Limits, slack: float) -> Column:
        """Return which rows could bring a choice within the limits, or improve one that is."""
        best, could_lead = (
            self._best,
            limits.admit(table.lower_bound / slack, table.safe_lower_bound / slack),
        )
        if not best:
            return could_lead
        scores = best.seconds * best.price * _ROUNDING * slack
        leads = limits.admit(best.seconds, safe_seconds(best))
        if "choice" not in table.columns:
            return np.asarray(could_lead | (table.score <= scores[leads].max(initial=0)))
        place = np.minimum(np.searchsorted(best.choice, table.choice), len(best) - 1)
        is_known = best.choice[place] == table.choice
        could_improve = ~is_known | (table.score <= scores[place])
        return np.asarray(could_improve & (could_lead | (is_known & leads[place])))

    def _scored(self, partial: Layouts) -> Layouts:
        """Add lower bounds on the `score` and the safe seconds of each row's completions."""
        table = self._choices.labelled(partial)
        least = with_tightness(table) if self._choices.has_prices else table.lower_bound
        return table.replace(
            score=least * table.price,
            safe_lower_bound=safe_lower_bound(table),
            waits=np.ones(len(table), dtype=bool),
        )

    def _take(self, stage: int, limits: _Limits, most: int) -> Layouts | None:
        """Remove and return the most promising rows that wait for a stage."""
        if not (table := self._waiting.get(stage)):
            return None
        if not (self._matters(table, limits, 1) & table.waits).any():
            return None
        rows = np.flatnonzero(self._matters(table, limits, _SLACK) & table.waits)
        if len(rows) > most:
            promise = np.round(np.log(table.score[rows] + 1e-12), 9)
            if "choice" in table.columns:
                promise += _RANK_PRICE * _ranks(table.choice[rows], promise)
            rows = rows[np.argsort(promise, kind="stable")[:most]]
        table.waits[rows] = False
        return table.select(np.sort(rows))

    def _keep(self, stage: int, refined: Refined) -> None:
        if refined.partial:
            new = self._scored(refined.partial)
            self._waiting[stage] = _joined(self._waiting.get(stage), new)
        if refined.fitting:
            first = self._found.number[-1] + 1 if self._found else 0
            new = self._choices.labelled(refined.fitting)
            new = new.replace(number=first + np.arange(len(new)))
            self._found = _joined(self._found, new)
            self._best = self._choices.best_of_each(_joined(self._best, new))


def _joined(old: Layouts | None, new: Layouts) -> Layouts:
    return Layouts.joined([old, new]) if old else new


def _ranks(groups: Column, values: Column) -> Column:
    """Return for each value how many of its group come before it."""
    order = np.lexsort((values, groups))
    ranks = np.empty(len(order), dtype=np.int64)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks
