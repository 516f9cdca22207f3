"""A command line as Megatron's parser reads it, and what is wrong with it."""

import difflib
import functools
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from configurator.engines.command import JOB_FOLDER
from configurator.errors import InputError, NoPlanError, shown
from configurator.megatron.known_flags import (
    BECAME,
    PARSED_TO_REFUSE,
    RENAMED,
    Known,
    flags_of_any_release,
    is_ignored,
    known_flags,
    releases_with,
)
from configurator.megatron.releases import OLDEST, at_least, series
from configurator.review.fork import NO_FORK, Fork
from configurator.shell.launch_line import Unresolved, Word, text_of, variable_key

Values = tuple[Word, ...]
Edits = Mapping[str, Values | None]  # None removes a flag; a name without -- is a variable

TOKENIZER_TYPE = "--tokenizer-type"  # forks and scripts add their own to its choices
MAX_COUNT = 10**16
MAX_HINTED_FLAGS = 20  # looking for a near name is slow
_FLAG = re.compile(r"(--[A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
# From megatron/post_training/arguments.py, which the entry scripts add to their parser.
_OF_MODELOPT = re.compile(
    r"--(export-|modelopt-|enable-gpt-oss$|finetune-(hf-dataset|data-split)$)"
)
_WEIGHT = re.compile(r"[\d.]+")
_ONE_PATH_OR_A_BLEND = ("--data-path", "--train-data-path", "--valid-data-path", "--test-data-path")


class Problem(NamedTuple):
    """A reason for Megatron not to start."""

    text: str
    fix: Edits | None = None  # only where that leaves what the model learns as it was meant
    is_of_layout: bool = False  # another layout may avoid it


class BrokenJob(NoPlanError):
    """The flags contradict one another so that they describe no job."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        super().__init__("\n".join(f"{problem.text}." for problem in problems))


class Unmodelled(InputError):
    """The flags ask for something that has no cost model."""

    @classmethod
    def of(cls, found: Mapping[str, str]) -> "Unmodelled":
        """Name each feature, with the flag or script that asks for it."""
        listed = ", ".join(f"{what} ({shown(source)})" for what, source in found.items())
        return cls(f"cannot be predicted: there is no cost model for {listed}.")


@functools.cache
def switches_of(dest: str, release: str) -> dict[str, Known]:
    """Return the flags that turn an argument on or off."""
    return {x.flag: x for x in known_flags(release).values() if x.dest == dest and x.takes == "0"}


def _may_hold_flags(word: Word, flag: str, values: Sequence[Word], fewest: int) -> bool:
    """Return whether an unresolved word may be flags, rather than one more value of `flag`."""
    if isinstance(word, str) or len(values) < fewest:
        return False
    if flag in _ONE_PATH_OR_A_BLEND and (not values or _WEIGHT.fullmatch(text_of(values[-1]))):
        return False
    return (
        not re.search(r"[/.](?![^{]*\})", word.text[:1000]) and word.text.lstrip("\"'")[:1] in "$`"
    )


def grouped(
    words: Sequence[Word], release: str = OLDEST, fork: Fork = NO_FORK
) -> tuple[dict[str, Values], list[Word]]:
    """Return each flag with its values, the last one winning; and the words of no flag."""
    table = known_flags(release)
    given: dict[str, list[Word]] = {}
    stray: list[Word] = []
    values: list[Word] = []
    flag, fewest, room = "", 0, 0.0
    for word in words:
        match = _FLAG.fullmatch(text_of(word))
        if match and (isinstance(word, str) or match[2] is not None):
            declared = fork.flags.get(match[1])
            flag = (declared and declared.means) or match[1]
            if known := table.get(flag):
                fewest, room = max(known.fewest_values, known.takes == "*"), known.most_values
            elif declared and declared.values is not None:
                fewest = room = declared.values
            else:
                fewest, room = int(flag in RENAMED and bool(RENAMED[flag])), math.inf
            if known and not room:  # of an argument's on and off flags, too, the last one wins
                for other in switches_of(known.dest, release):
                    if other != known.flag:
                        given.pop(other, None)
            values = given[known.flag if known else flag] = []
            if match[2] is not None:
                value = word._replace(text=match[2]) if isinstance(word, Unresolved) else match[2]
                (values if room else stray).append(value)
                room = 0
        elif _may_hold_flags(word, flag, values, fewest):
            stray.append(word)
        elif len(values) < room and not text_of(word).startswith("--"):
            values.append(word)
        else:
            stray.append(word)
    return {flag: tuple(values) for flag, values in given.items()}, stray


def edited(given: Mapping[str, Any], edits: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in {**given, **edits}.items() if value is not None}


def _number(text: str, kind: str) -> float | None:
    try:
        number = int(text) if kind == "int" else float(text)
    except ValueError:
        return None
    return number if abs(number) < 1e300 else None  # also false for NaN


def of_other_releases(release: str, flag: str, value: str | None = None) -> str | None:
    """Name the nearest release that takes what this one does not. None if there is none."""
    others = releases_with(flag, value)
    if not others:
        return None
    what = flag if value is None else f"{flag} {value}"
    earlier = [series(other) for other in others if at_least(release, other)]
    if not earlier:
        return f"{what} came in Megatron-LM {series(others[0])}: give megatron={series(others[0])}"
    return (
        f"Megatron-LM {series(release)} no longer takes {what}: leave it out, or give "
        f"megatron={earlier[-1]}"
    )


def _fault(known: Known, values: Values, release: str) -> str | None:
    """Return why the release's parser refuses these values, or None."""
    flag = known.flag
    if len(values) < known.fewest_values:
        return f"{flag} needs " + (
            "a value" if known.fewest_values == 1 else f"{known.takes} values"
        )
    for value in (value for value in values if isinstance(value, str)):
        if known.kind and _number(value, known.kind) is None:
            kind = "a whole number" if known.kind == "int" else "a number"
            return f"{flag} takes {kind}, not {shown(value)}"
        if known.choices and value not in known.choices:
            is_a_choice = any(
                value in known_flags(other)[flag].choices for other in releases_with(flag)
            )
            if is_a_choice:
                return of_other_releases(release, flag, value)
            return f"{flag} takes {' or '.join(known.choices)}, not {shown(value)}"
    return None


def _nearest(flag: str, names: Iterable[str], likeness: float) -> str:
    return "".join(difflib.get_close_matches(flag[:100].replace("_", "-"), names, 1, likeness))


def _no_such_flag(release: str, flag: str, meant: str) -> str:
    hint = f"; {meant} may be meant" if meant else ""
    return f"Megatron-LM {series(release)} has no flag {shown(flag)}{hint}"


class Flags:
    """A command line as one release reads it, with the findings so far.

    Reading a flag marks it as `taken`: the recipe stands for it, and it is not passed through.
    """

    def __init__(
        self,
        given: Mapping[str, Values],
        keys: Mapping[str, Any],
        release: str = OLDEST,
        fork: Fork = NO_FORK,
    ) -> None:
        self.release, self.known, self.fork = release, known_flags(release), fork
        self.given, self.keys = dict(given), keys  # `keys` override flags: {"training.gbs": 8}
        self.is_whole = False  # they start Megatron's own script, which adds no flags to them
        self.has_own_script = False  # they start another one, which may
        self.taken: set[str] = set()
        self.problems: list[Problem] = []
        self.notes: list[str] = []
        self.recipe_notes: list[str] = []  # these matter only where a recipe is written
        self.unknown: list[str] = []  # values that the verdict needs, each with how to give it
        self.unknown_to_recipe: list[str] = []  # values that only a recipe needs
        self.restated: dict[str, Values] = {}  # passed through, though the recipe has their topic
        self.left_out: list[str] = []  # unresolved paths and the like, with how to give them
        self.retired: dict[str, Values] = {}  # spellings that Megatron refuses
        self.meant: set[str] = set()  # the flags that stand in for those
        self.warnings: list[str] = []  # notes that also hold for a recipe with these extra_args
        self._faults: dict[str, Problem] = {}

    def fix_spelling(self, *, is_stock: bool, extra: Collection[str] = ()) -> None:
        """Report the flags that the release does not take, and go on with what was meant.

        A script of the user's own may add flags to Megatron's, and a fork those that it declares.
        Flags in `extra` were put into a recipe to be passed on as they are.
        """
        table = self.known
        foreign = [x for x in self.given if x not in table and x not in self.fork.flags]
        for flag in foreign:
            longer = {known.flag for name, known in table.items() if name.startswith(flag)}
            names = table if len(foreign) <= MAX_HINTED_FLAGS else ()
            elsewhere = of_other_releases(self.release, flag)
            if flag in extra and flag not in PARSED_TO_REFUSE:
                if is_stock:
                    meant = RENAMED.get(flag) or (longer.pop() if len(longer) == 1 else "")
                    meant = meant or _nearest(flag, names, 0.7)
                    text = elsewhere or _no_such_flag(self.release, flag, meant)
                    self.warnings.append(f"{text}. It is passed on, as extra_args asks.")
            elif flag in RENAMED:
                self._retire(flag, RENAMED[flag], is_stock)
            elif _OF_MODELOPT.match(flag):
                self.warnings.append(
                    f"Megatron-LM takes {shown(flag)} only with ModelOpt installed."
                )
            elif is_stock and elsewhere:
                self.problems.append(Problem(elsewhere))
            elif is_stock and len(longer) == 1 and len(flag) > len("--xyz"):
                self._replace(flag, {(full := longer.pop()): self.given[flag]})
                text = f"Megatron takes no abbreviation: write {flag} as {full}"
                self.problems.append(Problem(text, {flag: None, full: self.given[full]}))
            elif is_stock:
                meant = _nearest(flag, names, 0.9)
                self.problems.append(Problem(_no_such_flag(self.release, flag, meant)))
        if self.given.get(position := "--position-embedding-type") == ("rotary",):  # of some forks
            self.problems.append(Problem(f"{position} rotary is now rope", {position: ("rope",)}))
            self.retired[position], self.given[position] = self.given[position], ("rope",)
            self.meant.add(position)
        for flag, values in list(self.given.items()):
            if flag == TOKENIZER_TYPE and (not is_stock or self.peek(flag) in self.fork.tokenizers):
                continue
            if flag in table and (fault := _fault(table[flag], values, self.release)):
                if flag in self.fork.flags:  # the fork takes more values, which are passed on
                    self.restated[flag] = self.given.pop(flag)
                else:
                    self._faults[flag] = Problem(fault)
        self.problems += self._faults.values()
        for flag in [flag for flag in self.given if is_ignored(flag, self.release)]:
            self.warnings.append(f"Megatron-LM {series(self.release)} ignores {flag}.")
            self._replace(flag, {})

    def _retire(self, flag: str, successor: str, is_stock: bool) -> None:
        new: dict[str, Values] = {name: (x,) for name, x in BECAME.get(flag, {}).items()}
        new |= {successor: self.given[flag]} if successor else {}
        if successor == "--recompute-method":
            new |= {"--recompute-granularity": ("full",), "--recompute-num-layers": ("1",)}
        if successor == "--recompute-num-layers" and successor in self.meant:
            self.given[successor] = self.given[flag]  # in place of the 1 above
        self._replace(flag, new)
        way_out = f"it is now {', '.join(new)}" if new else "leave it out"
        text = f"Megatron-LM {series(self.release)} no longer takes {flag}: {way_out}"
        if is_stock:
            self.problems.append(Problem(text, {flag: None, **{x: self.given[x] for x in new}}))
        else:
            self.notes.append(f"{text}.")

    def _replace(self, flag: str, new: Mapping[str, Values]) -> None:
        self.retired[flag] = self.given[flag]
        self.meant |= new.keys() - self.given.keys()
        self.given = edited({**new, **self.given}, {flag: None})

    def __contains__(self, flag: str) -> bool:
        return flag in self.given

    def is_faulty(self, flag: str) -> bool:
        return flag in self._faults

    def is_on(self, dest: str) -> bool:
        """Return an argument that switches set, by its name in a log, without taking them."""
        switches = switches_of(dest, self.release).values()
        stored = [known.stores for known in switches if known.flag in self.given]
        return stored[-1] if stored else any(known.default == "True" for known in switches)

    def has(self, flag: str) -> bool:
        """Return whether a flag is given, or is a switch for what the release does anyway."""
        known = self.known.get(flag)
        if not known or known.takes != "0" or not (flag in self.given or known.default):
            return flag in self.given
        return self.is_on(known.dest) == known.stores

    def has_setting(self, setting: str) -> bool | None:
        """Return whether the flags have a setting, or None if its value is unresolved.

        A | separates alternatives, as in "--bf16|--fp16" and in "--optimizer sgd|lion".
        """
        names, _, values = setting.partition(" ")
        if not values:
            return any(map(self.has, names.split("|")))
        if names in self and not self.peek(names):
            return None
        return self.peek(names) in values.split("|")

    def are_readable(self, names: Iterable[str]) -> bool:
        """Return whether the release takes these flags as given, and ask for unresolved values."""
        given = [flag for flag in names if flag in self]
        words = ((flag, word) for flag in given for word in self.given[flag])
        lacking = [f"{x} {how_to_give(word)}" for x, word in words if isinstance(word, Unresolved)]
        self.unknown += lacking
        return not lacking and all(
            x in self.known and not _fault(self.known[x], self.given[x], self.release)
            for x in given
        )

    def switch(self, flag: str) -> bool:
        """Take a flag and its opposite, and return `has`."""
        self.taken.add(flag)
        if known := self.known.get(flag):
            self.taken |= switches_of(known.dest, self.release).keys()
        return self.has(flag)

    def _entry(self, flag: str) -> Known:
        """Return a flag's row. One that this release lacks has no default."""
        return self.known.get(flag) or flags_of_any_release()[flag]._replace(default="")

    def peek(self, flag: str) -> str:
        """Return a flag's first value or its default, as text; empty if that is unresolved."""
        values = self.given.get(flag) or (self._entry(flag).default,)
        return values[0] if isinstance(values[0], str) else ""

    def words(self, flag: str) -> list[str]:
        """Return a flag's values that are resolved, without taking it."""
        return [word for word in self.given.get(flag, ()) if isinstance(word, str)]

    def value(self, flag: str, key: str = "", *, for_verdict: bool = True) -> Any:
        """Return the key's value, the flag's or Megatron's default; None if there is none."""
        self.taken.add(flag)
        if key in self.keys:
            return self.keys[key]
        known, (word, *_) = self._entry(flag), self.given.get(flag) or ("",)
        if flag in self._faults:
            raise BrokenJob(self.problems)
        if isinstance(word, Unresolved):
            unknown = self.unknown if for_verdict else self.unknown_to_recipe
            unknown.append(f"{flag} {how_to_give(word, key)}")
            word = "1" if for_verdict and known.kind else ""  # so that reading can go on
        text = word or known.default
        return (_number(text, known.kind) if known.kind else text) if text else None

    def count(self, flag: str, key: str = "", *, low: int = 1, for_verdict: bool = True) -> Any:
        number = self.value(flag, key, for_verdict=for_verdict)
        if number is not None and not low <= number <= MAX_COUNT:
            name = f"{key}=" if key in self.keys else f"{flag} "
            raise InputError(f"{name}{shown(number)} must be from {low} to {MAX_COUNT:.0e}.")
        return number

    def required(self, flag: str, key: str) -> int:
        number = self.count(flag, key)
        if number is None:
            self.unknown.append(f"{flag} is missing: give {short_key(key)}=")
        return int(number or 1)

    def carry(self, flag: str, *values: object) -> None:
        if None not in values:
            self.restated[flag] = tuple(map(str, values))

    def leave_out(self, flag: str, word: Unresolved, key: str = "") -> None:
        if word.names != (JOB_FOLDER,):  # our launch files find their own folder again
            self.left_out.append(f"{flag} {how_to_give(word, key)}")

    def require(self, holds: object, text: str, fix: Edits | None = None) -> None:
        if not holds:
            self.problems.append(Problem(text, fix))

    def broken(self, text: str) -> BrokenJob:
        """Return the error for a problem that leaves no job, with all that were found before."""
        return BrokenJob([*self.problems, Problem(text)])


def short_key(key: str) -> str:
    return re.sub(r"^(training|layout|cluster)\.(?=\w+$)", "", key.removesuffix(".folder"))


def how_to_give(word: Unresolved, key: str = "") -> str:
    ways = [" ".join(f"{variable_key(name)}=" for name in word.names)] if word.names else []
    ways += [f"{short_key(key)}="] if key else []
    way_out = f"give {' or '.join(ways)}" if ways else "write it out in a copy of the script"
    return f"{shown(word.text)}: {way_out}"
