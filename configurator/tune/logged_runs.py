"""Turns the logs of any jobs into measured runs. docs/tuning.md states the rules."""

import functools
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from configurator.cost.job import Job
from configurator.engines.command import RECIPE_NAME
from configurator.errors import InputError, shown
from configurator.files.recipe_file import read_recipe
from configurator.measurements.runs import Run, planned_run
from configurator.measurements.table import Row
from configurator.planning.launch_estimate import costed_job, launched_job, reasons_against
from configurator.recipes.hardware import cluster_with
from configurator.recipes.schema import Cluster, Recipe
from configurator.review.imported import Imported, Script, import_job
from configurator.tune import manual_runs
from configurator.tune.megatron_logs import LoggedJob, jobs_in, joined
from configurator.tune.records import OUT_OF_MEMORY

# Megatron's first line is the first step alone, and its second a mean that includes that step.
WARM_UP_LINES = 2
EARLY_STEPS = 1000
UNMODELLED = "unmodelled"  # the cell of a run's row with the flags that its costs leave out
_RANK_LOG = re.compile(r"\d+/std(out|err)\.log")  # of torchrun --log-dir
_NO_BLOCK = (
    "has no block of arguments, and belongs to no recipe beside it. Rank 0 prints the block: if "
    "it is in another file, join the two with cat."
)


class Given(NamedTuple):
    """The cluster and vocabulary that the user gave, for logs that do not state them."""

    # The fields to set, from the cluster of the recipe beside a log if there is one.
    cluster_changes: Callable[[Cluster | None], Mapping[str, Any]]
    vocab: int | None


class Unused(NamedTuple):
    id: str
    reason: str


def logged_runs(named: Sequence[Path], given: Given) -> list[Run | Unused]:
    """Return the runs in some logs and folders of logs, and why the others give none."""
    tops = dict(_logs_in(named))
    stored = functools.cache(read_recipe)
    entries: list[Run | Unused] = []
    jobs: dict[Path, list[LoggedJob]] = {}
    for log in tops:
        try:
            jobs[log] = jobs_in(log)
        except InputError as error:
            entries.append(Unused(str(log), str(error).removeprefix(f"{shown(log, 200)}: ")))
    of_recipes: dict[Path, list[Path]] = defaultdict(list)
    for log, own in _joined_with_other_ranks(jobs).items():
        for number, job in enumerate(own, start=1):
            name = f"{log}#{number}" if len(own) > 1 else str(log)
            try:
                recipes = {x: stored(x) for x in _recipe_files(log, tops[log], job.has_block)}
                if job.has_block:
                    beside = next((x.cluster for x in recipes.values()), None)
                    entries.append(_run_of_block(name, job, beside, given))
                else:
                    of_recipes[_recipe_file_of(log, tops[log], recipes)].append(log)
            except InputError as error:
                entries.append(Unused(name, str(error)))
    for file, logs in of_recipes.items():
        logs = sorted(manual_runs.of_last_job(logs), key=lambda log: -len(jobs[log][0].steps))
        job = joined([jobs[log][0] for log in logs])
        try:
            entries.append(_run_of_recipe(str(logs[0]), job, stored(file), given))
        except InputError as error:
            entries.append(Unused(str(logs[0]), str(error)))
    return sorted(entries, key=lambda x: x.id if isinstance(x, Unused) else x.row.id)


def _logs_in(named: Sequence[Path]) -> Iterator[tuple[Path, Path]]:
    """Yield each log once, with the highest folder in which its recipe may lie."""
    seen = set()
    for path in named:
        top = path if path.is_dir() else path.parent
        for log in (
            filter(manual_runs.is_log, manual_runs.files_in(path)) if path.is_dir() else [path]
        ):
            if log.resolve() not in seen:
                seen.add(log.resolve())
                yield log, top


def _folder_of_job(log: Path) -> Path:
    is_of_rank = _RANK_LOG.fullmatch(f"{log.parent.name}/{log.name}")
    return log.parent.parent if is_of_rank else log.parent


def _joined_with_other_ranks(jobs: Mapping[Path, list[LoggedJob]]) -> dict[Path, list[LoggedJob]]:
    """Merge each log that has arguments with the other ranks' logs of the same job.

    Rank 0 prints the arguments, the last rank the steps, and any rank's stderr an error.
    """
    with_block = defaultdict(list)
    for log in (log for log, own in jobs.items() if own[0].has_block):
        with_block[_folder_of_job(log)].append(log)
    result = dict(jobs)
    for log, (job, *_) in jobs.items():
        near = with_block[_folder_of_job(log)]
        namesakes = [x for x in near if log == x.with_suffix(".err")]
        owners = namesakes or near
        if job.has_block or len(owners) != 1:
            continue
        *earlier, last = result[owners[0]]
        if namesakes or not (earlier or jobs[owners[0]][0].steps):
            result[owners[0]] = [*earlier, joined([last, job])]
        elif job.steps or job.ran_out_of_memory:
            continue
        del result[log]
    return result


def _recipe_files(log: Path, top: Path, has_block: bool) -> list[Path]:
    """Return the recipes of the nearest job folder. A log with arguments needs only the first."""
    folders = [x for x in log.parents if x == top or top in x.parents]
    folder = next((x for x in folders if (x / RECIPE_NAME).is_file()), None)
    if folder is None:
        return []
    return [folder / RECIPE_NAME, *(() if has_block else sorted(folder.glob("candidates/*.yaml")))]


def _recipe_file_of(log: Path, top: Path, recipes: Mapping[Path, Recipe]) -> Path:
    if not recipes:
        raise InputError(_NO_BLOCK)
    name = manual_runs.layout_name_of(log, top, recipes)
    if file := next((file for file, x in recipes.items() if x.layout.name == name), None):
        return file
    raise InputError(
        "does not say which recipe of its folder it ran. Name it after the layout, as in "
        f"{next(iter(recipes.values())).layout.name}.log."
    )


def recipe_in(log: Path, given: Given) -> Recipe | None:
    """Return the job of a log, if it has the arguments of just one that we can read."""
    try:
        job, *others = jobs_in(log)
        return None if others else _imported(job, None, given).recipe
    except InputError:
        return None


def _imported(job: LoggedJob, beside: Cluster | None, given: Given) -> Imported:
    """Return the job that a block of arguments describes, or raise `InputError` with the reason."""
    if job.launched is None:
        raise InputError("its block of arguments is cut short. Give the whole log of rank 0.")
    fields = {
        **given.cluster_changes(beside),
        **({"gpus": job.launched.gpus} if job.launched.gpus else {}),
    }
    if not (beside or "gpus" in fields):
        raise InputError("its arguments have no world_size. Give gpus=.")
    last_gbs = job.steps[-1].gbs if job.steps else None  # it may still have been ramping up
    keys = {"training": {"gbs": last_gbs} if last_gbs else {}, "model": job.vocab}
    if given.vocab and not (job.vocab or job.launched.logged.get("padded_vocab_size")):
        keys["model"] = {"vocab": given.vocab}
    imported = import_job(Script("logged", job.launched, cluster_with(fields, beside), keys))
    layout, cluster = imported.recipe.layout, imported.recipe.cluster
    has_split = layout.pp == 1 or layout.chunk_layers
    if not has_split or layout.tp * layout.pp * layout.cp * layout.dp != cluster.gpus:
        raise InputError(f"{imported.layout_problems[0]}.")
    return imported


def _run_of_block(name: str, job: LoggedJob, beside: Cluster | None, given: Given) -> Run:
    imported = _imported(job, beside, given)
    run = _measured(name, job, imported.recipe, costed_job(imported))
    return replace(run, row=Row(name, {UNMODELLED: imported.unmodelled}, None))


def _run_of_recipe(name: str, job: LoggedJob, recipe: Recipe, given: Given) -> Run:
    if reasons := reasons_against(recipe):
        raise InputError(f"its recipe cannot have run: {reasons[0]}.")
    fields = {**given.cluster_changes(recipe.cluster), "gpus": recipe.cluster.gpus}
    recipe = replace(recipe, cluster=cluster_with(fields, recipe.cluster))
    return _measured(name, job, recipe, launched_job(recipe))


def _is_early(logged: LoggedJob, recipe: Recipe) -> bool:
    """Return whether the steps are the first from random weights, when experts are least even."""
    arguments = logged.launched.logged if logged.launched else {}
    is_trained = recipe.training.init or any(
        map(arguments.get, ("finetune", "pretrained_checkpoint"))
    )
    last_step = logged.steps[-1].number if logged.steps else None
    return not is_trained and (last_step or 0) <= EARLY_STEPS


def _measured(name: str, logged: LoggedJob, recipe: Recipe, job: Job) -> Run:
    run = replace(planned_run(name, recipe), job=job)
    if recipe.model.experts and _is_early(logged, recipe):
        run = replace(run, job=replace(job, early_routing=True))
    if logged.ran_out_of_memory:
        return replace(run, status=OUT_OF_MEMORY)
    gbs = recipe.training.gbs
    seconds = [step.seconds for step in logged.steps if step.gbs in (None, gbs)]
    if not logged.steps:
        raise InputError("has no step time. The last rank prints it, every --log-interval steps.")
    if len(seconds) <= WARM_UP_LINES:
        raise InputError(
            f"has {len(seconds)} of the {WARM_UP_LINES + 1} step times at gbs {gbs} that it takes "
            "to get past the warm-up."
        )
    steady = seconds[max(WARM_UP_LINES, math.ceil(len(seconds) / 3)) :]
    run = replace(run, step_seconds=statistics.median(steady))
    peaks, pp = logged.allocated_gib, recipe.layout.pp
    stages = {rank * pp // recipe.cluster.gpus for rank in peaks}
    has_all = len(stages) == pp
    if gib := max(peaks.values()) if has_all else peaks.get(0):
        rank = "max" if has_all else "first"
        return replace(run, peak_memory_gib=gib, memory_kind="allocated", memory_rank=rank)
    return run


def without_repeats(runs: Sequence[Run]) -> list[Run]:
    """Keep the median of each layout's timed runs: a job's restarts are no further evidence."""
    repeats = defaultdict(list)
    for run in runs:
        repeats[run.job, run.layouts, run.status].append(run)
    by_time = (sorted(x, key=lambda run: run.step_seconds or 0) for x in repeats.values())
    return [same[(len(same) - 1) // 2] for same in by_time]
