"""Groups similar layouts into one row of the ranking, and picks each row's best variant."""

from collections.abc import Sequence

import numpy as np

from configurator.layouts.columns import AXES, Column, Layouts
from configurator.layouts.space import OFFLOAD_AXES

# A layout must be this much faster to be worth each feature, and each doubling of vpp.
SIMPLICITY_PRICE, CHUNK_PRICE = 0.01, 0.0025
# And this much more to be worth a risk.
SAFETY_PRICE = 0.075  # a tight fit: about the gap below which two layouts cannot be told apart
FSDP_PRICE = 0.04  # only FSDP can resume from its checkpoints
OFFLOAD_PRICE = 0.04  # its speed depends on the host, of which we know least

PARALLEL_AXES = ("tp", "pp", "cp", "ep")
# By axis, the value above which, or for a set of modules below 0, a layout uses a feature.
_PLAINEST = {
    **{"vpp": 1, "zero": 1, "recompute": 0, "offload": 0, "activation_offload": 0},
    **{"dispatcher": 0, "ep_overlap": 0, "cuda_graphs": 0, "loss": 0},
}
_HASH_FACTOR = 0x2545F4914F6CDD1D


def feature_count(table: Layouts) -> Column:
    """Return how many features each row uses, among the axes that the table has."""
    count = np.zeros(len(table), dtype=np.int64)
    for axis, plainest in _PLAINEST.items():
        if axis in table.columns:
            count += np.abs(table.columns[axis]) > plainest
    return count


def _risk_price(table: Layouts) -> Column:
    own = table.columns.get
    price = (1 + SAFETY_PRICE * own("tight", 0)) * (1 + FSDP_PRICE * (own("zero", 0) > 1))
    for axis in OFFLOAD_AXES:
        price = price * (1 + OFFLOAD_PRICE * (own(axis, 0) != 0))
    return np.asarray(price)


def rounded(seconds: Column) -> Column:
    """Return rounded log-seconds, which keep the order and tie alike on every processor."""
    return np.asarray(np.round(np.log(seconds), 9))


class Choices:
    """Groups layouts that agree on `axes` into one choice, represented by its lowest score.

    A score is the step time, raised by the `price` of its features and of a tight fit.
    """

    def __init__(self, axes: Sequence[str], *, has_prices: bool = True) -> None:
        self.axes, self.has_prices = tuple(axes), has_prices

    def labelled(self, table: Layouts) -> Layouts:
        """Add the `price` of the axes known so far, and `choice` once all `axes` are known."""
        price = np.ones(len(table))
        if self.has_prices:
            price = (1 + SIMPLICITY_PRICE) ** feature_count(table)
            price *= 1 + CHUNK_PRICE * np.log2(table.columns.get("vpp", 1))
            price *= _risk_price(table)
        if not table.columns.keys() >= set(self.axes):
            return table.replace(price=price)
        choice = np.zeros(len(table), dtype=np.int64)
        for axis in self.axes:  # a 64-bit hash, since tables of different batches must agree
            choice = (choice + table.columns[axis]) * _HASH_FACTOR
            choice ^= choice >> 32
        return table.replace(price=price, choice=choice)

    def best_of_each(self, timed: Layouts) -> Layouts:
        """Return one row for each choice of a labelled table, in the order of `choice`."""
        _, choice = np.unique(timed.choice, return_inverse=True)
        score, least = rounded(timed.seconds * timed.price), np.full(len(timed), np.inf)
        np.minimum.at(least, choice, score)
        tied = timed.select(score == least[choice])
        if len(tied) > choice.max(initial=-1) + 1:
            tied = tied.select(np.lexsort(_tie_breakers(tied)))
        return tied.select(np.unique(tied.choice, return_index=True)[1])


EVERY_LAYOUT = Choices(AXES, has_prices=False)  # each with its fastest split


def by_speed(timed: Layouts) -> Layouts:
    return timed.select(np.lexsort((*_tie_breakers(timed), rounded(timed.seconds))))


def _tie_breakers(timed: Layouts) -> list[Column]:
    """Return `np.lexsort` keys, most significant last, that order any two rows."""
    axes = (np.abs(timed.columns[axis]) for axis in reversed(AXES))
    return [timed.split, *axes, np.round(timed.peak_bytes)]


def safe_seconds(timed: Layouts) -> Column:
    """Return the step time, raised by the price of a tight fit, FSDP and offloading."""
    return np.asarray(timed.seconds * _risk_price(timed))


def safe_lower_bound(partial: Layouts) -> Column:
    """Return a lower bound on `safe_seconds` for any completion of each partial layout."""
    return np.asarray(with_tightness(partial) * _risk_price(partial))


def with_tightness(partial: Layouts) -> Column:
    """Return each row's lower bound, with the price of a tight fit where that is cheaper.

    A completion either fits tightly and pays that price, or takes at least `headroom_lower_bound`.
    """
    with_headroom = np.maximum(partial.columns.get("headroom_lower_bound", 0), partial.lower_bound)
    return np.asarray(np.minimum(partial.lower_bound * (1 + SAFETY_PRICE), with_headroom))


def winning_seconds(leaders: Layouts) -> float:
    """Return the most `safe_seconds` that the winner can have."""
    return float(safe_seconds(leaders)[_is_eligible(leaders)].min() * (1 + SIMPLICITY_PRICE))


def _is_eligible(leaders: Layouts) -> Column:
    """Return which rows could win. However many risks the fastest takes, none is much slower."""
    most = leaders.seconds.min() * (1 + SAFETY_PRICE) * (1 + SIMPLICITY_PRICE)
    return np.asarray(leaders.seconds <= most)


def winner(leaders: Layouts) -> int:
    """Return the row to recommend: of near ties, the safer and then the simpler one."""
    seconds = safe_seconds(leaders)
    near = np.flatnonzero(_is_eligible(leaders) & (seconds <= winning_seconds(leaders)))
    degrees = sum(leaders.columns[axis] > 1 for axis in (*PARALLEL_AXES, "etp"))
    features = degrees + feature_count(leaders)
    return int(near[np.lexsort((rounded(seconds[near]), features[near], leaders.tight[near]))[0]])
