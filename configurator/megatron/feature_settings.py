"""The settings of dispatchers, overlap, graphs, losses, offload and quantized GEMMs.

Each is None while its feature is off, which leaves Megatron's default.
"""

from collections.abc import Callable
from typing import Any

from configurator.blocks.ops import SELECTIVE_MODULES
from configurator.layouts.feature_rules import can_graph_mlp, has_yarn_table
from configurator.megatron.muon_settings import MUON
from configurator.megatron.releases import at_least
from configurator.megatron.setting import Config, FlagValues, Setting
from configurator.recipes.kernels import gathers_mxfp8
from configurator.recipes.layout import LIBRARIES
from configurator.recipes.muon import uses_muon
from configurator.recipes.schema import Recipe

GRAPH_MODULES_SINCE = "0.18"  # before, the same list is `cuda_graph_scope`
_AMAX_HISTORY_STEPS = 1024  # Transformer Engine's own default; Megatron's is 1


def dispatcher_type(recipe: Recipe) -> str:
    return "flex" if recipe.layout.dispatcher in LIBRARIES else recipe.layout.dispatcher


def recomputed_modules(recipe: Recipe) -> list[str] | None:
    layout = recipe.layout
    if layout.recompute != "selective":
        return None
    usual = SELECTIVE_MODULES if recipe.kernels.grouped_gemm else ()
    return list(layout.recompute_modules or usual) or None


def graphed_modules(recipe: Recipe) -> list[str] | None:
    """Return the parts of each layer that are captured; None for whole layers, or no graphs."""
    model, layout = recipe.model, recipe.layout
    if not layout.cuda_graphs:
        return None
    # Megatron passes a graph only plain RoPE's table. With YaRN's, attention would be captured
    # without positions, and train on without an error.
    attention = not has_yarn_table(model)
    if attention and not (model.experts or model.hybrid_pattern):
        return None
    router = model.experts and "moe" not in (layout.recompute_modules or ())
    parts = {
        "attn": attention,
        "mlp": can_graph_mlp(model) and not layout.ep_overlap,
        "moe_router": router,
        "moe_preprocess": router,
        "mamba": model.mamba,
    }
    return [name for name, is_graphed in parts.items() if is_graphed]


def _graph_flags(modules: list[str] | None, _: Config, release: str) -> FlagValues:
    name = "modules" if at_least(release, GRAPH_MODULES_SINCE) else "scope"
    return {f"--cuda-graph-{name}": modules}


def _delays_weight_gradients(recipe: Recipe) -> bool:
    """Return whether weight gradients wait for the next exchange of tokens, to hide it.

    A linear layer that the schedule does not know would then never get its gradient.
    """
    model, layout = recipe.model, recipe.layout
    has_unknown_linears = model.indexer or model.expert_latent
    is_refused = layout.zero > 1 or (layout.cuda_graphs and (model.qkv_bias or model.ffn_bias))
    needs_engine = recipe.cluster.gpu.is_cpu
    return layout.ep_overlap and not (has_unknown_linears or is_refused or needs_engine)


def _offloaded_layers(recipe: Recipe) -> int | None:
    offloaded = recipe.layout.activation_offload
    return offloaded if isinstance(offloaded, int) else None


def _offloaded_modules(recipe: Recipe) -> list[str] | None:
    offloaded = recipe.layout.activation_offload
    return list(offloaded) if isinstance(offloaded, tuple) else None


def _offloads_optimizer(recipe: Recipe) -> bool:
    return recipe.layout.offload == "optimizer"


def _has_bf16_moments(recipe: Recipe) -> bool:
    return recipe.training.optimizer_state_precision == "bf16"


def fp8_format(recipe: Recipe) -> str | None:
    """Return Megatron's fp8 format. With a scale per block, gradients need no wider range."""
    if recipe.training.precision != "fp8":
        return None
    return "e4m3" if recipe.kernels.fp8_recipe in ("blockwise", "mxfp8") else "hybrid"


def has_fp8_weights(recipe: Recipe) -> bool | None:
    """Return whether weights are kept and gathered in fp8. That takes Adam's flat shards."""
    if recipe.training.precision != "fp8" or recipe.layout.zero == 0 or uses_muon(recipe):
        return None
    if _offloads_optimizer(recipe):
        return _has_delayed_scaling(recipe) or None
    return not _shards_mxfp8(recipe) or gathers_mxfp8(recipe) or None


def _shards_mxfp8(recipe: Recipe) -> bool:
    return recipe.kernels.fp8_recipe == "mxfp8" and recipe.layout.zero == 1


def _has_delayed_scaling(recipe: Recipe) -> bool:
    return recipe.kernels.fp8_recipe == "delayed"


def _when(is_on: Callable[[Recipe], object], field: str, value: Any = True, **more: Any) -> Setting:
    return Setting(field, lambda r: value if is_on(r) else None, **more)


def _of_moment(field: str) -> Setting:
    return _when(
        _has_bf16_moments,
        field,
        "bfloat16",  # a torch dtype by its name, as params_dtype is
        sections="optimizer",
        codec=lambda x, *_: {f"--{field.replace('_', '-')}": x and "bf16"},
    )


EXCHANGE_AND_GRAPHS = (
    Setting(
        "moe_flex_dispatcher_backend",
        lambda r: r.layout.dispatcher if r.layout.dispatcher in LIBRARIES else None,
    ),
    _when(lambda r: r.layout.ep_overlap, "overlap_moe_expert_parallel_comm"),
    _when(_delays_weight_gradients, "delay_wgrad_compute", sections="transformer ddp"),
    _when(lambda r: r.layout.cuda_graphs, "cuda_graph_impl", "transformer_engine"),
    Setting("cuda_graph_modules", graphed_modules, codec=_graph_flags),
    _when(lambda r: r.layout.cuda_graphs, "use_te_rng_tracker", flag=None),
    _when(lambda r: r.layout.cuda_graphs, "te_rng_tracker", sections="rng"),
    Setting(
        "cross_entropy_fusion_impl", lambda r: None if r.layout.loss == "plain" else r.layout.loss
    ),
)
OFFLOAD = (
    _when(_offloaded_layers, "cpu_offloading", flag=None),
    Setting("cpu_offloading_num_layers", _offloaded_layers),
    _when(_offloaded_modules, "fine_grained_activation_offloading"),
    Setting("offload_modules", _offloaded_modules),
    _when(_offloads_optimizer, "optimizer_cpu_offload", sections="optimizer"),
    _when(_offloads_optimizer, "optimizer_offload_fraction", 1.0, sections="optimizer"),
    _when(_offloads_optimizer, "overlap_cpu_optimizer_d2h_h2d", sections="optimizer"),
)
LOW_PRECISION = (
    _when(
        lambda r: _offloads_optimizer(r) or _has_bf16_moments(r),
        "use_precision_aware_optimizer",
        sections="optimizer",
    ),
    _of_moment("exp_avg_dtype"),
    _of_moment("exp_avg_sq_dtype"),
    _when(_has_delayed_scaling, "fp8_amax_history_len", _AMAX_HISTORY_STEPS, is_costed=False),
    _when(_has_delayed_scaling, "fp8_amax_compute_algo", "max", is_costed=False),
    # MXFP8 weights cannot lie in the buffer that DDP gathers. 0.21 derives this setting.
    _when(
        lambda r: has_fp8_weights(r) and _shards_mxfp8(r),
        "reuse_grad_buf_for_mxfp8_param_ag",
        sections="optimizer ddp",
        codec=lambda x, _, release: {
            "--reuse-grad-buf-for-mxfp8-param-ag": x and not at_least(release, "0.21")
        },
    ),
    _when(lambda r: r.training.precision == "fp4", "fp4", "e2m1", flag="--fp4-format"),
    _when(lambda r: r.training.precision == "fp4", "fp4_recipe", "nvfp4"),
)
FEATURES = (*EXCHANGE_AND_GRAPHS, *OFFLOAD, *LOW_PRECISION, *MUON)
