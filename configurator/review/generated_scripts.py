"""Launch files that we wrote ourselves, and the recipe beside them."""

import re
from dataclasses import replace
from pathlib import Path

from configurator.engines.command import JOB_FOLDER, RECIPE_NAME
from configurator.errors import InputError
from configurator.files.reading import path_exists, read_text
from configurator.files.recipe_file import read_recipe
from configurator.launchers import launch_files, refusals_of, support_of
from configurator.launchers.release_check import VERSION_VARIABLE
from configurator.recipes.schema import Recipe
from configurator.review.launch_text import statements
from configurator.shell.launch_line import Launched, Unresolved, Word

# The second is for a file whose header was deleted.
_MARKS = (b"\n# Made by: configure", b'\nJOB_DIR=$(CDPATH="" cd -- ')
_HEADER_BYTES = 2**16


def is_ours(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            head = file.read(_HEADER_BYTES)
    except OSError:
        return False
    return head.startswith(b"#!") and any(mark in head for mark in _MARKS)


def own_release(path: Path) -> str | None:
    """Return the release that a launch file of ours is written for, if it says."""
    found = re.search(rf"\$\{{{VERSION_VARIABLE}:-([0-9.]+)\}}", read_text(path))
    return found[1] if found else None


def without_own_folder(launched: Launched, path: Path) -> Launched:
    """Make paths in the script's own folder relative, so that they follow the next script."""
    folders = {str(path.parent), str(path.parent.absolute()), str(path.parent.resolve())}
    names = ("checkpoints", "checkpoints-synthetic", "synthetic", "synthetic/corpus")
    beside: dict[Word, Word] = {
        f"{folder}/{name}": Unresolved(f"${JOB_FOLDER}/{name}", (JOB_FOLDER,))
        for folder in folders
        for name in names
    }
    return replace(launched, words=tuple(beside.get(word, word) for word in launched.words))


def recipe_beside(path: Path) -> Recipe | None:
    file = path.with_name(RECIPE_NAME)
    return read_recipe(file) if path_exists(str(file)) else None


def is_made_from(path: Path, recipe: Recipe) -> bool:
    """Return whether the recipe generates this file, apart from its comments and name."""
    if refusals_of(recipe) or support_of(recipe).obstacles:
        return False
    texts = (text for text in launch_files(recipe, ()).values() if isinstance(text, str))
    return statements(read_text(path)) in map(statements, texts)


def recipe_behind(path: Path) -> tuple[Recipe, tuple[str, ...]]:
    """Return the recipe that a launch file without Megatron's flags runs, and notes on it."""
    recipe = recipe_beside(path)
    if recipe is None:
        raise InputError(f"{path}: is a launch script that needs its {RECIPE_NAME} beside it.")
    note = f"{path.name} differs from what its {RECIPE_NAME} leads to. This is about the recipe."
    return recipe, () if is_made_from(path, recipe) else (note,)
