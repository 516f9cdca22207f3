"""The rules of dispatchers, expert overlap, CUDA graphs, fused losses and recomputed modules.

Megatron checks most of them at its start. A comment gives the source of each of the others.
"""

from typing import Any

from configurator.layouts.columns import (
    ALLGATHER,
    ALLTOALL,
    DEEPEP,
    FULL,
    HYBRIDEP,
    SELECTIVE,
    TE_LOSS,
    USUAL_MODULES,
    Layouts,
    has_module,
)
from configurator.layouts.dispatchers import (
    deepep_takes_ranks,
    deepep_takes_tokens,
    hybridep_takes_batch,
    hybridep_takes_ranks,
    hybridep_takes_tokens,
    usable_libraries,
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
from configurator.layouts.muon_rules import MUON_RULES
from configurator.layouts.offload_rules import OFFLOAD_RULES
from configurator.recipes.kernels import kernels_of
from configurator.recipes.layers import DENSE, layer_kinds
from configurator.recipes.schema import Model, Recipe


def _has_delayed_scaling(r: Recipe) -> bool:
    return kernels_of(r).fp8_recipe == "delayed"


_EXPERT_GROUP = ("ep", "etp")

_DISPATCHER = Feature("dispatcher", lambda column: column > 0)
_LIBRARY = Feature("dispatcher", lambda column: column >= DEEPEP)
_DEEPEP = Feature("dispatcher", lambda column: column == DEEPEP)
_HYBRIDEP = Feature("dispatcher", lambda column: column == HYBRIDEP)
_DISPATCHER_RULES = (
    _DISPATCHER.rule(
        "dispatcher_experts",
        (),
        lambda r, x: r.model.experts > 0,
        "dispatcher={dispatcher} needs a model with experts",
    ),
    _LIBRARY.rule(
        "library_precision",
        (),
        lambda r, x: r.training.precision not in ("fp16", "fp32"),
        "dispatcher={dispatcher} sends only bf16, so it needs precision=bf16, fp8 or fp4",
    ),
    _DEEPEP.rule(
        "deepep_gpu",
        (),
        lambda r, x: "deepep" in usable_libraries(r.cluster.gpu),
        "dispatcher=deepep does not run on {cluster.gpu.name}: it needs Ampere or later, with "
        "NVLink that ends at the node",
    ),
    _DEEPEP.rule(
        "deepep_ranks",
        _EXPERT_GROUP,
        deepep_takes_ranks,
        "dispatcher=deepep needs ep={ep} x etp={etp} to be 2, 4 or 8 GPUs of one node, or from "
        "Hopper on 16, 32, 64, 128, 144 or 160 in nodes of 8",
    ),
    _DEEPEP.rule(
        "deepep_tokens",
        _EXPERT_GROUP,
        deepep_takes_tokens,
        "with ep={ep} and etp={etp}, dispatcher=deepep needs tokens narrower than 8192 and a "
        "multiple of 16 wide (256 between nodes), top_k x etp up to 32, and up to 128 experts a "
        "GPU",
    ),
    _HYBRIDEP.rule(
        "hybridep_gpu",
        (),
        lambda r, x: "hybridep" in usable_libraries(r.cluster.gpu),
        "dispatcher=hybridep does not run on {cluster.gpu.name}: it needs Hopper or later, with "
        "NVLink",
    ),
    _HYBRIDEP.rule(
        "hybridep_ranks",
        _EXPERT_GROUP,
        hybridep_takes_ranks,
        "dispatcher=hybridep needs ep={ep} x etp={etp} to be above 1, and to lie within one NVLink "
        "domain or, without racks, to fill whole nodes",
    ),
    _HYBRIDEP.rule(
        "hybridep_tokens",
        _EXPERT_GROUP,
        hybridep_takes_tokens,
        "with ep={ep} and etp={etp}, dispatcher=hybridep needs tokens a multiple of 16 wide, and a "
        "multiple of 4 experts in each NVLink domain",
    ),
    _HYBRIDEP.rule(
        "hybridep_batch",
        (*_EXPERT_GROUP, "tp", "cp", "mbs"),
        hybridep_takes_batch,
        "between nodes, dispatcher=hybridep takes up to 21,504 tokens of a GPU, and mbs={mbs} "
        "tp={tp} cp={cp} gives more",
    ),
)


def _overlaps_prediction(r: Recipe, x: Layouts) -> Any:
    model, launch = r.model, r.launch
    if model.mtp_layers > 1:
        return launch.has_megatron("0.21") and not model.mtp_shared
    return (x.pp > 1) | (model.mtp_layers == 0 or launch.has_megatron("0.18"))


def _overlaps_full_recompute(r: Recipe, x: Layouts) -> Any:
    model = r.model
    is_excluded = (
        model.dropout or model.score_dropout or model.mtp_layers > 1 or _has_delayed_scaling(r)
    )
    is_possible = r.launch.has_megatron("0.21") and not is_excluded
    return (x.recompute != FULL) | ((x.zero < 2) & is_possible)


_OVERLAP = Feature("ep_overlap", lambda column: column > 0)
_OVERLAP_RULES = (
    _OVERLAP.rule(
        "overlap_experts",
        ("ep",),
        lambda r, x: x.ep > 1,
        "ep_overlap=true needs a model with experts, and ep above 1",
    ),
    # Only GPTModel has the `build_schedule_plan` that combined_1f1b.py calls.
    _OVERLAP.rule(
        "overlap_architecture",
        (),
        is_gpt_model,
        "ep_overlap=true needs a decoder-only model that is not a hybrid",
    ),
    # In fine_grained_callables.py, only a layer with experts applies the final norm.
    _OVERLAP.rule(
        "overlap_last_layer",
        (),
        lambda r, x: not r.model.experts or layer_kinds(r.model)[-1].ffn != DENSE,
        "ep_overlap=true needs experts in the last layer: Megatron would skip the final norm",
    ),
    # The schedule asks each mixer for `backward_dw`, which 0.16's delta net lacks.
    _OVERLAP.rule(
        "overlap_delta",
        (),
        lambda r, x: not r.model.gated_delta or r.launch.has_megatron("0.17"),
        "ep_overlap=true with a gated delta net needs megatron=0.17 or later",
    ),
    # 0.16 frees the input of the experts, though a lone one keeps that very tensor.
    _OVERLAP.rule(
        "overlap_lone_expert",
        ("ep", "dispatcher"),
        lambda r, x: (
            (x.ep != r.model.experts) | (x.dispatcher != ALLTOALL) | r.launch.has_megatron("0.17")
        ),
        "ep_overlap=true with one expert a GPU (ep={ep}) and dispatcher=alltoall needs "
        "megatron=0.17 or later",
    ),
    _OVERLAP.rule(
        "overlap_precision",
        (),
        lambda r, x: r.training.precision != "fp32",
        "ep_overlap=true cannot run with precision=fp32",
    ),
    _OVERLAP.rule(
        "overlap_dispatcher",
        ("dispatcher",),
        lambda r, x: x.dispatcher != ALLGATHER,
        "ep_overlap=true cannot run with dispatcher=allgather",
    ),
    _OVERLAP.rule(
        "overlap_interleaving",
        ("pp", "vpp"),
        lambda r, x: (x.pp == 1) | (x.vpp > 1),
        "ep_overlap=true with pp={pp} needs vpp above 1",
    ),
    _OVERLAP.rule(
        "overlap_prediction",
        ("pp",),
        _overlaps_prediction,
        "ep_overlap=true with one prediction layer needs pp above 1, or megatron=0.18 or later; "
        "with more, megatron=0.21 and weights that they do not share",
    ),
    # 0.16 starts, and its schedule then recomputes nothing.
    _OVERLAP.rule(
        "overlap_recomputed_moe",
        ("recompute_modules",),
        lambda r, x: ~has_module("recompute_modules", x.recompute_modules, "moe"),
        "ep_overlap=true cannot run with moe in recompute_modules",
    ),
    _OVERLAP.rule(
        "overlap_full_recompute",
        ("recompute", "zero"),
        _overlaps_full_recompute,
        "ep_overlap=true with recompute=full needs megatron=0.21, zero below 2, at most one "
        "prediction layer, and neither dropout nor fp8_recipe=delayed",
    ),
    # The schedule calls a layer's parts, past the hooks that gather its weights. combined_1f1b.py
    # sees to that from 0.18 on.
    _OVERLAP.rule(
        "overlap_fsdp",
        ("zero",),
        lambda r, x: (x.zero < 2) | r.launch.has_megatron("0.18"),
        "ep_overlap=true with zero={zero} needs megatron=0.18 or later",
    ),
)


def has_yarn_table(model: Model) -> bool:
    """Return whether attention is given YaRN's table. Latent attention makes its own."""
    scaling = model.rope_scaling
    return scaling is not None and scaling.kind == "yarn" and not model.latent_attention


def _has_mlp(model: Model) -> bool:
    return any(kind.ffn == DENSE for kind in layer_kinds(model))


def can_graph_mlp(model: Model) -> bool:
    """Return whether Megatron sees a dense MLP. In a hybrid with experts it never does."""
    return _has_mlp(model) and not (model.experts and model.hybrid_pattern)


def _graphs_replay_dropout(r: Recipe, x: Layouts) -> Any:
    in_scores = recomputes(r, x, "core_attn") & (r.model.score_dropout > 0)
    if not r.model.dropout:
        return ~in_scores
    in_mlp = recomputes(r, x, "mlp") & (x.ep_overlap == 0) & can_graph_mlp(r.model)
    is_whole = not (r.model.experts or r.model.hybrid_pattern)  # then Megatron minds moe as well
    return ~(in_scores | in_mlp | (recomputes(r, x, "moe") & is_whole))


def _graphs_offload(r: Recipe, x: Layouts) -> Any:
    in_graph = offloads(x, "qkv_linear", "core_attn", "attn_proj")
    at_its_edge = offloads(x, "attn_norm", "mlp_norm")
    return ~(at_its_edge | (in_graph & (not r.launch.has_megatron("0.18"))))


_GRAPHS = Feature("cuda_graphs", lambda column: column > 0)
_GRAPH_RULES = (
    _GRAPHS.rule("graphs_gpu", (), on_gpu, "cuda_graphs=true needs GPUs"),
    # TECudaGraphHelper looks only at a model's `decoder`, and gives its layers no other input.
    _GRAPHS.rule(
        "graphs_architecture",
        (),
        lambda r, x: is_decoder(r, x) and not r.model.indexer,
        "cuda_graphs=true needs a decoder-only model without sparse attention",
    ),
    # A graph keeps the addresses of its weights, and FSDP gathers them into new memory.
    _GRAPHS.rule(
        "graphs_fsdp",
        ("zero",),
        lambda r, x: x.zero < 2,
        "cuda_graphs=true needs zero=0 or 1, not {zero}",
    ),
    _GRAPHS.rule(
        "graphs_full_recompute",
        ("recompute",),
        lambda r, x: x.recompute != FULL,
        "cuda_graphs=true cannot run with recompute=full",
    ),
    _GRAPHS.rule(
        "graphs_dropout",
        (*RECOMPUTE_AXES, "ep_overlap"),
        _graphs_replay_dropout,
        "cuda_graphs=true cannot recompute a module with dropout: set recompute=none, or "
        "model.dropout=0",
    ),
    # See `graphed_modules`. An empty list would mean whole layers.
    _GRAPHS.rule(
        "graphs_empty",
        RECOMPUTE_AXES,
        lambda r, x: not (r.model.experts and has_yarn_table(r.model)) or ~recomputes(r, x, "moe"),
        "with YaRN and moe in recompute_modules, cuda_graphs=true has nothing to capture",
    ),
    # TransformerLayer offloads from within a graph from 0.18 on, and never a graph's own input.
    _GRAPHS.rule(
        "graphs_offloaded_modules",
        ("activation_offload",),
        _graphs_offload,
        "with cuda_graphs=true, activation_offload cannot have attn_norm or mlp_norm, and before "
        "megatron=0.18 only expert_fc1 and moe_act",
    ),
)

_TE_LOSS = Feature("loss", lambda column: column == TE_LOSS)
_LOSS_RULES = (
    _TE_LOSS.rule("te_loss_gpu", (), on_gpu, "loss=te needs GPUs"),
    _TE_LOSS.rule(
        "te_loss_release",
        (),
        lambda r, x: r.launch.has_megatron("0.20") or not r.launch.has_megatron("0.18"),
        "loss=te is refused by Megatron 0.18 and 0.19: use megatron=0.20 or later, with "
        "Transformer Engine 2.19",
    ),
)

_MODULES = Feature("recompute_modules", lambda column: column != USUAL_MODULES)
_SELECTIVE = Feature("recompute", lambda column: column == SELECTIVE)
_RECOMPUTE_RULES = (
    _MODULES.rule(
        "recompute_modules",
        ("recompute",),
        lambda r, x: x.recompute == SELECTIVE,
        "recompute_modules needs recompute=selective, not {recompute}",
    ),
    _MODULES.rule(
        "recompute_latent",
        ("recompute",),
        lambda r, x: ~recomputes(r, x, "mla_up_proj") | (r.model.latent_attention is not None),
        "mla_up_proj in recompute_modules needs a model with latent attention",
    ),
    _MODULES.rule(
        "recompute_grouped",
        ("recompute",),
        lambda r, x: ~recomputes(r, x, "moe_act") | bool(kernels_of(r).grouped_gemm),
        "moe_act in recompute_modules needs experts that run as grouped GEMMs",
    ),
    # The MLP returns its bias through the checkpoint, whose backward pass then calls itself.
    _MODULES.rule(
        "recompute_biased_mlp",
        ("recompute",),
        lambda r, x: not (r.model.ffn_bias and _has_mlp(r.model)) or ~recomputes(r, x, "mlp"),
        "mlp in recompute_modules needs an FFN without biases: Megatron would hang",
    ),
    _SELECTIVE.rule(
        "recompute_delayed_fp8",
        ("recompute_modules",),
        lambda r, x: not _has_delayed_scaling(r) or ~recomputes(r, x, "layernorm", "moe_act"),
        "fp8_recipe=delayed cannot recompute layernorm or moe_act: name other recompute_modules",
    ),
)


# Rules that Megatron does not enforce: the job starts, but ignores the feature or may go wrong.
CAUTIONS = (
    *("dispatcher_experts", "deepep_gpu", "hybridep_gpu", "hybridep_ranks", "overlap_last_layer"),
    *("overlap_lone_expert", "overlap_fsdp", "graphs_architecture", "graphs_fsdp", "graphs_empty"),
    *("graphs_offloaded_modules", "recompute_modules", "offloaded_layers_architecture"),
    *("offloaded_modules_architecture", "offloaded_modules_recompute"),
    *("offloaded_layers_overlap", "optimizer_offload_precision"),
)
FEATURE_RULES = (
    *_DISPATCHER_RULES,
    *_OVERLAP_RULES,
    *_GRAPH_RULES,
    *_LOSS_RULES,
    *_RECOMPUTE_RULES,
    *OFFLOAD_RULES,
    *MUON_RULES,
)
