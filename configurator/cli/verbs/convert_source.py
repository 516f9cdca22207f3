"""Which engine wrote the checkpoint that is to be converted, and with which recipe."""

from pathlib import Path

from configurator.engines.convert_weights import HUGGING_FACE, Found, UnusableError, find_weights
from configurator.errors import InputError, shown
from configurator.files.checkpoint_folders import (
    DEFAULT_FOLDER,
    EXAMPLES_POINTER_FILE,
    Checkpoint,
    Progress,
    find_checkpoint,
)
from configurator.files.manifest import RECIPE_NAME
from configurator.files.reading import path_exists, user_path
from configurator.files.recipe_file import read_recipe

_OF_EXAMPLES = (
    "holds checkpoints of DeepSpeed or Lightning, whose model is transformers' own. Gather the "
    "weights with DeepSpeed's zero_to_fp32.py or with python -m "
    "lightning.pytorch.utilities.consolidate_checkpoint, load them into the model, and call its "
    "save_pretrained."
)


def checkpoint_to_convert(given: str, recipe_file: Path | None) -> Checkpoint:
    """Find the latest checkpoint of our trainer or of Megatron-LM, or say what else is there."""
    if not path_exists(given):
        raise InputError(
            f"checkpoint={shown(given, 200)}: there is no such folder. Name a run's out, or a "
            "step-N folder in it."
        )
    path = user_path(given)
    parents = (path / DEFAULT_FOLDER, path, path.absolute().parent)
    if any((x / EXAMPLES_POINTER_FILE).is_file() for x in parents):
        raise InputError(f"{path} {_OF_EXAMPLES}")
    if found := find_checkpoint(path):
        if recipe_file:
            raise InputError(f"{found.folder} has a recipe of its own. Leave recipe= out.")
        return found
    try:
        weights = find_weights(path)
    except UnusableError as error:
        raise InputError(str(error)) from None
    if weights is None:
        raise InputError(f"{path} {_what_it_is(path)}")
    if weights.writer == HUGGING_FACE:
        raise InputError(f"{path} is a Hugging Face folder already. To train from it, use model=.")
    if found := find_checkpoint(weights.path):  # in the folder that the job's recipe names
        return found
    beside = (x / RECIPE_NAME for x in (path, *weights.path.resolve().parents[:2]))
    return _of_megatron(weights, recipe_file or next(filter(Path.is_file, beside), None))


def _of_megatron(weights: Found, recipe_file: Path | None) -> Checkpoint:
    folder, recipe = weights.path, read_recipe(recipe_file) if recipe_file else None
    if "bridge" in (weights.writer, recipe and recipe.launch.engine):
        raise InputError(
            f"{folder} is a checkpoint of Megatron Bridge, which converts its own. In a clone of "
            "it, run scripts/conversion/convert.sh export, or for LoRA "
            "examples/conversion/adapter/export_adapter.py."
        )
    if not (folder / ".metadata").is_file():
        raise InputError(
            f"{folder} is unfinished, or not in Megatron's torch_dist format. Name an earlier "
            "iter_N, or have Megatron-LM save it again with --ckpt-format torch_dist."
        )
    if recipe is None or recipe.launch.engine != "megatron-lm":
        raise InputError(
            f"{folder} is a checkpoint of Megatron-LM, and the recipe of its job was not found. "
            f"Add recipe=JOB/{RECIPE_NAME}. For a script of your own, configure export "
            "recipe=SCRIPT out=JOB writes one."
        )
    if recipe.layout.zero > 1:
        raise InputError(
            f"{folder} was saved by Megatron's FSDP (zero={recipe.layout.zero}), under other "
            "names. Only jobs with zero=0 or 1 are converted."
        )
    number = folder.absolute().name.removeprefix("iter_")
    return Checkpoint(folder, recipe, Progress(step=int(number) if number.isdecimal() else 0))


def _what_it_is(path: Path) -> str:
    marks = ("zero_to_fp32.py", "*.ckpt", "*_model_states.pt")  # of a user's own script
    if path.suffix == ".ckpt" or any(any(path.glob(mark)) for mark in marks):
        return _OF_EXAMPLES
    if (path / RECIPE_NAME).is_file():
        return (
            "holds no checkpoint yet. Run the job first; configure train with steps=0 saves "
            "its initial weights."
        )
    return "holds no checkpoint. Name a run's out, or a step-N folder in it."
