"""What a job of Megatron-LM or Megatron-Bridge carries in order to start from `init`."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from configurator.engines import convert_weights, engine_for
from configurator.engines.command import JOB_FOLDER, RECIPE_NAME, Command, Under
from configurator.engines.convert_weights import Found
from configurator.engines.megatron_data import checkpoint_folder
from configurator.engines.shipped_fixes import FIXES_FOLDER, shipped_modules
from configurator.errors import InputError
from configurator.files.reading import path_exists, user_path
from configurator.megatron.settings import megatron_config
from configurator.megatron.support import exact_release_hints
from configurator.recipes.schema import Recipe

SCRIPT, SETTINGS_FILE = "convert_weights.py", "convert_weights.json"
WEIGHTS = Under("JOB_WEIGHTS", "")  # the folder that the script finds or makes
CONVERSION_NOTE = (
    "The first start converts these weights, which needs llm-configurator with its train extra. "
    f"To keep the GPUs from waiting, run the job's {SCRIPT} beforehand."
)
_ENGINES = ("megatron-core", "megatron-lm", "bridge")


def _has_trained_weights(recipe: Recipe) -> bool:
    """Return whether the job loads weights: from `init`, or from a variable set at launch."""
    return bool(recipe.training.init or recipe.training.is_on_chats)


def starts_from_weights(recipe: Recipe) -> bool:
    """Return whether the job needs `WEIGHTS`. A branch loads its trunk's, except under LoRA."""
    training = recipe.training
    return _has_trained_weights(recipe) and (not training.branch or training.mode == "lora")


def init_fixes(recipe: Recipe) -> tuple[str, ...]:
    """Return the modules of fixes that a job needs to load weights, for `fixes_files`."""
    return ("init_fixes",) if _has_trained_weights(recipe) else ()


def inexact_sources(recipe: Recipe) -> dict[str, str]:
    """Return, by checkpoint writer, why its weights would compute differently in this engine."""
    own, reasons = engine_for(recipe).support(recipe).substitutions, {}
    theirs: dict[str, tuple[str, ...]] = {convert_weights.HUGGING_FACE: ()}
    for engine in _ENGINES if own else ():
        there = replace(recipe, launch=replace(recipe.launch, engine=engine))
        theirs[engine] = engine_for(there).support(there).substitutions
    for writer, shared in theirs.items():
        if change := next((x for x in own if x not in shared), None):
            reason = f"this engine trains with {change}, so they would compute something else."
            reasons[writer] = " ".join([reason, *exact_release_hints(recipe)])
    return reasons


def _script_settings(recipe: Recipe) -> dict[str, Any]:
    """Return what the script has to know about the job."""
    training, folder = recipe.training, checkpoint_folder(recipe)
    return {
        "init": training.init,
        "engine": recipe.launch.engine,
        "format": megatron_config(recipe)["ckpt_format"],
        "adapters": training.mode == "lora",
        "branch": training.branch,
        "checkpoints": None if isinstance(folder, Under) else folder,
        "checkpoints_beside": folder.name if isinstance(folder, Under) else None,
        "cache": training.data_cache,
        "inexact": inexact_sources(recipe),
        "model": asdict(recipe.model),
    }


def with_initial_weights(command: Command, recipe: Recipe) -> Command:
    """Add what `init_fixes` need, and the step that sets `WEIGHTS` before the ranks start."""
    files, lookups = dict(command.files), dict(command.lookups)
    if _has_trained_weights(recipe):
        files |= shipped_modules("checkpoint_keys")
        files[f"{FIXES_FOLDER}/vocab_size.txt"] = f"{recipe.model.vocab}\n"
    if starts_from_weights(recipe):
        files[SCRIPT] = Path(convert_weights.__file__).read_text(encoding="utf-8")
        files[SETTINGS_FILE] = json.dumps(_script_settings(recipe), indent=2) + "\n"
        named = [recipe.training.init] if recipe.training.init else []
        lookups[WEIGHTS.variable] = ["python3", Under(JOB_FOLDER, SCRIPT), *named]
    return replace(command, files=files, lookups=lookups)


def weights_here(recipe: Recipe) -> Found | None:
    """Return the weights that the job would start from. Raises InputError if it could not.

    None if there is nothing yet: `init` is not on this machine, or is a job that has not saved.
    """
    init = recipe.training.init
    if init is None or not path_exists(init):
        return None
    path = user_path(init)
    try:
        if (path / RECIPE_NAME).is_file() and not convert_weights.find_weights(path):
            return None
        return convert_weights.usable_weights(init, _script_settings(recipe))
    except convert_weights.UnusableError as error:
        raise InputError(str(error)) from None
