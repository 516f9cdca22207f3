"""Balances layers of unequal cost across the chunks of a pipeline.

A micro-batch passes a sequence of units: the embedding, the layers, the prediction layers and the
loss. A chunk is one or more consecutive units, and a round is one chunk on every rank. Loads are
integers, so that every machine breaks ties alike.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

Sums = Sequence[int]  # the load of the first 0, 1, 2, ... units
Bounds = list[int]  # where each chunk starts, in the order of a micro-batch; then the end


class _Limit(NamedTuple):
    sums: Sequence[Sums]  # for each chunk
    most: int


def _filled(limits: Sequence[_Limit], chunks: int, units: int) -> Bounds | None:
    """Split the first `units` into `chunks` chunks within the limits, or return None.

    The last chunks are filled first, since the first hold activations longest.
    """
    bounds = [units]
    for chunk in reversed(range(chunks)):
        end, start = bounds[-1], chunk  # each earlier chunk needs a unit
        for sums, most in limits:
            start = bisect.bisect_left(sums[chunk], sums[chunk][end] - most, start)
        if start >= end:
            return None
        bounds.append(start)
    return None if bounds[-1] else bounds[::-1]


def _heaviest(sums: Sequence[Sums], bounds: Bounds) -> int:
    chunks = zip(sums, itertools.pairwise(bounds), strict=False)
    return max(each[end] - each[start] for each, (start, end) in chunks)


def _lightened(sums: Sequence[Sums], bounds: Bounds, others: Sequence[_Limit] = ()) -> Bounds:
    """Return the bounds that minimize the heaviest chunk, subject to the `others` limits."""
    chunks, units = len(bounds) - 1, bounds[-1]
    too_little, enough = 0, _heaviest(sums, bounds)
    most = enough - 1  # often there is nothing to gain, which one try shows
    while too_little < most:
        if lighter := _filled([_Limit(sums, most), *others], chunks, units):
            bounds, enough = lighter, _heaviest(sums, lighter)
            most = (too_little + enough) // 2
        else:
            too_little, most = most, enough - 1
    return bounds


def _evenly(chunks: int, units: int) -> Bounds:
    return [units * chunk // chunks for chunk in range(chunks + 1)]


def _clipped(sums: Sums, chunks: int) -> Sums:
    """Return the loads, with any unit heavier than a mean chunk capped at that mean.

    Filling a whole round up to such a unit would make rounds so unequal that the pipeline stalls.
    """
    loads = [end - start for start, end in itertools.pairwise(sums)]
    rest = sums[-1]
    for load in sorted(loads, reverse=True):
        if load * chunks <= rest or chunks == 1:
            break
        rest, chunks = rest - load, chunks - 1
    return [0, *itertools.accumulate(min(load, -(-rest // chunks)) for load in loads)]


def _best_of(bounds: Bounds, first: Sequence[Sums], second: Sequence[Sums]) -> Bounds:
    bounds = _lightened(first, bounds)
    return _lightened(second, bounds, [_Limit(first, _heaviest(first, bounds))])


def best_stages(first: Sequence[Sums], second: Sequence[Sums]) -> Bounds:
    """Return the split that minimizes the heaviest stage by `first`, with ties by `second`."""
    return _best_of(_evenly(len(first), len(first[0]) - 1), first, second)


def _reach(sums: Sums, most: int, chunks: int) -> Bounds:
    """Return how many units go into the first 0, 1, 2, ... chunks of at most that load."""
    reach = [0]
    for _ in range(chunks):
        reach.append(bisect.bisect_right(sums, sums[reach[-1]] + most, reach[-1] + 1) - 1)
    return reach


def fastest_rounds(seconds: Sums, pp: int, vpp: int) -> Bounds:
    """Return an interleaved split that minimizes each round's slowest chunk, last round first."""
    whole, clipped = ([x] * (pp * vpp) for x in (seconds, _clipped(seconds, pp * vpp)))
    bounds = _evenly(pp * vpp, len(seconds) - 1)
    most, reach = _heaviest(whole, bounds), bounds
    for chunks in range(pp * vpp, 0, -pp):
        if reach[chunks] >= bounds[chunks]:  # so these rounds can be faster than the later ones
            faster = _filled([_Limit(whole, most)], chunks, bounds[chunks])
            assert faster is not None
            bounds[: chunks + 1] = _best_of(faster, whole, clipped)
            most = _heaviest(whole, bounds[: chunks + 1]) - 1
            reach = _reach(seconds, most, chunks)
    return bounds
