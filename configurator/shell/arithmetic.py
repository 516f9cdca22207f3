"""Bash's arithmetic: 64-bit integers that wrap around, with C's operators."""

import operator
import re
from collections.abc import Callable

from configurator.shell.state import Budget, LimitError

_TOKEN = re.compile(
    r"[0-9][0-9A-Za-z#]*|[A-Za-z_]\w*(?:\[[^\]]{0,200}\])?"
    r"|<<=|>>=|\*\*|\+\+|--|&&|\|\||<<|>>|[-+*/%&|^<>=!]=|\S"
)
_NAME = re.compile(r"[A-Za-z_]")
_ASSIGNS = re.compile(r"(?:[-+*/%&|^]|<<|>>)?=")
_LEVELS = ["||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %", "**"]
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs.split()}


def quotient(left: int, right: int) -> int:
    """Divide and round towards zero, as C does."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ValueError("negative exponent")
    return pow(base, exponent, 2**64)


_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": quotient,
    "%": lambda left, right: left - right * quotient(left, right),
    "**": _power,
    "<<": lambda left, right: left << right % 64,
    ">>": lambda left, right: left >> right % 64,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "&&": lambda left, right: bool(left and right),
    "||": lambda left, right: bool(left or right),
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}
Number = int | str  # a text is an unknown number, and holds the gaps to blame


def operate(sign: str, left: Number, right: Number) -> Number:
    if isinstance(left, str) or isinstance(right, str):
        blamed = "".join(side for side in (left, right) if isinstance(side, str))
        return "".join(dict.fromkeys(blamed))
    try:
        return (_OPERATIONS[sign](left, right) + 2**63) % 2**64 - 2**63
    except (ZeroDivisionError, ValueError):
        return ""


def _literal(token: str) -> Number:
    if len(token) > 100:
        return ""
    base, based, digits = token.partition("#")
    if based:
        return operate("+", int(digits, int(base)), 0)
    radix = 16 if token[:2] in ("0x", "0X") else 8 if token[0] == "0" else 10
    return operate("+", int(token, radix), 0)


class Arithmetic:
    """Evaluates an expression. Two callbacks read and write `name` or `name[subscript]`."""

    def __init__(
        self, read: Callable[[str], str], write: Callable[[str, Number], None], budget: Budget
    ) -> None:
        self._read, self._write, self._budget = read, write, budget
        self._tokens: list[str] = []  # the next is the last
        self._live = True  # false on the side of && || ?: that is not taken

    def value(self, expression: str) -> Number:
        outer, self._tokens = self._tokens, ["", "", *_TOKEN.findall(expression)[::-1]]
        self._budget.spend(len(self._tokens) / 2)
        live = self._live
        try:
            result = self._sequence() if self._tokens[-1] else 0
            return expression if self._tokens[-1] else result
        except LimitError:
            raise
        except (ValueError, IndexError):
            return expression
        finally:
            self._tokens, self._live = outer, live

    def _take(self, *signs: str) -> str:
        return self._tokens.pop() if self._tokens[-1] in signs else ""

    def _store(self, name: str, value: Number) -> Number:
        if self._live:
            self._write(name, value)
        return value

    def _variable(self, name: str) -> Number:
        with self._budget.deeper():
            return self.value(self._read(name)) if self._live else 0

    def _only_if(self, taken: bool, side: Callable[[], Number]) -> Number:
        live = self._live
        self._live = live and taken
        value = side()
        self._live = live
        return value

    def _sequence(self) -> Number:
        value = self._assignment()
        while self._take(","):
            value = self._assignment()
        return value

    def _assignment(self) -> Number:
        with self._budget.deeper():
            if _NAME.match(self._tokens[-1]) and _ASSIGNS.fullmatch(self._tokens[-2]):
                name, sign = self._tokens.pop(), self._tokens.pop()[:-1]
                value = self._assignment()
                value = operate(sign, self._variable(name), value) if sign else value
                return self._store(name, value)
            condition = self._binary(0)
            if not self._take("?"):
                return condition
            first = self._only_if(condition != 0, self._sequence)
            if not self._take(":"):
                raise ValueError("? without :")
            second = self._only_if(isinstance(condition, str) or not condition, self._assignment)
            if isinstance(condition, str):
                return operate("+", condition, operate("+", first, second))
            return first if condition else second

    def _binary(self, level: int) -> Number:
        left = self._unary()
        while (found := _PRECEDENCE.get(self._tokens[-1], -1)) >= level:
            left = self._with_right_side(left, self._tokens.pop(), found)
        return left

    def _with_right_side(self, left: Number, sign: str, level: int) -> Number:
        settled = isinstance(left, int) and sign == ("||" if left else "&&")
        with self._budget.deeper():
            right = self._only_if(not settled, lambda: self._binary(level + (sign != "**")))
        return int(sign == "||") if settled else operate(sign, left, right)

    def _unary(self) -> Number:
        token = self._tokens.pop()
        if token in ("++", "--") and _NAME.match(self._tokens[-1]):
            name = self._tokens.pop()
            return self._store(name, operate(token[0], self._variable(name), 1))
        if token in ("+", "-", "++", "--", "!", "~"):
            with self._budget.deeper():
                value = self._unary()
            sign, left = {"-": ("-", 0), "!": ("==", 0), "~": ("^", -1)}.get(token, ("+", 0))
            return operate(sign, left, value)
        if token == "(":
            value = self._sequence()
            if not self._take(")"):
                raise ValueError("( without )")
            return value
        if _NAME.match(token):
            value = self._variable(token)
            if step := self._take("++", "--"):
                self._store(token, operate(step[0], value, 1))
            return value
        if self._tokens[-1:] in (["++"], ["--"]):  # 5--3
            self._tokens[-1:] = self._tokens[-1]
        return _literal(token) if token.isascii() else token
