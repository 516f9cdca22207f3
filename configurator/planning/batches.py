"""Global batches near a wanted one that a number of GPUs can share."""

import math

from configurator.recipes.schema import MAX_BATCH
from configurator.sizing.round_numbers import ratio_between, round_multiples

BATCH_TOLERANCE = 0.125  # how far a default batch moves so that every GPU gets an equal share
# Half way from one sequence a GPU to two, so no batch above that has to leave a GPU without one.
# Loss is flat near the best batch, and splitting a small model over GPUs costs far more.
LAW_BATCH_RATIO = math.sqrt(2)


def even_batch(gbs: int, gpus: int) -> int:
    """Return the multiple of `gpus` nearest to `gbs`, halving `gpus` while that is too far."""
    unit = gpus
    while abs(_nearest_multiple(gbs, unit) / gbs - 1) > BATCH_TOLERANCE and unit % 2 == 0:
        unit //= 2
    return _nearest_multiple(gbs, unit)


def customary_batches(default: int, gpus: int, mbs: int) -> list[int]:
    """Return batches to try for a default, nearest first. The later ones are for pinned layouts."""
    pinned = (_nearest_multiple(default, unit) for unit in _units(gpus, mbs))
    return list(dict.fromkeys([even_batch(default, gpus), *pinned]))


def law_batches(best: float, gpus: int, mbs: int) -> list[int]:
    """Return batches near Step Law's `best` that give each replica a round share.

    Those near enough come first, by the most replicas. The others follow, nearest first.
    """

    def distance(gbs: int) -> float:
        return ratio_between(gbs, best)

    batches = [min(round_multiples(unit, MAX_BATCH), key=distance) for unit in _units(gpus, mbs)]
    by_replicas = dict.fromkeys(reversed(batches))
    return sorted(by_replicas, key=lambda gbs: max(distance(gbs), LAW_BATCH_RATIO))


def _units(gpus: int, mbs: int) -> list[int]:
    """Return the smallest batch for dp = gpus, gpus / 2 and so on, in rising order."""
    replicas = (gpus >> halvings for halvings in range(20, -1, -1) if gpus % (1 << halvings) == 0)
    return [dp * mbs for dp in replicas if dp * mbs <= MAX_BATCH]


def _nearest_multiple(number: int, unit: int) -> int:
    return min(max(round(number / unit), 1), MAX_BATCH // unit) * unit
