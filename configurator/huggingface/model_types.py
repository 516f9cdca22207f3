"""The Hugging Face model types that we model, and the defaults that transformers gives them."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class ModelType(NamedTuple):
    family: str  # gives the training settings
    block: Mapping[str, Any]  # Model fields that the type fixes
    defaults: Mapping[str, Any]  # config.json keys; one that is absent here is not read
    unread: tuple[str, ...] = ()  # spellings that this type ignores


def _shape(
    layers: int, hidden: int, heads: int, ffn: int | None, vocab: int, positions: int, **more: Any
) -> dict[str, Any]:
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


def _rotary(*shape: Any, **more: Any) -> dict[str, Any]:
    common = {
        "num_key_value_heads": None,
        "head_dim": None,
        "hidden_act": "silu",
        "norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "attention_dropout": 0.0,
        "rope_theta": 1e4,
    }
    return _shape(*shape, **{**common, **more})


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
}

# Other spellings of a key, in the order in which they win.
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
}

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
}

_BIASED = {"qkv_bias": True, "attention_out_bias": True, "ffn_bias": True}
_GPT = {"norm": "layernorm", "position": "learned", **_BIASED}
_LLAMA = {"norm": "rmsnorm", "position": "rope", "gated": True}
_GEMMA = {
    **_LLAMA,
    "activation": "gelu_tanh",
    "zero_centered_norm": True,
    "scaled_embeddings": True,
}
_T5 = {
    "architecture": "encoder_decoder",
    "norm": "rmsnorm",
    "position": "relative",
    "attention_scale": 1.0,
}

_OWN_FFN_KEY = ("intermediate_size",)
_DROPOUT = {"dropout": 0.1, "attention_dropout": 0.1}
_GPT2_KEYS = _shape(
    12, 768, 12, None, 50257, 1024, hidden_act="gelu_new", norm_eps=1e-5, **_DROPOUT
) | {"scale_attn_weights": True}
_MISTRAL_KEYS = _rotary(32, 4096, 32, 14336, 32000, 131072, num_key_value_heads=8)
_WINDOW_OFF = {"use_sliding_window": False, "sliding_window": 4096}
_QWEN_KEYS = _rotary(32, 4096, 32, 22016, 151936, 32768, num_key_value_heads=32, **_WINDOW_OFF) | {
    "max_window_layers": 28
}
_QWEN_VL_KEYS = _rotary(
    80, 8192, 64, 29568, 152064, 32768, num_key_value_heads=8, norm_eps=1e-5, rope_theta=1e6
) | {**_WINDOW_OFF, "max_window_layers": 80}
_QWEN_EXPERTS = {**_WINDOW_OFF, "norm_topk_prob": False, "router_aux_loss_coef": 0.001}
_GEMMA_KEYS = {"head_dim": 256, "tie_word_embeddings": True, "attention_bias": False}
_GEMMA2_KEYS = _rotary(26, 2304, 8, 9216, 256000, 8192, num_key_value_heads=4, **_GEMMA_KEYS) | {
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 2,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_T5_KEYS = _shape(6, 512, 8, 2048, 32128, 512, head_dim=64, norm_eps=1e-6, **_DROPOUT) | {
    "num_decoder_layers": None,
    "feed_forward_proj": "relu",
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
}
_QWEN_VL = ModelType("qwen", {**_LLAMA, "qkv_bias": True}, _QWEN_VL_KEYS)
_GEMMA3 = ModelType(
    "gemma",
    {**_GEMMA, "norm_placement": "both", "qk_norm": True},
    _GEMMA2_KEYS
    | {"vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6}
    | {"attn_logit_softcapping": None, "final_logit_softcapping": None}
    | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
)

MODEL_TYPES = {
    "gpt2": ModelType("gpt3", _GPT, _GPT2_KEYS, _OWN_FFN_KEY),
    "gpt_bigcode": ModelType("starcoder", _GPT, _GPT2_KEYS | {"multi_query": True}, _OWN_FFN_KEY),
    "starcoder2": ModelType(
        "starcoder",
        {"norm": "layernorm", "position": "rope"},
        _rotary(30, 3072, 24, 12288, 49152, 4096, num_key_value_heads=2, norm_eps=1e-5)
        | {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True, "use_bias": True}
        | {"sliding_window": None, "dropout": 0.0, "initializer_range": 0.018042},
    ),
    "llama": ModelType(
        "llama",
        _LLAMA,
        _rotary(32, 4096, 32, 11008, 32000, 2048, attention_bias=False, mlp_bias=False),
    ),
    "phi3": ModelType(
        "llama",
        _LLAMA,
        _rotary(32, 3072, 32, 8192, 32064, 4096, norm_eps=1e-5, sliding_window=None, dropout=0.0)
        | {"partial_rotary_factor": 1.0},
    ),
    "mistral": ModelType("mistral", _LLAMA, _MISTRAL_KEYS | {"sliding_window": 4096}),
    "mixtral": ModelType(
        "mixtral",
        _LLAMA,
        _MISTRAL_KEYS
        | {"norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
        | {"num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001},
    ),
    "qwen2": ModelType("qwen", {**_LLAMA, "qkv_bias": True}, _QWEN_KEYS),
    **dict.fromkeys(("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"), _QWEN_VL),
    "qwen3": ModelType(
        "qwen", {**_LLAMA, "qk_norm": True}, _QWEN_KEYS | {"head_dim": 128, "attention_bias": False}
    ),
    "qwen2_moe": ModelType(
        "qwen_moe",
        {**_LLAMA, "shared_expert_gate": True},
        _rotary(24, 2048, 16, 5632, 151936, 32768, num_key_value_heads=16, **_QWEN_EXPERTS)
        | {"num_local_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
        | {"shared_expert_intermediate_size": 5632, "qkv_bias": True},
    ),
    "qwen3_moe": ModelType(
        "qwen_moe",
        {**_LLAMA, "qk_norm": True},
        _rotary(24, 2048, 32, 6144, 151936, 32768, num_key_value_heads=4, **_QWEN_EXPERTS)
        | {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
        | {"attention_bias": False},
    ),
    "gemma": ModelType(
        "gemma",
        _GEMMA,
        _rotary(28, 3072, 16, 24576, 256000, 8192, num_key_value_heads=16, **_GEMMA_KEYS),
    ),
    "gemma2": ModelType("gemma", {**_GEMMA, "norm_placement": "both"}, _GEMMA2_KEYS),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "nemotron": ModelType(
        "nemotron",
        {"norm": "layernorm", "position": "rope", "zero_centered_norm": True},
        _rotary(32, 6144, 48, 24576, 256000, 4096, hidden_act="relu2", norm_eps=1e-5)
        | {"partial_rotary_factor": 0.5, "initializer_range": 0.0134}
        | {"attention_bias": False, "mlp_bias": False},
    ),
    "bert": ModelType(
        "bert",
        {**_GPT, "architecture": "encoder", "norm_placement": "after", "output_bias": True},
        _shape(12, 768, 12, 3072, 30522, 512, hidden_act="gelu", norm_eps=1e-12, **_DROPOUT)
        | {"type_vocab_size": 2},
    ),
    "t5": ModelType("t5", _T5, _T5_KEYS, _OWN_FFN_KEY),
    "mt5": ModelType(
        "mt5",
        _T5,
        _T5_KEYS
        | _shape(8, 512, 6, 1024, 250112, 512, tie_word_embeddings=False)
        | {"feed_forward_proj": "gated-gelu"},
        _OWN_FFN_KEY,
    ),
}
