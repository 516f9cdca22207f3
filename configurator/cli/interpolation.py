"""Resolving `${...}` in values, and leaving it as text where it is meant for a shell."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from configurator.cli.keys import CHOSEN_SECTIONS, config_key
from configurator.errors import InputError, shown
from configurator.files.reading import escape_interpolations, map_text

_LITERAL_PATHS = re.compile(r"launch\.(env(\..*)?|extra_args|sbatch_args)|command")
_ESCAPED = re.compile(r"(?<!\\)((?:\\\\)*)\\\$\{")
_REFERENCE = re.compile(r"\$\{(?:oc\.(?:select|dict\.\w+):)?[\s.'\"]*([\w-]+)(?![\w.-]*:)")
# What these give depends on the moment, the machine or the sweep.
_MOMENTARY = re.compile(r"(?<!\\)\$\{(now:[^{}$]*|hydra:(?!runtime\.choices)[^{}$]*)\}")
_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)")
# On the command line these keys are names, and in Hydra's config they are sections.
_CHOICE = re.compile(r"(?<!\\)\$\{(model|gpu|cluster)\}")
_AS_TEXT = "write \\${ for the two characters"


class UnresolvedError(InputError):
    """An interpolation leads to no value."""


def is_literal(path: str) -> bool:
    """Return whether a path holds text for a shell or a script, whose `${...}` is theirs."""
    return bool(_LITERAL_PATHS.fullmatch(path))


def as_literal(value: Any) -> Any:
    """Return text for a shell with any escaped `${` unescaped. A file may write it either way."""
    return map_text(value, lambda text: _ESCAPED.sub(lambda x: x[1][::2] + "${", text))


def has_interpolation(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(has_interpolation, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and "${" in value


def referenced_keys(value: Any) -> set[str]:
    """Return the top-level keys that the interpolations in `value` refer to."""
    return set(_REFERENCE.findall(str(value)))


def momentary_calls(value: Any) -> set[str]:
    """Return the resolver calls in `value` that would give another result at a later time."""
    return set(_MOMENTARY.findall(str(value)))


def environment_variables(value: Any) -> set[str]:
    return set(_VARIABLE.findall(str(value)))


def require_readable(key: str, value: Any) -> None:
    try:
        OmegaConf.create([value])
    except GrammarParseError:
        raise InputError(
            f"{key}={shown(value)} cannot be read as an interpolation. Write ${{key}} or "
            f"${{oc.env:NAME}}, or {_AS_TEXT}."
        ) from None


class Scope:
    """A config in which each value stands under its short key and under its full path."""

    def __init__(
        self,
        config: DictConfig,
        values: Mapping[str, Any],
        choices: Mapping[str, str],
        momentary: dict[str, str],
    ) -> None:
        """Take `values` by path, as OmegaConf stores them. New results are added to `momentary`."""
        self._config = copy.deepcopy(config)
        self._choices, self._momentary = choices, momentary
        OmegaConf.set_readonly(self._config, False)
        for path, value in values.items():
            if path not in CHOSEN_SECTIONS and not is_literal(path):
                for key in {path, config_key(path)}:
                    self._set(key, map_text(value, self._prepared))

    def _set(self, key: str, value: Any) -> None:
        OmegaConf.update(self._config, key, value, merge=False, force_add=True)

    def _prepared(self, text: str) -> str:
        text = _CHOICE.sub(lambda x: self._choices.get(x[1], f"${{{x[1]}.name}}"), text)
        return _MOMENTARY.sub(self._momentary_text, text)

    def _momentary_text(self, match: re.Match[str]) -> str:
        if match[1] not in self._momentary:
            self._set("_momentary_", match[0])
            try:
                self._momentary[match[1]] = str(self._config["_momentary_"])
            except OmegaConfBaseException:  # it is reported if a value needs it
                return match[0]
        return escape_interpolations(self._momentary[match[1]])

    def resolved(self, key: str, value: Any) -> Any:
        """Return the value at `key`. `value` is its unresolved form, for the error."""
        try:
            found = OmegaConf.select(self._config, key, throw_on_missing=True)
            is_container = OmegaConf.is_config(found)
            return OmegaConf.to_container(found, resolve=True) if is_container else found
        except (OmegaConfBaseException, RecursionError) as error:
            cause = shown(str(error).partition("\n")[0].rpartition("interpolation: ")[2], 120)
            raise UnresolvedError(
                f"{key}={shown(value)} cannot be resolved: {cause.strip(chr(34)).rstrip('.')}. "
                f"A variable of the shell is ${{oc.env:NAME}}; or {_AS_TEXT}."
            ) from None
