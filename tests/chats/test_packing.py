"""Packs hold every conversation once, whole, and waste little."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from configurator.chats.for_bridge import row_counts
from configurator.chats.index import Chats
from configurator.chats.packing import Packing, best_fit, split, synthetic_chats


def numbered(lengths):
    """Conversations whose tokens are 1, 2, 3 and so on, of which the even ones count."""
    tokens = np.arange(1, sum(lengths) + 1, dtype=np.uint32)
    return Chats(tokens, tokens % 2 == 0, np.array(lengths), np.arange(len(lengths)))


@given(
    st.lists(st.integers(2, 30), max_size=40),
    st.sampled_from([(1, 0), (4, 1), (6, 1)]),
    st.sampled_from([0, 0.01, 0.5]),
)
def test_each_conversation_that_fits_is_in_one_pack(lengths, aligned, share):
    lengths, packing = [*lengths, 2], Packing(24, 1, share, *aligned)
    starts = np.cumsum([1, *lengths]).tolist()
    fitting = [(x, n) for x, n in zip(starts, lengths, strict=False) if n <= packing.longest]
    found = []
    for packs in filter(None, split(numbered(lengths), packing)):
        found.append([])
        for sample in packs:
            assert {len(array) for array in sample.values()} == {24}
            bounds = np.flatnonzero(sample["positions"] == 0)
            assert not (bounds % packing.alignment).any()
            parts = (np.split(array, bounds[1:]) for array in sample.values())
            for tokens, labels, mask, positions in zip(*parts, strict=True):
                assert positions.tolist() == list(range(len(positions)))
                length = np.count_nonzero(tokens)
                assert tokens[:length].tolist() == list(range(tokens[0], tokens[0] + length))
                counted = [token for token in tokens[1:length] if token % 2 == 0]
                assert labels[mask == 1].tolist() == counted == (tokens[mask == 1] + 1).tolist()
                if length:
                    assert len(tokens) >= length + packing.spare
                    found[-1].append((tokens[0], length))
    assert [x for part in found for x in sorted(part)] == fitting  # so the last ones validate
    assert len(found) == 1 + (share > 0 and len(fitting) * max(share, 0.1) >= 1)


def test_packs_are_tight():
    sizes = np.random.default_rng(0).lognormal(5.8, 0.9, 50_000).astype(np.int64).clip(2, 2048)
    filled = np.bincount(best_fit(sizes, 2048), sizes)
    assert filled.max() == 2048 and filled.mean() > 0.999 * 2048


def test_the_order_is_the_seeds_and_hides_the_lengths():
    chats = numbered(np.random.default_rng(0).integers(2, 65, 1000))
    one, again, other = (split(chats, Packing(64, seed, 0)).train for seed in (1, 1, 2))
    assert one.members.tolist() == again.members.tolist() != other.members.tolist()
    per_pack = [np.count_nonzero(sample["positions"] == 0) for sample in one]
    assert abs(np.corrcoef(per_pack, np.arange(len(one)))[0, 1]) < 0.15


@pytest.mark.parametrize(("vocab", "seq"), [(2, 2), (50, 3), (1024, 64)])
def test_every_synthetic_conversation_has_an_answer(vocab, seq):
    chats = synthetic_chats(vocab, seq)
    assert chats.tokens.max() < vocab and chats.lengths.max() <= seq
    answers = Counter()
    for number, sample in enumerate(split(chats, Packing(seq, 1, 0)).train):
        sequences = np.cumsum(sample["positions"] == 0)
        answers.update((number, n) for n in sequences[sample["loss_mask"] == 1])
    assert len(answers) == len(chats.lengths)


@pytest.mark.parametrize(
    ("sizes", "weights", "most", "rows"),
    [
        ([3], [1], 10**6, [129]),  # whole passes, up to a batch
        ([500], [1], 10, [500]),
        ([3, 4], [3, 1], 10, [750, 250]),
        ([10, 5000], [3, 1], 10**6, [15_000, 5000]),  # until the large one is through
        ([10, 5000], [3, 1], 8000, [6000, 2000]),  # or the run
    ],
)
def test_a_file_for_bridge_has_each_sources_share(sizes, weights, most, rows):
    blend = [(range(size), weight) for size, weight in zip(sizes, weights, strict=True)]
    assert row_counts(blend, 128, most) == rows
