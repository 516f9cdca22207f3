"""A sweep's summary: a row for each job, and their total GPU-hours and cost."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from configurator.cli.arguments import Arguments
from configurator.cli.file_headers import typed_command
from configurator.cli.folders import SUMMARY_NAME
from configurator.cli.output import Output
from configurator.errors import ConfiguratorError, shown
from configurator.files.tables import csv_text, json_text
from configurator.files.writing import write_folder
from configurator.planning.scaling import ScalingPoint
from configurator.report import REPORT_NAME
from configurator.report.explanation import explanation_text
from configurator.report.plan_data import WrittenPlan, plan_document, plan_rows
from configurator.report.plan_text import memory_cell
from configurator.report.tables import approximate, figure, rounded, short_count, table_text
from configurator.sizing.counts import parameters

_STATUS = {0: "ok", 1: "no plan", 2: "bad input"}


class Outcome(NamedTuple):
    swept: dict[str, str]
    result: WrittenPlan | ConfiguratorError
    objective: str = "days"

    @property
    def exit_code(self) -> int:
        return self.result.exit_code if isinstance(self.result, ConfiguratorError) else 0

    @property
    def status(self) -> str:
        return _STATUS[self.exit_code]

    @property
    def label(self) -> str:
        return " ".join(f"{key}={shown(value)}" for key, value in self.swept.items())

    @property
    def point(self) -> ScalingPoint | None:
        """The days, GPU-hours and cost of the job's best layout."""
        if isinstance(self.result, ConfiguratorError):
            return None
        return self.result.point(self.result.plan.best)

    @property
    def objective_value(self) -> float:
        """What a sweeper minimises. A job without a plan is worse than any other."""
        return float(getattr(self.point, self.objective) or 0) if self.point else math.inf


def summarize(
    outcomes: Sequence[Outcome],
    parent: Path,
    output: Output,
    arguments: Arguments,
    *,
    is_search: bool,
) -> None:
    """Write the summary and print it, with a sweeper's best job or a grid's totals at the end."""
    summary = csv_text([_summary_row(outcome) for outcome in outcomes])
    files = {SUMMARY_NAME: summary}
    if output.report:
        from configurator.report.pages import sweep_page  # slow to import

        files[REPORT_NAME] = sweep_page(
            [(x.swept, x.result) for x in outcomes], typed_command(arguments, "-m")
        )
    write_folder(parent, files, overwrite=output.overwrite, keep_others=True)

    best = min(outcomes, key=lambda outcome: outcome.objective_value)
    totals = _totals(outcomes)
    if output.format == "json":
        ending = {"best": best.swept if best.point else None} if is_search else {"total": totals}
        sys.stdout.write(json_text({"jobs": [_document(x) for x in outcomes], **ending}))
    elif output.format == "csv":
        sys.stdout.write(summary)
    else:
        left = [*outcomes[0].swept, "status", "name", "layout"]
        print(table_text(_table_rows(outcomes), left=left))
        print(f"\n{_best_text(best) if is_search else _totals_text(outcomes, totals)}")
        print(_where_text(outcomes, parent, list(files)))
    _print_notes(outcomes, output)


def _print_notes(outcomes: Sequence[Outcome], output: Output) -> None:
    """Print each job's notes or error. A note that all plans share is printed once."""
    notes = [x.result.notes for x in outcomes if isinstance(x.result, WrittenPlan)]
    shared = [x for x in notes[0] if all(x in others for others in notes)] if notes[1:] else []
    for note in shared:
        print(f"Every plan: {note}", file=sys.stderr)
    for outcome in outcomes:
        label, result = outcome.label, outcome.result
        for message in result.notes if isinstance(result, WrittenPlan) else [result]:
            if message not in shared:
                print(f"{label}: {message}".lstrip(": "), file=sys.stderr)
        if isinstance(result, WrittenPlan) and result.explanation and output.format != "json":
            text = explanation_text(result.explanation, result.plan.best)
            print(f"\n{label}\n{text}", file=sys.stdout if output.format == "table" else sys.stderr)


def _totals(outcomes: Sequence[Outcome]) -> dict[str, float]:
    points = [outcome.point for outcome in outcomes if outcome.point]
    totals = {"gpu_hours": rounded(sum(point.gpu_hours or 0 for point in points))}
    if points and all(point.price is not None for point in points):
        totals["cost"] = rounded(sum(point.cost or 0 for point in points))
    return totals


def _totals_text(outcomes: Sequence[Outcome], totals: dict[str, float]) -> str:
    planned = sum(not outcome.exit_code for outcome in outcomes)
    cost = f", at a cost of {approximate(totals['cost'])}" if "cost" in totals else ""
    return (
        f"Total: {approximate(totals['gpu_hours'])} GPU-hours{cost}, for the {planned} of "
        f"{len(outcomes)} jobs that have a plan."
    )


def _best_text(best: Outcome) -> str:
    if isinstance(best.result, ConfiguratorError):
        return "No job that was tried has a plan."
    return (
        f"Best job tried: {best.label}, with {best.objective} "
        f"{approximate(best.objective_value)}, in {best.result.folder}"
    )


def _where_text(outcomes: Sequence[Outcome], parent: Path, names: Sequence[str]) -> str:
    folders = [x.result.folder for x in outcomes if isinstance(x.result, WrittenPlan)]
    if all(folder.parent == parent for folder in folders):
        return f"Wrote {', '.join(names)} and a folder for each job to {parent}"
    files = " and ".join(str(parent / name) for name in names)
    return f"Wrote each job to its own out folder, and the summary to {files}"


def _document(outcome: Outcome) -> dict[str, Any]:
    swept, result = outcome.swept, outcome.result
    body = plan_document(result) if isinstance(result, WrittenPlan) else {"error": str(result)}
    return {"settings": swept, "status": outcome.status, **body}


def _summary_row(outcome: Outcome) -> dict[str, Any]:
    swept, result = outcome.swept, outcome.result
    row: dict[str, Any] = {**swept, "status": outcome.status}
    if isinstance(result, ConfiguratorError):
        return row | {"error": " ".join(str(result).split())}
    model, best = result.recipe.model, plan_rows(result)[0]
    row |= {"model_name": model.name, "parameters": parameters(model), **result.counted_size}
    training = result.recipe.training
    best |= {"lr": training.lr, "gbs": training.gbs, "tokens": training.tokens}
    best |= _totals([outcome])
    # A swept key keeps the value that was typed.
    return row | {key: cell for key, cell in best.items() if key not in ("rank", *swept)}


def _table_rows(outcomes: Sequence[Outcome]) -> list[dict[str, str]]:
    all_cells = [_cells(x.result) if isinstance(x.result, WrittenPlan) else {} for x in outcomes]
    titles = dict.fromkeys(title for cells in all_cells for title in cells)
    return [
        {
            **{f"{k} " if k in titles else k: shown(x) for k, x in outcome.swept.items()},
            "status": outcome.status,
            **{title: cells.get(title, "") for title in titles},
        }
        for outcome, cells in zip(outcomes, all_cells, strict=True)
    ]


def _cells(written: WrittenPlan) -> dict[str, str]:
    best, model, training = written.plan.best, written.recipe.model, written.recipe.training
    cells = {"name": model.name, "parameters": short_count(parameters(model))}
    for count in written.counted_size.values():  # a scaling-law study
        cells |= {"non-embedding": short_count(count), "tokens": short_count(training.tokens)}
        cells |= {"lr": f"{training.lr:g}", "gbs": str(training.gbs)}
    return cells | {
        "layout": best.name,
        "memory GiB": memory_cell(best),
        "step s": figure(best.step_seconds),
        "tokens/s": short_count(best.tokens_per_second),
        "MFU": f"{best.mfu:.0%}",
        "days": approximate(written.days(best)),
        "GPU-hours": approximate(written.point(best).gpu_hours or 0),
    }
