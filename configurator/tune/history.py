"""The results of a job's trials, kept as a run table that is rewritten atomically."""

import contextlib
import fcntl
import hashlib
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from configurator.errors import ConfiguratorError, InputError, shown
from configurator.files.manifest import TUNER_LOCK_NAME
from configurator.files.tables import csv_text
from configurator.files.writing import refuse_links, write_file, write_folder
from configurator.measurements.runs import cells_of
from configurator.measurements.table import Row, read_table
from configurator.recipes.kernels import with_only_own_kernels
from configurator.recipes.schema import Recipe
from configurator.tune.records import OK, Metric, Option, Result

HISTORY_NAME = "history.csv"
# Stored histories hold a digest of these cells, so the list never changes.
_DIGESTED = (
    *("family", "layers", "decoder_layers", "hidden", "heads", "kv_heads", "head_dim", "ffn"),
    *("vocab", "tied", "gated", "experts", "top_k", "expert_ffn", "shared_expert_ffn", "dropout"),
    *("seq", "decoder_seq", "gbs", "precision", "grad_precision"),
    *("gpus", "gpus_per_node", "internode_gbps_per_gpu", "gpu", "engine"),
)
# What the rows mean that were written before these columns.
_NEWER_CELLS = {"fp8_recipe": "tensorwise", "optimizer_state_precision": "fp32"}


def _job_cells(recipe: Recipe) -> dict[str, Any]:
    cells = cells_of(recipe)
    return {name: cells[name] for name in (*_DIGESTED, "model_fields") if name in cells}


def job_digest(recipe: Recipe, metric: Metric, command: Any = None) -> str:
    """Return a digest of all that makes trials comparable.

    A setting that is newer than the digest enters it only when it is off its default. The
    recipe's release of Megatron does not, since it is only the oldest that the trials can run on.
    """
    launch = recipe.launch
    settings = (launch.entrypoint, launch.extra_args, launch.env, launch.partition, launch.image)
    parts = [_job_cells(recipe), settings, metric, command]
    kernels = vars(with_only_own_kernels(recipe).kernels)
    newer = {f"kernels.{name}": x for name, x in kernels.items() if x is not None}
    newer.pop("kernels.expandable_segments", None)  # new plans set it, and it changes no step
    training = recipe.training
    if (moments := training.optimizer_state_precision) != "fp32":
        newer["optimizer_state_precision"] = moments
    if training.is_on_chats:
        newer["mode"] = [training.mode, training.lora_rank, training.lora_targets]
    if training.optimizer.name != "adamw":
        newer["optimizer"] = training.optimizer.name
    text = json.dumps([*parts, newer] if newer else parts, sort_keys=True)
    return f"job-{hashlib.sha256(text.encode()).hexdigest()[:12]}"


def difference(recipe: Recipe, cells: dict[str, Any]) -> str:
    """Say how a recipe differs from the job in a row of a history."""
    for name, value in _job_cells(recipe).items():
        if cells.get(name) != value:
            if name == "model_fields":
                return "its model differs in the column model_fields"
            return f"{name} is {shown(cells.get(name))} there and {shown(value)} here"
    here = cells_of(recipe)
    for name, first in _NEWER_CELLS.items():
        if here[name] not in (None, there := cells.get(name) or first):
            return f"{name} is {shown(there)} there and {shown(here[name])} here"
    return "its command, metric, mode, optimizer, kernels or launch settings differ"


def has_history(folder: Path, digest: str) -> bool:
    """Return whether a folder holds trials of the job with this digest."""
    path = folder / HISTORY_NAME
    rows = read_table(path, may_be_empty=True).rows if path.is_file() else []
    return any(row.cells.get("sweep") == digest for row in rows)


@contextlib.contextmanager
def only_tuner_in(folder: Path) -> Iterator[None]:
    """Lock the folder for this tuner, or raise if another one holds it."""
    write_folder(folder, {}, overwrite=False, keep_others=True)  # makes it, or says why not
    path = folder / TUNER_LOCK_NAME
    # Trials empty their folders and their logs.
    refuse_links([path, folder / "trials", *folder.glob("trials/*")])
    with path.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfiguratorError(
                f"Another configure tune is running in {folder}. Wait, or choose another out."
            ) from None
        except OSError:  # some network file systems have no locks
            pass
        yield


class History:
    def __init__(self, folder: Path, recipe: Recipe, digest: str, *, overwrite: bool) -> None:
        self.path, self.digest = folder / HISTORY_NAME, digest
        self._rows = {row.id: row for row in self._stored_rows()}
        other = next((x for x in self._rows.values() if x.cells.get("sweep") != digest), None)
        if other and not overwrite:
            raise InputError(
                f"{self.path} is the history of another job: {difference(recipe, other.cells)}. "
                "Choose another out, or add overwrite=true to set it aside."
            )
        if other:
            names = (self.path.with_suffix(f".{number}.csv") for number in itertools.count(1))
            self.path.rename(next(name for name in names if not name.exists()))
            self._rows = {}
        self.results = {name: self._result_of(row) for name, row in self._rows.items()}

    def _stored_rows(self) -> list[Row]:
        rows = read_table(self.path, may_be_empty=True).rows if self.path.exists() else []
        if broken := next((row for row in rows if row.error), None):
            raise InputError(
                f"{self.path}: row {shown(broken.id)}: {broken.error} Fix or delete it."
            )
        return rows

    def _result_of(self, row: Row) -> Result:
        cells, status = row.cells, row.cells.get("status", OK)
        seconds = cells.get("step_seconds")
        value = cells.get("metric_value") if "metric" in cells else seconds
        if status == OK and (value is None or not math.isfinite(value)):
            raise InputError(
                f"{self.path}: row {shown(row.id)} is ok but has no result. Delete it."
            )
        return Result(status, value, seconds, cells.get("peak_memory_gib"), cells.get("notes", ""))

    def record(self, option: Option, metric: Metric, result: Result) -> None:
        cells = {
            "id": option.name,
            "status": result.status,
            "step_seconds": result.step_seconds,
            "peak_memory_gib": result.peak_memory_gib,
            "metric": metric.name,
            "metric_value": result.value if metric.name else None,
            **cells_of(option.recipe),
            "sweep": self.digest,
            "notes": result.detail,
        }
        earlier = self._rows.pop(option.name, None)
        self._rows[option.name] = Row(option.name, cells, None, earlier.others if earlier else {})
        self.results[option.name] = result
        # Blank cells of the newest row put every column in its place.
        rows = [{**dict.fromkeys(cells), **x.cells, **x.others} for x in self._rows.values()]
        write_file(self.path, csv_text(rows), replace=True)
