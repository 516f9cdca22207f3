"""A word as written, expanded and split as bash would do it."""

import enum
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from configurator.shell import patterns
from configurator.shell.state import GAP, Array, values_of
from configurator.shell.syntax import PLACEHOLDER, quoting_end
from configurator.shell.variables import Variables

_SPECIAL = re.compile(r"[\\'\"`$<]")
_BARE_NAME = re.compile(r"\$([A-Za-z_][A-Za-z0-9_]*|[0-9@*#?$!-])")
_PARAMETER = re.compile(
    r"([#!](?=[\w@*]))?([A-Za-z_][A-Za-z0-9_]*|[0-9]{1,4}|[@*#?$!-])"
    r"(?:\[((?:[^\[\]]|\[[^\[\]]*\])*)\])?(:?[-=?+]|##?|%%?|/[/#%]?|\^\^?|,,?|:|\Z)(.*)",
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{1,4}|[0-7]{1,3}|.)", re.DOTALL)
_ESCAPED_LETTERS = dict(zip("abefnrtv\\'\"", "\a\b\x1b\f\n\r\t\v\\'\"", strict=True))
_NOT_SPECIAL = {"": ("<",), '"': ("<", "'", "$'"), "<<": ("<", "'", "$'", '"')}


class Kind(enum.Enum):
    QUOTED = enum.auto()
    PLAIN = enum.auto()  # written without quotes: special in a pattern, but never split
    EXPANDED = enum.auto()  # came from an expansion without quotes, and is split
    BREAK = enum.auto()  # between two elements of an array


class Piece(NamedTuple):
    text: str
    kind: Kind


def unescaped(text: str) -> str:
    """Return the inside of `$'...'` with its escapes resolved."""

    def letters(escape: re.Match[str]) -> str:
        code = escape[1]
        if code[0] in "01234567" or (code[0] == "x" and code[1:]):
            byte = int(code[1:], 16) if code[0] == "x" else int(code, 8) % 256
            return bytes([byte]).decode(errors="surrogateescape")
        if code[0] == "u" and code[1:]:
            return chr(int(code[1:], 16))
        return _ESCAPED_LETTERS.get(code, escape[0])

    result = _ESCAPE.sub(letters, text)
    return re.sub("[\udc80-\udcff]+", _as_utf8, result)


def _as_utf8(raw: re.Match[str]) -> str:
    return GAP.sub("?", raw[0].encode(errors="surrogateescape").decode(errors="surrogateescape"))


class Words:
    def __init__(self, variables: Variables, output_of: Callable[[str], str]) -> None:
        self._variables, self._output_of = variables, output_of
        self._gaps, self._budget = variables.gaps, variables.budget

    def fields(self, word: str) -> list[str]:
        variants = list(patterns.brace_expansions(word, self._budget))
        return [field for one in variants for field in self._split(self._all_pieces(one))]

    def text(self, word: str) -> str:
        """Expand a word without splitting it, as on the right of an assignment."""
        return "".join(piece.text for piece in self._all_pieces(word))

    def document(self, body: str) -> str:
        return "".join(piece.text for piece in self._all_pieces(body, "<<"))

    def pattern(self, word: str) -> str:
        pieces = self._all_pieces(word)
        return "".join(patterns.escaped(t) if kind is Kind.QUOTED else t for t, kind in pieces)

    def separators(self) -> str:
        value = self._variables.get("IFS")
        return value if isinstance(value, str) and not GAP.search(value) else " \t\n"

    def split_text(self, text: str) -> list[str]:
        return self._split([Piece(text, Kind.EXPANDED)])

    def _split(self, pieces: list[Piece]) -> list[str]:
        separators = self.separators()
        spaces = "".join(letter for letter in " \t\n" if letter in separators)
        others = re.escape("".join(sorted(set(separators) - set(spaces))))
        space = f"[{spaces}]" if spaces else "(?!)"
        hard = f"[{others}]" if others else "(?!)"
        delimiter = re.compile(f"((?:{space}+{hard}?|{hard})(?:{space})*)")
        fields: list[str] = []
        current: str | None = None
        for text, kind in pieces:
            parts = delimiter.split(text) if kind is Kind.EXPANDED else [text]
            self._budget.spend(len(parts) / 4)
            for index, part in enumerate(parts):
                if index % 2 or kind is Kind.BREAK:
                    if current is not None or (index % 2 and part.strip(spaces)):
                        fields.append(current or "")
                    current = None
                elif part or kind is Kind.QUOTED:
                    current = (current or "") + part
        return fields if current is None else [*fields, current]

    def _all_pieces(self, text: str, within: str = "") -> list[Piece]:
        pieces, letters = [], 0
        with self._budget.deeper():
            for piece in self._pieces(text, within):
                pieces.append(piece)
                letters += len(piece.text)
                self._budget.spend(0.5, letters=len(piece.text))
        self._budget.spend(0.5, letters=letters)
        return pieces

    def _pieces(self, text: str, within: str) -> Iterator[Piece]:
        """Expand a word's parts. `within` is a double quote, `<<` for a here-document, or empty."""
        literal, at = Kind.QUOTED if within else Kind.PLAIN, 0
        while found := _SPECIAL.search(text, at):
            if found.start() > at:
                yield Piece(text[at : found.start()], literal)
            letter, at = found[0], found.start()
            if name := _BARE_NAME.match(text, at):
                yield from self._parameter(name[1], within)
                at = name.end()
            elif letter == "<" and not within and (held := PLACEHOLDER.match(text, at)):
                yield Piece(self._gaps.unknown(held[0]), literal)
                at = held.end()
            elif text.startswith(_NOT_SPECIAL[within], at):
                yield Piece(letter, literal)
                at += 1
            elif text.startswith('$"', at) and not within:
                at += 1
            else:
                end = quoting_end(text, at, self._budget)
                yield from self._quoting(text[at:end], within)
                at = end
        if at < len(text):
            yield Piece(text[at:], literal)

    def _quoting(self, written: str, within: str) -> list[Piece]:
        expanded = Kind.QUOTED if within else Kind.EXPANDED
        if written == "\\\n":
            return []
        if written[0] == "\\":
            escapes = not within or written[1:] in ("$", "`", "\\", within)
            return [Piece(written[1:] if escapes else written, Kind.QUOTED)]
        if written[0] == "'":
            return [Piece(written[1:-1], Kind.QUOTED)]
        if written[0] == '"':
            pieces = self._all_pieces(written[1:-1], '"')
            return pieces if written != '""' else [Piece("", Kind.QUOTED)]
        if written.startswith("$'"):
            return [Piece(unescaped(written[2:-1]).partition("\0")[0], Kind.QUOTED)]
        if written.startswith("${"):
            return self._parameter(written[2:-1], within)
        if written.startswith("$[") or (written.startswith("$((") and written.endswith("))")):
            expression = written[2:-1] if written[1] == "[" else written[3:-2]
            return [Piece(self._variables.calculated(self.expression(expression)), expanded)]
        if written == "$":
            return [Piece("$", Kind.QUOTED if within else Kind.PLAIN)]
        code = written[2:-1] if written[0] == "$" else re.sub(r"\\([$`\\])", r"\1", written[1:-1])
        return [Piece(self._output_of(code), expanded)]

    def expression(self, written: str) -> str:
        return self.document(written).replace('"', "")

    def _parameter(self, inside: str, within: str) -> list[Piece]:
        variables, kind = self._variables, Kind.QUOTED if within else Kind.EXPANDED
        written = f"${{{inside}}}"
        if not (parts := _PARAMETER.fullmatch(inside)):
            return [Piece(self._gaps.unknown(written), kind)]
        prefix, name, subscript, operator, operand = parts.groups()
        if prefix == "!" and subscript not in ("@", "*"):
            target = variables.element(name, subscript) or variables.missing(name)
            if not re.fullmatch(r"[A-Za-z_]\w*(\[.*\])?|[0-9]{1,4}", target):
                return [Piece(self._gaps.unknown(written, target), kind)]
            with self._budget.deeper():
                return self._parameter(target + operator + operand, within)
        every = name if name in ("@", "*") else subscript if subscript in ("@", "*") else ""
        value = variables.get(name)
        if every:
            if isinstance(value, str) and value == variables.given.get(name):
                value = Array.of(value.split())  # the command line has no other way to give one
            values = values_of(value)
            if prefix == "!":
                values = list(value.items) if isinstance(value, Array) else ["0"] * len(values)
        else:
            subscript = subscript and self.text(subscript)
            values = values_of(variables.element(name, subscript))
        self._budget.spend(len(values) / 10, letters=sum(map(len, values)))

        if operator[-1:] in ("-", "=", "+"):
            chosen = self._alternative(name, subscript, values, operator, operand, within)
            if chosen is not None:
                return chosen
        elif not values and value is None and (missing := variables.missing(name)):
            values = [missing]
        if not every:
            values = values or [""]
        if prefix == "#":
            blamed = "".join(filter(GAP.fullmatch, values)) if every else values[0]
            length = str(len(values if every else values[0]))
            return [
                Piece(self._gaps.unknown(written, blamed) if GAP.search(blamed) else length, kind)
            ]
        if operator == ":":
            whole = [variables.script_path, *values] if name == every else values
            values = self._slice(whole, operand, bool(every), written)
        elif operator and operator[0] in "#%/^,":
            values = [self._edited(text, operator, operand, written) for text in values]
        if every == "*" and within:
            return [Piece(self.separators()[:1].join(values), kind)]
        return [p for text in values for p in (Piece(" ", Kind.BREAK), Piece(text, kind))][1:]

    def _alternative(
        self,
        name: str,
        subscript: str | None,
        values: list[str],
        operator: str,
        operand: str,
        within: str,
    ) -> list[Piece] | None:
        """Expand `:-`, `:=` or `:+`. None stands for the variable's own value."""
        kind = Kind.QUOTED if within else Kind.EXPANDED
        absent = self._gaps.is_empty("".join(values)) if operator[0] == ":" else not values
        if operator[-1] != "+" and absent is not True:
            return None
        if isinstance(absent, str):
            return [Piece(self._gaps.unknown(f"${{{name}{operator}{operand}}}", absent), kind)]
        if operator[-1] == "+" and absent:
            return [Piece("", kind)]
        pieces = self._all_pieces(operand, within and '"') or [Piece("", kind)]
        if operator[-1] == "=":
            text = "".join(piece.text for piece in pieces)
            self._variables.set_element(name, subscript, text)
            return [Piece(self._variables.element(name, subscript) or "", kind)]
        return [
            piece._replace(kind=kind) if piece.kind is Kind.PLAIN else piece for piece in pieces
        ]

    def _slice(self, values: list[str], operand: str, of_array: bool, written: str) -> list[str]:
        offset, limited, length = self.expression(operand).partition(":")
        start, count = self._variables.number(offset), self._variables.number(length)
        blamed = "" if of_array else values[0]
        if isinstance(start, str) or isinstance(count, str) or GAP.search(blamed):
            return [self._gaps.unknown(written, f"{start}{count}{blamed}")]
        size = len(values if of_array else values[0])
        start = start if start >= 0 else size + start if size + start >= 0 else size
        end = None if not limited else count if count < 0 else start + count
        return values[start:end] if of_array else [values[0][start:end]]

    def _edited(self, text: str, operator: str, operand: str, written: str) -> str:
        new = ""
        if operator[0] == "/":
            at = 0
            while at < len(operand) and operand[at] != "/":
                quotes = operand[at] in "\\'\"`$"
                at = quoting_end(operand, at, self._budget) if quotes else at + 1
            self._budget.spend(at / 20)
            operand, new = operand[:at], self.text(operand[at + 1 :])
        pattern = self.pattern(operand)
        if GAP.search(text + pattern):
            return self._gaps.unknown(written, text + pattern)
        if operator[0] == "/":
            return patterns.replaced(text, operator, pattern, new, self._budget)
        if operator[0] in "#%":
            return patterns.trimmed(text, operator, pattern, self._budget)
        count = len(text) if len(operator) == 2 else 1
        changed = text[:count].upper() if operator[0] == "^" else text[:count].lower()
        return changed + text[count:]
