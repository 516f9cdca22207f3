"""DeepSeek."""

import math
from dataclasses import replace
from typing import Any

from configurator.recipes.family import TINY_MODEL, TINY_TRAINING, Family, Size
from configurator.recipes.llama import BLOCK
from configurator.recipes.sections import LatentAttention, RopeScaling, Router

_LATENT = LatentAttention(q_rank=1536, kv_rank=512, rope_dim=64, value_dim=128)
_ROUTER = Router(scores="sigmoid", selection_bias="buffer", groups=8, top_groups=4, scale=2.5)
_V3: dict[str, Any] = {
    "rope_scaling": RopeScaling(
        kind="yarn", factor=40, original_positions=4096, attention_factor=1.0
    ),
    "attention_scale": (1 + 0.1 * math.log(40)) ** 2 * 192**-0.5,
}
_TINY = {
    **TINY_MODEL,
    "head_dim": 24,
    "latent_attention": LatentAttention(q_rank=48, kv_rank=32, rope_dim=8, value_dim=16),
    "dense_layers": 1,
    "experts": 16,
    "top_k": 4,
    "expert_ffn": 32,
    "shared_expert_ffn": 32,
    "router": replace(_ROUTER, groups=4, top_groups=2),
    "init_std": 0.02,
}

FAMILY = Family(
    name="deepseek",
    block={
        **BLOCK,
        "head_dim": 192,
        "vocab": 129280,
        "max_positions": 163840,
        "norm_eps": 1e-6,
        "qk_norm": True,
        "latent_attention": _LATENT,
        "dense_layers": 3,
        "experts": 256,
        "top_k": 8,
        "expert_ffn": 2048,
        "shared_expert_ffn": 2048,
        "router": _ROUTER,
        "mtp_layers": 1,
        "init_std": 0.006,
    },
    training={
        "seq": 4096,
        "gbs": 15360,
        "tokens": 14800 * 10**9,
        "expert_balance_loss": 1e-4,
        "mtp_loss": 0.3,
        "tokenizer": "deepseek-ai/DeepSeek-V3",
    },
    rows={
        "deepseek_tiny": Size(4, 64, 4, 4, 192, 1e-3, _TINY, TINY_TRAINING),
        "deepseek_v3": Size(61, 7168, 128, 128, 18432, 2.2e-4, _V3),
    },
    template="deepseek_v3",
)
pretrain_recipe = FAMILY.pretrain_recipe
