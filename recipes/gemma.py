"""Gemma and Gemma 2. Batches and learning rates are not published; these are Llama's."""

from typing import Any

from configurator.recipes.family import TRILLION, Family, Size


def _second(head_dim: int, score_divisor_squared: int) -> dict[str, Any]:
    return {
        "head_dim": head_dim,
        "attention_scale": score_divisor_squared**-0.5,
        "norm_placement": "both",
        "sliding_window": 4096,
        "full_attention_every": 2,
        "attention_softcap": 50.0,
        "logit_softcap": 30.0,
    }


def _run(trillions: int) -> dict[str, Any]:
    return {"tokens": trillions * TRILLION}


FAMILY = Family(
    name="gemma",
    block={
        "head_dim": 256,
        "vocab": 256000,
        "max_positions": 8192,
        "tied": True,
        "activation": "gelu_tanh",
        "gated": True,
        "norm": "rmsnorm",
        "norm_eps": 1e-6,
        "zero_centered_norm": True,
        "position": "rope",
        "scaled_embeddings": True,
    },
    training={"seq": 8192, "gbs": 512, "tokens": 6 * TRILLION, "tokenizer": "google/gemma-7b"},
    rows={
        "gemma_2b": Size(18, 2048, 8, 1, 16384, 3e-4, {}, _run(3)),
        "gemma_7b": Size(28, 3072, 16, 16, 24576, 3e-4),
        "gemma2_2b": Size(26, 2304, 8, 4, 9216, 3e-4, _second(256, 256), _run(2)),
        "gemma2_9b": Size(42, 3584, 16, 8, 14336, 3e-4, _second(256, 256), _run(8)),
        "gemma2_27b": Size(46, 4608, 32, 16, 36864, 1.5e-4, _second(128, 144), _run(13)),
    },
    template="gemma_7b",
)
pretrain_recipe = FAMILY.pretrain_recipe
