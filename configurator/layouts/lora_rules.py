"""What Megatron-Bridge's LoRA cannot do. Read from its `peft` package in 0.7.0 and 0.8.0."""

import difflib
from collections.abc import Callable
from typing import Any

from configurator.blocks.lora_targets import (
    adapted_linears,
    target_choices,
    targets_of,
    unmergeable_targets,
)
from configurator.blocks.ops import ROUTED, SP, TP, Linear
from configurator.errors import shown
from configurator.layouts.columns import Layouts
from configurator.layouts.rule import Rule, divides
from configurator.recipes.lora import FFN_PATTERNS, HUGGING_FACE_NAMES
from configurator.recipes.schema import BRIDGE_MEGATRON, Model, Recipe

_QUANTIZED_MULTIPLE = 32  # of a quantized GEMM's widths: a block of MXFP8


def _adapted(recipe: Recipe) -> list[Linear]:
    return adapted_linears(recipe.model, recipe.training)


def _adapts_unsplit(recipe: Recipe) -> bool:
    """Return whether a GEMM that every tp rank holds whole has an adapter."""
    return any(op.input.split == op.output.split == SP for op in _adapted(recipe))


def _split_widths(recipe: Recipe) -> list[int]:
    """Return the adapter widths that tp must divide, in addition to the model's own."""
    rank = recipe.training.lora_rank or 0
    split = (op for op in _adapted(recipe) if TP in (op.input.split, op.output.split))
    return [rank if op.output.split == TP else op.output.width for op in split]


def _rule(name: str, axis: str, holds: Callable[[Recipe, Layouts], Any], reason: str) -> Rule:
    return Rule(name, (axis,), lambda r, x: r.training.mode != "lora" or holds(r, x), reason)


LORA_RULES = (
    _rule(
        "lora_rank_tp",
        "tp",
        lambda r, x: divides(x.tp, _split_widths(r)),
        "tp={tp} must divide lora_rank={training.lora_rank} and the hidden size: Bridge splits "
        "each adapter over tp",
    ),
    # Each rank has its own tokens there, and 0.7 gathers the adapter's columns as if all had the
    # same. 0.8.0 keeps such an adapter whole.
    _rule(
        "lora_unsplit_tp",
        "tp",
        lambda r, x: (
            (x.tp == 1) | (r.launch.own_megatron != BRIDGE_MEGATRON or not _adapts_unsplit(r))
        ),
        "tp={tp} must be 1: Megatron-Bridge 0.7 splits the adapters of latent down projections "
        "wrongly. Set megatron=0.21 for Bridge 0.8.0, or leave them out of lora_targets",
    ),
    # An expert's GEMM leaves its sums over etp to the dispatcher, and so do the adapter's two.
    _rule(
        "lora_etp",
        "etp",
        lambda r, x: (x.etp == 1) | all(op.input.rows != ROUTED for op in _adapted(r)),
        "etp={etp} must be 1: Bridge never sums the parts of an expert's adapter over etp. Or "
        "leave the experts out of lora_targets",
    ),
    # Stage 3 would load them into a model on the meta device. Stage 2 shards no frozen weight.
    _rule(
        "lora_zero",
        "zero",
        lambda _, x: x.zero <= 1,
        "zero={zero} must be 0 or 1 under mode=lora: Bridge loads the frozen weights before FSDP "
        "could shard them. Use tp or pp to shard them",
    ),
    _rule(
        "lora_ep_overlap",
        "ep_overlap",
        lambda _, x: x.ep_overlap == 0,
        "ep_overlap=true calls each GEMM for its weight's gradient by itself, which a GEMM with "
        "one of Bridge's adapters does not allow",
    ),
)


def _unknown_target(model: Model, target: str) -> str:
    choices = target_choices(model)
    if target.rpartition(".")[2] in unmergeable_targets(model):
        return (
            f"lora_targets has {target}, but this model has a norm after it. Bridge would add the "
            "adapter after that norm, and the merged weights would be another model"
        )
    holders = [x for x in HUGGING_FACE_NAMES.get(target.rpartition(".")[2], ()) if x in choices]
    if holders:
        hint = f"That is Hugging Face's name for what is in {holders[0]}. "
    elif target == "all-linear":
        hint = "Without lora_targets, attention and the FFNs are all adapted. "
    else:
        hint = "".join(
            f"Did you mean {x}? " for x in difflib.get_close_matches(target, choices, 1, 0.8)
        )
    return (
        f"lora_targets has {shown(target)}, which is not a GEMM of {model.name} that LoRA adapts. "
        f"{hint}Choose from {', '.join(choices)}"
    )


def target_refusals(recipe: Recipe) -> list[str]:
    """Return an error message for each of `lora_targets` that the model does not have."""
    model, targets = recipe.model, recipe.training.lora_targets
    return [_unknown_target(model, x) for x in targets if x not in target_choices(model)]


def lora_refusals(recipe: Recipe) -> list[str]:
    """Return why the recipe's LoRA cannot run under any layout."""
    training, reasons = recipe.training, target_refusals(recipe)
    # Bridge builds only these adapters of Transformer Engine's layers, which then quantize.
    is_quantized = training.is_quantized and _adapts_unsplit(recipe)
    if is_quantized and (training.lora_rank or 0) % _QUANTIZED_MULTIPLE:
        reasons.append(
            f"lora_rank={training.lora_rank} must be a multiple of {_QUANTIZED_MULTIPLE}: the "
            f"adapters of latent down projections run in {training.precision} too"
        )
    return reasons


def bridge_targets(recipe: Recipe) -> list[str]:
    """Return the recipe's targets as the names and patterns of Bridge's `target_modules`."""
    parts = (target.rpartition(".") for target in targets_of(recipe.model, recipe.training))
    return [f"{FFN_PATTERNS[ffn]}.{name}" if ffn else name for ffn, _, name in parts]
