"""What `training.optimizer.name=muon` means, under every engine.

The values are Moonlight's (arXiv:2502.16982). It scales each orthogonalized update to the RMS of
AdamW's, so that a recipe's learning rate and weight decay serve both optimizers.
"""

from configurator.recipes.schema import Model, Recipe

MOMENTUM = 0.95  # Nesterov's
UPDATE_RMS = 0.2  # an update is this times sqrt(max(rows, columns)) times an orthogonal matrix
NEWTON_SCHULZ_STEPS = 5
# Mamba's input projection stacks five unlike matrices. Megatron leaves it to AdamW from 0.20 on.
STACKED_PROJECTION = "mixer.in_proj"
OVERLAP_SINCE = "0.18"  # the first Megatron-LM to overlap Muon's gradients at both ZeRO stages


def uses_muon(recipe: Recipe) -> bool:
    return recipe.training.optimizer.name == "muon"


def splits_qkv(model: Model) -> bool:
    """Return whether Muon orthogonalizes the Q, K and V parts of the fused weight separately.

    Before 0.19, Megatron would split a weight that also holds a gate at the wrong rows.
    """
    return not (model.attention_gate or model.latent_attention)


def overlaps_gradients(recipe: Recipe) -> bool:
    """Return whether the optimizer lets gradients be reduced during the backward pass."""
    launch = recipe.launch
    is_limited = uses_muon(recipe) and launch.engine == "megatron-lm"
    return not is_limited or launch.has_megatron(OVERLAP_SINCE)


def muon_refusals(recipe: Recipe) -> list[str]:
    """Return what Muon cannot be combined with, in any layout."""
    if not uses_muon(recipe):
        return []
    training = recipe.training
    refusals = {
        "Muon has no loss scaling, so it cannot run with precision=fp16. Use bf16 or fp32": (
            training.precision == "fp16"
        ),
        "optimizer_state_precision=bf16 is only for AdamW. Use fp32 with Muon": (
            training.optimizer_state_precision != "fp32"
        ),
        "Muon is for whole weights, not for the adapters of mode=lora. Use mode=sft": (
            training.mode == "lora"
        ),
    }
    way_out = "or training.optimizer.name=adamw"
    return [f"{reason}, {way_out}" for reason, applies in refusals.items() if applies]
