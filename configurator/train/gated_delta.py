"""Megatron's gated delta net, with or without Transformer Engine and flash-linear-attention."""

import copy
import functools
import importlib
from typing import Any
from unittest import mock

import torch
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.ssm import gated_delta_net
from megatron.core.transformer.identity_op import IdentityOp

from configurator.train import recurrent_kernels
from configurator.train.megatron_fixes import _wrap
from configurator.train.norm_linear import Backend


def with_gated_delta(layer_spec: Any, config: Any, with_engine: bool) -> Any:
    """Return a copy of a transformer layer's spec with the gated delta net for its attention."""
    if not torch.cuda.is_available():
        _stand_in_for_kernels()
    _allow_packs()
    spec = copy.deepcopy(layer_spec)
    backend = variants.TESpecProvider() if with_engine else Backend()
    spec.submodules.self_attention = variants.get_gated_delta_net_module_spec(config, backend)
    spec.submodules.input_layernorm = IdentityOp  # it is part of the input projection
    return spec


@functools.cache
def _allow_packs() -> None:
    """Hand the kernels the boundaries of packed conversations, which before 0.18 are refused."""
    module = gated_delta_net.GatedDeltaNet
    if hasattr(module, "_resolve_cu_seqlens"):
        return

    @_wrap(module, "forward")
    def _(original: Any, *args: Any, packed_seq_params: Any = None, **kwargs: Any) -> Any:
        if packed_seq_params is None:
            return original(*args, **kwargs)
        within = {"cu_seqlens": packed_seq_params.cu_seqlens_q}
        convolve = recurrent_kernels.causal_conv1d
        if torch.cuda.is_available():
            convolve = importlib.import_module("fla.modules.convolution").causal_conv1d

        def channels_first(x: torch.Tensor, **options: Any) -> torch.Tensor:
            return convolve(x=x.mT.contiguous(), **options, **within)[0].mT

        with mock.patch.multiple(
            gated_delta_net,
            causal_conv1d_fn=channels_first,
            chunk_gated_delta_rule=functools.partial(
                gated_delta_net.chunk_gated_delta_rule, **within
            ),
        ):
            return original(*args, **kwargs)


def _stand_in_for_kernels() -> None:
    modules = [gated_delta_net]
    if hasattr(gated_delta_net, "__path__"):  # a package from 0.19 on
        modules = [importlib.import_module(f".{x}", modules[0].__name__) for x in ("common", "gdn")]
    for module in modules:
        vars(module).update(
            HAVE_FLA=True,
            causal_conv1d=recurrent_kernels.causal_conv1d,
            causal_conv1d_fn=None,  # before 0.18, the module then convolves in torch
            chunk_gated_delta_rule=recurrent_kernels.chunk_gated_delta_rule,
            l2norm=recurrent_kernels.l2norm,
        )


def stand_in_for_stock_spec() -> None:
    """Let Megatron-LM's own script build such a model on a CPU."""

    def attention(config: Any, backend: Any = None) -> Any:
        layer = get_gpt_layer_local_spec(
            qk_layernorm=config.qk_layernorm, normalization=config.normalization
        )
        spec = layer.submodules.self_attention
        spec.submodules.linear_qkv = Backend().column_parallel_layer_norm_linear()
        spec.metainfo["fuse_input_layernorm"] = True
        return spec

    _stand_in_for_kernels()
    variants._get_backend_spec_provider = lambda config: Backend()
    variants._get_self_attention_module_spec = attention
