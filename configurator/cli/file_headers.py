"""The comments at the top of our files: what a file is, and the command that makes it again."""

import re
from collections.abc import Iterable, Sequence

from configurator.cli.arguments import Arguments, ConfigPlaces, Setting, parse_arguments
from configurator.cli.job_settings import JobSettings
from configurator.cli.output import OUTPUT_KEYS
from configurator.engines import axes_for
from configurator.engines.command import RECIPE_NAME, Support, support_notes
from configurator.files.reading import escape_interpolations
from configurator.files.request_file import StoredRequest
from configurator.launchers.shell import quoted
from configurator.layouts.columns import AXES
from configurator.layouts.pins import pin_text
from configurator.planning.ranking import Candidate
from configurator.recipes.schema import Recipe
from configurator.report.plan_text import describe_model
from configurator.report.tables import figure

_NOT_SHOWN = tuple(key for key in OUTPUT_KEYS if key != "price")  # a page shows costs
MEASURED = "Measured best of"
# The lines of a recipe's header that are ours. Others are the user's.
OWN_HEADER = re.compile(
    f"# (Made by: |Predicted: |{MEASURED} |Substitution: |Plan only: "
    r"|[^:]*: \S+ parameters.*, hidden \d+, )"
)


def header(recipe: Recipe, support: Support, made_by: str) -> list[str]:
    caveats = support_notes(support._replace(warnings=()))
    return [describe_model(recipe), f"Made by: {made_by}", *caveats]


def recipe_header(candidate: Candidate, comments: Sequence[str]) -> list[str]:
    """Return the recipe's header: the launch files' `comments`, and the prediction."""
    memory = f"{candidate.peak_memory_gib:.1f} of {candidate.recipe.cluster.rank_memory_gib:.1f}"
    prediction = (
        f"Predicted: {figure(candidate.step_seconds)} s a step, {memory} GiB a GPU, "
        f"{candidate.mfu:.0%} MFU, {figure(candidate.days)} days, with {candidate.name}"
    )
    return [*comments[:2], prediction, *comments[2:]]


def request_command(request: StoredRequest) -> str:
    arguments = parse_arguments(request.arguments)
    return typed_command(arguments, left_out=OUTPUT_KEYS)


def export_command(settings: Sequence[Setting]) -> str:
    """Return the command that writes a folder's launch files again, from within that folder."""
    return _command(["export"], ConfigPlaces(), [f"recipe={RECIPE_NAME}", *map(str, settings)])


def command_line(job: JobSettings, pinned: Recipe | None = None, *, verb: str | None = None) -> str:
    """Return the command that makes the winner again, or with its pins the recipe `pinned`."""
    # Pins could move a default batch, or what a budget decided, so those are pinned too.
    left_out = [*OUTPUT_KEYS, *((*AXES, "days") if pinned else ())]
    if pinned and not pinned.training.batch_schedule:
        left_out.append("training.gbs")
    wanted = [x for x in job.settings if x.path not in left_out and not x.is_for_sweeps]
    # `check` reads an export's keys back, maybe on another machine.
    settings = [str(_resolved(x, job) if verb == "export" else x) for x in wanted]
    if pinned:
        settings += _pins(job, pinned)
    return _command([verb] if verb else [], job.places, settings)


def _resolved(setting: Setting, job: JobSettings) -> Setting:
    if setting.path not in job.values.interpolated:
        return setting
    value = job.values.by_path[setting.path]
    text = ",".join(value) if isinstance(value, list) else str(value)
    return setting._replace(value=escape_interpolations(text))


def _pins(job: JobSettings, recipe: Recipe) -> list[str]:
    request = job.request
    pins = [] if request.size_is_typed else [request.size_setting]
    if request.days and not any(x.path == "days" for x in job.settings):
        pins.append("days=null")  # a file gives them
    if request.days and not any(x.path == "cluster.gpus" for x in job.settings):
        pins.append(f"gpus={recipe.cluster.gpus}")
    if not recipe.training.batch_schedule:  # which fixes the batch by itself
        pins.append(f"gbs={recipe.training.gbs}")
    pins += [f"{axis}={pin_text(axis, getattr(recipe.layout, axis))}" for axis in axes_for(recipe)]
    if request.implies_megatron_lm:  # the pins above may no longer imply it
        pins.append(f"engine={recipe.launch.engine}")
    return pins


def typed_command(arguments: Arguments, *leading: str, left_out: Sequence[str] = _NOT_SHOWN) -> str:
    """Return the command as it was typed. `leading` is its verb, or -m."""
    settings = (str(x) for x in arguments.settings if x.path not in left_out)
    return _command(leading, arguments.places, settings)


def _command(leading: Sequence[str], places: ConfigPlaces, settings: Iterable[str]) -> str:
    return " ".join(["configure", *leading, *map(quoted, [*places.words, *settings])])
