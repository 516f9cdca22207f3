"""Mistral 7B, whose block other sizes take, and the text part of Ministral 3.

Their training settings are not published; these are Llama's.
"""

from configurator.recipes.family import TRILLION, Family, Size
from configurator.recipes.llama import BLOCK
from configurator.recipes.sections import QueryScaling, RopeScaling

_V3 = {
    "head_dim": 128,
    "vocab": 131072,
    "max_positions": 262144,
    "sliding_window": None,
    "rope_theta": 1e6,
    "rope_scaling": RopeScaling(
        kind="yarn", factor=16, original_positions=16384, attention_factor=1.0
    ),
    "query_scaling": QueryScaling(beta=0.1, positions=16384),
}
_V3_RUN = {"tokenizer": "mistralai/Ministral-3-8B-Base-2512"}

FAMILY = Family(
    name="mistral",
    block={**BLOCK, "vocab": 32000, "max_positions": 32768, "sliding_window": 4096},
    training={
        "seq": 8192,
        "gbs": 512,
        "tokens": 2 * TRILLION,
        "tokenizer": "mistralai/Mistral-7B-v0.1",
    },
    rows={
        "mistral_7b": Size(32, 4096, 32, 8, 14336, 3e-4),
        "ministral3_3b": Size(26, 3072, 32, 8, 9216, 3e-4, {**_V3, "tied": True}, _V3_RUN),
        "ministral3_8b": Size(34, 4096, 32, 8, 14336, 3e-4, _V3, _V3_RUN),
        "ministral3_14b": Size(40, 5120, 32, 8, 16384, 3e-4, {**_V3, "rope_theta": 1e9}, _V3_RUN),
    },
    template="mistral_7b",
    published_sizes={7: "mistral_7b"},
)
pretrain_recipe = FAMILY.pretrain_recipe
