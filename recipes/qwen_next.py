"""Qwen3-Next."""

from configurator.recipes.family import TINY_MODEL, TINY_TRAINING, TRILLION, Family, Size
from configurator.recipes.llama import BLOCK
from configurator.recipes.sections import GatedDelta

_EXPERTS = {"shared_expert_gate": True}
_NEXT = {**_EXPERTS, "experts": 512, "top_k": 10, "expert_ffn": 512, "shared_expert_ffn": 512}
_TINY = {
    **TINY_MODEL,
    **_EXPERTS,
    "head_dim": 16,
    "gated_delta": GatedDelta(key_heads=4, value_heads=8, key_dim=16, value_dim=16),
    "full_attention_every": 2,
    "experts": 8,
    "top_k": 2,
    "expert_ffn": 32,
    "shared_expert_ffn": 32,
}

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
        "gated_delta": GatedDelta(key_heads=16, value_heads=32, key_dim=128, value_dim=128),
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
        "qwen3_next_80b_a3b": Size(48, 2048, 16, 2, 5120, 3e-4, _NEXT),
    },
    template="qwen3_next_80b_a3b",
)
pretrain_recipe = FAMILY.pretrain_recipe
