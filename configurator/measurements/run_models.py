"""The model of a row of a run table: from its Hugging Face config, or from its shape columns."""

import functools
import json
from dataclasses import replace
from typing import Any

from configurator.errors import InputError
from configurator.fields import patched
from configurator.huggingface.reading import read_huggingface
from configurator.measurements.table import Cells, given
from configurator.recipes.catalog import FAMILIES
from configurator.recipes.schema import Model


def model_of(cells: Cells) -> Model:
    model = _configured(cells["config"]) if "config" in cells else _shaped(cells)
    longest = max(cells["seq"], cells.get("decoder_seq", 0))
    changes = {"max_positions": longest, **given(cells, "dropout")}
    if "config" in cells:
        changes["max_positions"] = max(longest, model.max_positions)
    model = replace(model, **changes)
    if "model_fields" in cells:
        model = patched(model, _model_fields(cells), "model_fields")
    return _with_mtp_layers(model, cells.get("mtp_layers", model.mtp_layers))


@functools.lru_cache(maxsize=256)
def _configured(path: str) -> Model:
    return read_huggingface(path).preset.model


def _with_mtp_layers(model: Model, layers: int) -> Model:
    """Return the model with `layers` prediction layers, shared if it had only one."""
    if layers == model.mtp_layers:
        return model
    is_shared = layers > 1 and (model.mtp_shared or model.mtp_layers == 1)
    pattern = model.mtp_pattern or (model.hybrid_pattern and "*E") if layers else None
    return replace(model, mtp_layers=layers, mtp_shared=is_shared, mtp_pattern=pattern)


@functools.cache
def _block_of(family: str) -> Model | None:
    """Return a family's template model, or None if it has fields that no row could give."""
    model = FAMILIES[family].preset(FAMILIES[family].template).model if family in FAMILIES else None
    return None if model and model.has_extensions else model


def _model_fields(cells: Cells) -> dict[str, Any]:
    try:
        values = json.loads(cells.get("model_fields", "{}"))
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise InputError('model_fields must be a JSON object, such as {"mtp_layers": 1}.')
    return values


def _shaped(cells: Cells) -> Model:
    """Return the row's model. Its family gives what has no column: norms, positions and biases."""
    fallback = "t5" if cells.get("decoder_layers") else "llama" if cells.get("gated") else "gpt3"
    block = _block_of(cells.get("family", "")) or _block_of(fallback)
    assert block is not None
    layers, hidden, heads = cells["layers"], cells["hidden"], cells["heads"]
    experts = cells.get("experts", 0)
    expert_fields: dict[str, Any] = {
        "top_k": cells.get("top_k", min(2, experts)) if experts else 0,
        "expert_ffn": cells.get("expert_ffn") or None if experts else None,
        "shared_expert_ffn": cells.get("shared_expert_ffn", 0) if experts else 0,
    }
    decoder_layers = cells.get("decoder_layers") or (layers if block.decoder_layers else 0)
    return replace(
        block,
        architecture="encoder_decoder" if decoder_layers else block.architecture,
        layers=layers,
        decoder_layers=decoder_layers,
        hidden=hidden,
        heads=heads,
        kv_heads=cells.get("kv_heads", heads),
        head_dim=cells.get("head_dim", hidden // heads),
        ffn=cells.get("ffn", 4 * hidden),
        experts=experts,
        **expert_fields,
        **given(cells, "gated", "vocab", "tied"),
    )
