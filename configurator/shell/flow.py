"""Walks a script's statements. Where a condition is unknown, it takes both ways and merges them."""

import abc
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from tree_sitter import Node

from configurator.shell.conditions import both, either, negated, pattern_status
from configurator.shell.launch_line import Start
from configurator.shell.state import GAP, State, Status, merged
from configurator.shell.syntax import Script, Unclosed
from configurator.shell.variables import Variables
from configurator.shell.words import Words

Branch = Callable[[], Status]
_ASKS_FOR_VALUE = re.compile(r"\s-[nzv]\s|\$\{?#|=\s*(?:\"\"|'')")


class Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(self, kind: str, place: str, status: Status = True, levels: int = 1) -> None:
        self.kind, self.place, self.status, self.levels = kind, place, status, levels


def _succeed() -> Status:
    return True


class Flow(abc.ABC):
    script: Script

    def __init__(self, variables: Variables) -> None:
        self.variables, self.gaps, self.budget = variables, variables.gaps, variables.budget
        self.words = Words(variables, self.output_of)
        self.functions: dict[str, tuple[Script, Node]] = {}
        self.starts: list[Start] = []
        self.notes: dict[str, None] = {}
        self.doubts = ""  # the gaps of the unknown conditions that we are inside of
        self.stdin: str | None = None
        self.at = 0  # where the current statement starts
        self._first_note: dict[str, str] = {}  # one note is enough for a chain of elifs
        self._left_early: list[tuple[str, State, str]] = []  # by a jump that may not be taken

    @abc.abstractmethod
    def output_of(self, code: str) -> str: ...

    @abc.abstractmethod
    def simple(self, node: Node, redirects: Sequence[Node]) -> Status: ...

    @property
    def place(self) -> str:
        return self.script.place(self.at)

    def run_all(self, nodes: Iterable[Node]) -> Status:
        status: Status = True
        for node in nodes:
            if node.is_named:
                status = self.run(node)
        return status

    def run(self, node: Node, redirects: Sequence[Node] = ()) -> Status:
        self.budget.spend()
        self.at = node.start_byte
        if node.has_error and node.type != "function_definition":
            raise self.script.syntax_error(node)
        try:
            with self.budget.deeper():
                status = self._dispatch(node, redirects)
        except Unclosed:  # in a here-document, which the parser did not see
            raise self.script.syntax_error(node) from None
        known = self.gaps.unknown("$?", status) if isinstance(status, str) else str(int(not status))
        self.variables.state.variables["?"] = known
        return status

    def _dispatch(self, node: Node, redirects: Sequence[Node]) -> Status:
        parts = node.named_children
        match node.type:
            case "redirected_statement" if node.child_by_field_name("body"):
                return self.run(parts[0], [*parts[1:], *redirects])
            case "list":
                return self._and_or(node, redirects)
            case "pipeline":
                return self._pipeline(parts, redirects)
            case "negated_command":
                return negated(self.run(parts[0], redirects))
            case "compound_statement" | "do_group" | "else_clause" | "variable_assignments":
                return self.run_all(parts)
            case "subshell":
                return self.in_subshell(partial(self.run_all, parts), prints=True)[0]
            case "if_statement" | "elif_clause":
                return self._if(node, ())
            case "case_statement":
                return self._case(self.words.text(self.script.text(parts[0])), parts[1:], False)
            case "for_statement":
                return self._for(node)
            case "while_statement" | "c_style_for_statement":
                return self._while(node)
            case "function_definition":
                self.functions[self.script.text(parts[0])] = (self.script, node)
                return True
        return self.simple(node, redirects)

    def in_subshell(self, body: Branch, prints: bool = False) -> tuple[Status, str]:
        """Run in a subshell, and return the status and the output."""
        outer, functions, stdin = self.variables.snapshot(), dict(self.functions), self.stdin
        self.budget.spend(len(functions) / 50)
        self.variables.state.output, waiting = "", len(self._left_early)
        try:
            status = body()
        except Jump as jump:
            status = jump.status
        finally:
            output, self.variables.state = self.variables.state.output, outer
            self.functions, self.stdin = functions, stdin
            del self._left_early[waiting:]
        self.print(output * prints)
        return status, output

    def print(self, text: str) -> None:
        self.variables.state.output += text
        self.budget.spend(0, letters=len(self.variables.state.output))

    def _pipeline(self, stages: list[Node], redirects: Sequence[Node]) -> Status:
        def piped(stage: Node, stdin: str | None) -> Status:
            self.stdin = stdin
            return self.run(stage, redirects if stage is stages[-1] else ())

        status: Status = True
        text = self.stdin
        for stage in stages:
            status, text = self.in_subshell(partial(piped, stage, text), stage is stages[-1])
        return status

    def _and_or(self, node: Node, redirects: Sequence[Node]) -> Status:
        left, sign, right = node.children
        status, rest = self.run(left), partial(self.run, right, redirects)
        if sign.type == "&&":
            return both(status, self._choose(status, rest, _succeed))
        return either(status, self._choose(status, _succeed, rest))

    def _if(self, node: Node, later: Sequence[Node]) -> Status:
        then = [child.type for child in node.children].index("then")
        body = node.children[then:]
        clauses = [*(child for child in body if child.type.endswith("_clause")), *later]

        def otherwise() -> Status:
            if clauses and clauses[0].type == "elif_clause":
                with self.budget.deeper():
                    return self._if(clauses[0], clauses[1:])
            return self.run_all(clauses)

        statements = [child for child in body if not child.type.endswith("_clause")]
        status = self.run_all(node.children[:then])
        condition = self.script.source[node.start_byte : body[0].start_byte]
        asks_for_value = bool(_ASKS_FOR_VALUE.search(condition))
        return self._choose(status, partial(self.run_all, statements), otherwise, asks_for_value)

    def _case(self, subject: str, items: list[Node], falls_in: bool) -> Status:
        for index, item in enumerate(items):
            patterns = item.children_by_field_name("value")
            status: Status = falls_in
            for pattern in map(self.words.pattern, map(self.script.text, patterns)):
                status = either(status, pattern_status(pattern, subject, self.variables))
            if status is not False:
                rest = items[index + 1 :]
                break
        else:
            return True

        def chosen() -> Status:
            result = self.run_all(item.named_children[len(patterns) :])
            ending = self.script.source[item.children[-1].start_byte :][:3]
            if ending.startswith((";&", ";;&")):
                return self._case(subject, rest, falls_in=ending != ";;&")
            return result

        with self.budget.deeper():
            return self._choose(status, chosen, partial(self._case, subject, rest, False))

    def _choose(self, status: Status, yes: Branch, no: Branch, is_guard: bool = False) -> Status:
        if isinstance(status, str):
            return self._both_ways(status, yes, no)
        taken, other = (yes, no) if status else (no, yes)
        if taken is _succeed:
            return True
        before = self.variables.snapshot()
        try:
            return taken()
        except Jump as jump:
            if jump.kind != "exit" or self.starts:
                raise
            # What a guard asks for is missing here, and the user has it. The `else` that
            # refuses an unknown model size is another matter: no other branch stands in for it.
            self.note_exit(jump)
            self.variables.state = before
            return other() if is_guard else True

    def note_exit(self, jump: Jump) -> None:
        self.notes[f"With these values the script exits at {jump.place}. It was read on."] = None

    def _both_ways(self, status: str, yes: Branch, no: Branch) -> Status:
        needs = ", ".join(f"${n}" if n.isdigit() else n for n in self.gaps.names(status))
        reason = f"without {needs}" if needs else "without running it"
        note = f"The condition at {self.place} cannot be decided {reason}."
        note = self._first_note.setdefault(needs, note) if needs else note
        doubt = self.gaps.unknown("", status, note)
        before, doubts = self.variables.snapshot(), self.doubts
        ended: list[tuple[State, Status]] = []
        jumped: list[tuple[State, Jump]] = []
        self.doubts += doubt
        try:
            for branch in (yes, no):
                try:
                    result = branch()
                    ended.append((self.variables.state, result))
                except Jump as jump:
                    jumped.append((self.variables.state, jump))
                self.variables.state = before
        finally:
            self.doubts = doubts
        jumped.sort(key=lambda pair: pair[1].kind == "exit")
        going_on = None if ended else jumped.pop(0)
        self._left_early += [(j.kind, state, doubt) for state, j in jumped if j.kind != "exit"]
        if going_on:
            self.variables.state = going_on[0]
            raise going_on[1]
        (state, result), (other_state, other_result) = ended[0], ended[-1]
        if state is not other_state:
            state = merged(state, other_state, doubt, self.gaps, self.budget)
        self.variables.state = state
        return result if result == other_result else doubt

    @contextmanager
    def catching(self, kind: str) -> Iterator[list[Status]]:
        """Catch jumps of this kind, and yield the statuses of those that may have happened."""
        waiting, landed = len(self._left_early), list[Status]()
        try:
            yield landed
        except Jump as jump:
            if jump.kind != kind or jump.levels > 1:
                jump.levels -= kind == "break"
                raise
            landed.append(jump.status)
        early, self._left_early[waiting:] = self._left_early[waiting:], []
        for left_by, state, doubt in early:
            self.budget.spend()
            if left_by == kind:
                now = self.variables.state
                self.variables.state = merged(state, now, doubt, self.gaps, self.budget)
                landed.append(doubt)
            else:
                self._left_early.append((left_by, state, doubt))

    def _turn(self, loop: Node) -> Status:
        with self.catching("continue"):
            self.run(loop.named_children[-1])
        return True

    def _for(self, node: Node) -> Status:
        name = self.script.text(node.named_children[0])
        written = list(map(self.script.text, node.children_by_field_name("value")))
        written = written if any(child.type == "in" for child in node.children) else ['"$@"']
        with self.catching("break"):
            for value in [field for word in written for field in self.words.fields(word)]:
                self.variables.set(name, value)
                # A gap may stand for any number of turns.
                turns = value if GAP.fullmatch(value) else True
                self._choose(turns, partial(self._turn, node), _succeed)
        return True

    def _while(self, node: Node) -> Status:
        first = test = step = ""
        if is_counting := node.type == "c_style_for_statement":
            header = self.script.source[node.children[1].end_byte : node.children[-1].start_byte]
            first, test, step, *_ = f"{header.rpartition('))')[0]};;".split(";")

        def condition() -> Status:
            if is_counting:
                return self.is_nonzero(test.strip() or "1")
            status = self.run_all(node.children[:-1])
            return negated(status) if node.children[0].type == "until" else status

        def turn() -> Status:
            self._turn(node)
            return self.is_nonzero(step)

        self.is_nonzero(first)
        starts, waiting = len(self.starts), len(self._left_early)
        with self.catching("break"):
            while (status := condition()) is not False:
                self._choose(status, turn, _succeed)
                # One turn is enough of a loop that waits for something, or restarts the job.
                restarts = len(self.starts) > starts and not is_counting
                if status is not True or restarts or len(self._left_early) > waiting:
                    break
        return True

    def is_nonzero(self, expression: str) -> Status:
        value = self.variables.number(self.words.expression(expression))
        return value if isinstance(value, str) else value != 0
