"""`--cfg` and `--info`: what Hydra composed, and what planning makes of it."""

import dataclasses
import sys
from typing import Any

from configurator.cli.arguments import Arguments
from configurator.cli.compose import Loader
from configurator.cli.job_settings import JobSettings, read_job
from configurator.cli.overrides import override_of
from configurator.errors import InputError, shown
from configurator.fields import leaves, merged, nested
from configurator.files.reading import escape_interpolations, map_text
from configurator.files.recipe_file import unresolved_yaml_text
from configurator.layouts.columns import AXES
from configurator.layouts.pins import NONE_WORDS
from configurator.planning.planner import within_budget
from configurator.planning.resolving import resolve
from configurator.recipes.kernels import kernels_of


def run(arguments: Arguments) -> int:
    flags, settings, places = arguments.flags, arguments.settings, arguments.places
    package, resolves = flags.get("--package"), "--resolve" in flags
    if flags.get("--cfg") == "job":
        sys.stdout.write(_job_text(read_job(settings, places), package, resolves))
        return 0
    loader = Loader(places, settings)
    overrides = [override_of(x, sweep=False) for x in settings if not x.variable]
    with loader.hydra() as hydra:
        if "--info" in flags:
            hydra.show_info(flags["--info"], loader.config_name, overrides)
        else:
            hydra.show_cfg(loader.config_name, overrides, flags["--cfg"], package, resolves)
    return 0


def _job_text(job: JobSettings, package: str | None, resolves: bool) -> str:
    values: Any = map_text(_planned_values(job), escape_interpolations)
    if not resolves:
        printed = dict(leaves(values))
        values = merged(
            values, nested({k: x for k, x in job.values.interpolated.items() if k in printed})
        )
    if package in (None, "_global_"):
        return unresolved_yaml_text(values)
    for name in str(package).split("."):
        if not (isinstance(values, dict) and name in values):
            raise InputError(f"--package {shown(package)} is not in what --cfg job prints.")
        values = values[name]
    return unresolved_yaml_text(values).removesuffix("...\n")


def _allowed(axis: str, values: tuple[Any, ...]) -> Any:
    """Return the values that a layout key may take, in a form that Hydra reads back."""
    plain = [list(x) if isinstance(x, tuple) else x for x in values]
    return [NONE_WORDS[axis] if x is None else x for x in plain] or "auto"


def _planned_values(job: JobSettings) -> dict[str, Any]:
    """Return every key with the value that planning would use."""
    request, output = within_budget(job.request), job.output
    recipe = resolve(request)[0]
    sections = dataclasses.asdict(recipe)
    del sections["layout"]  # the axes stand for it
    sections["kernels"] = {"fp8_recipe": kernels_of(recipe).fp8_recipe}  # no key sets the others
    options = {"size": request.size_billions, "sizing": request.sizing}
    options |= {"days": request.days, "tflops": request.tflops}
    axes = {axis: _allowed(axis, request.pins.get(axis, ())) for axis in AXES}
    files = {"top": request.top, "out": output.folder and str(output.folder)}
    files |= {"overwrite": output.overwrite, "format": output.format}
    return {**sections, **options, **axes, **files}
