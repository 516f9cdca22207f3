"""One job's settings, converted once from Hydra's config into what the planner takes."""

import copy
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from omegaconf import DictConfig, OmegaConf

from configurator.cli.arguments import ConfigPlaces, Setting, only_these_keys
from configurator.cli.compose import compose
from configurator.cli.config_values import FILE_NOTES, ConfigValues, read_values
from configurator.cli.groups import YAML_SUFFIXES, choose_model, cluster_changes
from configurator.cli.interpolation import UnresolvedError
from configurator.cli.keys import SELECTORS, path_of
from configurator.cli.output import Output, output_of
from configurator.cli.values import read_count, read_training, read_words, take_tokens_per_parameter
from configurator.cost.calibration import Calibration, read_calibration, shipped_calibration
from configurator.errors import InputError, shown
from configurator.fields import OneOf, Range, checked_as, leaves
from configurator.files.reading import path_exists, read_text, user_path
from configurator.files.recipe_file import read_recipe
from configurator.layouts.columns import AXES
from configurator.layouts.pins import read_pins
from configurator.layouts.rules import data_parallel
from configurator.megatron.releases import AUTO
from configurator.planning.planner import within_budget
from configurator.planning.ranking import Top
from configurator.planning.request import MAX_DAYS, SIZINGS, Request
from configurator.planning.resolving import resolve, with_launch
from configurator.recipes.family import Family, Preset
from configurator.recipes.hardware import cluster_with
from configurator.recipes.limits import Rate
from configurator.recipes.schema import Recipe
from configurator.review.forms.files import form_of, saved_config_in

if TYPE_CHECKING:
    from configurator.review.imported import Imported

_OWN_RECIPE = re.compile(r"\.|recipe\.yaml|launch\.sh|job\.sbatch|candidates/.*")
Days = Annotated[float, Range(1e-6, MAX_DAYS)]
Sizing = Annotated[str, OneOf(*SIZINGS)]


@dataclass(frozen=True)
class JobSettings:
    request: Request
    output: Output
    settings: tuple[Setting, ...]
    places: ConfigPlaces
    values: ConfigValues
    script: "Imported | None" = None  # what the recipe was read from, if not from a recipe file

    def with_request(self, request: Request) -> "JobSettings":
        return replace(self, request=request)

    def is_from_own_recipe(self, folder: Path) -> bool:
        """Return whether `recipe=` names the job in `folder`, or one of its candidates."""
        if not self.is_read_from(folder):
            return False
        source = user_path(self.values.names["recipe"]).resolve().relative_to(folder.resolve())
        is_our_script = self.script is None or self.script.script.is_ours
        return is_our_script and bool(_OWN_RECIPE.fullmatch(source.as_posix()))

    def is_read_from(self, folder: Path) -> bool:
        """Return whether `recipe=` names the folder, or a file in it."""
        source = self.values.names.get("recipe")
        return source is not None and user_path(source).resolve().is_relative_to(folder.resolve())


def calibration_of(config: dict[str, Any]) -> Calibration:
    if config.get("calibration") is None:
        return shipped_calibration()
    return read_calibration(user_path(config["calibration"]))


def is_script(path: Path) -> bool:
    """Return whether a file is a launch script, a log or another framework's job, and no recipe."""
    if not path_exists(str(path)):
        return False
    if (path := saved_config_in(path)).suffix.lower() in YAML_SUFFIXES:
        return form_of(path) is not None
    from configurator.review.source import looks_like_launched  # slow to import

    return looks_like_launched(path)


def read_job(
    settings: Sequence[Setting], places: ConfigPlaces, *, searches: bool = True
) -> JobSettings:
    """Read one job's settings. Without `searches`, layout keys change a script's own layout."""
    return job_of(compose(settings, places), settings, places, searches=searches)


def job_of(
    config: DictConfig,
    settings: Sequence[Setting],
    places: ConfigPlaces,
    *,
    searches: bool = True,
    left_out: Collection[str] = (),
    momentary: Mapping[str, str] | None = None,
) -> JobSettings:
    """Read the job in a config that Hydra composed from `settings`."""
    read = functools.partial(read_values, config, left_out=left_out, momentary=momentary)
    try:
        values = read()
    except UnresolvedError:  # it may refer to what planning decides, such as model.name
        known = read(skip_unresolved=True)
        if known.names.keys() != known.unresolved.keys() & SELECTORS:
            raise
        request = within_budget(_job(known, settings, places, searches).request)
        planned = dict(leaves(asdict(resolve(request)[0])))
        values = read(planned)
    return _job(values, settings, places, searches)


def request_in(config: DictConfig) -> Request:
    """Return the request in the config of someone's own app, which may have keys of its own."""
    config = copy.deepcopy(config)
    OmegaConf.set_readonly(config, False)
    referenced = {str(key): True for key in config}
    OmegaConf.update(config, FILE_NOTES, {"referenced": referenced}, force_add=True)
    return job_of(config, (), ConfigPlaces(), left_out=("out", "report")).request


def _job(
    values: ConfigValues, settings: Sequence[Setting], places: ConfigPlaces, searches: bool
) -> JobSettings:
    names, config = values.names, values.sections
    if "runs" in config:
        raise InputError("runs= goes with a verb: configure predict, or configure calibrate.")
    base: Family | Preset | Recipe | None = None
    script = None
    notes: tuple[str, ...] = ()
    weights = None
    if "recipe" in names:
        base, notes = _stored_recipe(user_path(str(names["recipe"])))
        if base and "model" in names:
            raise InputError(
                "recipe= and model= contradict each other: a recipe has its own model."
            )
    elif "model" in names:
        base, notes, weights = choose_model(str(names["model"]))
    else:
        raise InputError(
            "Name a model, as in: configure model=gpt3 size=7 gpus=64. See configure --help."
        )
    if base and (variable := next((x for x in settings if x.variable), None)):
        raise _stray_variable(variable)
    stored = base.cluster if isinstance(base, Recipe) else None
    config["cluster"] = cluster_changes(names, config.get("cluster", {}), stored)
    tokens_per_parameter = take_tokens_per_parameter(config)
    pins, training = read_pins(config), read_training(config)
    if base is None:
        from configurator.cli import scripts  # slow to import

        sections = {"model": {}, **config, "training": training, "pins": pins}
        sections["chosen_model"] = names.get("model")
        path, paths = user_path(str(names["recipe"])), set(values.own_paths)
        script = scripts.read_script(path, settings, sections, paths, searches=searches)
        base, cluster = script.recipe, script.recipe.cluster
    else:
        cluster = cluster_with(config["cluster"], stored)
    if config.get("calibration") is not None:
        notes += (f"Step times are calibrated by {shown(config['calibration'], 200)}.",)

    request = Request(
        base=base,
        cluster=cluster,
        size_billions=read_count("size", config["size"]) / 1e9 if "size" in config else None,
        sizing=checked_as("sizing", config.get("sizing", SIZINGS[0]), Sizing),
        tokens_per_parameter=tokens_per_parameter,
        days=checked_as("days", config.get("days"), Days | None),
        tflops=checked_as("tflops", config.get("tflops"), Rate | None),
        model=config.get("model", {}),
        training=training,
        fp8_recipe=_fp8_recipe(config),
        renews_kernels=script is None,
        launch=launch_keys(config),
        pins=pins,
        top=checked_as("top", config["top"], Top),
        calibration=calibration_of(config),
        notes=notes,
        weights=weights,
        gpus_are_open="gpus" not in config.get("cluster", {}) and not isinstance(base, Recipe),
    )
    if script:
        request = scripts.with_launch_keys(request, script)
    if script and searches:
        request = scripts.for_planning(request, script, set(values.own_paths))
    return JobSettings(request, output_of(config), tuple(settings), places, values, script)


def _fp8_recipe(config: dict[str, Any]) -> str | None:
    kernels = config.get("kernels", {})
    return (kernels["fp8_recipe"] or AUTO) if kernels else None


def launch_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of `Launch` that were set, with lines of words split."""
    launch = dict(config.get("launch", {}))
    for key in launch.keys() & {"extra_args", "sbatch_args"}:
        launch[key] = read_words(key, launch[key])
    if isinstance(mounts := launch.get("mounts", ()), str | None):
        launch["mounts"] = [] if mounts in ("null", None) else mounts.split(",")
    return launch


def standing_recipe(verb: str, job: JobSettings, keys_of_recipes: Sequence[str]) -> Recipe:
    """Return the recipe as it stands, for verbs that search nothing.

    A recipe file takes only `keys_of_recipes`; a script takes any key.
    """
    recipe, cluster = job.request.base, job.request.cluster
    assert isinstance(recipe, Recipe)
    if job.script is None:
        only_these_keys(verb, job.settings, keys_of_recipes)
    for setting in job.settings:
        if setting.path in AXES and len(job.request.pins.get(setting.path, ())) != 1:
            raise InputError(
                f"{shown(setting)} must be one value: configure {verb} does not search."
            )
    if verb == "check" and "megatron" in job.request.launch:
        recipe = with_launch(recipe, {"megatron": job.request.launch["megatron"]})
    if cluster.gpus == recipe.cluster.gpus:
        return replace(recipe, cluster=cluster)
    layout = recipe.layout
    dp = data_parallel(cluster.gpus, layout)
    return replace(recipe, cluster=cluster, layout=replace(layout, dp=dp))


def _stored_recipe(path: Path) -> tuple[Recipe | None, tuple[str, ...]]:
    """Return the recipe stored at `path`, or None if it is a script that lists Megatron flags."""
    if not is_script(path):
        return read_recipe(path), ()
    from configurator.review import generated_scripts, launch_text

    if generated_scripts.is_ours(path) and not launch_text.has_megatron_flags(read_text(path)):
        return generated_scripts.recipe_behind(path)
    return None, ()


def _stray_variable(setting: Setting) -> InputError:
    try:
        path_of(setting.key.lower())
        hint = f"Did you mean {setting.key.lower()}?"
    except InputError:
        hint = "It can set a variable only where a launch script is read."
    return InputError(f"{shown(setting.key)} is not a key. {hint}")
