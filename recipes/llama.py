"""Llama 2 to 4. Other sizes take Llama 3's block.

Llama 4's model card gives the tokens; the other settings are Llama 3's. These are the text
parts of its Instruct models.
"""

from typing import Any

from configurator.recipes.family import TINY_MODEL, TINY_TRAINING, TRILLION, Family, Size
from configurator.recipes.sections import QueryScaling, RopeScaling, Router

BLOCK = {"tied": False, "activation": "silu", "gated": True, "norm": "rmsnorm", "position": "rope"}


def _long_context(factor: float) -> dict[str, Any]:
    scaling = RopeScaling(kind="llama3", factor=factor, original_positions=8192)
    return {"max_positions": 131072, "rope_scaling": scaling}


_V2 = {"vocab": 32000, "max_positions": 4096, "rope_theta": 1e4}
_V2_RUN = {
    "seq": 4096,
    "gbs": 1024,
    "tokens": 2 * TRILLION,
    "tokenizer": "meta-llama/Llama-2-7b-hf",
}
_V31 = _long_context(8)
_V32 = {**_long_context(32), "tied": True}
_V32_RUN = {"tokens": 9 * TRILLION}
_LARGEST_RUN = {"gbs": 2048, "schedule": {"warmup_steps": 8000, "min_lr_fraction": 0.01}}
_V4 = {
    "vocab": 202048,
    "sliding_window": 8192,
    "chunked_window": True,
    "full_attention_every": 4,
    "rope_pattern": "RRRN",
    "query_scaling": QueryScaling(beta=0.1, positions=8192, only_without_rope=True),
    "top_k": 1,
    "expert_ffn": 8192,
    "shared_expert_ffn": 8192,
    "normalize_top_k": False,
    "router": Router(scores="sigmoid", weighs_input=True),
}
_SCOUT_ROPE = RopeScaling(kind="llama3", factor=16, original_positions=8192, high_freq_factor=1)
_SCOUT = {
    **_V4,
    "max_positions": 10485760,
    "rope_scaling": _SCOUT_ROPE,
    "experts": 16,
    "qk_norm": True,
    "qk_norm_kind": "l2",
}
_MAVERICK = {**_V4, "max_positions": 1048576, "experts": 128, "ffn_pattern": "DE"}
_V4_RUN = {"expert_balance_loss": 0.001, "tokenizer": "meta-llama/Llama-4-Scout-17B-16E"}
_SCOUT_RUN = {**_V4_RUN, "tokens": 40 * TRILLION}
_MAVERICK_RUN = {**_V4_RUN, "tokens": 22 * TRILLION}

FAMILY = Family(
    name="llama",
    block={**BLOCK, "vocab": 128256, "max_positions": 8192, "rope_theta": 5e5},
    training={
        "seq": 8192,
        "gbs": 512,
        "tokens": 15 * TRILLION,
        "tokenizer": "meta-llama/Meta-Llama-3-8B",
    },
    rows={
        "llama_tiny": Size(4, 64, 4, 2, 192, 1e-3, TINY_MODEL, TINY_TRAINING),
        "llama2_7b": Size(32, 4096, 32, 32, 11008, 3e-4, _V2, _V2_RUN),
        "llama2_13b": Size(40, 5120, 40, 40, 13824, 3e-4, _V2, _V2_RUN),
        "llama2_70b": Size(80, 8192, 64, 8, 28672, 1.5e-4, _V2, _V2_RUN),
        "llama3_8b": Size(32, 4096, 32, 8, 14336, 3e-4),
        "llama3_70b": Size(80, 8192, 64, 8, 28672, 1.5e-4),
        "llama31_8b": Size(32, 4096, 32, 8, 14336, 3e-4, _V31),
        "llama31_70b": Size(80, 8192, 64, 8, 28672, 1.5e-4, _V31),
        "llama31_405b": Size(126, 16384, 128, 8, 53248, 8e-5, _V31, _LARGEST_RUN),
        "llama32_1b": Size(16, 2048, 32, 8, 8192, 3e-4, _V32, _V32_RUN),
        "llama32_3b": Size(28, 3072, 24, 8, 8192, 3e-4, _V32, _V32_RUN),
        "llama4_scout": Size(48, 5120, 40, 8, 16384, 3e-4, _SCOUT, _SCOUT_RUN),
        "llama4_maverick": Size(48, 5120, 40, 8, 16384, 3e-4, _MAVERICK, _MAVERICK_RUN),
    },
    template="llama3_8b",
    published_sizes={
        7: "llama2_7b",
        8: "llama3_8b",
        13: "llama2_13b",
        70: "llama3_70b",
        405: "llama31_405b",
    },
)
pretrain_recipe = FAMILY.pretrain_recipe
