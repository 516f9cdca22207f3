"""Hydra, set up for one command: its search path, and its errors as ours."""

import contextlib
import copy
import functools
import logging
import pickle
import re
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository, IConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.hydra import Hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import ResultDefault
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.utils import run_job
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from configurator.cli.arguments import ConfigPlaces, Setting
from configurator.cli.config_files import with_short_keys
from configurator.cli.config_source import BASE_CONFIG, TeamSource, register_with_hydra, source_path
from configurator.cli.config_values import FILE_NOTES, PACKAGE_HINT, read_values
from configurator.cli.groups import shipped_option
from configurator.cli.interpolation import environment_variables
from configurator.cli.keys import CHOSEN_SECTIONS, GROUPS, TOP_KEYS, path_of
from configurator.cli.overrides import override_of
from configurator.errors import ConfiguratorError, InputError, named_in, shown, suggestion
from configurator.files.reading import escape_interpolations, map_text

_T = TypeVar("_T")
_pickles: dict[Hashable, bytes] = {}


def _once(key: Hashable, make: Callable[[], _T]) -> _T:
    """Return a copy of what `make` first gave. OmegaConf unpickles far faster than it builds."""
    if key not in _pickles:
        made = make()
        try:
            _pickles[key] = pickle.dumps(made)
        except (pickle.PicklingError, AttributeError):  # a local class, or one that Hydra reloaded
            return made
    return cast(_T, pickle.loads(_pickles[key]))


class _Repository(ConfigRepository):
    def __deepcopy__(self, memo: object) -> "_Repository":
        """Share the sources, or Hydra would copy every stored config for each job."""
        return copy.copy(self)

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        """Read the folders of `hydra.searchpath` like those of --config-dir."""
        super().initialize_sources(config_search_path)
        self.sources = [
            TeamSource(x.provider, source_path(ConfigPlaces((Path(x.path),)), []))
            if x.scheme() == "file"
            else x
            for x in self.sources
        ]

    def load_config(self, config_path: str) -> ConfigResult | None:
        load = functools.partial(super().load_config, config_path)
        return _once(config_path, load) if self.is_shipped(config_path) else load()

    def is_shipped(self, config_path: str) -> bool:
        """Return whether a config comes with a package, and so is the same for every job."""
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        if isinstance(source, TeamSource):
            return source.is_shipped_option(config_path)
        return source is not None and source.provider in ("hydra", "main", "schema")


class Loader(ConfigLoaderImpl):
    """Hydra's loader, whose jobs write no files of Hydra's and log nothing unless asked to."""

    def __init__(self, places: ConfigPlaces, settings: Sequence[Setting]) -> None:
        version.setbase("1.3")
        register_with_hydra()
        own_groups = [key for x in settings if x.is_foreign and (key := x.bare_key) in TOP_KEYS]
        search_path = ConfigSearchPathImpl()
        search_path.append("hydra", "pkg://hydra.conf")
        search_path.append("team", source_path(places, own_groups))
        search_path.append("main", "pkg://configurator.conf")
        search_path.append("schema", "structured://")
        super().__init__(search_path)
        self.repository = _Repository(search_path)
        self.places, self.config_name = places, places.primary or BASE_CONFIG
        self._jobs: dict[tuple[str, ...], DictConfig] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_jobs": {}}  # a launcher sends the loader along with every job

    def load_configuration(self, *args: Any, **kwargs: Any) -> DictConfig:
        with warnings.catch_warnings():  # a team's model may have the name of a preset
            warnings.filterwarnings("ignore", "(?s).*validated against ConfigStore schema")
            config = super().load_configuration(*args, **kwargs)
        hydra = config.hydra
        hydra.output_subdir, hydra.sweep.subdir, hydra.job.chdir = None, "", False
        hydra.run.dir = "."
        choices: Any = OmegaConf.to_container(hydra.runtime.choices)
        chosen = map_text(
            {x: choices[x] for x in CHOSEN_SECTIONS if choices.get(x)}, escape_interpolations
        )
        typed: Any = OmegaConf.to_container(hydra.overrides.task)
        variables = environment_variables([x for x in typed if x.split("=")[0] in GROUPS])
        notes = {"choices": chosen, "variables": dict.fromkeys(variables, True)}
        OmegaConf.update(config, FILE_NOTES, notes, force_add=True)
        for name in ("hydra_logging", "job_logging"):
            if hydra.runtime.choices.get(f"hydra/{name}") == "default" and not hydra.verbose:
                with open_dict(hydra):
                    hydra[name].root = None
        return config

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        """Compose each job once. We, the sweeper and the launcher all ask for it."""
        key = tuple(sweep_overrides)
        if key not in self._jobs:
            self._jobs[key] = super().load_sweep_config(master_config, sweep_overrides)
        config = self._jobs[key]
        OmegaConf.set_readonly(config.hydra, False)  # as a job that has run leaves it
        config.hydra.sweep.merge_with(master_config.hydra.sweep)  # it is settled later
        return config

    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: IConfigRepository
    ) -> DictConfig:
        """Merge the same shipped configs once, since a sweep's jobs differ mostly in values."""
        merge = functools.partial(super()._compose_config_from_defaults_list, defaults, repo)
        configs = tuple((str(x.config_path), x.package) for x in defaults)
        sources = cast(Any, repo).delegate  # it also has those of hydra.searchpath
        is_shipped = all(sources.is_shipped(path) for path, _ in configs)
        return _once(configs, merge) if is_shipped else merge()

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        """Give a file that lands in a section of ours the short keys, so that order decides."""
        result = super()._load_single_config(default, repo)
        if str(default.package).partition(".")[0] not in ("training", "launch", "layout"):
            return result
        values: Any = OmegaConf.to_container(result.config)
        with named_in(result.path):
            return replace(result, config=DictConfig(with_short_keys(values)))

    def composed(self, overrides: list[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        with self.explained():
            return self.load_configuration(self.config_name, overrides, mode)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Turn what Hydra refuses into one line."""
        try:
            yield
        except ConfiguratorError:
            raise
        except MissingConfigException as error:
            raise self._not_found(error) from None
        except RecursionError:
            raise InputError("A config includes itself. See its defaults list.") from None
        except (HydraException, ValueError) as error:
            if unknown := re.match(r"Could not override '([^'/]*)'\.\nTo append", str(error)):
                path_of(unknown[1])
            text = " ".join(f"{error} {error.__cause__ or ''}".split())
            if twice := re.match(r"(\S+) appears more than once", text):
                text += f". To choose another, write: override /{twice[1]}: NAME"
            if re.search(r"^In .*Could not override '\w+@", text):
                text += f" {PACKAGE_HINT}"
            raise InputError(shown(text.partition(" See https")[0], 300)) from None

    def _not_found(self, error: MissingConfigException) -> InputError:
        group, _, name = (error.missing_cfg_file or "").partition("/")
        place = re.match(r"In '([^']*)'", str(error))
        place_name = place[1] if place and place[1] not in (BASE_CONFIG, "hydra/config") else ""
        try:
            if group in GROUPS:
                shipped_option(group, name, self.places.folders)
        except InputError as unknown:
            return InputError(f"{place_name}: {unknown}") if place_name else unknown
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        hint = "Name its folder with --config-dir."
        if options := self.get_group_options(group):
            hint = suggestion(name, options)
        if group.startswith("hydra/"):
            hint = f"Install its plugin. {hint}"
        what = f"{group}={shown(name)}" if group else f"The config {shown(name)}"
        return InputError(f"{place_name}: {what} is not known. {hint}".removeprefix(": "))

    @contextlib.contextmanager
    def hydra(self) -> Iterator[Hydra]:
        """Yield Hydra's own application object, and then undo its setup of logging."""
        root = logging.getLogger()
        handlers, level = list(root.handlers), root.level
        try:
            with self.explained():
                yield Hydra("configure", self)
        finally:
            root.handlers, root.level = handlers, level


def compose(settings: Sequence[Setting], places: ConfigPlaces) -> DictConfig:
    """Return one job's config. Variables of a script are no part of it."""
    overrides = [override_of(x, sweep=False) for x in settings if not x.variable]
    loader = Loader(places, settings)
    with loader.hydra():
        config = loader.composed(overrides)
    HydraConfig.instance().set_config(config)  # for ${hydra:...}
    return config


def typed_values(settings: Sequence[Setting], places: ConfigPlaces | None = None) -> dict[str, Any]:
    """Return the nested values of settings that describe no job of their own."""
    # Composing is most of the time that a quick verb takes, and without input it sets nothing.
    config = compose(settings, places or ConfigPlaces()) if settings or places else DictConfig({})
    return read_values(config).sections


def run_with_callbacks(config: DictConfig, task: Callable[[], int]) -> int:
    """Run a single job, as a job of Hydra's if a team's callbacks are to see it."""
    if not config.hydra.callbacks:
        return task()
    name, callbacks = config.hydra.job.config_name, Callbacks(config)
    callbacks.on_run_start(config=config, config_name=name)
    context = HydraContext(Loader(ConfigPlaces(), ()), callbacks)
    job = run_job(lambda _: task(), config, "hydra.run.dir", None, context)
    callbacks.on_run_end(config=config, config_name=name, job_return=job)
    return int(job.return_value)
