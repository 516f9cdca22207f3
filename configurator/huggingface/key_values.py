"""Writes a decoder as config.json keys: the inverse of reading.py and layer_mix.py."""

import math
from typing import Any

from configurator.fields import value_at
from configurator.huggingface.keys import PLAIN_FIELDS
from configurator.huggingface.model_types import MODEL_TYPES
from configurator.huggingface.weight_map import prediction_depths
from configurator.huggingface.writing import common_values
from configurator.recipes.layers import EXPERTS, GATED_DELTA, WINDOW, layer_kinds, repeated
from configurator.recipes.model import Model

_NULLABLE = ("sliding_window", "q_lora_rank", "moe_latent_size")  # the others are left out
_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")  # rope.py writes them with the scaling


def key_values(model: Model, type_name: str) -> dict[str, Any]:
    """Return the model's value for each of the type's keys, except those of RoPE."""
    known = MODEL_TYPES[type_name].defaults
    values = {key: value_at(model, field) for key, field in PLAIN_FIELDS.items()}
    values |= common_values(model) | _attention_values(model) | _expert_values(model)
    values["num_nextn_predict_layers"] = len(prediction_depths(model))
    values["logits_scaling"] = 1 / model.logit_scale
    if "moe_intermediate_size" in known:
        values["intermediate_size"] = model.ffn
    if model.hybrid_pattern:
        values["hybrid_override_pattern"] = repeated(model.hybrid_pattern, model.layers)
        values["mtp_hybrid_override_pattern"] = model.mtp_pattern
    return {
        key: value
        for key, value in values.items()
        if key in known and key not in _ROPE_KEYS and (value is not None or key in _NULLABLE)
    }


def _attention_values(model: Model) -> dict[str, Any]:
    kinds, queries = layer_kinds(model), model.query_scaling
    window = "chunked_attention" if model.chunked_window else "sliding_attention"
    names: dict[str | None, str] = {WINDOW: window, GATED_DELTA: "linear_attention"}
    mixers = [kind.mixer for kind in kinds]
    values = {
        "layer_types": [names.get(mixer, "full_attention") for mixer in mixers],
        "max_window_layers": mixers.index(WINDOW) if WINDOW in mixers else model.layers,
        "full_attention_interval": model.full_attention_every,
        "no_rope_layers": [int(kind.rope) for kind in kinds],
        "attention_multiplier": model.score_scale,
        "attn_temperature_tuning": queries is not None,
        "attn_scale": queries and queries.beta,
        "floor_scale": queries and queries.positions,
    }
    if latent := model.latent_attention:  # to transformers, head_dim would be the rotated part
        values |= {"head_dim": None, "qk_nope_head_dim": model.head_dim - latent.rope_dim}
    return values


def _expert_values(model: Model) -> dict[str, Any]:
    has_experts = [kind.ffn == EXPERTS for kind in layer_kinds(model)]
    sparse = [index for index, has in enumerate(has_experts) if has]
    router, first = model.router, min(sparse, default=model.layers)
    has_groups = router.top_groups < router.groups
    return {
        # Without experts, the type's own numbers stand, and no layer uses them.
        "num_local_experts": model.experts or None,
        "num_experts_per_tok": model.top_k or None,
        "n_shared_experts": model.shared_expert_ffn // model.active_ffn,
        "n_group": router.groups,
        "topk_group": router.top_groups,
        "topk_method": "group_limited_greedy" if has_groups else "greedy",
        "first_k_dense_replace": first,
        "moe_layer_start_index": first,
        "moe_layer_end_index": max(sparse, default=model.layers - 1),
        "decoder_sparse_step": math.gcd(*(index + 1 for index in sparse)) or 1,
        "moe_layers": sparse,
        "mlp_only_layers": [index for index, has in enumerate(has_experts) if not has],
        "mlp_layer_types": ["sparse" if has else "dense" for has in has_experts],
    }
