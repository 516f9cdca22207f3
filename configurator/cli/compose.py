"""Hydra composes the chosen groups and the overrides over the typed schema."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from configurator.cli.arguments import Setting
from configurator.cli.expanding import parse_value
from configurator.cli.groups import Choice
from configurator.cli.keys import SECTIONS, config_schema, path_of, path_types
from configurator.errors import InputError, match_name, named_in, shown, suggestion
from configurator.fields import KIND_NAMES, checked, checked_as, field_types
from configurator.files.reading import escape_interpolations, map_text, unescape_interpolations
from configurator.layouts.columns import AXES
from configurator.recipes.hardware import shipped_names
from configurator.recipes.schema import Launch, Model, Training

_LAUNCH_GROUPS = {"launch.engine": "engine", "launch.launcher": "launcher"}
_REFUSALS = (HydraException, OmegaConfBaseException)


def compose(choices: Mapping[str, Choice], settings: Sequence[Setting]) -> dict[str, Any]:
    """Return the values that were set, as plain nested data. Nothing is ever interpolated."""
    _register_schema()
    overrides = [_override(setting) for setting in settings]
    for group, choice in choices.items():
        _check_file(choice)
        node = map_text(choice.fields, escape_interpolations)
        ConfigStore.instance().store("chosen", node, group=group, package="_global_")
        overrides.append(f"{group}=chosen")
    try:
        config = _composed(overrides)
    except _REFUSALS as error:
        raise _as_input_error(error, choices, settings) from None
    return dict(map_text(_only_set(OmegaConf.to_container(config)), unescape_interpolations))


def _composed(overrides: list[str]) -> DictConfig:
    with hydra.initialize_config_module("configurator.conf", version_base="1.3"):
        return hydra.compose("config", overrides)


@functools.cache
def _register_schema() -> None:
    ConfigStore.instance().store("schema", config_schema())


def _override(setting: Setting) -> str:
    path = setting.path
    if setting.variable:
        try:
            path_of(setting.key.lower())
            hint = f"Did you mean {setting.key.lower()}?"
        except InputError:
            hint = "It can set a variable only where a launch script is read."
        raise InputError(f"{shown(setting.key)} is not a key. {hint}")
    if group := _LAUNCH_GROUPS.get(path):
        return f"{group}@launch={match_name(setting.key, setting.text, shipped_names(group))}"
    if setting.text == MISSING:
        raise InputError(f"{shown(setting)} has no value.")
    value = setting.value.lower() if setting.is_choice or path in AXES else setting.value
    if setting.is_text:
        value = _literal(setting.key, setting._replace(value=value).text)
    elif (words := setting.words) is not None:
        value = f"[{','.join(_literal(setting.key, word) for word in words)}]"
    elif not value.replace(".", "").isalnum() or not value.isascii():
        parse_value(setting)  # its error names the setting, and Hydra's does not
    if path.startswith("launch.env."):
        Launch(env={path.removeprefix("launch.env."): ""})  # a bad name would trip Hydra's parser
    open_section = path.startswith(("launch.env", "model.rope_scaling"))
    return f"{'++' * open_section}{path}={value}"


def _literal(key: str, text: str) -> str:
    escaped = escape_interpolations(checked_as(key, text, str))
    return QuotedString(escaped, Quote.single).with_quotes()


def _check_file(choice: Choice) -> None:
    """Before Hydra sees a file, so that a mistake is told with the file's name and a hint."""
    with named_in(choice.file):
        for section, values in choice.fields.items():
            _check_section(section, values, SECTIONS[section])


def _check_section(path: str, values: Any, cls: Any) -> None:
    if not isinstance(values, dict):
        raise InputError(f"{path}={shown(values)} must be a section of keys and values.")
    known = field_types(cls)
    for name, value in values.items():
        key = f"{path}.{shown(name)}"
        if name not in known:
            misplaced = cls is Model and name in field_types(Training)
            hint = "Put it under training:." if misplaced else suggestion(str(name), known)
            raise InputError(f"{key} is not a key. {hint}")
        expected = known[name]
        if value == MISSING:
            raise InputError(f"{key}={value} has no value.")
        if dataclasses.is_dataclass(expected.kind):
            if value is not None or not expected.optional:
                _check_section(key, value, expected.kind)
        # Hydra converts a quoted number, and tokens and data have spellings of their own.
        elif expected.kind is str or not (isinstance(value, str) or name in ("tokens", "data")):
            checked(key, value, expected)


def _as_input_error(
    error: BaseException, choices: Mapping[str, Choice], settings: Sequence[Setting]
) -> InputError:
    """Blame the first setting that Hydra also refuses alone, or else the files."""
    for setting in settings:
        try:
            _composed([_override(setting)])
        except _REFUSALS:
            return InputError(f"{shown(setting)} must be {_kind_at(setting.path)}.")
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__ or cause.__context__
    path = str(getattr(cause, "full_key", ""))
    files = ", ".join(str(choice.file) for choice in choices.values() if choice.file)
    if cause is None or not path:
        return InputError(f"{files}: {shown(str(error).splitlines()[0], 200)}".lstrip(": "))
    return InputError(
        f"{files}: {path}={shown(cause.value)} must be {_kind_at(path)}.".lstrip(": ")
    )


def _kind_at(path: str) -> str:
    return KIND_NAMES.get(path_types().get(path, Any), "something else")


def _only_set(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    inner = {key: _only_set(value) for key, value in values.items()}
    return {key: value for key, value in inner.items() if value not in (MISSING, {})}
