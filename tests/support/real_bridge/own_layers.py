"""Small configs of the models whose layers only Bridge has, and jobs for them."""

from dataclasses import replace

from configurator import modify_cfg
from configurator.huggingface.reading import model_of
from tests.support.real_megatron.jobs import job

SEQ = 128
_SMALL = {
    "num_hidden_layers": 6,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
    "max_position_embeddings": SEQ,
    "pad_token_id": None,
}
_GEMMA = _SMALL | {"head_dim": 32, "query_pre_attn_scalar": 3, "sliding_window": 24}
_GEMMA2 = _GEMMA | {"model_type": "gemma2", "initializer_range": 0.05}
_GEMMA3 = _GEMMA | {"model_type": "gemma3_text", "sliding_window_pattern": 3}
_SPARSE = _SMALL | {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 48,
    "index_n_heads": 32,
    "index_topk": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 32,
    "num_nextn_predict_layers": 0,
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.1,
}
_LINEAR = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1, "mscale_all_dim": 1}
_TYPES = [f"{x}_attention" for x in ("full", "sliding", "sliding", "sliding", "full", "sliding")]

CONFIGS = {
    "gemma2": _GEMMA2 | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma2-one-cap-no-window": _GEMMA2 | {"attn_logit_softcapping": None, "sliding_window": SEQ},
    "gemma2-no-caps": _GEMMA2 | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    "gemma3": _GEMMA3,
    "gemma3-scaled-rope": _GEMMA3 | {"rope_parameters": _LINEAR},
    "gemma3-irregular": _GEMMA3 | {"layer_types": _TYPES, "tie_word_embeddings": False},
    "gemma3-wide-window": _GEMMA3 | {"sliding_window": 2 * SEQ},
    "olmoe": _SMALL | {"model_type": "olmoe", "num_experts": 8, "num_experts_per_tok": 2},
    "minimax": _SMALL
    | {"model_type": "minimax_m2", "head_dim": 32, "num_local_experts": 8, "num_mtp_modules": 0}
    | {"num_experts_per_tok": 2, "bos_token_id": 1, "eos_token_id": 2},
    "deepseek-v32": _SPARSE
    | {"model_type": "deepseek_v32"}
    | {"rope_parameters": _YARN | {"original_max_position_embeddings": SEQ // 4}},
    "glm5-shared-indexers": _SPARSE
    | {"model_type": "glm_moe_dsa", "index_topk_freq": 3, "index_skip_topk_offset": 2},
}


def job_for(config):
    base = job("llama_tiny", gpus=1, engine="bridge", seq=SEQ)
    # The same model with its rotated pairs in another order, which only given weights tell apart.
    is_interleaved = config["model_type"] == "glm_moe_dsa"
    words = ("model.dsa_indexer_rope_interleaved=true",) if is_interleaved else ()
    launch = replace(base.launch, extra_args=words)
    return modify_cfg(replace(base, model=model_of(config), launch=launch), tp=1)
