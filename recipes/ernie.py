"""ERNIE 4.5."""

from configurator.recipes.family import TRILLION, Family, Size
from configurator.recipes.llama import BLOCK
from configurator.recipes.sections import Router

_21B = {"tied": True, "dense_layers": 1, "top_k": 6, "expert_ffn": 1536, "shared_expert_ffn": 3072}

FAMILY = Family(
    name="ernie",
    block={
        **BLOCK,
        "vocab": 103424,
        "max_positions": 131072,
        "rope_theta": 5e5,
        "experts": 64,
        "router": Router(selection_bias="parameter"),
        "mtp_layers": 1,
    },
    training={
        "seq": 4096,
        "gbs": 2048,
        "tokens": 2 * TRILLION,
        "tokenizer": "baidu/ERNIE-4.5-21B-A3B-PT",
    },
    rows={"ernie45_21b_a3b": Size(28, 2560, 20, 4, 12288, 3.14e-4, _21B)},
    template="ernie45_21b_a3b",
)
pretrain_recipe = FAMILY.pretrain_recipe
