"""DeepSeek-V2, V3 and V3.2, and Moonshot's models of the same block. Other sizes take V3's.

Settings are those of the reports: arXiv:2405.04434 (V2), 2412.19437 (V3), 2502.16982 (Moonlight)
and 2507.20534 (Kimi K2). V3.2 continued from V3, and has V3's. The makers did some things that we
lack. All but Moonlight held the rate for most of the run, where ours is a cosine. Moonshot used
Muon. A batch that grew is given at its last size, and V3's `mtp_loss` at its first (0.1 after 10T
tokens). V2 had two more balance losses, by device.
"""

from dataclasses import replace
from typing import Any

from configurator.recipes.family import (
    BILLION,
    MIN_EXPERT_LAYERS,
    TINY_MODEL,
    TINY_TRAINING,
    Family,
    Size,
)
from configurator.recipes.llama import BLOCK
from configurator.recipes.sections import Indexer, LatentAttention, RopeScaling, Router
from configurator.recipes.yarn import yarn_softmax_factor

_HEAD_DIM = 192
_LATENT = LatentAttention(q_rank=1536, kv_rank=512, rope_dim=64, value_dim=128)
BIASED_SIGMOID = Router(scores="sigmoid", selection_bias="buffer")


def _long_context(factor: float, mscale: float, **betas: Any) -> dict[str, Any]:
    scaling = RopeScaling(
        kind="yarn", factor=factor, original_positions=4096, attention_factor=1.0, **betas
    )
    scale = yarn_softmax_factor(factor, mscale) * _HEAD_DIM**-0.5
    return {"rope_scaling": scaling, "attention_scale": scale}


_V2_BLOCK = {**_long_context(40, 0.707), "vocab": 102400, "top_k": 6, "normalize_top_k": False}
_16B = {
    "latent_attention": replace(_LATENT, q_rank=None),
    "experts": 64,
    "top_k": 6,
    "expert_ffn": 1408,
    "shared_expert_ffn": 2816,
}
_V2_LITE = {**_V2_BLOCK, **_16B}
_V2 = {
    **_V2_BLOCK,
    "experts": 160,
    "expert_ffn": 1536,
    "shared_expert_ffn": 3072,
    "router": Router(groups=8, top_groups=3, best_per_group=1, scale=16.0),
}
_V3 = {
    **_long_context(40, 1),
    "dense_layers": 3,
    "router": replace(BIASED_SIGMOID, groups=8, top_groups=4, scale=2.5),
    "mtp_layers": 1,
}
_V32 = {**_V3, "indexer": Indexer(heads=64, head_dim=128, top_k=2048)}
_MOONSHOT = {"vocab": 163840, "rope_theta": 5e4, "init_std": 0.02}
_MOONLIGHT = {
    **_MOONSHOT,
    **_16B,
    "max_positions": 8192,
    "norm_eps": 1e-5,
    "router": replace(BIASED_SIGMOID, scale=2.446),
}
_K2 = {
    **_MOONSHOT,
    **_long_context(32, 1, beta_fast=1.0),
    "max_positions": 131072,
    "experts": 384,
    "router": replace(BIASED_SIGMOID, scale=2.827),
}
_TINY = {
    **TINY_MODEL,
    "head_dim": 24,
    "latent_attention": LatentAttention(q_rank=48, kv_rank=32, rope_dim=8, value_dim=16),
    "experts": 16,
    "top_k": 4,
    "expert_ffn": 32,
    "shared_expert_ffn": 32,
    "router": replace(BIASED_SIGMOID, groups=4, top_groups=2, scale=2.5),
    "mtp_layers": 1,
    "init_std": 0.02,
}


def _run(gbs: int, billions: int, tokenizer: str, balance: float = 1e-3) -> dict[str, Any]:
    tokens = billions * BILLION
    return {"gbs": gbs, "tokens": tokens, "tokenizer": tokenizer, "expert_balance_loss": balance}


_V2_LITE_RUN = _run(4608, 5700, "deepseek-ai/DeepSeek-V2-Lite")
_V2_RUN = _run(9216, 8100, "deepseek-ai/DeepSeek-V2", balance=3e-3)
_V32_RUN = {"tokenizer": "deepseek-ai/DeepSeek-V3.2"}
_MOONLIGHT_RUN = {**_run(4096, 5700, "moonshotai/Moonlight-16B-A3B"), "seq": 8192}
_K2_RUN = {**_run(16384, 15500, "moonshotai/Kimi-K2-Instruct"), "schedule": {"warmup_steps": 500}}

FAMILY = Family(
    name="deepseek",
    block={
        **BLOCK,
        "head_dim": _HEAD_DIM,
        "vocab": 129280,
        "max_positions": 163840,
        "norm_eps": 1e-6,
        "qk_norm": True,
        "latent_attention": _LATENT,
        "dense_layers": 1,
        "experts": 256,
        "top_k": 8,
        "expert_ffn": 2048,
        "shared_expert_ffn": 2048,
        "init_std": 0.006,
    },
    training={**_run(15360, 14800, "deepseek-ai/DeepSeek-V3", 1e-4), "seq": 4096, "mtp_loss": 0.3},
    rows={
        "deepseek_tiny": Size(4, 64, 4, 4, 192, 1e-3, _TINY, TINY_TRAINING),
        "deepseek_v2_lite": Size(27, 2048, 16, 16, 10944, 4.2e-4, _V2_LITE, _V2_LITE_RUN),
        "deepseek_v2": Size(60, 5120, 128, 128, 12288, 2.4e-4, _V2, _V2_RUN),
        "deepseek_v3": Size(61, 7168, 128, 128, 18432, 2.2e-4, _V3),
        "deepseek_v32": Size(61, 7168, 128, 128, 18432, 2.2e-4, _V32, _V32_RUN),
        "moonlight_16b_a3b": Size(27, 2048, 16, 16, 11264, 4.2e-4, _MOONLIGHT, _MOONLIGHT_RUN),
        "kimi_k2": Size(61, 7168, 64, 64, 18432, 2e-4, _K2, _K2_RUN),
    },
    template="deepseek_v3",
    published_sizes={16: "deepseek_v2_lite", 236: "deepseek_v2", 671: "deepseek_v3"},
    min_layers=MIN_EXPERT_LAYERS,
)
pretrain_recipe = FAMILY.pretrain_recipe
