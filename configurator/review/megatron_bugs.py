"""Scripts that Megatron-LM accepts, and then fails on or may train or save wrongly."""

from collections.abc import Iterator

from configurator.layouts.feature_rules import has_yarn_table
from configurator.megatron.architecture_support import present
from configurator.megatron.releases import at_least, series
from configurator.recipes.layers import DENSE, GATED_DELTA, layer_kinds
from configurator.recipes.schema import Layout, Recipe
from configurator.review.attention import VARIANT
from configurator.review.features import graph_kind, graph_scope
from configurator.review.flags import Flags

RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"
_NO_P2P_OVERLAP = "--no-overlap-p2p-communication"
# The rules that keep our own layouts clear of what `gradient_warnings` names.
WARNED_RULES = ("latent_sequence_parallel", "delta_sequence_parallel")
# Megatron pads each gradient bucket to a multiple of this and of dp x cp.
_BUCKET_MULTIPLE = 128


def pipeline_warnings(flags: Flags, layout: Layout) -> Iterator[str]:
    """Warn of the race that Megatron-LM's pull request 4047 fixed."""
    if layout.vpp > 1 and _NO_P2P_OVERLAP not in flags and not at_least(flags.release, "0.18"):
        # Megatron refuses that flag at pp=2.
        other_way = f"add {_NO_P2P_OVERLAP}" if layout.pp > 2 else "go without virtual stages"
        yield (
            "Warning: with virtual pipeline stages, Megatron-LM 0.16 and 0.17 free a stage's "
            "output while it is being sent, which can give NaN gradients. Upgrade to 0.18.0, "
            f"or {other_way}."
        )


def checkpoint_warnings(flags: Flags, layout: Layout) -> Iterator[str]:
    """Warn of the offsets in padded buckets that Megatron-LM's pull request 5077 fixed."""
    replicas = layout.dp * layout.cp
    has_bug = RESHARDABLE in flags and not at_least(flags.release, "0.20")
    if has_bug and layout.zero == 1 and _BUCKET_MULTIPLE % replicas:
        yield (
            f"Warning: {RESHARDABLE} can save shifted optimizer state, since dp x cp = {replicas} "
            f"does not divide {_BUCKET_MULTIPLE}. Leave it out or upgrade to 0.20, and see "
            "docs/checkpoints.md for checkpoints that were saved with it."
        )


def gradient_warnings(flags: Flags, recipe: Recipe) -> Iterator[str]:
    """Warn of the gradients that tensor parallelism leaves unsummed or uncounted."""
    model, layout = recipe.model, recipe.layout
    is_local, is_old = (
        flags.peek("--transformer-impl") == "local",
        not at_least(flags.release, "0.21"),
    )
    lacking = {
        "--transformer-impl transformer_engine": is_local,
        "--sequence-parallel": not layout.sequence_parallel,
    }
    warnings = {
        "latent attention has wrong gradients: that of the rotated key is not summed over tp. "
        f"Add {' and '.join(present(lacking))}": model.latent_attention and any(lacking.values()),
        "the gated delta net has wrong gradients: that of its norm is not summed over tp. Add "
        "--sequence-parallel, or upgrade to 0.21": model.gated_delta
        and is_old
        and not layout.sequence_parallel,
        "the experts' biases are taken for copies on all tp ranks: the gradient norm misses most "
        "of them, and without grouped GEMM their gradients are summed with other experts'. Use "
        "tp 1, or let configure write the job": model.experts and model.ffn_bias,
        "the gradient norm counts the attention sinks of one rank only, so that clipping is "
        "wrong. Upgrade to 0.21, or let configure write the job": model.attention_sinks
        and (is_old or is_local),
    }
    return (f"Warning: at tp above 1, {x}." for x in present(warnings) if layout.tp > 1)


def model_warnings(flags: Flags, recipe: Recipe) -> Iterator[str]:
    """Warn where Megatron-LM builds another model than the flags describe, and than is costed."""
    model, latent = recipe.model, recipe.model.latent_attention
    last_chunks = [rank[-1] for rank in recipe.chunk_layers]
    stands_alone = not last_chunks[-2 if recipe.layout.mtp_before_loss else -1]
    last = layer_kinds(model)[-1]
    is_variant = last.has_indexer or last.mixer == GATED_DELTA
    scope = graph_scope(flags) or {"attn"}
    captures_attention = graph_kind(flags) == "transformer_engine" and "attn" in scope
    warnings = {
        "a CUDA graph of attention gets no positions under YaRN, and trains without them. Leave "
        "attn out of its scope": captures_attention and has_yarn_table(model),
        "without --q-lora-rank, --qk-layernorm also adds a norm before the queries' projection, "
        "which releases before 0.19 and published models lack": latent
        and model.qk_norm
        and not latent.q_rank
        and at_least(flags.release, "0.19"),
        "the prediction layers get plain attention, unlike the last layer": model.mtp_layers
        and is_variant
        and (stands_alone or not at_least(flags.release, "0.20")),
        "the prediction layers get experts, unlike the last layer": model.mtp_layers
        and model.experts
        and stands_alone
        and last.ffn == DENSE,
    }
    return (f"Warning: {x}." for x in present(warnings))


def check_prediction_layers(flags: Flags, recipe: Recipe) -> None:
    """Refuse the prediction layers that fail without the fixes that our own jobs carry."""
    model, layout, way_out = recipe.model, recipe.layout, "a job that configure writes can"
    if not model.mtp_layers:
        return
    flags.require(
        not (model.gated_delta or model.indexer) or series(flags.release) != "0.19",
        f"Megatron-LM 0.19 cannot build prediction layers with {VARIANT}; {way_out}",
    )
    has_spare_weight = model.tied and layout.pp > 1 and not layout.mtp_before_loss
    flags.require(
        not (has_spare_weight and "--save" in flags),
        f"Megatron-LM cannot save tied embeddings with prediction layers in a pipeline; {way_out}",
    )


def check_t5_recompute(flags: Flags, recipe: Recipe) -> None:
    """Refuse recomputation in T5: it saves only tensors, and cross attention passes a tuple."""
    recompute = recipe.layout.recompute
    has_pair = recipe.model.decoder_layers and flags.peek("--transformer-impl") != "local"
    # Whole layers in fp8 are recomputed by Transformer Engine, which takes any argument.
    by_megatron = recompute == "selective" or (
        recompute == "full" and not recipe.training.is_quantized
    )
    flags.require(
        not (has_pair and by_megatron),
        "pretrain_t5.py cannot recompute with Transformer Engine; a job that configure writes can",
        {flag: None for flag in flags.given if flag.startswith("--recompute-")},
    )
