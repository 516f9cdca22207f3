"""Megatron's rules on latent and sparse attention, the delta net, experts and prediction layers.

Its validation makes only some of these checks. The others fail when the model is built, or in the
first step.
"""

import itertools

from configurator.layouts.splits import in_order
from configurator.megatron.releases import at_least
from configurator.recipes.layers import DENSE, EXPERTS, GATED_DELTA, layer_kinds, mtp_kinds
from configurator.recipes.schema import Recipe
from configurator.review.attention import VARIANT
from configurator.review.experts import SHARED_WIDTH
from configurator.review.features import EP_OVERLAP
from configurator.review.flags import Flags, Problem
from configurator.review.hybrids import MTP_LAYERS
from configurator.review.layer_lists import EXPERT_LAYERS, LIST_FLAGS, parsed_frequency

_LATENT = "--multi-latent-attention"
_POSITIONS = "--position-embedding-type"
_SHARED_OVERLAP = "--moe-shared-expert-overlap"


def _needs_switch(flags: Flags, what: str, switch: str) -> None:
    flags.require(flags.has(switch), f"{what} needs {switch}", {switch: ()})


def _cannot_have(flags: Flags, what: str, flag: str) -> None:
    """Refuse a flag that changes only speed or memory."""
    flags.require(flag not in flags, f"{what} cannot go with {flag}", {flag: None})


def _has_ffn(recipe: Recipe, kind: str) -> bool:
    return any(x.ffn == kind for x in (*layer_kinds(recipe.model), *mtp_kinds(recipe.model)))


def _check_latent_attention(flags: Flags, recipe: Recipe) -> None:
    for flag in ("--group-query-attention", "--rotary-interleaved", "--qk-l2-norm"):
        flags.require(flag not in flags, f"{_LATENT} cannot go with {flag}")
    has_rope = "--use-rotary-position-embeddings" in flags or flags.peek(_POSITIONS) == "rope"
    flags.require(
        has_rope or flags.peek(_POSITIONS) != "yarn",
        f"{_LATENT} takes YaRN from --rope-type yarn, and needs {_POSITIONS} rope",
    )
    if has_rope and recipe.model.indexer:  # Megatron fuses RoPE under no other type of positions
        _needs_switch(flags, f"{VARIANT} dsa", "--no-rope-fusion")
    elif has_rope and flags.peek("--rope-type") == "rope":
        _needs_switch(flags, f"{_LATENT} with --rope-type rope", "--no-rope-fusion")
    elif has_rope and "--cache-mla-latents" in flags:
        _needs_switch(flags, "--cache-mla-latents", "--no-rope-fusion")


def _check_variant(flags: Flags, recipe: Recipe) -> None:
    model, what = recipe.model, f"{VARIANT} {flags.peek(VARIANT)}"
    flags.require(
        flags.peek("--transformer-impl") != "local" or recipe.cluster.gpu.is_cpu,
        f"--transformer-impl local lacks {what}",
        {"--transformer-impl": ("transformer_engine",)},
    )
    # Where a layer has the delta net, the rules of every layout say this.
    if model.gated_delta and all(kind.mixer != GATED_DELTA for kind in layer_kinds(model)):
        heads, layout = model.gated_delta.key_heads, recipe.layout
        if heads % (layout.tp * layout.cp) or (
            layout.cp > 1 and not at_least(flags.release, "0.18")
        ):
            text = f"no layer has the delta net, but {what} still limits tp and cp"
            flags.problems.append(Problem(text, {VARIANT: None}, is_of_layout=True))


def _check_indexer(flags: Flags, recipe: Recipe) -> None:
    if at_least(flags.release, "0.19"):
        flags.require(not recipe.model.ffn_bias, f"{VARIANT} dsa needs --disable-bias-linear")
    kinds, chunks = layer_kinds(recipe.model), recipe.layout.chunk_layers or ()
    starts = itertools.accumulate(in_order(chunks))
    if sharing := [n + 1 for n in starts if n < len(kinds) and not kinds[n].has_indexer]:
        text = f"with --dsa-indexer-topk-freq, a stage cannot start at layer {sharing[0]}"
        flags.problems.append(Problem(f"{text}, which has no indexer", is_of_layout=True))


def _check_activation(flags: Flags, recipe: Recipe) -> None:
    model, clamp, offset = recipe.model, "--activation-func-clamp-value", "--glu-linear-offset"
    is_swiglu = "--swiglu" in flags
    unfused = "--no-bias-swiglu-fusion" if is_swiglu else "--no-bias-gelu-fusion"
    if is_swiglu or model.ffn_bias:  # the GELU fusion is off without biases
        if flags.value(offset) and "--quick-geglu" not in flags:
            _needs_switch(flags, f"{offset} without --quick-geglu", unfused)
        elif model.activation == "relu2":
            _needs_switch(flags, "--squared-relu with biases", unfused)
        elif model.activation == "quick_gelu" and _has_ffn(recipe, DENSE):
            _needs_switch(flags, "--quick-geglu with biases in a dense layer", unfused)
    if is_swiglu and model.glu_clamp and at_least(flags.release, "0.20"):
        flags.require(model.experts, f"--swiglu with {clamp} needs --num-experts")
        flags.require(not model.glu_offset, f"--swiglu with {clamp} cannot go with {offset}")


def _check_shared_expert(flags: Flags, recipe: Recipe) -> None:
    if SHARED_WIDTH not in flags:
        return
    model = recipe.model
    flags.require(
        flags.peek(SHARED_WIDTH) != "0", f"{SHARED_WIDTH} must be above 0", {SHARED_WIDTH: None}
    )
    if _has_ffn(recipe, EXPERTS):
        flags.require(not model.ffn_bias, f"{SHARED_WIDTH} needs --disable-bias-linear")
        if model.expert_latent:
            _cannot_have(flags, "--moe-latent-size", _SHARED_OVERLAP)


def _check_experts(flags: Flags, recipe: Recipe) -> None:
    model, width = recipe.model, "--moe-ffn-hidden-size"
    if not model.experts and width in flags:
        frequency = parsed_frequency(flags, EXPERT_LAYERS)
        has_dense = 0 in frequency if isinstance(frequency, list) else frequency != 1
        is_ignored = has_dense and at_least(flags.release, "0.18")
        flags.require(is_ignored, f"{width} needs --num-experts", {width: None})
    if not _has_ffn(recipe, EXPERTS):
        return
    flags.require(
        model.top_k == 1 or not model.router.weighs_input,
        "--moe-apply-probs-on-input needs --moe-router-topk 1",
    )
    is_grouped = flags.peek("--transformer-impl") != "local" and flags.has("--moe-grouped-gemm")
    if model.ffn_bias and (is_grouped or model.hybrid_pattern):  # a hybrid's spec has no other
        _needs_switch(flags, "grouped GEMM with biases", "--no-bias-dropout-fusion")


def _check_prediction(flags: Flags, recipe: Recipe) -> None:
    model, release = recipe.model, flags.release
    # From 0.17 on, Megatron checks this before it reads the older flag for RoPE.
    has_old_flag = "--use-rotary-position-embeddings" in flags and not at_least(release, "0.17")
    flags.require(
        has_old_flag or flags.peek(_POSITIONS) in ("rope", "none"),
        f"multi-token prediction needs {_POSITIONS} rope or none",
    )
    if "--use-legacy-models" in flags:
        flags.require(False, "--use-legacy-models lacks multi-token prediction")
    if recipe.layout.recompute == "full" and flags.peek("--recompute-method") == "uniform":
        flags.require(
            flags.peek(count := "--recompute-num-layers") in ("", "1"),
            f"multi-token prediction with --recompute-method uniform needs {count} 1",
            {count: ("1",)},
        )
    if model.hybrid_pattern and at_least(release, "0.20"):
        _cannot_have(flags, "a hybrid with prediction layers", "--tp-comm-overlap")


def check_architecture(flags: Flags, recipe: Recipe) -> None:
    """Add to `flags` each reason that its model gives the release not to start."""
    model = recipe.model
    for flag in (x for x in LIST_FLAGS if flags.peek(x)):
        parsed_frequency(flags, flag)  # the parser reads also those that have no use
    if model.latent_attention:
        _check_latent_attention(flags, recipe)
    if model.gated_delta or model.indexer:
        _check_variant(flags, recipe)
    if model.indexer:
        _check_indexer(flags, recipe)
    if model.mtp_layers:
        _check_prediction(flags, recipe)
    elif MTP_LAYERS in flags and EP_OVERLAP in flags and not at_least(flags.release, "0.19"):
        flags.require(False, f"{EP_OVERLAP} cannot go with {MTP_LAYERS} 0", {MTP_LAYERS: None})
    _check_activation(flags, recipe)
    _check_experts(flags, recipe)
    _check_shared_expert(flags, recipe)
