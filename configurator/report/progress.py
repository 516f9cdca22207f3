"""The progress of a long task: a live bar on a terminal, and for training plain lines in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping

Record = Mapping[str, float]

EVERY_STEP_UNTIL = 20
SECONDS_BETWEEN_LINES = 10
_FORMATS = {
    "loss": ".4f",
    "mtp_loss": ".4f",
    "lr": ".3g",
    "grad_norm": ".3g",
    "step_seconds": ".3g",
    "loss_scale": "g",
    "validation_loss": ".4f",
}


def _figures(record: Record) -> str:
    return "  ".join(f"{k}={record[k]:{spec}}" for k, spec in _FORMATS.items() if k in record)


@contextlib.contextmanager
def progress_display(steps_done: int, last_step: int) -> Iterator[Callable[[Record], None]]:
    """Show training progress. Yield the function to call after each step."""

    def print_line(record: Record) -> None:
        print(f"step {record['step']}/{last_step}  {_figures(record)}", flush=True)

    if not sys.stdout.isatty():
        last_printed = time.monotonic()

        def log(record: Record) -> None:
            nonlocal last_printed
            early = record["step"] <= steps_done + EVERY_STEP_UNTIL
            notable = early or record["step"] == last_step or "validation_loss" in record
            if notable or time.monotonic() - last_printed > SECONDS_BETWEEN_LINES:
                print_line(record)
                last_printed = time.monotonic()

        yield log
        return

    from rich import progress

    columns = (
        progress.MofNCompleteColumn(),
        progress.BarColumn(bar_width=12),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}"),
    )
    with progress.Progress(*columns) as bar:
        task = bar.add_task("", total=last_step, completed=steps_done)

        def show(record: Record) -> None:
            brief = {name: record[name] for name in ("loss", "lr", "step_seconds")}
            bar.update(task, completed=record["step"], description=_figures(brief))
            if "validation_loss" in record:
                print_line(record)

        yield show


@contextlib.contextmanager
def bytes_display(title: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Show a bar of bytes on a terminal. Yield the function that advances it by a count."""
    if not sys.stdout.isatty():
        yield lambda _: None
        return

    from rich import progress

    columns = (
        progress.TextColumn(title),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, transient=True) as bar:
        task = bar.add_task(title, total=total_bytes)
        yield lambda count: bar.advance(task, count)
