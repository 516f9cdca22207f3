"""Runs that the user launched: which log in a folder belongs to which layout."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from configurator.engines import rules_for
from configurator.engines.command import RECIPE_NAME
from configurator.errors import InputError, shown
from configurator.files.recipe_file import read_recipe
from configurator.layouts.rules import broken_rules
from configurator.measurements.runs import cells_of
from configurator.recipes.schema import Recipe
from configurator.tune.history import difference, job_digest
from configurator.tune.layout_names import LAYOUT_NAME, with_named_layout
from configurator.tune.records import Metric, Option
from configurator.tune.trial_outcome import LOCK_NAME

MAX_FILES = 20_000
HEAD_BYTES = 2**16
_LOG = re.compile(
    r".*\.(log|out|err|txt|[oe]\d+)(\.\d+)?|metrics\.jsonl|workerlog\.\d+|std(out|err)"
)
_SLURM_LOG = re.compile(r"slurm-([0-9]+)\.(?:out|err)")
_NOT_OF_A_RUN = re.compile(r"\..*|checkpoints.*|step-\d+|data-cache|tensorboard")


class Found(NamedTuple):
    logs: dict[str, list[Path]]  # by the name of an option
    options: list[Option]  # also those that have a recipe but no log
    strays: list[Path]
    is_from_arguments: bool  # in the logs, since there is no recipe


def is_log(file: Path) -> bool:
    return bool(_LOG.fullmatch(file.name))


def files_in(folder: Path) -> Iterator[Path]:
    """Yield the files under a folder, in the same order on any file system."""
    count = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(x for x in folders if not _NOT_OF_A_RUN.fullmatch(x))
        if (count := count + 1 + len(names)) > MAX_FILES:
            raise InputError(f"logs={shown(folder, 200)} holds more than {MAX_FILES:,} files.")
        files = (Path(parent, x) for x in sorted(names) if not _NOT_OF_A_RUN.fullmatch(x))
        yield from (file for file in files if file.is_file())


def _recipes(files: list[Path]) -> dict[Path, Recipe]:
    """Return the recipes among the files. Only a plan's own YAML files must be readable."""
    recipes = {}
    for file in (x for x in files if x.suffix in (".yaml", ".yml")):
        if (file.parent.parent / LOCK_NAME).exists():
            continue  # a trial's, which is cut short and saves nothing
        try:
            recipes[file] = read_recipe(file)
        except InputError:
            if file.name == RECIPE_NAME or file.parent.name == "candidates":
                raise
    return recipes


def find_runs(
    folder: Path, base: Recipe | None, recipe_in: Callable[[Path], Recipe | None]
) -> Found:
    """Return the logs under a folder, by layout.

    Without `base`, the job is that of the folder's own recipes, or else that which `recipe_in`
    reads from each log.
    """
    if not folder.is_dir():
        raise InputError(f"logs={shown(folder, 200)} is not a folder.")
    files = list(files_in(folder))
    recipes = _recipes(files)
    if is_from_arguments := not (base or recipes):
        recipes = {log: x for log in filter(is_log, files) if (x := recipe_in(log))}
    base = base or next(iter(recipes.values()), None)
    if base is None:
        raise InputError(
            f"logs={shown(folder, 200)} holds no recipe, and no log with Megatron's arguments. "
            "Name the job as well, with recipe= or with the keys that planned it."
        )
    options: dict[str, Option] = {}
    for file, recipe in recipes.items():
        same_launch = replace(recipe, launch=base.launch)
        if job_digest(same_launch, Metric()) != job_digest(base, Metric()):
            raise InputError(
                f"{file} is of another job: {difference(base, cells_of(same_launch))}. "
                "Keep the runs of one job in a folder."
            )
        if problems := broken_rules(recipe, rules_for(recipe)):
            raise InputError(f"{file}: {problems[0]}.")
        whole = replace(base, model=recipe.model, layout=recipe.layout, launch=recipe.launch)
        options.setdefault(recipe.layout.name, Option(recipe.layout.name, whole))
    found = Found({}, [], [], is_from_arguments)
    for log in filter(is_log, files):
        name = layout_name_of(log, folder, recipes)
        if name and name not in options and (named := with_named_layout(base, name)):
            options[name] = Option(name, named)
        (found.logs.setdefault(name, []) if name in options else found.strays).append(log)
    logs = {name: of_last_job(paths) for name, paths in found.logs.items()}
    return found._replace(logs=logs, options=list(options.values()))


def of_last_job(logs: list[Path]) -> list[Path]:
    """Return the logs without the Slurm logs of earlier submissions of the same job."""
    ids = {log: int(match[1]) for log in logs if (match := _SLURM_LOG.fullmatch(log.name))}
    return [log for log in logs if log not in ids or ids[log] == max(ids.values())]


def layout_name_of(log: Path, top: Path, recipes: Mapping[Path, Recipe]) -> str:
    """Return the name of the layout that a log is of, or "" if nothing tells it."""
    if log in recipes:
        return recipes[log].layout.name
    if in_path := [match[0] for match in LAYOUT_NAME.finditer(str(log.relative_to(top)))]:
        return in_path[-1]
    if namesake := recipes.get(log.with_suffix(".yaml")):
        return namesake.layout.name
    beside = next((x for x in log.parents if x / RECIPE_NAME in recipes), None)
    # Any candidate's log may have been put into a plan's folder, but not its metrics.
    if beside and (log == beside / "metrics.jsonl" or not (beside / "candidates").is_dir()):
        # Metrics outlive a new plan, and run on through a resume under another layout.
        saved = _saved_layouts(beside) if log.name == "metrics.jsonl" else None
        saved = saved or {recipes[beside / RECIPE_NAME].layout.name}
        return saved.pop() if len(saved) == 1 else ""
    try:
        with log.open("rb") as file:
            printed = LAYOUT_NAME.search(file.read(HEAD_BYTES).decode(errors="replace"))
    except OSError:
        return ""
    return printed[0] if printed else ""


def _saved_layouts(run: Path) -> set[str]:
    return {read_recipe(x).layout.name for x in run.glob(f"checkpoints/step-*/{RECIPE_NAME}")}
