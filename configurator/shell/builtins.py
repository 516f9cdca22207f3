"""Assignments, and the commands of bash itself that change variables."""

import posixpath
import re
from collections.abc import Callable, Sequence

from configurator.shell.conditions import Condition
from configurator.shell.state import GAP, Array, Status, Value, values_of
from configurator.shell.syntax import ASSIGNMENT
from configurator.shell.tools import printed_by
from configurator.shell.variables import Variables
from configurator.shell.words import Words

DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
_KEYED = re.compile(r"\[(.*?)\]=(.*)", re.DOTALL)
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Builtins:
    def __init__(self, variables: Variables, words: Words) -> None:
        self._variables, self._words, self._gaps = variables, words, variables.gaps
        # For each function that is running, what its locals hide and whether that was exported.
        self.hidden: list[dict[str, tuple[Value | None, bool]]] = []
        self.commands: dict[str, Callable[[list[str]], Status]] = {
            "set": self._set,
            "shift": self._shift,
            "unset": self._unset,
            "let": self._let,
            "cd": self._cd,
            "pushd": self._cd,
            "popd": lambda _: self._cd([]),
            "getopts": self._getopts,
            "test": lambda words: Condition(words, variables).status(),
            "[": lambda words: Condition(words[:-1], variables).status(),
            "false": lambda _: False,
            **dict.fromkeys((":", "true", "mkdir", "trap", "ulimit", "sleep"), lambda _: True),
        }

    def assign(self, written: str, elements: Sequence[str] | None, local: bool = False) -> str:
        """Assign a variable and return its name. `elements` are the words of `name=(...)`."""
        variables, found = self._variables, ASSIGNMENT.match(written)
        if not found:
            return ""
        name, subscript, appends = found.groups()
        right, old = written[found.end() :], variables.get(name)
        builds = bool(appends) or any(form in right for form in (f"${name}", f"${{{name}"))
        if elements is not None:
            array = self._array(name, old, elements, bool(appends))
            self.hide(name, local)
            variables.set(name, array, builds)
            return name
        subscript, text = subscript and self._words.text(subscript), self._words.text(right)
        if appends:
            before = variables.element(name, subscript) or ""
            text = f"{before or 0}+({text})" if name in variables.integers else before + text
        self.hide(name, local)
        variables.set_element(name, subscript, text, builds_on_itself=builds)
        return name

    def _array(self, name: str, old: Value | None, elements: Sequence[str], appends: bool) -> Value:
        base = old if isinstance(old, Array) else Array.of(values_of(old))
        items = dict(base.items) if appends else {}
        index = 0 if base.associative else max(map(int, items), default=-1) + 1
        for element in elements:
            if keyed := _KEYED.fullmatch(element):
                key = self._variables.key(base, self._words.text(keyed[1]))
                if GAP.search(key):
                    return self._gaps.unknown(f"${{{name}}}", key)
                items[key] = self._words.text(keyed[2])
                index = index if base.associative else int(key) + 1
                continue
            for field in self._words.fields(element):
                items[str(index)], index = field, index + 1
        if not base.associative:
            items = dict(sorted(items.items(), key=lambda item: int(item[0])))
        return Array(items, base.associative)

    def hide(self, name: str, local: bool = True) -> None:
        state = self._variables.state
        if local and self.hidden and name not in self.hidden[-1]:
            self.hidden[-1][name] = (state.variables.get(name), name in state.exported)
            self._variables.set(name, "")

    def reveal(self) -> None:
        state = self._variables.state
        for name, (value, was_exported) in self.hidden.pop().items():
            state.variables.pop(name, None)
            if value is not None:
                state.variables[name] = value
            if not was_exported:
                state.exported.pop(name, None)

    def declare(self, command: str, operands: Sequence[tuple[str, Sequence[str] | None]]) -> Status:
        """Run `declare` or `export` on operands as written, each with its array's elements."""
        variables = self._variables
        options = "".join(written for written, _ in operands if written.startswith("-"))
        local = command not in ("export", "readonly") and "g" not in options
        for written, elements in operands if "f" not in options else ():
            expanded = [written] if ASSIGNMENT.match(written) else self._words.fields(written)
            for word in expanded:
                if not (name := _NAME.match(word)):
                    continue
                old = variables.get(name[0])
                if "i" in options:
                    variables.integers.add(name[0])
                if "A" in options and not (isinstance(old, Array) and old.associative):
                    self.hide(name[0], local)
                    variables.set(name[0], Array({}, associative=True))
                if word is written and ASSIGNMENT.match(word):
                    self.assign(word, elements, local and "A" not in options)
                else:
                    self.hide(name[0], local)
                    if "=" in word:
                        variables.set(name[0], word.partition("=")[2])
                if "n" in options and command != "export":  # a reference to another variable
                    variables.set(name[0], self._gaps.unknown(f"${name[0]}"))
                elif "n" in options:
                    variables.state.exported.pop(name[0], None)
                elif command == "export" or "x" in options:
                    variables.state.exported[name[0]] = None
        return True

    def read(self, words: list[str], stdin: str | None) -> Status:
        """Run `read`, which takes the first line of its input, or with -d '' all of it."""
        names, options, rest = [], {}, iter(words)
        for word in rest:
            if not word.startswith("-"):
                names.append(word)
            elif word[-1] in "adnNptu":
                options[word[-1]] = next(rest, "")
        if stdin is None or GAP.search(stdin) or set(options) - {"a", "d"}:
            for name in [*names, options.get("a", "REPLY")]:
                self._variables.set(name, self._gaps.unknown(f"${{{name}}}", stdin or ""))
            return ""
        line, ended, _ = stdin.partition(options.get("d", "\n")[:1] or "\0")
        if not any(re.fullmatch(r"-\w*r\w*", word) for word in words):
            line = re.sub(r"\\\n|\\(.)", r"\1", line)
        fields = self._words.split_text(line)
        if "a" in options:
            self._variables.set(options["a"], Array.of(fields))
        elif len(names) < 2:
            self._variables.set(names[0] if names else "REPLY", line.strip(" \t\n"))
        else:
            joiner = self._words.separators()[:1]
            fields[len(names) - 1 :] = [joiner.join(fields[len(names) - 1 :])]
            for name, field in zip(names, fields + [""] * len(names), strict=False):
                self._variables.set(name, field)
        return bool(ended) and ""  # a `while read` is followed for one turn, as an unknown

    def print_into(self, name: str, words: list[str]) -> Status:
        text = printed_by("printf", words, None, self._variables.budget)
        unknown = self._gaps.unknown(f"${{{name}}}", "".join(words))
        self._variables.set(name, unknown if text is None else text)
        return True

    def _set(self, words: list[str]) -> Status:
        state = self._variables.state
        for index, word in enumerate(words):
            if re.fullmatch(r"[-+][a-zA-Z]*a[a-zA-Z]*", word):
                state.exports_all = word[0] == "-"
            names_an_option = index > 0 and re.fullmatch(r"[-+]\w*o", words[index - 1])
            if word == "--" or not (word.startswith(("-", "+")) or names_an_option):
                state.arguments, state.shifted = tuple(words[index + (word == "--") :]), None
                break
        return True

    def _shift(self, words: list[str]) -> Status:
        state, count = self._variables.state, self._variables.number("".join(words) or "1")
        if isinstance(count, str) or not 0 <= count < 1000:
            return ""
        if state.shifted is not None:
            state.shifted += count
        elif count > len(state.arguments):
            return False
        state.arguments = state.arguments[count:]
        return True

    def _unset(self, words: list[str]) -> Status:
        variables = self._variables
        for name, subscript in map(variables.referred, words if "-f" not in words else ()):
            value = variables.get(name)
            if subscript is not None and isinstance(value, Array):
                key = variables.key(value, subscript)
                items = {other: item for other, item in value.items.items() if other != key}
                variables.set(name, value._replace(items=items))
            else:
                variables.forget(name)
        return True

    def _let(self, words: list[str]) -> Status:
        last = [0, *map(self._variables.number, words)][-1]
        return last if isinstance(last, str) else last != 0

    def _cd(self, words: list[str]) -> Status:
        target = words[-1] if words and words[-1] != "-" else self._gaps.unknown("$PWD")
        if not target.startswith("/") and not GAP.match(target):
            target = f"{self.folder()}/{target}"
        self._variables.set("PWD", target if GAP.search(target) else posixpath.normpath(target))
        return True

    def folder(self) -> str:
        return self._variables.element("PWD", None) or self._variables.missing("PWD")

    def _getopts(self, words: list[str]) -> Status:
        arguments = self._variables.state.arguments
        if not arguments or not arguments[0].startswith("-"):
            self._variables.set("OPTIND", "1")
            return False
        for name in ("OPTARG", "OPTIND", *words[1:2]):
            self._variables.set(name, self._gaps.unknown(f"${name}"))
        return ""
