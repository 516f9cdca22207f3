"""Recipes for tests of the cost model and the search."""

from dataclasses import replace

from configurator import modify_cfg, why_illegal
from configurator.cost.calibration import shipped_calibration
from configurator.cost.estimate import estimate
from configurator.fields import patched
from configurator.recipes.catalog import PRESET_FAMILIES
from configurator.recipes.hardware import cluster_of
from configurator.recipes.schema import Layout


def recipe_for(preset, gpus, gpu="h100", cluster=(), model=(), engine="megatron-lm", **training):
    base = PRESET_FAMILIES[preset].pretrain_recipe(preset, gpu=gpu)
    positions = max(base.model.max_positions, training.get("seq", 0))
    return replace(
        base,
        model=replace(base.model, max_positions=positions, **dict(model)),
        training=replace(base.training, **training),
        cluster=cluster_of(gpu, gpus=gpus, **dict(cluster)),
        layout=Layout(dp=gpus),
        launch=replace(base.launch, engine=engine),  # the default here has every ZeRO stage
    )


def cpu_recipe(preset, ranks, model, training):
    """For our own trainer. `training` may be nested."""
    base = recipe_for(preset, ranks, "cpu", {"gpus_per_node": ranks}, model, "megatron-core")
    return replace(base, training=patched(base.training, training, "training"))


def estimate_of(base, **layout):
    recipe = modify_cfg(base, **layout)
    assert recipe is not None, why_illegal(base, **layout)
    return estimate([recipe], shipped_calibration())[0]
