"""Mixtral. Its training settings are not published; these are Llama 2's."""

from configurator.recipes.family import TINY_MODEL, TINY_TRAINING, TRILLION, Family, Size
from configurator.recipes.llama import BLOCK

FAMILY = Family(
    name="mixtral",
    block={
        **BLOCK,
        "vocab": 32000,
        "max_positions": 32768,
        "rope_theta": 1e6,
        "experts": 8,
        "top_k": 2,
    },
    training={
        "seq": 4096,
        "gbs": 1024,
        "tokens": 2 * TRILLION,
        "tokenizer": "mistralai/Mixtral-8x7B-v0.1",
    },
    rows={
        "mixtral_tiny": Size(4, 64, 4, 2, 128, 1e-3, {**TINY_MODEL, "experts": 4}, TINY_TRAINING),
        "mixtral_8x7b": Size(32, 4096, 32, 8, 14336, 3e-4),
        "mixtral_8x22b": Size(56, 6144, 48, 8, 16384, 1.5e-4, {"max_positions": 65536}),
    },
    template="mixtral_8x7b",
    published_sizes={47: "mixtral_8x7b", 141: "mixtral_8x22b"},
)
pretrain_recipe = FAMILY.pretrain_recipe
