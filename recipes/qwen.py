"""Qwen 2.5 and 3, dense and with experts. Other sizes take Qwen 3's block.

Batches and learning rates are not published; these are Llama 2's.
"""

from dataclasses import replace

from configurator.recipes.family import TRILLION, Family, Size
from configurator.recipes.llama import BLOCK

_V25 = {"qk_norm": False, "qkv_bias": True, "vocab": 152064, "max_positions": 131072}
_V25_SMALL = {**_V25, "vocab": 151936, "tied": True}
_V25_SHORT = {**_V25_SMALL, "max_positions": 32768}
_V25_RUN = {"tokens": 18 * TRILLION, "tokenizer": "Qwen/Qwen2.5-7B"}
_TIED = {"tied": True}
_EXPERTS = {"experts": 128, "top_k": 8}
_EXPERT_RUN = {"gbs": 2048, "expert_balance_loss": 0.001}

FAMILY = Family(
    name="qwen",
    block={
        **BLOCK,
        "head_dim": 128,
        "vocab": 151936,
        "max_positions": 40960,
        "norm_eps": 1e-6,
        "qk_norm": True,
        "rope_theta": 1e6,
    },
    training={"seq": 4096, "gbs": 1024, "tokens": 36 * TRILLION, "tokenizer": "Qwen/Qwen3-8B"},
    rows={
        "qwen25_0p5b": Size(24, 896, 14, 2, 4864, 3e-4, {**_V25_SHORT, "head_dim": 64}, _V25_RUN),
        "qwen25_1p5b": Size(28, 1536, 12, 2, 8960, 3e-4, _V25_SMALL, _V25_RUN),
        "qwen25_3b": Size(36, 2048, 16, 2, 11008, 3e-4, _V25_SHORT, _V25_RUN),
        "qwen25_7b": Size(28, 3584, 28, 4, 18944, 3e-4, _V25, _V25_RUN),
        "qwen25_14b": Size(48, 5120, 40, 8, 13824, 3e-4, _V25, _V25_RUN),
        "qwen25_32b": Size(64, 5120, 40, 8, 27648, 1.5e-4, _V25, _V25_RUN),
        "qwen25_72b": Size(80, 8192, 64, 8, 29568, 1.5e-4, _V25, _V25_RUN),
        "qwen3_0p6b": Size(28, 1024, 16, 8, 3072, 3e-4, _TIED),
        "qwen3_1p7b": Size(28, 2048, 16, 8, 6144, 3e-4, _TIED),
        "qwen3_4b": Size(36, 2560, 32, 8, 9728, 3e-4, _TIED),
        "qwen3_8b": Size(36, 4096, 32, 8, 12288, 3e-4),
        "qwen3_14b": Size(40, 5120, 40, 8, 17408, 3e-4),
        "qwen3_32b": Size(64, 5120, 64, 8, 25600, 1.5e-4),
        "qwen3_30b_a3b": Size(
            48, 2048, 32, 4, 6144, 3e-4, {**_EXPERTS, "expert_ffn": 768}, _EXPERT_RUN
        ),
        "qwen3_235b_a22b": Size(
            94, 4096, 64, 4, 12288, 1.5e-4, {**_EXPERTS, "expert_ffn": 1536}, _EXPERT_RUN
        ),
    },
    template="qwen3_8b",
)
# The same presets, with other sizes scaled from a mixture of experts.
MOE_FAMILY = replace(FAMILY, template="qwen3_30b_a3b")
pretrain_recipe = FAMILY.pretrain_recipe
