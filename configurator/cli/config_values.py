"""Hydra's composed config as plain, checked values, each under its one path."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import MISSING, BooleanNode, DictConfig, FloatNode, IntegerNode, OmegaConf
from omegaconf.errors import ValidationError

from configurator.cli.interpolation import (
    Scope,
    as_literal,
    environment_variables,
    has_interpolation,
    is_literal,
    momentary_calls,
    referenced_keys,
)
from configurator.cli.keys import (
    CHOSEN_SECTIONS,
    DEFAULTS,
    GROUPS,
    LIBRARIES_PATH,
    OPTIONS,
    SELECTORS,
    config_key,
    is_choice,
    is_our_key,
    is_pattern,
    path_fields,
    path_of,
    unknown_key,
)
from configurator.errors import InputError, shown
from configurator.fields import KIND_NAMES, checked, leaves, nested
from configurator.files.reading import escape_interpolations, map_text
from configurator.layouts.columns import AXES
from configurator.layouts.pins import read_libraries
from configurator.recipes.hardware import NODE_KEYS
from configurator.secrets import is_secret_variable

# Where the config source leaves what only the files themselves show.
FILE_NOTES = "_files_"
PACKAGE_HINT = "A file that sets top-level keys starts with the line: # @package _global_"
_NODES: dict[type, Any] = {int: IntegerNode, float: FloatNode, bool: BooleanNode}
_OF_CHOSEN_FILES = {"model.training.": "training.", "cluster.launch.": "launch."}
_OF_SECTIONS = {
    **{f"{group}.base": group for group in CHOSEN_SECTIONS},
    **{f"gpu.{key}": f"cluster.gpu.{key}" for key in NODE_KEYS},
}


@dataclass(frozen=True)
class ConfigValues:
    by_path: Mapping[str, Any]
    unresolved: Mapping[str, Any]  # the same as they were written, with the team's own keys
    own_paths: Collection[str]  # those that no model, GPU or cluster file gave
    environment: Mapping[str, str | None]  # the variables that the values depend on
    momentary: Mapping[str, str]  # what ${now:...} and ${hydra:...} gave

    @property
    def names(self) -> dict[str, Any]:
        """The values of `model`, `gpu`, `cluster` and `recipe`; None for a file without a base."""
        return {path: x for path, x in self.by_path.items() if path in SELECTORS}

    @property
    def sections(self) -> dict[str, Any]:
        return nested({path: x for path, x in self.by_path.items() if path not in SELECTORS})

    @property
    def interpolated(self) -> dict[str, Any]:
        return {
            path: value
            for path, value in self.unresolved.items()
            if has_interpolation(value) and not is_literal(path)
        }


def read_values(
    config: DictConfig,
    planned: Mapping[str, Any] | None = None,
    *,
    skip_unresolved: bool = False,
    left_out: Collection[str] = (),
    momentary: Mapping[str, str] | None = None,
) -> ConfigValues:
    """Return the values that a config sets, resolved and checked.

    Interpolations may also refer to `planned` values, by path. `momentary` holds stored results of
    resolvers that would give another result now.
    """
    root: Any = OmegaConf.to_container(config)
    root.pop("hydra", None)
    notes = root.pop(FILE_NOTES, {})
    foreign = {key: root.pop(key) for key in list(root) if not is_our_key(str(key))}
    _require_used(foreign, referenced_keys([root, foreign]), notes)
    keys, written = _by_path(root)
    for path, file in notes.get("mandatory", {}).items():
        if path not in written:
            raise InputError(f"{file}: leaves {config_key(path)} to be set, and nothing sets it.")

    unresolved = {**dict(leaves(foreign)), **written}
    planned, calls = map_text(dict(planned or {}), escape_interpolations), dict(momentary or {})
    scope, values = None, dict(DEFAULTS)
    for path, value in written.items():
        if path in left_out:
            continue
        if is_literal(path):
            values[path] = checked_value(keys[path], path, as_literal(value))
        elif not has_interpolation(value):
            values[path] = checked_value(keys[path], path, value)
        else:
            known = {**(planned or {}), **unresolved}
            scope = scope or Scope(config, known, notes.get("choices", {}), calls)
            with contextlib.suppress(InputError) if skip_unresolved else contextlib.nullcontext():
                values[path] = _resolved(scope, keys[path], path, value)
    unresolved = {path: x for path, x in unresolved.items() if path not in left_out}
    own_paths = {path for path, key in keys.items() if key == config_key(path) or path in SELECTORS}
    of_job = [x for path, x in unresolved.items() if path != "out" and not is_literal(path)]
    variables = sorted({*environment_variables(of_job), *notes.get("variables", ())})
    calls = {call: calls[call] for call in sorted(momentary_calls(of_job) & calls.keys())}
    return ConfigValues(values, unresolved, own_paths, _environment(variables), calls)


def _environment(names: Sequence[str]) -> dict[str, str | None]:
    if secret := next(filter(is_secret_variable, names), None):
        raise InputError(
            f"${{oc.env:{secret}}} looks like a secret, and recipes get committed. Export it in "
            "the shell that runs launch.sh; the job inherits it."
        )
    return {name: os.environ.get(name) for name in names}


def _require_used(foreign: Mapping[str, Any], used: set[str], notes: Mapping[str, Any]) -> None:
    """Refuse a key that is none of ours, unless an interpolation refers to it."""
    for key in (x for x in foreign if x not in used and x not in notes.get("referenced", ())):
        message, file = str(unknown_key(str(key))), notes.get("origins", {}).get(key)
        if key == "experiment" and not isinstance(foreign[key], dict):
            message = "There is no folder of experiments. Name its parent with --config-dir DIR."
        elif isinstance(foreign[key], dict) and not file:
            message = f"Nothing refers to the section {shown(key)}. {PACKAGE_HINT}"
        raise InputError(f"{file}: {message}" if file else message)


def _by_path(root: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """Return for each path that is set the key that sets it, and its value."""
    found = {key: value for key, value in leaves(root) if value != MISSING}
    _refuse_hidden_choices(found)
    if "cluster.gpu.base" in found:  # the cluster's own GPU, which stands in for a choice
        if "gpu.base" in found:
            found = {key: x for key, x in found.items() if not key.startswith("cluster.gpu.")}
        else:
            found["gpu.base"] = found.pop("cluster.gpu.base")
        found.setdefault("cluster.base", None)
    keys = {path: key for _, path, key in sorted(_ranked(found), key=lambda x: x[0])}
    is_unset = [x for x in keys if x in (*OPTIONS, "recipe") and found[keys[x]] is None]
    keys = {path: key for path, key in keys.items() if path not in is_unset}
    return keys, {path: found[key] for path, key in keys.items()}


def _refuse_hidden_choices(found: Mapping[str, Any]) -> None:
    """Refuse a plain `model: name` in a file that Hydra read itself. It would beat an override."""
    for group in GROUPS:
        chosen = found.get(f"launch.{group}", found.get(group))
        if group in found and (group in CHOSEN_SECTIONS or chosen != found[group]):
            raise InputError(
                f"A file sets {group}: {shown(found[group])} as a plain value, which hides Hydra's "
                f"choice. Put this in its defaults list: override /{group}: NAME"
            )


def _ranked(keys: Collection[str]) -> Iterator[tuple[int, str, str]]:
    """Yield (precedence, path, key) for each key. Short keys beat long ones, which beat files."""
    for key in keys:
        prefix = next((x for x in _OF_CHOSEN_FILES if key.startswith(x)), "")
        path = path_in_config(_OF_CHOSEN_FILES.get(prefix, "") + key.removeprefix(prefix))
        yield 0 if prefix else 1 + (key == config_key(path)), path, key


def path_in_config(key: str) -> str:
    """Return the path of a key as it stands in Hydra's config, where choices are sections."""
    if key.removeprefix("cluster.") in _OF_SECTIONS and key.startswith("cluster.gpu."):
        return key
    return _OF_SECTIONS.get(key) or path_of(key)


def _resolved(scope: Scope, key: str, path: str, written: Any) -> Any:
    value = scope.resolved(key, written)
    try:
        return checked_value(key, path, value)
    except InputError as error:
        raise InputError(
            f"{key}={shown(written)} never resolved to a valid value: {error}"
        ) from None


def checked_value(key: str, path: str, value: Any) -> Any:
    """Return a value as its field stores it. Text that spells a number counts as one."""
    if is_choice(path) or path in AXES:
        value = map_text(value, str.upper if is_pattern(path) else str.lower)
    if path == LIBRARIES_PATH:
        return list(read_libraries(key, value))
    if path == "training.lora_targets" and isinstance(value, str):
        return [value]
    expected = path_fields().get(path)
    if expected is None or expected.kind not in KIND_NAMES:
        return value  # lists and sections are checked where they are built
    if path == "training.tokens" or (path == "command" and isinstance(value, list)):
        return value  # these have spellings of their own
    if path == "launch.megatron" and isinstance(value, float):
        value = f"{value:.2f}"
    if expected.kind in _NODES and isinstance(value, str | int):
        with contextlib.suppress(ValidationError):  # `checked` has the better message
            value = _NODES[expected.kind]().validate_and_convert(value)
    return checked(key, value, expected)
