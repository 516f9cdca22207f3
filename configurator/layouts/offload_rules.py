"""Megatron's rules for offloading activations and optimizer state to host memory."""

from typing import Any

from configurator.layouts.columns import (
    FULL,
    NONE,
    OPTIMIZER_ON_HOST,
    PARAMETERS_ON_HOST,
    Layouts,
)
from configurator.layouts.feature import (
    RECOMPUTE_AXES,
    Feature,
    is_decoder,
    is_gpt_model,
    offloads,
    on_gpu,
    recomputes,
)
from configurator.layouts.rule import Rule
from configurator.recipes.kernels import kernels_of
from configurator.recipes.schema import Recipe


def _offloads_kept_modules(r: Recipe, x: Layouts) -> Any:
    in_experts = offloads(x, "expert_fc1", "moe_act") & recomputes(r, x, "moe")
    in_attention = offloads(x, "core_attn") & recomputes(r, x, "core_attn")
    return (x.recompute != FULL) & ~(in_experts | in_attention)


def _experts_copy_config(r: Recipe) -> bool:
    return bool(r.model.shared_expert_ffn) or kernels_of(r).grouped_gemm is False


_ACTIVATIONS = Feature("activation_offload", lambda column: column != 0)
_WHOLE_LAYERS = Feature("activation_offload", lambda column: column > 0)
_BY_MODULE = Feature("activation_offload", lambda column: column < 0)
_ACTIVATION_OFFLOAD_RULES = (
    _ACTIVATIONS.rule("activation_offload_gpu", (), on_gpu, "activation_offload needs GPUs"),
    # Only TransformerBlock enters the context that offloads.
    _WHOLE_LAYERS.rule(
        "offloaded_layers_architecture",
        (),
        lambda r, x: not (r.model.hybrid_pattern or r.model.decoder_layers),
        "activation_offload={activation_offload} cannot run in a hybrid or an encoder-decoder",
    ),
    # These layers deep-copy the config, which by then holds the CUDA stream that offloads.
    _WHOLE_LAYERS.rule(
        "offloaded_layers_copy",
        ("tp",),
        lambda r, x: (x.tp <= r.model.kv_heads) & (not _experts_copy_config(r)),
        "activation_offload={activation_offload} needs tp={tp} to be at most the {model.kv_heads} "
        "KV heads, and any experts to be grouped GEMMs without a shared one",
    ),
    _WHOLE_LAYERS.rule(
        "offloaded_layers_count",
        (),
        lambda r, x: x.activation_offload < r.model.layers,
        "activation_offload={activation_offload} must be below the {model.layers} layers",
    ),
    _WHOLE_LAYERS.rule(
        "offloaded_layers_pipeline",
        ("pp",),
        lambda r, x: x.pp == 1,
        "activation_offload={activation_offload} needs pp=1; in a pipeline, name modules",
    ),
    _WHOLE_LAYERS.rule(
        "offloaded_layers_recompute",
        ("recompute",),
        lambda r, x: x.recompute == NONE,
        "activation_offload={activation_offload} needs recompute=none, not {recompute}",
    ),
    _WHOLE_LAYERS.rule(
        "offloaded_layers_graphs",
        ("cuda_graphs",),
        lambda r, x: x.cuda_graphs == 0,
        "activation_offload={activation_offload} cannot run with cuda_graphs=true",
    ),
    # The overlapped schedule bypasses TransformerBlock, and so would offload nothing.
    _WHOLE_LAYERS.rule(
        "offloaded_layers_overlap",
        ("ep_overlap",),
        lambda r, x: x.ep_overlap == 0,
        "activation_offload={activation_offload} cannot run with ep_overlap=true",
    ),
    # GPTModel starts the handler that they need, and from 0.18 on HybridModel does too.
    _BY_MODULE.rule(
        "offloaded_modules_architecture",
        (),
        lambda r, x: is_gpt_model(r, x) or (is_decoder(r, x) and r.launch.has_megatron("0.18")),
        "modules in activation_offload need a decoder-only model, and in a hybrid megatron=0.18 or "
        "later",
    ),
    _BY_MODULE.rule(
        "offloaded_projection",
        (),
        lambda r, x: ~offloads(x, "attn_proj") | offloads(x, "core_attn"),
        "attn_proj in activation_offload needs core_attn too, which keeps the same tensor",
    ),
    _BY_MODULE.rule(
        "offloaded_modules_recompute",
        RECOMPUTE_AXES,
        _offloads_kept_modules,
        "activation_offload cannot name what is recomputed: nothing with recompute=full, not "
        "core_attn with core_attn, and neither expert_fc1 nor moe_act with moe",
    ),
)

_OPTIMIZER = Feature("offload", lambda column: column == OPTIMIZER_ON_HOST)
_OPTIMIZER_RULES = (
    Rule(
        "offload_parameters",
        ("offload",),
        lambda r, x: x.offload != PARAMETERS_ON_HOST,
        "offload=parameters needs engine=deepspeed or lightning",
    ),
    _OPTIMIZER.rule(
        "optimizer_offload_gpu",
        (),
        on_gpu,
        "offload=optimizer needs GPUs, or engine=deepspeed",
    ),
    _OPTIMIZER.rule(
        "optimizer_offload_zero",
        ("zero",),
        lambda r, x: x.zero == 1,
        "offload=optimizer needs zero=1 under Megatron, not {zero}",
    ),
    # HybridDeviceOptimizer makes fp32 master weights of 16-bit ones, and fp32 moments.
    _OPTIMIZER.rule(
        "optimizer_offload_precision",
        (),
        lambda r, x: (
            r.training.optimizer_state_precision == "fp32" and r.training.precision != "fp32"
        ),
        "offload=optimizer needs optimizer_state_precision=fp32, and a precision other than fp32",
    ),
    Rule(
        "moments_zero",
        ("zero",),
        lambda r, x: r.training.optimizer_state_precision == "fp32" or x.zero > 0,
        "optimizer_state_precision=bf16 needs zero=1 or above",
    ),
)
OFFLOAD_RULES = (*_ACTIVATION_OFFLOAD_RULES, *_OPTIMIZER_RULES)
