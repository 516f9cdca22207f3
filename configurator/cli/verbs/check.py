"""`configure check FILE...`: are these jobs legal, do they fit, and are they up to date?"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from configurator.cli.arguments import (
    Arguments,
    ConfigPlaces,
    Setting,
    only_these_keys,
    text_setting,
)
from configurator.cli.compose import compose, typed_values
from configurator.cli.config_values import read_values
from configurator.cli.folders import job_folders
from configurator.cli.job_folder import Comparison, absent_files, compare_with_recipe
from configurator.cli.job_settings import (
    JobSettings,
    calibration_of,
    is_script,
    read_job,
    standing_recipe,
)
from configurator.cli.keys import HARDWARE_KEYS, SCRIPT_KEYS, SELECTORS
from configurator.cli.launch_header import as_exported, read_header
from configurator.cli.output import output_of
from configurator.cli.request_check import compare_with_request
from configurator.cost.calibration import Calibration
from configurator.engines import release_refusals
from configurator.engines.command import RECIPE_NAME, SCRIPT_NAME, support_notes
from configurator.engines.megatron_models import model_refusals
from configurator.errors import ConfiguratorError, InputError, NoPlanError, named_in, shown
from configurator.files.manifest import REQUEST_NAME
from configurator.files.reading import path_exists, user_path
from configurator.files.recipe_file import read_recipe
from configurator.files.tables import csv_text, json_text
from configurator.launchers import support_of
from configurator.launchers.shell import quoted
from configurator.planning.check import judge, recipe_fit
from configurator.planning.fit import fit_text
from configurator.planning.launch_estimate import init_refusals, start_warnings
from configurator.recipes.kernels import kernel_warnings
from configurator.recipes.schema import Recipe, release_named
from configurator.report.plan_data import estimate_data
from configurator.report.tables import figure

_EXIT_CODES = {"ok": 0, "failed": 1, "unreadable": 2}
_KEYS_OF_NO_FIELD = ("format", "calibration", "fork")
_RECIPE_KEYS = ("recipe", *_KEYS_OF_NO_FIELD, "launch.megatron", *HARDWARE_KEYS)


def run(arguments: Arguments) -> int:
    only_these_keys("check", arguments.settings, [*_RECIPE_KEYS, *SCRIPT_KEYS])
    named = [setting for setting in arguments.settings if setting.path == "recipe"]
    files = [
        *arguments.files,
        *(read_values(compose(named, arguments.places)).names.values() if named else ()),
    ]
    if not files:
        raise InputError("Name the files to check, as in: configure check recipe.yaml")
    files = [folder for file in files for folder in job_folders(file)]
    settings = [setting for setting in arguments.settings if setting.path != "recipe"]
    if not any(is_script(user_path(file)) for file in files):
        only_these_keys("check", settings, _RECIPE_KEYS)
    config = typed_values([x for x in settings if x.path not in SELECTORS and not x.variable])
    output_format, calibration = output_of(config).format, calibration_of(config)
    checks = [_check_with_folder(file, settings, arguments.places, calibration) for file in files]
    results = [result for result, _ in checks]
    if output_format == "json":
        sys.stdout.write(json_text({"files": results}))
    elif output_format == "csv":
        sys.stdout.write(csv_text([_row(result) for result in results]))
    for result, text in checks:
        if result["status"] != "ok":
            print(text, file=sys.stderr)
        elif output_format == "table":
            print(text)
    return max(_EXIT_CODES[result["status"]] for result in results)


def _check_with_folder(
    file: str, settings: Sequence[Setting], places: ConfigPlaces, calibration: Calibration
) -> tuple[dict[str, Any], str]:
    """Return the result and its text. Launch files must also match the recipe in their folder."""
    path = user_path(file)
    if path.name == REQUEST_NAME and path_exists(str(path.with_name(RECIPE_NAME))):
        path = path.with_name(RECIPE_NAME)
        file = str(path)
    comparison = compare_with_recipe(path)
    release = [setting for setting in settings if setting.path == "launch.megatron"]
    if release and (refusals := _release_refusals(path, comparison, release[-1].text)):
        return {"file": file, "status": "failed", "problems": refusals}, _listed(file, refusals)
    source = str(path.with_name(RECIPE_NAME)) if comparison.stands_for_recipe else file
    result, text = _check(source, settings, places, calibration)
    result["file"] = file
    problems, notes = list(comparison.problems), list(comparison.notes)
    script = comparison.older_script or comparison.kept_script
    if script and script != path:
        more_problems, warnings = _script_findings(script, release)
        problems, notes = [*problems, *more_problems], [*notes, *warnings]
    if path.name == RECIPE_NAME or path_exists(str(path / RECIPE_NAME)):
        folder = path.parent if path.name == RECIPE_NAME else path
        findings = compare_with_request(folder)
        if not comparison.problems and (absent := absent_files(folder)):
            notes.append(f"Written here, but gone and not compared: {', '.join(absent)}.")
        problems, notes = [*findings.problems, *problems], [*notes, *findings.notes]

    lines = [f"{problem}." for problem in problems]
    if result["status"] != "ok":
        lines.append(text or _complaint(result, source))
    elif not problems:
        lines.append(text or _approval(result))
    lines += [f"  {note}" for note in notes]
    if notes:
        result["notes"] = [*result.get("notes", ()), *notes]
    if problems:
        result["problems"] = [*problems, *result["problems"]]
        result["status"] = "failed" if result["status"] == "ok" else result["status"]
    return result, "\n".join(lines)


def _release_refusals(path: Path, comparison: Comparison, version: str) -> list[str]:
    """Return why a stored job of ours does not start on the version that the user asks about."""
    try:
        is_our_script = is_script(path) and read_header(path).command
        is_launch_file = is_our_script or comparison.stands_for_recipe
        recipe = read_recipe(path.parent if is_launch_file else path)
        script = path if is_launch_file else path / SCRIPT_NAME
        return release_refusals(as_exported(script, recipe)[0], release_named(version))
    except InputError:  # megatron=auto, someone else's script, or a fault that the check reports
        return []


def _script_findings(path: Path, settings: Sequence[Setting]) -> tuple[list[str], Sequence[str]]:
    """Return the problems and the warnings in a script's flags, without costing it."""
    try:
        script = _read(str(path), settings, ConfigPlaces()).script
    except ConfiguratorError as error:
        return [str(error).removesuffix(".")], ()
    assert script is not None
    return [f"{shown(path, 200)}: {problem}" for problem in script.problems], script.bug_warnings


def _read(file: str, settings: Sequence[Setting], places: ConfigPlaces) -> JobSettings:
    return read_job([text_setting("recipe", file), *settings], places, searches=False)


def _check(
    file: str, settings: Sequence[Setting], places: ConfigPlaces, calibration: Calibration
) -> tuple[dict[str, Any], str | None]:
    """Return the result, and its text where that is not the usual one for a recipe."""
    path = user_path(file)
    try:
        is_folder = path_exists(file) and path.is_dir() and not is_script(path)
        if is_folder and not path_exists(str(path / RECIPE_NAME)):
            raise InputError(f"{shown(file, 200)}: holds no {RECIPE_NAME}, and no job's folder.")
        if not is_script(path) and all(x.path in _KEYS_OF_NO_FIELD for x in settings):
            return _check_recipe(file, read_recipe(path), calibration)  # without Hydra's time
        job = _read(file, settings, places)
        recipe = standing_recipe("check", job, _RECIPE_KEYS)
        if job.script is None:
            return _check_recipe(file, recipe, calibration, job.request.notes)
        from configurator.cli.doubts import with_doubts  # slow to import
        from configurator.cli.verbs.check_script import check_script

        with named_in(shown(file, 200)):
            script = with_doubts(job.script.as_launched, calibration)
        return check_script(file, script, settings, calibration)
    except InputError as error:
        return {"file": file, "status": "unreadable", "problems": [str(error)]}, None
    except NoPlanError as error:  # flags that describe no model
        problems = [line.removesuffix(".") for line in str(error).splitlines()]
        return {"file": file, "status": "failed", "problems": problems}, _listed(file, problems)


def _check_recipe(
    file: str, recipe: Recipe, calibration: Calibration, more_notes: Sequence[str] = ()
) -> tuple[dict[str, Any], str | None]:
    problems, candidate = judge(recipe, calibration)
    result = {"file": file, "status": "failed" if problems else "ok", "problems": problems}
    if candidate:
        fit = recipe_fit(candidate)
        notes = [*more_notes, *start_warnings(recipe), *support_notes(support_of(recipe))]
        result |= {"name": candidate.name, **estimate_data(candidate)}
        result |= {"fit": fit.verdict, "notes": [*notes, *fit.notes]}
    if not problems:
        return result, None
    # No layout helps with these.
    if (candidate and problems == init_refusals(recipe)) or problems == model_refusals(recipe):
        return result, _listed(file, problems)
    return result, "\n  ".join([_complaint(result, file), *kernel_warnings(recipe)])


def _row(result: dict[str, Any]) -> dict[str, Any]:
    """A cell holds no section, so a script's layout and change are spread over several."""
    change = {f"change_{name}": x for name, x in (result.get("change") or {}).items()}
    return {
        k: v
        for k, v in (result | change).items()
        if not isinstance(v, dict) and k not in ("change", "layout")
    }


def _approval(result: dict[str, Any]) -> str:
    fit = fit_text(result["fit"], tight=result["tight"])
    verdict = (
        f"{shown(result['file'], 200)}: ok. {result['name']} is legal and {fit} "
        f"({result['peak_memory_gib']:.1f} GiB), {figure(result['step_seconds'])} s a step."
    )
    return "\n  ".join([verdict, *result["notes"]])


def _complaint(result: dict[str, Any], recipe_file: str) -> str:
    if result["status"] == "unreadable":
        return str(result["problems"][0])
    advice = f"For a layout that works: configure {quoted(f'recipe={recipe_file}')}"
    return f"{_listed(result['file'], result['problems'])}\n  {advice}"


def _listed(file: str, problems: Sequence[str]) -> str:
    return "\n".join(f"{shown(file, 200)}: {problem}." for problem in problems)
