"""Model types with experts, latent attention or recurrent layers, and transformers' defaults."""

from typing import Any

from configurator.huggingface.dense_types import (
    ERNIE_KEYS,
    GRANITE_KEYS,
    LLAMA_BLOCK,
    MISTRAL_KEYS,
    NO_ROPE_KEYS,
    WHOLE_QK_NORM,
    WINDOW_OFF,
)
from configurator.huggingface.keys import ModelType, rotary_keys, shape_keys


def _experts(count: int, top_k: int | None, ffn: int | None = None, **more: Any) -> dict[str, Any]:
    """Return the keys of experts. Without `ffn`, their width is `intermediate_size`."""
    width = {"moe_intermediate_size": ffn} if ffn else {}
    return {"num_local_experts": count, "num_experts_per_tok": top_k, **width, **more}


def _routing(scale: float, groups: int | None = 1, top_groups: int | None = 1) -> dict[str, Any]:
    return {"routed_scaling_factor": scale, "n_group": groups, "topk_group": top_groups}


def _latent(q_rank: int, nope_dim: int, value_dim: int) -> dict[str, Any]:
    return {
        **{"q_lora_rank": q_rank, "kv_lora_rank": 512, "v_head_dim": value_dim},
        **{"qk_nope_head_dim": nope_dim, "qk_rope_head_dim": 64, "rope_interleave": True},
    }


def _indexer(heads: int) -> dict[str, Any]:
    return {"index_n_heads": heads, "index_head_dim": 128, "index_topk": 2048, "layer_types": None}


_BALANCED: dict[str, Any] = {"router_aux_loss_coef": 0.001}
_BIASED_SIGMOID = {"router": {"scores": "sigmoid", "selection_bias": "buffer"}}
_QK_NORM = {**LLAMA_BLOCK, "qk_norm": True}

# Qwen.
_QWEN_LAYERS = {"decoder_sparse_step": 1, "mlp_only_layers": None, **_BALANCED}
_QWEN_EXPERTS = {**WINDOW_OFF, **_QWEN_LAYERS, "norm_topk_prob": False}
_QWEN_NEXT = {**_QK_NORM, "zero_centered_norm": True, "attention_gate": True}
_QWEN_NEXT_MOE = {**_QWEN_NEXT, "shared_expert_gate": True}
_GATED_DELTA_KEYS = {
    **{"head_dim": 256, "attention_bias": False, "partial_rotary_factor": 0.25},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    **{"full_attention_interval": 4, "layer_types": None, "num_nextn_predict_layers": 0},
}
_NUM_EXPERTS = {"num_local_experts": ("num_experts",)}
_NUM_EXPERTS_FIRST = {"num_local_experts": ("num_experts", "num_local_experts")}

# DeepSeek, and GLM, which follows it.
_DEEPSEEK_V3 = {**_QK_NORM, **_BIASED_SIGMOID}
_DEEPSEEK_KEYS = {
    **{"n_shared_experts": 1, "norm_topk_prob": True, "first_k_dense_replace": 3},
    **{"attention_bias": False, "num_nextn_predict_layers": 0},
}
_DEEPSEEK_V3_KEYS = (
    rotary_keys(61, 7168, 128, 18432, 129280, 4096, **_DEEPSEEK_KEYS)
    | _experts(256, 8, 2048, **_routing(2.5, 8, 4))
    | _latent(1536, 128, 128)
)
_ROUTED = {"num_local_experts": ("num_local_experts", "n_routed_experts")}
_WITH_INDEXER = {
    "num_local_experts": ("num_local_experts", "num_experts", "n_routed_experts"),
    "rope_interleave": (),
}
_V3_IGNORES = {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_DEEPSEEK_V3_TYPE = ModelType(
    "deepseek",
    _DEEPSEEK_V3,
    _DEEPSEEK_V3_KEYS | {"num_nextn_predict_layers": 1},
    _ROUTED,
    _V3_IGNORES,
)
_GLM4_MOE_KEYS = (
    rotary_keys(46, 4096, 96, 10944, 151552, 131072, num_key_value_heads=8, norm_eps=1e-5)
    | _experts(128, 8, 1408, **_routing(1.0), n_shared_experts=1, norm_topk_prob=True)
    | {"first_k_dense_replace": 1, "partial_rotary_factor": 0.5, "qkv_bias": False}
)
_GLM4_MOE_SPELLINGS = {**_ROUTED, "qkv_bias": ("attention_bias",)}

_GPT_OSS = {
    **LLAMA_BLOCK,
    **{"activation": "quick_gelu", "glu_offset": 1.0, "ffn_bias": True, "attention_sinks": True},
}
_GPT_OSS_ROPE = {
    **{"rope_type": "yarn", "factor": 32.0, "truncate": False},
    "original_max_position_embeddings": 4096,
}
_GRANITE_MOE_KEYS = GRANITE_KEYS | _experts(8, 2, **_BALANCED)
_LOCAL_EXPERTS = {"num_local_experts": ("num_local_experts",)}

EXPERT_TYPES = {
    "mixtral": ModelType(
        "mixtral",
        LLAMA_BLOCK,
        MISTRAL_KEYS
        | {"norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
        | _experts(8, 2, **_BALANCED),
        _NUM_EXPERTS_FIRST,
    ),
    "qwen2_moe": ModelType(
        "qwen_moe",
        {**LLAMA_BLOCK, "shared_expert_gate": True},
        rotary_keys(24, 2048, 16, 5632, 151936, 32768, num_key_value_heads=16, **_QWEN_EXPERTS)
        | _experts(60, 4, 1408, shared_expert_intermediate_size=5632)
        | {"qkv_bias": True, "max_window_layers": 28, "layer_types": None},
        _NUM_EXPERTS,
    ),
    "qwen3_moe": ModelType(
        "qwen_moe",
        _QK_NORM,
        rotary_keys(24, 2048, 32, 6144, 151936, 32768, num_key_value_heads=4, **_QWEN_EXPERTS)
        | _experts(128, 8, 768, attention_bias=False),
    ),
    "qwen3_vl_moe_text": ModelType(
        "qwen_moe",
        _QK_NORM,
        rotary_keys(24, 2048, 16, 5632, 151936, 128000, num_key_value_heads=16, rope_theta=5e5)
        | _experts(60, 4, 1408, attention_bias=False, **_QWEN_LAYERS),
    ),
    "qwen3_omni_moe_text": ModelType(
        "qwen_moe",
        _QK_NORM,
        rotary_keys(28, 2048, 28, 18944, 3584, 32768, num_key_value_heads=4, rope_theta=1e6)
        | _experts(128, 8, 768, attention_bias=False, norm_topk_prob=True, **_QWEN_LAYERS),
        _NUM_EXPERTS,
        {"sliding_window": None},
    ),
    "qwen3_next": ModelType(
        "qwen_next",
        _QWEN_NEXT_MOE,
        rotary_keys(48, 2048, 16, 5632, 151936, 32768, num_key_value_heads=2, **_GATED_DELTA_KEYS)
        | _experts(512, 10, 512, shared_expert_intermediate_size=512, norm_topk_prob=True)
        | _QWEN_LAYERS,
        _NUM_EXPERTS,
    ),
    "qwen3_5_text": ModelType(
        "qwen_next",
        _QWEN_NEXT,
        rotary_keys(32, 4096, 16, 12288, 248320, 32768, num_key_value_heads=4, **_GATED_DELTA_KEYS),
    ),
    "qwen3_5_moe_text": ModelType(
        "qwen_next",
        _QWEN_NEXT_MOE,
        rotary_keys(40, 2048, 16, 512, 248320, 32768, num_key_value_heads=2, **_GATED_DELTA_KEYS)
        | _experts(256, 8, 512, shared_expert_intermediate_size=512, **_BALANCED),
        {**_NUM_EXPERTS, "intermediate_size": ("moe_intermediate_size",)},
    ),
    "deepseek_v2": ModelType(
        "deepseek",
        {**_QK_NORM, "normalize_top_k": False},
        rotary_keys(32, 4096, 32, 11008, 102400, 2048, **_DEEPSEEK_KEYS, mlp_bias=False)
        | _experts(64, None, 1407, **_routing(1.0, None, None), topk_method="greedy")
        | {"n_shared_experts": 2, "first_k_dense_replace": 0, **_latent(1536, 128, 128)},
        {"num_local_experts": ("num_experts", "n_routed_experts"), "rope_interleave": ()},
        {"moe_layer_freq": 1, "scoring_func": "softmax", "norm_topk_prob": False},
    ),
    # transformers knows kimi_k2 only inside kimi_k25, where it is a deepseek_v3.
    **dict.fromkeys(("deepseek_v3", "kimi_k2"), _DEEPSEEK_V3_TYPE),
    "deepseek_v32": ModelType(
        "deepseek",
        _DEEPSEEK_V3,
        _DEEPSEEK_V3_KEYS
        | {"max_position_embeddings": 163840, "mlp_layer_types": None, **_indexer(64)},
        _WITH_INDEXER,
        _V3_IGNORES,
    ),
    "glm4_moe": ModelType(
        "glm",
        {**LLAMA_BLOCK, **_BIASED_SIGMOID},
        _GLM4_MOE_KEYS | {"use_qk_norm": False, "num_nextn_predict_layers": 1},
        _GLM4_MOE_SPELLINGS,
    ),
    "glm4v_moe_text": ModelType(
        "glm",
        {**LLAMA_BLOCK, **_BIASED_SIGMOID},
        _GLM4_MOE_KEYS
        | {"vocab_size": 151424, "max_position_embeddings": 65536, "qkv_bias": True}
        | {"router_aux_loss_coef": 0.0001, "num_nextn_predict_layers": 0},
        _GLM4_MOE_SPELLINGS,
        {"use_qk_norm": False},
    ),
    "glm4_moe_lite": ModelType(
        "glm",
        _DEEPSEEK_V3,
        rotary_keys(47, 2048, 20, 10240, 154880, 202752, norm_eps=1e-5, **_DEEPSEEK_KEYS)
        | _experts(64, 4, 1536, **_routing(1.8), first_k_dense_replace=1, mlp_layer_types=None)
        | _latent(768, 192, 256),
        {**_ROUTED, "qk_rope_head_dim": ("head_dim", "qk_rope_head_dim")}
        | {"first_k_dense_replace": ()},
        {**_V3_IGNORES, "first_k_dense_replace": 1},
    ),
    "glm_moe_dsa": ModelType(
        "glm",
        _DEEPSEEK_V3,
        rotary_keys(78, 6144, 64, 12288, 154880, 202752, norm_eps=1e-5, **_DEEPSEEK_KEYS)
        | _experts(256, 8, 2048, **_routing(2.5), mlp_layer_types=None)
        | {**_latent(2048, 192, 256), **_indexer(32)}
        | {"indexer_types": None, "index_topk_freq": 1, "index_skip_topk_offset": 2}
        | {"index_topk_pattern": None},
        _WITH_INDEXER,
        _V3_IGNORES,
    ),
    "ernie4_5_moe": ModelType(
        "ernie",
        {**LLAMA_BLOCK, "router": {"selection_bias": "parameter"}},
        rotary_keys(28, 2560, 20, 12288, 103424, 131072, num_key_value_heads=4, **ERNIE_KEYS)
        | _experts(64, 6, 1536, n_shared_experts=2, num_nextn_predict_layers=0, **_BALANCED)
        | {"moe_layer_start_index": 1, "moe_layer_end_index": -1, "decoder_sparse_step": 1},
        {
            "num_local_experts": ("num_experts", "moe_num_experts"),
            "num_experts_per_tok": ("num_experts_per_tok", "moe_k"),
            "n_shared_experts": ("moe_num_shared_experts",),
            "decoder_sparse_step": ("moe_layer_interval",),
            **dict.fromkeys(("attention_dropout", "rope_interleave"), ()),
        },
    ),
    # Its files say router_aux_loss_coef: 0.9, which is no weight to train with.
    "gpt_oss": ModelType(
        "gpt_oss",
        _GPT_OSS,
        rotary_keys(36, 2880, 64, 2880, 201088, 131072, num_key_value_heads=8, head_dim=64)
        | _experts(128, 4, swiglu_limit=7.0, swiglu_alpha=1.702, norm_eps=1e-5)
        | {"sliding_window": 128, "sliding_window_pattern": 2, "layer_types": None}
        | {"rope_theta": 1.5e5, "rope_parameters": _GPT_OSS_ROPE, "attention_bias": True},
        {**_NUM_EXPERTS_FIRST, "sliding_window_pattern": (), "hidden_act": ()},
    ),
    "nemotron_h": ModelType(
        "nemotron_h",
        {"norm": "rmsnorm", "position": "none", **_BIASED_SIGMOID},
        shape_keys(4, 4096, 32, 21504, 131072, 4096, num_key_value_heads=8, head_dim=128)
        | {"tie_word_embeddings": False, "hidden_act": "relu2", "norm_eps": 1e-5}
        | {"attention_dropout": 0.0, "mlp_bias": False}
        | {"layer_types": None, "hybrid_override_pattern": "ME*-", "num_nextn_predict_layers": 0}
        | {"mtp_layers_block_type": None, "mtp_hybrid_override_pattern": "*E"}
        | {"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
        | {"conv_kernel": 4, "chunk_size": 128, "mamba_hidden_act": "silu"}
        | {"use_conv_bias": True, "mamba_bias": False, "time_step_limit": None}
        | _experts(8, 2, 7688, **_routing(1.0), norm_topk_prob=True, moe_latent_size=None)
        | {"shared_expert_intermediate_size": 7688},
        {
            **_ROUTED,
            **dict.fromkeys(("num_hidden_layers", "tie_word_embeddings"), ()),
            "hidden_act": ("mlp_hidden_act",),
            "norm_eps": ("layer_norm_epsilon",),
            "layer_types": ("layer_types", "layers_block_type"),
            "shared_expert_intermediate_size": ("moe_shared_expert_intermediate_size",),
            "n_groups": ("mamba_n_groups", "n_groups"),
            "conv_kernel": ("mamba_d_conv", "conv_kernel"),
            "chunk_size": ("mamba_chunk_size", "chunk_size"),
            "use_conv_bias": ("mamba_conv_bias", "use_conv_bias"),
            "mamba_bias": ("use_bias",),
            "time_step_limit": ("mamba_dt_limit", "time_step_limit"),
        },
        {"tie_word_embeddings": False, "attention_bias": False, "mamba_proj_bias": False}
        | {"sliding_window": None, "hidden_dropout": 0, "residual_in_fp32": False},
    ),
    "llama4_text": ModelType(
        "llama",
        {**LLAMA_BLOCK, "router": {"scores": "sigmoid", "weighs_input": True}}
        | {"normalize_top_k": False, "chunked_window": True, "qk_norm_kind": "l2"},
        rotary_keys(48, 5120, 40, 16384, 202048, 131072, num_key_value_heads=8, head_dim=128)
        | {"norm_eps": 1e-5, "rope_theta": 5e5, "rope_interleave": True, "attention_bias": False}
        | _experts(16, 1, 8192, n_shared_experts=1, moe_layers=None, decoder_sparse_step=1)
        | {"sliding_window": 8192, "use_qk_norm": True, **NO_ROPE_KEYS, **_BALANCED}
        | {"attn_temperature_tuning": True, "floor_scale": 8192, "attn_scale": 0.1},
        {
            **_LOCAL_EXPERTS,
            **dict.fromkeys(("n_shared_experts", "rope_interleave"), ()),
            "intermediate_size": ("intermediate_size_mlp",),
            "moe_intermediate_size": ("intermediate_size",),
            "decoder_sparse_step": ("interleave_moe_layer_step",),
            "sliding_window": ("attention_chunk_size",),
        },
    ),
    "olmoe": ModelType(
        "olmo",
        {**LLAMA_BLOCK, **WHOLE_QK_NORM},
        rotary_keys(16, 2048, 16, 2048, 50304, 4096, norm_eps=1e-5, attention_bias=False)
        | _experts(64, 8, norm_topk_prob=False, router_aux_loss_coef=0.01, clip_qkv=None),
    ),
    "minimax_m2": ModelType(
        "minimax",
        {**LLAMA_BLOCK, **WHOLE_QK_NORM, **_BIASED_SIGMOID},
        rotary_keys(62, 3072, 48, 1536, 200064, 196608, num_key_value_heads=8, head_dim=128)
        | {"rope_theta": 5e6, "partial_rotary_factor": None, "rotary_dim": None}
        | _experts(256, 8, **_BALANCED),
        _NUM_EXPERTS_FIRST,
        {"use_qk_norm": True, "qk_norm_type": "per_layer", "use_mtp": False}
        | {"scoring_func": "sigmoid", "use_routing_bias": True, "shared_intermediate_size": 0},
    ),
    "granitemoe": ModelType("granite", LLAMA_BLOCK, _GRANITE_MOE_KEYS, _LOCAL_EXPERTS),
    "granitemoeshared": ModelType(
        "granite",
        LLAMA_BLOCK,
        _GRANITE_MOE_KEYS | {"shared_expert_intermediate_size": 0},
        {**_LOCAL_EXPERTS, "shared_expert_intermediate_size": ("shared_intermediate_size",)},
    ),
}
