"""`configure -m`: a folder for each job, and one summary. A job that fails stops no other."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from configurator.cli.arguments import Arguments, Setting
from configurator.cli.folders import DEFAULT_PARENT, claim_name, folder_name
from configurator.cli.job_settings import JobSettings, read_job
from configurator.cli.made_by import typed_command
from configurator.cli.verbs.plan import plan_and_write
from configurator.engines.command import RECIPE_NAME
from configurator.errors import ConfiguratorError, InputError, NoPlanError, shown
from configurator.files.reading import path_exists
from configurator.files.tables import csv_text, json_text
from configurator.files.writing import check_writable, write_folder
from configurator.report import REPORT_NAME
from configurator.report.explanation import explanation_text
from configurator.report.plan_data import WrittenPlan, plan_document, plan_rows
from configurator.report.plan_text import memory_cell
from configurator.report.tables import figure, short_count, table_text
from configurator.sizing.counts import parameters

SUMMARY_NAME = "summary.csv"
_STATUS = {0: "ok", 1: "no plan", 2: "bad input"}


class Outcome(NamedTuple):
    swept: dict[str, str]
    result: WrittenPlan | ConfiguratorError

    @property
    def exit_code(self) -> int:
        return self.result.exit_code if isinstance(self.result, ConfiguratorError) else 0


def run(all_settings: Sequence[tuple[Setting, ...]], arguments: Arguments) -> int:
    # Every job is read first, so that a mistyped value is refused before anything is written.
    jobs = [read_job(settings, arguments.config_dirs) for settings in all_settings]
    output = jobs[0].output
    if any(replace(job.output, price=output.price) != output for job in jobs):
        raise InputError(
            "out, overwrite, format, explain and report take one value for the whole sweep."
        )
    parent = output.folder or DEFAULT_PARENT / "sweep"
    varies = [len(set(column)) > 1 for column in zip(*all_settings, strict=True)]
    check_writable(parent, [SUMMARY_NAME, *output.page_names], overwrite=output.overwrite)

    outcomes: list[Outcome] = []
    taken: set[str] = set()
    for job in jobs:
        swept = {x.key: x.text for x, differs in zip(job.settings, varies, strict=True) if differs}
        folder = parent / claim_name(_folder_stem(swept), taken)
        outcomes.append(Outcome(swept, _attempt(job, folder)))
    summary = csv_text([_summary_row(outcome) for outcome in outcomes])
    files = {SUMMARY_NAME: summary}
    if output.report:
        from configurator.report.pages import sweep_page  # slow to import

        files[REPORT_NAME] = sweep_page(outcomes, typed_command(arguments, "-m"))
    write_folder(parent, files, overwrite=output.overwrite, keep_others=True)

    if output.format == "json":
        sys.stdout.write(json_text({"jobs": [_document(outcome) for outcome in outcomes]}))
    elif output.format == "csv":
        sys.stdout.write(summary)
    else:
        left = [*outcomes[0].swept, "status", "name", "layout"]
        print(table_text([_table_row(outcome) for outcome in outcomes], left=left))
        print(f"\nA folder for each job, and {' and '.join(files)}, are in {parent}")
    for swept, result in outcomes:
        label = " ".join(f"{key}={shown(value)}" for key, value in swept.items())
        for message in result.notes if isinstance(result, WrittenPlan) else [result]:
            print(f"{label}: {message}".lstrip(": "), file=sys.stderr)
        if isinstance(result, WrittenPlan) and result.explanation and output.format != "json":
            text = explanation_text(result.explanation, result.plan.best)
            print(f"\n{label}\n{text}", file=sys.stdout if output.format == "table" else sys.stderr)
    return max(outcome.exit_code for outcome in outcomes)


def _attempt(job: JobSettings, folder: Path) -> WrittenPlan | ConfiguratorError:
    try:
        return plan_and_write(job, folder)
    except NoPlanError as error:
        is_stale = path_exists(str(folder / RECIPE_NAME))
        return NoPlanError(f"{error}\n{folder} is left from an earlier run.") if is_stale else error
    except ConfiguratorError as error:
        return error


def _folder_stem(swept: dict[str, str]) -> str:
    return "_".join(f"{key}-{folder_name(value)}" for key, value in swept.items())[:150] or "job"


def _document(outcome: Outcome) -> dict[str, Any]:
    swept, result = outcome
    body = plan_document(result) if isinstance(result, WrittenPlan) else {"error": str(result)}
    return {"settings": swept, "status": _STATUS[outcome.exit_code], **body}


def _summary_row(outcome: Outcome) -> dict[str, Any]:
    swept, result = outcome
    row: dict[str, Any] = {**swept, "status": _STATUS[outcome.exit_code]}
    if isinstance(result, ConfiguratorError):
        return row | {"error": " ".join(str(result).split())}
    model, best = result.recipe.model, plan_rows(result)[0]
    row |= {"model_name": model.name, "parameters": parameters(model)}
    # A swept key keeps the value that was typed.
    return row | {key: cell for key, cell in best.items() if key not in ("rank", *swept)}


def _table_row(outcome: Outcome) -> dict[str, Any]:
    swept, result = outcome
    titles = ("name", "parameters", "layout", "memory GiB", "step s", "tokens/s", "MFU", "days")
    cells = [""] * len(titles)
    if isinstance(result, WrittenPlan):
        best, model = result.plan.best, result.recipe.model
        cells = [model.name, short_count(parameters(model)), best.name, memory_cell(best)]
        cells += [figure(best.step_seconds), short_count(best.tokens_per_second)]
        cells += [f"{best.mfu:.0%}", figure(result.days(best))]
    typed = {f"{key} " if key in titles else key: shown(value) for key, value in swept.items()}
    return {**typed, "status": _STATUS[outcome.exit_code], **dict(zip(titles, cells, strict=True))}
