"""mT5. The `mt5_*` presets are Megatron's variant; `google_*` the original."""

from configurator.recipes.bands import MT5_BANDS
from configurator.recipes.family import Family, Size
from configurator.recipes.t5 import BLOCK, GOOGLE_BLOCK, TRAINING

_GOOGLE = {**GOOGLE_BLOCK, "vocab": 250112, "activation": "gelu_tanh", "tied": False}

FAMILY = Family(
    name="mt5",
    block={**BLOCK, "vocab": 250000},
    training={**TRAINING, "tokenizer": "google/mt5-base"},
    rows={
        "mt5_170m": Size(8, 512, 6, 6, 1024, 1e-4),
        "mt5_390m": Size(12, 768, 12, 12, 2048, 1e-4),
        "mt5_3b": Size(24, 2048, 32, 32, 5120, 1e-4),
        "mt5_11b": Size(24, 4096, 64, 64, 10240, 1e-4),
        "mt5_23b": Size(36, 5120, 80, 80, 10880, 1e-4),
        "google_mt5_small": Size(8, 512, 6, 6, 1024, 1e-4, _GOOGLE),
        "google_mt5_base": Size(12, 768, 12, 12, 2048, 1e-4, _GOOGLE),
    },
    template="mt5_3b",
    bands=MT5_BANDS,
    budget_size_factor=0.87,
    budget_days_factor=1.15,
)
pretrain_recipe = FAMILY.pretrain_recipe
