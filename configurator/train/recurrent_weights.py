"""Initial values of the Mamba and gated delta net weights that are not matrices.

The ranges are the defaults of Megatron's modules, and do not follow the model's `init_std`.
"""

import math

import torch

from configurator.recipes.schema import Model

DECAY_RATES = (1, 16)  # A, uniformly
MAMBA_STEPS = (0.001, 0.1)  # softplus(dt_bias), uniformly in its logarithm


def draw(
    model: Model, key: str, shape: tuple[int, ...], generator: torch.Generator
) -> torch.Tensor | None:
    """Return the whole tensor of a checkpoint's key, or None if it is an ordinary weight."""
    mixer = model.mamba or model.gated_delta
    if mixer is None:
        return None

    def uniform(low: float, high: float) -> torch.Tensor:
        return torch.empty(shape, device=generator.device).uniform_(low, high, generator=generator)

    if ".conv1d." in key:
        return uniform(-1, 1) / math.sqrt(mixer.conv_taps)
    if key.endswith(".A_log"):
        return uniform(*DECAY_RATES).log()
    if key.endswith(".mixer.dt_bias"):
        step = uniform(*map(math.log, MAMBA_STEPS)).exp()
        return step.expm1().log()
    # Mamba's gated norm is never centred on zero.
    if key.endswith((".dt_bias", ".mixer.D", ".mixer.norm.weight")):
        return torch.ones(shape, device=generator.device)
    return None
