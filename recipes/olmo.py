"""OLMo."""

from configurator.recipes.family import TRILLION, Family, Size
from configurator.recipes.llama import BLOCK

FAMILY = Family(
    name="olmo",
    block={
        **BLOCK,
        "vocab": 100352,
        "max_positions": 4096,
        "norm_eps": 1e-6,
        "norm_placement": "output",
        "qk_norm": True,
        "qk_norm_kind": "whole",
        "rope_theta": 5e5,
    },
    training={
        "seq": 4096,
        "gbs": 1024,
        "tokens": 4 * TRILLION,
        "tokenizer": "allenai/OLMo-2-1124-7B",
    },
    rows={"olmo2_7b": Size(32, 4096, 32, 32, 11008, 3e-4)},
    template="olmo2_7b",
)
pretrain_recipe = FAMILY.pretrain_recipe
