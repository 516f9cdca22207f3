"""Enumerates legal layouts, adding one axis at a time and applying each rule as early as it can."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from configurator.errors import InputError
from configurator.layouts.columns import ALL_LAYERS, AXES, ON_DEVICE, Column, Layouts, encoded
from configurator.layouts.pins import RECOMPUTE_DETAILS
from configurator.layouts.pins import Pins as Pins
from configurator.layouts.pins import read_pins as read_pins
from configurator.layouts.rules import Rule
from configurator.recipes.schema import RECOMPUTE_MODES, Recipe

FEATURE_AXES = (
    *("recompute_modules", "activation_offload", "dispatcher", "ep_overlap", "cuda_graphs", "loss"),
)
DENSE_AXES = ("tp", "pp", "cp", "sequence_parallel", "mbs")
COARSE_AXES = (*DENSE_AXES, "ep", "etp")  # they give a layer's shapes on one GPU
OFFLOAD_AXES = ("offload", "activation_offload")
RECOMPUTE_AXES = ("recompute", "recompute_modules", "recompute_layers")
SAVING_AXES = (*OFFLOAD_AXES, *RECOMPUTE_AXES)  # they save memory, and never time
FINE_AXES = ("dispatcher", "ep_overlap", "vpp", "zero", *SAVING_AXES, "cuda_graphs", "loss")
MAX_TABLE_ROWS = 20_000_000
_ROWS_AT_ONCE = 500  # that are extended while looking for one legal layout


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _needs_detail(axis: str, mode: str) -> Rule:
    """Return the rule that under recompute=`mode`, `axis` is not 0, the other modes' filler."""
    return Rule(
        f"{mode}_recompute",
        ("recompute", axis),
        lambda r, x: (x.recompute != encoded("recompute", mode)) | (x.columns[axis] != 0),
        f"recompute={mode} is tried only with the {axis} that are pinned, or that free memory",
    )


class Space:
    """The layouts that the rules and the pins allow for a recipe."""

    def __init__(self, recipe: Recipe, pins: Pins, rules: Sequence[Rule]) -> None:
        self.recipe, self.rules = recipe, list(rules)
        degrees = divisors(recipe.cluster.gpus)
        expert_degrees = degrees if recipe.model.experts else [1]
        self.values: dict[str, Sequence[int]] = {
            **dict.fromkeys(("tp", "pp", "cp"), degrees),
            **dict.fromkeys(("ep", "etp"), expert_degrees),
            "vpp": range(1, recipe.model.layers // 2 + 2),
            "mbs": divisors(recipe.training.batch_divisor),
            "zero": (0, 1),
            "sequence_parallel": (0, 1),
            "recompute": range(len(RECOMPUTE_MODES)),
            "recompute_layers": (ALL_LAYERS,),
            "offload": (ON_DEVICE,),
            **dict.fromkeys(FEATURE_AXES, (0,)),
        }
        for axis, values in pins.items():
            self.values[axis] = [encoded(axis, value) for value in values]
        self.wanted = dict(self.values)  # without what is there only for other modes
        for axis, mode in RECOMPUTE_DETAILS.items():
            has_other_modes = set(self.values["recompute"]) - {encoded("recompute", mode)}
            if has_other_modes and 0 not in self.values[axis]:
                self.values[axis] = [0, *self.values[axis]]
                self.rules.append(_needs_detail(axis, mode))
        self._rules_of: dict[str, list[Rule]] = {axis: [] for axis in AXES}
        for rule in self.rules:
            for axis in dict.fromkeys(rule.axes):
                self._rules_of[axis].append(rule)
        self.keeps: Callable[[Layouts], Column] | None = None  # a filter for tables as they grow
        self.dead_end: tuple[Rule, str] | None = None  # what removed the last rows of a table
        # By rule: the combinations of all axes that it was the first to remove, and one reason.
        self.removed: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        # An axis with one value costs no rows, so it comes first.
        self.single = [axis for axis in AXES if len(self.values[axis]) == 1]
        self._order = list(dict.fromkeys([*self.single, *COARSE_AXES, *FINE_AXES]))

    def coarse(self) -> Layouts:
        """Return the legal combinations of the coarse axes and of those with one value."""
        return self.extended(Layouts(), [*self.single, *COARSE_AXES])

    def refined(self, coarse: Layouts) -> Layouts:
        return self.extended(coarse, FINE_AXES)

    def extended(
        self, table: Layouts, axes: Sequence[str], only: Mapping[str, Sequence[int]] | None = None
    ) -> Layouts:
        """Extend each row with every legal value of the missing `axes`, restricted to `only`."""
        for axis in axes:
            if axis not in table.columns:
                values = [x for x in self.values[axis] if x in (only or {}).get(axis, [x])]
                table = self._with_axis(table, axis, values)
                table = table.select(self.keeps(table)) if self.keeps else table
        return table

    def allows(self, table: Layouts, axis: str) -> Column:
        """Return which complete layouts are still legal after a change to `axis`."""
        checks = (rule.check(self.recipe, table) for rule in self._rules_of[axis])
        return np.asarray(np.all([np.ones(len(table), bool), *checks], axis=0))

    def any_legal(self, table: Layouts | None = None) -> bool:
        """Return whether any layout, or any that completes a row, is legal. See `dead_end`."""
        table = Layouts() if table is None else table
        for axis in self._order:
            if len(table) > _ROWS_AT_ONCE:
                starts = range(0, len(table), _ROWS_AT_ONCE)
                return any(
                    self.any_legal(table.select(np.s_[n : n + _ROWS_AT_ONCE])) for n in starts
                )
            if not len(table := self.extended(table, [axis])):
                return False
        return True

    def sample(self, most: int) -> tuple[Layouts, int]:
        """Return at most `most` legal layouts, sampled at random, and how many each stands for.

        `removed` then holds the counts for the whole space.
        """
        table, weight, random = Layouts(), 1, np.random.default_rng(0)
        self.removed.clear()
        for axis in self._order:
            table = self._with_axis(table, axis, self.values[axis], weight)
            if (stride := -(-len(table) // most)) > 1:
                table = table.select(np.sort(random.permutation(len(table))[::stride]))
                weight *= stride
        return table, weight

    def _with_axis(
        self, table: Layouts, axis: str, allowed: Sequence[int], weight: int = 0
    ) -> Layouts:
        """Return the legal combinations of the table's rows with the `allowed` values of `axis`.

        With a `weight`, each removed row is counted that many times in `removed`.
        """
        values = np.array(allowed, dtype=np.int64)
        if len(table) * len(values) > MAX_TABLE_ROWS:
            raise InputError(
                f"There are more than {MAX_TABLE_ROWS:,} combinations to search. "
                "Set some layout keys, such as cp, etp or mbs."
            )
        rows = np.repeat(np.arange(len(table)), len(values))
        known = {*table.columns, axis}
        due = [rule for rule in self._rules_of[axis] if known.issuperset(rule.axes)]
        # Only the columns that the rules read are copied before the rows are filtered.
        read = {name for rule in due for name in rule.axes} - {axis}
        trial = Layouts(**{name: table.columns[name][rows] for name in read})
        trial = trial.replace(**{axis: np.tile(values, len(table))})
        alive = np.ones(len(rows), dtype=bool)
        for rule in due if len(rows) else ():
            holds = rule.holds(self.recipe, trial)
            if holds is True or not (failing := alive > holds).any():
                continue
            alive &= ~failing
            if not alive.any():
                self.dead_end = rule, rule.explain(self.recipe, trial, int(failing.argmax()))
            if weight:
                later = math.prod(len(x) for name, x in self.values.items() if name not in known)
                self.removed[rule.name] += int(failing.sum()) * later * weight
                self.examples[rule.name] = rule.explain(self.recipe, trial, int(failing.argmax()))
        if len(values) == 1 and alive.all():
            return table.replace(**{axis: trial.columns[axis]})
        return table.select(rows[alive]).replace(**{axis: trial.columns[axis][alive]})
