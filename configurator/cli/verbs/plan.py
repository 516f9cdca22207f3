"""`configure` without a verb: plan, write the files, print the ranking."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from configurator.cli.file_headers import command_line, header, recipe_header, request_command
from configurator.cli.folders import default_folder
from configurator.cli.job_files import gitignore_file, request_file
from configurator.cli.job_settings import JobSettings
from configurator.cli.request_recording import request_for_folder
from configurator.engines.command import RECIPE_NAME
from configurator.errors import NoPlanError
from configurator.files.manifest import REQUEST_NAME, Content
from configurator.files.recipe_file import recipe_text
from configurator.files.tables import csv_text, json_text
from configurator.files.writing import write_folder
from configurator.launchers import launch_files, support_of
from configurator.planning.attempts import attempt, stated_rate_days
from configurator.planning.explaining import census_of, explain
from configurator.planning.extras import Extra, extras_of
from configurator.planning.planner import answer, within_budget
from configurator.planning.ranking import MOST_CHOICES, Candidate, Plan
from configurator.planning.request import Request
from configurator.planning.scaling import scaling_around
from configurator.recipes.schema import Recipe
from configurator.report import REPORT_NAME
from configurator.report.explanation import census_text, explanation_text
from configurator.report.plan_data import WrittenPlan, plan_document, plan_rows
from configurator.report.plan_text import print_plan


def plan_and_write(
    job: JobSettings, folder: Path | None, *, with_extras: bool = False
) -> WrittenPlan:
    asked, job = job.request, job.with_request(within_budget(job.request))
    try:
        plan = answer(job.request)
    except NoPlanError as error:
        if not job.output.explain:
            raise
        raise NoPlanError(f"{error}\n\n{census_text(census_of(job.request))}") from None
    if not with_extras or job.script:  # for a script, configure check proposes changes
        return write_plan(job, plan, folder)
    extras = extras_of(job.request, plan.best, job.values.by_path)
    # With another setting, `days` would decide these anew.
    held = [] if job.request.size_is_typed else [job.request.size_setting]
    if asked.days and asked.gpus_are_open:
        held.append(f"gpus={job.request.cluster.gpus}")
    extras = [x._replace(setting=" ".join([*held, x.setting])) for x in extras]
    return write_plan(job, plan, folder, extras)


def _free_folder(job: JobSettings, best: Recipe) -> Path:
    """Return the default folder, unless the recipe that was planned from lies in it."""
    folder = default_folder(best)
    return folder.with_name(f"{folder.name}-replanned") if job.is_read_from(folder) else folder


def write_plan(
    job: JobSettings, plan: Plan, folder: Path | None, extras: Sequence[Extra] | None = None
) -> WrittenPlan:
    folder = folder or _free_folder(job, plan.best.recipe)
    request = request_for_folder(job, folder, plan.best.recipe)
    is_carried = job.is_from_own_recipe(folder)
    made_by = request_command(request) if request and is_carried else command_line(job)
    written, files = plan_files(job, plan, folder, made_by, extras=extras)
    files |= request_file(request, folder if is_carried else None)
    merged = [REQUEST_NAME] if is_carried else []
    write_folder(folder, files, overwrite=job.output.overwrite, merged=merged)
    return written


def plan_files(
    job: JobSettings,
    plan: Plan,
    folder: Path,
    made_by: str,
    measured: str | None = None,
    *,
    extras: Sequence[Extra] | None = None,
) -> tuple[WrittenPlan, dict[str, Content]]:
    """Return all of a plan's files but its request.

    `measured` is the tuner's line of the header, which takes the place of the prediction.
    """
    best, request, output = plan.best.recipe, job.request, job.output
    support = support_of(best)
    comments = header(best, support, made_by)
    if measured:
        comments.append(measured)
    lines = comments if measured else recipe_header(plan.best, comments)
    files: dict[str, Content] = {RECIPE_NAME: recipe_text(best, lines)}
    digits = max(len(str(len(plan.candidates))), 2)
    for rank, candidate in enumerate(plan.candidates[1:], start=2):
        lines = header(candidate.recipe, support, command_line(job, candidate.recipe))
        name = f"candidates/{rank:0{digits}}-{candidate.name}.yaml"
        files[name] = recipe_text(candidate.recipe, recipe_header(candidate, lines))
    explanation = explain(request, plan) if output.explain or output.report else None
    written = WrittenPlan(
        plan=plan,
        folder=folder,
        recipe_files=list(files),
        support=support,
        stated_tflops=request.tflops,
        stated_rate_days=stated_rate_days(request, best),
        price=output.price,
        sizing=request.sizing,
        extras=extras,
        explanation=explanation if output.explain else None,
    )
    if not support.obstacles:
        files |= launch_files(best, comments)
    if explanation and output.report:
        scaling = scaling_around(request, plan.best, output.price)
        from configurator.report.pages import plan_page  # slow to import

        if output.price is not None:
            made_by += f" price={output.price}"
        files[REPORT_NAME] = plan_page(
            written, explanation, _leaders(request, best), scaling, made_by
        )
    return written, files | gitignore_file(folder)


def _leaders(request: Request, best: Recipe) -> Sequence[Candidate]:
    """Return the fastest layouts that fit, however few the plan lists."""
    if request.release_is_open:
        request = request.with_release(best.launch.megatron)
    plan = attempt(replace(request, top=MOST_CHOICES))[1]
    return plan.candidates if plan else ()


def run(job: JobSettings) -> int:
    is_csv = job.output.format == "csv"  # whose rows have no place for extras
    written = plan_and_write(job, job.output.folder, with_extras=job.output.report or not is_csv)
    page = written.folder / REPORT_NAME if job.output.report else None
    if job.output.format == "table":
        print_plan(written, page)
        return 0
    is_json = job.output.format == "json"
    sys.stdout.write(json_text(plan_document(written)) if is_json else csv_text(plan_rows(written)))
    for note in written.notes:
        print(note, file=sys.stderr)
    if written.explanation and not is_json:
        print(explanation_text(written.explanation, written.plan.best), file=sys.stderr)
    return 0
