"""Megatron-Bridge's settings and warnings for SFT and LoRA."""

from configurator.engines.bridge_features import own_overrides
from configurator.engines.bridge_overrides import Settings
from configurator.engines.convert_weights import INIT_VARIABLE
from configurator.engines.initial_weights import starts_from_weights
from configurator.layouts.lora_rules import bridge_targets
from configurator.megatron.architecture_settings import has_expert_bias
from configurator.recipes.lora import LORA_ALPHA
from configurator.recipes.schema import Recipe

_LORA = "megatron.bridge.peft.lora.LoRA"
_INTERLEAVED = "model.dsa_indexer_rope_interleaved"


def finetuning_settings(recipe: Recipe) -> Settings:
    """Return the keys of the loss, and of the adapters."""
    training = recipe.training
    if not training.is_on_chats:
        return {}
    # Otherwise the loss is a mean of the packs' means, whose answers differ in length.
    loss = {"model.calculate_per_token_loss": True, "ddp.average_in_collective": False}
    if training.mode != "lora":
        return loss
    # Overrides cannot reach into the LoRA of a recipe, which is callable. So they make one.
    adapters = {
        "peft": {"_target_": _LORA, "alpha": LORA_ALPHA, "dropout": 0.0},
        "+peft.dim": training.lora_rank,
        "+peft.target_modules": bridge_targets(recipe),
    }
    # No optimizer needs the frozen weights in 16 bits, whatever the layout.
    weights = {"model.fp8_param": True} if training.precision == "fp8" else {}
    return {**loss, **adapters, **weights}


def finetuning_warnings(recipe: Recipe) -> list[str]:
    model, training, warnings = recipe.model, recipe.training, []
    if training.is_on_chats and not (training.init or INIT_VARIABLE in recipe.launch.env):
        warnings.append(
            f"No init is given, so the launch needs {INIT_VARIABLE}: a Hugging Face folder or a "
            "Megatron checkpoint of this model."
        )
    if training.mode == "lora" and has_expert_bias(model) and training.selection_bias_rate:
        warnings.append(
            "The routers' selection biases go on changing, and neither an exported adapter nor a "
            "checkpoint of Megatron-Bridge 0.7 holds them. Set training.selection_bias_rate=0."
        )
    if model.indexer and starts_from_weights(recipe) and _INTERLEAVED not in own_overrides(recipe):
        warnings.append(
            "Weights whose indexer rotates neighbouring pairs, as GLM-5's does, need "
            f"extra_args={_INTERLEAVED}=true."
        )
    return warnings
