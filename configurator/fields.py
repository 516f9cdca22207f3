"""Dataclasses that check their fields, and their conversion from plain mappings.

A field states its limits in its annotation: `Annotated[int, Range(1, 8)]`. OmegaConf reads the
same classes as structured configs, since it ignores what `Annotated` adds.
"""

import dataclasses
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, dataclass
from typing import Annotated, Any, TypeVar

from configurator.errors import InputError, shown, suggestion

T = TypeVar("T")

MAX_TEXT_LENGTH = 4096
NOT_TEXT = re.compile("[\0\ud800-\udfff]")
KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


class FieldError(InputError):
    """One field is wrong. The message starts with the field's name, so a path can go before it."""


class MissingFieldError(FieldError):
    """A mapping lacks a field."""


@dataclass(frozen=True)
class Range:
    low: float
    high: float

    def check(self, key: str, value: Any) -> None:
        if not self.low <= value <= self.high:  # also false for NaN
            raise FieldError(f"{key}={shown(value)} must be from {self.low:,} to {self.high:,}.")


class OneOf:
    def __init__(self, *choices: str) -> None:
        self.choices = choices

    def check(self, key: str, value: Any) -> None:
        if value not in self.choices:
            raise FieldError(
                f"{key}={shown(value)} is not known. {suggestion(value, self.choices)}"
            )


@dataclass(frozen=True)
class Letters:
    allowed: str
    most: int

    def check(self, key: str, value: Any) -> None:
        if not (0 < len(value) <= self.most and set(value) <= set(self.allowed)):
            raise FieldError(
                f"{key}={shown(value)} must be 1 to {self.most:,} of the letters "
                f"{' '.join(self.allowed)}."
            )


class Printable:
    def check(self, key: str, value: Any) -> None:
        if not (value.isprintable() and 0 < len(value) <= 255):
            raise FieldError(f"{key}={shown(value)} must be 1 to 255 printable characters.")


@dataclass(frozen=True)
class Parsed:
    """For a field of type `Any` that has several spellings. None is always allowed."""

    parse: Callable[[str, Any], Any]  # from the key and any spelling to the one that is stored


@dataclass(frozen=True)
class FieldType:
    """An annotation taken apart."""

    kind: Any
    optional: bool
    limits: tuple[Range | OneOf | Letters | Printable, ...]
    parsed: Parsed | None = None


def field_type(annotation: Any) -> FieldType:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return dataclasses.replace(field_type(parts[0]), optional=True)
    if origin is Annotated and isinstance(parts[1], Parsed):
        return FieldType(parts[0], True, (), parts[1])
    if origin is Annotated:
        return FieldType(parts[0], False, parts[1:])
    return FieldType(annotation, False, ())


_FIELD_TYPES: dict[type, dict[str, FieldType]] = {}


def field_types(cls: Any) -> dict[str, FieldType]:
    if cls not in _FIELD_TYPES:
        _FIELD_TYPES[cls] = {f.name: field_type(f.type) for f in dataclasses.fields(cls)}
    return _FIELD_TYPES[cls]


def checked(key: str, value: Any, expected: FieldType) -> Any:
    """Return `value` in the form that the field stores, or raise `FieldError`."""
    kind = expected.kind
    if value is None and expected.optional:
        return None
    if expected.parsed:
        return expected.parsed.parse(key, value)
    if kind in KIND_NAMES:
        value = _scalar(key, value, kind)
        for limit in expected.limits:
            limit.check(key, value)
        return value
    if dataclasses.is_dataclass(kind):
        return value if type(value) is kind else from_mapping(typing.cast(Any, kind), value, key)
    parts = typing.get_args(kind)
    if typing.get_origin(kind) is tuple:
        if not isinstance(value, list | tuple):
            raise FieldError(f"{key}={shown(value)} must be a list.")
        return tuple(checked(f"{key}[{n}]", x, field_type(parts[0])) for n, x in enumerate(value))
    if not isinstance(value, Mapping):
        raise FieldError(f"{key}={shown(value)} must be a section of keys and values.")
    return {str(k): checked(f"{key}.{k}", x, field_type(parts[1])) for k, x in value.items()}


def _scalar(key: str, value: Any, kind: type) -> Any:
    if getattr(value, "ndim", None) == 0:  # one of NumPy's numbers
        value = value.item()
    if type(value) is int and kind in (float, str) and abs(value) < 1e300:
        value = kind(value)
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        hint = ""
        if kind is str and isinstance(value, bool | float):
            hint = " Put quotes around it."
        elif isinstance(value, str) and re.fullmatch(r"[-+.e0-9]+|true|false", value):
            hint = " Write it without quotes or leading zeros."
        raise FieldError(f"{key}={shown(value)} must be {KIND_NAMES[kind]}.{hint}")
    if isinstance(value, str):
        if len(value) > MAX_TEXT_LENGTH:
            raise FieldError(f"{key} is longer than {MAX_TEXT_LENGTH:,} characters.")
        if NOT_TEXT.search(value):
            raise FieldError(f"{key}={shown(value)} is not valid Unicode text.")
    return kind(value)


def rarely_set(default: T) -> T:
    """Declare a field that files omit while it has its default, as older files do."""
    return dataclasses.field(default=default, metadata={"rarely_set": True})


def _rare_defaults(cls: Any) -> dict[str, Any]:
    return {f.name: f.default for f in dataclasses.fields(cls) if "rarely_set" in f.metadata}


def rare_fields(instance: Any) -> dict[str, Any]:
    """Return the `rarely_set` fields that are off their defaults."""
    rare = _rare_defaults(instance)
    return {name: x for name, x in stored_fields(instance).items() if name in rare}


def stored_fields(instance: Any) -> dict[str, Any]:
    """Return the fields that a file stores: all but `rarely_set` ones at their defaults."""
    rare = _rare_defaults(instance)
    return {name: x for name, x in vars(instance).items() if x != rare.get(name, MISSING)}


@dataclass(frozen=True)
class Checked:
    """Base of the schema's classes: an instance that exists is within its limits."""

    def __post_init__(self) -> None:
        for name, expected in field_types(type(self)).items():
            object.__setattr__(self, name, checked(name, getattr(self, name), expected))
        self._check_together()

    def _check_together(self) -> None:
        """Refuse fields that contradict one another."""


def from_mapping(cls: type[T], values: Any, path: str = "") -> T:
    """Build `cls` from a mapping that names every field, so that a lost line is noticed."""
    prefix = f"{path}." if path else ""
    if not isinstance(values, Mapping):
        raise FieldError(f"{path}={shown(values)} must be a section of keys and values.")
    names = field_types(cls)
    for name in values:
        if name not in names:
            raise FieldError(f"{prefix}{shown(name)} is not a key. {suggestion(str(name), names)}")
    values = {**_rare_defaults(cls), **values}
    missing = [prefix + name for name in names if name not in values]
    if missing:
        more = f" and {len(missing) - 4} more" if len(missing) > 4 else ""
        verb = "is" if len(missing) == 1 else "are"
        raise MissingFieldError(f"{', '.join(missing[:4])}{more} {verb} missing.")
    sections = {  # built here, so that their errors give whole paths
        name: checked(prefix + name, values[name], expected)
        for name, expected in names.items()
        if dataclasses.is_dataclass(expected.kind)
    }
    try:
        return cls(**{**values, **sections})
    except FieldError as error:
        raise type(error)(f"{prefix}{error}") from None


def value_at(instance: Any, key: str) -> Any:
    """Return the field at a dotted key, or None if it is in a section that is absent."""
    for name in key.split("."):
        instance = instance and getattr(instance, name)
    return instance


def as_plain(value: Any) -> Any:
    """Return a dataclass instance as a dict, and any other value unchanged."""
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return dataclasses.asdict(value) if is_instance else value


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with `changes` merged in recursively."""
    result = dict(base)
    for name, value in changes.items():
        old = result.get(name)
        both_sections = isinstance(old, Mapping) and isinstance(value, Mapping)
        result[name] = merged(result[name], value) if both_sections else value
    return result


def leaves(section: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of a nested mapping with its dotted key."""
    for name, value in section.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn dotted keys into a nested mapping. If a section and a value clash, the later wins."""
    root: dict[str, Any] = {}
    for key, value in values.items():
        *names, last = key.split(".")
        section = root
        for name in names:
            if not isinstance(section.get(name), dict):
                section[name] = {}
            section = section[name]
        section[last] = value
    return root


def patched(instance: T, changes: Mapping[str, Any], path: str) -> T:
    """Return a checked copy of a dataclass with nested `changes` applied."""
    values = dataclasses.asdict(typing.cast(Any, instance))
    for name, expected in field_types(type(instance)).items():
        if values[name] is None and name in changes and dataclasses.is_dataclass(expected.kind):
            fields = dataclasses.fields(expected.kind)  # a new section starts from its defaults
            values[name] = {f.name: f.default for f in fields if f.default is not MISSING}
    return from_mapping(type(instance), merged(values, changes), path)


def checked_as(key: str, value: Any, annotation: Any) -> Any:
    """Check a standalone value against an annotation, as `checked` does for a field."""
    return checked(key, value, field_type(annotation))
