"""What the engines on Megatron share about a model: its release, and what it needs installed."""

from dataclasses import replace

from configurator.layouts.rules import RULES, broken_rules
from configurator.megatron.architecture_support import (
    first_releases,
    gpu_packages,
    layouts_depend_on_release,
)
from configurator.megatron.releases import NEWEST, at_least, series
from configurator.megatron.support import exact_release_hints
from configurator.recipes.schema import Recipe

_FREE_LAYOUTS_SINCE = "0.18"


def on_release(recipe: Recipe, release: str) -> Recipe:
    return replace(recipe, launch=replace(recipe.launch, megatron=release))


def model_refusals(recipe: Recipe) -> list[str]:
    """Return what the recipe's release is too old to build."""
    own = recipe.launch.megatron
    return [
        f"{what} need Megatron {first} or later, not {series(own)}. Use megatron={first}, or auto"
        for what, first in first_releases(recipe.model).items()
        if not at_least(own, first)
    ]


def runs_faithfully(recipe: Recipe) -> bool:
    """Return whether no later release is needed for the model, or for the recipe's layout.

    Older models keep the oldest release and its substitutions, as their stored jobs have.
    """
    if not recipe.model.has_extensions:
        return True
    broken, broken_anyway = (broken_rules(x, RULES) for x in (recipe, on_release(recipe, NEWEST)))
    return not (model_refusals(recipe) or exact_release_hints(recipe)) and broken == broken_anyway


def model_notes(recipe: Recipe) -> list[str]:
    """Return what to know about the model's layers before a launch on GPUs."""
    if recipe.cluster.gpu.is_cpu:
        return []
    notes = []
    if packages := gpu_packages(recipe):
        notes.append(f"Beside Transformer Engine, the job needs {', '.join(packages.values())}.")
    if layouts_depend_on_release(recipe.model) and not at_least(
        recipe.launch.megatron, _FREE_LAYOUTS_SINCE
    ):
        notes.append(
            f"With megatron={_FREE_LAYOUTS_SINCE}, this model has more layouts to choose from."
        )
    return notes
