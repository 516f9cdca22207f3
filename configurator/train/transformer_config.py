"""Megatron's settings as megatron-core's `TransformerConfig`."""

import functools
from dataclasses import replace
from typing import Any

import torch
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.enums import AttnBackend
from torch.nn import functional

from configurator.megatron.settings import megatron_config, transformer_fields
from configurator.recipes.schema import Recipe

_ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "quick_gelu": quick_gelu,
    "relu": functional.relu,
    "relu2": squared_relu,
    "silu": functional.silu,
}
_ENGINE_KERNELS = (
    *("fused_activation", "fused_bias_dropout", "fused_rope"),
    *("grouped_gemm", "fused_permute", "tp_overlap"),
)


def _for_local_layers(recipe: Recipe) -> Recipe:
    """Return the recipe without what needs Transformer Engine. It learns the same."""
    layout = recipe.layout
    off: dict[str, Any] = dict.fromkeys(_ENGINE_KERNELS, False)
    layout = replace(
        layout,
        recompute_modules=[x for x in layout.recompute_modules or () if x != "moe_act"],
        activation_offload=None,
        loss="native" if layout.loss == "te" else layout.loss,
    )
    return replace(recipe, layout=layout, kernels=replace(recipe.kernels, **off))


def transformer_config(recipe: Recipe, *, with_engine: bool) -> Any:
    """Return the config, without the recipe's kernels unless Transformer Engine is there."""
    recipe = replace(recipe, launch=replace(recipe.launch, engine="megatron-core"))
    fields = transformer_fields(
        megatron_config(recipe if with_engine else _for_local_layers(recipe))
    )
    backend, dtype = fields.pop("attention_backend", None), getattr(torch, fields["params_dtype"])
    if with_engine:
        fields |= {"attention_backend": AttnBackend[backend], "gradient_accumulation_fusion": True}
    else:
        fields |= {"transformer_impl": "local", "delay_wgrad_compute": False}
    if recipe.training.is_on_chats and recipe.layout.cp > 1:
        fields["tp_comm_overlap"] = False  # its buffers are of one size, and packs may grow
    fields |= {"activation_func": _ACTIVATIONS[fields["activation_func"]], "params_dtype": dtype}
    config = (MLATransformerConfig if recipe.model.latent_attention else TransformerConfig)(
        pipeline_dtype=dtype,
        use_cpu_initialization=recipe.cluster.gpu.is_cpu,
        # weights.py draws them all again, but only this marks the weights that tp splits.
        perform_initialization=True,
        deallocate_pipeline_outputs=True,
        **fields,
    )
    # Megatron's checks refuse a selection bias beside a softmax, which routing.py supplies.
    config.moe_router_enable_expert_bias = recipe.model.router.selection_bias != "none"
    config.moe_router_bias_update_rate = recipe.training.selection_bias_rate
    return config
