"""YaRN's factor on queries and keys (Peng et al., 2023), which configs state in two ways."""

import math

YARN_FIELDS = ("beta_fast", "beta_slow", "truncate", "attention_factor")  # of a `RopeScaling`


def _growth(factor: float) -> float:
    return 0.1 * math.log(max(factor, 1))


def yarn_attention_factor(factor: float, mscale: float, mscale_all_dim: float) -> float:
    ratio = (1 + _growth(factor) * mscale) / (1 + _growth(factor) * max(mscale_all_dim, 0))
    return round(ratio, 12)


def yarn_mscale(factor: float, attention_factor: float | None) -> float:
    """Return the mscale that gives the attention factor, with an mscale_all_dim of 0."""
    return (attention_factor - 1) / _growth(factor) if attention_factor and factor > 1 else 1.0


def yarn_softmax_factor(factor: float, mscale_all_dim: float) -> float:
    """Return what latent attention multiplies its usual scale of 1 / sqrt(head_dim) by."""
    return (1 + _growth(factor) * mscale_all_dim) ** 2


def latent_mscales(
    factor: float, attention_factor: float | None, softmax_factor: float
) -> tuple[float, float]:
    """Return the mscale and the mscale_all_dim that give both factors."""
    growth, on_all = _growth(factor), math.sqrt(softmax_factor)
    if not growth:
        return 1.0, 0.0
    on_rotated = (attention_factor or 1 + growth) * on_all
    return round((on_rotated - 1) / growth, 9) + 0.0, round((on_all - 1) / growth, 9) + 0.0
