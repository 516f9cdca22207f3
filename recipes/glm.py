"""GLM."""

from configurator.recipes.family import TINY_MODEL, TINY_TRAINING, TRILLION, Family, Size
from configurator.recipes.llama import BLOCK
from configurator.recipes.sections import Router

_TINY = {
    **TINY_MODEL,
    "head_dim": 16,
    "dense_layers": 1,
    "experts": 8,
    "top_k": 2,
    "expert_ffn": 32,
    "shared_expert_ffn": 32,
}

FAMILY = Family(
    name="glm",
    block={
        **BLOCK,
        "head_dim": 128,
        "vocab": 151552,
        "max_positions": 131072,
        "qk_norm": True,
        "qkv_bias": True,
        "rope_theta": 1e6,
        "rope_fraction": 0.5,
        "dense_layers": 3,
        "experts": 160,
        "top_k": 8,
        "expert_ffn": 1536,
        "shared_expert_ffn": 1536,
        "router": Router(scores="sigmoid", selection_bias="buffer", scale=2.5),
        "mtp_layers": 1,
    },
    training={
        "seq": 4096,
        "gbs": 16384,
        "tokens": 23 * TRILLION,
        "expert_balance_loss": 1e-4,
        "mtp_loss": 0.3,
        "tokenizer": "zai-org/GLM-4.5",
    },
    rows={
        "glm_tiny": Size(4, 64, 8, 4, 192, 1e-3, _TINY, TINY_TRAINING),
        "glm45": Size(92, 5120, 96, 8, 12288, 2.5e-4),
    },
    template="glm45",
)
pretrain_recipe = FAMILY.pretrain_recipe
