"""Converts Megatron's whole tensors to Hugging Face's, by inverting the weight map."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from configurator.errors import InputError
from configurator.huggingface.export import Export
from configurator.huggingface.weight_map import OUTPUT_KEY, WORDS_KEY, Part, Weight, Weights
from configurator.megatron import support
from configurator.recipes.schema import Model, Recipe

Read = Callable[[str], torch.Tensor]  # by a key of the map
Original = Callable[[str], torch.Tensor | None]  # by the full name in the source's files


def trained_model(recipe: Recipe) -> tuple[Model, list[str]]:
    """Return the model with its engine's substitutions made, and a note on each."""
    by_flags = recipe.launch.engine == "megatron-lm"
    substitutions = support.model_substitutions if by_flags else support.core_substitutions
    model, scaling = recipe.model, recipe.model.rope_scaling
    if by_flags:
        model = support.as_flags_express(recipe).model
    elif scaling:
        nearest = support.core_scaling(model, scaling, recipe.launch.megatron)
        model = replace(model, rope_scaling=nearest)
    if model.latent_attention and not model.rope_scaling:  # its scale follows from YaRN's keys
        model = replace(model, attention_scale=None)
    if model.top_k == 1:
        model = replace(model, normalize_top_k=False)
    if model.norm_placement == "after":
        model = replace(model, norm_placement="before")
    # Llama 4's scaling of queries may begin at the last position trained. That gets only a note.
    queries = model.query_scaling and replace(model.query_scaling, only_without_rope=False)
    if left := substitutions(replace(recipe, model=replace(model, query_scaling=queries))):
        raise InputError(
            f"These weights were trained with {left[0]}, which no Hugging Face config describes."
        )
    return model, [f"The weights were trained with {what}." for what in substitutions(recipe)]


def stored_parts(
    export: Export, read: Read, original: Original | None = None
) -> Iterator[tuple[Part, torch.Tensor]]:
    """Yield each tensor of the files, or an expert's slice of it. One group is held at a time."""
    groups: dict[tuple[Part, ...], Weights] = defaultdict(dict)
    for key, weight in export.weights.items():
        groups[weight.parts][key] = weight
    for part, key in export.copies.items():
        groups[part,] = {key: Weight((part,))}
    for parts, weights in groups.items():
        counts = [part.row_count for part in parts]
        whole = _in_stored_order(weights, parts[0], sum(counts), read)
        if offset := next(iter(weights.values())).offset:
            whole = _without_offset(whole, offset, original(parts[0].name) if original else None)
        for part, rows in zip(parts, torch.split(whole, counts), strict=True):
            yield part, rows.t() if part.transposed else rows


def _in_stored_order(weights: Weights, part: Part, row_count: int, read: Read) -> torch.Tensor:
    """Return the parts that these weights share, one below the other. `part` is the first."""
    own = part.shape[part.at is not None :]
    row_shape = own[:1] if part.transposed else own[1:]
    whole = None
    for key, weight in weights.items():
        tensor = read(key)
        if key in (WORDS_KEY, OUTPUT_KEY):
            tensor = tensor[:row_count]  # any more rows are padding
        shape = (row_count if weight.rows is None else len(weight.rows), *row_shape)
        if tensor.shape != shape:
            raise InputError(f"{key} has the shape {tuple(tensor.shape)}, not {shape}.")
        if weight.rows is None:
            return tensor
        if whole is None:
            whole = tensor.new_empty(row_count, *row_shape)
        whole[torch.from_numpy(weight.rows)] = tensor
    assert whole is not None
    return whole


def _without_offset(
    trained: torch.Tensor, offset: float, original: torch.Tensor | None
) -> torch.Tensor:
    """Subtract the offset in fp32. Return the original if training left it unchanged.

    Adding the offset rounded the values, so subtracting it would not restore them exactly.
    """
    values = trained.float() - offset
    if original is None:
        return values
    loaded = original.float() + offset
    for precision in (torch.float32, torch.bfloat16, torch.float16):
        if torch.equal(loaded.to(precision).float(), trained.float()):
            return original.float()
    return values
