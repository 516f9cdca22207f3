"""A team's YAML file, checked and arranged for Hydra to merge."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from omegaconf import MISSING

from configurator.cli.config_values import FILE_NOTES, checked_value, path_in_config
from configurator.cli.groups import cluster_file_fields, gpu_file_fields, model_file_fields
from configurator.cli.interpolation import (
    as_literal,
    environment_variables,
    has_interpolation,
    is_literal,
    referenced_keys,
    require_readable,
)
from configurator.cli.keys import GROUPS, SECTIONS, config_key, is_our_key
from configurator.errors import InputError, named_in, shown, suggestion
from configurator.fields import checked_as, field_types, leaves, nested
from configurator.files.reading import escape_interpolations, map_text, unescape_interpolations
from configurator.recipes.schema import Training

CHOICES = "_choices_"  # the group of the entries that stand for a plain `model: name`
# The section of a model's or a cluster's file that holds settings rather than facts.
_SETTINGS = {"model": "training", "cluster": "launch"}


def option_values(group: str, values: dict[str, Any], file: Path, folders: Sequence[Path]) -> Any:
    """Return the config for a model, GPU or cluster file, which may name its `base`."""
    defaults = values.pop("defaults", None)
    section = _SETTINGS.get(group, "")
    with named_in(file):
        settings = values.pop(section, None) or {}
        if not isinstance(settings, dict):
            raise InputError(f"{section}={shown(settings)} must be a section of keys and values.")
        if defaults is None:  # then its facts are plain data
            values = map_text(values, unescape_interpolations)
        read = {"model": model_file_fields, "gpu": gpu_file_fields, "cluster": cluster_file_fields}
        values = read[group](values, file, folders, extends=defaults is not None)
        if defaults is None:
            values = map_text(values, escape_interpolations)
        if group == "model" and (keys := values.keys() & field_types(Training).keys()):
            raise InputError(f"model.{min(keys)} is not a key. Put it under training:.")
        for name, value in values.items():
            if name != "base":
                _require_field(group, name)
                _checked_leaves({name: value}, f"{group}.")
        if settings:
            values[section] = nested(_checked_leaves(settings, f"{section}."))[section]
    if defaults is None:
        return values
    return {"defaults": _with_self(defaults), **values}


def _require_field(group: str, name: str) -> None:
    if group in SECTIONS and name not in (known := field_types(SECTIONS[group])):
        raise InputError(f"{group}.{shown(name)} is not a key. {suggestion(str(name), known)}")


def _checked_leaves(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    checked = {}
    for key, value in leaves(values, prefix):
        if value == MISSING:
            raise InputError(f"{key}={value} has no value.")
        checked[key] = _checked(key, path_in_config(key), value)
    return checked


def _checked(key: str, path: str, value: Any) -> Any:
    """Return a value for OmegaConf. It is checked now, while its file is known."""
    if is_literal(path):
        return map_text(as_literal(value), escape_interpolations)
    if has_interpolation(value):
        require_readable(key, value)
    elif value is not None or "." in path:  # null takes an option back
        checked_value(key, path, value)
    return value


def experiment_values(values: dict[str, Any], file: Path, own_group: str) -> dict[str, Any]:
    """Return the config for a file that sets top-level keys.

    Every key gets the spelling of the command line's overrides, and a plain `model: name` becomes
    an entry of the defaults list, so that Hydra's order alone decides which value wins.
    """
    defaults = values.pop("defaults", [])
    others = {key: values.pop(key) for key in list(values) if not is_our_key(str(key))}
    name = escape_interpolations(str(file))
    with named_in(file):
        if not isinstance(defaults, list):
            raise InputError("defaults must be a list.")
        mandatory = {path_in_config(key): name for key, x in leaves(values) if x == MISSING}
        keys = _by_short_key(values)
        groups = [group for group in GROUPS if group in keys and group != own_group]
        choices = {group: checked_as(group, keys.pop(group), str) for group in groups}
    notes = {
        "mandatory": mandatory,
        "origins": dict.fromkeys(others.keys() - {"hydra"}, name),
        "referenced": dict.fromkeys(referenced_keys([values, others]), True),
        "variables": dict.fromkeys(environment_variables([defaults, choices]), True),
    }
    defaults = _with_choices(_with_self(defaults), choices)
    return {"defaults": defaults, **nested(keys), **others, FILE_NOTES: notes}


def with_short_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values under the keys that the command line's overrides go to."""
    return nested(_by_short_key(values))


def _by_short_key(values: Mapping[str, Any]) -> dict[str, Any]:
    keys = {}
    for key, value in leaves(values):
        path = path_in_config(key)
        short = key if key.endswith(".base") else config_key(path)
        if short in keys:
            raise InputError(f"sets {short} twice, in two spellings. Keep one.")
        if value != MISSING:
            is_comparison = path == "cluster.gpus" and isinstance(value, list)
            keys[short] = value if is_comparison else _checked(key, path, value)
    return keys


def _with_choices(defaults: list[Any], choices: Mapping[str, str]) -> list[Any]:
    """Add a defaults entry for each plain `model: name`, at the place of the file's `_self_`."""
    overrides = [n for n, x in enumerate(defaults) if str(x).startswith("{'override ")]
    place = min([defaults.index("_self_"), *overrides])
    entries = [f"/{CHOICES}/{group}/{quote(name, safe='')}" for group, name in choices.items()]
    return [*defaults[:place], *entries, *defaults[place:]]


def choice_values(config_path: str) -> dict[str, Any]:
    """Return the config behind an entry that `_with_choices` added.

    It is a config of its own, since an override in the file itself would ignore Hydra's order.
    """
    _, group, name = config_path.split("/")
    return {"defaults": [{f"override /{group}": unquote(name)}]}


def _with_self(defaults: Any) -> Any:
    """Add a missing `_self_` at Hydra's default place, which avoids Hydra's warning."""
    return (
        [*defaults, "_self_"]
        if isinstance(defaults, list) and "_self_" not in defaults
        else defaults
    )
