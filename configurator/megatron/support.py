"""What megatron-core cannot express about a model, and what else Megatron-LM's flags cannot."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import replace

from configurator.megatron.pairs import LLAMA3_FACTOR, LLAMA3_POSITIONS, can_run_yarn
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
)
_DESCRIPTIONS = {
    "attention_softcap": "soft-capping of attention scores or logits",
    "logit_softcap": "soft-capping of attention scores or logits",
    "rope_theta_in_window": "a RoPE base of its own for windowed layers",
}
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
    return [*dict.fromkeys(_without_setting(model, by_flags=by_flags)), *_present(lacking)]


def _present(conditions: Mapping[str, object]) -> list[str]:
    return [what for what, present in conditions.items() if present]


def core_obstacles(model: Model) -> list[str]:
    return [f"megatron-core has no setting for {what}" for what in _lacking(model, by_flags=False)]


def model_obstacles(recipe: Recipe) -> list[str]:
    model, lacking = recipe.model, _lacking(recipe.model, by_flags=True)
    if model.decoder_layers not in (0, model.layers):
        lacking.append("an encoder and a decoder of different depths")
    others = {
        "Megatron-LM loads neither Hugging Face's weights nor our checkpoints; init= needs "
        "engine=megatron-core": recipe.training.init,
        "Megatron-LM has relative positions only on a GPU; on a CPU they need "
        "engine=megatron-core": model.position == "relative" and recipe.cluster.gpu.is_cpu,
    }
    return [*(f"Megatron-LM has no flag for {what}" for what in lacking), *_present(others)]


def _substitutions_in_both(model: Model) -> list[str]:
    has_output_bias = model.architecture == "encoder" or (model.decoder_layers > 0 and model.tied)
    changes = {
        "norms before each block, not after it": model.norm_placement == "after",
        "an output layer with a bias": has_output_bias and not model.output_bias,
        "an output layer without a bias": model.output_bias and not has_output_bias,
        f"{2 * model.sentence_head} token types for {model.token_types}": model.architecture
        == "encoder"
        and model.token_types != 2 * model.sentence_head,
        "top-1 routing weights that are not normalised": model.top_k == 1 and model.normalize_top_k,
    }
    return _present(changes)


def _core_scaling(model: Model, scaling: RopeScaling, release: str) -> RopeScaling | None:
    """Return the nearest scaling that our trainer and Bridge run."""
    if scaling.kind == "llama3":
        return replace(scaling, original_positions=LLAMA3_POSITIONS)
    has_it = scaling.kind == "linear" or (scaling.kind == "yarn" and can_run_yarn(model, release))
    return scaling if has_it else None


def _flag_scaling(model: Model, scaling: RopeScaling, release: str) -> RopeScaling | None:
    """Return the nearest scaling that Megatron-LM has flags for."""
    nearest = _core_scaling(model, scaling, release)
    if nearest is None or (scaling.kind == "linear" and scaling.factor % 1):  # an integer flag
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
    nearest = (_flag_scaling if by_flags else _core_scaling)(recipe.model, scaling, release)
    if nearest is None:
        return [f"plain RoPE for {scaling.kind} scaling"]
    wanted = scaling.factor, scaling.original_positions or LLAMA3_POSITIONS
    if scaling.kind != "llama3" or wanted == (nearest.factor, LLAMA3_POSITIONS):
        return []
    return [
        f"RoPE scaling by {nearest.factor:g} from {LLAMA3_POSITIONS} positions, "
        f"for {wanted[0]:g} from {wanted[1]}"
    ]


def core_substitutions(recipe: Recipe) -> list[str]:
    rope = _rope_substitutions(recipe, recipe.launch.megatron, by_flags=False)
    return [*_substitutions_in_both(recipe.model), *rope]


def model_substitutions(recipe: Recipe) -> list[str]:
    model = recipe.model
    gelu = model.activation.startswith("gelu")
    has_flag = model.activation == "silu" if model.gated else gelu or model.activation == "relu2"
    original = "GeGLU" if model.gated and gelu else "gated " * model.gated + model.activation
    usual_scale = model.attention_scale in (None, model.head_dim**-0.5)
    changes = {
        f"{'quick GeGLU' if model.gated else 'GELU'} for {original}": not has_flag,
        "embeddings that are not scaled by sqrt(hidden)": model.scaled_embeddings,
        "attention scores scaled by 1 / sqrt(head_dim)": not usual_scale,
        f"a RoPE base of {round(model.rope_theta)} for {model.rope_theta}": model.position == "rope"
        and model.rope_theta % 1,
    }
    rope = _rope_substitutions(recipe, recipe.launch.megatron, by_flags=True)
    return [*_present(changes), *_substitutions_in_both(model), *rope]


def exact_release_hints(recipe: Recipe) -> list[str]:
    """Name the first later release that would spare the job a substitution of its RoPE."""
    own, by_flags = recipe.launch.megatron, recipe.launch.engine == "megatron-lm"
    later = releases_from(own)
    exact = next((x for x in later if not _rope_substitutions(recipe, x, by_flags=by_flags)), own)
    return [] if exact == own else [f"With megatron={series(exact)}, the RoPE scaling is exact."]
