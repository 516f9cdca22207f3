"""The weights that `init` names, and whether a job can start from them."""

import contextlib
from pathlib import Path

from configurator.engines import engine_for
from configurator.engines.command import RECIPE_NAME
from configurator.errors import InputError, shown
from configurator.files.checkpoint_folders import (
    Checkpoint,
    Progress,
    find_checkpoint,
    model_differences,
    require_same_weights,
)
from configurator.files.reading import path_exists, user_path
from configurator.files.recipe_file import read_recipe
from configurator.huggingface.weight_files import check_for_transformers, check_weights
from configurator.megatron.support import exact_release_hints
from configurator.recipes.init_changes import change_warnings
from configurator.recipes.schema import Recipe


def initial_weights(recipe: Recipe) -> Checkpoint | Path | None:
    """Find what our trainer starts from: a checkpoint, a Hugging Face folder, or None (random)."""
    init = recipe.training.init
    if init is None:
        return None
    if not path_exists(init):
        raise InputError(
            f"init={shown(init, 200)}: there is no such folder. Name an earlier out, or a "
            "Hugging Face model that you have downloaded."
        )
    if found := find_checkpoint(user_path(init)):
        require_same_weights(found, recipe.model)
        return found
    if reason := _why_inexact(recipe):
        raise InputError(f"init={shown(init, 200)} cannot be loaded: {reason}")
    return user_path(init)


def _why_inexact(recipe: Recipe) -> str | None:
    """Return why weights from elsewhere would compute something else under the recipe's engine."""
    if not (substitutions := engine_for(recipe).support(recipe).substitutions):
        return None
    change = substitutions[0]
    reason = f"this engine trains with {change}, so those weights would compute something else."
    return " ".join([reason, *exact_release_hints(recipe)])


def _is_loaded_by_us(recipe: Recipe) -> bool:
    """Return whether our trainer or an example reads `init`. A user's script may read anything."""
    has_own_script = not recipe.launch.runs_megatron and recipe.launch.entrypoint
    return not (has_own_script or engine_for(recipe).support(recipe).obstacles)


def _is_planned_run(folder: Path) -> bool:
    """Whether it is a job that has saved nothing yet, as when two stages are planned together."""
    is_job = (folder / RECIPE_NAME).is_file() and not (folder / "config.json").exists()
    return is_job and find_checkpoint(folder) is None


def require_loadable(recipe: Recipe) -> None:
    """Raise what the job would raise about `init`. Weights that are not here may come later."""
    init = recipe.training.init
    if init is None or not path_exists(init) or not _is_loaded_by_us(recipe):
        return
    folder = user_path(init)
    try:
        if not recipe.launch.runs_megatron:
            check_for_transformers(folder, recipe.model)
        elif _is_planned_run(folder):
            require_same_weights(Checkpoint(folder, read_recipe(folder), Progress()), recipe.model)
        elif isinstance(initial_weights(recipe), Path):
            check_weights(folder, recipe.model)
    except OSError as error:
        raise InputError(f"init={shown(init, 200)} cannot be read: {error.strerror}.") from None


def init_warnings(recipe: Recipe) -> list[str]:
    """Say where `require_loadable` had no weights to check, and what is not taken from them."""
    init = recipe.training.init
    if init is None or "://" in init or not _is_loaded_by_us(recipe):
        return []
    if not path_exists(init):
        warnings = [f"init={shown(init, 200)} is not on this machine, so it was not checked."]
        if recipe.launch.runs_megatron and (reason := _why_inexact(recipe)):
            warnings.append(f"The job will refuse Hugging Face weights: {reason}")
        return warnings
    with contextlib.suppress(InputError, OSError):  # `require_loadable` reports those
        if _is_planned_run(user_path(init)):
            return [f"init={shown(init, 200)} holds no checkpoint yet. Run that job first."]
        weights = initial_weights(recipe) if recipe.launch.runs_megatron else None
        if isinstance(weights, Checkpoint):
            return change_warnings(model_differences(weights.recipe.model, recipe.model))
        if weights:
            return check_weights(weights, recipe.model).warnings
    return []
