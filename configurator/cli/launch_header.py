"""Reading back what the header of a launch file records: its command, and an export's keys."""

import contextlib
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from configurator.cli.arguments import Setting, parse_arguments
from configurator.cli.compose import typed_values
from configurator.cli.file_headers import MEASURED
from configurator.cli.job_settings import launch_keys
from configurator.engines.command import RECIPE_NAME, SCRIPT_NAME
from configurator.errors import InputError
from configurator.launchers.sagemaker.paths import BUNDLE_NAME
from configurator.planning.resolving import with_launch
from configurator.recipes.schema import Recipe
from configurator.review.launch_text import bundled_texts, text_or_empty

# The manifest holds no digest of such a recipe, so it cannot show that the edit was later undone.
FROM_EDITED_RECIPE = f"From a {RECIPE_NAME} that was edited, or not written by configure."
_MADE_BY = re.compile(r"^# Made by: (configure\b.*)", re.MULTILINE)
_MEASURED = re.compile(f"^# ({MEASURED} .*)", re.MULTILINE)
_ESCAPED_WORD = re.compile(r"(?<!\S)\$'((?:[^'\\]|\\x[0-9a-f]{2})*)'")  # which shlex cannot read


class Header(NamedTuple):
    command: str  # empty if the file has no header of ours
    is_from_edited_recipe: bool
    measured: str | None  # the tuner's line

    @property
    def is_of_export(self) -> bool:
        return self.command.startswith("configure export ")

    @property
    def is_of_plan(self) -> bool:
        return not (self.is_of_export or self.command.startswith("configure tune "))


def read_header(path: Path) -> Header:
    is_bundle = path.name == BUNDLE_NAME
    text = bundled_texts(path).get(SCRIPT_NAME, "") if is_bundle else text_or_empty(path)
    made_by, measured = _MADE_BY.search(text), _MEASURED.search(text)
    return Header(
        command=made_by[1] if made_by else "",
        is_from_edited_recipe=FROM_EDITED_RECIPE in text,
        measured=measured[1] if measured else None,
    )


def as_exported(path: Path, recipe: Recipe) -> tuple[Recipe, list[Setting]]:
    """Apply the launch keys that a file was exported with to the recipe beside it.

    An export leaves a recipe as it is if only such keys differ. Also returns those keys.
    """
    if keys := export_settings(path):
        with contextlib.suppress(InputError):
            return with_launch_settings(recipe, keys), keys
    return recipe, []


def with_launch_settings(recipe: Recipe, settings: Sequence[Setting]) -> Recipe:
    return with_launch(recipe, launch_keys(typed_values(settings)))


def export_settings(path: Path) -> list[Setting]:
    """Return the launch keys in a file's header, unless the recipe beside it holds them."""
    header = read_header(path)
    is_in_recipe = header.command == read_header(path.with_name(RECIPE_NAME)).command
    if header.is_of_export and not is_in_recipe:
        with contextlib.suppress(InputError, ValueError):  # the comment was edited
            settings = parse_arguments(
                [x for x in header_words(header.command) if "=" in x]
            ).settings
            return [setting for setting in settings if setting.path.startswith("launch.")]
    return []


def header_words(command: str) -> tuple[str, ...]:
    """Return the words after `configure` in a header's command."""

    def requoted(word: re.Match[str]) -> str:
        raw = re.sub(rb"\\x(..)", lambda x: bytes.fromhex(x[1].decode()), word[1].encode())
        return shlex.quote(raw.decode(errors="surrogateescape"))

    return tuple(shlex.split(_ESCAPED_WORD.sub(requoted, command))[1:])
