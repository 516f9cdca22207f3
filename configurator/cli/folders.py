"""Names for the folders that we write."""

import re
from pathlib import Path

from configurator.recipes.schema import Recipe

DEFAULT_PARENT = Path("generated")


def folder_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text).strip("._-")[:60] or "job"


def default_folder(recipe: Recipe) -> Path:
    model, gpu = folder_name(recipe.model.name), folder_name(recipe.cluster.gpu.name)
    return DEFAULT_PARENT / f"{model}-{recipe.cluster.gpus}x{gpu}"


def claim_name(stem: str, taken: set[str]) -> str:
    """`stem`, or else stem_2, stem_3 and so on. Some file systems do not tell cases apart."""
    name, number = stem, 1
    while name.lower() in taken:
        number += 1
        name = f"{stem}_{number}"
    taken.add(name.lower())
    return name
