"""Megatron's rules on recomputed modules, offloaded modules, CUDA graphs and the dispatcher."""

from collections.abc import Mapping, Sequence

from configurator.errors import shown
from configurator.megatron.releases import OLDEST, at_least, series
from configurator.recipes.kernels import kernels_of
from configurator.recipes.layers import DENSE, layer_kinds
from configurator.recipes.layout import OFFLOADABLE_MODULES, RECOMPUTABLE_MODULES
from configurator.recipes.schema import Recipe
from configurator.review import features
from configurator.review.features import GRANULARITY, GRAPHS, OFFLOADED_MODULES, RECOMPUTED
from configurator.review.flags import Flags, Problem

# The names that each flag takes, by their first release.
_RECOMPUTED = {
    OLDEST: RECOMPUTABLE_MODULES,
    "0.19": ("gdn_norm_out",),
    "0.20": ("gdp_in_proj", "gdp_qkv", "mhc", "shortcut_pre_mlp_layernorm", "residual_stream"),
    "0.21": ("gdn", "dsa_simple_routing", "dsa_indexer_k", "dsa_selected_scores"),
}
_OFFLOADED = {
    OLDEST: OFFLOADABLE_MODULES,
    "0.19": ("fused_group_mlp",),
    "0.20": ("gdp_qkv", "shortcut_post_norm"),
}
_IN_EXPERTS = {"expert_fc1", "moe_act", "fused_group_mlp"}
_GRAPHED = {OLDEST: ("attn", "mlp", "moe", "moe_router", "moe_preprocess", "mamba")}


def _check_names(
    flags: Flags, what: str, names: set[str], since: Mapping[str, Sequence[str]]
) -> None:
    known = [x for first, new in since.items() if at_least(flags.release, first) for x in new]
    for name in sorted(names.difference(known)):
        text = f"in Megatron-LM {series(flags.release)}, {what} takes {', '.join(known)}"
        flags.require(False, f"{text}; not {shown(name)}")


def _check_recomputed(flags: Flags, recipe: Recipe) -> None:
    model, names = recipe.model, features.recomputed_names(flags)
    _check_names(flags, RECOMPUTED, names, _RECOMPUTED)
    has_delta_net = model.gated_delta or (model.hybrid_pattern and at_least(flags.release, "0.21"))
    needs = {
        # Where the model has experts, the rules of every layout say this.
        "moe_act": (
            model.experts or kernels_of(recipe).fp8_recipe != "delayed",
            "another --fp8-recipe than delayed",
        ),
        "gdn_norm_out": (has_delta_net, "the gated delta net"),
        "gdn": (
            has_delta_net and "gdn_norm_out" not in names,
            "the gated delta net, and no gdn_norm_out",
        ),
    }
    for module, (holds, what) in needs.items():
        if module in names and not holds:
            fix = {RECOMPUTED: tuple(x for x in flags.words(RECOMPUTED) if x != module) or None}
            text = f"{RECOMPUTED} {module} needs {what}"
            flags.problems.append(Problem(text, fix, is_of_layout=True))


def _check_offloaded(flags: Flags, recipe: Recipe) -> None:
    if isinstance(recipe.layout.activation_offload, int) and GRANULARITY in flags.restated:
        text = f"{features.OFFLOADED_LAYERS} cannot go with {GRANULARITY}"
        flags.problems.append(Problem(text, is_of_layout=True))
    if features.BY_MODULE not in flags:
        return
    names = set(flags.words(OFFLOADED_MODULES))
    _check_names(flags, OFFLOADED_MODULES, names, _OFFLOADED)
    flags.require(
        flags.peek(features.OFFLOADED_LAYERS) in ("", "0"),
        f"{features.BY_MODULE} cannot go with {features.OFFLOADED_LAYERS}",
    )
    kind, limit = features.graph_kind(flags), "--fine-grained-offloading-max-inflight-offloads"
    if kind == "full_iteration" and at_least(flags.release, "0.18"):
        flags.require(limit in flags, f"{features.BY_MODULE} in a full iteration needs {limit}")
    if kind == "local" and at_least(flags.release, "0.18"):
        scope = features.graph_scope(flags)
        flags.require(
            names <= _IN_EXPERTS and scope and "moe" not in scope,
            f"{GRAPHS} local can offload only the experts' modules, from outside its scope",
        )
    if at_least(flags.release, "0.19") and "moe" in features.recomputed_names(flags):
        for name in sorted(names & _IN_EXPERTS):
            text = f"{OFFLOADED_MODULES} {name} cannot go with {RECOMPUTED} moe"
            flags.problems.append(Problem(text, is_of_layout=True))


def _check_graphs(flags: Flags, recipe: Recipe) -> None:
    model, kind, scope = recipe.model, features.graph_kind(flags), features.graph_scope(flags)
    parts = {x for x in scope if not x.startswith("full_iteration")}
    _check_names(flags, "the scope of CUDA graphs", parts, _GRAPHED)
    words = [word for flag in features.GRAPH_SCOPES for word in flags.words(flag)]
    flags.require("full" not in words or len(words) == 1, "the scope full takes no other scope")
    flags.require(
        "full_iteration_inference" not in scope or at_least(flags.release, "0.17"),
        "the scope full_iteration_inference came in Megatron-LM 0.17: give megatron=0.17",
    )
    if kind == "full_iteration":
        unchecked = "--no-check-for-nan-in-loss-and-grad"
        scales_loss = "--fp16" in flags and "--loss-scale" not in flags  # that drops the check
        holds = unchecked in flags or scales_loss or at_least(flags.release, "0.21")
        flags.require(holds, f"CUDA graphs of a full iteration need {unchecked}")
        holds = flags.peek(GRAPHS) != "transformer_engine"
        flags.require(holds, f"{GRAPHS} transformer_engine cannot capture a full iteration")
        flags.require(not parts, "CUDA graphs of a full iteration take no other scope")
    if kind != "none" and not recipe.layout.cuda_graphs:  # which has its own rule
        recomputed = features.recomputed_names(flags)
        with_dropout = {"attn": ("core_attn", model.score_dropout)}
        with_dropout |= {name: (name, model.dropout) for name in ("mlp", "moe")}
        for part, (module, dropout) in with_dropout.items():
            if dropout and module in recomputed and (part in parts or not parts):
                text = f"a CUDA graph cannot recompute {module} with dropout"
                flags.problems.append(Problem(text, is_of_layout=True))
    if kind not in ("local", "transformer_engine"):
        return
    is_padded = "--moe-pad-expert-input-to-capacity" in flags
    waits_for_host = flags.peek(features.DISPATCHER) == "alltoall" and flags.has_setting(
        "--moe-expert-capacity-factor|--moe-router-padding-for-fp8"
    )
    needs = {
        "mlp": (
            not model.experts or any(x.ffn == DENSE for x in layer_kinds(model)),
            "a dense layer",
        ),
        "moe": (
            model.experts
            and (is_padded or "--moe-megakernel-backend" in flags)
            and "moe_router" not in scope,
            "experts with --moe-pad-expert-input-to-capacity, and no moe_router",
        ),
        "moe_router": (model.experts, "--num-experts"),
        "moe_preprocess": (
            ("moe_router" in scope or kind == "local") and (is_padded or not waits_for_host),
            "moe_router too, and under alltoall neither dropped tokens nor padding for fp8",
        ),
    }
    for part, (is_met, what) in needs.items():
        flags.require(part not in scope or is_met, f"a CUDA graph of {part} needs {what}")


def _check_dispatcher(flags: Flags, recipe: Recipe) -> None:
    layout = recipe.layout
    if layout.dispatcher == "deepep" and layout.ep * layout.etp == 1:
        text = f"{features.BACKEND} deepep needs experts that are spread over GPUs"
        flags.problems.append(Problem(text, {features.DISPATCHER: ("alltoall",)}, True))


def check_features(flags: Flags, recipe: Recipe) -> None:
    """Add to `flags` each reason that its modules and graphs give the release not to start."""
    _check_dispatcher(flags, recipe)
    _check_recomputed(flags, recipe)
    _check_offloaded(flags, recipe)
    _check_graphs(flags, recipe)
