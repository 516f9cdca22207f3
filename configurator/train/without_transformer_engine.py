"""Patches that let megatron-core's local layers run without Transformer Engine."""

import importlib.util
from typing import Any

import torch
from torch import nn
from torch.nn import functional


def is_needed() -> bool:
    return not torch.cuda.is_available() or importlib.util.find_spec("transformer_engine") is None


def apply() -> None:
    from megatron.core.optimizer import optimizer_config
    from megatron.core.tensor_parallel import CheckpointWithoutOutput
    from megatron.core.transformer import multi_latent_attention, multi_token_prediction
    from megatron.core.transformer.moe import moe_utils
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    WrappedTorchNorm.__new__ = lambda _, config, hidden_size, eps=1e-5, **__: Norm(
        config, hidden_size, eps
    )
    if not hasattr(moe_utils, "te_general_gemm"):  # read by the router, but defined only with it
        moe_utils.te_general_gemm = None
    optimizer_config.is_te_min_version = lambda *_: False  # offloading asks, and would fail
    # Recomputing a norm would look up the state of fp8, even in a job without it.
    CheckpointWithoutOutput.fp8 = property(lambda _: False, lambda *_: None)
    # 0.21 asks isinstance() about classes that exist only with it.
    multi_latent_attention.QuantizedTensor = type("QuantizedTensor", (), {})
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False


class Norm(nn.Module):
    """A LayerNorm or RMSNorm that, unlike the stock one, takes sp and zero-centred weights."""

    def __init__(self, config: Any, width: int, eps: float) -> None:
        super().__init__()
        self.eps, self.offset = eps, int(config.layernorm_zero_centered_gamma)
        self.weight = nn.Parameter(torch.full((width,), 1.0 - self.offset))
        self.bias = (
            nn.Parameter(torch.zeros(width)) if config.normalization == "LayerNorm" else None
        )
        for parameter in self.parameters():
            # The mark makes Megatron sum the gradients of the ranks that share a sequence.
            vars(parameter)["sequence_parallel"] = config.sequence_parallel

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.weight + 1 if self.offset else self.weight
        if self.bias is None:
            return functional.rms_norm(x, weight.shape, weight, self.eps)
        return functional.layer_norm(x, weight.shape, weight, self.bias, self.eps)
