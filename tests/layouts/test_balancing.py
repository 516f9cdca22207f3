"""Splits of unlike layers, against every split there is."""

import itertools
import random

import pytest

from configurator.layouts.balancing import best_stages, fastest_rounds


def sums(loads):
    return [0, *itertools.accumulate(loads)]


def every_split(units, chunks):
    return ([0, *cuts, units] for cuts in itertools.combinations(range(1, units), chunks - 1))


def heaviest(sums_by_chunk, bounds):
    pairs = itertools.pairwise(bounds)
    return max(
        own[end] - own[start] for own, (start, end) in zip(sums_by_chunk, pairs, strict=True)
    )


@pytest.mark.parametrize("seed", range(60))
def test_stages_are_the_best_by_one_load_and_then_by_the_other(seed):
    draw = random.Random(seed)
    pp = draw.randint(2, 5)
    units = draw.randint(pp, 12)
    seconds = [sums(draw.choices([0, 1, 3, 4, 10], k=units))] * pp
    standing, saved = (draw.choices(range(9), k=units) for _ in range(2))
    held = [sums(x + (pp - n) * y for x, y in zip(standing, saved, strict=True)) for n in range(pp)]
    for first, second in itertools.permutations([seconds, held]):
        scores = {
            tuple(bounds): (heaviest(first, bounds), heaviest(second, bounds))
            for bounds in every_split(units, pp)
        }
        assert scores[tuple(best_stages(first, second))] == min(scores.values())


@pytest.mark.parametrize("seed", range(60))
def test_no_interleaved_split_has_a_faster_slowest_chunk(seed):
    draw = random.Random(seed)
    pp, vpp = draw.randint(2, 3), draw.randint(2, 3)
    units = draw.randint(pp * vpp, 14)
    seconds = [sums(draw.choices([1, 3, 4, 10], k=units))] * (pp * vpp)
    slowest = {tuple(bounds): heaviest(seconds, bounds) for bounds in every_split(units, pp * vpp)}
    assert slowest[tuple(fastest_rounds(seconds[0], pp, vpp))] == min(slowest.values())


def test_a_slow_loss_does_not_draw_the_layers_into_its_round():
    assert fastest_rounds(sums([1] * 9 + [20]), 2, 2) == [0, 3, 6, 9, 10]


def test_what_is_left_over_makes_whole_rounds_faster():
    assert fastest_rounds(sums([1] * 16), 2, 3) == [0, 2, 4, 7, 10, 13, 16]
