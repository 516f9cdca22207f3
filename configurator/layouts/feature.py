"""`Feature`, which builds the rules of one optional layout axis, and predicates they share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from configurator.blocks.ops import SELECTIVE_MODULES
from configurator.layouts.columns import (
    SELECTIVE,
    USUAL_MODULES,
    Column,
    Layouts,
    has_module,
)
from configurator.layouts.rule import Rule
from configurator.recipes.kernels import kernels_of
from configurator.recipes.schema import Recipe

RECOMPUTE_AXES = ("recompute", "recompute_modules")
_Test = Callable[[Recipe, Layouts], Any]


class Feature(NamedTuple):
    axis: str
    is_on: Callable[[Column], Column]

    def rule(self, name: str, more_axes: tuple[str, ...], allows: _Test, reason: str) -> Rule:
        """Return a rule that is evaluated only for the layouts that have the feature on."""

        def holds(r: Recipe, x: Layouts) -> Any:
            is_on = self.is_on(x.columns[self.axis])
            return np.logical_or(~is_on, allows(r, x)) if is_on.any() else True

        return Rule(name, (self.axis, *more_axes), holds, reason)


def usual_recomputed_modules(recipe: Recipe) -> tuple[str, ...]:
    """Return what recompute=selective recomputes when `recompute_modules` is not set."""
    return SELECTIVE_MODULES if kernels_of(recipe).grouped_gemm else SELECTIVE_MODULES[:1]


def recomputes(r: Recipe, x: Layouts, *modules: str) -> Column:
    """Return where recompute=selective runs any of these modules again."""
    usual = usual_recomputed_modules(r)
    is_usual = (x.recompute_modules == USUAL_MODULES) & any(name in usual for name in modules)
    is_named = has_module("recompute_modules", x.recompute_modules, *modules)
    return np.asarray((x.recompute == SELECTIVE) & (is_usual | is_named))


def offloads(x: Layouts, *modules: str) -> Column:
    return has_module("activation_offload", x.activation_offload, *modules)


def on_gpu(r: Recipe, _: Layouts) -> bool:
    return not r.cluster.gpu.is_cpu


def is_decoder(r: Recipe, _: Layouts) -> bool:
    return r.model.architecture == "decoder"


def is_gpt_model(r: Recipe, x: Layouts) -> bool:
    return is_decoder(r, x) and not r.model.hybrid_pattern
