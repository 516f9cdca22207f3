"""ERNIE 4.5's text models with experts. Other sizes take the 21B's block.

Settings are those of examples/pre-training in github.com/PaddlePaddle/ERNIE. The tokens are the
length of the 300B's schedule there; the 21B takes them and the batch from the 300B, and lends it
its warm-up. The makers held the rate until near the end, where ours is a cosine, and added a loss
on the router that we lack.
"""

from configurator.recipes.family import BILLION, MIN_EXPERT_LAYERS, Family, Size
from configurator.recipes.llama import BLOCK
from configurator.recipes.sections import Router

_21B = {"tied": True, "dense_layers": 1, "top_k": 6, "expert_ffn": 1536, "shared_expert_ffn": 3072}
_300B = {"dense_layers": 3, "top_k": 8, "expert_ffn": 3584}
_21B_RUN = {"schedule": {"min_lr_fraction": 0.01}}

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
        "gbs": 15120,
        "tokens": 14300 * BILLION,
        "expert_balance_loss": 0.001,
        "tokenizer": "baidu/ERNIE-4.5-21B-A3B-PT",
    },
    rows={
        "ernie45_21b_a3b": Size(28, 2560, 20, 4, 12288, 3.14e-4, _21B, _21B_RUN),
        "ernie45_300b_a47b": Size(54, 8192, 64, 8, 28672, 2.2e-4, _300B),
    },
    template="ernie45_21b_a3b",
    published_sizes={21: "ernie45_21b_a3b", 300: "ernie45_300b_a47b"},
    min_layers=MIN_EXPERT_LAYERS,
)
pretrain_recipe = FAMILY.pretrain_recipe
