"""Follows a script's commands to those that start Megatron. No command is ever run."""

import posixpath
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tree_sitter import Node

from configurator.errors import InputError, shown
from configurator.shell.builtins import DECLARATIONS, Builtins
from configurator.shell.conditions import Condition
from configurator.shell.files import File, Files
from configurator.shell.flow import Flow, Jump
from configurator.shell.launch_line import Start, megatron_score, swift_size_words
from configurator.shell.state import GAP, LimitError, Status
from configurator.shell.syntax import ASSIGNMENT, parse
from configurator.shell.tools import is_tool, printed_by
from configurator.shell.variables import Variables

_PREFIXES = ("exec", "nohup", "time", "command", "builtin")
_SHELLS = ("bash", "sh", "zsh", "dash")
_RUN_A_STRING = ("ssh", "pdsh", "sbatch", "su", "tmux")
_RUN_A_FILE = ("srun", "sbatch", "mpirun", "mpiexec", "env", "torchrun", "numactl")
_SETS_UP_PYTHON = re.compile(r"(?:activate|bashrc|profile|conda\.sh|modules\.sh)$")
_CLOSING_WORDS = ("then", "elif", "else", "fi", "do", "done", "esac", "}")


class Shell(Flow):
    def __init__(self, path: Path, variables: Variables) -> None:
        super().__init__(variables)
        self._files = Files(path, self.budget)
        self._builtins = Builtins(variables, self.words)
        self._wrappers: tuple[str, ...] = ()  # srun and the like, around the shell that we are in
        self.unread_sources: dict[str, None] = {}
        self.unknown_commands: dict[str, None] = {}  # the gaps that stood for a whole program
        self._substituted: Status = True  # the status of the last $(...)
        variables.script_path = str(path.absolute())
        variables.state.variables["BASH_SOURCE"] = variables.script_path

    def read(self, text: str) -> None:
        self.variables.notice_flag_lists(text)
        self.script = parse(text, self.budget)
        root = self.script.root
        for node in [root] if root.is_error and not root.children else root.children:
            try:
                if root.is_error and not node.is_named and node.type not in (";", "&"):
                    raise self.script.syntax_error(node)
                self.run_all([node])
            except Jump as jump:
                if self.starts:
                    return
                self.note_exit(jump)
            except InputError as error:
                if not self.starts:
                    raise
                self.notes[f"After the launch, the script {error}"] = None
                return

    def _run_text(self, code: str, name: str = "") -> Status:
        outer, at = self.script, self.at
        self.script = parse(code, self.budget, name, origin="" if name else self.place)
        try:
            if self.script.root.is_error:
                raise self.script.syntax_error(self.script.root)
            return self.run_all(self.script.root.children)
        finally:
            self.script, self.at = outer, at

    def output_of(self, code: str) -> str:
        notes = dict(self.notes)
        try:
            self._substituted, output = self.in_subshell(partial(self._run_text, code))
        except LimitError:
            raise
        except InputError:  # it matters only if its value does
            self._substituted, output = "", self.gaps.unknown(f"$({code})")
        self.notes = notes
        return output.rstrip("\n")

    def _operand(self, node: Node) -> tuple[str, list[str] | None]:
        value = node.child_by_field_name("value")
        is_array = value is not None and value.type == "array"
        elements = list(map(self.script.text, value.named_children)) if value and is_array else None
        return self.script.text(node), elements

    def simple(self, node: Node, redirects: Sequence[Node]) -> Status:
        written, parts = self.script.text(node), node.named_children
        if parts and self.script.text(parts[0]) in _CLOSING_WORDS:  # the grammar lets it pass
            raise self.script.syntax_error(node)
        if node.type == "variable_assignment":
            self._substituted = True
            self._builtins.assign(*self._operand(node))
            return self._substituted
        if written.split()[:2] == ["declare", "-f"]:  # the way to take functions through srun
            definitions = (self.functions.get(self.script.text(part)) for part in parts)
            self.print("".join(f"{s.text(node)}\n" for s, node in filter(None, definitions)))
            return True
        if node.type == "declaration_command":
            return self._builtins.declare(written.split()[0], list(map(self._operand, parts)))
        if written.startswith("[[") and written.endswith("]]"):
            return Condition.in_double_brackets(written[2:-2], self.variables, self.words).status()
        if written.startswith("((") and written.endswith("))"):
            return self.is_nonzero(written[2:-2])

        redirects = [*(part for part in parts if part.type == "file_redirect"), *redirects]
        named = [p for p in parts if p.type not in ("file_redirect", "variable_assignment")]
        # The grammar gives the words that follow a redirection to that redirection.
        named += [p for one in redirects for p in one.children_by_field_name("destination")[1:]]
        words = [field for part in named for field in self.words.fields(self.script.text(part))]
        assignments = [self._operand(part) for part in parts if part.type == "variable_assignment"]
        outer_stdin = self.stdin
        self.stdin, target = self._redirected(redirects)
        prefixed = bool(assignments and words)
        if prefixed:
            self._builtins.hidden.append({})
        try:
            for assignment in assignments:
                name = self._builtins.assign(*assignment, local=prefixed)
                if prefixed:
                    self.variables.state.exported[name] = None
            self.at, before = node.start_byte, self.variables.state.output
            status = self._command(words)
        finally:
            self.stdin = outer_stdin
            if prefixed:
                self._builtins.reveal()
        if target:
            state, (sign, file) = self.variables.state, target
            text = self._files.written.get(file, "") * (sign == ">>") + state.output[len(before) :]
            self.budget.spend(letters=len(text))
            self._files.written[file], state.output = text, before
        return status

    def _redirected(self, redirects: Sequence[Node]) -> tuple[str | None, tuple[str, str] | None]:
        """Return a command's input if that is known, and how and where it writes its output."""
        stdin, target = self.stdin, None
        for redirect in redirects:
            destination = redirect.child_by_field_name("destination")
            if not destination:
                continue
            sign = self.script.source[redirect.start_byte : destination.start_byte].strip("\\\n\t ")
            if document := self.script.here_documents.get(redirect.start_byte):
                stdin = self.words.document(document.body) if document.expands else document.body
                continue
            word = self.words.text(self.script.text(destination))
            if sign in ("<", "<<<"):
                stdin = self._files.written.get(word) if sign == "<" else word + "\n"
            elif sign.lstrip("1&") in (">", ">>", ">&"):
                target = (sign.lstrip("1&"), word)
        return stdin, target

    def _command(self, words: list[str]) -> Status:
        while len(words) > 1 and words[0] in _PREFIXES and not words[1].startswith("-"):
            words = words[1:]
        if not words:
            return True
        name, *rest = words
        if name in self.functions:
            return self._call(name, rest)
        if name in self._builtins.commands:
            return self._builtins.commands[name](rest)
        if name in DECLARATIONS:
            return self._builtins.declare(name, [(_requoted(word), None) for word in rest])
        match words:
            case ["exit" | "return", *code]:
                last = code[0] if code else self.variables.get("?")
                raise Jump(
                    name, self.place, last == "0" if str(last).isdigit() else str(last or "")
                )
            case ["break" | "continue", *levels]:
                raise Jump(
                    name, self.place, levels=int(levels[0]) if levels in (["2"], ["3"]) else 1
                )
            case ["eval", *_]:
                return self._run_text(" ".join(rest))
            case ["source" | ".", file, *arguments]:
                return self._source(file, arguments)
            case ["read", *_]:
                return self._builtins.read(rest, self.stdin)
            case ["mapfile" | "readarray", *_, variable]:
                self.variables.set(variable, self.gaps.unknown(f"${{{variable}[@]}}"))
                return True
            case ["printf", "-v", variable, *others]:
                return self._builtins.print_into(variable, others)
        printed = self._printed(name, rest)
        if printed is None:
            self.print(self.gaps.unknown(f"$({' '.join(words[:20])})"))
        self.print(printed or "")
        if is_tool(name) or name == "cat":
            return printed is not None or ""
        return printed is not None or self._program(words)

    def _printed(self, name: str, words: list[str]) -> str | None:
        if name == "pwd":
            return self._builtins.folder() + "\n"
        if name == "cat" and len(words) < 2:
            return self._files.written.get(words[0]) if words else self.stdin
        if not is_tool(name):
            return None
        printed = printed_by(name, words, self.stdin, self.budget)
        causes = "".join(words) + (self.stdin or "")
        if printed is None and GAP.search(causes):
            return self.gaps.unknown(f"$({' '.join([name, *words[:20]])})", causes)
        return printed

    def _call(self, name: str, arguments: list[str]) -> Status:
        outer, state = self.script, self.variables.state
        own_arguments = state.arguments, state.shifted
        state.arguments, state.shifted = tuple(arguments), None
        self.script, definition = self.functions[name]
        self._builtins.hidden.append({})
        try:
            with self.catching("return") as statuses:
                statuses.append(self.run(definition.named_children[1]))
        finally:
            self._builtins.reveal()
            self.script, state = outer, self.variables.state
            state.arguments, state.shifted = own_arguments
        doubts = "".join(status for status in statuses if isinstance(status, str))
        return statuses[0] if len(statuses) == 1 else doubts

    def _file(self, name: str) -> File | None:
        file = self._files.find(name)
        if file:
            self.variables.notice_flag_lists(file.text)
            if file.guessed_as:
                taken = f"{shown(self.gaps.written(name))} was taken to be {shown(file.guessed_as)}"
                self.notes[f"{taken}, beside the script."] = None
        return file

    def _source(self, name: str, arguments: list[str]) -> Status:
        if not (file := self._file(name)):
            if not _SETS_UP_PYTHON.search(name):
                missed = f"{shown(self.gaps.written(name))}, sourced at {self.place}, was not read"
                note = f"{missed}: it is not a text file in the script's folder."
                self.notes[note] = self.unread_sources[note] = None
            return True
        state = self.variables.state
        own_arguments = state.arguments, state.shifted
        if arguments:
            state.arguments, state.shifted = tuple(arguments), None
        outer_source = state.variables.get("BASH_SOURCE", "")
        state.variables["BASH_SOURCE"] = file.path
        try:
            with self.catching("return"):
                self._run_text(file.text, posixpath.basename(self.gaps.written(file.path)))
        finally:
            self.variables.state.variables["BASH_SOURCE"] = outer_source
            if arguments:
                self.variables.state.arguments, self.variables.state.shifted = own_arguments
        return True

    def _program(self, words: list[str]) -> Status:
        """Follow an external command: record it if it is the job, or look inside a wrapper."""
        if words[0].startswith("--"):
            lost = f"{shown(self.gaps.written(words[0]))} at {self.place} starts a new command"
            self.notes[f"{lost}, so the one before does not get it. Is a \\ missing?"] = None
            return False
        program = posixpath.basename(words[0])
        for index, word in enumerate(words):
            before, rest = words[:index], words[index + 1 :]
            if posixpath.basename(word) in _SHELLS or (word == "sbatch" and not rest):
                count = next((n for n, w in enumerate(rest) if not w.startswith("-")), len(rest))
                options, operands = rest[:count], rest[count:]
                if operands and any(re.fullmatch(r"-[a-z]*c[a-z]*", w) for w in options):
                    return self._child(before, operands[0], operands[2:])
                if not operands and self.stdin:
                    return self._child(before, self.stdin, [])
                if operands and (file := self._file(operands[0])):
                    return self._child(before, file.text, operands[1:], file.path)
            elif word.endswith((".sh", ".sbatch", ".slurm")) and (
                not index or program in _RUN_A_FILE
            ):
                if file := self._file(word):
                    return self._child(before, file.text, rest, file.path)
            elif program in _RUN_A_STRING and " " in word and megatron_score(word.split()):
                return self._child(before, word.removeprefix("--wrap="), [])
        if megatron_score([self.gaps.word(word) for word in words]):
            state = self.variables.state
            env = {name: state.variables.get(name) for name in state.exported}
            self.budget.spend(20 + len(env) / 10)
            known = {k: v for k, v in env.items() if isinstance(v, str) and not GAP.search(v)}
            command = (*self._wrappers, *swift_size_words(words, env), *words)
            self.starts.append(Start(command, known, self.place, self.doubts))
        elif GAP.fullmatch(words[0]):
            self.unknown_commands[words[0]] = None
        return ""

    def _child(self, before: list[str], code: str, arguments: list[str], path: str = "") -> Status:
        """Read a script as a new bash would, which sees only exported variables."""
        if path == self.variables.script_path:  # it submits itself, and we are reading it already
            return True

        def started() -> Status:
            variables, state = self.variables, self.variables.state
            kept = {name: v for name, v in state.variables.items() if name in state.exported}
            state.variables = {**variables.given, **kept, "BASH_SOURCE": path}
            state.arguments, state.shifted, self.stdin = tuple(arguments), None, None
            for assignment in filter(None, map(ASSIGNMENT.match, before)):
                variables.set(assignment[1], assignment.string[assignment.end() :])
                state.exported[assignment[1]] = None
            return self._run_text(code, posixpath.basename(self.gaps.written(path)))

        outer = self._wrappers, self.variables.script_path
        self._wrappers, self.variables.script_path = (*outer[0], *before), path or outer[1]
        try:
            return self.in_subshell(started, prints=True)[0]
        finally:
            self._wrappers, self.variables.script_path = outer


def _requoted(word: str) -> str:
    name, sign, value = word.partition("=")
    return f"{name}='" + value.replace("'", "'\\''") + "'" if sign else word
