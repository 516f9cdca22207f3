"""Engines turn a recipe into a `Command`, and declare the layouts that they can run."""

import importlib
from dataclasses import replace

from configurator.engines.command import Command, Engine
from configurator.engines.megatron_models import on_release
from configurator.layouts.architecture_rules import release_with_more_layouts
from configurator.layouts.columns import AXES, Layouts
from configurator.layouts.rules import Rule
from configurator.layouts.space import FEATURE_AXES
from configurator.megatron.architecture_support import model_at_length
from configurator.megatron.releases import at_least, releases_from, series
from configurator.megatron.support import core_obstacles
from configurator.recipes.schema import Layout, Recipe

_SPEED_UPS = [("loss",), ("cuda_graphs",), ("ep_overlap",), ("dispatcher",)]
_ON_CHOSEN_RELEASE = ("megatron-core", "megatron-lm")  # Bridge brings its own


def engine_for(recipe: Recipe) -> Engine:
    """Return the recipe's engine. Its module is imported only now, to keep start-up quick."""
    module = importlib.import_module(f"{__name__}.{recipe.launch.engine.replace('-', '_')}")
    engine: Engine = module.ENGINE
    return engine


def command_of(recipe: Recipe) -> Command:
    return engine_for(recipe).command(recipe)


def rules_for(recipe: Recipe) -> tuple[Rule, ...]:
    return engine_for(recipe).rules


def without_foreign_speed_ups(recipe: Recipe) -> Recipe:
    """Turn off the speed-only features that the recipe's engine does not have."""
    plain, layouts = Layout(), Layouts.of([recipe.layout])
    rules = [rule for rule in rules_for(recipe) if rule.axes in _SPEED_UPS]
    lacking = [rule.axes[0] for rule in rules if not rule.check(recipe, layouts)[0]]
    return replace(recipe, layout=replace(recipe.layout, **{x: getattr(plain, x) for x in lacking}))


def engine_of_model(recipe: Recipe) -> str | None:
    """Return the engine that a model on GPUs calls for, or None if the recipe's own will do."""
    launch = recipe.launch

    def runs(engine: str) -> bool:
        option = replace(recipe, launch=replace(launch, engine=engine))
        return not engine_for(option).support(option).obstacles

    if recipe.cluster.gpu.is_cpu or launch.extra_args or launch.megatron_path:
        return None
    is_beyond_core = core_obstacles(model_at_length(recipe))
    if not (recipe.model.has_extensions or is_beyond_core):
        return None
    if recipe.training.init and runs(launch.engine):  # it needs no conversion
        return None
    if runs("megatron-lm"):
        return "megatron-lm"
    if runs(launch.engine):  # such as with text as data
        return None
    if runs("bridge"):
        return "bridge"
    return None if is_beyond_core else "megatron-lm"  # plan only, with that engine's reasons


def has_more_layouts_later(recipe: Recipe) -> bool:
    """Return whether the recipe's engine has more layouts of its model on a later release."""
    later = release_with_more_layouts(recipe)
    return later is not None and recipe.launch.engine in _ON_CHOSEN_RELEASE


def on_oldest_release(recipe: Recipe) -> Recipe:
    """Return the recipe for the first release, from its own on, at which its engine can run it."""
    engine = engine_for(recipe)
    for release in releases_from(recipe.launch.megatron):
        if engine.suits_release(option := on_release(recipe, release)):
            return option
    return recipe


def release_refusals(recipe: Recipe, release: str) -> list[str]:
    """Return why a job that was written from the recipe would not start on a release."""
    own = recipe.launch.megatron
    if recipe.launch.engine not in _ON_CHOSEN_RELEASE:
        return []
    reasons = (
        engine_for(recipe).later_release_obstacles(recipe, release)
        if at_least(release, own)
        else [
            f"it is written for {series(own)} and later; export it with megatron={series(release)}"
        ]
    )
    return [f"Megatron {series(release)} cannot run this job: {reason}" for reason in reasons]


def axes_for(recipe: Recipe) -> tuple[str, ...]:
    """Return the layout axes that the recipe's engine has."""
    return tuple(x for x in AXES if recipe.launch.runs_megatron or x not in FEATURE_AXES)
