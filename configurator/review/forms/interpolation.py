"""The `${...}` of a NeMo config, with those that lead out of the file left unresolved.

OmegaConf would need NeMo's resolvers registered for the whole process, read our own environment,
and stop at the first unknown name.
"""

import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from configurator.errors import InputError, shown
from configurator.shell.launch_line import Unresolved

Place = tuple[str, ...]

MAX_DEPTH, MAX_LETTERS = 30, 10_000
_INNERMOST = re.compile(r"\$\{([^${}]*)\}")
_MISSING = "???"
# Those of the NeMo launcher and of NeMo itself.
_RESOLVERS: dict[str, Callable[[float, float], float]] = {
    "multiply": operator.mul,
    "sum": operator.add,
    "divide_ceil": lambda x, y: math.ceil(x / y),
    "divide_floor": lambda x, y: math.floor(x / y),
}


def _typed(text: str) -> Any:
    """Return the value of a variable from the command line."""
    return {"true": True, "false": False, "null": None}.get(text.lower(), text)


class Interpolation:
    def __init__(self, document: Mapping[str, Any], given: Mapping[str, str]) -> None:
        self._document, self._given = document, given
        self._done: dict[Place, Any] = {}

    def resolved(self, value: Any, place: Place, depth: int = 0) -> Any:
        """Return the value at `place`, with an `Unresolved` for each text that is not known."""
        if depth > MAX_DEPTH:
            raise InputError(f"the interpolation in {shown('.'.join(place))} leads to itself.")
        if place in self._done:
            return self._done[place]
        if isinstance(value, dict):
            value = {k: self.resolved(x, (*place, str(k)), depth + 1) for k, x in value.items()}
        elif isinstance(value, list):
            value = [self.resolved(x, (*place, str(n)), depth + 1) for n, x in enumerate(value)]
        elif isinstance(value, str):
            value = self._text(value, place, depth)
        self._done[place] = value
        return value

    def _text(self, written: str, place: Place, depth: int) -> Any:
        text, is_known, names = written, written != _MISSING, list[str]()
        while (found := _INNERMOST.search(text)) and len(text) <= MAX_LETTERS:
            value = self._expression(found[1].strip(), place, depth)
            if isinstance(value, Unresolved):
                is_known, names, value = False, [*names, *value.names], "1"
            elif found[0] == text and is_known:
                return value
            if isinstance(value, dict | list):
                return Unresolved(written, ())
            text = text[: found.start()] + str(value).replace("$", "") + text[found.end() :]
        is_known = is_known and "${" not in text
        return text if is_known else Unresolved(written, tuple(dict.fromkeys(names)))

    def _expression(self, text: str, place: Place, depth: int) -> Any:
        resolver, colon, rest = text.partition(":")
        if not colon:
            return self._reference(text, place, depth)
        first, *others = (word.strip() for word in rest.split(","))
        if resolver == "oc.env":
            return (
                _typed(others[0]) if others and first not in self._given else self._given_as(first)
            )
        try:
            number = float(_RESOLVERS[resolver](float(first), *map(float, others)))
        except (KeyError, TypeError, ValueError, ArithmeticError):
            return Unresolved(text, ())
        return int(number) if number.is_integer() else number

    def _given_as(self, name: str) -> Any:
        if name in self._given:
            return _typed(self._given[name])
        return Unresolved(name, (name,) if name.isidentifier() else ())

    def _reference(self, text: str, place: Place, depth: int) -> Any:
        dots = len(text) - len(text.lstrip("."))
        path = (*(place[:-dots] if dots else ()), *text.lstrip(".").split("."))
        # The launcher puts a file under the name of its stage, and references start with that.
        for start in (path, path[1:]) if not dots and len(path) > 2 else (path,):
            value: Any = self._document
            for name in start:
                value = value.get(name, self) if isinstance(value, dict) else self
            if value is not self:
                return self.resolved(value, start, depth + 1)
        return self._given_as(text)
