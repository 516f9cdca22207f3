"""A folder of Hugging Face weights, checked against a model without torch."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

from configurator.errors import InputError, shown
from configurator.files.reading import read_json
from configurator.huggingface.equivalence import function_of
from configurator.huggingface.exact_config import edited_config, new_config
from configurator.huggingface.model_types import text_model_in
from configurator.huggingface.reading import read_huggingface
from configurator.huggingface.weight_headers import FETCH, Stored, stored_tensors
from configurator.huggingface.weight_map import (
    Weights,
    prediction_depths,
    prediction_map,
    weight_map,
)
from configurator.huggingface.weight_names import Naming, naming_of, short_name
from configurator.recipes.init_changes import Changes, change_warnings, forbidden_changes
from configurator.recipes.schema import Model

_FLOATS = ("F64", "F32", "F16", "BF16")
_DEQUANTIZE = "Use the unquantized release, or convert them to bf16 first."


class CheckedWeights(NamedTuple):
    stored: dict[str, Stored]  # by `short_name`
    weights: Weights  # without the prediction layers that start afresh
    warnings: list[str]


def check_weights(path: Path, model: Model) -> CheckedWeights:
    """Find each of the model's tensors in the files, or raise InputError with the reason."""
    if not path.exists():
        raise InputError(f"init={path} does not exist. Name a folder with model.safetensors.")
    folder = path if path.is_dir() else path.parent
    naming, changes = _naming_and_changes(folder / "config.json", model)
    stored = {short_name(tensor.name): tensor for tensor in stored_tensors(path, folder)}
    weights = weight_map(model, naming, stored)
    _require_tensors(weights, stored, path)
    warnings = change_warnings(changes)
    warnings += _export_warnings(model, folder / "config.json") if warnings else []
    for depth in prediction_depths(model):
        layer = prediction_map(model, naming, stored, depth)
        if lacking := [x.name for w in layer.values() for x in w.parts if x.name not in stored]:
            warnings.append(
                f"Prediction layer {depth + 1} starts from random weights: {path} has none that "
                f"fit it, such as {lacking[0]}. model.mtp_layers={depth} trains without it."
            )
        else:
            _require_tensors(layer, stored, path)
            weights |= layer
    return CheckedWeights(stored, weights, warnings)


def _export_warnings(model: Model, config: Path) -> list[str]:
    """Warn before the training if no type of transformers has the changed model."""
    try:
        if edited_config(model, read_json(config)).differences:
            new_config(model)
    except InputError as error:
        return [f"configure convert will refuse the trained weights. {error}"]
    return []


def _require_tensors(weights: Weights, stored: Mapping[str, Stored], path: Path) -> None:
    for name, shape in {x.name: x.shape for w in weights.values() for x in w.parts}.items():
        tensor = stored.get(name)
        if tensor is None and f"{name}_blocks" in stored:
            raise InputError(f"{path}: the weights are quantized (MXFP4). {_DEQUANTIZE}")
        if tensor is None:
            raise InputError(f"{path} lacks the tensor {name}, which config.json implies. {FETCH}")
        if tensor.dtype not in _FLOATS:
            raise InputError(
                f"{path}: the weights are quantized ({name} is {shown(tensor.dtype)}). "
                f"{_DEQUANTIZE}"
            )
        if tensor.shape != shape:
            raise InputError(
                f"{tensor.file}: {name} has the shape {tensor.shape}, and config.json "
                f"implies {shape}. Use the config.json that came with these weights."
            )


def check_for_transformers(folder: Path, model: Model) -> None:
    """Raise what the example scripts would raise when they load the folder.

    They load any type of model, and take all but its shapes from the recipe.
    """
    config = folder / "config.json"
    if not config.is_file():
        raise InputError(f"init={folder} has no config.json. Name a Hugging Face model's folder.")
    if not any(folder.glob("pytorch_model*.bin")):  # transformers reads those too
        stored_tensors(folder, folder)
    try:
        theirs = read_huggingface(str(config))[0].model
    except InputError:  # a type that only transformers knows
        return
    stored = _sizes_of(theirs)
    if model.layers < theirs.layers:  # the layers beyond the recipe's are left unread
        del stored["layers"]
    _refuse(_changes(stored, _sizes_of(model)), config)


def check_for_bridge(folder: Path, model: Model) -> list[str]:
    """Return the warnings about a folder that Bridge reads by itself, or raise why it cannot."""
    stored_tensors(folder, folder)
    config = folder / "config.json"
    return change_warnings(_allowed_changes(read_huggingface(str(config))[0].model, model, config))


def _allowed_changes(theirs: Model, model: Model, config: Path) -> Changes:
    changes = _changes(function_of(theirs), function_of(model))
    _refuse(forbidden_changes(changes, model), config)
    return changes


def _sizes_of(model: Model) -> dict[str, int]:
    """Return the fields that decide which tensors there are, and their shapes."""
    names = ["layers", "hidden", "heads", "kv_heads", "head_dim", "vocab", "experts"]
    if model.position == "learned":
        names.append("max_positions")
    width = {"expert_ffn" if model.experts else "ffn": model.active_ffn}
    return {name: getattr(model, name) for name in names} | width


def _naming_and_changes(path: Path, model: Model) -> tuple[Naming, Changes]:
    """Return how the weights beside a config.json are named, and what `model` changes of theirs."""
    if not path.is_file():
        raise InputError(f"{path} is missing. Put the model's config.json beside its weights.")
    config, theirs = read_json(path), read_huggingface(str(path))[0].model
    try:
        naming = naming_of(config)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    for part in (config, text_model_in(config).config):
        if scheme := part.get("quantization_config"):
            method = scheme.get("quant_method", scheme) if isinstance(scheme, dict) else scheme
            raise InputError(f"{path}: the weights are quantized ({shown(method)}). {_DEQUANTIZE}")
    return naming, _allowed_changes(theirs, model, path)


def _changes(theirs: dict[str, Any], ours: dict[str, Any], prefix: str = "") -> Changes:
    changes: dict[str, tuple[object, object]] = {}
    for name, value in theirs.items():
        own = ours.get(name, value)
        if is_dataclass(own) and is_dataclass(value):
            changes |= _changes(vars(value), vars(own), f"{prefix}{name}.")
        elif own != value:
            changes[prefix + name] = value, own
    return changes


def _refuse(changes: Changes, config: Path) -> None:
    for field, (stored, own) in changes.items():
        raise InputError(
            f"model.{field}={shown(own)} differs from {shown(stored)} in {config}. "
            f"Plan with model={config.parent} to start from these weights."
        )
