"""The weights that `init` names, and whether a job can start from them."""

import contextlib
from pathlib import Path

from configurator.engines import engine_for
from configurator.engines.command import RECIPE_NAME
from configurator.engines.convert_weights import HUGGING_FACE, UnusableError, find_weights
from configurator.engines.initial_weights import CONVERSION_NOTE, inexact_sources, weights_here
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
from configurator.huggingface.weight_files import (
    check_for_bridge,
    check_for_transformers,
    check_weights,
)
from configurator.recipes.init_changes import change_warnings
from configurator.recipes.schema import Recipe


def initial_weights(recipe: Recipe) -> Checkpoint | Path | None:
    """Return what our trainer starts from: a checkpoint, a Hugging Face folder, or None."""
    init = recipe.training.init
    if init is None:
        return None
    if not path_exists(init):
        raise InputError(
            f"init={shown(init, 200)}: there is no such folder. Name an earlier job's out "
            "folder, or a Hugging Face model that you have downloaded."
        )
    if found := find_checkpoint(user_path(init)):
        require_same_weights(found, recipe.model)
        return found
    with contextlib.suppress(UnusableError):  # then it is no folder of ours either
        if (other := find_weights(user_path(init))) and other.writer in ("megatron-lm", "bridge"):
            raise InputError(
                f"init={shown(init, 200)} is a checkpoint of engine={other.writer}, which our "
                f"trainer does not read. Use engine={other.writer}."
            )
    if reason := inexact_sources(recipe).get(HUGGING_FACE):
        raise InputError(f"init={shown(init, 200)} cannot be loaded: {reason}")
    return user_path(init)


def _is_loaded_by_us(recipe: Recipe) -> bool:
    """Return whether we know how `init` is read. A user's script may read anything."""
    has_own_script = not recipe.launch.runs_megatron and recipe.launch.entrypoint
    return not (has_own_script or engine_for(recipe).support(recipe).obstacles)


def _checked_for_our_trainer(recipe: Recipe, folder: Path) -> list[str]:
    if _is_planned_run(folder):
        return _checked_against_job(recipe, folder, has_run=False)
    weights = initial_weights(recipe)
    if isinstance(weights, Checkpoint):
        return change_warnings(model_differences(weights.recipe.model, recipe.model))
    return check_weights(folder, recipe.model).warnings


def _checked_for_megatron(recipe: Recipe, folder: Path) -> list[str]:
    """Check the initial weights of a Megatron-LM or Bridge job, and return warnings."""
    found = weights_here(recipe)
    if found is None:
        return _checked_against_job(recipe, folder, has_run=False)
    if found.writer == HUGGING_FACE and found.is_converted:
        return [*check_weights(found.path, recipe.model).warnings, CONVERSION_NOTE]
    if found.writer == HUGGING_FACE:
        return check_for_bridge(found.path, recipe.model)
    # A checkpoint of ours holds its recipe. Those of the other engines lie in their job's folder.
    folders = [found.path]
    if found.writer != "megatron-core":
        folders.append(found.path.parent.parent)
    for job in folders:
        if (job / RECIPE_NAME).is_file():
            return _checked_against_job(recipe, job, has_run=True)
    return [f"The shapes in {found.path} are checked only when the job starts."]


def _checked_against_job(recipe: Recipe, job: Path, *, has_run: bool) -> list[str]:
    earlier = read_recipe(job)
    require_same_weights(Checkpoint(job, earlier, Progress()), recipe.model)
    warnings = change_warnings(model_differences(earlier.model, recipe.model))
    waiting = f"init={shown(str(job), 200)} holds no checkpoint yet. Run that job first."
    return warnings if has_run else [waiting, *warnings]


def _is_planned_run(folder: Path) -> bool:
    """Return whether the folder is a job that has not saved a checkpoint yet."""
    is_job = (folder / RECIPE_NAME).is_file() and not (folder / "config.json").exists()
    return is_job and find_weights(folder) is None


def require_loadable(recipe: Recipe) -> list[str]:
    """Raise InputError if the job could not load `init`. Otherwise return warnings.

    Weights that are not on this machine may come later.
    """
    init = recipe.training.init
    if init is None or "://" in init or not _is_loaded_by_us(recipe):
        return []
    if not path_exists(init):
        warnings = [f"init={shown(init, 200)} is not on this machine, so it was not checked."]
        if recipe.launch.runs_megatron and (reason := inexact_sources(recipe).get(HUGGING_FACE)):
            warnings.append(f"The job will refuse Hugging Face weights: {reason}")
        return warnings
    folder = user_path(init)
    try:
        if recipe.launch.engine == "megatron-core":
            return _checked_for_our_trainer(recipe, folder)
        if recipe.launch.runs_megatron:
            return _checked_for_megatron(recipe, folder)
        check_for_transformers(folder, recipe.model)
    except OSError as error:
        raise InputError(f"init={shown(init, 200)} cannot be read: {error.strerror}.") from None
    except UnusableError as error:
        raise InputError(str(error)) from None
    return []


def init_warnings(recipe: Recipe) -> list[str]:
    """Return the warnings of `require_loadable`. Its refusals are reported elsewhere."""
    with contextlib.suppress(InputError):
        return require_loadable(recipe)
    return []
