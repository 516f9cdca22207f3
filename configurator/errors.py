"""The errors that reach users. The command line prints them without a traceback."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class ConfiguratorError(Exception):
    """Base of every error that this package raises on purpose."""

    exit_code = 1


class InputError(ConfiguratorError, ValueError):
    """The request or a file is malformed."""

    exit_code = 2


class UnknownNameError(InputError):
    """A name is none of those that there are to choose from."""


class NoPlanError(ConfiguratorError):
    """The request is well formed, but nothing is legal or nothing fits."""


@contextlib.contextmanager
def named_in(file: object) -> Iterator[None]:
    """Put the file's name before any `InputError` from within."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def shown(value: object, limit: int = 80) -> str:
    """A user's value for a message: on one line, and short."""
    if value is None:
        return "null"
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if not text or not text.isprintable():
        text = repr(text)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def listed(names: Iterable[str], most: int = 12) -> str:
    """Return names for a message, with a count in place of those beyond `most`."""
    all_names = [shown(name, 160) for name in names]
    more = f" and {len(all_names) - most} more" if len(all_names) > most else ""
    return ", ".join(all_names[:most]) + more


def suggestion(name: str, known: Iterable[str]) -> str:
    """The names that were probably meant, or else all of them where they are few."""
    names = list(known)
    near = difflib.get_close_matches(name.lower()[:100], names, n=3)
    if near:
        return f"Did you mean {' or '.join(near)}?"
    return f"Choose from {', '.join(names)}." if len(names) <= 20 else "See configure --help."


def match_name(key: str, name: str, known: Iterable[str]) -> str:
    """Return the known name that `name` spells, whatever its case and separators."""

    def folded(text: str) -> str:
        return "".join(letter for letter in text.lower() if letter not in "-_. ")

    names = list(known)
    for candidate in names:
        if folded(candidate) == folded(name):
            return candidate
    raise UnknownNameError(f"{key}={shown(name)} is not known. {suggestion(name, names)}")
