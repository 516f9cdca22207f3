"""Launchers turn a `Command` into the files of a job."""

import importlib
from collections.abc import Sequence

from configurator.engines import engine_for
from configurator.engines.command import Support
from configurator.errors import InputError
from configurator.fields import stored_fields
from configurator.files.manifest import Content
from configurator.launchers.launcher import Launcher
from configurator.recipes.kernels import kernel_warnings
from configurator.recipes.schema import Launch, Recipe
from configurator.secrets import secret_refusals

_FOR_EVERY_LAUNCHER = (*stored_fields(Launch()), "entrypoint")


def _launcher_for(recipe: Recipe) -> Launcher:
    """Return the recipe's launcher. Its module is imported only now, to keep start-up quick."""
    launcher: Launcher = importlib.import_module(f"{__name__}.{recipe.launch.launcher}").LAUNCHER
    return launcher


def _free_text(launch: Launch) -> dict[str, Sequence[str]]:
    return {
        "extra_args": launch.extra_args,
        "sbatch_args": launch.sbatch_args,
        "image": [launch.image or ""],
        **{f"env.{name}": [f"{name}={value}"] for name, value in launch.env.items()},
    }


def refusals_of(recipe: Recipe) -> list[str]:
    """Return why the recipe's engine or launcher cannot run it under any layout."""
    if secrets := secret_refusals(_free_text(recipe.launch)):
        return secrets  # alone, since the others quote values
    refusals = [*engine_for(recipe).refusals(recipe), *_launcher_for(recipe).refusals(recipe)]
    if "NODE_RANK" in recipe.launch.env and recipe.cluster.nodes > 1:
        refusals.append("env.NODE_RANK would give every node the same number. Leave it out")
    return refusals


def require_expressible(recipe: Recipe) -> None:
    if refusals := refusals_of(recipe):
        raise InputError("\n".join(f"{refusal}." for refusal in refusals))


def launcher_warnings(recipe: Recipe) -> list[str]:
    launcher = _launcher_for(recipe)
    warnings, read = [*launcher.warnings(recipe)], (*_FOR_EVERY_LAUNCHER, *launcher.settings)
    if unused := [key for key in stored_fields(recipe.launch) if key not in read]:
        warnings.append(f"launcher={recipe.launch.launcher} does not use {', '.join(unused)}.")
    return warnings


def support_of(recipe: Recipe) -> Support:
    """Return the engine's support, with the launcher's warnings if there is anything to launch."""
    support = engine_for(recipe).support(recipe)
    if support.obstacles:
        return support
    warnings = (*support.warnings, *kernel_warnings(recipe), *launcher_warnings(recipe))
    return support._replace(warnings=warnings)


def launch_files(recipe: Recipe, comments: Sequence[str]) -> dict[str, Content]:
    return _launcher_for(recipe).files(recipe, comments)


def launch_hint(recipe: Recipe, folder_text: str) -> str:
    return _launcher_for(recipe).hint(recipe, folder_text)
