"""StarCoder and StarCoder2. Other sizes take StarCoder2's block."""

from configurator.recipes.family import TRILLION, Family, Size
from configurator.recipes.gpt3 import BIASES

_FIRST = {"position": "learned", "max_positions": 8192, "sliding_window": None}
_FIRST_RUN = {"seq": 8192, "gbs": 512, "tokens": TRILLION, "tokenizer": "bigcode/starcoder"}

FAMILY = Family(
    name="starcoder",
    block={
        "vocab": 49152,
        "max_positions": 16384,
        "tied": True,
        "activation": "gelu_tanh",
        "norm": "layernorm",
        "position": "rope",
        "sliding_window": 4096,
        "dropout": 0.1,
        **BIASES,
    },
    training={
        "seq": 4096,
        "gbs": 1024,
        "tokens": 3500 * 10**9,
        "tokenizer": "bigcode/starcoder2-7b",
    },
    rows={
        "starcoder_15b": Size(40, 6144, 48, 1, 24576, 3e-4, _FIRST, _FIRST_RUN),
        "starcoder2_3b": Size(30, 3072, 24, 2, 12288, 3e-4, {"rope_theta": 999999.442}),
        "starcoder2_7b": Size(32, 4608, 36, 4, 18432, 3e-4, {"rope_theta": 1e6}),
        "starcoder2_15b": Size(40, 6144, 48, 4, 24576, 3e-4, {"rope_theta": 1e5, "tied": False}),
    },
    template="starcoder2_7b",
)
pretrain_recipe = FAMILY.pretrain_recipe
