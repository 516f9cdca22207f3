"""Megatron's settings for layers beyond a plain transformer. Each is None for other models."""

from collections.abc import Callable
from typing import Any

from configurator.megatron import layer_patterns as patterns
from configurator.megatron.releases import at_least
from configurator.megatron.setting import Config, FlagValues, Setting
from configurator.recipes.kernels import sparse_attention_kernel
from configurator.recipes.schema import Model, Recipe

HYBRID_PATTERN_SINCE = "0.17"  # with `|` and `/`; before it there are only the letters
SHARED_MTP_SINCE = "0.17"
INDEXER_SINCE = "0.19"  # 0.18 builds it too, but only in PyTorch, with a score for every pair
GATED_DELTA_VARIANT, INDEXER_VARIANT = "gated_delta_net", "dsa"
# Without a loss of its own the indexer gets no gradient. The weight is Megatron-Bridge's.
_INDEXER_LOSS = 0.001
_INDEXER_NORM_EPS = 1e-6  # as transformers has it, whatever `norm_eps` is


def frequency_setting(field: str, source: Callable[[Recipe], Any]) -> Setting:
    flag = Setting(field, None).flag_name or ""
    return Setting(field, source, codec=lambda x, *_: {flag: patterns.frequency_text(x)})


def _if_set(field: str, source: Any, **more: Any) -> Setting:
    return Setting(field, source, usual=False, **more)


def _of_latent(field: str, **more: Any) -> Setting:
    """Return a setting whose flag is written only for latent attention."""
    flag = Setting(field, None, **more).flag_name
    return Setting(
        field,
        None,
        codec=lambda x, c, _: {flag: x} if flag and c["multi_latent_attention"] else {},
        **more,
    )


LATENT_ROPE = (
    *map(_of_latent, ("rope_type", "rotary_scaling_factor", "mscale", "mscale_all_dim")),
    _of_latent("original_max_position_embeddings", since="0.20"),
    _of_latent("beta_fast", flag=None),
    _of_latent("beta_slow", flag=None),
)
LATENT_ATTENTION = (
    Setting("multi_latent_attention", "model.latent_attention"),
    Setting("q_lora_rank", "model.latent_attention.q_rank"),
    Setting("kv_lora_rank", "model.latent_attention.kv_rank"),
    Setting(
        "qk_head_dim", lambda r: (x := r.model.latent_attention) and r.model.head_dim - x.rope_dim
    ),
    Setting("qk_pos_emb_head_dim", "model.latent_attention.rope_dim"),
    Setting("v_head_dim", "model.latent_attention.value_dim"),
    *LATENT_ROPE,
)


def _variant(recipe: Recipe) -> str | None:
    model = recipe.model
    return GATED_DELTA_VARIANT if model.gated_delta else INDEXER_VARIANT if model.indexer else None


def _linear_frequency(recipe: Recipe) -> patterns.Frequency | None:
    model = recipe.model
    return (patterns.limited_frequency(model) or [1] * model.layers) if model.gated_delta else None


ATTENTION = (
    Setting("softmax_type", lambda r: "learnable" if r.model.attention_sinks else None),
    _if_set("attention_output_gate", "model.attention_gate"),
    _if_set("qk_l2_norm", lambda r: r.model.qk_norm_kind == "l2"),
    frequency_setting("no_rope_freq", lambda r: patterns.no_rope_frequency(r.model)),
    Setting("experimental_attention_variant", _variant),
    frequency_setting("linear_attention_freq", _linear_frequency),
    Setting("linear_num_key_heads", "model.gated_delta.key_heads"),
    Setting("linear_num_value_heads", "model.gated_delta.value_heads"),
    Setting("linear_key_head_dim", "model.gated_delta.key_dim"),
    Setting("linear_value_head_dim", "model.gated_delta.value_dim"),
    Setting("linear_conv_kernel_dim", "model.gated_delta.conv_taps"),
    Setting("dsa_indexer_n_heads", "model.indexer.heads"),
    Setting("dsa_indexer_head_dim", "model.indexer.head_dim"),
    Setting("dsa_indexer_topk", "model.indexer.top_k"),
    Setting("dsa_indexer_loss_coeff", lambda r: r.model.indexer and _INDEXER_LOSS, is_costed=False),
    _if_set("dsa_indexer_use_sparse_loss", lambda r: bool(r.model.indexer)),
    Setting("dsa_kernel_backend", sparse_attention_kernel, since=INDEXER_SINCE),
    Setting(
        "dsa_indexer_k_norm_epsilon",
        lambda r: r.model.indexer and _INDEXER_NORM_EPS,
        since=INDEXER_SINCE,
        is_costed=False,
    ),
    # The rotation leaves every score as it is, and needs one more package.
    Setting(
        "dsa_indexer_rotate_activation",
        lambda r: r.model.indexer and False,
        None,
        "--no-dsa-indexer-rotate-activation",
        since=INDEXER_SINCE,
        is_costed=False,
    ),
)


def _hybrid_flags(pattern: str | None, _: Config, release: str) -> FlagValues:
    if at_least(release, HYBRID_PATTERN_SINCE):
        return {"--hybrid-layer-pattern": pattern}
    return {"--hybrid-override-pattern": pattern and pattern.replace("|", "")}


HYBRID = (
    Setting(
        "hybrid_layer_pattern",
        lambda r: patterns.hybrid_string(r.model, r.chunk_layers),
        sections="model",
        codec=_hybrid_flags,
    ),
    _if_set("is_hybrid_model", lambda r: bool(r.model.hybrid_pattern), is_costed=False),
    Setting("mamba_num_heads", "model.mamba.heads"),
    Setting("mamba_head_dim", "model.mamba.head_dim"),
    Setting("mamba_state_dim", "model.mamba.state_dim"),
    Setting("mamba_num_groups", "model.mamba.groups"),
)


def has_expert_bias(model: Model) -> bool:
    """Return whether Megatron adds a bias to the scores, which it does only to sigmoid's."""
    return model.router.selection_bias != "none" and model.router.scores == "sigmoid"


ROUTER = (
    Setting("moe_router_score_function", "model.router.scores", usual="softmax"),
    _if_set("moe_router_enable_expert_bias", lambda r: has_expert_bias(r.model)),
    Setting("moe_router_num_groups", "model.router.groups", usual=1),
    Setting(
        "moe_router_group_topk",
        lambda r: r.model.router.top_groups if r.model.router.groups > 1 else None,
    ),
    Setting("moe_router_topk_scaling_factor", "model.router.scale", usual=1.0, is_costed=False),
    _if_set("moe_apply_probs_on_input", "model.router.weighs_input"),
)
FFN = (
    Setting("activation_func_clamp_value", "model.glu_clamp"),
    Setting("glu_linear_offset", "model.glu_offset", usual=0.0),
    frequency_setting("moe_layer_freq", lambda r: patterns.expert_frequency(r.model)),
    Setting("moe_latent_size", "model.expert_latent"),
    *ROUTER,
    Setting(
        "moe_router_bias_update_rate",
        lambda r: r.training.selection_bias_rate if has_expert_bias(r.model) else None,
        is_costed=False,
    ),
)
PREDICTION = (
    Setting("mtp_num_layers", "model.mtp_layers", usual=0),
    _if_set("mtp_use_repeated_layer", "model.mtp_shared", since=SHARED_MTP_SINCE),
    Setting(
        "mtp_loss_scaling_factor",
        lambda r: r.training.mtp_loss if r.model.mtp_layers else None,
        is_costed=False,
    ),
)

ARCHITECTURE = (*LATENT_ATTENTION, *ATTENTION, *HYBRID, *FFN, *PREDICTION)
