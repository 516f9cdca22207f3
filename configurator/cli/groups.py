"""What `model=`, `gpu=` and `cluster=` name: something that ships, or a file of the user's."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from configurator.errors import InputError, UnknownNameError, match_name, named_in, shown
from configurator.fields import from_mapping, merged
from configurator.files.reading import path_exists, read_yaml, user_path
from configurator.huggingface.reading import read_huggingface, weights_folder
from configurator.recipes.catalog import FAMILIES, PRESET_FAMILIES, find_model
from configurator.recipes.family import Family, Preset
from configurator.recipes.hardware import (
    CONF_FOLDER,
    as_cluster_fields,
    gpu_name,
    shipped_gpu,
    shipped_names,
)
from configurator.recipes.schema import Cluster, Gpu

YAML_SUFFIXES = (".yaml", ".yml")

Fields = dict[str, Any]


class ModelChoice(NamedTuple):
    base: Family | Preset
    notes: tuple[str, ...] = ()
    weights: str | None = None  # a folder of safetensors that came with the model


def file_in(folders: Sequence[Path], name: str) -> Path | None:
    """Return the first YAML file of that name, which may lack its suffix."""
    stem = name.removesuffix(".yaml").removesuffix(".yml")
    files = (f"{folder}/{stem}{suffix}" for folder in folders for suffix in YAML_SUFFIXES)
    return next((user_path(file) for file in files if path_exists(file)), None)


def own_file(group: str, name: str, folders: Sequence[Path]) -> Path | None:
    if name.lower().endswith(YAML_SUFFIXES) and path_exists(name):
        return user_path(name)
    return file_in(folders, f"{group}/{name}")


def shipped_option(group: str, name: str, folders: Sequence[Path] = ()) -> str:
    """Return the shipped name that `name` spells, or the path of a Hugging Face model.

    The error for an unknown name lists the user's own in `folders`, as it may be a slip for one.
    """
    if name.lower().endswith(YAML_SUFFIXES):
        raise InputError(f"{group}={shown(name, 200)}: there is no such file.")
    try:
        if group == "model":
            return _model_name(name)
        return gpu_name(name) if group == "gpu" else match_name(group, name, shipped_names(group))
    except UnknownNameError as error:
        files = (file for x in folders for file in (user_path(str(x)) / group).glob("*"))
        if names := ", ".join(sorted(x.stem for x in files if x.suffix in YAML_SUFFIXES)):
            raise InputError(f"{error} Your own: {shown(names, 200)}.") from None
        if group == "gpu" and name.isdecimal():
            raise InputError(f"{error} For the number of GPUs, write gpus={shown(name)}.") from None
        raise


def _model_name(name: str) -> str:
    """Return a preset, a family or a path. A known name wins; `./name` means the folder."""
    if "/" not in name and not name.lower().endswith(".json"):
        try:
            return match_name("model", name, [*FAMILIES, *PRESET_FAMILIES])
        except InputError:
            if not path_exists(name):
                raise
    if not path_exists(name):
        advice = "For a model on the Hugging Face hub, download its config.json and give that path."
        with contextlib.suppress(InputError):
            preset = match_name("model", name.rpartition("/")[2], PRESET_FAMILIES)
            advice = f"Did you mean the preset model={preset}? {advice}"
        raise InputError(f"model={shown(name, 200)}: there is no such file or folder. {advice}")
    return name


def choose_model(name: str) -> ModelChoice:
    name = _model_name(name)
    if name in FAMILIES or name in PRESET_FAMILIES:
        return ModelChoice(find_model(name))
    return ModelChoice(*read_huggingface(name), weights_folder(name))


def _base_of(values: Mapping[str, Any], key: str = "base") -> str | None:
    name = values.get(key)
    if not isinstance(name, str | None):
        raise InputError(f"{key}={shown(name)} must be a name.")
    return name


def model_file_fields(values: Fields, file: Path, _: Sequence[Path], *, extends: bool) -> Fields:
    """Return a model file's fields. One that `extends` another in a defaults list needs no base."""
    if "format" in values:
        raise InputError(f"is a recipe, not a model. Use recipe={shown(file, 200)}.")
    fields, base = {"name": file.stem, **values}, _base_of(values)
    if base is None and extends:
        return fields
    if not isinstance(base := base or values.get("family"), str):
        raise InputError("needs a line such as base: llama3_8b, naming a preset or family.")
    beside = str(file.parent / base)
    is_shipped = base in FAMILIES or base in PRESET_FAMILIES
    return fields | {
        "base": _model_name(beside if path_exists(beside) and not is_shipped else base)
    }


def gpu_file_fields(values: Fields, file: Path, _: Sequence[Path], *, extends: bool) -> Fields:
    return _own_gpu({"name": file.stem, **values}, extends)


def _own_gpu(values: Fields, extends: bool) -> Fields:
    if base := _base_of(values):
        return values | {"base": gpu_name(base)}
    if extends:
        return values
    try:  # nothing may be left to another GPU's figures, such as the host's memory
        gpu = from_mapping(Gpu, as_cluster_fields(values)["gpu"], "gpu")
    except InputError as error:
        raise InputError(f"{error} A line such as base: h100 fills gaps.") from None
    return {**vars(gpu), **values, "base": None}


def cluster_file_fields(
    values: Fields, file: Path, folders: Sequence[Path], *, extends: bool
) -> Fields:
    """Return a cluster file's fields, with the GPU that it names as a section."""
    fields = dict(values)
    if (base := _base_of(values)) or not extends:
        fields["base"] = base and shipped_option("cluster", base)
    if isinstance(values.get("gpu"), dict):
        fields["gpu"] = _own_gpu(values["gpu"], extends)
    elif name := _base_of(values, "gpu"):
        beside = str(file.parent / name)
        is_beside = name.lower().endswith(YAML_SUFFIXES) and path_exists(beside)
        # A file in DIR/cluster can name one in DIR/gpu.
        gpu = _gpu_section(beside if is_beside else name, [*folders, file.parent.parent])
        # Hydra merges sections, and no figure of the extended cluster's GPU may show through.
        figures = vars(from_mapping(Gpu, _with_base(gpu)["gpu"], "gpu")) if extends else {}
        fields["gpu"] = figures | gpu
    else:
        fields.pop("gpu", None)
    return fields


def _gpu_section(name: str, folders: Sequence[Path]) -> Fields:
    if (file := own_file("gpu", name, folders)) is None:
        return {"base": shipped_option("gpu", name, folders)}
    values = read_yaml(file)
    with named_in(file):
        if "defaults" in values:
            raise InputError("has a defaults list, so only gpu= can name it. Use base: NAME.")
        return gpu_file_fields(values, file, folders, extends=False)


def choose_gpu(name: str, folders: Sequence[Path]) -> Fields:
    """Return the fields of a `Cluster` that follow from choosing a GPU."""
    return _with_base(_gpu_section(name, folders))


def _with_base(gpu: Fields) -> Fields:
    return merged(shipped_gpu(gpu["base"]) if gpu.get("base") else {}, as_cluster_fields(gpu))


def _shipped_cluster(name: str) -> Fields:
    values = read_yaml(CONF_FOLDER / "cluster" / f"{shipped_option('cluster', name)}.yaml")
    return _shipped_cluster(values.pop("base")) | values if "base" in values else values


def cluster_changes(names: Mapping[str, Any], section: Fields, stored: Cluster | None) -> Fields:
    """Return the fields of a `Cluster` that the chosen cluster, its GPU and `section` set.

    The cluster decides the node and the network, and `gpu=` the GPU.
    """
    site = _shipped_cluster(names["cluster"]) if names.get("cluster") else {}
    gpu = {"base": names["gpu"]} if "gpu" in names else site.get("gpu", {})
    gpu |= section.get("gpu", {})
    if stored and "cluster" not in names and _only_names(gpu, stored.gpu):
        gpu["base"] = None
    own = {key: value for key, value in (site | section).items() if key != "gpu"}
    return _with_base(gpu) | own


def _only_names(gpu: Fields, stored: Gpu) -> bool:
    """Return whether `gpu` is just the name of the shipped GPU that the recipe has already."""
    is_shipped = bool(gpu.get("base")) and "name" not in gpu
    return is_shipped and not stored.is_cpu and gpu_name(gpu["base"]) == stored.name
