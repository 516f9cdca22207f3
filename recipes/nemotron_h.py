"""Nemotron-H and Nemotron 3."""

from configurator.recipes.family import TINY_MODEL, TINY_TRAINING, TRILLION, Family, Size
from configurator.recipes.sections import Mamba, Router

_8B = {"hybrid_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"}
_SUPER = {
    "hybrid_pattern": "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*"
    "EMEMEMEM*EMEMEMEME",
    "max_positions": 262144,
    "experts": 512,
    "top_k": 22,
    "shared_expert_ffn": 5376,
    "expert_latent": 1024,
    "router": Router(scores="sigmoid", selection_bias="buffer", scale=5.0),
    "mtp_layers": 2,
    "mtp_shared": True,
    "mtp_pattern": "*E",
}
_SUPER_RUN = {"gbs": 3072, "tokens": 25 * TRILLION, "expert_balance_loss": 1e-4, "mtp_loss": 0.3}
_TINY = {
    **TINY_MODEL,
    "hybrid_pattern": "MEM*-M*E",
    "head_dim": 16,
    "mamba": Mamba(heads=8, head_dim=16, state_dim=16, groups=4, chunk=16),
    "experts": 8,
    "top_k": 2,
    "expert_ffn": 64,
    "shared_expert_ffn": 96,
    "expert_latent": 32,
    "router": Router(scores="sigmoid", selection_bias="buffer", scale=2.5),
}

FAMILY = Family(
    name="nemotron_h",
    block={
        "head_dim": 128,
        "vocab": 131072,
        "max_positions": 8192,
        "tied": False,
        "activation": "relu2",
        "norm": "rmsnorm",
        "position": "none",
        "mamba": Mamba(heads=128, head_dim=64),
    },
    training={
        "seq": 8192,
        "gbs": 768,
        "tokens": 15 * TRILLION,
        "tokenizer": "nvidia/Nemotron-H-8B-Base-8K",
    },
    rows={
        "nemotron_h_tiny": Size(8, 64, 8, 4, 128, 1e-3, _TINY, TINY_TRAINING),
        "nemotron_h_8b": Size(52, 4096, 32, 8, 21504, 8e-4, _8B),
        "nemotron3_super": Size(88, 4096, 32, 2, 2688, 4.5e-4, _SUPER, _SUPER_RUN),
    },
    template="nemotron_h_8b",
)
pretrain_recipe = FAMILY.pretrain_recipe
