"""Reads the kind of each layer from a config.json: from its lists, or its periodic rules."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from configurator.errors import InputError, shown
from configurator.fields import checked_as
from configurator.huggingface.keys import Config
from configurator.recipes.layers import (
    attention_fields,
    ffn_fields,
    indexer_letters,
    rope_pattern,
    shortest_pattern,
)
from configurator.recipes.model import HybridPattern

T = TypeVar("T")

_FULL = dict.fromkeys(("full_attention", "attention"), True)
_RECURRENT = ("linear_attention", "mamba")  # the newer and the older name
_INDEXED = dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), True)
_HYBRID_LETTERS = {
    **dict.fromkeys(_RECURRENT, "M"),
    **dict.fromkeys(_FULL, "*"),
    **{"mlp": "-", "moe": "E"},
}
_INDEXER_LETTERS = {"full": "F", "shared": "S"}
EXPERT_FIELDS = (
    *("experts", "top_k", "expert_ffn", "expert_latent", "normalize_top_k", "router"),
    *("shared_expert_ffn", "shared_expert_gate"),
)


def with_layer_mix(keys: Config, fields: Config) -> dict[str, Any]:
    """Return the model fields with layer patterns added, and unused sections removed."""
    if "hybrid_override_pattern" in keys:
        return _with_hybrid_pattern(keys, fields)
    placed = _with_experts(keys, _with_mixers(keys, fields))
    if "indexer" in fields:
        placed["indexer"] = {**fields["indexer"], "pattern": _indexer_pattern(keys, fields)}
    if pattern := rope_pattern(_has_rope(keys, fields["layers"])):
        placed["rope_pattern"] = pattern
    return placed


def _without(fields: Config, *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _listed(keys: Config, key: str, meanings: Mapping[Any, T], layers: int | None) -> list[T]:
    """Return what a list says of each layer, or nothing if the file has no such list."""
    entries = keys.get(key) or []
    if not isinstance(entries, list):
        raise InputError(f"{key}={shown(entries)} must be a list with an entry for each layer.")
    for entry in entries:
        if entry not in meanings:
            raise InputError(
                f"{key} has {shown(entry)} layers, which are not modelled in this type."
            )
    if entries and layers not in (None, len(entries)):
        raise InputError(f"{key} has {len(entries)} entries, but there are {layers} layers.")
    return [meanings[entry] for entry in entries]


def _ends_of_periods(keys: Config, key: str, layers: int) -> list[bool]:
    """Return, for each layer, whether it is the last of a period of as many as the key says."""
    period = keys.get(key, 1)
    if not period or period < 0:
        raise InputError(f"{key}={shown(period)} must be 1 or more.")
    return [number % period == 0 for number in range(1, layers + 1)]


def _has_rope(keys: Config, layers: int) -> list[bool]:
    if "no_rope_layers" not in keys:
        return [True] * layers
    # In spite of its name, the list has a 1 for RoPE. transformers lets it be too long.
    listed = _listed(keys, "no_rope_layers", {0: False, 1: True}, None)[:layers]
    if 0 < len(listed) < layers:
        raise InputError(
            f"no_rope_layers has {len(listed)} entries, but there are {layers} layers."
        )
    return listed or [not x for x in _ends_of_periods(keys, "no_rope_layer_interval", layers)]


def _with_mixers(keys: Config, fields: Config) -> dict[str, Any]:
    """Place the windows or the gated delta nets."""
    is_full = _has_full_attention(keys, fields)
    if "gated_delta" not in fields:
        window = keys.get("sliding_window") if keys.get("use_sliding_window", True) else None
        fields = {**fields, "sliding_window": window}
        is_full = is_full if window else [True]
    if all(is_full):
        return _without(fields, "gated_delta", "sliding_window", "chunked_window")
    return {**fields, **attention_fields(is_full)}


def _has_full_attention(keys: Config, fields: Config) -> Sequence[bool]:
    layers, is_chunked = fields["layers"], "chunked_window" in fields
    limited = ("chunked_attention",) if is_chunked else ("sliding_attention",)
    kinds = _FULL | dict.fromkeys(_RECURRENT if "gated_delta" in fields else limited, False)
    if listed := _listed(keys, "layer_types", _INDEXED if "indexer" in fields else kinds, layers):
        return listed
    for key in ("full_attention_interval", "sliding_window_pattern"):
        if key in keys:
            return _ends_of_periods(keys, key, layers)
    if "no_rope_layers" in keys:  # Llama 4 limits the layers with RoPE, and SmolLM3 the others
        return [has_rope != is_chunked for has_rope in _has_rope(keys, layers)]
    depth = keys.get("max_window_layers") or 0
    if "shared_expert_intermediate_size" in keys:  # Qwen2 MoE alternates, up to that depth
        return [index % 2 == 1 or index >= depth for index in range(layers)]
    return [index < depth for index in range(layers)]


def _with_experts(keys: Config, fields: Config) -> dict[str, Any]:
    has_experts = _has_experts(keys, fields["layers"]) if fields.get("experts") else []
    if not any(has_experts):
        return _without(fields, *EXPERT_FIELDS)
    return {**fields, **ffn_fields(has_experts)}


def _has_experts(keys: Config, layers: int) -> list[bool]:
    if listed := _listed(keys, "mlp_layer_types", {"dense": False, "sparse": True}, layers):
        return listed
    if keys.get("moe_layers") is not None:
        return [index in keys["moe_layers"] for index in range(layers)]
    first = keys.get("first_k_dense_replace") or keys.get("moe_layer_start_index") or 0
    last = keys.get("moe_layer_end_index", -1)
    span = range(first, layers if last == -1 else last + 1)
    dense = keys.get("mlp_only_layers") or ()
    in_step = _ends_of_periods(keys, "decoder_sparse_step", layers)
    return [in_step[index] and index in span and index not in dense for index in range(layers)]


def _indexer_pattern(keys: Config, fields: Config) -> str | None:
    layers = fields["layers"]
    if letters := _listed(keys, "indexer_types", _INDEXER_LETTERS, layers):
        pattern = "".join(letters)
    elif isinstance(keys.get("index_topk_pattern"), str):
        pattern = keys["index_topk_pattern"][:layers]
        if len(pattern) < layers:
            raise InputError(f"index_topk_pattern needs a letter for each of the {layers} layers.")
    elif letters := _listed(keys, "index_topk_pattern", _INDEXER_LETTERS, layers):
        pattern = "".join(letters)
    else:
        period = max(keys.get("index_topk_freq", 1), 1)
        pattern = indexer_letters(keys.get("index_skip_topk_offset", 0), period, layers)
    return shortest_pattern(pattern) if pattern.strip("F") else None


def _with_hybrid_pattern(keys: Config, fields: Config) -> dict[str, Any]:
    listed = "".join(_listed(keys, "layer_types", _HYBRID_LETTERS, None))
    name = "layers_block_type" if listed else "hybrid_override_pattern"
    letters = checked_as(name, listed or keys[name], HybridPattern)
    placed = {**fields, "layers": len(letters), "hybrid_pattern": shortest_pattern(letters)}
    if fields.get("mtp_layers"):
        listed = "".join(_listed(keys, "mtp_layers_block_type", _HYBRID_LETTERS, None))
        # In transformers, the older key wins over a list that is the default.
        placed["mtp_pattern"] = (
            keys["mtp_hybrid_override_pattern"] if listed in ("", "*E") else listed
        )
        letters += placed["mtp_pattern"]
    placed["shared_expert_ffn"] = fields["shared_expert_ffn"] or fields["ffn"]  # as transformers
    unused = {"M": ("mamba",), "E": EXPERT_FIELDS}
    return _without(placed, *(x for kind in unused if kind not in letters for x in unused[kind]))
