"""Shell completion, with Hydra's flag: `--shell-completion install=bash`."""

import contextlib
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from configurator.cli.arguments import FLAGS, VERBS, VERBS_WITH_FILES
from configurator.cli.keys import (
    CHOSEN_SECTIONS,
    FILE_KEYS,
    LIBRARIES_PATH,
    OPTIONS,
    SECTIONS,
    SELECTORS,
    SHORT_KEYS,
    VERB_OPTIONS,
    path_of,
    path_types,
)
from configurator.cli.output import OBJECTIVES
from configurator.errors import InputError
from configurator.fields import OneOf, field_types
from configurator.files.reading import user_path
from configurator.planning.differences import FP8_RECIPE
from configurator.planning.request import SIZINGS
from configurator.recipes.catalog import FAMILIES, PRESET_FAMILIES
from configurator.recipes.hardware import shipped_names
from configurator.recipes.layout import LIBRARIES, OFFLOADABLE_MODULES, RECOMPUTABLE_MODULES
from configurator.recipes.schema import FP8_RECIPES, Layout

COMPLETION_FLAGS = ("--shell-completion", "-sc")
# Each asks with the line up to the cursor, and gets whole words, one on a line.
_SCRIPTS = {
    "bash": r"""_configure() {
  local line=${COMP_LINE:0:COMP_POINT} kept word
  kept=${line%"$2"}  # bash replaces only what follows an = or a :
  kept=${kept//\\ /_} kept=${kept##* }
  COMPREPLY=()
  while IFS= read -r word; do
    printf -v word %q "${word:${#kept}}"
    COMPREPLY+=("${word/#\\~/\~}")
  done < <(COMP_LINE=$line "$1" --shell-completion query=bash 2>/dev/null)
  [[ ${COMPREPLY[0]:-} != *[=/.] ]] || compopt -o nospace 2>/dev/null
}
complete -F _configure configure
""",
    "zsh": r"""(( $+functions[compdef] )) || { autoload -Uz compinit && compinit; }
_configure() {
  local line="${words[1,CURRENT]}" found
  found=(${(f)"$(COMP_LINE=$line $words[1] --shell-completion query=zsh 2>/dev/null)"})
  compadd -S '' -- ${(M)found:#*[=/.]}
  compadd -- ${found:#*[=/.]}
}
compdef _configure configure
""",
    "fish": """complete --command configure --no-files --arguments \\
  '(env COMP_LINE=(commandline -cp) configure --shell-completion query=fish 2>/dev/null)'
""",
}
_PATH_KEYS = (*FILE_KEYS, "out", "runs", "resume", "logs", "auto_tuner_json")
_PATH_KEYS_OF_RECIPES = (
    "data",
    "init",
    "tokenizer",
    "folder",
    "data_cache",
    "megatron_path",
    "entrypoint",
)
_OTHER_CHOICES = {
    "format": ("table", "json", "csv"),
    "direction": ("min", "max"),
    "sizing": SIZINGS,
    "objective": OBJECTIVES,
    LIBRARIES_PATH: LIBRARIES,
    FP8_RECIPE: FP8_RECIPES,
    "recompute_modules": RECOMPUTABLE_MODULES,
    "activation_offload": ("none", *OFFLOADABLE_MODULES),
}
_FOLDER_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")


def run(words: Sequence[str]) -> int:
    action, _, shell = "".join(words[:1]).partition("=")
    if len(words) != 1 or action not in ("install", "query") or shell not in _SCRIPTS:
        raise InputError(
            f"--shell-completion takes install=SHELL, for {', '.join(_SCRIPTS)}. "
            'For example: eval "$(configure --shell-completion install=bash)"'
        )
    lines = completions(os.environ.get("COMP_LINE", ""))
    print(_SCRIPTS[shell] if action == "install" else "".join(f"{x}\n" for x in lines), end="")
    return 0


def completions(line: str) -> list[str]:
    *before, word = re.split(r"(?<!\\)\s+", line.lstrip())[1:] or [""]
    word, verb = word.replace("\\ ", " "), next((x for x in before if x in VERBS), None)
    key, has_value, typed = word.partition("=")
    if before and before[-1] in _FOLDER_FLAGS:
        found = _paths(word)
    elif word.startswith("-"):
        found = [*FLAGS, COMPLETION_FLAGS[0]]
    elif has_value:
        folders = [x for flag, x in itertools.pairwise(before) if flag in _FOLDER_FLAGS]
        found = [f"{key}={value}" for value in _values(key, typed, folders)]
    else:
        found = _keys(word, verb) + (
            [*VERBS] if not before else _paths(word) if verb in VERBS_WITH_FILES else []
        )
    return sorted({x for x in found if x.startswith(word) and x.isprintable()})


def _keys(word: str, verb: str | None) -> list[str]:
    """List the keys to offer, dotted ones only as far as their next dot."""
    of_verbs = {key for keys in VERB_OPTIONS.values() for key in keys}
    own = set(VERB_OPTIONS.get(verb or "", ()))
    short = (x for x in (*SELECTORS, *SHORT_KEYS, *OPTIONS) if x in own or x not in of_verbs)
    gpu_keys = (x.removeprefix("cluster.") for x in path_types() if x.startswith("cluster.gpu."))
    dotted = [*(x for x in path_types() if "." in x), *gpu_keys]
    keys = [f"{key}=" for key in (*short, *dotted) if _path_or_none(key)]
    return [word + re.split(r"(?<=\.)", x[len(word) :])[0] for x in keys if x.startswith(word)]


def _path_or_none(key: str) -> str | None:
    try:
        return path_of(key)
    except InputError:
        return None


def _values(key: str, typed: str, config_dirs: Sequence[str]) -> list[str]:
    path = _path_or_none(key) or ""
    folders = (user_path(x) / key.lstrip("+") for x in config_dirs)
    own = [file.stem for folder in folders for file in folder.glob("*.y*ml")]
    if path in CHOSEN_SECTIONS:
        shipped = [*FAMILIES, *PRESET_FAMILIES] if path == "model" else shipped_names(path)
        names = [name for name in (*shipped, *own) if name.startswith(typed)]
        return names or _paths(typed)
    if not path:  # a group of the team's, such as +experiment
        return own
    if path in _PATH_KEYS or path.rpartition(".")[2] in _PATH_KEYS_OF_RECIPES:
        return _paths(typed)
    return _choices(path)


def _choices(path: str) -> list[str]:
    first, *names = path.split(".")
    kind: Any = SECTIONS.get(first) if names else Layout
    expected = None
    for name in names or [first]:
        expected = field_types(kind).get(name) if hasattr(kind, "__dataclass_fields__") else None
        kind = expected and expected.kind
    if bool in (kind, path_types().get(path)):
        return ["true", "false"]
    lists = (x.choices for x in (expected.limits if expected else ()) if isinstance(x, OneOf))
    return list(next(lists, _OTHER_CHOICES.get(path, ())))


def _paths(typed: str) -> list[str]:
    folder, slash, start = typed.rpartition("/")
    with contextlib.suppress(OSError):
        entries = (user_path(folder + slash) if slash else Path()).iterdir()
        visible = (x for x in entries if start or not x.name.startswith("."))
        return [f"{folder}{slash}{x.name}{'/' * x.is_dir()}" for x in visible]
    return []
