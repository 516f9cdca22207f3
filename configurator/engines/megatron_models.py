"""What the engines on Megatron share about a model: its release, and what it needs installed."""

from dataclasses import replace

from configurator.layouts.rules import RULES, broken_rules
from configurator.megatron.architecture_support import (
    first_releases,
    gpu_packages,
    release_with_more_layouts,
)
from configurator.megatron.releases import NEWEST, at_least, series
from configurator.megatron.support import rope_substitutions
from configurator.recipes.schema import Recipe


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
    own, newest = (
        (model_refusals(x), rope_substitutions(x), broken_rules(x, RULES))
        for x in (recipe, on_release(recipe, NEWEST))
    )
    return own == newest


def model_notes(recipe: Recipe) -> list[str]:
    """Return what to know about the model's layers before a launch on GPUs."""
    if recipe.cluster.gpu.is_cpu:
        return []
    notes = []
    if packages := gpu_packages(recipe):
        notes.append(f"Beside Transformer Engine, the job needs {', '.join(packages.values())}.")
    if later := release_with_more_layouts(recipe.model, recipe.launch.megatron):
        notes.append(f"With megatron={later}, this model has more layouts to choose from.")
    return notes
