"""Qwen3-Next and the text part of Qwen3.5, in which three layers of four are gated delta nets.

The tokens are Qwen3-Next's. We found no other published setting, and take our Qwen 3's.
Qwen3-Next was trained with a prediction layer, but its config.json has none, and so neither has
the preset.
"""

from dataclasses import replace
from typing import Any

from configurator.recipes.family import TINY_MODEL, TINY_TRAINING, TRILLION, Family, Size
from configurator.recipes.llama import BLOCK
from configurator.recipes.sections import GatedDelta

_DELTA = GatedDelta(key_heads=16, value_heads=32, key_dim=128, value_dim=128)


def _experts(count: int, top_k: int, ffn: int) -> dict[str, Any]:
    return {
        "experts": count,
        "top_k": top_k,
        "expert_ffn": ffn,
        "shared_expert_ffn": ffn,
        "shared_expert_gate": True,
    }


def _v35(value_heads: int) -> dict[str, Any]:
    delta = replace(_DELTA, value_heads=value_heads)
    return {"vocab": 248320, "gated_delta": delta, "mtp_layers": 1}


_TINY = {
    **TINY_MODEL,
    **_experts(8, 2, 32),
    "head_dim": 16,
    "gated_delta": GatedDelta(key_heads=4, value_heads=8, key_dim=16, value_dim=16),
    "full_attention_every": 2,
}
_35B = {**_v35(32), **_experts(256, 8, 512)}
_122B = {**_v35(64), **_experts(256, 8, 1024)}
_397B = {**_v35(64), **_experts(512, 10, 1024)}
_V35_RUN = {"tokenizer": "Qwen/Qwen3.5-27B"}
_V35_DENSE_RUN = {**_V35_RUN, "gbs": 1024}

FAMILY = Family(
    name="qwen_next",
    block={
        **BLOCK,
        "head_dim": 256,
        "vocab": 151936,
        "max_positions": 262144,
        "norm_eps": 1e-6,
        "zero_centered_norm": True,
        "qk_norm": True,
        "attention_gate": True,
        "rope_theta": 1e7,
        "rope_fraction": 0.25,
        "gated_delta": _DELTA,
        "full_attention_every": 4,
    },
    training={
        "seq": 4096,
        "gbs": 2048,
        "tokens": 15 * TRILLION,
        "expert_balance_loss": 0.001,
        "tokenizer": "Qwen/Qwen3-Next-80B-A3B-Instruct",
    },
    rows={
        "qwen3_next_tiny": Size(4, 64, 8, 4, 192, 1e-3, _TINY, TINY_TRAINING),
        "qwen3_next_80b_a3b": Size(48, 2048, 16, 2, 5120, 3e-4, _experts(512, 10, 512)),
        "qwen35_9b": Size(32, 4096, 16, 4, 12288, 3e-4, _v35(32), _V35_DENSE_RUN),
        "qwen35_27b": Size(64, 5120, 24, 4, 17408, 1.5e-4, _v35(48), _V35_DENSE_RUN),
        "qwen35_35b_a3b": Size(40, 2048, 16, 2, 512, 3e-4, _35B, _V35_RUN),
        "qwen35_122b_a10b": Size(48, 3072, 32, 2, 1024, 1.5e-4, _122B, _V35_RUN),
        "qwen35_397b_a17b": Size(60, 4096, 32, 2, 1024, 1.5e-4, _397B, _V35_RUN),
    },
    template="qwen3_next_80b_a3b",
    why_no_size="we have no rule for the heads of a gated delta net",
)
pretrain_recipe = FAMILY.pretrain_recipe
