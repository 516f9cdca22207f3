"""Parses pins: the values to which the user restricts a layout axis."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from configurator.errors import InputError, match_name, shown
from configurator.fields import checked, field_types
from configurator.layouts.columns import AXES
from configurator.recipes.layout import LIBRARIES, Layout

Pins = Mapping[str, tuple[Any, ...]]  # the allowed values of each axis that is not left free

# The axes that say more about one mode of `recompute`, and mean nothing under another.
RECOMPUTE_DETAILS = {"recompute_layers": "full", "recompute_modules": "selective"}
# The word for an axis's None, since null leaves the axis free.
NONE_WORDS = {"recompute_layers": "all", "recompute_modules": "usual", "activation_offload": "none"}
_SWITCH_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


class _Implied(tuple[str, ...]):
    """Values of `recompute` that other pins imply. They are dropped along with those pins."""


def read_pins(axes: Mapping[str, Any]) -> Pins:
    """Parse the pins from a mapping that gives each axis `auto`, one value or a list."""
    pins = {}
    for axis in AXES:
        given = axes.get(axis)
        given = given.tolist() if isinstance(given, np.ndarray) else given
        if given is not None and given != "auto":
            pins[axis] = tuple(dict.fromkeys(_value(axis, x) for x in _alternatives(axis, given)))
    return _with_recompute(pins)


def set_axes(pins: Pins) -> list[str]:
    """Return the axes that were pinned by their own keys."""
    return [axis for axis, values in pins.items() if not isinstance(values, _Implied)]


def without(pins: Pins, axes: Collection[str]) -> Pins:
    """Return the pins that remain when these axes are set to auto."""
    return _with_recompute({axis: pins[axis] for axis in set_axes(pins) if axis not in axes})


def _with_recompute(pins: dict[str, tuple[Any, ...]]) -> Pins:
    implied = {mode: axis for axis, mode in RECOMPUTE_DETAILS.items() if all(pins.get(axis, [0]))}
    if implied and "recompute" not in pins:
        pins["recompute"] = _Implied(implied)
    for mode, axis in implied.items():
        if mode not in pins["recompute"]:
            raise InputError(
                f"{axis} contradicts recompute={shown(pins['recompute'][0])}: it limits "
                f"recompute={mode}. Leave one of them out."
            )
    return pins


def _alternatives(axis: str, given: Any) -> list[Any]:
    """Return the values that a setting allows. A plain list of modules is one value."""
    if not isinstance(given, list | tuple | range):
        return [given]
    if not given and axis != "activation_offload":
        raise InputError(f"{axis}=[] allows nothing. Give a value, a list or auto.")
    names_modules = field_types(Layout)[axis].parsed and all(
        isinstance(x, str) and x.strip().isidentifier() and x != NONE_WORDS[axis] for x in given
    )
    return [" ".join(map(str, given))] if names_modules else list(given)


def _value(axis: str, value: Any) -> Any:
    expected, word = field_types(Layout)[axis], str(value).lower()
    is_off = _SWITCH_WORDS.get(word) is False
    if word == NONE_WORDS.get(axis) or (axis == "activation_offload" and is_off):
        return None
    if expected.kind is bool:
        value = _SWITCH_WORDS.get(word, value)
    elif axis == "offload" and is_off:
        value = "none"
    elif axis == "activation_offload" and word in ("true", "yes", "on"):
        raise InputError(
            f"{axis}={word} does not say what to offload. Give a count of layers, modules such as "
            "[expert_fc1,moe_act], or auto."
        )
    elif axis == "recompute_modules" and word == "none":
        raise InputError(f"{axis}=none names no module. Use recompute=none, or {axis}=auto.")
    return checked(axis, value, expected)


def read_libraries(key: str, value: Any) -> tuple[str, ...]:
    """Parse a list or a string of library names into a tuple in the order of `LIBRARIES`."""
    if value is None or str(value).lower() == "none":
        return ()
    names = value if isinstance(value, list | tuple) else re.findall(r"[^\s,+]+", shown(value))
    found = {match_name(key, shown(name), LIBRARIES) for name in names}
    return tuple(name for name in LIBRARIES if name in found)


def pin_text(axis: str, value: Any) -> str:
    """Return one value of an axis as it is typed, in a form that needs no quotes in a shell."""
    if value is None:
        return NONE_WORDS[axis]
    return "+".join(value) if isinstance(value, tuple) else str(value).lower()
