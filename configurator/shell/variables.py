"""Reading and setting a script's variables. The user's values win over its own."""

import re
from collections.abc import Mapping

from configurator.shell.arithmetic import Arithmetic, Number
from configurator.shell.state import GAP, Array, Budget, Gaps, State, Value, values_of

_REFERENCE = re.compile(r"(\w*)(?:\[(.*)\])?", re.DOTALL)
# NAME="--flag, NAME+=(, or NAME="$NAME --flag: a script that collects flags starts from none.
_COLLECTS_FLAGS = re.compile(
    r"\b(\w{1,100})(?:\+=|=\(|=[\"']?[\s\\]{0,99}(?:--|\$\{?\1\}?[\s\\]{1,99}--))"
)


class Variables:
    def __init__(self, given: Mapping[str, str], budget: Budget) -> None:
        self.budget = budget
        self.gaps = Gaps()
        self.given = {name: value for name, value in given.items() if not name.isdigit()}
        count = max((int(name) for name in given if name.isdigit()), default=0)
        arguments = (given.get(str(n), self.gaps.unset(str(n))) for n in range(1, count + 1))
        self.state = State(dict(self.given), arguments=tuple(arguments), shifted=0)
        self.integers: set[str] = set()  # by declare -i
        self.script_path = ""  # $0
        self._empty_unless_set: set[str] = set()

    def notice_flag_lists(self, source: str) -> None:
        self._empty_unless_set.update(_COLLECTS_FLAGS.findall(source))

    def snapshot(self) -> State:
        self.budget.spend(1 + (len(self.state.variables) + len(self.state.exported)) / 50)
        return self.state.copy()

    def get(self, name: str) -> Value | None:
        state = self.state
        if name in ("@", "*"):
            return Array.of(state.arguments)
        if name == "#":
            return str(len(state.arguments))
        if name == "0":
            return self.script_path
        if name.isdigit():
            return state.arguments[int(name) - 1] if 0 < int(name) <= len(state.arguments) else None
        if name in ("?", "$", "!", "-"):
            return state.variables.get(name, self.gaps.unknown(f"${name}"))
        return state.variables.get(name)

    def missing(self, name: str) -> str:
        """Return the placeholder for an unset variable, which the environment may define."""
        if name.isdigit():
            shifted = self.state.shifted
            return "" if shifted is None else self.gaps.unset(str(int(name) + shifted))
        return "" if name in self._empty_unless_set else self.gaps.unset(name)

    def key(self, value: Value | None, subscript: str) -> str:
        """Return an array's key for a subscript, with a placeholder if that is unknown."""
        if isinstance(value, Array) and value.associative:
            return subscript
        index = self.number(subscript)
        if isinstance(index, str):
            return self.gaps.unknown(subscript, index)
        return str(index + len(values_of(value)) if index < 0 else index)

    def element(self, name: str, subscript: str | None) -> str | None:
        value = self.get(name)
        if value is None or (subscript is None and isinstance(value, str)):
            return value
        items = value.items if isinstance(value, Array) else {"0": value}
        key = self.key(value, subscript or "0")
        # A gap among the elements may stand for any number of them.
        blamed = key if key in items else key + "".join(filter(GAP.fullmatch, items.values()))
        self.budget.spend(len(items) / 100)
        if GAP.search(blamed):
            return self.gaps.unknown(f"${{{name}[{subscript}]}}", blamed)
        return items.get(key)

    def set(self, name: str, value: Value, builds_on_itself: bool = False) -> None:
        if name in self.given:
            if not builds_on_itself or GAP.search("".join(values_of(value))):
                given = self.given[name]
                value = Array.of(given.split()) if isinstance(value, Array) else given
        elif isinstance(value, Array):
            self.budget.spend(len(value.items) / 10, letters=sum(map(len, value.items.values())))
            named = {key: self._named(item, name) for key, item in value.items.items()}
            value = value._replace(items=named)
        else:
            self.budget.spend(letters=len(value))
            value = self._named(self.calculated(value) if name in self.integers else value, name)
        self.state.variables[name] = value
        if self.state.exports_all:
            self.state.exported[name] = None

    def forget(self, name: str) -> None:
        if name not in self.given:
            self.state.variables.pop(name, None)
            self.state.exported.pop(name, None)
            self._empty_unless_set.add(name)

    def _named(self, text: str, name: str) -> str:
        if text.isascii():
            return text
        self.budget.spend(len(GAP.findall(text)) / 2)
        return self.gaps.named(text, name)

    def set_element(
        self, name: str, subscript: str | None, text: str, builds_on_itself: bool = False
    ) -> None:
        old = self.state.variables.get(name)
        if subscript is None and not isinstance(old, Array):
            return self.set(name, text, builds_on_itself)
        array = old if isinstance(old, Array) else Array.of(values_of(old))
        key = self.key(array, subscript or "0")
        if GAP.search(key):
            return self.set(name, self.gaps.unknown(f"${{{name}}}", key))
        items = {**array.items, key: text}
        if not array.associative:
            items = dict(sorted(items.items(), key=lambda item: int(item[0])))
        return self.set(name, array._replace(items=items), builds_on_itself)

    def referred(self, reference: str) -> tuple[str, str | None]:
        """Split `name[subscript]` into its name and its subscript."""
        found = _REFERENCE.fullmatch(reference)
        return (found[1], found[2]) if found else (reference, None)

    def number(self, expression: str) -> Number:
        def read(reference: str) -> str:
            name, subscript = self.referred(reference)
            value = self.element(name, subscript)
            return self.missing(name) if value is None else value

        def write(reference: str, value: Number) -> None:
            text = self.gaps.unknown(f"$(({expression}))", value) if isinstance(value, str) else ""
            self.set_element(*self.referred(reference), text or str(value))

        return Arithmetic(read, write, self.budget).value(expression)

    def calculated(self, expression: str) -> str:
        value = self.number(expression)
        if isinstance(value, str):
            return self.gaps.unknown(f"$(({expression}))", value)
        return str(value)
