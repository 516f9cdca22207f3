"""SmolLM3, with the settings of text/pretraining/smollm3 in github.com/huggingface/smollm.

The makers held the rate until the last ninth of the run, where ours is a cosine.
"""

from configurator.recipes.family import Family, Size
from configurator.recipes.llama import BLOCK

_RUN = {"schedule": {"min_lr_fraction": 0.0}}

FAMILY = Family(
    name="smollm",
    block={
        **BLOCK,
        "vocab": 128256,
        "max_positions": 65536,
        "tied": True,
        "norm_eps": 1e-6,
        "rope_theta": 5e6,
        "rope_pattern": "RRRN",
    },
    training={
        "seq": 4096,
        "gbs": 576,
        "tokens": 4_720_000 * 576 * 4096,
        "tokenizer": "HuggingFaceTB/SmolLM3-3B",
    },
    rows={"smollm3_3b": Size(36, 2048, 16, 4, 11008, 2e-4, {}, _RUN)},
    template="smollm3_3b",
    published_sizes={3: "smollm3_3b"},
)
pretrain_recipe = FAMILY.pretrain_recipe
