"""The provider that a Megatron-Bridge job starts from, chosen by what the model's layers need.

Each base has its limits here. They are read from Bridge 0.7.0 and 0.8.0, and hold for both.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from configurator.engines import bridge_finetuning_recipes as finetuning
from configurator.engines.bridge_overrides import NULL, Settings
from configurator.engines.bridge_recipes import VANILLA_RECIPE, recipe_name
from configurator.layouts.rule import Rule
from configurator.megatron.layer_patterns import expert_frequency
from configurator.recipes.kernels import kernels_of
from configurator.recipes.layers import WINDOW, indexer_letters, layer_kinds
from configurator.recipes.schema import Model, Recipe

Conditions = Mapping[str, object]  # what holds, by its description


class Base(NamedTuple):
    """A Bridge model provider, with the settings that it takes and the limits that it has."""

    provider: str  # its name in bridge_recipes.py
    adds: tuple[str, ...] = ()  # the fields of a `Model` that it has beyond megatron-core's table
    settings: Callable[[Recipe], Settings] = lambda _: {}  # they win over the table's
    purpose: str = ""  # what only this base has
    needs: Callable[[Recipe], Conditions] = lambda _: {}
    warnings: tuple[str, ...] = ()


def _without(model: Model, names: str) -> Conditions:
    return {
        f"a model without {name}": getattr(model, name) == getattr(Model, name)
        for name in names.split()
    }


def _windowed_layers(model: Model) -> list[bool]:
    return [kind.mixer == WINDOW for kind in layer_kinds(model)]


def _gemma_needs(model: Model) -> Conditions:
    others = "experts mtp_layers latent_attention gated_delta hybrid_pattern ffn_bias rope_pattern"
    return {
        "model.scaled_embeddings=true": model.scaled_embeddings,
        **_without(model, f"{others} attention_sinks attention_gate qk_norm_kind"),
    }


def _gemma2_needs(recipe: Recipe) -> Conditions:
    model = recipe.model
    alternating = [index % 2 == 0 for index in range(model.layers)]
    has_window = model.window_at(recipe.training.seq)
    return {
        **_gemma_needs(model),
        **_without(model, "qk_norm rope_theta_in_window"),
        "model.full_attention_every=2": not has_window or _windowed_layers(model) == alternating,
        # Its attention is FlexAttention whatever the backend, and with dropout an unfused one.
        "model.attention_dropout=0": not model.score_dropout,
        "a model.head_dim of 16, 32, 64, 128 or 256": model.head_dim in (16, 32, 64, 128, 256),
        "fused attention, in 16 bits on Ampere or later": kernels_of(recipe).attention != "unfused",
        "mode=pretrain or finetune, since that attention takes no packed conversations": (
            not recipe.training.is_on_chats
        ),
    }


def _gemma2_settings(recipe: Recipe) -> Settings:
    model, scale = recipe.model, recipe.model.attention_scale
    window = {} if model.window_at(recipe.training.seq) else {"model.window_size": NULL}
    return {
        **window,
        "model.query_pre_attn_scalar": float(f"{scale**-2:.12g}") if scale else model.head_dim,
        "model.attn_logit_softcapping": model.attention_softcap or NULL,
        "model.final_logit_softcapping": model.logit_softcap or NULL,
    }


def _gemma3_needs(recipe: Recipe) -> Conditions:
    model, scaling = recipe.model, recipe.model.rope_scaling
    return {
        **_gemma_needs(model),
        "model.position=rope": model.position == "rope",
        "model.rope_fraction=1": model.rope_fraction == 1,
        "linear RoPE scaling, or none": not scaling or scaling.kind == "linear",
    }


def _gemma3_settings(recipe: Recipe) -> Settings:
    model, every = recipe.model, recipe.model.full_attention_every
    # So many windowed layers and so many full ones in turn, or else a word for each layer.
    pattern: list[int] | list[str] = [every - 1, 1] if every else [1, 0]
    if not model.sliding_window:
        pattern = [0, 1]
    elif model.attention_pattern:
        pattern = [f"{'sliding' if x else 'full'}_attention" for x in _windowed_layers(model)]
    settings = {
        "model.interleaved_attn_pattern": pattern,
        # It takes 1 off, and Transformer Engine reads -1 as no window.
        "model.window_size": model.window_at(recipe.training.seq) or 0,
        "model.rotary_base": [model.rope_theta_in_window or model.rope_theta, model.rope_theta],
        "model.softmax_scale": model.attention_scale or NULL,
    }
    if model.rope_scaling and model.rope_theta_in_window:  # then only full attention is scaled
        settings["model.seq_len_interpolation_factor"] = None
        settings["model.rope_scaling_factor"] = model.rope_scaling.factor
    return settings


def _whole_qk_norm_needs(recipe: Recipe) -> Conditions:
    model = recipe.model
    return {
        "model.norm=rmsnorm": model.norm == "rmsnorm",
        "experts in every layer, or in none": not expert_frequency(model),
        **_without(model, "zero_centered_norm gated_delta hybrid_pattern"),
    }


def _latent_settings(recipe: Recipe) -> Settings:
    latent = recipe.model.latent_attention
    return {"model.q_lora_rank": (latent and latent.q_rank) or NULL}  # the default is 512


def _index_sharing(model: Model) -> tuple[int, int] | None:
    """Return (n, k) if the first n layers and then every k-th have an indexer, or else None."""
    has_indexer = [kind.has_indexer for kind in layer_kinds(model)]
    if all(has_indexer):
        return 1, 1
    first = has_indexer.index(False)
    every = [*has_indexer[first:], True].index(True) + 1
    periodic = [letter == "F" for letter in indexer_letters(first, every, model.layers)]
    return (first, every) if has_indexer == periodic else None


def _shares_indexers(model: Model) -> bool:
    return bool(model.indexer) and _index_sharing(model) != (1, 1)


def _sparse_needs(recipe: Recipe) -> Conditions:
    model = recipe.model
    return {
        "indexers in the first layers, and then at even distances": _index_sharing(model),
        "model.mtp_layers=0 where layers share an indexer": not (
            model.mtp_layers and _shares_indexers(model)
        ),
    }


def _sparse_settings(recipe: Recipe) -> Settings:
    first, every = _index_sharing(recipe.model) or (1, 1)
    return {
        **_latent_settings(recipe),
        "model.dsa_indexer_skip_topk_offset": first,
        "model.dsa_indexer_topk_freq": every,
    }


_GEMMA_FIELDS = ("norm_placement", "scaled_embeddings", "rope_theta_in_window")
VANILLA = Base(finetuning.PLAIN_PROVIDER)
MIXED = Base("mixed")
GATED_DELTA = Base("variant")
LATENT = Base("latent", settings=_latent_settings)
LATENT_AND_GATED_DELTA = LATENT._replace(provider="latent_variant")
SPARSE = Base(
    "latent_variant",
    settings=_sparse_settings,
    purpose="sparse attention",
    needs=_sparse_needs,
)
HYBRID = Base(
    "hybrid",
    settings=lambda r: {"model.mamba_chunk_size": r.model.mamba and r.model.mamba.chunk},
)
WHOLE_QK_NORM = Base(
    "whole_qk_norm",
    ("qk_norm_kind",),
    purpose="QK norms over the whole projection",
    needs=_whole_qk_norm_needs,
)
GEMMA2 = Base(
    "gemma2",
    (*_GEMMA_FIELDS, "attention_softcap", "logit_softcap"),
    _gemma2_settings,
    "soft caps, in Gemma 2's layers,",
    _gemma2_needs,
    ("Soft caps need Megatron-Bridge 0.6 or 0.7: 0.8.0 removed Gemma 2's provider.",),
)
GEMMA3 = Base(
    "gemma3",
    _GEMMA_FIELDS,
    _gemma3_settings,
    "norms before and after each sublayer, in Gemma 3's layers,",
    _gemma3_needs,
)


def base_of(model: Model) -> Base:
    """Return the provider that the model needs. `base_obstacles` says if that is not enough."""
    has_both_norms = model.norm_placement == "both"
    choices = (
        (has_both_norms and (model.attention_softcap or model.logit_softcap), GEMMA2),
        (has_both_norms, GEMMA3),
        (model.qk_norm_kind == "whole", WHOLE_QK_NORM),
        (model.hybrid_pattern, HYBRID),
        (model.indexer, SPARSE),
        (model.latent_attention and model.gated_delta, LATENT_AND_GATED_DELTA),
        (model.latent_attention, LATENT),
        (model.gated_delta, GATED_DELTA),
        (expert_frequency(model), MIXED),
    )
    return next((base for is_called_for, base in choices if is_called_for), VANILLA)


def runner_recipe(recipe: Recipe) -> str:
    """Return the runner's --recipe."""
    base = base_of(recipe.model)
    if recipe.training.is_on_chats:
        return finetuning.recipe_name(base.provider)
    return VANILLA_RECIPE if base is VANILLA else recipe_name(base.provider)


def base_obstacles(recipe: Recipe) -> list[str]:
    base = base_of(recipe.model)
    unmet = [need for need, is_met in base.needs(recipe).items() if not is_met]
    return [f"Megatron-Bridge has {base.purpose} only with {need}" for need in unmet]


def _rule(base: Base, name: str, axis: str, most: int, reason: str) -> Rule:
    """Return the rule that an axis stays within `most` for the models of one base."""
    return Rule(
        name,
        (axis,),
        lambda r, x: (getattr(x, axis) <= most) | (base_of(r.model) is not base),
        f"{axis}={{{axis}}} must be {f'at most {most}' if most > 1 else most}: {reason}",
    )


BASE_RULES = (
    _rule(GEMMA2, "soft_cap_context", "cp", 1, "Bridge's soft-capped attention cannot use cp"),
    Rule(
        "soft_cap_kv_heads",
        ("tp",),
        lambda r, x: (r.model.kv_heads % x.tp == 0) | (base_of(r.model) is not GEMMA2),
        "tp={tp} must divide the {model.kv_heads} KV heads in Bridge's soft-capped attention",
    ),
    # Every graph of attention is captured with a mask, and with one it leaves FlexAttention.
    Rule(
        "soft_cap_graphs",
        ("cuda_graphs",),
        lambda r, x: (x.cuda_graphs == 0) | (base_of(r.model) is not GEMMA2),
        "cuda_graphs=true would make Bridge's soft-capped attention keep a score for every pair "
        "of tokens",
    ),
    # Its attention copies the config, which by then holds the CUDA stream that offloads.
    Rule(
        "both_norms_offload",
        ("activation_offload",),
        lambda r, x: (x.activation_offload <= 0) | (base_of(r.model) is not GEMMA3),
        "with activation_offload={activation_offload}, Bridge cannot build Gemma 3's layers: name "
        "modules instead",
    ),
    # It sums the squares over tp by an all-reduce that has no backward pass.
    _rule(
        WHOLE_QK_NORM,
        "whole_qk_norm_tp",
        "tp",
        1,
        "Bridge's QK norm over the whole projection would have wrong gradients",
    ),
    _rule(
        WHOLE_QK_NORM,
        "whole_qk_norm_zero",
        "zero",
        2,
        "FSDP cannot initialise Bridge's QK norm over the whole projection from the meta device",
    ),
    _rule(
        HYBRID, "hybrid_provider_vpp", "vpp", 1, "Megatron-Bridge 0.7 cannot interleave a hybrid"
    ),
    Rule(
        "shared_indexer_pipeline",
        ("pp",),
        lambda r, x: (x.pp == 1) | (not _shares_indexers(r.model)),
        "pp={pp} must be 1: an indexer's choice of keys does not reach another stage",
    ),
)
