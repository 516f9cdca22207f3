"""The command line as a verb, flags, files and settings."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from configurator.cli.groups import file_in
from configurator.cli.keys import (
    GROUPS,
    LIST_KEYS,
    SELECTORS,
    VERB_OPTIONS,
    is_choice,
    is_our_key,
    path_of,
    path_types,
    variable_of,
)
from configurator.errors import InputError, shown, suggestion
from configurator.files.reading import path_exists, user_path

VERBS = ("check", "update", "diff", "export", "predict", "calibrate", "train", "convert", "tune")
VERBS_WITH_FILES = ("check", "update", "diff")
# The key that a bare path was probably meant for, where that is not `recipe`.
_MAIN_KEYS = {"convert": "checkpoint", "predict": "logs", "calibrate": "logs"}
MAX_VALUE_LENGTH = 100_000
_FLAGS_WITH_VALUES = ("--cfg", "--package", "--config-dir", "--config-path", "--config-name")
FLAGS = (*_FLAGS_WITH_VALUES, "--multirun", "--run", "--resolve", "--info", "--help", "--version")
_SHORT_FLAGS = {
    **{"-m": "--multirun", "-r": "--run", "-c": "--cfg", "-p": "--package", "-i": "--info"},
    **{"-cd": "--config-dir", "-cp": "--config-path", "-cn": "--config-name", "-h": "--help"},
}
FLAG_CHOICES = {
    "--cfg": ("job", "hydra", "all"),
    "--info": ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath"),
}
_LISTS_OF_VALUES = (*LIST_KEYS, "training.batch_schedule")  # which Hydra's grammar reads
_FOREIGN = "foreign."  # starts the path of a key that is Hydra's or a team's, and not ours
_NO_EFFECT = ("hydra.run.dir", "hydra.sweep.subdir", "hydra.output_subdir", "hydra.job.chdir")
_ITEM = re.compile(r"""\s*('(?:\\'|[^'])*'|"(?:\\"|[^"])*"|[^,]*)\s*,""")


def unquoted(text: str) -> str:
    """Return the text without the quotes that Hydra's grammar allows around a value."""
    quoted = re.fullmatch(r"""(['"])((?:\\\1|(?!\1).)*)\1""", text, re.DOTALL)
    return quoted[2].replace(f"\\{quoted[1]}", quoted[1]) if quoted else text


class Setting(NamedTuple):
    key: str  # as it was typed
    path: str
    value: str  # as it was typed

    @property
    def variable(self) -> str | None:
        return variable_of(self.path)

    @property
    def is_foreign(self) -> bool:
        return self.path.startswith(_FOREIGN)

    @property
    def is_for_sweeps(self) -> bool:
        """Whether it configures Hydra's sweep, and so belongs to no single job."""
        return self.bare_key.startswith(("hydra.", "hydra/")) and self.key != "hydra.searchpath"

    @property
    def bare_key(self) -> str:
        return self.key.lstrip("+~")

    @property
    def _holds_text_list(self) -> bool:
        return path_types().get(self.path) is tuple and self.path not in _LISTS_OF_VALUES

    @property
    def is_text(self) -> bool:
        """Whether the value is taken whole, rather than read by Hydra's grammar."""
        if self.path in SELECTORS or self.path.startswith("launch.env.") or self.variable:
            return True
        if self._holds_text_list:
            # One path, or a line of flags, unless it is written as a list.
            return not (self.value.startswith("[") and self.value.endswith("]"))
        return path_types().get(self.path) is str and self.value != "null"

    @property
    def is_list(self) -> bool:
        return self.value.startswith("[") and not path_exists(self.value)

    @property
    def is_choice(self) -> bool:
        return is_choice(self.path)

    @property
    def words(self) -> list[str] | None:
        """The items of a list of text, split by us: Hydra refuses ~/a and turns 007 into 7."""
        if self.is_text or not self._holds_text_list or self.value.startswith("[{"):
            return None
        inner = self.value[1:-1].strip()
        return [unquoted(item.strip()) for item in _ITEM.findall(f"{inner},")] if inner else []

    @property
    def text(self) -> str:
        return unquoted(self.value)

    def __str__(self) -> str:
        return self.key if self.key[0] == "~" and not self.value else f"{self.key}={self.value}"


def text_setting(key: str, text: str) -> Setting:
    """Return the setting that gives a key this very text, whatever its commas and quotes."""
    return Setting(key, path_of(key), "'" + text.replace("'", "\\'") + "'")


class ConfigPlaces(NamedTuple):
    """Where a team's config files are, as --config-dir, --config-path and --config-name say."""

    config_dirs: tuple[Path, ...] = ()
    config_path: Path | None = None
    config_name: str | None = None

    @property
    def folders(self) -> tuple[Path, ...]:
        return (self.config_path, *self.config_dirs) if self.config_path else self.config_dirs

    @property
    def primary(self) -> str | None:
        """The name of the team's own primary config, if there is one."""
        name = self.config_name or (self.config_path and "config")
        return name.removesuffix(".yaml").removesuffix(".yml") if name else None

    @property
    def words(self) -> list[str]:
        flags: list[tuple[str, Path | str | None]] = [("--config-dir", x) for x in self.config_dirs]
        flags += [("--config-path", self.config_path), ("--config-name", self.config_name)]
        return [str(word) for flag in flags if flag[1] for word in flag]


@dataclass
class Arguments:
    verb: str | None = None
    files: list[str] = field(default_factory=list)
    settings: list[Setting] = field(default_factory=list)
    places: ConfigPlaces = field(default_factory=ConfigPlaces)
    flags: dict[str, str] = field(default_factory=dict)


def parse_arguments(argv: Sequence[str]) -> Arguments:
    arguments, words, keys = Arguments(), deque(argv), []
    while words:
        word, takes_files = words.popleft(), arguments.verb in VERBS_WITH_FILES
        if word.startswith("-"):
            _take_flag(arguments, word, words)
        elif "=" in word and not (takes_files and path_exists(word)):
            keys.append(word)
        elif takes_files:
            arguments.files.append(word)
        elif re.fullmatch(r"~[\w./@]+", word) and word[1] != "/":  # Hydra's way to take a key back
            keys.append(word)
        elif arguments.verb is None and word in VERBS:
            arguments.verb = word
        else:
            hint = _hint_for_word(word, arguments.verb)
            raise InputError(f"{shown(word)} is neither key=value nor a command. {hint}")
    has_search_path = any(word.startswith("hydra.searchpath=") for word in keys)
    for word in keys:
        _add(arguments.settings, setting_of(word, arguments.places, may_be_foreign=has_search_path))
    for setting in arguments.settings:
        verbs = [verb for verb, paths in VERB_OPTIONS.items() if setting.path in paths]
        if verbs and arguments.verb not in verbs:
            hint = " A plan's length is set by tokens=." if setting.path == "steps" else ""
            raise InputError(
                f"{shown(setting)} goes only with configure {' or '.join(verbs)}.{hint}"
            )
    return arguments


def _hint_for_word(word: str, verb: str | None) -> str:
    if word == "help":
        return f"See configure {f'{verb} ' if verb else ''}--help."
    if verb:
        return f"Write {_MAIN_KEYS.get(verb, 'recipe')}={shown(word)}."
    if word == "plan":
        return "Planning needs no command, as in: configure model=gpt3 size=7 gpus=64"
    return suggestion(word, VERBS)


def _take_flag(arguments: Arguments, word: str, rest: deque[str]) -> None:
    flag, has_value, value = word.partition("=")
    flag, places = _SHORT_FLAGS.get(flag, flag), arguments.places
    if flag not in FLAGS:
        raise InputError(
            f"{shown(flag)} is not a flag. Settings are written as key=value; see configure --help."
        )
    if flag in _FLAGS_WITH_VALUES and not has_value:
        value = rest.popleft() if rest else ""
    elif flag == "--info" and not has_value:
        value = rest.popleft() if rest and "=" not in rest[0] and rest[0][:1] != "-" else "all"
    if value not in (choices := FLAG_CHOICES.get(flag, [value])):
        raise InputError(f"{flag} {shown(value)} is not known. Choose from {', '.join(choices)}.")
    is_folder = path_exists(value) and user_path(value).is_dir()
    if flag in ("--config-dir", "--config-path") and not is_folder:
        raise InputError(f"{flag} {shown(value)} is not a folder.")
    if flag == "--config-dir":
        arguments.places = places._replace(config_dirs=(*places.config_dirs, Path(value)))
    elif flag == "--config-path":
        arguments.places = places._replace(config_path=Path(value))
    elif flag == "--config-name":
        arguments.places = places._replace(config_name=value)
    arguments.flags[flag] = value


def setting_of(word: str, places: ConfigPlaces, *, may_be_foreign: bool = False) -> Setting:
    """Return the setting for a word. A key that is not ours is left to Hydra, if it may know it."""
    key, _, value = word.partition("=")
    bare = key.lstrip("+")  # Hydra's mark for a new key, which none of ours needs
    if len(value) > MAX_VALUE_LENGTH:
        raise InputError(f"{shown(bare)} is longer than {MAX_VALUE_LENGTH:,} characters.")
    if bare in _NO_EFFECT:
        raise InputError(f"{bare} has no effect here. A job's folder is set by out=.")
    if variable := variable_of(bare):
        return Setting(bare, f"var.{variable}", value)
    setting = Setting(key, f"{_FOREIGN}{bare}", value)
    first = unquoted(value.removeprefix("choice(").partition(",")[0])
    is_own_group = bare not in GROUPS and first and file_in(places.folders, f"{bare}/{first}")
    if not (is_own_group or bare.startswith(("~", "hydra.", "hydra/"))):
        try:
            setting = Setting(bare, path_of(bare), value)
        except InputError:
            if is_our_key(bare) or not (may_be_foreign or places.folders or key != bare):
                raise
    if not (setting.text or key[:1] == "~") and not setting.path.startswith(
        ("launch.env.", "launch.extra_args")
    ):
        raise InputError(f"{shown(bare)}= has no value.")
    return setting


def _add(settings: list[Setting], setting: Setting) -> None:
    earlier = next((other for other in settings if other.path == setting.path), None)
    if earlier is None:
        settings.append(setting)
    elif earlier.value != setting.value:
        raise InputError(f"{shown(earlier)} and {shown(setting)} contradict each other. Keep one.")


def only_these_keys(verb: str, settings: Sequence[Setting], paths: Sequence[str]) -> None:
    """Raise for a setting that is not in `paths`. A path that ends in a dot allows its section."""
    for setting in settings:
        if not any(
            setting.path == p or (p[-1] == "." and setting.path.startswith(p)) for p in paths
        ):
            raise InputError(f"{shown(setting)} has no meaning for configure {verb}. Leave it out.")
