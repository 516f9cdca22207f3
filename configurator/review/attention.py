"""The attention and the positions that Megatron builds from its flags."""

from typing import Any

from configurator.megatron import layer_patterns, pairs
from configurator.megatron.architecture_settings import (
    GATED_DELTA_VARIANT,
    INDEXER_SINCE,
    INDEXER_VARIANT,
    LATENT_ROPE,
)
from configurator.megatron.releases import at_least
from configurator.megatron.settings import MODEL, SETTINGS
from configurator.recipes.layers import indexer_letters, shortest_pattern
from configurator.recipes.limits import MAX_LAYERS
from configurator.recipes.sections import GatedDelta, Indexer
from configurator.review.flags import Flags
from configurator.review.layer_lists import (
    LAYERS_WITHOUT_ROPE,
    LINEAR_LAYERS,
    WINDOW_LAYERS,
    frequency_for,
)
from configurator.review.settings import read_config, read_section

VARIANT = "--experimental-attention-variant"
GATED_DELTA_VARIANTS = (GATED_DELTA_VARIANT, "gdn")
INDEXER_BUILT_SINCE = "0.18"  # earlier releases only parse it
_POSITION_FIELDS = [x.field for x in MODEL if x.source is None]


def position_values(flags: Flags) -> dict[str, Any]:
    is_yarn = flags.peek("--position-embedding-type") == "yarn"
    config = dict(read_config(flags, (x for x in _POSITION_FIELDS if is_yarn or "yarn" not in x)))
    first = SETTINGS["yarn_rotary_scaling_factor"].since
    if is_yarn and not at_least(flags.release, first):
        text = f"Megatron-LM builds --position-embedding-type yarn from {first} on: give megatron="
        raise flags.broken(text + first)
    if flags.switch("--use-rotary-position-embeddings"):
        config["position_embedding_type"] = "rope"
    flags.require(
        not flags.switch("--no-position-embedding") or config["position_embedding_type"] == "rope",
        "--no-position-embedding needs --position-embedding-type rope",
    )
    return pairs.position_of(config)


def _latent(flags: Flags, layers: int) -> dict[str, Any]:
    if "--attention-output-gate" in flags:
        raise flags.broken("--multi-latent-attention cannot go with --attention-output-gate")
    config = dict(read_config(flags, (x.field for x in LATENT_ROPE if x.flag_name)))
    config["qk_head_dim"] = flags.count("--qk-head-dim", low=0)
    config["qk_pos_emb_head_dim"] = flags.count(
        "--qk-pos-emb-head-dim", "model.latent_attention.rope_dim"
    )
    frequency_for(flags, LAYERS_WITHOUT_ROPE, layers)  # it is checked, and then ignored
    return {**pairs.latent_attention_of(config), "qkv_bias": False}


def _plain(flags: Flags, layers: int, position: str) -> dict[str, Any]:
    values: dict[str, Any] = {"attention_sinks": flags.peek("--softmax-type") == "learnable"}
    if flags.peek("--softmax-type") in ("learnable", "vanilla"):
        flags.taken.add("--softmax-type")
    if flags.switch("--qk-l2-norm"):  # it wins over --qk-layernorm
        values |= {"qk_norm": True, "qk_norm_kind": "l2"}
    without_rope = frequency_for(flags, LAYERS_WITHOUT_ROPE, layers)
    if without_rope and position == "rope":
        values |= layer_patterns.no_rope_fields(without_rope, layers)
    return values


def _window(flags: Flags, layers: int) -> dict[str, Any]:
    window = pairs.window_of(flags.value("--window-size") or "")
    if not window:
        flags.taken.remove("--window-size")  # carried, with a warning
        return {}
    frequency = frequency_for(flags, WINDOW_LAYERS, layers)
    pattern = layer_patterns.limited_fields(frequency, layers) if frequency else {}
    return {"sliding_window": window, **pattern}


def _gated_delta(flags: Flags, layers: int) -> dict[str, Any]:
    section = read_section(flags, "model.gated_delta", GatedDelta, {})
    if LINEAR_LAYERS not in flags:
        raise flags.broken(f"the gated delta net needs {LINEAR_LAYERS}")
    frequency = frequency_for(flags, LINEAR_LAYERS, layers)
    if section["value_heads"] % section["key_heads"] and not flags.unknown:
        raise flags.broken(
            f"--linear-num-key-heads {section['key_heads']} must divide "
            f"--linear-num-value-heads {section['value_heads']}"
        )
    return {"gated_delta": section, **layer_patterns.limited_fields(frequency or 1, layers)}


def _indexer(flags: Flags, layers: int) -> dict[str, Any]:
    if not at_least(flags.release, since := INDEXER_BUILT_SINCE):
        raise flags.broken(
            f"Megatron-LM builds {VARIANT} dsa from {since} on: give megatron={since}"
        )
    if flags.peek("--dsa-kernel-backend") in ("", "none"):
        flags.notes.append(
            "The figures are for fused sparse attention. Without --dsa-kernel-backend, from "
            f"Megatron-LM {INDEXER_SINCE} on, it scores every pair and needs far more memory."
        )
    if "--multi-latent-attention" not in flags:
        raise flags.broken(f"{VARIANT} dsa needs --multi-latent-attention")
    section = read_section(flags, "model.indexer", Indexer, {})
    if None in section.values():
        raise flags.broken(
            f"{VARIANT} dsa needs --dsa-indexer-n-heads, --dsa-indexer-head-dim and "
            "--dsa-indexer-topk"
        )
    period = flags.count("--dsa-indexer-topk-freq") or 1
    first = max(flags.count("--dsa-indexer-skip-topk-offset", low=0) or 0, 1)
    letters = indexer_letters(first, period, min(layers, MAX_LAYERS))
    pattern = shortest_pattern(letters) if "S" in letters else None
    return {"indexer": {**section, "pattern": pattern}}


def attention_values(flags: Flags, layers: int, position: str) -> dict[str, Any]:
    """Return the fields of a `Model` that say what kind of attention each layer has."""
    is_latent, variant = "--multi-latent-attention" in flags, flags.value(VARIANT)
    return {
        **(_latent(flags, layers) if is_latent else _plain(flags, layers, position)),
        **_window(flags, layers),
        **(_gated_delta(flags, layers) if variant in GATED_DELTA_VARIANTS else {}),
        **(_indexer(flags, layers) if variant == INDEXER_VARIANT else {}),
    }
