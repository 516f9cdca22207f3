"""`[ ]` and `[[ ]]`, as far as they can be decided without looking at the machine."""

import re
from collections.abc import Callable

from configurator.shell import patterns
from configurator.shell.arithmetic import operate
from configurator.shell.state import GAP, Array, Status
from configurator.shell.syntax import word_end
from configurator.shell.variables import Variables
from configurator.shell.words import Words

_NUMERIC = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}
_BINARY = ("=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMERIC)
_SIGN = re.compile(r"&&|\|\||[()<>;&|]")
_SPACE = re.compile(r"(?:\s|\\\n)*")
_REGEX_WORD = re.compile(r"""(?:\\.|"[^"]*"|'[^']*'|\[[^\]]{0,99}\]|\([^()]{0,99}\)|\S)+""")
_POSIX_CLASSES = {"[:digit:]": "0-9", "[:alpha:]": "A-Za-z", "[:alnum:]": "A-Za-z0-9"}


def negated(status: Status) -> Status:
    return status if isinstance(status, str) else not status


def both(one: Status, other: Status) -> Status:
    if one is False or other is False:
        return False
    doubts = [side for side in (one, other) if isinstance(side, str)]
    return "".join(dict.fromkeys("".join(doubts))) if doubts else True


def either(one: Status, other: Status) -> Status:
    return negated(both(negated(one), negated(other)))


def pattern_status(pattern: str, text: str, variables: Variables) -> Status:
    if pattern != "*" and (GAP.search(text + pattern) or re.search(r"[@+*?!]\(", pattern)):
        return variables.gaps.is_empty(text) if not pattern else text + pattern
    return patterns.matches(pattern, text, variables.budget)


class Condition:
    """Evaluates the expanded words of `[`, or, given `words`, the unexpanded ones of `[[`."""

    def __init__(self, tokens: list[str], variables: Variables, words: Words | None = None) -> None:
        self._tokens, self._variables, self._words = tokens[::-1], variables, words
        self._and, self._or = ("&&", "||") if words else ("-a", "-o")

    @classmethod
    def in_double_brackets(cls, text: str, variables: Variables, words: Words) -> "Condition":
        tokens: list[str] = []
        at = 0
        while (space := _SPACE.match(text, at)) and (at := space.end()) < len(text):
            variables.budget.spend()
            found = (_REGEX_WORD if tokens[-1:] == ["=~"] else _SIGN).match(text, at)
            end = found.end() if found else max(word_end(text, at, variables.budget), at + 1)
            tokens.append(text[at:end])
            at = end
        return cls(tokens, variables, words)

    def status(self) -> Status:
        everything = "".join(self._tokens)
        result = self._any() if self._tokens else False
        if self._tokens:  # bash reports the malformed test, and takes it as false
            return everything if GAP.search(everything) else False
        return result

    def _chain(
        self, sign: str, part: Callable[[], Status], join: Callable[[Status, Status], Status]
    ) -> Status:
        result = part()
        while self._tokens[-1:] == [sign]:
            self._tokens.pop()
            result = join(result, part())
        return result

    def _any(self) -> Status:
        return self._chain(self._or, lambda: self._chain(self._and, self._term, both), either)

    def _text(self, token: str) -> str:
        return self._words.text(token) if self._words else token

    def _term(self) -> Status:
        tokens = self._tokens
        if len(tokens) >= 3 and tokens[-2] in _BINARY:
            return self._compared(self._text(tokens.pop()), tokens.pop(), tokens.pop())
        first = tokens.pop() if tokens else ""
        with self._variables.budget.deeper():
            if tokens and first == "!":
                return negated(self._term())
            if tokens and first == "(":
                result = self._any()
                del tokens[-1:]
                return result
        is_empty = self._variables.gaps.is_empty
        if not tokens or not re.fullmatch(r"-[A-Za-z]", first):
            return negated(is_empty(self._text(first)))
        operand = self._text(tokens.pop())
        if first == "-v":
            return self._variables.element(*self._variables.referred(operand)) is not None
        if first in ("-z", "-n"):
            return is_empty(operand) if first == "-z" else negated(is_empty(operand))
        return ""  # about a file, on a machine that is not this one

    def _compared(self, left: str, sign: str, token: str) -> Status:
        variables = self._variables
        if sign == "=~":
            return self._searched(left, self._words.pattern(token) if self._words else token)
        if sign in ("=", "==", "!="):
            pattern = self._words.pattern(token) if self._words else patterns.escaped(token)
            equal = pattern_status(pattern, left, variables)
            return negated(equal) if sign == "!=" else equal
        right = self._text(token)
        if GAP.search(left + right) or sign not in ("<", ">", *_NUMERIC):
            return left + right
        if sign in ("<", ">"):
            return left < right if sign == "<" else left > right
        if not self._words:  # [ takes plain decimal numbers only
            if not all(re.fullmatch(r"\s*[-+]?[0-9]{1,19}\s*", side) for side in (left, right)):
                return False
            left, right = str(int(left)), str(int(right))
        result = operate(_NUMERIC[sign], variables.number(left), variables.number(right))
        return result if isinstance(result, str) else bool(result)

    def _searched(self, text: str, regex: str) -> Status:
        """Match `=~`, but only for expressions on which `re` cannot backtrack for long."""
        for name, members in _POSIX_CLASSES.items():
            regex = regex.replace(name, members)
        repeats = len(re.findall(r"[*+{]", regex))
        work = (len(text) + 1) ** min(repeats + 1, 9) * 2 ** len(re.findall(r"[?|]", regex[:200]))
        risky = re.search(r"\)[*+{]|\(\?|\[\[|\[:|--|&&|~~|\|\|", regex)
        if GAP.search(text + regex) or len(regex) > 200 or work > 10**6 or risky:
            return text + regex
        self._variables.budget.spend(10 + work / 1000)
        try:
            found = re.search(regex, text)
        except (re.error, OverflowError):
            return ""
        groups = [found[0], *found.groups("")] if found else []
        self._variables.set("BASH_REMATCH", Array.of(groups))
        return bool(found)
