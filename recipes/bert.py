"""BERT with its pretraining heads: a million steps of 256 sequences, as in its paper."""

from configurator.recipes.bands import BERT_BANDS
from configurator.recipes.family import TINY_MODEL, TINY_TRAINING, Family, Size
from configurator.recipes.gpt3 import BIASES
from configurator.recipes.schema import Optimizer, Schedule

OPTIMIZER = Optimizer(beta2=0.999, weight_decay=0.01)
SCHEDULE = Schedule(warmup_steps=10000, decay="linear")

FAMILY = Family(
    name="bert",
    block={
        "architecture": "encoder",
        "vocab": 30522,
        "max_positions": 512,
        "tied": True,
        "activation": "gelu",
        "norm": "layernorm",
        "norm_eps": 1e-12,
        "norm_placement": "after",
        "output_bias": True,
        "position": "learned",
        "token_types": 2,
        "sentence_head": True,
        "dropout": 0.1,
        **BIASES,
    },
    training={
        "seq": 512,
        "gbs": 256,
        "tokens": 10**6 * 256 * 512,
        "optimizer": OPTIMIZER,
        "schedule": SCHEDULE,
        "tokenizer": "google-bert/bert-base-uncased",
    },
    rows={
        "bert_tiny": Size(4, 64, 4, 4, 256, 1e-3, TINY_MODEL, TINY_TRAINING),
        "bert_110m": Size(12, 768, 12, 12, 3072, 2e-4),
        "bert_340m": Size(24, 1024, 16, 16, 4096, 2e-4),
    },
    template="bert_110m",
    published_sizes={0.11: "bert_110m", 0.34: "bert_340m"},
    bands=BERT_BANDS,
)
pretrain_recipe = FAMILY.pretrain_recipe
