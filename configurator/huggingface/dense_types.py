"""Model types with plain attention and no experts, and transformers' defaults for them."""

from configurator.huggingface.keys import ModelType, rotary_keys, shape_keys

_BIASED = {"qkv_bias": True, "attention_out_bias": True, "ffn_bias": True}
_GPT = {"norm": "layernorm", "position": "learned", **_BIASED}
LLAMA_BLOCK = {"norm": "rmsnorm", "position": "rope", "gated": True}
_GEMMA = {
    **LLAMA_BLOCK,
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

_GPT2_FFN = {"intermediate_size": ("n_inner",)}
_T5_FFN = {"intermediate_size": ("d_ff",)}
_DROPOUT = {"dropout": 0.1, "attention_dropout": 0.1}
_GPT2_KEYS = shape_keys(
    12, 768, 12, None, 50257, 1024, hidden_act="gelu_new", norm_eps=1e-5, **_DROPOUT
) | {"scale_attn_weights": True}
MISTRAL_KEYS = rotary_keys(32, 4096, 32, 14336, 32000, 131072, num_key_value_heads=8)
WINDOW_OFF = {"use_sliding_window": False, "sliding_window": 4096}
_QWEN_KEYS = rotary_keys(
    32, 4096, 32, 22016, 151936, 32768, num_key_value_heads=32, **WINDOW_OFF
) | {
    "max_window_layers": 28,
    "layer_types": None,
}
_QWEN_VL_KEYS = rotary_keys(
    80, 8192, 64, 29568, 152064, 32768, num_key_value_heads=8, norm_eps=1e-5, rope_theta=1e6
) | {**WINDOW_OFF, "max_window_layers": 80, "layer_types": None}
_GEMMA_KEYS = {"head_dim": 256, "tie_word_embeddings": True, "attention_bias": False}
_GEMMA2_KEYS = rotary_keys(
    26, 2304, 8, 9216, 256000, 8192, num_key_value_heads=4, **_GEMMA_KEYS
) | {
    "query_pre_attn_scalar": 256.0,
    "sliding_window": 4096,
    "sliding_window_pattern": 2,
    "layer_types": None,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_T5_KEYS = shape_keys(6, 512, 8, 2048, 32128, 512, head_dim=64, norm_eps=1e-6, **_DROPOUT) | {
    "num_decoder_layers": None,
    "feed_forward_proj": "relu",
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
}
_QWEN_VL = ModelType("qwen", {**LLAMA_BLOCK, "qkv_bias": True}, _QWEN_VL_KEYS)
_GEMMA3 = ModelType(
    "gemma",
    {**_GEMMA, "norm_placement": "both", "qk_norm": True},
    _GEMMA2_KEYS
    | {"vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6}
    | {"attn_logit_softcapping": None, "final_logit_softcapping": None}
    | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
)
_MISTRAL = ModelType(
    "mistral", LLAMA_BLOCK, MISTRAL_KEYS | {"sliding_window": 4096, "layer_types": None}
)
_MINISTRAL3_ROPE = {
    **{"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "llama_4_scaling_beta": 0.1},
    **{"original_max_position_embeddings": 16384, "mscale": 1.0, "mscale_all_dim": 1.0},
}
ERNIE_KEYS = {
    **{"norm_eps": 1e-5, "tie_word_embeddings": True, "use_bias": False},
    **{"rope_theta": 5e5, "rope_interleave": True},
}
WHOLE_QK_NORM = {"qk_norm": True, "qk_norm_kind": "whole"}
_OLMO2 = {**LLAMA_BLOCK, **WHOLE_QK_NORM, "norm_placement": "output"}
_OLMO2_KEYS = rotary_keys(32, 4096, 32, 11008, 50304, 2048, norm_eps=1e-5, attention_bias=False)
NO_ROPE_KEYS = {"no_rope_layers": None, "no_rope_layer_interval": 4, "layer_types": None}
GRANITE_KEYS = rotary_keys(32, 4096, 32, 11008, 32000, 2048, attention_bias=False) | dict.fromkeys(
    ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"), 1.0
)
_GRANITE = ModelType("granite", LLAMA_BLOCK, GRANITE_KEYS | {"mlp_bias": False})

DENSE_TYPES = {
    "gpt2": ModelType("gpt3", _GPT, _GPT2_KEYS, _GPT2_FFN),
    "gpt_bigcode": ModelType("starcoder", _GPT, _GPT2_KEYS | {"multi_query": True}, _GPT2_FFN),
    "starcoder2": ModelType(
        "starcoder",
        {"norm": "layernorm", "position": "rope"},
        rotary_keys(30, 3072, 24, 12288, 49152, 4096, num_key_value_heads=2, norm_eps=1e-5)
        | {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True, "use_bias": True}
        | {"sliding_window": None, "dropout": 0.0, "initializer_range": 0.018042},
    ),
    "llama": ModelType(
        "llama",
        LLAMA_BLOCK,
        rotary_keys(32, 4096, 32, 11008, 32000, 2048, attention_bias=False, mlp_bias=False),
    ),
    "phi3": ModelType(
        "llama",
        LLAMA_BLOCK,
        rotary_keys(
            32, 3072, 32, 8192, 32064, 4096, norm_eps=1e-5, sliding_window=None, dropout=0.0
        )
        | {"partial_rotary_factor": 1.0},
    ),
    # transformers takes a Mistral with layer_types for a Ministral.
    **dict.fromkeys(("mistral", "ministral"), _MISTRAL),
    "ministral3": ModelType(
        "mistral",
        LLAMA_BLOCK,
        rotary_keys(34, 4096, 32, 14336, 131072, 262144, num_key_value_heads=8, head_dim=128)
        | {"norm_eps": 1e-5, "sliding_window": None, "llama_4_scaling_beta": None}
        | {"rope_parameters": _MINISTRAL3_ROPE},
        {"llama_4_scaling_beta": ()},
    ),
    "qwen2": ModelType("qwen", {**LLAMA_BLOCK, "qkv_bias": True}, _QWEN_KEYS),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), _QWEN_VL),
    "qwen2_5_omni_text": ModelType(
        "qwen",
        _QWEN_VL.block,
        _QWEN_KEYS
        | rotary_keys(28, 3584, 28, 18944, 152064, 32768, num_key_value_heads=4, rope_theta=1e6)
        | {"sliding_window": 32768},
    ),
    "qwen3": ModelType(
        "qwen",
        {**LLAMA_BLOCK, "qk_norm": True},
        _QWEN_KEYS | {"head_dim": 128, "attention_bias": False},
    ),
    "qwen3_vl_text": ModelType(
        "qwen",
        {**LLAMA_BLOCK, "qk_norm": True},
        rotary_keys(32, 4096, 32, 22016, 151936, 128000, num_key_value_heads=32, head_dim=128)
        | {"rope_theta": 5e5, "attention_bias": False},
    ),
    "gemma": ModelType(
        "gemma",
        _GEMMA,
        rotary_keys(28, 3072, 16, 24576, 256000, 8192, num_key_value_heads=16, **_GEMMA_KEYS),
    ),
    "gemma2": ModelType("gemma", {**_GEMMA, "norm_placement": "both"}, _GEMMA2_KEYS),
    "gemma3_text": _GEMMA3,
    "nemotron": ModelType(
        "nemotron",
        {"norm": "layernorm", "position": "rope", "zero_centered_norm": True},
        rotary_keys(32, 6144, 48, 24576, 256000, 4096, hidden_act="relu2", norm_eps=1e-5)
        | {"partial_rotary_factor": 0.5, "initializer_range": 0.0134}
        | {"attention_bias": False, "mlp_bias": False},
    ),
    "ernie4_5": ModelType(
        "ernie",
        LLAMA_BLOCK,
        rotary_keys(18, 1024, 16, 3072, 103424, 131072, num_key_value_heads=2, head_dim=128)
        | ERNIE_KEYS,
        {"attention_dropout": (), "rope_interleave": ()},
    ),
    "olmo2": ModelType("olmo", _OLMO2, _OLMO2_KEYS),
    "olmo3": ModelType(
        "olmo",
        _OLMO2,
        _OLMO2_KEYS
        | {"sliding_window": 4096, "sliding_window_pattern": 4, "layer_types": None}
        | {"rope_theta": 5e5, "rope_local_base_freq": 5e5},
        {"sliding_window_pattern": (), "rope_local_base_freq": ()},
    ),
    "smollm3": ModelType(
        "smollm",
        LLAMA_BLOCK,
        rotary_keys(36, 2048, 16, 11008, 128256, 32768, num_key_value_heads=4, rope_theta=2e6)
        | {"tie_word_embeddings": True, "attention_bias": False, "mlp_bias": False}
        | {**WINDOW_OFF, "sliding_window": None, **NO_ROPE_KEYS},
    ),
    **dict.fromkeys(("granite", "granite4_vision_text"), _GRANITE),
    "bert": ModelType(
        "bert",
        {**_GPT, "architecture": "encoder", "norm_placement": "after", "output_bias": True},
        shape_keys(12, 768, 12, 3072, 30522, 512, hidden_act="gelu", norm_eps=1e-12, **_DROPOUT)
        | {"type_vocab_size": 2},
    ),
    "t5": ModelType("t5", _T5, _T5_KEYS, _T5_FFN),
    "mt5": ModelType(
        "mt5",
        _T5,
        _T5_KEYS
        | shape_keys(8, 512, 6, 1024, 250112, 512, tie_word_embeddings=False)
        | {"feed_forward_proj": "gated-gelu"},
        _T5_FFN,
    ),
}
