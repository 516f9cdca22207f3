"""A folder of Hugging Face weights, checked against a model without torch."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from configurator.errors import InputError, shown
from configurator.files.checkpoint_folders import FREE_MODEL_FIELDS
from configurator.files.reading import read_json, read_text
from configurator.huggingface.reading import read_huggingface
from configurator.recipes.schema import Model

Shape = tuple[int, ...]

_MODEL_TYPES = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
_FETCH = "Download the weights again."
_MAX_INDEX_BYTES = 100 * 2**20  # safetensors' own limit on a header


class Stored(NamedTuple):
    file: Path
    name: str
    shape: Shape


def check_weights(path: Path, model: Model) -> dict[str, Stored]:
    """Where each tensor lies, by its name less the leading "model." or "transformer."."""
    if not path.exists():
        raise InputError(f"init={path} does not exist. Name a folder with model.safetensors.")
    folder = path if path.is_dir() else path.parent
    _check_config(folder / "config.json", model)
    stored = {}
    for file in _weight_files(path, folder):
        for name, shape in _read_header(file).items():
            short = name.removeprefix("model.").removeprefix("transformer.")
            stored[short] = Stored(file, name, shape)
    if model.tied and "lm_head.weight" in stored:  # either of two tied tensors may be the one kept
        embedding = "wte.weight" if model.position == "learned" else "embed_tokens.weight"
        stored.setdefault(embedding, stored["lm_head.weight"])
    for name, shape in _expected_shapes(model).items():
        if name not in stored:
            raise InputError(f"{path} lacks the tensor {name}, which config.json implies. {_FETCH}")
        if stored[name].shape != shape:
            raise InputError(
                f"{stored[name].file}: {name} has the shape {stored[name].shape}, and config.json "
                f"implies {shape}. Use the config.json that came with these weights."
            )
    return stored


def check_for_transformers(folder: Path, model: Model) -> None:
    """Raise what the example scripts would raise when they load the folder.

    They load any type of model, and take all but its shapes from the recipe.
    """
    config = folder / "config.json"
    if not config.is_file():
        raise InputError(f"init={folder} has no config.json. Name a Hugging Face model's folder.")
    if not any(folder.glob("pytorch_model*.bin")):  # transformers reads those too
        for file in _weight_files(folder, folder):
            _read_header(file)
    try:
        theirs = read_huggingface(str(config))[0].model
    except InputError:  # a type that only transformers knows
        return
    stored = _sizes_of(theirs)
    if model.layers < theirs.layers:  # the layers beyond the recipe's are left unread
        del stored["layers"]
    _require_equal(_sizes_of(model), stored, config)


def _sizes_of(model: Model) -> dict[str, int]:
    """Return the fields that decide which tensors there are, and their shapes."""
    names = ["layers", "hidden", "heads", "kv_heads", "head_dim", "vocab", "experts"]
    if model.position == "learned":
        names.append("max_positions")
    width = {"expert_ffn" if model.experts else "ffn": model.active_ffn}
    return {name: getattr(model, name) for name in names} | width


def _check_config(path: Path, model: Model) -> None:
    if not path.is_file():
        raise InputError(f"{path} is missing. Put the model's config.json beside its weights.")
    config = read_json(path)
    if config.get("model_type") not in _MODEL_TYPES:
        raise InputError(
            f"{path}: weights of model_type {shown(config.get('model_type'))} cannot be loaded. "
            f"These can: {', '.join(_MODEL_TYPES)}."
        )
    if config.get("quantization_config"):
        raise InputError(f"{path}: the weights are quantized. Use the unquantized release.")
    theirs = read_huggingface(str(path))[0].model
    _require_equal(_function_of(model), _function_of(theirs), path)


def _require_equal(ours: dict[str, Any], theirs: dict[str, Any], config: Path) -> None:
    for name, value in theirs.items():
        if ours.get(name, value) != value:
            raise InputError(
                f"model.{name}={shown(ours[name])} differs from {shown(value)} in {config}. "
                f"Plan with model={config.parent} to start from these weights."
            )


def _function_of(model: Model) -> dict[str, Any]:
    """The fields that change what a dense decoder computes."""
    unused = {*FREE_MODEL_FIELDS, "relative_buckets", "relative_max_distance", "normalize_top_k"}
    if model.position != "rope":
        unused |= {"rope_theta", "rope_theta_in_window", "rope_fraction", "rope_scaling"}
    elif not model.rope_scaling or model.rope_scaling.kind in ("llama3", "linear"):
        unused.add("max_positions")  # the other kinds of scaling read it
    values = {f.name: getattr(model, f.name) for f in fields(model) if f.name not in unused}
    return values | {"attention_scale": model.attention_scale or model.head_dim**-0.5}


def _weight_files(path: Path, folder: Path) -> list[Path]:
    index, whole = folder / "model.safetensors.index.json", folder / "model.safetensors"
    if path.is_dir() and whole.exists():
        return [whole]
    if index.exists() and (path.is_dir() or path.suffix == ".safetensors"):
        try:
            names = json.loads(read_text(index, _MAX_INDEX_BYTES))["weight_map"].values()
            shards = sorted({folder / name for name in names})
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f"{index} holds no weight_map that can be read. {_FETCH}") from None
        if path.is_dir() or path in shards:
            return shards
    if path.suffix == ".safetensors" and path.is_file():
        return [path]
    pickles = (".bin", ".pt", ".pth")
    if any(file.suffix in pickles for file in (folder.iterdir() if path.is_dir() else [path])):
        raise InputError(
            f"{path} has only pickled weights, and loading a pickle can run code. Download "
            "model.safetensors, or write it with transformers' save_pretrained."
        )
    raise InputError(f"{path} has no weights. Name a folder with model.safetensors or its shards.")


def _read_header(file: Path) -> dict[str, Shape]:
    try:
        size = file.stat().st_size
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length) if length < _MAX_INDEX_BYTES else b"")
        tensors = {name: entry for name, entry in header.items() if name != "__metadata__"}
        needed = 8 + length + max(entry["data_offsets"][1] for entry in tensors.values())
        shapes = {name: tuple(entry["shape"]) for name, entry in tensors.items()}
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}. {_FETCH}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(
            f"{file} is truncated or no safetensors file; perhaps a Git LFS pointer. {_FETCH}"
        ) from None
    if size != needed:
        fault = "truncated" if size < needed else "damaged"
        raise InputError(f"{file} is {fault}: it has {size:,} bytes, not {needed:,}. {_FETCH}")
    return shapes


def _expected_shapes(model: Model) -> dict[str, Shape]:
    hidden, ffn = model.hidden, model.ffn
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    block: dict[str, Shape] = {}
    shapes: dict[str, Shape] = {} if model.tied else {"lm_head.weight": (model.vocab, hidden)}
    if model.position == "learned":
        layers = "h"
        shapes |= {"wte.weight": (model.vocab, hidden), "wpe.weight": (model.max_positions, hidden)}
        shapes |= {"ln_f.weight": (hidden,), "ln_f.bias": (hidden,)}
        for name, shape in {
            "ln_1": (hidden,),
            "ln_2": (hidden,),
            "attn.c_attn": (hidden, 3 * hidden),
            "attn.c_proj": (hidden, hidden),
            "mlp.c_fc": (hidden, ffn),
            "mlp.c_proj": (ffn, hidden),
        }.items():
            block |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    else:
        layers = "layers"
        shapes |= {"embed_tokens.weight": (model.vocab, hidden), "norm.weight": (hidden,)}
        for name, shape, biased in (
            ("input_layernorm", (hidden,), False),
            ("post_attention_layernorm", (hidden,), False),
            ("self_attn.q_proj", (queries, hidden), model.qkv_bias),
            ("self_attn.k_proj", (keys, hidden), model.qkv_bias),
            ("self_attn.v_proj", (keys, hidden), model.qkv_bias),
            ("self_attn.o_proj", (hidden, queries), model.attention_out_bias),
            ("mlp.gate_proj", (ffn, hidden), model.ffn_bias),
            ("mlp.up_proj", (ffn, hidden), model.ffn_bias),
            ("mlp.down_proj", (hidden, ffn), model.ffn_bias),
        ):
            block |= {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if biased else {})
        if model.qk_norm:
            block |= {f"self_attn.{x}_norm.weight": (model.head_dim,) for x in "qk"}
    for layer in range(model.layers):
        shapes |= {f"{layers}.{layer}.{name}": shape for name, shape in block.items()}
    return shapes
