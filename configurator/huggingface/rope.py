"""Rotary positions in a config.json, which transformers 4 and 5 spell differently."""

from typing import Any

from configurator.errors import InputError
from configurator.huggingface.keys import Config
from configurator.recipes.yarn import YARN_FIELDS, yarn_attention_factor

_ORIGINAL = "original_max_position_embeddings"
_NESTED_KEYS = ("rope_theta", "partial_rotary_factor", "llama_4_scaling_beta")


def with_rope_parameters(config: Config, keys: Config) -> Config:
    """Return the keys with `rope_parameters` of the full layers, and what that nests beside it."""
    if "rope_theta" not in keys:
        return keys
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    rope = (keys.get("rope_parameters") or {}) if rope is None else rope
    keys = dict(keys)
    if "rope_local_base_freq" in keys:
        nested = config.get("rope_parameters") or {}
        in_window = nested.get("sliding_attention") or {}
        if _kind(in_window) != "default":
            raise InputError("RoPE scaling in the sliding-window layers is not modelled.")
        keys["rope_local_base_freq"] = in_window.get("rope_theta", keys["rope_local_base_freq"])
        rope = {**(nested.get("full_attention") or {}), **rope}
    rope = rope.get("full_attention", rope) or {}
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
    if kind == "llama3" and (rope.get("low_freq_factor"), rope.get("high_freq_factor")) != (1, 4):
        raise InputError("llama3 RoPE scaling is modelled with frequency factors 1 and 4 only.")
    original = rope.get(_ORIGINAL)
    factor = rope.get("factor") or keys["max_position_embeddings"] / original
    scaling = {"kind": kind, "factor": factor, "original_positions": original}
    fields["rope_scaling"] = scaling | (_yarn_fields(rope, factor) if kind == "yarn" else {})
    if "kv_lora_rank" in keys and rope.get("mscale_all_dim"):
        on_queries_and_keys = yarn_attention_factor(factor, rope["mscale_all_dim"], 0)
        fields["attention_scale"] = on_queries_and_keys**2 * head_dim**-0.5
    return fields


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
        return {"query_scaling": {"beta": beta, "positions": positions}}
    if keys.get("attn_temperature_tuning") and keys["attn_scale"]:
        scaling = {"beta": keys["attn_scale"], "positions": keys["floor_scale"]}
        return {"query_scaling": {**scaling, "only_without_rope": True}}
    return {}
