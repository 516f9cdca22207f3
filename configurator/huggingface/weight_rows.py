"""The order in which Megatron takes the rows of Hugging Face's matrices.

Each function returns, for each of Megatron's rows, its number among the stored tensors' rows.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from configurator.recipes.model import Model

Rows = NDArray[np.intp]


def sections(widths: Mapping[str, int], groups: int = 1, start: int = 0) -> dict[str, Rows]:
    """Return the rows of each section of a matrix that holds them in turn, a group at a time."""
    grid = np.arange(start, start + sum(widths.values())).reshape(groups, -1)
    ends = np.cumsum([width // groups for width in widths.values()])
    parts = np.split(grid, ends[:-1], axis=1)
    return {name: part.ravel() for name, part in zip(widths, parts, strict=True)}


def evens_then_odds(count: int) -> Rows:
    return np.concatenate([np.arange(0, count, 2), np.arange(1, count, 2)])


def grouped_qkv(model: Model, *, interleaved_rope: bool) -> Rows:
    """Return each group's queries, gates, key and value in turn, so that tp can cut between groups.

    Megatron's RoPE pairs a head's two halves. Reordering a query and its key alike leaves their
    dot product unchanged.
    """
    size = model.head_dim
    keys = model.kv_heads * size
    queries = model.heads * size * (2 if model.attention_gate else 1)
    stored = sections({"query": queries, "key": keys, "value": keys})
    in_head = evens_then_odds(size) if interleaved_rope else np.arange(size)
    heads = stored["query"].reshape(model.heads, -1)  # a head's gate follows its query
    parts = [
        heads[:, in_head],
        heads[:, size:],
        stored["key"].reshape(-1, size)[:, in_head],
        stored["value"],
    ]
    by_group = [x.reshape(model.kv_heads, x.size // model.kv_heads) for x in parts]
    return np.concatenate(by_group, axis=1).ravel()


def interleaved_ends(heads: int, size: int, rope_dim: int) -> Rows:
    """Return the rows with the halves of each head's rotated end interleaved.

    That is how Megatron's latent attention pairs them, unlike its other attention.
    """
    grid = np.arange(heads * size).reshape(heads, size)
    ends = grid[:, -rope_dim:][:, np.argsort(evens_then_odds(rope_dim))]
    return np.concatenate([grid[:, :-rope_dim], ends], axis=1).ravel()
