"""Bash's patterns and braces, in bounded time: `re` can take for ever on `*a*a*a*a*b`."""

import re
from collections.abc import Iterator

from configurator.shell.state import Budget

_ELEMENT = re.compile(r"\\.|\[[!^]?\]?(?:\[:\w+:\]|\\.|[^\]\\]){0,100}\]|.", re.DOTALL)
_MEMBER = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_CLASSES = {
    "digit": str.isdigit,
    "alpha": str.isalpha,
    "alnum": str.isalnum,
    "space": str.isspace,
    "blank": " \t".__contains__,
    "upper": str.isupper,
    "lower": str.islower,
}
_BRACES = re.compile(
    r"\\.|'[^']*'|\"[^\"]*\"|\$\{[^}]*\}|\$\([^)]*\)"
    r"|\{(?:(-?\d{1,18})\.\.(-?\d{1,18})(?:\.\.-?(\d{1,18}))?|([^{}'\"$\\,]*,[^{}'\"$\\]*))\}"
)


def escaped(text: str) -> str:
    return re.sub(r"([^\w\s\U000f0000-\U0010ffff])", r"\\\1", text)


def _accepts(element: str, letter: str) -> bool:
    if len(element) < 3:
        return element == "?" or letter == element.removeprefix("\\" * (len(element) - 1))
    negated = element[1] in "!^"
    members = _MEMBER.findall(element[1 + negated : -1])
    return negated != any(
        _CLASSES.get(kind, str.isascii)(letter) if kind else low <= letter <= (high or low)
        for kind, low, high in members
    )


def _ends(elements: list[str], text: str, start: int, budget: Budget) -> list[int]:
    """Return every position at which a match from `start` can end, in rising order."""
    ends = [start]
    for element in elements:
        if element == "*":
            ends = list(range(ends[0], len(text) + 1))
        else:
            ends = [at + 1 for at in ends if at < len(text) and _accepts(element, text[at])]
        budget.spend((len(ends) + 2) * len(element) / 40)
        if not ends:
            break
    return ends


def _elements(pattern: str, budget: Budget) -> list[str]:
    budget.spend(len(pattern) / 40 + pattern.count("["))
    return _ELEMENT.findall(pattern)


def matches(pattern: str, text: str, budget: Budget) -> bool:
    return len(text) in _ends(_elements(pattern, budget), text, 0, budget)


def trimmed(text: str, operator: str, pattern: str, budget: Budget) -> str:
    """Expand `${text#pattern}`, or its forms with `##`, `%` and `%%`."""
    way = 1 if operator[0] == "#" else -1
    ends = _ends(_elements(pattern, budget)[::way], text[::way], 0, budget) or [0]
    return text[::way][ends[-1 if len(operator) == 2 else 0] :][::way]


def replaced(text: str, operator: str, pattern: str, new: str, budget: Budget) -> str:
    """Expand `${text/pattern/new}`, or its forms with `//`, `/#` and `/%`."""
    elements = _elements(pattern, budget)
    if operator in ("/#", "/%") or (pattern and not text):
        way = 1 if operator == "/#" else -1
        ends = _ends(elements[::way], text[::way], 0, budget)
        return (new[::way] + text[::way][ends[-1] :])[::way] if ends else text
    parts, at = [], 0
    while at < len(text):
        end = max(_ends(elements, text, at, budget), default=at)
        parts.append(new if end > at else text[at])
        budget.spend(0, letters=len(parts[-1]))
        if end > at and operator == "/":
            return "".join(parts) + text[end:]
        at = max(end, at + 1)
    return "".join(parts)


def brace_expansions(word: str, budget: Budget) -> Iterator[str]:
    """Expand `{1..4}` and `{a,b}`, where they hold plain text."""
    budget.spend(len(word) * word.count("$") / 50_000)  # an open ${ is scanned to the end
    for found in _BRACES.finditer(word) if "{" in word else ():
        first, last, step, listed = found.groups()
        if listed:
            choices = listed.split(",")
        elif first:
            way = 1 if int(first) <= int(last) else -1
            padded = any(re.match(r"-?0\d", end) for end in (first, last))
            width = max(len(first), len(last)) * padded
            numbers = range(int(first), int(last) + way, way * max(int(step or 1), 1))
            budget.spend(len(numbers))
            choices = [str(number).zfill(width) for number in numbers]
        else:
            continue
        with budget.deeper():
            for choice in choices:
                for rest in brace_expansions(word[found.end() :], budget):
                    budget.spend(letters=len(word))
                    yield word[: found.start()] + choice + rest
        return
    yield word
