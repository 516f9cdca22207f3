"""What `model=`, `gpu=` and `cluster=` name: something that ships, or a file of the user's."""

import contextlib
from collections.abc import Iterator, Sequence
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
    shipped_gpu,
    shipped_names,
)
from configurator.recipes.schema import Gpu

_YAML = (".yaml", ".yml")


class Choice(NamedTuple):
    """The fields that a choice sets, as Hydra's config nests them."""

    fields: dict[str, Any]
    file: Path | None = None  # to name in errors


class ModelChoice(NamedTuple):
    base: Family | Preset
    choice: Choice
    notes: tuple[str, ...] = ()
    weights: str | None = None  # a folder of safetensors that came with the model


def _user_file(group: str, name: str, config_dirs: Sequence[Path]) -> Path | None:
    if name.lower().endswith(_YAML) and path_exists(name):
        return user_path(name)
    stem = name.removesuffix(".yaml").removesuffix(".yml")
    for folder in config_dirs:
        for suffix in _YAML:
            if path_exists(str(file := folder / group / (stem + suffix))):
                return user_path(str(file))
    if name.lower().endswith(_YAML):
        raise InputError(f"{group}={shown(name, 200)}: there is no such file.")
    return None


@contextlib.contextmanager
def _naming_own_files(group: str, config_dirs: Sequence[Path]) -> Iterator[None]:
    """List the user's own files after an unknown name, which may be a slip for one of them."""
    try:
        yield
    except UnknownNameError as error:
        files = (file for x in config_dirs for file in (user_path(str(x)) / group).glob("*"))
        names = ", ".join(sorted(file.stem for file in files if file.suffix in _YAML))
        if not names:
            raise
        raise InputError(f"{error} Your own: {shown(names, 200)}.") from None


def _base_name(values: dict[str, Any], key: str, file: Path) -> str | None:
    if "defaults" in values:
        raise InputError(f"{file}: has a defaults list. Name what it starts from with base: NAME.")
    name = values.pop(key, None)
    if not isinstance(name, str | None):
        raise InputError(f"{file}: {key}={shown(name)} must be a name.")
    return name


def choose_model(name: str, config_dirs: Sequence[Path]) -> ModelChoice:
    file = _user_file("model", name, config_dirs)
    if file is None:
        with _naming_own_files("model", config_dirs):
            return _shipped_or_huggingface(name)
    values = read_yaml(file)
    if "format" in values:
        raise InputError(f"{file}: is a recipe, not a model. Use recipe={shown(name, 200)}.")
    base = _base_name(values, "base", file) or values.get("family")
    if not isinstance(base, str):
        raise InputError(
            f"{file}: needs a line such as base: llama3_8b, naming a preset or family."
        )
    beside = str(file.parent / base)
    is_shipped = base in FAMILIES or base in PRESET_FAMILIES
    source = beside if path_exists(beside) and not is_shipped else base
    with named_in(file):
        chosen = _shipped_or_huggingface(source)
    training = values.pop("training", None) or {}
    fields = {"training": training, "model": {"name": file.stem, **values}}
    return chosen._replace(choice=Choice(fields, file))


def _shipped_or_huggingface(name: str) -> ModelChoice:
    """Find a model by name or path. A known name wins over a folder, which `./name` means."""
    if "/" not in name and not name.lower().endswith(".json"):
        try:
            return ModelChoice(find_model(name), Choice({}))
        except InputError:
            if not path_exists(name):
                raise
    if not path_exists(name):
        raise InputError(
            f"model={shown(name, 200)}: there is no such file or folder. For a model on the "
            "Hugging Face hub, download its config.json and give that path."
        )
    preset, notes = read_huggingface(name)
    return ModelChoice(preset, Choice({}), notes, weights_folder(name))


def choose_gpu(name: str, config_dirs: Sequence[Path]) -> Choice:
    file = _user_file("gpu", name, config_dirs)
    if file is None:
        with _naming_own_files("gpu", config_dirs):
            return Choice({"cluster": shipped_gpu(name)})
    return _own_gpu({"name": file.stem, **read_yaml(file)}, file)


def _own_gpu(values: dict[str, Any], file: Path) -> Choice:
    base = _base_name(values, "base", file)
    own = as_cluster_fields(values)
    if base is None:  # then nothing may be left to another GPU's figures
        try:
            gpu = from_mapping(Gpu, own["gpu"], "gpu")
        except InputError as error:
            raise InputError(f"{file}: {error} A line such as base: h100 fills gaps.") from None
        own["gpu"] = {**vars(gpu), **own["gpu"]}  # optional fields too, such as the host's memory
    with named_in(file):
        return Choice({"cluster": merged(shipped_gpu(base) if base else {}, own)}, file)


def _shipped_cluster(name: str) -> Path:
    return CONF_FOLDER / "cluster" / f"{match_name('cluster', name, shipped_names('cluster'))}.yaml"


def choose_cluster(name: str, config_dirs: Sequence[Path], with_gpu: bool) -> dict[str, Choice]:
    """Return the choice for the group `cluster`, and `with_gpu` also that of its own GPU."""
    file = _user_file("cluster", name, config_dirs)
    if file is None:
        with _naming_own_files("cluster", config_dirs):
            file = _shipped_cluster(name)
    values = read_yaml(file)
    if base := _base_name(values, "base", file):
        with named_in(file):
            values = read_yaml(_shipped_cluster(base)) | values
    gpu_fields = values.pop("gpu") if isinstance(values.get("gpu"), dict) else None
    gpu_name = _base_name(values, "gpu", file)
    site = values.pop("launch", None) or {}
    choices = {"cluster": Choice({"cluster": values, "launch": site}, file)}
    if with_gpu and gpu_fields is not None:
        choices["gpu"] = _own_gpu(gpu_fields, file)
    elif with_gpu and gpu_name:
        beside = str(file.parent / gpu_name)
        is_beside = gpu_name.lower().endswith(_YAML) and path_exists(beside)
        with named_in(file):  # a file in DIR/cluster can name one in DIR/gpu
            folders = [*config_dirs, file.parent.parent]
            choices["gpu"] = choose_gpu(beside if is_beside else gpu_name, folders)
    return choices
