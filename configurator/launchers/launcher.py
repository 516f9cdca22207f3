"""What every launcher provides, and what several of them need."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from configurator.engines import command_of
from configurator.errors import shown
from configurator.files.manifest import Content
from configurator.recipes.schema import Recipe


class Launcher(NamedTuple):
    refusals: Callable[[Recipe], Sequence[str]]  # asked before there is a layout; no full stops
    files: Callable[[Recipe, Sequence[str]], dict[str, Content]]  # given the header's comments
    hint: Callable[[Recipe, str], str]  # what to type next, given the folder
    settings: tuple[str, ...]  # the site's settings that it reads
    warnings: Callable[[Recipe], Sequence[str]] = lambda _: ()  # whole sentences


def job_name(recipe: Recipe) -> str:
    """Return `job_name`, or by default a DNS label of up to 40 characters."""
    cluster = recipe.cluster
    words = re.findall(
        "[a-z0-9]+", f"{recipe.model.name[:20]} {cluster.gpus}x{cluster.gpu.name}".lower()
    )
    if not words[0][0].isalpha():
        words.insert(0, "job")
    return recipe.launch.job_name or "-".join(words)[:40].rstrip("-")


def missing_settings(recipe: Recipe, needed: Mapping[str, str]) -> list[str]:
    """Return one refusal that names every unset key. `needed` says what each key takes."""
    missing = [f"{key}=<{what}>" for key, what in needed.items() if not getattr(recipe.launch, key)]
    return [f"launcher={recipe.launch.launcher} needs {', '.join(missing)}"] if missing else []


def checkout_hint(recipe: Recipe) -> str:
    """Return the variables to set before a command, where the recipe names no checkout."""
    variables = () if recipe.launch.megatron_path else command_of(recipe).folders
    return "".join(f"{variable}=<checkout> " for variable in variables)


def s3_warnings(recipe: Recipe) -> list[str]:
    """Warn of each s3:// path, which only the SageMaker launcher copies."""
    training = recipe.training
    paths: dict[str, Sequence[str | None]] = {
        "data": [source.path for source in training.data],
        "tokenizer": [training.tokenizer],
        "init": [training.init],
        "branch": [training.branch],
        "checkpoints": [training.checkpoints.folder],
        "megatron_path": [recipe.launch.megatron_path],
    }
    in_s3 = {key: x for key, values in paths.items() for x in values if x and x.startswith("s3://")}
    return [
        f"{key}={shown(uri)} is passed on as a path: only launcher=sagemaker copies to and from "
        "S3. Plan again with a path that the nodes have."
        for key, uri in in_s3.items()
    ]
