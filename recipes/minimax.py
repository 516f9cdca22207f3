"""MiniMax-M2, without the prediction layers that transformers also leaves out.

The sequence and the tokens are those of the report (arXiv:2605.26494). We found no published batch
or learning rate; these are those of our Qwen3-235B.
"""

from configurator.recipes.deepseek import BIASED_SIGMOID
from configurator.recipes.family import BILLION, MIN_EXPERT_LAYERS, Family, Size
from configurator.recipes.llama import BLOCK

FAMILY = Family(
    name="minimax",
    block={
        **BLOCK,
        "head_dim": 128,
        "vocab": 200064,
        "max_positions": 196608,
        "norm_eps": 1e-6,
        "qk_norm": True,
        "qk_norm_kind": "whole",
        "rope_theta": 5e6,
        "rope_fraction": 0.5,
        "experts": 256,
        "top_k": 8,
        "router": BIASED_SIGMOID,
    },
    training={
        "seq": 8192,
        "gbs": 1024,
        "tokens": 29200 * BILLION,
        "expert_balance_loss": 0.001,
        "tokenizer": "MiniMaxAI/MiniMax-M2",
    },
    rows={"minimax_m2": Size(62, 3072, 48, 8, 1536, 1.5e-4)},
    template="minimax_m2",
    published_sizes={230: "minimax_m2"},
    min_layers=MIN_EXPERT_LAYERS,
)
pretrain_recipe = FAMILY.pretrain_recipe
