"""Megatron's Mamba-2 hybrid, with or without Transformer Engine and mamba-ssm."""

import copy
import importlib
import importlib.util
import inspect
import sys
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt.gpt_layer_specs import get_mlp_module_spec_for_backend
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec_for_backend
from megatron.core.ssm import mamba_block, mamba_layer, mamba_mixer
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import (
    ModuleSpec,
    TransformerLayer,
    TransformerLayerSubmodules,
    multi_token_prediction,
)
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import nn
from torch.nn import functional

from configurator.recipes.schema import Model
from configurator.train import latent_experts, recurrent_kernels
from configurator.train.attention import TorchAttention
from configurator.train.norm_linear import Backend, NormLinear

# From 0.18 on, the model and its stack are called hybrid.
_NAME = "hybrid" if importlib.util.find_spec("megatron.core.models.hybrid") else "mamba"


def _module(part: str) -> Any:
    return importlib.import_module(f"megatron.core.models.{_NAME}.{_NAME}_{part}")


def hybrid_model(model: Model, config: Any, with_engine: bool, **shared: Any) -> Any:
    """Build one chunk. `shared` has the pattern, as Megatron spells it."""
    if not torch.cuda.is_available():
        _stand_in_for_kernels()
    if with_engine:
        stack = copy.deepcopy(getattr(_module("layer_specs"), f"{_NAME}_stack_spec"))
    else:
        stack = _local_stack()
    if model.mamba:
        mixer = stack.submodules.mamba_layer.submodules.mixer
        mixer.params = {"d_conv": model.mamba.conv_taps, "chunk_size": model.mamba.chunk}
    build = getattr(_module("model"), f"{_NAME.title()}Model")
    if "hybrid_layer_pattern" not in inspect.signature(build).parameters:  # 0.16 splits evenly
        shared["hybrid_override_pattern"] = shared.pop("hybrid_layer_pattern").replace("|", "")
    chunk = build(config, stack, **shared)
    for module in chunk.modules():
        if isinstance(module, mamba_mixer.MambaMixer):
            module.norm.eps = model.norm_eps  # Megatron fixes it at 1e-5
    return chunk


def stand_in_for_stock_spec() -> None:
    """Let Megatron-LM's own script build a hybrid on a CPU, from the `--spec` that GPUs use."""
    _stand_in_for_kernels()
    stack = _local_stack()
    for name in {"mamba", _NAME}:
        specs = importlib.import_module(f"megatron.core.models.{name}.{name}_layer_specs")
        vars(specs).update(mamba_stack_spec=stack, hybrid_stack_spec=stack)


def _local_stack() -> Any:
    """Return the stock spec's counterpart in local layers, whose weights have the same names."""
    latent_experts.allow()
    add = get_bias_dropout_add
    mixer = ModuleSpec(
        mamba_mixer.MambaMixer,
        submodules=mamba_mixer.MambaMixerSubmodules(in_proj=NormLinear, out_proj=RowParallelLinear),
    )
    attention = ModuleSpec(
        SelfAttention,
        params={"attn_mask_type": AttnMaskType.causal},
        submodules=SelfAttentionSubmodules(
            linear_qkv=NormLinear, core_attention=TorchAttention, linear_proj=RowParallelLinear
        ),
    )
    dense = get_mlp_module_spec_for_backend(Backend())
    experts = get_moe_module_spec_for_backend(Backend(), num_experts=1)  # the config has the count

    def layer(kind: type, **parts: Any) -> Any:
        return ModuleSpec(kind, submodules=TransformerLayerSubmodules(**parts))

    layers = mamba_block.MambaStackSubmodules(
        mamba_layer=ModuleSpec(
            mamba_layer.MambaLayer,
            submodules=mamba_layer.MambaLayerSubmodules(mixer=mixer, mamba_bda=add),
        ),
        attention_layer=layer(TransformerLayer, self_attention=attention, self_attn_bda=add),
        mlp_layer=layer(MLPLayer, mlp=dense, mlp_bda=add),
        moe_layer=layer(
            TransformerLayer, pre_mlp_layernorm=WrappedTorchNorm, mlp=experts, mlp_bda=add
        ),
    )
    if hasattr(layers, "mtp_block_spec"):  # from 0.17 on
        layers.mtp_block_spec = _prediction_block()
    if hasattr(layers, "final_norm"):  # from 0.21 on
        layers.final_norm = WrappedTorchNorm
    else:
        vars(sys.modules[mamba_block.MambaStack.__module__])["TENorm"] = WrappedTorchNorm
    return ModuleSpec(mamba_block.MambaStack, submodules=layers)


def _prediction_block() -> Any:
    """Return the spec of the norms and the projection. The pattern gives the layers between."""
    mtp = multi_token_prediction
    norms = dict.fromkeys(("enorm", "hnorm", "layer_norm"), WrappedTorchNorm)
    parts = mtp.MultiTokenPredictionLayerSubmodules(eh_proj=ColumnParallelLinear, **norms)
    layer = ModuleSpec(mtp.MultiTokenPredictionLayer, submodules=parts)
    return ModuleSpec(
        mtp.MultiTokenPredictionBlock, submodules=mtp.MultiTokenPredictionBlockSubmodules([layer])
    )


def _stand_in_for_kernels() -> None:
    vars(mamba_mixer).update(
        HAVE_MAMBA_SSM=True,
        _check_mamba_sequence_packing_support=lambda **_: (True, None),
        ExtendedRMSNorm=_GroupNorm,
        mamba_split_conv1d_scan_combined=recurrent_kernels.mamba_split_conv1d_scan_combined,
    )


class _GroupNorm(nn.Module):
    """The mixer's RMSNorm, over each group of heads. tp splits its weight."""

    def __init__(self, width: int, eps: float, group_size: int, dtype: Any, **_: Any) -> None:
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = nn.Parameter(torch.ones(width, dtype=dtype))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        groups = x.float().view(*x.shape[:-1], -1, self.group_size)
        normalized = functional.rms_norm(groups, [self.group_size], eps=self.eps).view(x.shape)
        return (normalized * self.weight).to(x.dtype)

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> Any:
        weights = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(weights, prefix, {"weight": 0}, sharded_offsets)
