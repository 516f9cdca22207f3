"""`run_cmd`: how a candidate reaches the user's script."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from configurator.errors import InputError, named_in, shown
from configurator.fields import checked_as
from configurator.files.reading import user_path
from configurator.tune.paddle.script_files import SUFFIXES, ScriptFile
from configurator.tune.paddle.space import Choice
from configurator.tune.records import Start

DERIVED_KEYS = (
    "local_batch_size",
    "gradient_accumulation_steps",
    "global_batch_size",
    "sequence_parallel",
)
PASSED_KEYS = (*Choice._fields, *DERIVED_KEYS)
STAGES = ("search_stage", "run_best_stage")
_FORMS = '["-o", "a.b"], ["--flag", ""] or ["file.json", "a.b"]'


class Entry(NamedTuple):
    key: str  # its whole path, for messages
    items: Sequence[Any]

    @property
    def file(self) -> str | None:
        return None if self.items[0].startswith("-") else str(self.items[0])

    def filled(self, value: Any) -> "Entry":
        """Return the entry with a candidate's value filled in."""
        first, second, *rest = self.items if len(self.items) > 1 else (*self.items, "")
        if self.file:
            prefix = rest[0] if rest else ""
            return Entry(self.key, (first, second, f"{prefix}{value}" if prefix else value))
        sign = "=" if first.startswith("-o") else ""
        return Entry(self.key, (first, f"{second}{sign}{value}", *rest))


def _entry(key: str, items: Any, *, is_fixed: bool) -> Entry:
    if not (isinstance(items, list) and items and isinstance(items[0], str)):
        raise InputError(f"{key}={shown(items)} must be a list like {_FORMS}.")
    entry = Entry(key, tuple(items))
    if entry.file is None:
        is_whole = is_fixed or len(items) > 1 or not items[0].startswith("-o")
    else:
        is_whole = items[0].lower().endswith(SUFFIXES) and 2 + is_fixed <= len(items) <= 3
    if not is_whole:
        forms = '["--flag", "value"] or ["file.json", "a.b", value]' if is_fixed else _FORMS
        raise InputError(f"{key}={shown(items)} must be like {forms}; a file is JSON or YAML.")
    for index, item in enumerate(items):
        is_any_value = is_fixed and entry.file and index == 2
        is_number_word = is_fixed and not entry.file and isinstance(item, int | float)
        if not (is_any_value or is_number_word):
            checked_as(f"{key}[{index}]", item, str)
    return entry


@dataclass(frozen=True)
class RunCmd:
    passed: Mapping[str, Entry]  # by the key whose value it takes, in Paddle's order
    in_trials: Sequence[Entry]
    in_full_run: Sequence[Entry]

    @classmethod
    def of(cls, section: Mapping[str, Any]) -> "RunCmd":
        def fixed(stage: str) -> list[Entry]:
            entries = section.get(stage) or {}
            if not isinstance(entries, dict):
                raise InputError(
                    f"run_cmd.{stage}={shown(entries)} must be a section of keys and values."
                )
            return [
                _entry(f"run_cmd.{stage}.{shown(name)}", items, is_fixed=True)
                for name, items in entries.items()
            ]

        passed = {
            key: _entry(f"run_cmd.{key}", section[key], is_fixed=False)
            for key in PASSED_KEYS
            if key in section
        }
        return cls(passed, *map(fixed, STAGES))


class UserCommand:
    """The user's command with `run_cmd`. Its files are read and checked once, here."""

    def __init__(self, words: Sequence[str], run_cmd: RunCmd) -> None:
        self._words, self._run_cmd = tuple(words), run_cmd
        self._files: dict[str, ScriptFile] = {}  # by the name of the copy
        self._copy_names: dict[str, str] = {}  # by each spelling of the original
        self._mentions: dict[int, tuple[str, str]] = {}  # word: what precedes the path, the copy
        for entry in (*run_cmd.passed.values(), *run_cmd.in_trials, *run_cmd.in_full_run):
            if entry.file:
                with named_in(entry.key):
                    if entry.file not in self._copy_names:
                        self._copy_names[entry.file] = self._add(user_path(entry.file))
                    self._files[self._copy_names[entry.file]].require_section_of(entry.items[1])

    def _add(self, path: Path) -> str:
        for name, known in self._files.items():
            if _is_same_file(str(path), known.path):
                return name
        name = f"edited{len(self._files) + 1}-{path.name}"
        self._files[name] = ScriptFile(path)
        mentions = {
            index: (word[:start], name)
            for index, word in enumerate(self._words)
            for start in (0, *(n + 1 for n, letter in enumerate(word) if letter == "="))
            if _is_same_file(word[start:], path)
        }
        if not mentions:
            raise InputError(
                f"command does not name {shown(path, 200)}. Each trial gets an edited copy, and "
                "the file itself is never changed, so have the script take its path as an "
                f'argument, as in command="python train.py {shown(path, 200)}".'
            )
        self._mentions.update(mentions)
        return name

    def start(self, values: Mapping[str, Any], folder: Path, is_full_run: bool) -> Start:
        run_cmd, words = self._run_cmd, list(self._words)
        for index, (before, name) in self._mentions.items():
            words[index] = f"{before}{folder / name}"
        changes: dict[str, dict[str, Any]] = {name: {} for name in self._files}
        for entry in (
            *(entry.filled(values[key]) for key, entry in run_cmd.passed.items()),
            *(run_cmd.in_full_run if is_full_run else run_cmd.in_trials),
        ):
            if entry.file:
                changes[self._copy_names[entry.file]][entry.items[1]] = entry.items[2]
            else:
                words += map(str, entry.items)
        files = {name: file.edited(changes[name], folder) for name, file in self._files.items()}
        return Start(words, files)


def _is_same_file(word: str, path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):  # most words are no path
        return user_path(word).samefile(path)
    return False
