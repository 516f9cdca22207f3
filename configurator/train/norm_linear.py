"""Local layers that hold the norm before them, as Transformer Engine's do and under their names.

Megatron's gated delta net and its stack of hybrid layers are specified only in that form.
"""

from typing import Any

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import ColumnParallelLinear

from configurator.train.without_transformer_engine import Norm


class NormLinear(ColumnParallelLinear):  # type: ignore[misc]
    def __init__(self, input_size: int, output_size: int, *, config: Any, **options: Any) -> None:
        super().__init__(input_size, output_size, config=config, **options)
        norm = Norm(config, input_size, config.layernorm_epsilon)
        self.layer_norm_weight, self.layer_norm_bias = norm.weight, norm.bias
        self._normalize = norm.forward  # as a child, its weights would be listed twice

    def forward(self, x: torch.Tensor) -> Any:
        return super().forward(self._normalize(x))


class Backend(LocalSpecProvider):  # type: ignore[misc]
    def fuse_layernorm_and_linear(self) -> bool:
        return True

    def column_parallel_layer_norm_linear(self) -> type:
        return NormLinear
