"""The end of `configure tune`: the winner's files, the report, and the full run."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from configurator.cli.file_headers import MEASURED, header
from configurator.cli.folders import default_folder
from configurator.cli.job_files import gitignore_file, request_file
from configurator.cli.job_settings import JobSettings
from configurator.cli.output import Output
from configurator.cli.request_recording import request_for_folder
from configurator.cli.verbs.tune_settings import TuneSettings
from configurator.engines import rules_for
from configurator.engines.command import RECIPE_NAME, SCRIPT_NAME
from configurator.errors import ConfiguratorError, shown
from configurator.files.manifest import REQUEST_NAME, Content
from configurator.files.recipe_file import recipe_text
from configurator.files.tables import csv_text, json_text
from configurator.files.writing import check_writable, write_folder
from configurator.launchers import launch_files, launch_hint, support_of
from configurator.launchers.shell import quoted
from configurator.launchers.slurm import SBATCH_NAME
from configurator.layouts.rules import broken_rules
from configurator.recipes.schema import Recipe
from configurator.report import REPORT_NAME
from configurator.report.plan_text import describe_model
from configurator.report.tuning import (
    Tuning,
    outcome_text,
    print_tuning,
    tuning_document,
    tuning_rows,
)
from configurator.tune.records import Option, Starter
from configurator.tune.trial_folder import command_files


class _FullRun(NamedTuple):
    files: dict[str, Content]
    words: Sequence[str] = ()  # that start it from this machine, where any do
    hint: str | None = None


def _full_run(
    option: Option, starter: Starter | None, out: Path, comments: Sequence[str]
) -> _FullRun:
    recipe = option.recipe
    files: dict[str, Content] = {RECIPE_NAME: recipe_text(recipe, comments)}
    if starter:
        start = starter(option, out, True)
        files |= command_files(start, recipe, comments)
        if SBATCH_NAME not in files:
            variables = (f"{name}={quoted(value)}" for name, value in recipe.launch.env.items())
            line = " ".join([*variables, *map(quoted, start.words)])
            return _FullRun(files, start.words, f"Next: {line}")
    elif support_of(recipe).obstacles:
        return _FullRun(files)
    else:
        files |= launch_files(recipe, comments)
    words = []
    if SBATCH_NAME in files:
        words = ["sbatch", str(out.resolve() / SBATCH_NAME)]
    elif SCRIPT_NAME in files and recipe.cluster.nodes == 1:
        words = ["bash", "--", str(out / SCRIPT_NAME)]
    return _FullRun(files, words, launch_hint(recipe, str(out)))


def writable_folder(output: Output, option: Option, starter: Starter | None) -> Path:
    """Return the tuner's folder. Raise before any trial if the winner cannot be written there."""
    out = output.folder or Path(f"{default_folder(option.recipe)}-tuned")
    names = [*_full_run(option, starter, out, ()).files, *output.page_names]
    check_writable(out, names, overwrite=output.overwrite)
    return out


def finish(
    tuning: Tuning,
    output: Output,
    settings: TuneSettings,
    starter: Starter | None,
    made_by: Callable[[Recipe], str],
    job: JobSettings | None = None,
) -> int:
    """Write and report the winner, and return the exit code. `job` is the request behind it."""
    if not tuning.ranked:
        _report(tuning, output, None)
        return 1
    out, (winner, result, _, _) = tuning.history.parent, tuning.ranked[0]
    recipe = winner.recipe
    if settings.paddle:  # no command of ours plans Paddle's layouts
        comments = [describe_model(recipe), f"Paddle's layout: {winner.name}"]
    else:
        comments = header(recipe, support_of(recipe), made_by(recipe))
    comments.append(f"{MEASURED} {len(tuning.ranked)}: {outcome_text(result, tuning.metric)}")
    files, words, hint = _full_run(winner, starter, out, comments)
    beside, is_carried = gitignore_file(out), bool(job and job.is_from_own_recipe(out))
    if job and starter is None:  # `update` could not write the files around a user's command
        request = request_for_folder(job, out, recipe, keeps_layout=True)
        beside |= request_file(request, out if is_carried else None)
    merged = [REQUEST_NAME] if is_carried else []
    write_folder(out, files | beside, overwrite=output.overwrite, keep_others=True, merged=merged)
    notes = [*tuning.notes, *_misleading(recipe, out, files)]
    _report(replace(tuning, recipe_file=out / RECIPE_NAME, notes=notes), output, hint)
    starts, is_table = settings.run_best and words, output.format == "table"
    if hint and is_table and not starts:
        print(hint)
    if starts:
        _run_in_full(words, recipe, quietly=not is_table)
    elif settings.run_best:
        raise ConfiguratorError(
            "The winner is written, but run_best starts only a job that has launch files, on "
            "this one machine or through Slurm. Start it yourself."
        )
    return 0


def _misleading(recipe: Recipe, out: Path, written: Collection[str]) -> Iterator[str]:
    """Yield a warning for each file in `out` that seems to start the winner, but does not."""
    if problems := broken_rules(recipe, rules_for(recipe)):  # as some of Paddle's do
        yield f"The recipe only records the winner, and cannot be exported: {problems[0]}."
    for name in (SCRIPT_NAME, SBATCH_NAME):
        if name not in written and (out / name).exists():
            yield f"{out / name} is left from before, and does not start the winner."


def _report(tuning: Tuning, output: Output, hint: str | None) -> None:
    if output.report:
        from configurator.report.pages import tuning_page  # slow to import

        out, page = tuning.history.parent, {REPORT_NAME: tuning_page(tuning, hint)}
        write_folder(out, page, overwrite=output.overwrite, keep_others=True)
        tuning = replace(tuning, notes=[*tuning.notes, f"Report: {out / REPORT_NAME}"])
    if output.format == "table":
        print_tuning(tuning)
    elif output.format == "json":
        sys.stdout.write(json_text(tuning_document(tuning)))
    else:
        sys.stdout.write(csv_text(tuning_rows(tuning)))
        for note in tuning.notes:
            print(note, file=sys.stderr)


def _run_in_full(words: Sequence[str], recipe: Recipe, *, quietly: bool) -> None:
    """Start the winner's full run and wait for it. After Ctrl-C it gets the time to save."""
    print(f"Starting the full run: {' '.join(map(quoted, words))}", file=sys.stderr)
    sys.stdout.flush()
    try:
        process = subprocess.Popen(
            words, env=os.environ | recipe.launch.env, stdout=2 if quietly else None
        )
    except OSError as error:
        raise ConfiguratorError(f"{shown(words[0])} cannot be started: {error.strerror}.") from None
    before = {
        signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: process.terminate()),
    }
    code = process.wait()
    for number, handler in before.items():
        signal.signal(number, handler)
    if code:
        raise ConfiguratorError(f"The full run exited with {code}.")
