"""Rotary positions in a config.json, which transformers 4 and 5 spell differently."""

from typing import Any

from configurator.errors import InputError
from configurator.fields import stored_fields
from configurator.huggingface.keys import Config
from configurator.recipes.schema import Model, RopeScaling
from configurator.recipes.yarn import (
    YARN_FIELDS,
    latent_mscales,
    yarn_attention_factor,
    yarn_softmax_factor,
)

LLAMA3_FIELDS = ("low_freq_factor", "high_freq_factor")  # of a `RopeScaling`
_ORIGINAL = "original_max_position_embeddings"
_PLAIN = {"rope_type": "default"}
_NESTED_KEYS = ("rope_theta", "partial_rotary_factor", "llama_4_scaling_beta")


def with_rope_parameters(config: Config, keys: Config) -> Config:
    """Return the keys with the RoPE settings gathered into transformers 5's `rope_parameters`."""
    if "rope_theta" not in keys:
        return keys
    keys = dict(keys)
    parameters: Any = config.get("rope_parameters")
    if parameters is None:
        parameters = keys.get("rope_parameters") or {}
    scaling = config.get("rope_scaling") or {}
    rope: Any = scaling or parameters
    if "rope_local_base_freq" in keys:  # such types have parameters for each kind of layer
        in_window = parameters.get("sliding_attention") or {}
        if _kind(in_window) != "default":
            raise InputError("RoPE scaling in the sliding-window layers is not modelled.")
        keys["rope_local_base_freq"] = in_window.get("rope_theta", keys["rope_local_base_freq"])
        rope = {**(parameters.get("full_attention") or _PLAIN), **scaling}
    rope = rope.get("full_attention", rope)
    if _ORIGINAL in config:
        rope = {_ORIGINAL: config[_ORIGINAL], **rope}
    keys |= {key: rope[key] for key in _NESTED_KEYS if key in rope and key in keys}
    if keys.get("rotary_dim") and keys["partial_rotary_factor"] is None:
        keys["partial_rotary_factor"] = keys["rotary_dim"] / keys["head_dim"]
    return {**keys, "rope_parameters": rope}


def rope_fields(keys: Config, head_dim: int) -> dict[str, Any]:
    """Return the fields that make RoPE, and attention with it, fit longer sequences."""
    rope = keys.get("rope_parameters", {})
    fields = _query_scaling(keys, rope)
    kind = _kind(rope)
    if kind in ("default", "mrope"):  # on text alone, multimodal RoPE is plain RoPE
        return fields
    original = rope.get(_ORIGINAL)
    factor = rope.get("factor") or keys["max_position_embeddings"] / original
    scaling = {"kind": kind, "factor": factor, "original_positions": original}
    if kind == "llama3":
        scaling |= {name: rope.get(name) for name in LLAMA3_FIELDS}
    fields["rope_scaling"] = scaling | (_yarn_fields(rope, factor) if kind == "yarn" else {})
    if "kv_lora_rank" in keys and rope.get("mscale_all_dim"):
        on_scores = yarn_softmax_factor(factor, rope["mscale_all_dim"])
        fields["attention_scale"] = on_scores * head_dim**-0.5
    return fields


def unread_rope_keys(config: Config, keys: Config) -> list[str]:
    """Return the RoPE keys that transformers ignores, in types with RoPE by layer kind."""
    if "rope_local_base_freq" not in keys:
        return []
    parameters, scaling = config.get("rope_parameters"), config.get("rope_scaling") or {}
    is_unread = {
        "rope_parameters without a section full_attention": parameters
        and "full_attention" not in parameters,
        "rope_scaling with type in place of rope_type": "type" in scaling
        and "rope_type" not in scaling,
    }
    return [words for words, holds in is_unread.items() if holds]


def _kind(rope: Config) -> Any:
    return rope.get("rope_type", rope.get("type", "default"))


def _yarn_fields(rope: Config, factor: float) -> dict[str, Any]:
    fields = {x: rope[x] for x in YARN_FIELDS if rope.get(x) is not None}
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        of_scales = yarn_attention_factor(factor, rope["mscale"], rope["mscale_all_dim"])
        fields.setdefault("attention_factor", of_scales)
    return fields


def _query_scaling(keys: Config, rope: Config) -> dict[str, Any]:
    if beta := keys.get("llama_4_scaling_beta"):
        positions = rope.get(_ORIGINAL, keys["max_position_embeddings"])
    elif beta := keys.get("attn_temperature_tuning") and keys["attn_scale"]:
        positions = keys["floor_scale"]
    else:
        return {}
    scaling = {"beta": beta, "positions": positions, "only_without_rope": "floor_scale" in keys}
    return {"query_scaling": scaling}


def scaling_keys(scaling: RopeScaling, max_positions: int) -> dict[str, Any]:
    """Return a scaling as the value of `rope_scaling`."""
    keys: dict[str, Any] = {"rope_type": scaling.kind, "factor": scaling.factor}
    if scaling.kind == "llama3":
        keys |= {name: getattr(scaling, name) for name in LLAMA3_FIELDS}
    if scaling.kind in ("llama3", "yarn"):
        keys[_ORIGINAL] = scaling.original_positions or max_positions
    if scaling.kind == "yarn":
        keys |= {name: x for name, x in stored_fields(scaling).items() if name in YARN_FIELDS}
    return keys


def rope_keys(model: Model, defaults: Config, file: Config) -> dict[str, Any]:
    """Return the model's RoPE in the keys of transformers 4, which 5 and the servers also read.

    `defaults` are the type's keys. Multimodal RoPE keys are kept from `file`.
    """
    former = file.get("rope_scaling") or file.get("rope_parameters") or {}
    rope = {key: value for key, value in former.items() if key.startswith("mrope_")}
    if scaling := model.rope_scaling:
        rope |= scaling_keys(scaling, model.max_positions)
        if model.latent_attention and scaling.kind == "yarn":
            rope = _with_mscales(rope, model, scaling)
    if "llama_4_scaling_beta" in defaults:
        queries = model.query_scaling
        rope.setdefault(_ORIGINAL, queries.positions if queries else model.max_positions)
        rope["llama_4_scaling_beta"] = queries.beta if queries else 0.0
    if rope or "rope_parameters" in defaults:  # or the type's own scaling would stand
        rope = _PLAIN | rope
    keys = {"rope_theta": model.rope_theta, "rope_scaling": rope or None}
    if _ORIGINAL in file and _ORIGINAL in rope:  # transformers 5 would take the outer one
        keys[_ORIGINAL] = rope[_ORIGINAL]
    if "partial_rotary_factor" in defaults:
        keys["partial_rotary_factor"] = model.rope_fraction
    return keys


def _with_mscales(rope: Config, model: Model, scaling: RopeScaling) -> dict[str, Any]:
    """Return YaRN's keys as DeepSeek's own code and vLLM read them for latent attention."""
    on_scores = model.attention_scale * model.head_dim**0.5 if model.attention_scale else 1
    mscale, all_dim = latent_mscales(scaling.factor, scaling.attention_factor, on_scores)
    keys = {**rope, "type": "yarn", "mscale": mscale, "mscale_all_dim": all_dim}
    if mscale and all_dim:  # only then does transformers derive the factor from them
        keys.pop("attention_factor", None)
    return keys
