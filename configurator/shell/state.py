"""What a script has set so far, the parts of it that cannot be known, and the limits on reading.

A value is a plain string. An unknown part of it is one private-use character, a *gap*, so it
survives joining, splitting and `eval` like any other letter.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from configurator.errors import InputError
from configurator.shell.launch_line import Unresolved, Word

MAX_STEPS = 150_000  # a step is a word, a turn of a loop, or LETTERS_PER_STEP letters handled
LETTERS_PER_STEP = 200
MAX_VALUE_LETTERS = 2**20
MAX_DEPTH = 100
MAX_PARSER_SECONDS = 2  # of CPU time; a real script needs a few milliseconds

GAP = re.compile("[\U000f0000-\U0010ffff]")
_FIRST_GAP, _MAX_GAPS = 0xF0000, 0x20000


class LimitError(InputError):
    """Reading the script would exceed a limit on work, size or nesting."""


class Budget:
    def __init__(self) -> None:
        self._steps = 0.0
        self._depth = 0
        self.parser_seconds: float = MAX_PARSER_SECONDS  # those that are left

    def spend(self, steps: float = 1, letters: int = 0) -> None:
        self._steps += steps + letters / LETTERS_PER_STEP
        if letters > MAX_VALUE_LETTERS:
            raise LimitError(f"builds a text past the limit of {MAX_VALUE_LETTERS:,} letters.")
        if self._steps > MAX_STEPS:
            raise LimitError(f"takes more than the limit of {MAX_STEPS:,} steps to read.")

    @contextmanager
    def deeper(self) -> Iterator[None]:
        if self._depth >= MAX_DEPTH:
            raise LimitError(f"nests or calls itself past the limit of {MAX_DEPTH} levels.")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1


class Gap(NamedTuple):
    text: str
    names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # told only if the gap reaches the launch
    unset: bool = False  # a variable that nobody set, which `-z` and `:-` take as empty


# Whether a command succeeded. A text says that this is unknown, and holds the gaps to blame.
Status = bool | str


class Array(NamedTuple):
    items: Mapping[str, str]  # by subscript, in order
    associative: bool = False

    @classmethod
    def of(cls, values: Iterable[str]) -> "Array":
        return cls({str(index): value for index, value in enumerate(values)})


Value = str | Array


def values_of(value: Value | None) -> list[str]:
    if isinstance(value, Array):
        return list(value.items.values())
    return [] if value is None else [value]


class Gaps:
    def __init__(self) -> None:
        self._gaps: list[Gap] = []
        self._letters: dict[Gap, str] = {}

    def letter(self, gap: Gap) -> str:
        if gap not in self._letters:
            if len(self._gaps) == _MAX_GAPS:
                raise LimitError(f"has more than the limit of {_MAX_GAPS:,} unknown values.")
            self._letters[gap] = chr(_FIRST_GAP + len(self._gaps))
            self._gaps.append(gap)
        return self._letters[gap]

    def within(self, text: str) -> list[Gap]:
        return [self._gaps[ord(letter) - _FIRST_GAP] for letter in dict.fromkeys(GAP.findall(text))]

    def names(self, text: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for gap in self.within(text) for name in gap.names))

    def unknown(self, written: str, causes: str = "", note: str = "") -> str:
        """Return a placeholder for `written`, which needs the same variables as `causes`."""
        notes = [*(told for gap in self.within(causes) for told in gap.notes), note]
        kept_notes = tuple(filter(None, dict.fromkeys(notes)))[:5]
        text = self.written(" ".join(written[:200].split()))[:200]
        return self.letter(Gap(text, self.names(causes)[:50], kept_notes))

    def unset(self, name: str) -> str:
        return self.letter(Gap(f"${name}" if len(name) < 2 else f"${{{name}}}", (name,), (), True))

    def named(self, text: str, name: str) -> str:
        """Return `text` as the value of `name`, by which its unknown parts are asked for."""

        def rename(letter: re.Match[str]) -> str:
            gap = self.within(letter[0])[0]
            return letter[0] if gap.names else self.letter(gap._replace(names=(name,)))

        return GAP.sub(rename, text)

    def is_empty(self, text: str) -> Status:
        if GAP.sub("", text):
            return False
        return all(gap.unset for gap in self.within(text)) or text

    def written(self, text: str) -> str:
        return GAP.sub(lambda letter: self._gaps[ord(letter[0]) - _FIRST_GAP].text, text)

    def word(self, text: str) -> Word:
        return Unresolved(self.written(text), self.names(text)) if GAP.search(text) else text


@dataclass
class State:
    """The shell's state, which a subshell copies. Values are never changed in place."""

    variables: dict[str, Value] = field(default_factory=dict)
    exported: dict[str, None] = field(default_factory=dict)  # a set that keeps its order
    arguments: tuple[str, ...] = ()
    shifted: int | None = None  # how many of the user's arguments are gone; None if not theirs
    output: str = ""
    exports_all: bool = False

    def copy(self) -> "State":
        return replace(self, variables=dict(self.variables), exported=dict(self.exported))


def _shared_ends(one: list[str], other: list[str], between: str) -> list[str]:
    """Return the items that both lists start and end with, around `between`."""
    most = min(len(one), len(other))
    head = next((n for n in range(most) if one[n] != other[n]), most)
    tail = next((n for n in range(most - head) if one[-1 - n] != other[-1 - n]), most - head)
    return [*one[:head], between, *one[len(one) - tail :]]


def merged(one: State, other: State, doubt: str, gaps: Gaps, budget: Budget) -> State:
    """Return the state after either of two branches. Flags that both set stay known."""

    def either(name: str, first: Value | None, second: Value | None) -> Value:
        texts = " ".join(values_of(first)), " ".join(values_of(second))
        budget.spend(letters=max(map(len, texts)), steps=sum(map(len, texts)) / 50)
        words = [set(text.split()) for text in texts]
        causes = doubt + "".join(sorted(words[0] ^ words[1]))
        gap = gaps.unknown(f"${{{name}}}", causes)
        if not gaps.names(doubt):
            gap = gaps.letter(gaps.within(gap)[0]._replace(names=(name,)))
        if isinstance(first, Array) or isinstance(second, Array):
            if any(isinstance(value, Array) and value.associative for value in (first, second)):
                return gap
            return Array.of(_shared_ends(values_of(first), values_of(second), gap))
        return " ".join(_shared_ends(texts[0].split(), texts[1].split(), gap))

    state = one.copy()
    state.exported.update(other.exported)
    for name in {**one.variables, **other.variables}:
        first, second = one.variables.get(name), other.variables.get(name)
        if name == "?":
            state.variables.pop(name, None)
        elif first is not second and first != second:
            state.variables[name] = either(name, first, second)
    if one.output != other.output:
        state.output = gaps.unknown("$(...)", doubt)
    if one.arguments != other.arguments:
        gap = gaps.unknown("$@", doubt)
        state.arguments = tuple(_shared_ends(list(one.arguments), list(other.arguments), gap))
    return state
