"""Extracts the values of a named metric from a log's lines."""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from configurator.tune.log_lines import split_rank

NEAR_CHARACTERS = 200  # how far from a name its number is sought
END_MENTIONS = 5000  # of the lines that have the name, so many are read at each end
MENTIONS_PER_LINE = 20

_WHOLE, _FRACTION = r"(?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,40})", r"\.\d{1,40}"
_NUMBER = rf"[-+]?(?:{_WHOLE}(?:{_FRACTION}|\.(?=[eE]))?|{_FRACTION})(?:[eE][-+]?\d+)?"
_VALUE = rf"(?:{_NUMBER}|[-+]?(?i:nan|inf)\b)"
_SIGN = re.compile(r"""["']?[ \t]*[:=][ \t]*""")
_SIGNED_VALUE = re.compile(rf"""["']?(?:tensor\(|np\.float\d+\()?({_VALUE})(?![.:]?\d)""")
_LIST = re.compile(rf"\[({_VALUE}(?:, {_VALUE})*)\]")
_BEFORE = re.compile(rf"(?<![\w./+-])(?<!\d:)({_VALUE})[ \t]*$")
_AFTER = re.compile(rf"[ \t]+({_VALUE})(?![\w/%]|[-.:]\d)")
# The rest of `step 10 loss 3.2 lr 0.1`, in which names come first.
_PAIRS_TO_THE_END = re.compile(rf"(?:\s+[^\W\d][^\s,|;]*\s+{_VALUE})*\s*(?:[|;\])]|,\s|$)")
_CUT = re.compile(r"\.?(?:[eE][-+]?)?")  # what may be left of a number, after what reads as one
_BAR_STEP = (re.compile(r"global_step=([\d.]+)[,\]]"), re.compile(r"(\d+/\d+|\d+it) \[\d+:\d\d"))


class Sample(NamedTuple):
    value: float
    line_number: int
    may_be_cut: bool  # the file ends with its digits


def samples_in(lines: Sequence[str], name: str) -> list[Sample]:
    """Return one rank's finite values of `name`. A redrawn progress bar gives one per step."""
    by_rank: dict[str, list[Sample]] = defaultdict(list)
    bar_steps: dict[str, str | None] = {}
    mentions = [number for number, line in enumerate(lines) if name in line]
    del mentions[END_MENTIONS:-END_MENTIONS]
    for number in mentions:
        rank, text = split_rank(lines[number])
        found = [
            Sample(value, number, number == len(lines) - 1 and bool(_CUT.fullmatch(text, end)))
            for digits, end in _values(text, name)
            if math.isfinite(value := float(digits.replace(",", "")))
        ]
        if found:
            step = next((match[1] for form in _BAR_STEP if (match := form.search(text))), None)
            if step and step == bar_steps.get(rank):
                by_rank[rank].pop()
            bar_steps[rank] = step
            by_rank[rank] += found
    most = max(by_rank.values(), key=len, default=[])
    if len(most) == 1:  # the prefixes may count steps, not ranks
        return [found[0] for found in by_rank.values()]
    return most


@functools.cache
def _whole_word(name: str) -> re.Pattern[str]:
    """Return a pattern for `name` as a whole word. A digit may precede it, as in 1.5it/s."""
    start = r"(?<![^\W\d])(?<!\w[-./@])" if re.match(r"\w", name) else ""
    end = r"(?![\w/@]|[-.]\w)" if re.search(r"\w$", name) else ""
    return re.compile(start + re.escape(name) + end)


def _values(line: str, name: str) -> Iterator[tuple[str, int]]:
    """Yield the text of each value of `name` in the line, and where that text ends."""
    for match in itertools.islice(_whole_word(name).finditer(line), MENTIONS_PER_LINE):
        start, end = match.span()
        if sign := _SIGN.match(line, end):
            if name[0].isalnum() and line[start - 1 : start].isdigit():  # top5loss
                continue
            if value := _SIGNED_VALUE.match(line, sign.end()):
                yield value[1], value.end()
            elif values := _LIST.match(line, sign.end()):
                yield from ((digits, sign.end()) for digits in values[1].split(", "))
        elif value := _beside(line, start, end, is_unit="/" in name):
            yield value[1], value.end()


def _beside(line: str, start: int, end: int, *, is_unit: bool) -> re.Match[str] | None:
    """Match the number beside a name: `1.5 name`, or else `name 1.5`."""
    before = _BEFORE.search(line, max(start - NEAR_CHARACTERS, 0), start)
    after = _AFTER.match(line, end)
    if before is None:
        return None if line[start - 1 : start].isdigit() else after
    earlier = line[max(before.start() - NEAR_CHARACTERS, 0) : before.start()].rstrip()
    rest = line[end : end + NEAR_CHARACTERS]
    has_own_name = re.search(r"[^\W\d][:=]?$", earlier)
    if after and has_own_name and _PAIRS_TO_THE_END.match(rest, after.end() - end):
        return after
    # `speed: 1.5 step/s` gives the unit its number, but `step: 10 loss scale: 1` has no loss.
    if earlier.endswith((":", "=")) and not is_unit and re.match(r" \w+ ?[:=]", rest):
        return None
    return before
