"""The modules of a decoder's layers: Transformer Engine's stock ones, or local ones like them."""

import copy
from typing import Any

from megatron.core.extensions.transformer_engine import TENorm
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from configurator.recipes.layers import EXPERTS, GATED_DELTA, LayerKind, layer_kinds, mtp_kinds
from configurator.recipes.model import Model
from configurator.train import latent_experts
from configurator.train.attention import TorchAttention
from configurator.train.latent_attention import with_whole_down_projections


def with_torch_attention(stock_spec: Any) -> Any:
    spec = copy.deepcopy(stock_spec)
    for attention in (spec.submodules.self_attention, spec.submodules.cross_attention):
        if hasattr(attention, "submodules"):
            attention.submodules.core_attention = TorchAttention
    return spec


def layer_spec(config: Any, with_engine: bool, *, has_experts: bool) -> Any:
    """Return the spec of a layer of attention and an FFN."""
    choices = {
        "num_experts": config.num_moe_experts if has_experts else None,
        "moe_grouped_gemm": has_experts and config.moe_grouped_gemm,
        "qk_layernorm": config.qk_layernorm,
        "qk_l2_norm": config.qk_l2_norm,
        "multi_latent_attention": config.multi_latent_attention,
    }
    if with_engine:
        return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**choices)
    if has_experts and config.moe_latent_size:
        latent_experts.allow()
    local = gpt_layer_specs.get_gpt_layer_local_spec(normalization=config.normalization, **choices)
    spec = with_torch_attention(local)
    if config.multi_latent_attention:
        return with_whole_down_projections(spec, config, has_experts=has_experts)
    return spec


def _spec_of(kind: LayerKind, config: Any, with_engine: bool) -> Any:
    spec = layer_spec(config, with_engine, has_experts=kind.ffn == EXPERTS)
    if kind.mixer != GATED_DELTA:
        return spec
    from configurator.train.gated_delta import with_gated_delta

    return with_gated_delta(spec, config, with_engine)


def block_spec(model: Model, config: Any, with_engine: bool, vp_stage: int | None) -> Any:
    """Return the spec of one chunk's layers."""
    first = get_transformer_layer_offset(config, vp_stage=vp_stage)
    kinds = layer_kinds(model)[first : first + get_num_layers_to_build(config, vp_stage=vp_stage)]
    return TransformerBlockSubmodules(
        layer_specs=[_spec_of(kind, config, with_engine) for kind in kinds],
        layer_norm=TENorm if with_engine else WrappedTorchNorm,
    )


def mtp_spec(model: Model, config: Any, with_engine: bool, vp_stage: int | None) -> Any:
    """Return the spec of the prediction layers, or None if they are not in this chunk."""
    if not model.mtp_layers:
        return None
    layer = _spec_of(mtp_kinds(model)[0], config, with_engine)
    return gpt_layer_specs.get_gpt_mtp_block_spec(config, layer, with_engine, vp_stage=vp_stage)
