"""The source from which Hydra gets a team's files, and models by any spelling or by path."""

import functools
import itertools
import re
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlencode

from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from configurator.cli.arguments import ConfigPlaces
from configurator.cli.config_files import CHOICES, choice_values, experiment_values, option_values
from configurator.cli.groups import YAML_SUFFIXES, file_in, own_file, shipped_option
from configurator.cli.keys import CHOSEN_SECTIONS, GROUPS, SECTION_KEYS, TOP_KEYS
from configurator.errors import InputError, shown
from configurator.files.reading import escape_interpolations, read_text, read_unresolved_yaml
from configurator.recipes.catalog import FAMILIES, PRESET_FAMILIES
from configurator.recipes.hardware import CONF_FOLDER, shipped_names

BASE_CONFIG = "configure"
_GLOBAL = "_global_"
_PACKAGE = re.compile(r"#\s*@package\s+(\S+)")
_PRESETS = (*FAMILIES, *PRESET_FAMILIES)


@functools.cache
def register_with_hydra() -> None:
    """Make this source, our keys and the presets known to Hydra."""
    Plugins.instance().register(TeamSource)
    store = ConfigStore.instance()
    keys = OmegaConf.create(dict.fromkeys(TOP_KEYS, MISSING) | {x: {} for x in SECTION_KEYS})
    for name in SECTION_KEYS:  # open, since checking their many keys here would slow every job
        OmegaConf.set_struct(keys[name], False)
    store.store("configure_keys", keys)
    for name in _PRESETS:
        store.store(name, {"base": name}, group="model")


def source_path(places: ConfigPlaces, own_groups: list[str]) -> str:
    """Return the entry of Hydra's search path. `own_groups` are keys of ours that name a group."""
    query = {"dir": places.folders, "group": own_groups, "primary": [places.primary or ""]}
    return f"{TeamSource.scheme()}://{urlencode(query, doseq=True, errors='surrogateescape')}"


class TeamSource(ConfigSource):
    """Hydra's source for a team's files, with our size limits and errors that name the file."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        query = parse_qs(self.path, errors="surrogateescape")
        self._folders = [Path(folder) for folder in query.get("dir", ())]
        self._own_groups = query.get("group", [])
        self._primary = query.get("primary", [None])[0]

    @staticmethod
    def scheme() -> str:
        return "configure"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        # A folder named data or out must not turn those keys into choices.
        is_key = config_path in TOP_KEYS and config_path not in (*GROUPS, *self._own_groups)
        return not is_key and any(map(Path.is_dir, self._subfolders(config_path)))

    def _subfolders(self, name: str) -> list[Path]:
        return [folder.expanduser() / name for folder in self._folders if len(name) < 256]

    def _file(self, config_path: str) -> Path | None:
        group, _, name = config_path.partition("/")
        if group in CHOSEN_SECTIONS:
            return own_file(group, name, self._folders)
        is_ours = config_path == BASE_CONFIG and config_path != self._primary
        return None if is_ours else file_in(self._folders, config_path)

    def is_shipped_option(self, config_path: str) -> bool:
        """Return whether a config of this source only names a model, a GPU or the like."""
        return config_path.partition("/")[0] in GROUPS and self._file(config_path) is None

    def is_config(self, config_path: str) -> bool:
        group, _, name = config_path.partition("/")
        is_our_base = self._primary and config_path in ("config", BASE_CONFIG)
        if group == CHOICES or is_our_base or self._file(config_path):
            return True
        if group not in GROUPS or name in _PRESETS:
            return False
        try:
            return bool(shipped_option(group, name))
        except InputError:  # a later source may have it
            return False

    def load_config(self, config_path: str) -> ConfigResult:
        group, _, name = config_path.partition("/")
        package, file = None, self._file(config_path)
        values: Any = {}  # for our own base, which a team's primary config has in any case
        if group == CHOICES:
            package, values = _GLOBAL, choice_values(config_path)
        elif file:
            package, values = self._read(file, group, name)
        elif group in CHOSEN_SECTIONS:
            values = {"base": escape_interpolations(shipped_option(group, name))}
        elif group in GROUPS:
            package, values = "launch", {group: shipped_option(group, name)}
        if config_path == self._primary:
            values["defaults"] = _after_our_defaults(values.get("defaults", ["_self_"]))
        config = _as_config(values, file)
        return ConfigResult(self.provider, str(file or config_path), config, {"package": package})

    def _read(self, file: Path, group: str, name: str) -> tuple[str | None, Any]:
        """Return a file's package and its config."""
        values = read_unresolved_yaml(file, may_be_empty=group not in CHOSEN_SECTIONS)
        package = _package_of(file)
        if group in CHOSEN_SECTIONS:
            is_hydras = "defaults" in values or isinstance(values.get(group), dict)
            if not (package == _GLOBAL and is_hydras):
                return None, option_values(group, values, file, self._folders)
        elif group in GROUPS and package in (None, _GLOBAL):
            package = _GLOBAL
            if name in shipped_names(group):  # it adds to our option of that name
                values.setdefault(group, name)
        if package == _GLOBAL or not (package or name):
            return package, experiment_values(values, file, group)
        return package, values

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = [x for folder in self._subfolders(config_path) for x in folder.glob("*")]
        groups = [x.name for x in entries if x.is_dir()]
        configs = [x.stem for x in entries if x.suffix in YAML_SUFFIXES]
        by_filter = {ObjectType.GROUP: groups, ObjectType.CONFIG: configs}
        return sorted(set(by_filter[results_filter] if results_filter else [*groups, *configs]))


def _package_of(file: Path) -> str | None:
    """Return a file's package directive. Hydra itself misses one below a comment or `---`."""
    lines = (line.strip() for line in read_text(file).split("\n"))
    head = itertools.takewhile(lambda line: line[:1] in ("", "#") or line == "---", lines)
    return next((match[1] for x in head if (match := _PACKAGE.fullmatch(x))), None)


def _as_config(values: Any, file: Path | None) -> DictConfig:
    try:
        return DictConfig(values)
    except OmegaConfBaseException as error:
        raise InputError(f"{file}: {shown(' '.join(str(error).split()), 200)}.") from None


def _after_our_defaults(defaults: list[Any]) -> list[Any]:
    """Put our defaults before those of a team's primary config, except for groups that it sets."""
    listed = {key.split()[-1].strip("/"): key for x in defaults if isinstance(x, dict) for key in x}
    ours = read_unresolved_yaml(CONF_FOLDER / f"{BASE_CONFIG}.yaml")["defaults"]
    chosen = {group for group, key in listed.items() if not key.startswith("override ")}
    return [*(x for x in ours if isinstance(x, str) or chosen.isdisjoint(x)), *defaults]
