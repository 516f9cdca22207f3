"""`configure update DIR...`: make job folders again from their requests, with the smallest diff."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from configurator.cli.arguments import Arguments, ConfigPlaces, only_these_keys, text_setting
from configurator.cli.compose import typed_values
from configurator.cli.file_headers import OWN_HEADER, export_command, header, request_command
from configurator.cli.folders import job_folders
from configurator.cli.job_files import request_file
from configurator.cli.job_folder import (
    edited_launch_files,
    exported_keys,
    is_tuned_for_own_command,
    kept_launch_files,
)
from configurator.cli.job_settings import JobSettings, read_job
from configurator.cli.keys import path_of
from configurator.cli.launch_header import Header, read_header, with_launch_settings
from configurator.cli.output import output_of
from configurator.cli.request_check import departure_lines, is_hand_edit, way_out
from configurator.cli.request_digests import file_digest
from configurator.cli.request_recording import earlier_request, kept_path, sealed
from configurator.cli.request_replay import Standing, as_when_planned, standing_of
from configurator.cli.streams import complain
from configurator.cli.verbs.plan import plan_files
from configurator.cost.calibration import shipped_calibration
from configurator.engines.command import RECIPE_NAME
from configurator.errors import ConfiguratorError, InputError, NoPlanError, shown
from configurator.files.comments import with_comments_of
from configurator.files.manifest import LOCAL_FILES, REQUEST_NAME, Content, changed_files
from configurator.files.reading import path_exists, read_text, user_path
from configurator.files.recipe_file import read_recipe
from configurator.files.tables import csv_text, json_text
from configurator.files.writing import write_folder
from configurator.launchers import launch_files, support_of
from configurator.launchers.shell import quoted
from configurator.layouts.columns import AXES
from configurator.planning.check import judge
from configurator.planning.differences import LAYOUT, differences, is_among, with_fields_of
from configurator.planning.ranking import Plan
from configurator.planning.updating import updated_plan
from configurator.recipes.schema import Recipe
from configurator.report.recipe_diff import RecipeDiff, diff_document, diff_text, recipe_diff


class Keep(NamedTuple):
    """What to do about edits by hand."""

    everything: bool
    names: Sequence[str]  # of fields and launch files
    overwrite: bool


class Updated(NamedTuple):
    files: Sequence[str]  # those that changed, of the ones that are committed
    diff: RecipeDiff
    notes: Sequence[str]


def run(arguments: Arguments) -> int:
    only_these_keys("update", arguments.settings, ["keep", "overwrite", "format"])
    if not arguments.files:
        raise InputError("Name the job folders, as in: configure update jobs")
    config = typed_values(arguments.settings)
    output = output_of(config)
    keep = _keep_of(config.get("keep", False), output.overwrite)
    results, code = [], 0
    for name in (folder for file in arguments.files for folder in job_folders(file)):
        try:
            updated = _update(user_path(name), keep)
        except ConfiguratorError as error:
            complain(f"{shown(name, 200)}: {error}")
            results.append({"folder": name, "status": "failed", "problems": [str(error)]})
            code = max(code, error.exit_code)
            continue
        results.append(_result(name, updated))
        if output.format == "table":
            print(_text(name, updated))
    if output.format == "json":
        sys.stdout.write(json_text({"folders": results}))
    elif output.format == "csv":
        sys.stdout.write(csv_text([{k: x for k, x in r.items() if k != "diff"} for r in results]))
    return code


def _keep_of(value: Any, overwrite: bool) -> Keep:
    if isinstance(value, bool):
        return Keep(value, (), overwrite)
    return Keep(False, list(map(str, value if isinstance(value, list) else [value])), overwrite)


def _result(name: str, updated: Updated) -> dict[str, Any]:
    status = "updated" if updated.files else "up to date"
    files, notes = list(updated.files), list(updated.notes)
    return {
        "folder": name,
        "status": status,
        "files": files,
        "notes": notes,
        "diff": diff_document(updated.diff),
    }


def _text(name: str, updated: Updated) -> str:
    status = f"updated {', '.join(updated.files)}" if updated.files else "up to date"
    lines = [f"{shown(name, 200)}: {status}.", *(f"  {note}" for note in updated.notes)]
    return "\n".join([*lines, *([f"\n{diff_text(updated.diff)}"] if updated.diff.fields else ())])


def _update(path: Path, keep: Keep) -> Updated:
    folder = path.parent if path.name in (RECIPE_NAME, REQUEST_NAME) else path
    if not path_exists(str(folder / RECIPE_NAME)):
        raise InputError(f"is not a job folder: it has no {RECIPE_NAME}.")
    recipe = read_recipe(folder / RECIPE_NAME)
    if not path_exists(str(folder / REQUEST_NAME)) and is_tuned_for_own_command(folder):
        note = "It was tuned for a command of your own, so only configure tune can remake it."
        return Updated((), recipe_diff(recipe, recipe, shipped_calibration()), [note])
    if (stored := earlier_request(folder, recipe)) is None:
        return _without_request(folder, recipe, keep)
    command = f"configure update {quoted(str(folder))}"
    with as_when_planned(stored, folder) as inner:
        standing = standing_of(stored, recipe)
        kept, plan = _decided(standing, keep, inner, command)
        best = plan.best.recipe
        unchanged = not differences(recipe, best)
        tuned = _tuners_header(inner) if unchanged else None
        kept_files = _kept_files(inner, best, keep, unchanged=unchanged)
        stored = replace(stored, kept=kept, kept_files=kept_files)
        stored = sealed(stored, standing.job, inner, best)
        files = _files(standing.job, plan, inner, request_command(stored), tuned)
        files |= request_file(stored, inner)
        changed = _write(inner, files, best, keep, kept_files, keep_others=tuned is not None)
        diff = recipe_diff(recipe, best, standing.job.request.calibration)
    lines = departure_lines(replace(standing, stored=stored, recipe=best).kept_departures)
    notes = [f"Kept: {line}." for line in (*lines, *(f"your {name}" for name in kept_files))]
    return Updated(changed, diff, notes)


def _decided(
    standing: Standing, keep: Keep, folder: Path, command: str
) -> tuple[tuple[str, ...], Plan]:
    """Return the edits to keep, and the new plan. Raise if an edit would be lost unasked."""
    recipe, named = standing.recipe, _named_fields(keep, folder)
    kept = [*standing.stored.kept, *named]
    is_edited = bool(standing.departures) and is_hand_edit(standing)
    if is_edited and keep.everything and not standing.request_changed:
        kept += map(kept_path, standing.departures)
    others = {path: x for path, x in standing.departures.items() if not is_among(path, kept)}
    # Where the request changed too, only the user can tell which departures are edits.
    if is_edited and others and not (keep.overwrite or (named and standing.request_changed)):
        lines = [f"    {line}" for line in departure_lines(others)]
        raise InputError(
            "\n".join(["nothing was written:", *lines, f"  {way_out(standing, command)}."])
        )
    if standing.layout_edited and not keep.overwrite:
        kept.append(LAYOUT)
    # As with a lock file, another release's defaults or ranking alone change nothing.
    wanted = recipe
    if standing.request_changed or is_edited:
        wanted = with_fields_of(recipe, standing.asked, [x for x in kept if x != LAYOUT])
    request = standing.job.request
    is_as_asked = standing.has_same_inputs and not (is_edited or keep.overwrite)
    stays = LAYOUT in kept or (is_as_asked and not judge(recipe, request.calibration).problems)
    plan = updated_plan(recipe, wanted, request, keeps_layout=stays)
    if LAYOUT in kept and _axes(plan.best.recipe) != _axes(recipe):
        if not keep.overwrite:
            raise _layout_fails(plan, command)
        kept = [path for path in kept if path != LAYOUT]
    return tuple(dict.fromkeys(kept)), plan


def _layout_fails(plan: Plan, command: str) -> NoPlanError:
    return NoPlanError(
        "its layout may have been chosen by hand or by tuning, and is no longer legal or no longer "
        f"fits. `{command} overwrite=true` switches to {plan.best.name}."
    )


def _axes(recipe: Recipe) -> list[Any]:
    return [getattr(recipe.layout, axis) for axis in AXES]


def _named_fields(keep: Keep, folder: Path) -> list[str]:
    names = [name for name in keep.names if not (folder / name).is_file()]
    paths = [name if name == LAYOUT else path_of(name) for name in names]
    if stranger := next((x for x in paths if "." not in x and x not in (*AXES, LAYOUT)), None):
        raise InputError(f"keep={shown(stranger)} is neither a recipe's field nor a launch file.")
    return [LAYOUT if path in AXES else path for path in paths]


def _kept_files(folder: Path, recipe: Recipe, keep: Keep, *, unchanged: bool) -> dict[str, str]:
    """Return digests of the edited launch files to keep: those asked for, or kept before."""
    names = kept_launch_files(folder) if unchanged and not keep.overwrite else []
    names += [
        x for x in edited_launch_files(folder) if x in keep.names or (keep.everything and unchanged)
    ]
    return {name: file_digest(folder / name, recipe) for name in sorted(set(names))}


def _without_request(folder: Path, recipe: Recipe, keep: Keep) -> Updated:
    """Write the launch files of a folder without a request again, from its recipe."""
    job = read_job([text_setting("recipe", str(folder / RECIPE_NAME))], ConfigPlaces())
    plan = updated_plan(recipe, recipe, replace(job.request, top=1), keeps_layout=True)
    if _axes(plan.best.recipe) != _axes(recipe) and not keep.overwrite:
        raise _layout_fails(plan, f"configure update {quoted(str(folder))}")
    made_by = read_header(folder / RECIPE_NAME).command or export_command(())
    tuned = None if differences(recipe, plan.best.recipe) else _tuners_header(folder)
    files = _files(job, plan, folder, made_by, tuned)
    changed = _write(folder, files, plan.best.recipe, keep, (), keep_others=True)
    note = f"It has no {REQUEST_NAME}, so the recipe is taken as it is. Plan it again to get one."
    return Updated(changed, recipe_diff(recipe, plan.best.recipe, job.request.calibration), [note])


def _tuners_header(folder: Path) -> Header | None:
    found = read_header(folder / RECIPE_NAME)
    return found if found.measured else None


def _files(
    job: JobSettings, plan: Plan, folder: Path, made_by: str, tuned: Header | None
) -> dict[str, Content]:
    """Return a plan's files. A job that is still as it was `tuned` keeps that header and report."""
    if tuned is None:
        return plan_files(job, plan, folder, made_by)[1]
    files = plan_files(job, plan, folder, tuned.command or made_by, tuned.measured)[1]
    return {name: x for name, x in files.items() if not name.startswith(LOCAL_FILES)}


def _write(
    folder: Path,
    files: dict[str, Content],
    recipe: Recipe,
    keep: Keep,
    kept_files: Collection[str],
    *,
    keep_others: bool,
) -> list[str]:
    """Write a plan's files with the user's comments, and return the names of those that changed."""
    old_text = read_text(folder / RECIPE_NAME)
    files[RECIPE_NAME] = with_comments_of(old_text, str(files[RECIPE_NAME]), OWN_HEADER)
    if settings := exported_keys(folder):
        exported = with_launch_settings(recipe, settings)
        for name in () if support_of(recipe).obstacles else launch_files(recipe, ()):
            del files[name]
        comments = header(exported, support_of(exported), export_command(settings))
        files |= launch_files(exported, comments)
    files = {name: content for name, content in files.items() if name not in kept_files}
    changed = changed_files(folder, files)
    edited = [name for name in edited_launch_files(folder) if name in changed]
    if edited and not keep.overwrite:
        raise InputError(
            f"{', '.join(edited)} was edited, so nothing was written. overwrite=true writes it "
            f"again; if it suits the recipe as it will be, 'keep=[{','.join(edited)}]' keeps it."
        )
    write_folder(
        folder,
        files,
        overwrite=keep.overwrite,
        keep_others=keep_others,
        merged=(RECIPE_NAME, REQUEST_NAME),
    )
    return changed
