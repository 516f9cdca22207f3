"""`configure predict` and `configure calibrate`: the verbs that read tables of runs, and logs."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from configurator.cli.arguments import Arguments
from configurator.cli.job_settings import calibration_of
from configurator.cli.output import output_of
from configurator.cli.verbs.run_inputs import Failure, read_runs
from configurator.cost.calibration import Calibration, write_calibration
from configurator.errors import InputError, shown
from configurator.files.tables import csv_text, json_text
from configurator.launchers.shell import quoted
from configurator.measurements import calibrating
from configurator.measurements.prediction import Predictor
from configurator.measurements.runs import Run
from configurator.report.tables import figure, rounded, table_text

DEFAULT_CALIBRATION_FILE = Path("calibration.yaml")
MOST_ROW_ERRORS_SHOWN, MOST_LOG_ERRORS_SHOWN = 5, 20

T = TypeVar("T")


def _only(kind: type[T], entries: Sequence[Run | Failure]) -> list[T]:
    return [entry for entry in entries if isinstance(entry, kind)]


def _failure_text(failures: Sequence[Failure], what: str, most: int) -> str:
    lines = [f"{what} {shown(x.id, 200)}: {x.error}" for x in failures[:most]]
    if more := len(failures) - len(lines):
        lines.append(f"And {more} more {what.lower()}s.")
    return "\n".join(lines)


def _tell_unused(logs: Sequence[Failure]) -> None:
    if logs:
        print(_failure_text(logs, "Unused log", MOST_LOG_ERRORS_SHOWN), file=sys.stderr)


def _predictions(runs: Sequence[Run], calibration: Calibration) -> list[dict[str, Any]]:
    if not runs:
        return []
    predictor = Predictor(runs)
    seconds = predictor.step_seconds(calibration.constants)
    memory_gib, fits = predictor.memory_gib_and_fits(calibration.constants)
    tight = predictor.tight(calibration.constants)
    return [
        {
            "id": run.row.id,
            "step_seconds": rounded(seconds[n]),
            "step_seconds_range": [
                rounded(end) for end in calibration.range_of(seconds[n], run.recipe)
            ],
            "peak_memory_gib": rounded(memory_gib[n]),
            "fits": bool(fits[n]),
            "tight": bool(tight[n]),
        }
        for n, run in enumerate(runs)
    ]


def _table_row(run: Run, answer: dict[str, Any]) -> dict[str, str]:
    def beside(measured: float | None, predicted: float) -> str:
        return f"{figure(measured)} ({predicted / measured - 1:+4.0%})" if measured else ""

    return {
        "id": shown(answer["id"], 200),
        "step s": figure(answer["step_seconds"]),
        "range s": "-".join(map(figure, answer["step_seconds_range"])),
        "measured s": "out of memory"
        if run.status == "oom"
        else beside(run.step_seconds, answer["step_seconds"]),
        "memory GiB": figure(answer["peak_memory_gib"]),
        "measured GiB": beside(run.peak_memory_gib, answer["peak_memory_gib"]),
        "fits": "tight" if answer["tight"] else "yes" if answer["fits"] else "no",
    }


def _logged_data(run: Run) -> dict[str, Any]:
    """Return the layout and measurements that were read from a log."""
    return {
        "layout": run.recipe.layout.name,
        "gpus": run.recipe.cluster.gpus,
        "status": run.status,
        "measured_step_seconds": run.step_seconds and rounded(run.step_seconds),
        "measured_memory_gib": run.peak_memory_gib and rounded(run.peak_memory_gib),
    }


def predict(arguments: Arguments) -> int:
    config, _, rows, logs = read_runs(arguments)
    output_format, runs = output_of(config).format, _only(Run, [*rows, *logs])
    answers = _predictions(runs, calibration_of(config))
    first_log = len(_only(Run, rows))
    for run, answer in zip(runs[first_log:], answers[first_log:], strict=True):
        answer |= _logged_data(run)
    in_turn = iter(answers)
    results = [next(in_turn) if isinstance(x, Run) else x._asdict() for x in (*rows, *logs)]
    if output_format == "json":
        sys.stdout.write(json_text({"runs": results}))
    elif output_format == "csv":
        sys.stdout.write(csv_text(results))
    elif runs:
        lines = list(map(_table_row, runs, answers))
        if logs:
            lines = [
                x | {"layout": y.get("layout", "")} for x, y in zip(lines, answers, strict=True)
            ]
        print(table_text(lines, left=["id", "layout"]))
    if failures := _only(Failure, rows):
        print(_failure_text(failures, "Row", MOST_ROW_ERRORS_SHOWN), file=sys.stderr)
    _tell_unused(_only(Failure, logs))
    return 0 if runs else InputError.exit_code


def _usable(logs: Sequence[Run | Failure], start: Calibration) -> tuple[list[Run], list[Failure]]:
    """Return a run for each layout in the logs, and the unreadable or implausible logs."""
    from configurator.tune.logged_runs import without_repeats

    runs, unused, plausible = _only(Run, logs), _only(Failure, logs), []
    for run, answer in zip(runs, _predictions(runs, start), strict=True):
        if problem := run.step_seconds and calibrating.implausibility(run, answer["step_seconds"]):
            gpu = run.recipe.cluster.gpu.name
            reason = f"a step of {run.step_seconds:g} s {problem}. Did it run on {gpu}?"
            unused.append(Failure(run.row.id, reason))
        else:
            plausible.append(run)
    return without_repeats(plausible), unused


def calibrate(arguments: Arguments) -> int:
    config, files, rows, logs = read_runs(arguments, "out", "overwrite")
    if failures := _only(Failure, rows):
        text = _failure_text(failures, "Row", MOST_ROW_ERRORS_SHOWN)
        raise InputError(f"{text}\nFix or remove them; nothing was written.")
    output, start = output_of(config), calibration_of(config)
    path = output.folder or DEFAULT_CALIBRATION_FILE
    if path.resolve() in {x.resolve() for x in (*files, *map(_file_of, logs))}:
        raise InputError(f"out={shown(path, 200)} holds the runs. Name another file.")
    logged, unused = _usable(logs, start) if logs else ([], [])
    _tell_unused(unused)
    runs = [*_only(Run, rows), *logged]
    crashed = [run for run in runs if run.status == "oom"]
    if missed := [x["id"] for x in _predictions(crashed, start) if x["fits"]]:
        print(
            f"These ran out of memory but are predicted to fit: {shown(', '.join(missed), 200)}. "
            "Memory is not calibrated; plan with a lower gpu.memory_gib to leave more room.",
            file=sys.stderr,
        )
    outcome = calibrating.calibrate(runs, start)
    write_calibration(outcome.calibration, path, overwrite=output.overwrite)

    summary = {
        "file": str(path),
        "runs": outcome.runs,
        "error_before": rounded(outcome.error_before),
        "error_after": rounded(outcome.error_after),
        "helps": outcome.helps,
    }
    if output.format == "table":
        if logged:
            print(table_text(list(map(_logged_row, logged)), left=["log", "layout"]), end="\n\n")
        print(_verdict(outcome, path))
    elif output.format == "json":
        read = [{"id": x.row.id, **_logged_data(x)} for x in logged] + [x._asdict() for x in unused]
        sys.stdout.write(json_text(summary | ({"logs": read} if logs else {})))
    else:
        sys.stdout.write(csv_text([summary]))
    return 0


def _file_of(log: Run | Failure) -> Path:
    return Path((log.row.id if isinstance(log, Run) else log.id).removesuffix("#1"))


def _logged_row(run: Run) -> dict[str, str]:
    cluster = run.recipe.cluster
    return {
        "log": shown(run.row.id, 200),
        "GPUs": f"{cluster.gpus} x {cluster.gpu.name}",
        "layout": run.recipe.layout.name,
        "step s": figure(run.step_seconds) if run.step_seconds else "out of memory",
    }


def _verdict(outcome: calibrating.Outcome, path: Path) -> str:
    errors = (
        f"Mean step-time error on {outcome.runs} runs (leave-one-out): "
        f"{outcome.error_before:.1%} before, {outcome.error_after:.1%} after."
    )
    if outcome.helps:
        return f"{errors}\nNext: add {quoted(f'calibration={path}')} when you plan."
    return f"{errors}\nCalibration does not help here, so {path} holds the constants unchanged."
