"""What a few commands print, where that follows from their words and input alone."""

import posixpath
import re
from collections.abc import Callable
from fractions import Fraction

from configurator.shell.arithmetic import Arithmetic
from configurator.shell.state import GAP, Budget, LimitError
from configurator.shell.words import unescaped

_INTEGER = re.compile(r"-?[0-9]{1,18}")
_FORMAT = re.compile(r"%(-?[0-9]{0,3}(?:\.[0-9]{1,2})?)(.?)")
_MAX_BC_BITS = 256


def _echo(words: list[str], _: str | None, budget: Budget) -> str:
    count = next((n for n, w in enumerate(words) if not re.fullmatch("-[neE]+", w)), len(words))
    options, text = "".join(words[:count]), " ".join(words[count:])
    return (unescaped(text) if "e" in options else text) + "\n" * ("n" not in options)


def _printf(words: list[str], _: str | None, budget: Budget) -> str:
    template, *values = words[words[:1] == ["--"] :]
    values.reverse()

    def formatted(conversion: re.Match[str]) -> str:
        width, letter = conversion.groups()
        if letter == "%":
            return "%"
        value = values.pop() if values else ""
        budget.spend(letters=len(value) + 999 * len(width))
        if letter == "q":
            return "'" + value.replace("'", "'\\''") + "'"
        if letter not in ("s", "d", "f", "e", "g"):
            raise ValueError(letter)
        converted = value if letter == "s" else (int if letter == "d" else float)(value or "0")
        return f"%{width}{letter}" % converted

    parts: list[str] = []
    while not parts or (values and "%" in template.replace("%%", "")):
        budget.spend(letters=len(template))
        parts.append(_FORMAT.sub(formatted, unescaped(template)))
    return "".join(parts)


def _expr(words: list[str], _: str | None, budget: Budget) -> str | None:
    if not all(_INTEGER.fullmatch(word) or word in set("+-*/%()") for word in words):
        return None
    plain = " ".join(str(int(word)) if _INTEGER.fullmatch(word) else word for word in words)
    value = Arithmetic(str, lambda *_: None, budget).value(plain)
    return None if isinstance(value, str) else f"{value}\n"


class _Bc:
    """Sums and products of decimals. Each has its count of decimal places, by bc's rules."""

    def __init__(self, expression: str, scale: int, budget: Budget) -> None:
        self.tokens = ["", *re.findall(r"[0-9.]{1,40}|\S", expression)[::-1]]
        self._scale, self._budget = scale, budget
        budget.spend(2 * len(self.tokens))

    def value(self, level: int = 0) -> tuple[Fraction, int]:
        if level == 3:
            return self._operand()
        left, places = self.value(level + 1)
        while self.tokens[-1] in (("+", "-"), ("*", "/"), ("^",))[level]:
            sign = self.tokens.pop()
            with self._budget.deeper():
                right, more = self.value(level + (sign != "^"))
            if sign in "+-":
                left, places = left + right if sign == "+" else left - right, max(places, more)
            elif sign == "*":
                left, places = left * right, min(places + more, max(self._scale, places, more))
            elif sign == "/":
                left, places = left / right, self._scale
            elif more or not 0 <= right <= _MAX_BC_BITS:
                raise ValueError("not a small whole exponent")
            else:
                left, places = (
                    left ** int(right),
                    min(places * int(right), max(self._scale, places)),
                )
            left = Fraction(int(left * 10**places), 10**places)
            if left.numerator.bit_length() > _MAX_BC_BITS:
                raise ValueError("too large")
        return left, places

    def _operand(self) -> tuple[Fraction, int]:
        token = self.tokens.pop()
        if token not in ("(", "-"):
            return Fraction(token), len(token.partition(".")[2])
        with self._budget.deeper():
            value, places = self.value() if token == "(" else self._operand()
        if token == "(" and self.tokens.pop() != ")":
            raise ValueError("( without )")
        return value if token == "(" else -value, places


def _bc(words: list[str], stdin: str | None, budget: Budget) -> str | None:
    program = re.fullmatch(r"(?:scale ?= ?(\d\d?) ?[;\n])?([^;\n]*);?", (stdin or "").strip())
    if not program or set(words) - {"-l", "-q"}:
        return None
    bc = _Bc(program[2], int(program[1] or 20 * ("-l" in words)), budget)
    value, places = bc.value()
    digits = str(int(abs(value) * 10**places)).zfill(places)
    text = f"{digits[:-places]}.{digits[-places:]}" if places and value else digits.lstrip("0")
    return None if bc.tokens != [""] else "-" * (value < 0) + (text or "0") + "\n"


def _seq(words: list[str], _: str | None, budget: Budget) -> str | None:
    if len(words) > 3 or not all(map(_INTEGER.fullmatch, words)):
        return None
    *before, last = map(int, words)
    first, step = [*before, 1, 1][:2]
    numbers = range(first, last + (1 if step > 0 else -1), step)
    budget.spend(len(numbers) / 4)
    return "".join(f"{number}\n" for number in numbers)


def _dirname(words: list[str], _: str | None, budget: Budget) -> str:
    return (posixpath.dirname(words[-1].rstrip("/") or words[-1]) or ".") + "\n"


def _basename(words: list[str], _: str | None, budget: Budget) -> str:
    path, *suffix = (word for word in words if word != "--")
    return posixpath.basename(path.rstrip("/")).removesuffix("".join(suffix)) + "\n"


def _realpath(words: list[str], _: str | None, budget: Budget) -> str | None:
    return posixpath.normpath(words[-1]) + "\n" if words[-1].startswith("/") else None


def _tr(words: list[str], stdin: str | None, budget: Budget) -> str | None:
    if stdin is None or len(words) != 2:
        return None
    cases = [re.sub(r"\[?a-z\]?", "[:lower:]", re.sub(r"\[?A-Z\]?", "[:upper:]", w)) for w in words]
    if sorted(cases) == ["[:lower:]", "[:upper:]"]:
        return stdin.upper() if cases[0] == "[:lower:]" else stdin.lower()
    old, new = map(unescaped, words)
    if old == "-d" and not re.search(r".-.|\[", new):
        return stdin.translate(dict.fromkeys(map(ord, new)))
    return stdin.replace(old, new) if len(old) == len(new) == 1 else None


_TOOLS: dict[str, Callable[[list[str], str | None, Budget], str | None]] = {
    "echo": _echo,
    "printf": _printf,
    "expr": _expr,
    "bc": _bc,
    "seq": _seq,
    "dirname": _dirname,
    "basename": _basename,
    "realpath": _realpath,
    "readlink": _realpath,
    "tr": _tr,
    "tee": lambda _, stdin, __: stdin,
}


def is_tool(name: str) -> bool:
    return name in _TOOLS


def printed_by(name: str, words: list[str], stdin: str | None, budget: Budget) -> str | None:
    """Return what a command prints, or None where that is not known."""
    if name not in ("echo", "printf", "tee") and GAP.search("".join(words) + (stdin or "")):
        return None
    try:
        return _TOOLS[name](words, stdin, budget)
    except LimitError:
        raise
    except (ValueError, IndexError, ZeroDivisionError):
        return None
