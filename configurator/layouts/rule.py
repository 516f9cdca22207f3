"""A rule on layouts, with its reason."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from configurator.layouts.columns import Column, Layouts
from configurator.recipes.schema import Layout, Recipe


class Rule(NamedTuple):
    name: str
    axes: tuple[str, ...]  # those that `holds` reads
    holds: Callable[[Recipe, Layouts], Any]
    reason: str  # a format string over the axes, `model`, `training`, `cluster`, `gpus` and `dp`

    def check(self, recipe: Recipe, layouts: Layouts) -> Column:
        holds, count = np.asarray(self.holds(recipe, layouts)), len(layouts)
        # For one layout, np.broadcast_to takes longer than the rule.
        return holds if holds.shape == (count,) else np.full(count, holds)

    def explain(self, recipe: Recipe, layouts: Layouts, row: int = 0) -> str:
        values = layouts.values(row)
        if {"tp", "pp", "cp"} <= values.keys():
            values["dp"] = data_parallel(recipe.cluster.gpus, layouts)[row]
        return self.reason.format(**vars(recipe), gpus=recipe.cluster.gpus, **values)


def data_parallel(gpus: Any, x: Layouts | Layout) -> Any:
    """Return dp, which is at least 1: a column for many layouts, and an int for one."""
    dp = np.maximum(gpus // (x.tp * x.pp * x.cp), 1)
    return int(dp) if isinstance(x, Layout) else dp


def divides(degree: Column, sizes: Iterable[int]) -> Any:
    return math.gcd(*sizes) % degree == 0
