"""Reads the fields of a recipe from Megatron's flags, by the table that also writes them."""

from collections.abc import Iterable
from dataclasses import MISSING, fields, is_dataclass
from types import SimpleNamespace
from typing import Any, cast

from configurator.fields import field_types
from configurator.megatron.releases import at_least
from configurator.megatron.setting import Config, Setting
from configurator.megatron.settings import SETTINGS
from configurator.recipes.schema import Model
from configurator.review.flags import Flags


def _value(flags: Flags, setting: Setting, key: str = "", kind: type | None = None) -> Any:
    flag = setting.off_flag or setting.flag_name or ""
    if not at_least(flags.release, setting.since):
        return None
    if setting.off_flag:
        return not flags.switch(flag)
    if kind is bool or flags.known[flag].takes == "0":
        return flags.switch(flag)
    if kind is int:
        return flags.count(flag, key, low=int(setting.usual != 0), for_verdict=setting.is_costed)
    return flags.value(flag, key, for_verdict=setting.is_costed)


def defaults_of(cls: Any) -> dict[str, Any]:
    return {field.name: field.default for field in fields(cls) if field.default is not MISSING}


def read_config(flags: Flags, names: Iterable[str]) -> Config:
    """Return the values of these settings, for one of `pairs` to interpret."""
    return {field: _value(flags, SETTINGS[field]) for field in names}


def read_section(flags: Flags, path: str, cls: Any, model: dict[str, Any]) -> dict[str, Any]:
    """Return each field of a recipe's section that is the source of a flag.

    `model` has the model's fields that decide which settings apply. The others' flags do nothing.
    """
    values = {}
    for setting in SETTINGS.values():
        key, flag = setting.source, setting.off_flag or setting.flag_name
        if not (isinstance(key, str) and flag and key.rpartition(".")[0] == path):
            continue
        name = key.rpartition(".")[2]
        kind = field_types(cls)[name].kind
        if setting.applies and not setting.applies(cast(Model, SimpleNamespace(**model))):
            flags.taken.add(flag)
        elif is_dataclass(kind):
            values[name] = read_section(flags, key, kind, model) if flags.switch(flag) else None
        else:
            value = _value(flags, setting, key, kind)
            values[name] = setting.usual if value is None else value
    return values
