"""Whole conversations, packed into sequences of one length."""

import bisect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .index import Chats


class Packing(NamedTuple):
    """All that decides, beside the conversations, what each sequence holds."""

    seq: int
    seed: int
    validation_share: float
    alignment: int = 1  # each conversation is padded to a multiple of it, which divides `seq`
    spare: int = 0  # the least padding after each conversation
    padding: int = 0  # any token does, since it follows all that counts in its conversation

    @property
    def longest(self) -> int:
        return self.seq - self.spare


def held_out_count(count: int, share: float) -> int:
    """Return how many of the last documents validate: none, if one is far above the share."""
    return math.ceil(round(count * share, 6)) if share and count * max(share, 0.1) >= 1 else 0


def best_fit(sizes: NDArray[np.int64], capacity: int) -> NDArray[np.int64]:
    """Return each item's bin: from the largest down, the fullest one that has room for it."""
    order = np.argsort(-sizes, kind="stable")
    chosen = np.empty(len(sizes), np.int64)
    rooms: list[int] = []  # the keys of `bins_by_room`, in order
    bins_by_room: dict[int, list[int]] = {}
    count = 0
    for place, size in enumerate(sizes[order].tolist()):
        at = bisect.bisect_left(rooms, size)
        if at == len(rooms):
            room, number, count = capacity, count, count + 1
        else:
            room = rooms[at]
            number = bins_by_room[room].pop()
            if not bins_by_room[room]:
                del bins_by_room[room], rooms[at]
        chosen[place] = number
        if room := room - size:
            if room not in bins_by_room:
                bisect.insort(rooms, room)
            bins_by_room.setdefault(room, []).append(number)
    bins = np.empty_like(chosen)
    bins[order] = chosen
    return bins


class Packs:
    """One pass over some conversations, in a random order."""

    def __init__(self, chats: Chats, members: NDArray[np.int64], packing: Packing) -> None:
        self.chats, self.seq, self._padding = chats, packing.seq, packing.padding
        self._starts = np.cumsum(chats.lengths) - chats.lengths
        self._sizes = -(-(chats.lengths + packing.spare) // packing.alignment) * packing.alignment
        rng = np.random.default_rng(packing.seed)
        members = rng.permutation(members)  # or neighbours of one length would stay together
        bins = best_fit(self._sizes[members], self.seq)
        bins = rng.permutation(int(bins.max()) + 1)[bins]
        self.members = members[np.argsort(bins, kind="stable")]
        self._bounds = np.concatenate([[0], np.cumsum(np.bincount(bins))])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[dict[str, NDArray[Any]]]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> dict[str, NDArray[Any]]:
        """Return a sample. Its positions start anew with each conversation and with the rest."""
        tokens, labels = np.full((2, self.seq), self._padding, np.int64)
        loss_mask, positions = np.zeros(self.seq, np.float32), np.arange(self.seq)
        at = 0
        for member in self.members[self._bounds[index] : self._bounds[index + 1]]:
            start, length = self._starts[member], self.chats.lengths[member]
            tokens[at : at + length] = self.chats.tokens[start : start + length]
            labels[at : at + length - 1] = tokens[at + 1 : at + length]
            loss_mask[at : at + length - 1] = self.chats.counted[start + 1 : start + length]
            size = self._sizes[member]
            positions[at : at + size] -= at
            at += size
        positions[at:] -= at
        return {"tokens": tokens, "labels": labels, "loss_mask": loss_mask, "positions": positions}


class Split(NamedTuple):
    train: Packs
    validation: Packs | None


def split(chats: Chats, packing: Packing) -> Split:
    """Pack the conversations that fit, of which there must be one. The last ones validate."""
    members = np.flatnonzero(chats.lengths <= packing.longest)
    cut = len(members) - held_out_count(len(members), packing.validation_share)
    held_out = Packs(chats, members[cut:], packing) if cut < len(members) else None
    return Split(Packs(chats, members[:cut], packing), held_out)


def synthetic_chats(vocab: int, seq: int) -> Chats:
    """Return conversations that count upwards through a few ids. Their second halves count."""
    count, cycle = 512, 8
    lengths = np.random.default_rng(0).integers(max(seq // 16, 2), max(seq // 2, 2) + 1, count)
    tokens = [(1 + n % 16 * cycle + np.arange(x) % cycle) % vocab for n, x in enumerate(lengths)]
    return Chats(
        tokens=np.concatenate(tokens, dtype=np.uint32, casting="unsafe"),
        counted=np.concatenate([np.arange(length) >= length // 2 for length in lengths]),
        lengths=lengths,
        lines=np.arange(1, count + 1),
    )
