"""Applies start_rules.txt, in which each of Megatron's conditions on flags is one sentence.

A sentence is `(stock) [FIRST-LAST] WHEN VERB THEN: REASON`, of which the first two parts and the
reason may be left out. It is also the message that a user gets, less the alternatives that do not
apply. "(stock)" limits it to a whole launch of one of Megatron-LM's own scripts. For the user's own
script, it is a warning.

    setting  --flag | --flag a|b | --flag RELATION (number, word or --flag)
    either   setting or setting ...
    WHEN     either with either without either ...
    needs either and either ... [(add it)]    with "(add it)", adding the switch is offered as a fix
    cannot go with either
    must be RELATION operand
    fails
    implies setting | turns off --flag        these change the flags for the sentences after them

A bare `--flag` holds if the switch is on or the flag has a value. Other settings also see defaults.
"""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from configurator.errors import shown
from configurator.megatron.releases import NEWEST, OLDEST, at_least
from configurator.review.features import FEATURE_FLAGS, GRANULARITY
from configurator.review.flags import Flags, Problem, edited
from configurator.review.layout import AXIS_FLAGS

TABLE_FILE = Path(__file__).with_name("start_rules.txt")
_RELATIONS: dict[str, Callable[[float, float], bool]] = {
    "above": operator.gt,
    "below": operator.lt,
    "at least": operator.ge,
    "at most": operator.le,
    "equal to": operator.eq,
    "other than": operator.ne,
    "a multiple of": lambda number, unit: unit != 0 and math.fmod(number, unit) == 0,
}
_SETTING = re.compile(rf"(--[\w-]+)(?: ({'|'.join(_RELATIONS)}))?(?: (\S+))?")
_SENTENCE = re.compile(
    r"(?P<is_stock>\(stock\) )?"
    r"(?:\[(?P<first>[\d.]*)-(?P<last>[\d.]*)\] )?(?P<when>.+?) "
    r"(?P<verb>needs|cannot go with|must be|fails|implies|turns off) ?(?P<then>[^:(]*?)"
    r"(?P<has_fix> \(add it\))?(?P<reason>: .+)?"
)
# Megatron takes 0 for leaving these out.
_OFF_AT_ZERO = (
    *("--num-experts", "--moe-router-group-topk", "--cpu-offloading-num-layers"),
    "--no-rope-freq",
)
# The search chooses these, so another layout may avoid a rule that they break.
_OF_THE_LAYOUT = {GRANULARITY, *AXIS_FLAGS.values()}.union(*FEATURE_FLAGS.values())


class Setting(NamedTuple):
    flag: str
    relation: str | None
    operand: str | None  # without a relation, the values that it may have, with | between them

    def __str__(self) -> str:
        return " ".join(filter(None, self)).replace("|", " or ")


Either = tuple[Setting, ...]


class StartRule(NamedTuple):
    first: str
    last: str
    when: tuple[Either, ...]
    unless: tuple[Either, ...]
    verb: str
    then: tuple[Either, ...]
    has_fix: bool
    reason: str
    is_of_stock_scripts: bool


def _either(text: str) -> Either:
    matches = [_SETTING.fullmatch(part) for part in text.split(" or ")]
    if not all(matches):
        raise ValueError(f"{TABLE_FILE.name} has a setting that cannot be read: {text}")
    return tuple(Setting(*match.groups()) for match in matches if match)


def _parsed(sentence: str) -> StartRule:
    if not (parts := _SENTENCE.fullmatch(sentence)):
        raise ValueError(f"{TABLE_FILE.name} has a sentence that cannot be read: {sentence}")
    when, *unless = parts["when"].split(" without ")
    then = f"{when} {parts['then']}" if parts["verb"] == "must be" else parts["then"]
    return StartRule(
        first=parts["first"] or OLDEST,
        last=parts["last"] or NEWEST,
        when=tuple(map(_either, when.split(" with "))),
        unless=tuple(map(_either, unless)),
        verb=parts["verb"],
        then=tuple(map(_either, then.split(" and "))) if then else (),
        has_fix=bool(parts["has_fix"]),
        reason=parts["reason"] or "",
        is_of_stock_scripts=bool(parts["is_stock"]),
    )


@functools.cache
def rules_of(release: str) -> list[StartRule]:
    """Return the table's rules that hold for a release, in order."""
    lines = TABLE_FILE.read_text(encoding="utf-8").splitlines()
    rules = (_parsed(line) for line in lines if line and not line.startswith("#"))
    return [x for x in rules if at_least(release, x.first) and at_least(x.last, release)]


def _compare(relation: str, value: str, operand: str) -> bool | None:
    try:
        numbers = float(value), float(operand)
    except ValueError:
        return {"equal to": value == operand, "other than": value != operand}.get(relation, False)
    return _RELATIONS[relation](*numbers) if all(map(math.isfinite, numbers)) else None


class _Reading:
    """A command line as the sentences so far have changed it."""

    def __init__(self, flags: Flags) -> None:
        own = {flag: values for flag, values in flags.given.items() if flag in flags.known}
        self.flags = Flags(own, {}, flags.release)
        self.is_faulty = flags.is_faulty
        self.implied_by: dict[str, str] = {}

    def values(self, flag: str) -> list[str] | None:
        """Return a flag's values or its default. None if they are unresolved or do not parse."""
        if flag not in self.flags:
            return self.flags.known[flag].default.split() if flag in self.flags.known else []
        words = self.flags.words(flag)
        is_read = len(words) == len(self.flags.given[flag]) and not self.is_faulty(flag)
        return words if is_read else None

    def has(self, setting: Setting) -> bool | None:
        """Return whether a setting holds, or None if that cannot be told."""
        flag, relation, operand = setting
        if operand is None:
            words = self.flags.given.get(flag)
            is_off = words == ("",) or (words == ("0",) and flag in _OFF_AT_ZERO)
            return self.flags.has(flag) and not is_off
        values = self.values(flag)
        if values is None:
            return None
        if relation is None:
            return not set(values).isdisjoint(operand.split("|"))
        operands = self.values(operand) if operand.startswith("--") else [operand]
        return _compare(relation, values[0], operands[0]) if values and operands else None

    def found(self, either: Either) -> Setting | None:
        return next((setting for setting in either if self.has(setting)), None)

    def lacks(self, either: Either) -> bool:
        return all(self.has(setting) is False for setting in either)

    def spelled(self, setting: Setting) -> str:
        """Return a setting that holds, with the value that it has."""
        flag, relation, operand = setting
        values = self.values(flag) or []
        if operand and not relation:
            values = [value for value in values if value in operand.split("|")]
        text = f"{flag} {shown(values[0])}" if operand else flag
        return (
            f"{text} (which {self.implied_by[flag]} implies)" if flag in self.implied_by else text
        )

    def offered(self, either: Either) -> str:
        """Return the ways to meet a need, less the flags and choices that the release lacks."""
        ways = []
        for flag, relation, operand in either:
            if (known := self.flags.known.get(flag)) and known.choices and operand and not relation:
                operand = "|".join(x for x in operand.split("|") if x in known.choices)
            if known:
                ways.append(str(Setting(flag, relation, operand)))
        return " or ".join(ways)

    def change(self, rule: StartRule, cause: Setting) -> None:
        setting = rule.then[0][0]
        if rule.verb == "turns off":
            self.flags.given = edited(self.flags.given, {setting.flag: None})
        elif not self.has(setting):
            self.flags.given[setting.flag] = (setting.operand,) if setting.operand else ()
            self.implied_by[setting.flag] = cause.flag

    def problems(self, rule: StartRule, causes: list[Setting]) -> Iterator[Problem]:
        """Yield what is wrong under a rule whose conditions hold."""
        subject = " with ".join(map(self.spelled, causes))
        if rule.verb == "fails":
            yield Problem(f"{subject} fails{rule.reason}")
        elif rule.verb == "cannot go with":
            for other in filter(self.has, rule.then[0]):
                text = f"{subject} cannot go with {self.spelled(other)}{rule.reason}"
                yield Problem(text, is_of_layout=other.flag in _OF_THE_LAYOUT)
        elif unmet := list(filter(self.lacks, rule.then)):
            text = f"{subject} needs {' and '.join(map(self.offered, unmet))}"
            if rule.verb == "must be":
                text = self.offered(unmet[0]).replace(" ", " must be ", 1)
            fix = {either[0].flag: () for either in unmet} if rule.has_fix else None
            yield Problem(text + rule.reason, fix)


def _broken(flags: Flags) -> Iterator[tuple[StartRule, Problem]]:
    reading = _Reading(flags)
    for rule in rules_of(flags.release):
        causes = []
        for either in rule.when:
            if not (cause := reading.found(either)):
                break
            causes.append(cause)
        if len(causes) < len(rule.when) or not all(map(reading.lacks, rule.unless)):
            continue
        if rule.verb in ("implies", "turns off"):
            reading.change(rule, causes[0])
        else:
            yield from ((rule, problem) for problem in reading.problems(rule, causes))


def table_problems(flags: Flags) -> list[Problem]:
    """Return each reason that the table gives the release not to start with these flags."""
    return [x for rule, x in _broken(flags) if flags.is_whole or not rule.is_of_stock_scripts]


def own_script_warnings(flags: Flags) -> list[str]:
    """Return what would stop Megatron-LM's own script, for a job that starts another one."""
    texts = [x.text for rule, x in _broken(flags) if rule.is_of_stock_scripts]
    return [f"Unless its script sets or handles this, {text}." for text in texts]
