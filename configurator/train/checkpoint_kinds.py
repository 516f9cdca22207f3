"""Which engine wrote the checkpoint that is to be converted, and with which recipe."""

from pathlib import Path

from configurator.errors import InputError, shown
from configurator.files.checkpoint_folders import (
    DEFAULT_FOLDER,
    EXAMPLES_POINTER_FILE,
    Checkpoint,
    Progress,
    find_checkpoint,
)
from configurator.files.manifest import RECIPE_NAME
from configurator.files.reading import path_exists, read_text, user_path
from configurator.files.recipe_file import read_recipe

INDEX_FILE = ".metadata"  # of torch's distributed checkpoints
LATEST_FILE = "latest_checkpointed_iteration.txt"  # Megatron-LM's and Bridge's


def checkpoint_to_convert(given: str, recipe_file: Path | None) -> Checkpoint:
    """Find the latest checkpoint of our trainer or of Megatron-LM, or say what else is there."""
    if not path_exists(given):
        raise InputError(
            f"checkpoint={shown(given, 200)}: there is no such folder. Name a run's out, or a "
            "step-N folder in it."
        )
    path = user_path(given)
    if found := find_checkpoint(path):
        if recipe_file:
            raise InputError(f"{found.folder} has a recipe of its own. Leave recipe= out.")
        return found
    parents = [path, *sorted(path.glob(f"{DEFAULT_FOLDER}*"))]  # synthetic data has its own
    if folder := next(filter(None, map(latest_iteration, parents)), None):
        return _of_megatron(folder, recipe_file)
    raise InputError(f"{path} {_what_it_is(path, parents)}")


def latest_iteration(path: Path) -> Path | None:
    """Return `path` if it is one of Megatron's checkpoints, or the one in it that would resume."""
    if (path / LATEST_FILE).is_file():
        latest = read_text(path / LATEST_FILE).strip()
        return path / (latest if latest == "release" else f"iter_{latest:0>7}")
    return path if path.absolute().name.startswith("iter_") and path.is_dir() else None


def _of_megatron(folder: Path, recipe_file: Path | None) -> Checkpoint:
    beside = (parent / RECIPE_NAME for parent in folder.resolve().parents[:2])
    recipe_file = recipe_file or next(filter(Path.is_file, beside), None)
    recipe = read_recipe(recipe_file) if recipe_file else None
    if (folder / "run_config.yaml").is_file() or (recipe and recipe.launch.engine == "bridge"):
        raise InputError(
            f"{folder} is a checkpoint of Megatron Bridge, which converts its own. In a clone of "
            "it, run scripts/conversion/convert.sh export, or for LoRA "
            "examples/conversion/adapter/export_adapter.py."
        )
    if not (folder / INDEX_FILE).is_file():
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


def _what_it_is(path: Path, parents: list[Path]) -> str:
    marks = (EXAMPLES_POINTER_FILE, "zero_to_fp32.py", "*.ckpt", "*_model_states.pt")
    if path.suffix == ".ckpt" or any(any(x.glob(mark)) for x in parents for mark in marks):
        return (
            "holds checkpoints of DeepSpeed or Lightning, whose weights have transformers' names "
            "already. Gather them with DeepSpeed's zero_to_fp32.py or with "
            "python -m lightning.pytorch.utilities.consolidate_checkpoint, load them into the "
            "model, and call its save_pretrained."
        )
    if (path / RECIPE_NAME).is_file():
        return (
            "holds no checkpoint yet. Run the job first; configure train with steps=0 saves "
            "its initial weights. If it saves elsewhere, name that folder."
        )
    if (path / "config.json").is_file():
        return "is a Hugging Face folder already. To train from it, plan with init= or model=."
    return "holds no checkpoint. Name a run's out, or a step-N folder in it."
