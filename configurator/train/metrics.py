"""Rank 0's record of a run: metrics.jsonl, the display, and TensorBoard where it is installed."""

import contextlib
import importlib.util
import json
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from configurator.files.checkpoint_folders import DEFAULT_FOLDER, POINTER_FILE
from configurator.files.writing import write_atomically
from configurator.report.progress import progress_display
from configurator.train.session import Session

METRICS_FILE = "metrics.jsonl"

Record = dict[str, float]


@contextlib.contextmanager
def recording(session: Session) -> Iterator[Callable[[Record], None]]:
    """Yield a function that records a step's metrics, and does nothing except on rank 0.

    Rank 0 changes `out` only now, when everything that the run needs has loaded.
    """
    if torch.distributed.get_rank():
        yield lambda _: None
        return
    session.out.mkdir(parents=True, exist_ok=True)
    for folder in session.superseded:
        shutil.rmtree(folder)
    (session.out / POINTER_FILE).unlink(missing_ok=True)
    if session.checkpoints != session.out / DEFAULT_FOLDER:
        write_atomically(session.out / POINTER_FILE, f"{session.checkpoints.resolve()}\n")
    with (
        contextlib.closing(_Metrics(session.out, session.start.step)) as metrics,
        progress_display(session.start.step, session.last_step) as show,
    ):

        def record(values: Record) -> None:
            metrics.append(values)
            show(values)

        yield record


class _Metrics:
    def __init__(self, out: Path, steps_done: int) -> None:
        """Open the metrics, dropping the lines after `steps_done`: those steps run again."""
        self._path = out / METRICS_FILE
        lines = self._path.read_text(encoding="utf-8").splitlines() if self._path.exists() else []
        write_atomically(self._path, "".join(f"{x}\n" for x in lines if _step_of(x) <= steps_done))
        self._events: Any = None
        if importlib.util.find_spec("tensorboard"):
            from torch.utils import tensorboard

            writer: Any = tensorboard.SummaryWriter
            self._events = writer(str(out / "tensorboard"), purge_step=steps_done + 1)

    def append(self, record: Record) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in record.items()}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")
        for name, value in finite.items():
            if self._events and name != "step" and value is not None:
                self._events.add_scalar(name, value, record["step"])

    def close(self) -> None:
        if self._events:
            self._events.close()


def _step_of(line: str) -> float:
    try:
        return float(json.loads(line)["step"])
    except (ValueError, LookupError, TypeError):  # a kill cut it short
        return math.inf
