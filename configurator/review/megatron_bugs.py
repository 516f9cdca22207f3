"""Scripts that Megatron-LM accepts, and then fails on or may train or save wrongly."""

from collections.abc import Iterator

from configurator.megatron.releases import at_least
from configurator.recipes.schema import Layout, Recipe
from configurator.review.flags import Flags

RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"
_NO_P2P_OVERLAP = "--no-overlap-p2p-communication"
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


def check_t5_recompute(flags: Flags, recipe: Recipe) -> None:
    """Refuse T5's recomputation, which saves only tensors: cross attention has a pair of masks."""
    recompute = recipe.layout.recompute
    has_pair = recipe.model.decoder_layers and flags.peek("--transformer-impl") != "local"
    # Whole layers in fp8 are recomputed by Transformer Engine, which takes any argument.
    by_megatron = recompute == "selective" or (
        recompute == "full" and recipe.training.precision != "fp8"
    )
    flags.require(
        not (has_pair and by_megatron),
        "pretrain_t5.py cannot recompute with Transformer Engine; a job that configure writes can",
        {flag: None for flag in flags.given if flag.startswith("--recompute-")},
    )
