"""T5. The `t5_*` presets are Megatron's variant in NeMo's shapes; `google_*` the original."""

from configurator.recipes.bands import T5_BANDS
from configurator.recipes.bert import OPTIMIZER, SCHEDULE
from configurator.recipes.family import TINY_MODEL, TINY_TRAINING, TRILLION, Family, Size
from configurator.recipes.gpt3 import BIASES

BLOCK = {
    "architecture": "encoder_decoder",
    "head_dim": 64,
    "max_positions": 512,
    "tied": True,
    "activation": "gelu",
    "gated": True,
    "norm": "layernorm",
    "output_bias": True,
    "position": "learned",
    "dropout": 0.1,
    "init_std": 0.015,
    **BIASES,
}
TRAINING = {
    "seq": 512,
    "decoder_seq": 128,
    "gbs": 2048,
    "tokens": TRILLION,
    "optimizer": OPTIMIZER,
    "schedule": SCHEDULE,
}
GOOGLE_BLOCK = {
    "norm": "rmsnorm",
    "norm_eps": 1e-6,
    "position": "relative",
    "attention_scale": 1.0,
    "output_bias": False,
    **dict.fromkeys(BIASES, False),
}

_GOOGLE = {**GOOGLE_BLOCK, "vocab": 32128, "activation": "relu", "gated": False}
_GOOGLE_WIDE = {**_GOOGLE, "head_dim": 128}
_GOOGLE_RUN = {"tokenizer": "google-t5/t5-base"}
_TINY = {**TINY_MODEL, "head_dim": 16, "gated": False}

FAMILY = Family(
    name="t5",
    block={**BLOCK, "vocab": 29000},
    training={**TRAINING, "tokenizer": "google-bert/bert-base-cased"},
    rows={
        "t5_tiny": Size(4, 64, 4, 4, 256, 1e-3, _TINY, {**TINY_TRAINING, "decoder_seq": 32}),
        "t5_220m": Size(12, 768, 12, 12, 3072, 1e-4, {"gated": False}),
        "t5_3b": Size(24, 2048, 32, 32, 5120, 1e-4),
        "t5_11b": Size(24, 4096, 64, 64, 10240, 1e-4),
        "google_t5_base": Size(12, 768, 12, 12, 3072, 1e-4, _GOOGLE, _GOOGLE_RUN),
        "google_t5_3b": Size(24, 1024, 32, 32, 16384, 1e-4, _GOOGLE_WIDE, _GOOGLE_RUN),
        "google_t5_11b": Size(24, 1024, 128, 128, 65536, 1e-4, _GOOGLE_WIDE, _GOOGLE_RUN),
    },
    template="t5_3b",
    bands=T5_BANDS,
)
pretrain_recipe = FAMILY.pretrain_recipe
