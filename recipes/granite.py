"""IBM's dense Granite 3.3.

The makers' rates belong to a schedule and to rates for each tensor (muP) that we lack, so the
training settings here are Llama 2's.
"""

from typing import Any

from configurator.recipes.family import TRILLION, Family, Size
from configurator.recipes.llama import BLOCK


def _scales(head_dim: int, logit_divisor: int) -> dict[str, Any]:
    return {"attention_scale": 1 / head_dim, "logit_scale": 1 / logit_divisor}


FAMILY = Family(
    name="granite",
    block={
        **BLOCK,
        "vocab": 49159,
        "max_positions": 131072,
        "tied": True,
        "rope_theta": 1e7,
        "embedding_scale": 12.0,
        "residual_scale": 0.22,
    },
    training={
        "seq": 4096,
        "gbs": 1024,
        "tokens": 2 * TRILLION,
        "tokenizer": "ibm-granite/granite-3.3-8b-instruct",
    },
    rows={
        "granite33_2b": Size(40, 2048, 32, 8, 8192, 3e-4, _scales(64, 8)),
        "granite33_8b": Size(40, 4096, 32, 8, 12800, 3e-4, _scales(128, 16)),
    },
    template="granite33_8b",
    why_no_size="its factors on attention, residuals and logits were tuned for each shape",
)
pretrain_recipe = FAMILY.pretrain_recipe
