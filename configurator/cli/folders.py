"""Names for the folders that we write, and finding them again."""

import os
import re
from pathlib import Path

from configurator.files.manifest import MANIFEST_NAME, RECIPE_NAME, REQUEST_NAME, TUNER_LOCK_NAME
from configurator.files.reading import user_path
from configurator.recipes.schema import Recipe

DEFAULT_PARENT = Path("generated")
SUMMARY_NAME = "summary.csv"  # of a sweep, whose jobs lie beside it


def folder_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text).strip("._-")[:60] or "job"


def default_folder(recipe: Recipe) -> Path:
    model, gpu = folder_name(recipe.model.name), folder_name(recipe.cluster.gpu.name)
    # A branch must not replace the job of its trunk.
    branch = f"-from-{recipe.training.first_step}" if recipe.training.branch else ""
    return DEFAULT_PARENT / f"{model}-{recipe.cluster.gpus}x{gpu}{branch}"


def job_folders(name: str) -> list[str]:
    """Return `name`, or the job folders below it if it is a folder that holds no recipe."""
    found = []
    for folder, subfolders, files in os.walk(user_path(name)):
        is_job = RECIPE_NAME in files and not {MANIFEST_NAME, REQUEST_NAME}.isdisjoint(files)
        if RECIPE_NAME in files and Path(folder) == user_path(name):
            break
        if is_job:
            found.append(str(Path(folder)))
        # A sweep's jobs may lie in the folder of a job. A tuner's trials are no jobs.
        if (is_job and SUMMARY_NAME not in files) or TUNER_LOCK_NAME in files:
            subfolders.clear()
        subfolders[:] = sorted(x for x in subfolders if x[0] != "." and x != DEFAULT_PARENT.name)
    return found or [name]


def claim_name(stem: str, taken: set[str]) -> str:
    """Return a free name and add it to `taken`: `stem`, or else stem_2, stem_3 and so on.

    Case is ignored, as some file systems ignore it.
    """
    name, number = stem, 1
    while name.lower() in taken:
        number += 1
        name = f"{stem}_{number}"
    taken.add(name.lower())
    return name
