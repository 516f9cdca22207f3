"""`configure export recipe=FILE`: launch files for a recipe as it stands."""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path

from configurator.cli.arguments import Arguments, only_these_keys
from configurator.cli.file_headers import command_line, export_command, header, recipe_header
from configurator.cli.folders import default_folder
from configurator.cli.job_files import gitignore_file, request_file
from configurator.cli.job_settings import JobSettings, is_script, read_job, standing_recipe
from configurator.cli.keys import SCRIPT_KEYS
from configurator.cli.launch_header import FROM_EDITED_RECIPE
from configurator.cli.request_recording import carried_request
from configurator.cost.calibration import Calibration, shipped_calibration
from configurator.engines import command_of
from configurator.engines.command import RECIPE_NAME, support_notes
from configurator.errors import InputError, NoPlanError, shown
from configurator.files.manifest import REQUEST_NAME
from configurator.files.reading import user_path
from configurator.files.recipe_file import read_recipe, recipe_text
from configurator.files.tables import csv_text, json_text
from configurator.files.writing import is_edited, write_folder
from configurator.launchers import launch_files, launch_hint, require_expressible, support_of
from configurator.planning.check import Verdict, judge
from configurator.planning.launch_estimate import start_warnings
from configurator.planning.ranking import Candidate
from configurator.planning.resolving import with_launch
from configurator.recipes.schema import Recipe


def run(arguments: Arguments) -> int:
    keys = ["recipe", "launch.", "out", "overwrite", "format"]
    file = next((x.text for x in arguments.settings if x.path == "recipe"), None)
    of_script = file is not None and is_script(user_path(file))
    only_these_keys("export", arguments.settings, [*keys, *SCRIPT_KEYS] if of_script else keys)
    if file is None:
        raise InputError("Name the recipe, as in: configure export recipe=recipe.yaml")
    job = read_job(arguments.settings, arguments.places, searches=False)
    stored = standing_recipe("export", job, keys)
    recipe = with_launch(stored, job.request.launch)
    require_expressible(recipe)
    script_notes = _script_notes(job)
    candidate = _launchable(
        recipe, job.request.calibration, job.script.layout_problems if job.script else ()
    )
    support = support_of(recipe)
    comments = header(recipe, support, command_line(job, verb="export"))
    folder = job.output.folder or default_folder(recipe)
    # The header of the launch files records the keys by which they differ from a recipe that stays.
    has_new_release = recipe.launch.megatron != stored.launch.megatron
    is_needed = bool(job.script) or has_new_release or command_of(recipe).reads_recipe
    may_stay = functools.partial(_holds, [recipe] if is_needed else [recipe, stored])
    stays = may_stay(folder / RECIPE_NAME)
    is_from_edited = stays and is_edited(folder, RECIPE_NAME, since_written=True)
    files = launch_files(recipe, [*comments, FROM_EDITED_RECIPE] if is_from_edited else comments)
    files[RECIPE_NAME] = recipe_text(recipe, recipe_header(candidate, comments))
    beside = gitignore_file(folder)
    if job.is_from_own_recipe(folder) and (folder / REQUEST_NAME).is_file():
        is_candidate = not (stays or _holds([stored], folder / RECIPE_NAME))
        standing = read_recipe(folder / RECIPE_NAME) if stays else recipe
        settings = () if stays else job.settings
        request = carried_request(folder, standing, settings, keeps_layout=is_candidate)
        beside |= request_file(request, folder)
    written = write_folder(
        folder,
        files | beside,
        overwrite=job.output.overwrite,
        keep_others=True,
        keep_recipe=may_stay,
        merged=[REQUEST_NAME],
    )
    paths = [str(folder / name) for name in written if name not in beside]
    notes = [
        *script_notes,
        *job.request.notes,
        *_dropped_notes(stored, recipe),
        *start_warnings(recipe),
        *support_notes(support),
    ]
    if job.output.format == "json":
        sys.stdout.write(json_text({"files": paths, "notes": notes}))
    elif job.output.format == "csv":
        sys.stdout.write(csv_text([{"file": path} for path in paths]))
    else:
        print("\n".join([*notes, launch_hint(recipe, str(folder))]))
    return 0


def export_recipe(recipe: Recipe, folder: Path, *, overwrite: bool) -> list[Path]:
    """Write a recipe from the Python API, with its launch files."""
    require_expressible(recipe)
    candidate = _launchable(recipe, shipped_calibration())
    comments = header(recipe, support_of(recipe), export_command(()))
    files = {
        RECIPE_NAME: recipe_text(recipe, recipe_header(candidate, comments)),
        **launch_files(recipe, comments),
    }
    write_folder(folder, files | gitignore_file(folder), overwrite=overwrite, keep_others=True)
    return [folder / name for name in files]


def _launchable(
    recipe: Recipe, calibration: Calibration, known_problems: Sequence[str] = ()
) -> Candidate:
    """Return the recipe with its estimate, or raise with all that keeps it from being launched."""
    problems, candidate = (
        Verdict(list(known_problems), None) if known_problems else judge(recipe, calibration)
    )
    problems = problems or [f"it is plan only: {x}" for x in support_of(recipe).obstacles]
    if problems or candidate is None:
        raise NoPlanError("\n".join(f"The recipe cannot be launched: {x}." for x in problems))
    return candidate


def _dropped_notes(stored: Recipe, recipe: Recipe) -> list[str]:
    return [
        f"engine={recipe.launch.engine} lacks {axis}={shown(value)}, so this speed-up is left out."
        for axis, value in vars(stored.layout).items()
        if value != getattr(recipe.layout, axis)
    ]


def _script_notes(job: JobSettings) -> tuple[str, ...]:
    if job.script is None:
        return ()
    from configurator.cli.scripts import recipe_notes  # slow to import

    return recipe_notes(job.script)


def _holds(recipes: list[Recipe], file: Path) -> bool:
    """Return whether the file holds one of the recipes. If so it is kept, with its comments."""
    try:
        return read_recipe(file) in recipes
    except InputError:
        return False
