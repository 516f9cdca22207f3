"""Mistral. Its training settings are not published; these are Llama's."""

from configurator.recipes.family import TRILLION, Family, Size
from configurator.recipes.llama import BLOCK

FAMILY = Family(
    name="mistral",
    block={**BLOCK, "vocab": 32000, "max_positions": 32768, "sliding_window": 4096},
    training={
        "seq": 8192,
        "gbs": 512,
        "tokens": 2 * TRILLION,
        "tokenizer": "mistralai/Mistral-7B-v0.1",
    },
    rows={"mistral_7b": Size(32, 4096, 32, 8, 14336, 3e-4)},
    template="mistral_7b",
    published_sizes={7: "mistral_7b"},
)
pretrain_recipe = FAMILY.pretrain_recipe
