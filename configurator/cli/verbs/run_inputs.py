"""The tables and logs that `runs=` and `logs=` name, read into runs."""

import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from configurator.cli.arguments import Arguments, ConfigPlaces, only_these_keys
from configurator.cli.compose import compose
from configurator.cli.config_values import ConfigValues, read_values
from configurator.cli.groups import choose_gpu
from configurator.cli.verbs.log_keys import LOG_KEYS, given_for_logs, paths_in
from configurator.errors import InputError, shown
from configurator.measurements.runs import Run, run_of
from configurator.measurements.table import Table, read_table


class Failure(NamedTuple):
    id: str
    error: str


class NamedRuns(NamedTuple):
    config: dict[str, Any]
    files: list[Path]  # as they were named
    rows: list[Run | Failure]
    logs: list[Run | Failure]


def read_runs(arguments: Arguments, *keys: str) -> NamedRuns:
    verb, settings = str(arguments.verb), arguments.settings
    only_these_keys(verb, settings, ["runs", "logs", "calibration", "format", *LOG_KEYS, *keys])
    values = read_values(compose(settings, ConfigPlaces(arguments.places.folders)))
    config = values.sections
    named = {key: paths_in(key, config[key]) for key in ("runs", "logs") if config.get(key)}
    if not named:
        raise InputError(
            f"Name your Megatron logs or a table of runs, as in: configure {verb} logs=logs/ "
            f"gpu=h100, or configure {verb} runs=runs.csv"
        )
    rows: list[Run | Failure] = []
    log_paths = list(named.get("logs", ()))
    for path in named.get("runs", ()):
        if table := _table_unless_log(path):
            rows += _table_runs(path, table, arguments.places.folders)
        else:
            log_paths.append(path)
    if not log_paths:
        only_these_keys(f"{verb} with a table", settings, ["runs", "calibration", "format", *keys])
    files = [path for paths in named.values() for path in paths]
    return NamedRuns(config, files, rows, _logged_runs(log_paths, values) if log_paths else [])


def _table_unless_log(path: Path) -> Table | None:
    if path.is_dir():
        return None
    try:
        return read_table(path)
    except InputError:
        from configurator.tune.megatron_logs import jobs_in  # slow to import

        if any(job.has_block or job.steps for job in jobs_in(path)):
            return None
        raise


def _table_runs(path: Path, table: Table, folders: Sequence[Path]) -> Iterator[Run | Failure]:
    if table.unknown_columns:
        names = shown(", ".join(table.unknown_columns), 200)
        print(f"{path}: these columns are not known, and are ignored: {names}", file=sys.stderr)

    @functools.cache
    def gpu_named(name: str) -> dict[str, Any]:
        return choose_gpu(name, folders)

    for row in table.rows:
        try:
            yield run_of(row, gpu_named)
        except InputError as error:
            yield Failure(row.id, str(error))


def _logged_runs(paths: Sequence[Path], values: ConfigValues) -> list[Run | Failure]:
    from configurator.tune.logged_runs import UNMODELLED, logged_runs  # slow to import

    given = given_for_logs(values)
    entries = [x if isinstance(x, Run) else Failure(*x) for x in logged_runs(paths, given)]
    if not entries:
        raise InputError(
            f"{shown(paths[0], 200)} holds no log. In a folder, logs are named *.log, *.out, *.err "
            "or *.txt; name others one by one, or with a glob."
        )
    runs = (x for x in entries if isinstance(x, Run))
    if flags := sorted({flag for run in runs for flag in run.row.cells.get(UNMODELLED, ())}):
        print(
            "The estimates ignore these flags of the logs, which affect memory or speed: "
            f"{shown(', '.join(flags), 600)}.",
            file=sys.stderr,
        )
    return entries
