"""A job as its file has it, and as Megatron-LM's flags."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from configurator.errors import InputError, NoPlanError, shown
from configurator.review.flags import MAX_COUNT, how_to_give
from configurator.review.forms.spelling import Spelling
from configurator.review.imported import unknown_values
from configurator.shell.launch_line import Launched, Unresolved

FRAMEWORK = "framework"  # the `kind` of a job that is not Megatron-LM's own


@dataclass(frozen=True)
class Form(Launched):
    """A job that was not written as Megatron-LM's command line. `words` are its translation."""

    release: str | None = None  # of Megatron, where the translation depends on it
    spelling: Spelling | None = None  # None: the file has Megatron-LM's own flags
    length_limit: str = ""  # the key of the sequence length, if samples may be shorter
    lacking_axes: tuple[str, ...] = ()  # the features of a layout that the framework cannot set
    has_started: bool = False  # the framework wrote the file after its own checks


class Entry(NamedTuple):
    key: str  # as the file spells it
    value: Any


@dataclass
class Fields:
    """A job's settings by megatron-core's names, while a form's reader collects them."""

    entries: dict[str, Entry] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, prefix: str, values: Mapping[str, Any], names: Iterable[str] = ()) -> None:
        """Add a section's values, or only those in `names`. A null does not replace a value."""
        for name in names or values:
            if values.get(name) is not None:
                self.entries[name] = Entry(f"{prefix}{name}", values[name])

    def set(self, name: str, value: Any, key: str = "") -> None:
        self.entries[name] = Entry(key or self.key(name), value)

    def key(self, name: str) -> str:
        return self.entries[name].key if name in self.entries else ""

    def peek(self, name: str) -> Any:
        """Return a value, which may be unresolved, or None."""
        return self.entries[name].value if name in self.entries else None

    def get(self, name: str, default: Any = None) -> Any:
        """Return a value, and ask for it if it is unresolved."""
        value = resolved(self.key(name), self.peek(name))
        return default if value is None else value

    def count(self, name: str, default: int = 0) -> int:
        return whole(self.key(name), self.get(name, default))

    def take(self, name: str, default: Any = None) -> Any:
        value = self.get(name, default)
        self.drop(name)
        return value

    def drop(self, *names: str) -> None:
        for name in names:
            self.entries.pop(name, None)

    def rename(self, names: Mapping[str, str]) -> None:
        for old in names.keys() & self.entries.keys():
            self.entries[names[old]] = self.entries.pop(old)

    def leave_unread(self, name: str) -> None:
        """Name a setting that the verdict does not cover."""
        self.unread.append(self.entries.pop(name).key)


def resolved(key: str, value: Any) -> Any:
    if isinstance(value, Unresolved):
        raise unknown_values([f"{key} {how_to_give(value)}"])
    return value


def whole(key: str, value: Any) -> int:
    """Return a count, which may be written as 48, 48.0 or "48"."""
    text = str(resolved(key, value))
    try:
        number = float(text)
    except ValueError:
        number = -1.0
    if not (0 <= number <= MAX_COUNT and number.is_integer()):
        raise InputError(f"{key} must be a whole number, not {shown(value)}.")
    return int(number)


def section(document: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return a section by text keys, and an empty one if it is missing."""
    values = resolved(name, document.get(name))
    if not isinstance(values, dict | None):
        raise InputError(f"{name} must hold keys and values, not {shown(values)}.")
    return {str(key): value for key, value in (values or {}).items()}


def spelling_of(launched: Launched) -> Spelling | None:
    return launched.spelling if isinstance(launched, Form) else None


def in_own_keys(launched: Launched, messages: Iterable[str]) -> list[str]:
    """Return messages with the keys of the job's file in place of Megatron-LM's flags."""
    spelling = spelling_of(launched)
    return [spelling.text(message) if spelling else message for message in messages]


@contextlib.contextmanager
def errors_in_own_keys(launched: Launched) -> Iterator[None]:
    try:
        yield
    except (InputError, NoPlanError) as error:
        error.args = tuple(in_own_keys(launched, [str(error)]))
        raise
