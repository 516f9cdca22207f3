"""Whether two models compute the same, however their fields spell it."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from typing import Any

from configurator.errors import shown
from configurator.fields import as_plain
from configurator.files.checkpoint_folders import FREE_MODEL_FIELDS
from configurator.huggingface.layer_mix import EXPERT_FIELDS
from configurator.huggingface.rope import scaling_keys
from configurator.huggingface.writing import are_equal
from configurator.recipes.layers import (
    DENSE,
    EXPERTS,
    GATED_DELTA,
    MAMBA,
    WINDOW,
    layer_kinds,
    mtp_kinds,
)
from configurator.recipes.model import Model
from configurator.recipes.sections import RopeScaling
from configurator.recipes.yarn import yarn_attention_factor

# The fields that place one part of each layer's kind, by that part.
_PLACING = {
    "mixer": ("full_attention_every", "attention_pattern", "hybrid_pattern"),
    "ffn": ("dense_layers", "ffn_pattern"),
    "rope": ("rope_pattern",),
}
_MISPLACED = {
    "mixer": "other kinds of attention in some layers",
    "ffn": "experts in other layers",
    "rope": "RoPE in other layers",
}


def function_of(model: Model) -> dict[str, Any]:
    """Return the fields that change what a decoder predicts for the next token."""
    unused = {*FREE_MODEL_FIELDS, "relative_buckets", "relative_max_distance"}
    unused |= {"mtp_layers", "mtp_shared", "mtp_pattern"}
    if not model.experts:
        unused |= {"normalize_top_k", "expert_ffn"}
    elif all(kind.ffn != DENSE for kind in layer_kinds(model)):
        unused.add("ffn")
    if model.position != "rope":
        unused |= {"rope_theta", "rope_theta_in_window", "rope_fraction", "rope_scaling"}
    elif not model.rope_scaling or model.rope_scaling.kind in ("llama3", "linear"):
        unused.add("max_positions")  # the other kinds of scaling read it
    values = {field.name: getattr(model, field.name) for field in fields(model)}
    values["attention_scale"] = model.score_scale
    values["expert_ffn"] = model.active_ffn
    return {name: value for name, value in values.items() if name not in unused}


def differences(model: Model, other: Model) -> list[str]:
    """Return what `other` has that makes it predict the next token differently."""
    found = list(
        _unequal(_fields_affecting_output(model), _fields_affecting_output(other), "model")
    )
    for part, words in _MISPLACED.items():
        ours, theirs = ([getattr(kind, part) for kind in layer_kinds(x)] for x in (model, other))
        if ours != theirs:
            found.append(words)
    return found


def _unequal(ours: Any, theirs: Any, key: str) -> Iterator[str]:
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        for name in (name for name in theirs if name in ours):
            yield from _unequal(ours[name], theirs[name], f"{key}.{name}")
    elif isinstance(theirs, Mapping):
        yield key
    elif not are_equal(ours, theirs):
        yield f"{key}={shown(theirs)}"


def _fields_affecting_output(model: Model) -> dict[str, Any]:
    """Return the fields that affect predictions, with defaults in place of None."""
    values = function_of(model) | {"router": _router(model)}
    if model.rope_scaling and "rope_scaling" in values:
        values["rope_scaling"] = _scaling(model.rope_scaling, model.max_positions)
    kinds = (*layer_kinds(model), *mtp_kinds(model))
    mixers = {kind.mixer for kind in kinds}
    is_idle = {
        **dict.fromkeys(_PLACING.values(), True),
        ("max_positions",): model.position != "learned",
        ("sliding_window", "chunked_window"): WINDOW not in mixers,
        ("gated_delta",): GATED_DELTA not in mixers,
        ("mamba",): MAMBA not in mixers,
        EXPERT_FIELDS: all(kind.ffn != EXPERTS for kind in kinds),
    }
    idle = {name for names, holds in is_idle.items() if holds for name in names}
    return {name: as_plain(value) for name, value in values.items() if name not in idle}


def _scaling(scaling: RopeScaling, max_positions: int) -> dict[str, Any]:
    keys = scaling_keys(scaling, max_positions)
    if scaling.kind != "yarn":
        return keys
    on_rotated = scaling.attention_factor or yarn_attention_factor(scaling.factor, 1, 0)
    ramp = {name: getattr(scaling, name) for name in ("beta_fast", "beta_slow", "truncate")}
    return keys | ramp | {"attention_factor": float(on_rotated)}


def _router(model: Model) -> dict[str, Any]:
    router = model.router
    values = asdict(router)
    if router.selection_bias == "parameter":  # that only says how it is counted
        values["selection_bias"] = "buffer"
    if router.top_groups == router.groups:
        return values | {"groups": 1, "top_groups": 1, "best_per_group": None}
    return values | {"best_per_group": router.best_per_group or model.top_k // router.top_groups}
