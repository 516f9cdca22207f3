"""Finds our trainer's checkpoint folders, and reads their recipe and progress."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from configurator.errors import InputError, named_in
from configurator.fields import Checked, from_mapping, leaves
from configurator.files.reading import read_json, take_format
from configurator.files.recipe_file import read_recipe, recipe_text
from configurator.recipes.init_changes import Changes, forbidden_changes
from configurator.recipes.limits import StepsOrZero
from configurator.recipes.schema import Model, Recipe

FORMAT = 2
PROGRESS_FILE = "checkpoint.json"
DEFAULT_FOLDER = "checkpoints"
# In a run's `out`, where its checkpoints went if that is somewhere else.
POINTER_FILE = "checkpoints.txt"
EXAMPLES_POINTER_FILE = "latest.json"  # among the checkpoints of the example scripts
# These change neither the weights' meaning nor what the model computes from them.
FREE_MODEL_FIELDS = ("name", "family", "padded_vocab", "dropout", "attention_dropout", "init_std")
# With another of these, our trainer goes on from a checkpoint only if it is named by resume=.
FIXED_IN_A_RUN = ("data", "init", "seed", "mode", "branch")


@dataclass(frozen=True, kw_only=True)
class LossScale(Checked):
    scale: float
    growth_tracker: int
    hysteresis_tracker: int


@dataclass(frozen=True, kw_only=True)
class Progress(Checked):
    step: StepsOrZero = 0
    samples: int = 0  # the position in the data
    # These fall behind `step` when fp16 skips one, and when a resume starts them afresh.
    optimizer_steps: StepsOrZero = 0
    schedule_steps: StepsOrZero = 0
    loss_scale: LossScale | None = None


class Checkpoint(NamedTuple):
    folder: Path
    recipe: Recipe
    progress: Progress


def folder_of_step(parent: Path, step: int) -> Path:
    return parent / f"step-{step:07}"


def saved_steps(parent: Path) -> dict[int, Path]:
    """Return the complete checkpoints in a folder, by step. Only those have a step's name."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in parent.glob("step-*"))
    return {int(match[1]): parent / match[0] for match in matches if match}


def find_checkpoint(path: Path) -> Checkpoint | None:
    """Return the checkpoint at `path`, or the latest one in that folder or run, or None."""
    if (path / PROGRESS_FILE).is_file():
        return _read(path)
    parents = [path, path / DEFAULT_FOLDER]
    if (path / POINTER_FILE).is_file():
        parents.insert(0, Path((path / POINTER_FILE).read_text(encoding="utf-8").rstrip("\n")))
    steps = next(filter(None, map(saved_steps, parents)), None)
    return _read(steps[max(steps)]) if steps else None


def _read(folder: Path) -> Checkpoint:
    values = read_json(folder / PROGRESS_FILE)
    take_format(values, folder / PROGRESS_FILE, "checkpoint", FORMAT)
    with named_in(folder / PROGRESS_FILE):
        progress = from_mapping(Progress, values)
    return Checkpoint(folder, read_recipe(folder), progress)


def may_be_shifted(checkpoint: Checkpoint) -> bool:
    """Tell whether Megatron's `fully_reshardable` form wrote the optimizer's state."""
    is_format_1 = read_json(checkpoint.folder / PROGRESS_FILE)["format"] == 1
    return is_format_1 and checkpoint.recipe.layout.zero > 0


def describe(folder: Path, recipe: Recipe, progress: Progress) -> None:
    """Write a checkpoint's recipe and progress files into its folder."""
    (folder / "recipe.yaml").write_text(recipe_text(recipe), encoding="utf-8")
    text = json.dumps({"format": FORMAT, **asdict(progress)}, indent=2)
    (folder / PROGRESS_FILE).write_text(text + "\n", encoding="utf-8")


def model_fields(model: Model, other: Model) -> dict[str, Any]:
    """Return a model's values under dotted keys that line up with those of `other`.

    A section that either model lacks stays one value, and so does the RoPE scaling.
    """
    values = asdict(model)
    whole = [x for x in values if x == "rope_scaling" or None in (values[x], getattr(other, x))]
    return dict(leaves(values | dict.fromkeys(whole))) | {x: values[x] for x in whole}


def model_differences(saved: Model, model: Model) -> dict[str, tuple[object, object]]:
    """Return the fields that make `saved` another model than `model`, each with both values."""
    free = {*FREE_MODEL_FIELDS, "mamba.chunk"}
    if model.position != "learned":
        free.add("max_positions")
    if "none" not in (saved.router.selection_bias, model.router.selection_bias):
        free.add("router.selection_bias")  # it only says how the bias is counted
    before, now = model_fields(saved, model), model_fields(model, saved)
    return {x: (before[x], now[x]) for x in now if x not in free and before[x] != now[x]}


def require_same_model(checkpoint: Checkpoint, model: Model) -> None:
    """Raise unless a run of `model` can resume from the checkpoint."""
    changes = model_differences(checkpoint.recipe.model, model)
    if changes and not forbidden_changes(changes, model):
        advice = "To start a new run from its weights, name it as init=, with another out."
        raise _another_model(checkpoint, changes, advice)
    require_same_weights(checkpoint, model)


def require_same_weights(checkpoint: Checkpoint, model: Model) -> None:
    """Raise unless a new run of `model` can start from the checkpoint's weights."""
    if changes := forbidden_changes(model_differences(checkpoint.recipe.model, model), model):
        advice = "Use the recipe that it was trained with, or another folder."
        raise _another_model(checkpoint, changes, advice)


def _another_model(checkpoint: Checkpoint, changes: Changes, advice: str) -> InputError:
    listed = [f"model.{name} is {was} there and {now} here" for name, (was, now) in changes.items()]
    return InputError(
        f"{checkpoint.folder} is a checkpoint of another model: {'; '.join(listed[:4])}. {advice}"
    )
