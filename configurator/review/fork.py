"""What a team's fork adds to Megatron-LM, as its `fork=` file declares it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from configurator.errors import InputError, named_in, shown, suggestion
from configurator.fields import OneOf, Range, checked, checked_as, field_types, from_mapping
from configurator.files.reading import read_yaml
from configurator.megatron.known_flags import flags_of_any_release

_EXAMPLE = "as in:\nflags:\n  --site-launcher:\n  --chunked-loss: {memory: less}"


@dataclass(frozen=True)
class ForkFlag:
    memory: Annotated[str, OneOf("same", "less", "more", "unknown")] = "same"
    values: Annotated[int, Range(0, 100)] | None = None  # how many words follow it
    means: str | None = None  # Megatron's flag, of which this is another spelling

    def __post_init__(self) -> None:
        for name, expected in field_types(ForkFlag).items():
            checked(name, getattr(self, name), expected)


@dataclass(frozen=True)
class Fork:
    flags: Mapping[str, ForkFlag] = field(default_factory=dict)
    tokenizers: Mapping[str, int] = field(default_factory=dict)  # each type's vocabulary size


NO_FORK = Fork()


def _section(values: dict[str, Any], name: str) -> dict[Any, Any]:
    section = values.get(name) or {}
    if name == "flags" and isinstance(section, list):
        return dict.fromkeys(map(str, section))
    if not isinstance(section, dict):
        raise InputError(f"{name} must have one entry a line, {_EXAMPLE}")
    return section


def _flag(name: object, values: Any) -> ForkFlag:
    if not re.fullmatch(r"--[A-Za-z][\w.-]*", str(name)):
        raise InputError(f"{shown(name)} is no flag. Write each with its two dashes, {_EXAMPLE}")
    flag = from_mapping(ForkFlag, {**vars(ForkFlag()), **_fields(name, values)}, str(name))
    if flag.means and flag.means not in (known := flags_of_any_release()):
        hint = suggestion(flag.means, known)
        raise InputError(f"{name} means {shown(flag.means)}, which Megatron-LM lacks. {hint}")
    return flag


def _fields(name: object, values: Any) -> dict[str, Any]:
    if not isinstance(values, dict | None):
        raise InputError(f"{name} takes nothing, or memory, values and means, {_EXAMPLE}")
    return values or {}


def _vocabulary(tokenizer: object, size: Any) -> int:
    size = int(size) if re.fullmatch(r"[0-9]{1,9}", str(size)) else size  # it may be in quotes
    return int(checked_as(f"tokenizers.{tokenizer}", size, Annotated[int, Range(2, 10**8)]))


def read_fork(path: Path) -> Fork:
    values = read_yaml(path)
    with named_in(shown(path, 200)):
        for key in values.keys() - {"flags", "tokenizers"}:
            raise InputError(f"{shown(key)} is neither flags nor tokenizers. Write it {_EXAMPLE}")
        return Fork(
            flags={name: _flag(name, x) for name, x in _section(values, "flags").items()},
            tokenizers={
                str(name): _vocabulary(name, x)
                for name, x in _section(values, "tokenizers").items()
            },
        )
