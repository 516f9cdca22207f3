"""Splits identical layers across the chunks of a pipeline.

A micro-batch passes chunk 0 of every rank, then chunk 1 of every rank, and so on. Each such round
takes as long as its largest chunk, so chunks of one round are made equal where they can be.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

ChunkLayers = tuple[tuple[int, ...], ...]  # [rank][chunk]


class Split(NamedTuple):
    """The two fields of a `Layout` that say where the layers stand."""

    chunk_layers: ChunkLayers
    mtp_before_loss: bool = False

    @property
    def layout_fields(self) -> dict[str, Any]:
        """The fields as a recipe has them: without a pipeline, it has no chunks."""
        return self._asdict() | ({} if len(self.chunk_layers) > 1 else {"chunk_layers": None})


def in_order(chunks: ChunkLayers) -> list[int]:
    """Return the chunks in the order in which a micro-batch meets them."""
    return list(itertools.chain.from_iterable(zip(*chunks, strict=True)))


def is_even(chunks: ChunkLayers) -> bool:
    return len({layers for rank in chunks for layers in rank}) == 1


def even_split(layers: int, pp: int, vpp: int) -> ChunkLayers | None:
    """Return the split with the same number of layers in every chunk, or None if there is none."""
    each, rest = divmod(layers, pp * vpp)
    return None if rest else ((each,) * vpp,) * pp


def _split(layers: int, pp: int, vpp: int, loss_slots: int) -> ChunkLayers:
    """Return the split in which the loss takes the place of up to `loss_slots` layers."""
    per_rank = max(-(-(layers + loss_slots) // pp), vpp)
    size, larger_rounds = divmod(per_rank, vpp)
    # Early chunks hold activations longest, so the larger rounds come last.
    chunks = [[size + (n >= vpp - larger_rounds) for n in range(vpp)] for _ in range(pp)]
    spare = per_rank * pp - layers

    def lighten(rank: int) -> int:
        """Take a layer from the rank; from the chunk with the loss or the embedding if possible."""
        end_chunk = {0: 0, pp - 1: vpp - 1}.get(rank)
        for chunk in ([] if end_chunk is None else [end_chunk]) + list(range(vpp)):
            may_be_empty = chunk == end_chunk and vpp > 1
            if chunks[rank][chunk] > (0 if may_be_empty else 1):
                chunks[rank][chunk] -= 1
                return 1
        return 0

    # Then the first ranks, which have the most micro-batches in flight.
    last_first = [pp - 1] * min(max(loss_slots, 1), chunks[-1][-1])
    for rank in itertools.chain(last_first, itertools.cycle(range(pp))):
        if not spare:
            break
        spare -= lighten(rank)
    return tuple(map(tuple, chunks))


def _slowest_chunks_in_layers(chunks: ChunkLayers, loss_layers: float) -> float:
    *early_rounds, last_round = zip(*chunks, strict=True)
    return float(sum(map(max, early_rounds)) + max(*last_round, last_round[-1] + loss_layers))


@functools.lru_cache(maxsize=4096)
def splits(layers: int, pp: int, vpp: int, loss_layers: float) -> tuple[ChunkLayers, ...]:
    """Return the fastest split, then the most even one if that differs: it may need less memory.

    `loss_layers` is the work of the output layer and the loss, in layers. There is no split where
    the layers are too few.
    """
    if pp == 1:
        return (((layers,),),)
    if pp > layers or pp * vpp > layers + 2:
        return ()
    slot_counts = sorted({0, math.floor(loss_layers), math.ceil(loss_layers)})
    options = [_split(layers, pp, vpp, min(slots, layers)) for slots in slot_counts]
    fastest = min(options, key=lambda chunks: _slowest_chunks_in_layers(chunks, loss_layers))
    return tuple(dict.fromkeys([fastest, options[0]]))
