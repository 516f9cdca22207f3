"""Reads users' text, YAML and JSON files as plain data, within size limits."""

import copy
import functools
import json
import re
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import yaml

from configurator.errors import InputError, named_in, shown
from configurator.files.encoding import UNICODE, encoding_of

MAX_FILE_BYTES = 2**20
MAX_NESTING = 32
MAX_YAML_VALUES = 50_000  # counted with aliases expanded
_TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels."

# YAML 1.1 reads 1e-4 as text; OmegaConf and people read it as a number.
EXPONENT_FLOAT = re.compile(r"^[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+$")
_INTERPOLATION = re.compile(r"(\\*)\$\{")


def user_path(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:  # ~name is no user's home, so it is just a name
        return Path(text)


def path_exists(text: str) -> bool:
    try:
        return bool(text) and user_path(text).exists()
    except OSError:  # too long to be a path, or hidden from us
        return False


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """Return a small file's text with Unix line ends, or refuse it with the reason."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{shown(path, 200)}: cannot be read: {error.strerror}.") from None
    if len(content) > max_bytes:
        raise InputError(f"{path}: is larger than the limit of {max_bytes // 2**20} MiB.")
    try:
        text = content.decode(encoding_of(content, (*UNICODE, "cp1252")))  # Windows' "ANSI"
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path}: is not a text file. Save it as UTF-8.")
    # Old DOS editors end a file with Ctrl-Z.
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Return `value` with `change` applied to every string in it, except keys."""
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def escape_interpolations(text: str) -> str:
    """Escape `${`, so that OmegaConf reads the text back unchanged."""
    return _INTERPOLATION.sub(lambda match: match[1] * 2 + "\\${", text)


def unescape_interpolations(text: str) -> str:
    def literal(match: re.Match[str]) -> str:
        if len(match[1]) % 2 == 0:
            raise InputError(
                f"{shown(text)} is an interpolation, and here those are never resolved. "
                "Write the value itself, or \\${ for the two characters."
            )
        return "\\" * (len(match[1]) // 2) + "${"

    return _INTERPOLATION.sub(literal, text)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {shown(key.value)} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        """Build a number, but keep 010 and 1:30 as text: YAML 1.1 would make them 8 and 90."""
        if ":" in node.value or re.fullmatch(r"[-+]?0[0-9_]+|[-+]?0[xb].*", node.value):
            return node.value
        is_whole = node.tag.endswith("int")
        return self.construct_yaml_int(node) if is_whole else self.construct_yaml_float(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT_FLOAT, list("-+0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def check_yaml_size(text: str) -> None:
    """Refuse YAML that is too large, too deep or tagged, before any of it is built."""
    values = 0
    open_sections: list[tuple[str | None, int]] = []
    anchored_values: dict[str | None, int] = {}
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        values += 1
        if (tag := getattr(event, "tag", None)) not in (None, "tag:yaml.org,2002:str"):
            raise InputError(f"has the tag {shown(tag)}. Only plain values are read.")
        if isinstance(event, yaml.CollectionStartEvent):
            open_sections.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before = open_sections.pop()
            anchored_values[anchor] = values - values_before
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_sections):
                raise InputError(f"the alias *{shown(event.anchor)} contains itself.")
            values += anchored_values.get(event.anchor, 0)
        if len(open_sections) > MAX_NESTING:
            raise InputError(_TOO_DEEP)
        if values > MAX_YAML_VALUES:
            raise InputError(f"holds more than {MAX_YAML_VALUES:,} values, aliases expanded.")


def _as_section(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise InputError("is empty." if document is None else "holds no keys and values.")
    return document


def _fault(text: str, number: int, problem: str, *, tabs_matter: bool = False) -> str:
    """Return where a parser stopped and why, naming any invisible character at fault."""
    lines = text.split("\n")
    line = "".join(lines[number - 1 : number])
    # A no-break space after a key joins two lines, so the parser stops one line late.
    for near in range(max(number - 1, 1), min(number, len(lines)) + 1):
        if "\xa0" in lines[near - 1]:
            return f"at line {near}: it has a no-break space. Type a plain space."
    if number >= len(lines):
        return f"at line {number}: {problem}. Is the file complete?"
    tab = " Indent with spaces, not tabs." if tabs_matter and re.match(" *\t", line) else ""
    return f"at line {number} ({shown(line.strip(), 40)}): {problem}.{tab}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise InputError(f"the key {shown(key)} appears twice, with different values.")
        values[key] = value
    return values


def read_yaml(path: Path) -> dict[str, Any]:
    """Return a file of plain data, in which an interpolation is refused."""
    values = read_unresolved_yaml(path)
    with named_in(path):
        return dict(map_text(values, unescape_interpolations))


@functools.lru_cache(maxsize=8)
def _yaml_document(text: str) -> Any:
    """Parse YAML. It is cached, since one check reads the same recipe several times."""
    check_yaml_size(text)
    return yaml.load(text, _Loader)


def read_unresolved_yaml(path: Path, *, may_be_empty: bool = False) -> dict[str, Any]:
    """Return a file's values with `${...}` and its escapes as they stand."""
    text = read_text(path)
    try:
        document = copy.deepcopy(_yaml_document(text))
        return _as_section({} if document is None and may_be_empty else document)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        before = text[: mark.index] if mark else ""
        # libyaml looks ahead for a closing bracket, and may reach its own limit before we do.
        if sum(map(before.count, "[{")) - sum(map(before.count, "]}")) > MAX_NESTING:
            raise InputError(f"{path}: {_TOO_DEEP}") from None
        fault = _fault(text, mark.line + 1 if mark else 1, str(error.problem), tabs_matter=True)
        raise InputError(f"{path}: is not valid YAML {fault}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not valid YAML: {shown(error)}") from None


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats) if text.strip() else None
        return _as_section(document)
    except json.JSONDecodeError as error:
        fault = _fault(text, error.lineno, error.msg)
        raise InputError(f"{path}: is not valid JSON {fault}") from None
    except RecursionError:
        raise InputError(f"{path}: is nested too deeply to be a configuration.") from None
    except ValueError as error:
        raise InputError(f"{path}: {shown(error, 200)}") from None


def take_format(values: dict[str, Any], path: Path, kind: str, newest: int) -> int:
    """Remove and return the format version of one of our own files."""
    version = values.pop("format", None)
    if type(version) is not int or version < 1:
        found = "has no format line" if version is None else f"says format: {shown(repr(version))}"
        raise InputError(f"{path}: {found}, so it is not a {kind}; those say format: {newest}.")
    if version > newest:
        raise InputError(
            f"{path}: has format {shown(version)}, and this release reads up to {newest}. "
            "Upgrade llm-configurator."
        )
    return version
