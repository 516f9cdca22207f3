"""Edited copies of the JSON and YAML files that a user's script reads."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from configurator.errors import InputError, named_in, shown
from configurator.files.reading import check_yaml_size, read_json, read_text

SUFFIXES = (".json", ".yaml", ".yml")
_BASE_KEY = "_base_"  # PaddleFleetX: the file to inherit from, relative to this one


class ScriptFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_json = path.suffix.lower() == ".json"
        self._text = read_text(path)
        self._values = read_json(path) if self._is_json else _yaml_values(path, self._text)

    def require_section_of(self, dotted_key: str) -> None:
        with named_in(self.path):
            _with_value(self._values, dotted_key.split("."), None)

    def edited(self, changes: Mapping[str, Any], folder: Path) -> str:
        """Return the text of a copy with `changes`, to be written into `folder`."""
        inherited = self._values.get(_BASE_KEY)
        if isinstance(inherited, str) and not Path(inherited).is_absolute():
            moved = os.path.relpath((self.path.parent / inherited).resolve(), folder.resolve())
            changes = {_BASE_KEY: moved, **changes}
        values = self._values
        with named_in(self.path):
            for dotted_key, value in changes.items():
                values = _with_value(values, dotted_key.split("."), value)
        if self._is_json:
            return json.dumps(values, indent=2) + "\n"
        return _keeping_comments(self._text, changes, values) or yaml.safe_dump(
            values, sort_keys=False
        )


def _yaml_values(path: Path, text: str) -> dict[str, Any]:
    """Parse YAML as Paddle does. `read_yaml` would refuse the script's own `${...}`."""
    with named_in(path):
        try:
            check_yaml_size(text)
            values = yaml.safe_load(text)
        except (yaml.YAMLError, ValueError) as error:
            problem = " ".join(str(error).split())
            raise InputError(f"is not valid YAML: {shown(problem, 200)}") from None
        if not isinstance(values, dict):
            raise InputError("holds no keys and values.")
    return values


def _with_value(section: dict[str, Any], keys: Sequence[str], value: Any) -> dict[str, Any]:
    key, *inner = keys
    if inner:
        if not isinstance(section.get(key), dict):
            raise InputError(
                f"has no section {shown(key)} to hold {shown('.'.join(inner))}. "
                "Add the section, or correct the key."
            )
        value = _with_value(section[key], inner, value)
    return {**section, key: value}


def _keeping_comments(text: str, changes: Mapping[str, Any], wanted: object) -> str | None:
    """Return the text edited in place, or None if that would not give the `wanted` values."""
    try:
        for dotted_key, value in changes.items():
            text = _spliced(text, dotted_key.split("."), value)
        return text if yaml.safe_load(text) == wanted else None
    except (yaml.YAMLError, LookupError):
        return None


def _spliced(text: str, keys: Sequence[str], value: Any) -> str:
    def children(section: yaml.Node) -> dict[str, yaml.Node]:
        return {key.value: child for key, child in section.value}

    section: Any = yaml.compose(text, yaml.SafeLoader)
    for key in keys[:-1]:
        section = children(section)[key]
    if old := children(section).get(keys[-1]):
        start, end = old.start_mark.index, old.end_mark.index
        return text[:start] + (" " if start == end else "") + _on_one_line(value) + text[end:]
    first = section.value[0][0].start_mark
    separator = ", " if section.flow_style else "\n" + " " * first.column
    added = f"{_on_one_line(keys[-1])}: {_on_one_line(value)}{separator}"
    return text[: first.index] + added + text[first.index :]


def _on_one_line(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True, width=math.inf).strip()[1:-1]
