"""Resolving a job's stored request again, and comparing the result with its recipe."""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from configurator.cli.arguments import Arguments, Setting, parse_arguments
from configurator.cli.compose import compose
from configurator.cli.job_settings import JobSettings, job_of
from configurator.cli.keys import CHOSEN_SECTIONS, FILE_KEYS
from configurator.cli.request_digests import recipe_digests, request_digest
from configurator.errors import InputError, shown
from configurator.files.manifest import REQUEST_NAME
from configurator.files.reading import path_exists
from configurator.files.request_file import StoredRequest
from configurator.planning.attempts import recipe_as_planned
from configurator.planning.differences import LAYOUT, Differences, departures, is_among
from configurator.planning.planner import within_budget
from configurator.recipes.schema import Recipe

OF_ONE_COMMAND = ("out", "overwrite", "format", "explain", "objective")  # no folder remembers them


class InputsMissingError(InputError):
    """The files of a request are not on this machine, as when its folder was copied alone."""


@dataclass(frozen=True)
class Standing:
    """A recipe compared with its stored request: where they differ, and which was edited."""

    stored: StoredRequest
    recipe: Recipe
    job: JobSettings
    asked: Recipe  # what the request leads to now, without a layout

    @property
    def departures(self) -> Differences:
        """The fields in which the recipe differs from its request, except edits that were kept."""
        found = self._departures()
        return {path: x for path, x in found.items() if not is_among(path, self.stored.kept)}

    @property
    def kept_departures(self) -> Differences:
        return {
            path: x for path, x in self._departures().items() if is_among(path, self.stored.kept)
        }

    def _departures(self) -> Differences:
        return departures(self.recipe, self.asked, self.job.request.pins)

    @property
    def request_changed(self) -> bool:
        return self.stored.digests.get("request") != request_digest(self.job)

    @property
    def has_same_inputs(self) -> bool:
        """Whether the planner's inputs are known to be unchanged. A calibration has no digest."""
        return not self.request_changed and "calibration" not in self.job.values.by_path

    @property
    def fields_edited(self) -> bool:
        return self._is_edited("recipe")

    @property
    def layout_edited(self) -> bool:
        return self._is_edited(LAYOUT)

    def _is_edited(self, part: str) -> bool:
        return self.stored.digests.get(part) != recipe_digests(self.recipe, self.stored.kept)[part]


def standing_of(
    stored: StoredRequest, recipe: Recipe, *, left_out: tuple[str, ...] = ()
) -> Standing:
    """Compose the request again and compare the recipe with it. Call it in `as_when_planned`."""
    arguments = _arguments(stored)
    settings, places = arguments.settings, arguments.places
    config = compose(settings, places)
    job = job_of(
        config, settings, places, left_out=(*OF_ONE_COMMAND, *left_out), momentary=stored.resolved
    )
    job = job.with_request(within_budget(job.request))
    return Standing(stored, recipe, job, recipe_as_planned(job.request))


def _arguments(stored: StoredRequest) -> Arguments:
    arguments = parse_arguments(stored.arguments)
    if arguments.verb or not all(flag.startswith("--config-") for flag in arguments.flags):
        raise InputError("The arguments may hold only keys, and flags that say where configs are.")
    return arguments


def named_paths(stored: StoredRequest) -> list[str]:
    """Return the folders and files that the request's arguments name."""
    paths = []
    for before, word in zip(("", *stored.arguments), stored.arguments, strict=False):
        key, _, value = word.partition("=")
        if before in ("--config-dir", "--config-path"):
            paths.append(word)
        elif key == "hydra.searchpath":
            paths += re.findall(r"file://([^],'\"$]+)[],'\"]", value)
        elif key in FILE_KEYS and "${" not in value:
            text = Setting(key, key, value).text
            is_name = (
                key in CHOSEN_SECTIONS
                and "/" not in text
                and not text.endswith((".json", ".yaml", ".yml"))
            )
            paths += [] if is_name else [text]
    return paths


@contextlib.contextmanager
def as_when_planned(stored: StoredRequest, folder: Path) -> Iterator[Path]:
    """Enter the directory and the environment of a request. Yields the folder as seen from there.

    A folder that was moved finds its files from the working directory instead.
    """
    here, target = Path.cwd(), folder.resolve()
    outer = {name: os.environ.get(name) for name in stored.environment}
    missing = paths = named_paths(stored)
    try:
        for directory in (target / stored.directory, here) if stored.directory else (here,):
            with contextlib.suppress(OSError):
                os.chdir(directory)
                if not (missing := [path for path in paths if not path_exists(path)]):
                    break
        else:
            raise _missing(missing[0], target / (stored.directory or "."))
        _set_variables(stored.environment)
        yield folder if Path.cwd() == here else Path(os.path.relpath(target))
    finally:
        _set_variables(outer)
        os.chdir(here)


def _missing(path: str, directory: Path) -> InputError:
    """Return the error for an absent input. One that was never committed may just be elsewhere."""
    words = ["git", "log", "--max-count=1", "--format=%h", "--", path]
    with contextlib.suppress(OSError):
        if subprocess.run(words, cwd=directory, capture_output=True).stdout:
            return InputError(
                f"{shown(path, 200)} was moved or deleted. Correct the arguments in {REQUEST_NAME}."
            )
    return InputsMissingError(f"{shown(path, 200)} is not there.")


def _set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
