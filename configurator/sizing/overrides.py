"""Changing some fields of a model, and those that go with them."""

import math
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from configurator.errors import InputError
from configurator.fields import checked, field_types, patched
from configurator.recipes.schema import Model

DEFAULT_TOP_K = 2


def check_fields(section: str, changes: Mapping[str, Any], cls: Any) -> None:
    """Refuse bad values for a section's fields, before any arithmetic is done with them."""
    for name, value in changes.items():
        expected = field_types(cls)[name]
        if not isinstance(value, Mapping):
            checked(f"{section}.{name}", value, expected)
        elif is_dataclass(expected.kind) and not expected.optional:
            check_fields(f"{section}.{name}", value, expected.kind)


def with_overrides(model: Model, changes: Mapping[str, Any]) -> Model:
    """Return the model with `changes`. Fields that moved in step in `model` still do."""
    check_fields("model", changes, Model)
    hidden, heads = changes.get("hidden", model.hidden), changes.get("heads", model.heads)
    following: dict[str, Any] = {}
    if heads != model.heads:
        ungrouped = model.kv_heads == model.heads
        following["kv_heads"] = heads if ungrouped else math.gcd(heads, model.kv_heads)
    if model.heads * model.head_dim == model.hidden and "head_dim" not in changes:
        if hidden % heads:
            raise InputError(
                f"model.hidden={hidden} is not a multiple of model.heads={heads}. "
                "Change one of them, or set model.head_dim."
            )
        following["head_dim"] = hidden // heads
    if model.decoder_layers == model.layers:
        following["decoder_layers"] = changes.get("layers", model.layers)
    if changes.get("vocab", model.vocab) != model.vocab:
        following["padded_vocab"] = None
    if "dropout" in changes:
        following["attention_dropout"] = None
    experts = changes.get("experts", model.experts)
    if not experts:
        following.update(top_k=0, expert_ffn=None, shared_expert_ffn=0)
    elif not model.experts:
        following["top_k"] = min(DEFAULT_TOP_K, experts)
    elif "ffn" in changes and model.expert_ffn:
        following["expert_ffn"] = None  # every layer has experts, so theirs is the FFN meant
    return patched(model, {**following, **changes}, "model")
