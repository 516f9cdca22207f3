"""The projections into and out of latent experts, which Megatron takes from Transformer Engine."""

from typing import Any

import torch
from megatron.core.transformer.moe import moe_layer
from torch import nn


class WholeLinear(nn.Linear):
    """A linear layer that is replicated on every tp rank."""

    def __init__(
        self, inputs: int, outputs: int, *, config: Any, init_method: Any, bias: bool, **_: Any
    ) -> None:
        super().__init__(inputs, outputs, bias, dtype=config.params_dtype)
        init_method(self.weight)
        for parameter in self.parameters():
            # The mark makes Megatron sum the gradients of the ranks that share a sequence.
            vars(parameter)["sequence_parallel"] = config.sequence_parallel

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        return super().forward(x), None


def allow() -> None:
    """Let Megatron's expert layer build them without Transformer Engine."""
    vars(moe_layer).update(HAVE_TE=True, TELinear=WholeLinear)
