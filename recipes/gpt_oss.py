"""OpenAI's gpt-oss. Other sizes take the 20B's 32 experts.

Its training settings are not published; these are Llama 2's, at the length that YaRN extends.
"""

from dataclasses import replace

from configurator.recipes.bands import bands_with_head_dim
from configurator.recipes.family import (
    MIN_EXPERT_LAYERS,
    TINY_MODEL,
    TINY_TRAINING,
    TRILLION,
    Family,
    Size,
)
from configurator.recipes.llama import BLOCK
from configurator.recipes.sections import RopeScaling

_YARN = RopeScaling(kind="yarn", factor=32, original_positions=4096, truncate=False)
_TINY = {
    **TINY_MODEL,
    "head_dim": 16,
    "rope_scaling": replace(_YARN, factor=2, original_positions=32),
    "sliding_window": 16,
    "experts": 8,
    "top_k": 2,
}

FAMILY = Family(
    name="gpt_oss",
    block={
        **BLOCK,
        "head_dim": 64,
        "vocab": 201088,
        "max_positions": 131072,
        "activation": "quick_gelu",
        "glu_clamp": 7.0,
        "glu_offset": 1.0,
        "qkv_bias": True,
        "attention_out_bias": True,
        "ffn_bias": True,
        "attention_sinks": True,
        "rope_theta": 150000.0,
        "rope_scaling": _YARN,
        "sliding_window": 128,
        "full_attention_every": 2,
        "experts": 128,
        "top_k": 4,
    },
    training={
        "seq": 4096,
        "gbs": 1024,
        "tokens": 2 * TRILLION,
        "tokenizer": "openai/gpt-oss-120b",
    },
    rows={
        "gpt_oss_tiny": Size(4, 64, 8, 4, 64, 1e-3, _TINY, TINY_TRAINING),
        "gpt_oss_20b": Size(24, 2880, 64, 8, 2880, 3e-4, {"experts": 32}),
        "gpt_oss_120b": Size(36, 2880, 64, 8, 2880, 3e-4),
    },
    template="gpt_oss_20b",
    published_sizes={
        20: "gpt_oss_20b",
        21: "gpt_oss_20b",
        117: "gpt_oss_120b",
        120: "gpt_oss_120b",
    },
    bands=bands_with_head_dim(64),
    min_layers=MIN_EXPERT_LAYERS,
)
pretrain_recipe = FAMILY.pretrain_recipe
