"""What megatron-core cannot express about a model, and what else Megatron-LM's flags cannot."""

import dataclasses
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from configurator.errors import shown
from configurator.megatron import architecture_support as recent
from configurator.megatron.architecture_support import model_at_length, present
from configurator.megatron.pairs import (
    LLAMA3_FACTOR,
    LLAMA3_POSITIONS,
    YARN_POSITIONS,
    can_scale_rope,
)
from configurator.megatron.releases import at_least, releases_from, series
from configurator.megatron.settings import SETTINGS
from configurator.recipes.schema import Model, Recipe, RopeScaling

# Fields that a function of the table reads, or that are judged below.
_WITHOUT_OWN_ROW = (
    *("architecture", "decoder_layers", "padded_vocab", "gated", "norm_placement", "rope_scaling"),
    *("attention_out_bias", "output_bias", "sliding_window", "full_attention_every", "token_types"),
    *("scaled_embeddings", "attention_dropout", "experts", "expert_ffn", "shared_expert_ffn"),
    *("shared_expert_gate", "normalize_top_k"),
    *("relative_buckets", "relative_max_distance", "sentence_head"),  # our trainer passes them on
    *("dense_layers", "ffn_pattern", "attention_pattern", "rope_pattern", "hybrid_pattern"),
    *("mtp_pattern", "indexer", "mamba", "gated_delta", "attention_sinks", "router"),
    "qk_norm_kind",
)
_DESCRIPTIONS = {
    "attention_softcap": "soft-capping of attention scores or logits",
    "logit_softcap": "soft-capping of attention scores or logits",
    "rope_theta_in_window": "a RoPE base of its own for windowed layers",
    "chunked_window": "attention in chunks that are shorter than seq",
    "query_scaling": "queries that grow with their position within seq",
    "qkv_clip": "clipped queries, keys and values",
    **dict.fromkeys(
        ("embedding_scale", "residual_scale", "logit_scale"),
        "factors on the embeddings, the residuals or the logits",
    ),
}
_USUAL_SCALE = "attention scores scaled by 1 / sqrt(head_dim)"
_SCALING_SETTINGS = {
    "llama3": "rope_scaling_factor",
    "linear": "seq_len_interpolation_factor",
    "yarn": "yarn_rotary_scaling_factor",
}


def _without_setting(model: Model, *, by_flags: bool) -> Iterator[str]:
    """Yield each field that is off its default and has no row for this engine in the table."""
    keys = {setting.source for setting in SETTINGS.values() if by_flags or setting.sections}
    for field in dataclasses.fields(model):
        is_set = field.default not in (dataclasses.MISSING, getattr(model, field.name))
        if is_set and f"model.{field.name}" not in keys and field.name not in _WITHOUT_OWN_ROW:
            yield _DESCRIPTIONS.get(field.name, f"model.{field.name}")


def _lacking(model: Model, *, by_flags: bool) -> list[str]:
    decoder = model.architecture == "decoder"
    rope_settings = (model.rope_theta, model.rope_scaling) != (10000, None)
    lacking = {
        "norms both before and after each sublayer": model.norm_placement == "both",
        "biases on some linear layers but not on others, beyond QKV alone": (
            model.attention_out_bias != model.ffn_bias or model.ffn_bias > model.qkv_bias
        ),
        "an output bias on a decoder-only model": decoder and model.output_bias,
        "token types or a sentence head outside an encoder": model.architecture != "encoder"
        and (model.token_types or model.sentence_head),
        "relative positions outside an encoder-decoder": model.position == "relative"
        and model.architecture != "encoder_decoder",
        "grouped KV heads in cross attention": model.decoder_layers
        and model.kv_heads < model.heads,
        "QK norms outside a decoder-only model": not decoder and model.qk_norm,
        "a sliding window outside a decoder-only model": not decoder and model.sliding_window,
        "RoPE settings outside a decoder-only model": not decoder
        and model.position == "rope"
        and rope_settings,
        "an encoder with anything but learned positions and LayerNorm": model.architecture
        == "encoder"
        and (model.position, model.norm) != ("learned", "layernorm"),
    }
    without_setting = dict.fromkeys(_without_setting(model, by_flags=by_flags))
    return [*without_setting, *present(lacking), *recent.lacking_everywhere(model)]


def core_obstacles(model: Model) -> list[str]:
    return [f"megatron-core has no setting for {what}" for what in _lacking(model, by_flags=False)]


def model_obstacles(recipe: Recipe) -> list[str]:
    model, lacking = recipe.model, _lacking(model_at_length(recipe), by_flags=True)
    lacking += recent.lacking_in_flags(model)
    if model.decoder_layers not in (0, model.layers):
        lacking.append("an encoder and a decoder of different depths")
    others = {
        "Megatron-LM has relative positions only on a GPU; on a CPU they need "
        "engine=megatron-core": model.position == "relative" and recipe.cluster.gpu.is_cpu,
    }
    without_flag = (f"Megatron-LM has no flag for {what}" for what in lacking)
    return [*without_flag, *present(others), *recent.stock_obstacles(recipe)]


def _substitutions_in_both(recipe: Recipe) -> list[str]:
    model = recipe.model
    has_output_bias = model.architecture == "encoder" or (model.decoder_layers > 0 and model.tied)
    changes = {
        "norms before each block, not after it": model.norm_placement == "after",
        "an output layer with a bias": has_output_bias and not model.output_bias,
        "an output layer without a bias": model.output_bias and not has_output_bias,
        f"{2 * model.sentence_head} token types for {model.token_types}": model.architecture
        == "encoder"
        and model.token_types != 2 * model.sentence_head,
        "top-1 routing weights that are not normalised": model.top_k == 1 and model.normalize_top_k,
        _USUAL_SCALE: model.latent_attention and _has_own_scale(model) and not _has_yarn(model),
    }
    return [*present(changes), *recent.changed_everywhere(recipe)]


def _has_own_scale(model: Model) -> bool:
    return model.attention_scale not in (None, model.head_dim**-0.5)


def _has_yarn(model: Model) -> bool:
    scaling = model.rope_scaling
    return scaling is not None and scaling.kind == "yarn" and scaling.factor > 1


def _defaults(*names: str) -> dict[str, Any]:
    return {name: getattr(RopeScaling, name) for name in names}


def core_scaling(model: Model, scaling: RopeScaling, release: str) -> RopeScaling | None:
    """Return the nearest scaling that our trainer and Bridge run."""
    if not can_scale_rope(model, scaling.kind, release):
        return None
    if scaling.kind == "llama3":
        bands = _defaults("low_freq_factor", "high_freq_factor")
        return replace(scaling, original_positions=LLAMA3_POSITIONS, **bands)
    return replace(scaling, truncate=True) if model.latent_attention else scaling


def _flag_scaling(model: Model, scaling: RopeScaling, release: str) -> RopeScaling | None:
    """Return the nearest scaling that Megatron-LM has flags for."""
    nearest = core_scaling(model, scaling, release)
    if nearest is None or (scaling.kind == "linear" and scaling.factor % 1):  # an integer flag
        return None
    if model.latent_attention:
        has_flag = at_least(release, SETTINGS["original_max_position_embeddings"].since)
        positions = scaling.original_positions if has_flag else YARN_POSITIONS
        return replace(nearest, original_positions=positions, **_defaults("beta_fast", "beta_slow"))
    if scaling.kind == "yarn" and model.mtp_layers:  # its validation refuses the position type
        return None
    if at_least(release, SETTINGS[_SCALING_SETTINGS[scaling.kind]].since):
        return nearest
    return replace(nearest, factor=LLAMA3_FACTOR) if scaling.kind == "llama3" else None


def as_flags_express(recipe: Recipe) -> Recipe:
    """Return the recipe with the RoPE that Megatron-LM runs on the recipe's release.

    Later releases get the same, so that an upgrade never changes what a job learns.
    """
    model, scaling = recipe.model, recipe.model.rope_scaling
    nearest = scaling and _flag_scaling(model, scaling, recipe.launch.megatron)
    if nearest == scaling and not model.rope_theta % 1:
        return recipe
    theta = max(round(model.rope_theta), 1)
    return replace(recipe, model=replace(model, rope_scaling=nearest, rope_theta=theta))


def first_version(recipe: Recipe) -> str:
    """Return the series of the recipe's release, or the patch release that its flags need."""
    own, since = series(recipe.launch.megatron), SETTINGS["rope_scaling_factor"].since
    scaling = as_flags_express(recipe).model.rope_scaling
    needs_factor = scaling and scaling.kind == "llama3" and scaling.factor != LLAMA3_FACTOR
    return since if needs_factor and series(since) == own else own


def _rope_substitutions(recipe: Recipe, release: str, *, by_flags: bool) -> list[str]:
    scaling = recipe.model.rope_scaling
    if scaling is None:
        return []
    nearest = (_flag_scaling if by_flags else core_scaling)(recipe.model, scaling, release)
    if nearest is None:
        return [f"plain RoPE for {scaling.kind} scaling"]
    is_llama3 = scaling.kind == "llama3"
    usual_positions = LLAMA3_POSITIONS if is_llama3 else recipe.model.max_positions
    own, run = (
        asdict(x) | {"original_positions": x.original_positions or usual_positions}
        for x in (scaling, nearest)
    )
    changed, together = [x for x in own if run[x] != own[x]], ("factor", "original_positions")
    found = []
    if is_llama3 and any(x in together for x in changed):
        found.append(
            f"RoPE scaling by {nearest.factor:g} from {LLAMA3_POSITIONS} positions, "
            f"for {scaling.factor:g} from {own['original_positions']}"
        )
        changed = [x for x in changed if x not in together]
    return found + [f"RoPE scaling with {x}={shown(run[x])} for {shown(own[x])}" for x in changed]


def core_substitutions(recipe: Recipe) -> list[str]:
    rope = _rope_substitutions(recipe, recipe.launch.megatron, by_flags=False)
    is_ours = recipe.launch.engine == "megatron-core"
    stock = [] if is_ours else recent.stock_substitutions(recipe.model)
    return [*_substitutions_in_both(recipe), *stock, *rope]


def model_substitutions(recipe: Recipe) -> list[str]:
    model = recipe.model
    gelu = model.activation.startswith("gelu")
    with_flag = ("silu", "quick_gelu") if model.gated else ("gelu", "gelu_tanh", "relu2")
    has_flag = model.activation in with_flag
    original = model.activation
    if model.gated:
        original = "GeGLU" if gelu else f"gated {original}"
    changes = {
        f"{'quick GeGLU' if model.gated else 'GELU'} for {original}": not has_flag,
        "embeddings that are not scaled by sqrt(hidden)": model.scaled_embeddings,
        _USUAL_SCALE: _has_own_scale(model) and not model.latent_attention,
        f"a RoPE base of {round(model.rope_theta)} for {model.rope_theta}": model.position == "rope"
        and model.rope_theta % 1,
    }
    rope = _rope_substitutions(recipe, recipe.launch.megatron, by_flags=True)
    return [
        *present(changes),
        *_substitutions_in_both(recipe),
        *recent.stock_substitutions(model),
        *rope,
    ]


def rope_substitutions(recipe: Recipe) -> list[str]:
    launch = recipe.launch
    return _rope_substitutions(recipe, launch.megatron, by_flags=launch.engine == "megatron-lm")


def exact_release_hints(recipe: Recipe) -> list[str]:
    """Return a note naming the first later release that runs the job's RoPE scaling exactly."""
    own, by_flags = recipe.launch.megatron, recipe.launch.engine == "megatron-lm"
    later = releases_from(own)
    exact = next((x for x in later if not _rope_substitutions(recipe, x, by_flags=by_flags)), own)
    return [] if exact == own else [f"With megatron={series(exact)}, the RoPE scaling is exact."]
