"""The keys of a config.json: which are a field of the model, and which a model type reads."""

import contextlib
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from configurator.fields import checked_as, field_type
from configurator.recipes.limits import Positive, Width

Config = Mapping[str, Any]

# config.json keys that are a Model field as they stand. "a.b" is a field of the section a.
PLAIN_FIELDS = {
    "num_hidden_layers": "layers",
    "hidden_size": "hidden",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_dim",
    "intermediate_size": "ffn",
    "vocab_size": "vocab",
    "max_position_embeddings": "max_positions",
    "tie_word_embeddings": "tied",
    "norm_eps": "norm_eps",
    "initializer_range": "init_std",
    "dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "qkv_bias": "qkv_bias",
    "mlp_bias": "ffn_bias",
    "rope_theta": "rope_theta",
    "rope_local_base_freq": "rope_theta_in_window",
    "partial_rotary_factor": "rope_fraction",
    "attn_logit_softcapping": "attention_softcap",
    "final_logit_softcapping": "logit_softcap",
    "num_local_experts": "experts",
    "num_experts_per_tok": "top_k",
    "moe_intermediate_size": "expert_ffn",
    "shared_expert_intermediate_size": "shared_expert_ffn",
    "norm_topk_prob": "normalize_top_k",
    "type_vocab_size": "token_types",
    "num_decoder_layers": "decoder_layers",
    "relative_attention_num_buckets": "relative_buckets",
    "relative_attention_max_distance": "relative_max_distance",
    "use_qk_norm": "qk_norm",
    "clip_qkv": "qkv_clip",
    "swiglu_limit": "glu_clamp",
    "attention_multiplier": "attention_scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "num_nextn_predict_layers": "mtp_layers",
    "moe_latent_size": "expert_latent",
    "routed_scaling_factor": "router.scale",
    "q_lora_rank": "latent_attention.q_rank",
    "kv_lora_rank": "latent_attention.kv_rank",
    "qk_rope_head_dim": "latent_attention.rope_dim",
    "v_head_dim": "latent_attention.value_dim",
    "index_n_heads": "indexer.heads",
    "index_head_dim": "indexer.head_dim",
    "index_topk": "indexer.top_k",
    "linear_num_key_heads": "gated_delta.key_heads",
    "linear_num_value_heads": "gated_delta.value_heads",
    "linear_key_head_dim": "gated_delta.key_dim",
    "linear_value_head_dim": "gated_delta.value_dim",
    "linear_conv_kernel_dim": "gated_delta.conv_taps",
    "mamba_num_heads": "mamba.heads",
    "mamba_head_dim": "mamba.head_dim",
    "ssm_state_size": "mamba.state_dim",
    "n_groups": "mamba.groups",
    "conv_kernel": "mamba.conv_taps",
    "chunk_size": "mamba.chunk",
}

# Other spellings of a key, for types that list none of their own, in the order in which they win.
SPELLINGS = {
    "num_hidden_layers": ("n_layer", "num_layers"),
    "hidden_size": ("n_embd", "d_model"),
    "num_attention_heads": ("n_head", "num_heads"),
    "intermediate_size": ("n_inner", "d_ff"),
    "head_dim": ("d_kv",),
    "max_position_embeddings": ("n_positions",),
    "hidden_act": ("activation_function",),
    "norm_eps": ("rms_norm_eps", "norm_epsilon", "layer_norm_eps", "layer_norm_epsilon"),
    "dropout": ("resid_pdrop", "residual_dropout", "hidden_dropout_prob", "dropout_rate"),
    "attention_dropout": ("attn_pdrop", "attention_probs_dropout_prob", "dropout_rate"),
    "num_local_experts": ("num_experts",),
    "sliding_window_pattern": ("_sliding_window_pattern",),
    "num_nextn_predict_layers": ("num_mtp_layers", "mtp_num_hidden_layers"),
}

# Keys that the reader computes with before a field can check them.
_KEY_TYPES: dict[str, Any] = {
    **dict.fromkeys(("qk_nope_head_dim", "moe_intermediate_size"), Width),
    **dict.fromkeys(("index_topk_freq", "index_skip_topk_offset", "moe_layer_end_index"), int),
    **dict.fromkeys(("mlp_only_layers", "moe_layers"), tuple[int, ...] | None),
    "rotary_dim": Width | None,
    "logits_scaling": Positive,
}

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
}


class ModelType(NamedTuple):
    family: str  # gives the training settings
    block: Mapping[str, Any]  # Model fields that the type fixes
    defaults: Config  # a key that is absent here is not read
    # All that this type calls a key, in the order in which they win. With none, it is fixed.
    spellings: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    # Keys of the makers' own code that transformers ignores, each with the value that it builds.
    ignored: Config = MappingProxyType({})

    def spellings_of(self, key: str) -> tuple[str, ...]:
        return self.spellings.get(key, (key, *SPELLINGS.get(key, ())))

    def name_in(self, config: Config, key: str) -> str | None:
        """Return what the file calls a key, or None if it lacks it."""
        return next((name for name in self.spellings_of(key) if name in config), None)

    def keys_in(self, config: Config) -> dict[str, Any]:
        """Return each key that the type reads, with the file's value or else the default."""
        keys = {}
        for key, default in self.defaults.items():
            name = self.name_in(config, key)
            keys[key] = _checked(key, name, config[name], default) if name else default
        return keys


def _checked(key: str, name: str, value: Any, default: Any) -> Any:
    """Return the value, or refuse one that is not of the key's type, or else of its default's."""
    kind = field_type(_KEY_TYPES[key]).kind if key in _KEY_TYPES else type(default)
    if kind in (int, float, type(None)) and isinstance(value, str | float):
        with contextlib.suppress(ValueError):  # "48" and 48.0 stand for 48
            value = float(value)
            value = int(value) if kind is not float and value.is_integer() else value
    if key in _KEY_TYPES:
        return checked_as(name, value, _KEY_TYPES[key])
    if value is None or (isinstance(default, bool) and isinstance(value, int)):
        return value  # early files of Llama 4 say attn_temperature_tuning: 4
    if isinstance(default, bool | int | float | str):
        return checked_as(name, value, type(default))
    return value


def shape_keys(
    layers: int, hidden: int, heads: int, ffn: int | None, vocab: int, positions: int, **more: Any
) -> dict[str, Any]:
    """Return the keys that every type reads."""
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "intermediate_size": ffn,
        "vocab_size": vocab,
        "max_position_embeddings": positions,
        "initializer_range": 0.02,
        "tie_word_embeddings": True,
        **more,
    }


def rotary_keys(*shape: Any, **more: Any) -> dict[str, Any]:
    """Return the keys that every type in the manner of Llama reads."""
    common = {
        "num_key_value_heads": None,
        "head_dim": None,
        "hidden_act": "silu",
        "norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "attention_dropout": 0.0,
        "rope_theta": 1e4,
    }
    return shape_keys(*shape, **{**common, **more})
