"""Nemotron 3 and 4, with NVIDIA NeMo's shapes."""

from configurator.recipes.family import TRILLION, Family, Size

_THIRD_RUN = {"gbs": 1024, "tokens": 3800 * 10**9}
_LARGEST_RUN = {"gbs": 2304, "tokens": 9 * TRILLION}

FAMILY = Family(
    name="nemotron",
    block={
        "vocab": 256000,
        "max_positions": 4096,
        "tied": False,
        "activation": "relu2",
        "norm": "layernorm",
        "zero_centered_norm": True,
        "position": "rope",
        "rope_fraction": 0.5,
        "init_std": 0.0134,
    },
    training={
        "seq": 4096,
        "gbs": 1152,
        "tokens": 8 * TRILLION,
        "tokenizer": "nvidia/Minitron-4B-Base",
    },
    rows={
        "nemotron3_4b": Size(32, 3072, 24, 8, 9216, 3e-4, {}, _THIRD_RUN),
        "nemotron3_8b": Size(32, 4096, 32, 32, 16384, 3e-4, {"init_std": 0.01}, _THIRD_RUN),
        "nemotron4_15b": Size(32, 6144, 48, 8, 24576, 3e-4),
        "nemotron4_340b": Size(96, 18432, 96, 8, 73728, 1e-4, {"init_std": 0.0063}, _LARGEST_RUN),
    },
    template="nemotron4_15b",
)
pretrain_recipe = FAMILY.pretrain_recipe
