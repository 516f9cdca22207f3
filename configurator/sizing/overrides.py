"""Changes fields of a model, along with the fields that depend on them."""

import math
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from configurator.errors import InputError
from configurator.fields import as_plain, checked, field_types, merged, patched
from configurator.recipes.layers import DENSE, layer_kinds
from configurator.recipes.schema import Model
from configurator.recipes.yarn import latent_mscales, yarn_softmax_factor

DEFAULT_TOP_K = 2
FFN_PLACEMENT = {"dense_layers", "ffn_pattern", "hybrid_pattern"}  # which layers have experts

Fields = Mapping[str, Any]

# Turning a field off returns those that only qualify it to their defaults.
_QUALIFIERS = {
    "experts": "top_k expert_ffn shared_expert_ffn dense_layers ffn_pattern router expert_latent",
    "gated": "glu_clamp glu_offset",
    "gated_delta": "attention_pattern",
    "hybrid_pattern": "mamba mtp_pattern",
    "latent_attention": "indexer attention_scale",
    "mtp_layers": "mtp_pattern mtp_shared",
    "qk_norm": "qk_norm_kind",
    "sliding_window": "chunked_window attention_pattern",
}


def check_fields(section: str, changes: Fields, cls: Any) -> None:
    """Refuse bad values for a section's fields, before any arithmetic is done with them."""
    for name, value in changes.items():
        if not (expected := field_types(cls).get(name)):
            continue  # `patched` says what was meant
        if not isinstance(value, Mapping):
            checked(f"{section}.{name}", value, expected)
        elif is_dataclass(expected.kind):
            check_fields(f"{section}.{name}", value, expected.kind)


def with_overrides(model: Model, changes: Fields) -> Model:
    """Return the model with `changes`, and with dependent fields adjusted to match."""
    check_fields("model", changes, Model)
    changes = {name: as_plain(value) for name, value in changes.items()}
    if model.hybrid_pattern or changes.get("hybrid_pattern"):
        changes = {**_hybrid_following(model, changes), **changes}
    following = _attention_following(model, changes) | _experts_following(model, changes)
    if model.decoder_layers == model.layers:
        following["decoder_layers"] = changes.get("layers", model.layers)
    if changes.get("vocab", model.vocab) != model.vocab:
        following["padded_vocab"] = None
    if "dropout" in changes:
        following["attention_dropout"] = None
    if changes.get("mtp_layers") == 1:
        following["mtp_shared"] = False
    for name, qualifiers in _QUALIFIERS.items():
        if getattr(model, name) and not changes.get(name, True):
            following |= {x: as_plain(getattr(Model, x)) for x in qualifiers.split()}
    return patched(model, merged(following, changes), "model")


def _attention_following(model: Model, changes: Fields) -> dict[str, Any]:
    hidden, heads = changes.get("hidden", model.hidden), changes.get("heads", model.heads)
    following: dict[str, Any] = {}
    if changes.get("latent_attention", model.latent_attention):
        following["kv_heads"] = heads
    elif heads != model.heads:
        ungrouped = model.kv_heads == model.heads
        following["kv_heads"] = heads if ungrouped else math.gcd(heads, model.kv_heads)
    if model.latent_attention:
        if changes.keys() & {"head_dim", "rope_scaling"}:
            following["attention_scale"] = _latent_scale(model, changes)
    elif model.heads * model.head_dim == model.hidden and "head_dim" not in changes:
        if hidden % heads:
            raise InputError(
                f"model.hidden={hidden} is not a multiple of model.heads={heads}. "
                "Change one of them, or set model.head_dim."
            )
        following["head_dim"] = hidden // heads
    if changes.get("attention_pattern"):
        following["full_attention_every"] = None
    if changes.get("full_attention_every"):
        following["attention_pattern"] = None
    return following


def _latent_scale(model: Model, changes: Fields) -> float | None:
    """Return the scale on the scores, which holds the size of a head and YaRN's factor."""
    old, new = model.rope_scaling, changes.get("rope_scaling", {})
    if not model.attention_scale:
        return None
    factor = model.attention_scale * math.sqrt(model.head_dim)
    if old and old.kind == "yarn" and new != {}:
        if not new or new.get("kind", old.kind) != old.kind:
            return None
        mscale_all_dim = latent_mscales(old.factor, old.attention_factor, factor)[1]
        factor = yarn_softmax_factor(new.get("factor", old.factor), mscale_all_dim)
    return float(factor * changes.get("head_dim", model.head_dim) ** -0.5)


def _experts_following(model: Model, changes: Fields) -> dict[str, Any]:
    experts = changes.get("experts", model.experts)
    if not experts:
        return {}
    if not model.experts:
        return {"top_k": min(DEFAULT_TOP_K, experts)}
    following: dict[str, Any] = {"router": _groups_following(model, changes)}
    if "ffn" in changes and not (changes.keys() & FFN_PLACEMENT or _has_dense_layer(model)):
        following["expert_ffn"] = None  # every layer has experts, so theirs is the FFN meant
    if changes.get("expert_ffn") and model.dense_layers:
        following["shared_expert_ffn"] = shared_ffn_beside(model, changes["expert_ffn"])
    if changes.get("ffn_pattern"):
        following["dense_layers"] = 0
    elif changes.get("layers", model.layers) < model.layers:
        following["dense_layers"] = min(model.dense_layers, changes["layers"] - 1)
    return following


def _has_dense_layer(model: Model) -> bool:
    return any(kind.ffn == DENSE for kind in layer_kinds(model))


def shared_ffn_beside(model: Model, expert_ffn: int) -> int:
    """Return the shared experts' width at a new `expert_ffn`, keeping their count if whole."""
    count, rest = divmod(model.shared_expert_ffn, model.active_ffn)
    return model.shared_expert_ffn if rest else count * expert_ffn


def _groups_following(model: Model, changes: Fields) -> dict[str, Any]:
    """Return the router's group fields after `changes`, reset if they no longer fit."""
    router, typed = model.router, changes.get("router", {})
    if "groups" in typed:
        return {"top_groups": -(-router.top_groups * typed["groups"] // router.groups)}
    if "top_groups" in typed or not changes.keys() & {"experts", "top_k"}:
        return {}
    each, rest = divmod(changes.get("experts", model.experts), router.groups)
    top_k = changes.get("top_k", model.top_k)
    has_room = each >= (router.best_per_group or 1) and top_k <= each * router.top_groups
    if has_room and not rest and top_k >= router.top_groups:
        return {}
    return {"groups": 1, "top_groups": 1, "best_per_group": None}


def _hybrid_following(model: Model, changes: Fields) -> dict[str, Any]:
    """Return the patterns that other fields call for, and the fields that a pattern calls for."""
    pattern = changes.get("hybrid_pattern", model.hybrid_pattern)
    if not pattern:
        return {}
    mtp_layers = changes.get("mtp_layers", model.mtp_layers)
    mtp_pattern = changes.get("mtp_pattern", model.mtp_pattern) if mtp_layers else None
    following: dict[str, Any] = {}
    if "hybrid_pattern" in changes:
        following["layers"] = len(pattern)
    elif bool(changes.get("experts", model.experts)) != bool(model.experts):
        pattern = pattern.replace(*("E-" if model.experts else "-E"))
    if mtp_layers and "mtp_pattern" not in changes:
        mtp_pattern = mtp_pattern or ("*E" if "E" in pattern else "*-")
        if pattern != model.hybrid_pattern and "E" not in pattern:
            mtp_pattern = mtp_pattern.replace("E", "-")
    letters = pattern + (mtp_pattern or "")
    if pattern != model.hybrid_pattern and "M" not in letters:
        following["mamba"] = None
    if pattern != model.hybrid_pattern and "E" not in letters:
        following["experts"] = 0
    return following | {"hybrid_pattern": pattern, "mtp_pattern": mtp_pattern}
