"""A script's tree of statements, from tree-sitter-bash.

That grammar is sound on statements and not on words: it splits `"$a"b$c` and `a\\<newline>b`,
joins what stands between two backquoted comments, and rejects `$((10#$n))`. So it is given the
script with the inside of every word blanked, and words are cut from the original.
"""

import bisect
import functools
import re
import time
from dataclasses import dataclass
from typing import NamedTuple

import tree_sitter
import tree_sitter_bash
from tree_sitter import Node

from configurator.errors import InputError, shown
from configurator.shell.state import MAX_PARSER_SECONDS, Budget, LimitError

ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(?:\[(.*?)\])?(\+?)=")
# `DATA=<path to the data>`, which the script's author wants replaced.
PLACEHOLDER = re.compile(r"<[A-Za-z][^<>\n]{0,200}>")
_PLACEHOLDER_WORD = re.compile(rf"{PLACEHOLDER.pattern}(?=[ \t]*(?:\\?\n|&&|;)|[ \t]+--)")
_KEPT_WORDS = re.compile(
    r"if|then|elif|else|fi|case|esac|for|in|while|until|do|done|function|[{}!]"
    r"|export|declare|typeset|local|readonly"
)
_BETWEEN_WORDS = re.compile(r"(?:[ \t]|\\\n)+|#[^\n]*")
_OPERATOR = re.compile(r"<<<|<<-?|;;&|;&|[;&|()\n]|[<>](?!\()")
_PLAIN = re.compile(r"[^ \t\n;&|()<>\\'\"`$]+")
_SIMPLE_QUOTES = re.compile(r"\\.?|'[^']*'|\$'(?:[^\\']|\\.)*'|`(?:[^\\`]|\\.)*`", re.DOTALL)
_CLOSERS = {'"': '"', "{": "}", "(": ")", "[": "]"}
_NOTABLE = re.compile(r"[\\'\"`$(){}\[\]]")
_TEST_TOKEN_OR_END = re.compile(r"(?<=[\s)])\]\]|[\\'\"`$]")


class Unclosed(Exception):
    def __init__(self, at: int) -> None:
        self.at = at


class HereDocument(NamedTuple):
    body: str
    expands: bool


def quoting_end(text: str, at: int, budget: Budget) -> int:
    """Return the end of the escape, quotation or bracketed expansion that starts at `at`."""
    budget.spend(0.2)
    if simple := _SIMPLE_QUOTES.match(text, at):
        return simple.end()
    if text[at] in "'`":
        raise Unclosed(at)
    if text[at] == '"':
        return _closed(text, at, budget)
    if text.startswith(("${", "$[", "$(("), at):
        return _closed(text, at + 1, budget)
    if text.startswith("$(", at):
        with budget.deeper():
            return _Blanker(text, budget).blank(at + 2, inner=True)
    return at + 1 + text.startswith("$$", at)


def _closed(text: str, start: int, budget: Budget) -> int:
    opener, at = text[start], start + 1
    with budget.deeper():
        while found := _NOTABLE.search(text, at):
            budget.spend(0.1)
            letter, at = found[0], found.start()
            if letter == _CLOSERS[opener]:
                return at + 1
            if opener == '"' and (letter == "'" or text.startswith("$'", at)):
                at += 1
            elif letter in "\\'\"`$":
                at = quoting_end(text, at, budget)
            else:
                at = _closed(text, at, budget) if letter == opener != "{" else at + 1
    raise Unclosed(start)


def word_end(text: str, start: int, budget: Budget) -> int:
    at = start
    while at < len(text):
        if plain := _PLAIN.match(text, at):
            at = plain.end()
        elif text.startswith("\\\n", at) and text[at + 2 : at + 3] in " \t\n":
            break
        elif text[at] in "\\'\"`$":
            at = quoting_end(text, at, budget)
        elif text.startswith(("<(", ">("), at):
            at = _closed(text, at + 1, budget)
        elif text[at] == "(" and at > start + 1 and text[at - 1] in "@+*?":  # an extended pattern
            at = _closed(text, at, budget)
        elif (at == start or text[at - 1] in "=/") and (held := PLACEHOLDER.match(text, at)):
            at = held.end()
        else:
            break
    return at


class _Blanker:
    def __init__(self, text: str, budget: Budget) -> None:
        self.text, self.budget = text, budget
        self.parts: list[str] = []
        self.here_documents: dict[int, HereDocument] = {}
        self._awaited: list[tuple[int, str, bool]] = []
        self._last_word = ""
        self._in_array = self._only_assigns = False

    def blank(self, start: int, inner: bool = False) -> int:
        """With `inner`, stop after the `)` that closes a `$(`."""
        at, parentheses, cases = start, 0, 0
        while at < len(self.text):
            self.budget.spend(0.5)
            part = self._next(at)
            at += len(part)
            self._add(part)
            cases = max(0, cases + (part == "case") - (part == "esac"))
            parentheses += (part == "(") - (part == ")")
            if parentheses < 0:
                if inner and not cases:
                    return at
                parentheses = 0
        if inner:
            raise Unclosed(start - 2)
        return at

    def _add(self, part: str) -> None:
        if part == "(" and self.parts and self.parts[-1].endswith("="):
            self._in_array = True
        elif self._in_array:
            self._in_array = part != ")"
            part = "x" * len(part) if part[0].isalpha() else part
        elif part[0] == "\n" and self._only_assigns:
            # The grammar would take `a=1 b=2` as a prefix of the command on the next line.
            part, self._only_assigns = ";" + part[1:], False
        elif part[0] != " ":
            self._only_assigns = "=" in part
        self.parts.append(part)

    def _next(self, at: int) -> str:
        text = self.text
        if space := _BETWEEN_WORDS.match(text, at):
            return " " * len(space[0])
        if text.startswith("((", at) and text[at - 1 : at] != "=":
            end = _closed(text, at, self.budget)
            if self._last_word == "for":
                self._last_word = ""
                return "((;;".ljust(end - at - 2) + "))"
            if text[end - 2] == ")":
                return "x" * (end - at)
        if (operator := _OPERATOR.match(text, at)) and not _PLACEHOLDER_WORD.match(text, at):
            return self._operator(operator[0], at)
        end = word_end(text, at, self.budget)
        word = self._last_word = text[at:end]
        if word == "[[":
            return "x" * (self._test_end(at) - at)
        is_descriptor = word.isascii() and word.isdigit() and text[end : end + 1] in ("<", ">")
        if _KEPT_WORDS.fullmatch(word) or is_descriptor:
            return word
        if assignment := ASSIGNMENT.match(word):
            return f"{assignment[3]}=".rjust(assignment.end(), "x").ljust(len(word), "x")
        return "x" * max(len(word), 1)

    def _test_end(self, start: int) -> int:
        at = start
        while found := _TEST_TOKEN_OR_END.search(self.text, at):
            if found[0] == "]]":
                return found.end()
            at = quoting_end(self.text, found.start(), self.budget)
        raise Unclosed(start)

    def _operator(self, operator: str, at: int) -> str:
        if operator in ("<<", "<<-"):
            space = _BETWEEN_WORDS.match(self.text, at + len(operator))
            start = space.end() if space else at + len(operator)
            end = word_end(self.text, start, self.budget)
            self._awaited.append((at, self.text[start:end], operator == "<<-"))
            return "<".ljust(end - at, "x")
        if operator == "\n" and self._awaited:
            return "\n".ljust(self._read_here_documents(at + 1) - at)
        return {"<<<": "<  ", ";&": ";;", ";;&": ";; "}.get(operator, operator)

    def _read_here_documents(self, at: int) -> int:
        for position, written, strips_tabs in self._awaited:
            mark = re.sub(r"['\"\\]", "", written)
            tabs = r"\t*" * strips_tabs
            last = re.compile(rf"^{tabs}{re.escape(mark)}(?:\n|\Z|(?=\)))", re.M).search(
                self.text, at
            )
            body = self.text[at : last.start() if last else None]
            body = re.sub(r"(?m)^\t+", "", body) if strips_tabs else body
            self.here_documents[position] = HereDocument(body, expands=mark == written)
            at = last.end() if last else len(self.text)
            self.budget.spend(20)
        self._awaited = []
        return at


@functools.cache
def _parser() -> tree_sitter.Parser:
    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))


def _tree(blanked: bytes, budget: Budget) -> Node:
    """Parse within a time limit, since recovering from errors can take the parser minutes."""
    deadline = time.thread_time() + budget.parser_seconds

    def piece(at: int, _: object) -> bytes:
        return blanked[at : at + 256] if time.thread_time() < deadline else b""

    root = _parser().parse(piece).root_node
    budget.parser_seconds = deadline - time.thread_time()
    if budget.parser_seconds <= 0:
        raise LimitError(f"takes more than the limit of {MAX_PARSER_SECONDS} s to parse as shell.")
    return root


@dataclass(frozen=True)
class Script:
    source: str
    root: Node
    here_documents: dict[int, HereDocument]  # by the position of their <<
    line_starts: list[int]
    unclosed_at: int | None
    name: str  # of a sourced file
    origin: str  # for text that was built, as for eval: the place of the command that ran it

    def text(self, node: Node) -> str:
        return self.source[node.start_byte : node.end_byte]

    def place(self, at: int) -> str:
        line = f"line {bisect.bisect_right(self.line_starts, at)}"
        return self.origin or (f"{line} of {shown(self.name)}" if self.name else line)

    def syntax_error(self, node: Node) -> InputError:
        while inner := next((child for child in node.children if child.has_error), None):
            node = inner
        at, problem = node.start_byte, "bash would not understand it, or it is never closed"
        if self.unclosed_at is not None and node.end_byte >= self.unclosed_at:
            at, problem = self.unclosed_at, "a quote or bracket is never closed"
        elif node.is_missing and not node.is_named:
            at, problem = (node.parent or node).start_byte, f"its {node.type} is missing"
        line = self.source[self.source.rfind("\n", 0, at) + 1 :].partition("\n")[0].strip()
        return InputError(f"has a syntax error at {self.place(at)} ({shown(line, 40)}): {problem}.")


def parse(text: str, budget: Budget, name: str = "", origin: str = "") -> Script:
    text += "\n"
    budget.spend(5, letters=len(text) - 1)
    blanker, unclosed_at = _Blanker(text, budget), None
    try:
        blanker.blank(0)
    except Unclosed as unclosed:
        unclosed_at = unclosed.at
        blanker.parts.append('"')  # so that the statement is faulty for the parser too
    root = _tree("".join(blanker.parts).encode("ascii"), budget)
    starts = [0, *(line_break.end() for line_break in re.finditer("\n", text))]
    return Script(text, root, blanker.here_documents, starts, unclosed_at, name, origin)
