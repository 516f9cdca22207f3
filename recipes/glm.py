"""GLM-4.5 to GLM-5. Other sizes take GLM-4.5's block.

Settings are those of the reports: arXiv:2508.06471 (GLM-4.5) and GLM-5's, which changes the rate
and the tokens. The makers used Muon, which we lack. Their batch grew to the size given here, and
`mtp_loss` was lowered late in the run. We found no length for the warm-up, nor figures for
GLM-4.5-Air, GLM-4.7-Flash and GLM-5.2, which take those of GLM-4.5 and GLM-5.
"""

from dataclasses import replace
from typing import Any

from configurator.recipes.bands import bands_with_head_dim
from configurator.recipes.deepseek import BIASED_SIGMOID
from configurator.recipes.family import (
    BILLION,
    MIN_EXPERT_LAYERS,
    TINY_MODEL,
    TINY_TRAINING,
    TRILLION,
    Family,
    Size,
)
from configurator.recipes.llama import BLOCK
from configurator.recipes.sections import Indexer, LatentAttention


def _experts(count: int, ffn: int, scale: float, dense_layers: int) -> dict[str, Any]:
    return {
        "dense_layers": dense_layers,
        "experts": count,
        "expert_ffn": ffn,
        "shared_expert_ffn": ffn,
        "router": replace(BIASED_SIGMOID, scale=scale),
    }


def _latent(q_rank: int) -> dict[str, Any]:
    return {
        "head_dim": 256,
        "vocab": 154880,
        "max_positions": 202752,
        "qkv_bias": False,
        "rope_fraction": 1.0,
        "latent_attention": LatentAttention(q_rank=q_rank, kv_rank=512, rope_dim=64, value_dim=256),
    }


_INDEXER = Indexer(heads=32, head_dim=128, top_k=2048)
_TINY = {**TINY_MODEL, **_experts(8, 32, 2.5, dense_layers=1), "head_dim": 16, "top_k": 2}
_AIR = {**_experts(128, 1408, 1.0, dense_layers=1), "qk_norm": False}
_FLASH = {**_latent(768), **_experts(64, 1536, 1.8, dense_layers=1), "top_k": 4}
_V5 = {**_latent(2048), **_experts(256, 2048, 2.5, dense_layers=3), "indexer": _INDEXER}
_V52 = {
    **_V5,
    "max_positions": 1048576,
    "rope_theta": 8e6,
    "indexer": replace(_INDEXER, pattern="FF" + "FSSS" * 19),
}
_FLASH_RUN = {"tokenizer": "zai-org/GLM-4.7-Flash"}
_V5_RUN = {
    "tokens": 28500 * BILLION,
    "tokenizer": "zai-org/GLM-5",
    "schedule": {"min_lr_fraction": 0.2},
}

FAMILY = Family(
    name="glm",
    block={
        **BLOCK,
        **_experts(160, 1536, 2.5, dense_layers=3),
        "top_k": 8,
        "head_dim": 128,
        "vocab": 151552,
        "max_positions": 131072,
        "qk_norm": True,
        "qkv_bias": True,
        "rope_theta": 1e6,
        "rope_fraction": 0.5,
        "mtp_layers": 1,
    },
    training={
        "seq": 4096,
        "gbs": 16384,
        "tokens": 23 * TRILLION,
        "expert_balance_loss": 1e-4,
        "mtp_loss": 0.3,
        "tokenizer": "zai-org/GLM-4.5",
    },
    rows={
        "glm_tiny": Size(4, 64, 8, 4, 192, 1e-3, _TINY, TINY_TRAINING),
        "glm45_air": Size(46, 4096, 96, 8, 10944, 2.5e-4, _AIR),
        "glm45": Size(92, 5120, 96, 8, 12288, 2.5e-4),
        "glm47_flash": Size(47, 2048, 20, 20, 10240, 2.5e-4, _FLASH, _FLASH_RUN),
        "glm5": Size(78, 6144, 64, 64, 12288, 2e-4, _V5, _V5_RUN),
        "glm52": Size(78, 6144, 64, 64, 12288, 2e-4, _V52, _V5_RUN),
    },
    template="glm45",
    published_sizes={30: "glm47_flash", 106: "glm45_air", 355: "glm45", 744: "glm5"},
    bands=bands_with_head_dim(128),
    min_layers=MIN_EXPERT_LAYERS,
)
pretrain_recipe = FAMILY.pretrain_recipe
