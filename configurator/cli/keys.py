"""Every key of the command line: its place in Hydra's config, and its type."""

import dataclasses
import functools
import re
import typing
from typing import Annotated, Any

from configurator.errors import InputError, shown, suggestion
from configurator.fields import FieldType, Letters, OneOf, field_type, field_types
from configurator.layouts.columns import AXES
from configurator.planning.differences import FP8_RECIPE
from configurator.planning.ranking import DEFAULT_TOP
from configurator.recipes.schema import FP8_RECIPES, Cluster, Launch, Model, Training

SECTIONS = {"model": Model, "training": Training, "cluster": Cluster, "launch": Launch}
CHOSEN_SECTIONS = ("model", "gpu", "cluster")  # a name on the command line, a section in the config
SELECTORS = (*CHOSEN_SECTIONS, "recipe")
GROUPS = (*CHOSEN_SECTIONS, "engine", "launcher")
TRAIN_OPTIONS = {"steps": int, "resume": str, "load_optimizer": bool, "load_scheduler": bool}
TUNE_OPTIONS = {
    "trials": int,
    "run_best": bool,
    **dict.fromkeys(("trial_time", "total_time", "metric", "direction", "command", "logs"), str),
    "auto_tuner_json": str,
}
VERB_OPTIONS = {
    "train": [*TRAIN_OPTIONS],
    "tune": [*TUNE_OPTIONS, "steps"],
    "convert": ["checkpoint"],
    "update": ["keep"],
    "predict": ["logs"],
    "calibrate": ["logs"],
}
# Keys that are no part of a recipe.
OPTIONS: dict[str, Any] = {
    "size": Any,
    "sizing": str,
    "days": float,
    "tflops": float,
    **dict.fromkeys(AXES, Any),
    "calibration": str,
    "fork": str,
    "runs": str,
    "top": int,
    "out": str,
    "overwrite": bool,
    "format": str,
    "explain": bool,
    "report": bool,
    "price": Any,
    "objective": str,
    "keep": Any,
    "checkpoint": str,
    **TRAIN_OPTIONS,
    **TUNE_OPTIONS,
}
DEFAULTS = {"top": DEFAULT_TOP, "overwrite": False, "format": "table"}
SHORT_KEYS = {
    **{key: f"cluster.{key}" for key in ("gpus", "gpus_per_node", "gpu", "libraries")},
    **{key: f"training.{key}" for key in field_types(Training)},
    **{key: f"launch.{key}" for key in field_types(Launch)},
    **{f"layout.{axis}": axis for axis in AXES},
    "checkpoints": "training.checkpoints.folder",
    "fp8_recipe": FP8_RECIPE,
}
LIBRARIES_PATH = SHORT_KEYS["libraries"]
LIST_KEYS = (*AXES, LIBRARIES_PATH)  # Hydra's grammar reads them, and without -m a,b is a list
HARDWARE_KEYS = ("gpu", "cluster", "cluster.")
# These override a script.
SCRIPT_KEYS = (
    *(*HARDWARE_KEYS, *AXES, "model", "model.", "training.", "var."),
    *("launch.megatron", FP8_RECIPE, "fork"),
)
FILE_KEYS = (*SELECTORS, "calibration", "fork")  # a stored request has them relative to its folder
# The top level of Hydra's config. It has a place for both spellings of a key.
SECTION_KEYS = (*SECTIONS, "gpu", "layout", "kernels", "env", "optimizer", "schedule", "validation")
TOP_KEYS = tuple(x for x in ("recipe", *SHORT_KEYS, *OPTIONS) if "." not in x)
# Text that is chosen from a list, so that a comma can only mean a sweep.
_CHOICES = re.compile(
    r"(?!launch\.env\.|var\.).*(precision|engine|launcher|format|decay|activation|norm|position"
    r"|mode|direction|offload|megatron|sizing|objective)"
)


@functools.cache
def path_fields() -> dict[str, FieldType]:
    """The type and the limits of each dotted path that can be set."""

    def walk(prefix: str, cls: Any) -> dict[str, FieldType]:
        paths = {}
        for name, expected in field_types(cls).items():
            if not dataclasses.is_dataclass(expected.kind) or expected.optional:
                paths[f"{prefix}.{name}"] = expected
            if dataclasses.is_dataclass(expected.kind):
                paths |= walk(f"{prefix}.{name}", expected.kind)
        return paths

    paths = {path: x for name, cls in SECTIONS.items() for path, x in walk(name, cls).items()}
    paths[FP8_RECIPE] = field_type(Annotated[str, OneOf("auto", *FP8_RECIPES)] | None)
    return paths | {key: field_type(kind) for key, kind in OPTIONS.items()}


@functools.cache
def path_types() -> dict[str, Any]:
    return {path: typing.get_origin(x.kind) or x.kind for path, x in path_fields().items()}


def is_choice(path: str) -> bool:
    return _has_limit(path, OneOf) or is_pattern(path) or bool(_CHOICES.fullmatch(path))


def is_pattern(path: str) -> bool:
    """Return whether a key takes a capital letter for each layer."""
    return _has_limit(path, Letters)


def _has_limit(path: str, kind: type) -> bool:
    expected = path_fields().get(path)
    return expected is not None and any(isinstance(limit, kind) for limit in expected.limits)


def is_our_key(key: str) -> bool:
    """Return whether a key is, or lies in, one of ours at the top of Hydra's config."""
    return key.partition(".")[0] in (*SECTION_KEYS, *TOP_KEYS)


def config_key(path: str) -> str:
    """Return the shortest key for a path. Overrides go there, and it beats the longer one."""
    if path.startswith("training.checkpoints."):
        return "checkpoints" if path == SHORT_KEYS["checkpoints"] else path
    section, _, rest = path.partition(".")
    name = rest.partition(".")[0]
    return rest if SHORT_KEYS.get(name) == f"{section}.{name}" else path


def variable_of(key: str) -> str | None:
    """The variable of a launch script that a key stands for: NAME, 1 for $1, or var.name."""
    match = re.fullmatch(r"([A-Z_][A-Z0-9_]*|[1-9][0-9]{0,2})|var\.([A-Za-z_0-9]+)", key)
    return match and (match[1] or match[2])


def path_of(key: str) -> str:
    """Return the full dotted path that a key stands for."""
    if key in SELECTORS:
        return key
    head, dot, rest = key.partition(".")
    section = "training.checkpoints" if head == "checkpoints" else SHORT_KEYS.get(head, head)
    path = SHORT_KEYS.get(key, section + dot + rest)
    if path in path_types() or path.startswith("launch.env."):
        return path
    raise unknown_key(key)


def unknown_key(key: str) -> InputError:
    """Return the error for a key that is none of ours, with what was probably meant."""
    rest = key.partition(".")[2]
    if key in ("layout.dp", "dp"):
        return InputError("dp cannot be set: it is gpus / (tp x pp x cp). Pin those instead.")
    if key in ("nodes", "num_nodes", "cluster.nodes"):
        return InputError(f"{key} cannot be set: it is gpus / gpus_per_node. Set those instead.")
    if key == "model.router":
        return InputError(
            "model.router cannot be set or removed whole. Set its fields, such as "
            "model.router.scores=softmax."
        )
    gpu_keys = [
        name.removeprefix("cluster.") for name in path_types() if name.startswith("cluster.gpu.")
    ]
    known = dict.fromkeys([*SELECTORS, *SHORT_KEYS, *gpu_keys, *path_types()])
    same_ending = [name for name in known if name.endswith(f".{key}")]
    same_ending += [rest] * (rest in field_types(Launch))  # as from slurm.account
    hint = f"Did you mean {same_ending[0]}?" if same_ending else suggestion(key, known)
    return InputError(f"{shown(key)} is not a key. {hint}")
