"""What `auto` tries for the speed and memory features. The rules decide where each is legal."""

from collections.abc import Collection, Iterator
from typing import Any

from configurator.blocks.stack import stack_of
from configurator.layouts.columns import NONE, has_module
from configurator.layouts.feature import usual_recomputed_modules
from configurator.layouts.feature_rules import has_yarn_table
from configurator.layouts.pins import Pins
from configurator.layouts.rule import Rule
from configurator.recipes.kernels import kernels_of
from configurator.recipes.layout import LIBRARIES
from configurator.recipes.muon import uses_muon
from configurator.recipes.schema import Model, Recipe

Modules = tuple[str, ...]

# Cheapest first, in time per byte freed: element-wise work, unfused attention scores, narrow
# GEMMs, dense FFNs, and last the experts, whose tokens are dispatched again.
_RECOMPUTED_IN_TURN = (
    ("layernorm", "moe_act"),
    ("core_attn",),
    ("mla_up_proj",),
    ("mlp", "shared_experts"),
    ("moe",),
)
_INSIDE_MOE = ("moe_act", "shared_experts")
_OFFLOADED_ATTENTION, _OFFLOADED_EXPERTS = ("core_attn", "attn_proj"), ("expert_fc1", "moe_act")
# FSDP gathers all of a GPU's experts in a layer at once. No published run has had more.
_MOST_FSDP_EXPERTS = 16

_UNASKED_RULES = (
    Rule(
        "unasked_graphs",
        ("cuda_graphs", "offload", "activation_offload", "recompute_modules"),
        lambda r, x: (
            (x.cuda_graphs == 0)
            | (
                (x.offload == 0)
                & (x.activation_offload == 0)
                & ~has_module("recompute_modules", x.recompute_modules, "moe")
            )
        ),
        "with offloading, or moe in recompute_modules, cuda_graphs=true is tried only if pinned",
    ),
    # Sharding the optimizer saves memory for nothing, so it comes before all that costs time.
    Rule(
        "unasked_zero",
        ("zero", "recompute", "activation_offload", "tp", "pp"),
        lambda r, x: (
            (x.zero > 0)
            | ((x.recompute == NONE) & (x.activation_offload == 0))
            | (x.tp * x.pp == r.cluster.gpus)
            | r.cluster.gpu.is_cpu
        ),
        "with recomputation or offloading, zero=0 is tried only if pinned",
    ),
    # Before Blackwell, FSDP and tensor parallelism want different CUDA_DEVICE_MAX_CONNECTIONS.
    Rule(
        "unasked_fsdp",
        ("zero", "tp"),
        lambda r, x: (x.zero < 2) | (x.tp == 1) | r.cluster.gpu.is_blackwell,
        "with tp={tp} on this GPU, zero={zero} is tried only if pinned",
    ),
    Rule(
        "unasked_fsdp_experts",
        ("zero", "ep"),
        lambda r, x: (x.zero < 2) | (r.model.experts <= _MOST_FSDP_EXPERTS * x.ep),
        f"with over {_MOST_FSDP_EXPERTS} experts on a GPU, zero={{zero}} is tried only if pinned",
    ),
)


def auto_values(recipe: Recipe, pins: Pins) -> Pins:
    """Return the values that `auto` tries, for each feature that has alternatives."""
    gpu, model, precision = recipe.cluster.gpu, recipe.model, recipe.training.precision
    if gpu.is_cpu or not recipe.launch.runs_megatron:
        return {}
    ladder: list[Modules | None] = [None] if "selective" in pins.get("recompute", ()) else []
    values: dict[str, tuple[Any, ...]] = {
        "recompute_modules": tuple(dict.fromkeys([*ladder, *_recomputed_modules(recipe)]))
    }
    if gpu.generation == "other":  # the rest is known to work only on NVIDIA's GPUs
        return values
    if model.architecture == "decoder":
        # The search later lowers a count to the fewest layers that fit, as for `recompute_layers`.
        second = _OFFLOADED_EXPERTS if model.experts else model.layers - 1
        values["activation_offload"] = (None, _OFFLOADED_ATTENTION, *filter(None, [second]))
    # The fused loss rounds its gradient to bf16, and the others were never tried without it.
    if precision in ("fp16", "fp32"):
        return values
    values["loss"] = ("plain", "native")  # Megatron withdrew Transformer Engine's for a time
    if model.experts:
        libraries = (name for name in LIBRARIES if name in recipe.cluster.libraries)
        values["dispatcher"] = ("alltoall", *libraries)
    if not recipe.launch.entrypoint:  # a script of the user's would have to provide for these
        values["ep_overlap"] = (False, True) if model.experts else (False,)
        values["cuda_graphs"] = (False, True) if _graphs_are_safe(model) else (False,)
    if precision != "fp4" and not uses_muon(recipe):
        values["offload"] = ("none", "optimizer")
        if _fsdp_is_safe(recipe):
            values["zero"] = (0, 1, 3)
    return values


def auto_rules(asked: Collection[str]) -> list[Rule]:
    """Return the rules that limit `auto`, except those whose first axis is in `asked`."""
    return [rule for rule in _UNASKED_RULES if rule.axes[0] not in asked]


def _graphs_are_safe(model: Model) -> bool:
    """Return whether `auto` may graph the layers. Graphs of attention drop YaRN's rotation."""
    return not (model.hybrid_pattern or model.gated_delta or has_yarn_table(model))


def _fsdp_is_safe(recipe: Recipe) -> bool:
    """Return whether `auto` may use FSDP, which reads only its own checkpoints.

    That rules out jobs with `init`, and jobs on conversations, which always load weights.
    """
    model = recipe.model
    is_unusual = model.hybrid_pattern or model.gated_delta or model.mtp_layers or model.indexer
    has_fsdp = recipe.launch.engine != "megatron-core" and model.architecture == "decoder"
    return has_fsdp and not (is_unusual or recipe.training.init or recipe.training.is_on_chats)


def _recomputed_modules(recipe: Recipe) -> Iterator[Modules | None]:
    """Yield growing sets of modules to recompute, with None for the default set."""
    kernels, ops = kernels_of(recipe), (op for x in stack_of(recipe.model).kinds for op in x.ops)
    useful = {name for op in ops for name in op.module.split()}
    if kernels.attention != "unfused":
        useful -= {"core_attn"}
    if recipe.model.ffn_bias:  # which the rules refuse
        useful -= {"mlp"}
    if not kernels.grouped_gemm:
        useful -= {"moe_act"}
    if kernels.fp8_recipe == "delayed":
        useful -= {"layernorm", "moe_act"}
    usual = set(usual_recomputed_modules(recipe))
    modules: list[str] = []
    for step in _RECOMPUTED_IN_TURN:
        if added := [name for name in step if name in useful]:
            modules = [x for x in modules if "moe" not in added or x not in _INSIDE_MOE] + added
            yield None if set(modules) == usual else tuple(modules)
