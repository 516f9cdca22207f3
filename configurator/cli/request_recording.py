"""Recording the request (request.yaml) that a command leaves in a job's folder."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from configurator.cli.arguments import ConfigPlaces, Setting, parse_arguments
from configurator.cli.job_settings import JobSettings
from configurator.cli.keys import FILE_KEYS, VERB_OPTIONS
from configurator.cli.launch_header import header_words, read_header
from configurator.cli.request_digests import recipe_digests, request_digest
from configurator.cli.request_replay import (
    OF_ONE_COMMAND,
    Standing,
    as_when_planned,
    named_paths,
    standing_of,
)
from configurator.engines.command import RECIPE_NAME
from configurator.errors import ConfiguratorError
from configurator.fields import NOT_TEXT
from configurator.files.reading import path_exists
from configurator.files.recipe_file import read_recipe
from configurator.files.request_file import StoredRequest, read_request
from configurator.files.writing import is_edited
from configurator.planning.differences import FP8_RECIPE, LAYOUT, differences, is_among
from configurator.recipes.schema import Recipe


def request_for_folder(
    job: JobSettings, folder: Path, recipe: Recipe, *, keeps_layout: bool = False
) -> StoredRequest | None:
    """Return the request to store in the folder into which `job` writes `recipe`."""
    if job.is_from_own_recipe(folder):
        return carried_request(folder, recipe, job.settings, keeps_layout=keeps_layout)
    words = _words(job.settings, job.places)
    if any(map(NOT_TEXT.search, words)):  # YAML cannot hold such a file's name
        return None
    request = StoredRequest(arguments=words, kept=(LAYOUT,) if keeps_layout else ())
    return sealed(request, job, folder, recipe)


def sealed(request: StoredRequest, job: JobSettings, folder: Path, recipe: Recipe) -> StoredRequest:
    """Add the digests, directory and environment that let `check` detect later edits."""
    paths = [*named_paths(request), recipe.training.init, recipe.launch.entrypoint]
    # A name without a slash may still be a folder here.
    reads_files = any(paths) or any(path_exists(str(x)) for x in job.values.names.values())
    directory = Path(os.path.relpath(Path.cwd(), folder.resolve())).as_posix()
    return replace(
        request,
        directory=directory if reads_files else None,
        environment=job.values.environment,
        resolved=job.values.momentary,
        digests={"request": request_digest(job), **recipe_digests(recipe, request.kept)},
    )


def _words(settings: Sequence[Setting], places: ConfigPlaces) -> tuple[str, ...]:
    """Return the arguments that plan the job again, with paths that work in another clone."""
    wanted = [
        x._replace(value=_relative(x.value)) if x.path in FILE_KEYS else x
        for x in settings
        # An `out` may be all that refers to a key of the team's.
        if (
            x.path not in (*OF_ONE_COMMAND, *VERB_OPTIONS["tune"])
            or (x.path == "out" and "${" in x.value)
        )
        and not x.is_for_sweeps
    ]
    return (*map(_relative, places.words), *map(str, wanted))


def _relative(word: str) -> str:
    is_inside = Path(word).is_absolute() and Path(word).is_relative_to(Path.cwd())
    return f"./{Path(word).relative_to(Path.cwd()).as_posix()}" if is_inside else word


def earlier_request(folder: Path, recipe: Recipe) -> StoredRequest | None:
    """Return a folder's request.yaml, or else the command in its recipe's header if still valid."""
    if stored := read_request(folder):
        return stored
    header = read_header(folder / RECIPE_NAME)
    with contextlib.suppress(ConfiguratorError, ValueError):
        if header.command and header.is_of_plan:
            found = standing_of(StoredRequest(arguments=header_words(header.command)), recipe)
            # With no file to edit, any departure is one between releases.
            is_untouched = not (named_paths(found.stored) or is_edited(folder, RECIPE_NAME))
            holds = is_untouched or not found.departures
            if holds and not found.job.is_from_own_recipe(folder):
                return sealed(found.stored, found.job, folder, recipe)
    return None


def carried_request(
    folder: Path, recipe: Recipe, settings: Sequence[Setting], *, keeps_layout: bool = False
) -> StoredRequest | None:
    """Return a folder's request after a command made `recipe` from the folder's own.

    The request takes on the command's `settings`, and keeps what else the command or an edit
    changed. If the request has changed since the last plan, the folder stays out of date.
    """
    try:
        old = read_recipe(folder / RECIPE_NAME)
    except ConfiguratorError:  # the command read a candidate
        old = recipe
    if (stored := earlier_request(folder, old)) is None:
        return None
    changed = differences(old, recipe)
    kept = [x for x in stored.kept if x != LAYOUT or old.layout == recipe.layout]
    if keeps_layout:
        kept.append(LAYOUT)
    with contextlib.suppress(ConfiguratorError), as_when_planned(stored, folder) as inner:
        before = standing_of(stored, old, left_out=("report",))
        after = _with_settings(before, recipe, settings)
        typed = [x.path for x in settings if x.path in after.job.values.own_paths]
        kept = [path for path in kept if not is_among(path, typed)]
        if before.layout_edited and old.layout == recipe.layout:
            kept.append(LAYOUT)
        only_edited = before.fields_edited and not before.request_changed
        outdated = () if only_edited else before.departures.keys() - changed.keys()
        departures = replace(after, stored=replace(after.stored, kept=tuple(kept))).departures
        kept += [kept_path(path) for path in departures if path not in outdated]
        request = sealed(replace(after.stored, kept=_unique(kept)), after.job, inner, recipe)
        stale = []
        if before.request_changed:
            stale = ["request", "recipe"] if before.fields_edited else ["request"]
        digests = {**request.digests, **{x: stored.digests.get(x, "") for x in stale}}
        return replace(request, digests=digests)
    # The request cannot be asked here, so all that the command changed is kept.
    requested = (x for x in changed if x == FP8_RECIPE or not is_among(x, [LAYOUT, "kernels"]))
    paths = _unique([*kept, *requested])
    was_edited = stored.digests.get("recipe") != recipe_digests(old, stored.kept)["recipe"]
    digests = {**stored.digests, **({} if was_edited else recipe_digests(recipe, paths))}
    return replace(stored, kept=paths, digests=digests)


def _with_settings(before: Standing, recipe: Recipe, settings: Sequence[Setting]) -> Standing:
    """Compare the recipe with the request plus `settings`, or without them if they clash."""
    own = [x for x in settings if x.path != "recipe"]
    earlier = parse_arguments(before.stored.arguments)
    by_path = {x.path: x for x in (*earlier.settings, *own)}
    stored = replace(before.stored, arguments=_words(list(by_path.values()), earlier.places))
    with contextlib.suppress(ConfiguratorError):
        return standing_of(stored, recipe, left_out=("report",))
    return replace(before, recipe=recipe)


def kept_path(path: str) -> str:
    """Return the entry of `kept` for a field. A layout is kept whole."""
    return LAYOUT if is_among(path, [LAYOUT]) else path


def _unique(paths: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(paths))
