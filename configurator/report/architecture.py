"""A model's layers and their places in the pipeline, in words."""

import itertools
from collections import Counter

from configurator.layouts.splits import is_even
from configurator.recipes import layers
from configurator.recipes.layers import LayerKind, layer_kinds
from configurator.recipes.schema import Model, Recipe
from configurator.report.tables import short_count
from configurator.sizing.counts import mtp_parameters

FFN_NAMES = {layers.DENSE: "dense FFN", layers.EXPERTS: "experts"}


def mixer_name(model: Model, kind: LayerKind) -> str:
    """Return the name of a layer's attention, or of what takes its place."""
    if kind.mixer == layers.WINDOW:
        name = "chunked" if model.chunked_window else "sliding-window"
        return f"{name} attention ({model.sliding_window} tokens)"
    if kind.mixer != layers.ATTENTION:
        return "Mamba-2" if kind.mixer == layers.MAMBA else "gated delta net"
    if model.latent_attention:
        return "sparse latent attention" if model.indexer else "latent attention"
    return "gated attention" if model.attention_gate else "attention"


def _kind_name(model: Model, kind: LayerKind) -> str:
    mixer = [mixer_name(model, kind)] if kind.mixer else []
    return " + ".join([*mixer, FFN_NAMES[kind.ffn]] if kind.ffn else mixer)


def layer_lines(model: Model) -> list[str]:
    """Return a line that counts each kind of layer, or none for a plain transformer."""
    if not model.has_extensions:
        return []
    counts = Counter(_kind_name(model, kind) for kind in layer_kinds(model))
    parts = [f"{count} x {name}" for name, count in counts.items()]
    if model.mtp_layers:
        size = short_count(mtp_parameters(model))
        parts.append(f"{model.mtp_layers} x multi-token prediction ({size} more parameters)")
    return [f"Layers: {', '.join(parts)}"]


def layer_stages(recipe: Recipe) -> list[int]:
    """Return the pipeline stage of each layer. The stages take turns, one chunk at a time."""
    turns = zip(*recipe.chunk_layers, strict=True)
    chunks = ([stage] * count for turn in turns for stage, count in enumerate(turn))
    return list(itertools.chain.from_iterable(chunks))


def mtp_stage(recipe: Recipe) -> int | None:
    """Return the stage that has the multi-token prediction layers, counted from 0."""
    layout = recipe.layout
    return layout.pp - 1 - layout.mtp_before_loss if recipe.model.mtp_layers else None


def split_lines(recipe: Recipe) -> list[str]:
    """Return a line on an uneven pipeline split, for a model with several kinds of layer."""
    if not recipe.model.has_extensions or is_even(recipe.chunk_layers):
        return []
    stages = ", ".join(str(sum(rank)) for rank in recipe.chunk_layers)
    line = f"The pipeline stages of #1 have {stages} layers."
    if recipe.model.mtp_layers:
        place = "second to last" if recipe.layout.mtp_before_loss else "last"
        line += f" The {place} also runs multi-token prediction."
    return [line]
