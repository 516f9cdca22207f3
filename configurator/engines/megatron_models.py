"""Shared by the Megatron engines: which release a model needs, and which packages."""

from dataclasses import replace

from configurator.layouts.architecture_rules import release_with_more_layouts
from configurator.layouts.columns import Layouts
from configurator.layouts.dispatchers import hybridep_domain_ranks
from configurator.layouts.feature_rules import FEATURE_RULES, has_yarn_table
from configurator.layouts.rules import RULES, broken_rules
from configurator.layouts.space import FEATURE_AXES
from configurator.megatron.architecture_support import first_releases, gpu_packages, present
from configurator.megatron.releases import NEWEST, at_least, releases_from, series
from configurator.megatron.support import rope_substitutions
from configurator.recipes.kernels import precision_refusals
from configurator.recipes.muon import OVERLAP_SINCE, overlaps_gradients, uses_muon
from configurator.recipes.schema import Layout, Recipe


def on_release(recipe: Recipe, release: str) -> Recipe:
    return replace(recipe, launch=replace(recipe.launch, megatron=release))


def model_refusals(recipe: Recipe) -> list[str]:
    """Return what the recipe's release is too old to build, or its GPU cannot compute."""
    own = recipe.launch.megatron
    return precision_refusals(recipe) + [
        f"{what} need Megatron {first} or later, not {series(own)}. Use megatron={first}, or auto"
        for what, first in first_releases(recipe.model).items()
        if not at_least(own, first)
    ]


def _broken_features(recipe: Recipe) -> list[str]:
    layouts = Layouts.of([recipe.layout])
    return [x.explain(recipe, layouts) for x in FEATURE_RULES if not x.check(recipe, layouts)[0]]


def withdrawn_features(recipe: Recipe, release: str) -> list[str]:
    """Return why another release refuses a layout that the recipe's own takes."""
    if not _has_features(recipe):
        return []
    broken = _broken_features(on_release(recipe, release))
    own = _broken_features(recipe) if broken else []
    return [x for x in broken if x not in own]


def _has_features(recipe: Recipe) -> bool:
    return any(getattr(recipe.layout, x) != getattr(Layout, x) for x in FEATURE_AXES)


def runs_faithfully(recipe: Recipe) -> bool:
    """Return whether no later release is needed for the model, or for the recipe's layout.

    Older models keep the oldest release and its substitutions, as their stored jobs have, unless
    they start from trained weights.
    """
    if _has_features(recipe):
        newest_breaks = _broken_features(on_release(recipe, NEWEST))
        later = (on_release(recipe, x) for x in releases_from(recipe.launch.megatron))
        if any(_broken_features(x) != newest_breaks for x in later):
            return False
    if not (recipe.model.has_extensions or recipe.training.init):
        return True
    own, newest = (
        (model_refusals(x), rope_substitutions(x), broken_rules(x, RULES))
        for x in (recipe, on_release(recipe, NEWEST))
    )
    return own == newest


def _libraries(recipe: Recipe) -> list[str]:
    layout = recipe.layout
    if layout.dispatcher != "hybridep":
        return ["DeepEP"] if layout.dispatcher == "deepep" else []
    crosses = hybridep_domain_ranks(recipe.cluster, layout) < layout.ep * layout.etp
    return [f"DeepEP's hybrid-ep branch{', built with HYBRID_EP_MULTINODE=1' if crosses else ''}"]


def _feature_notes(recipe: Recipe) -> list[str]:
    layout = recipe.layout
    recomputes_moe = recipe.model.experts and "moe" in (layout.recompute_modules or ())
    gains_less = "so they may gain less than estimated"
    notes = {
        "loss=te needs Transformer Engine 2.19 from Megatron 0.20 on.": layout.loss == "te",
        f"With YaRN, Megatron's CUDA graphs cannot hold attention, {gains_less}.": (
            layout.cuda_graphs and has_yarn_table(recipe.model)
        ),
        f"With moe recomputed, CUDA graphs cannot hold the router, {gains_less}.": (
            layout.cuda_graphs and recomputes_moe
        ),
    }
    return present(notes)


def muon_fixes(recipe: Recipe) -> tuple[str, ...]:
    """Return the modules of fixes that a job of Megatron-LM or Bridge carries for its optimizer."""
    return ("muon_fixes",) if uses_muon(recipe) else ()


def _muon_notes(recipe: Recipe) -> list[str]:
    launch = recipe.launch
    if not uses_muon(recipe) or launch.engine == "megatron-core":  # ours has its own
        return []
    package = "pip install emerging-optimizers==0.3.0"  # train/muon_fixes.py checks the same
    if not launch.has_megatron("0.17"):
        package = f"its git tag v0.1.0 under Megatron 0.16, and from 0.17 on {package}"
    waits = not (overlaps_gradients(recipe) or recipe.cluster.gpu.is_cpu)
    notes = {
        f"Muon needs NVIDIA's emerging-optimizers: {package}.": True,
        f"With megatron={OVERLAP_SINCE}, Muon's gradients travel during the backward pass.": waits
        and recipe.layout.dp * recipe.layout.cp > 1,
    }
    return present(notes)


def model_notes(recipe: Recipe) -> list[str]:
    """Return what to know about the layers, the features and the optimizer before a launch."""
    notes = _muon_notes(recipe)
    if recipe.cluster.gpu.is_cpu:
        return notes
    notes += _feature_notes(recipe)
    if packages := [*gpu_packages(recipe).values(), *_libraries(recipe)]:
        notes.append(f"Besides Transformer Engine, the job needs {', '.join(packages)}.")
    if later := release_with_more_layouts(recipe):
        notes.append(f"With megatron={later}, this model has more layouts to choose from.")
    return notes
