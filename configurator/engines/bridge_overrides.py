"""Values in Hydra's override grammar, as Megatron-Bridge's runner reads them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from configurator.engines.command import Under, Word
from configurator.files.reading import escape_interpolations

# A value of None leaves the key as the base recipe has it; NULL clears it.
Settings = Mapping[str, Any]
NULL = object()

_PLAIN_WORD = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z][a-z0-9_]*", re.IGNORECASE)
_BEFORE_QUOTE = re.compile(r"(\\*)('|\Z)")


@dataclass(frozen=True)
class PythonObject:
    """A Python object, which Bridge finds by its dotted name."""

    name: str


def path_from_launch(path: str) -> Word:
    """Return a path that starts at PWD, which the runner keeps as it moves into its checkout."""
    return path if path.startswith("/") or "://" in path else Under("PWD", path)


def _quoted(text: str) -> str:
    """Quote text for Hydra, where a backslash is special only in a run that ends at a quote."""
    escaped = _BEFORE_QUOTE.sub(lambda match: match[1] * 2 + (match[2] and "\\'"), text)
    return f"'{escaped}'"


def _written(value: Any) -> str:
    if value is NULL:
        return "null"
    if isinstance(value, Under):
        # OmegaConf joins the two in the job. Joined by the shell, the folder's name would have to
        # survive Hydra's grammar unquoted.
        below = value.name and f"/{escape_interpolations(value.name)}"
        return _quoted(f"${{oc.env:{value.variable}}}{below}")
    if isinstance(value, PythonObject):
        return f"{{_target_:{value.name},_call_:false}}"
    if isinstance(value, str):
        return value if _PLAIN_WORD.fullmatch(value) else _quoted(escape_interpolations(value))
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(x)}" for key, x in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_written, value))}]"
    return str(value).lower()


def overrides(settings: Settings) -> list[str]:
    return [f"{key}={_written(value)}" for key, value in settings.items() if value is not None]
