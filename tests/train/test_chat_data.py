"""The trainer's samples under mode=sft. One pair of ranks builds every case."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from configurator.recipes.schema import DataSource, Validation
from tests.support.chats import (
    VOCAB,
    chat,
    counted_labels,
    counted_labels_in,
    random_chats,
    tokenizer_with,
    write_lines,
)
from tests.train.test_data import SAMPLES, built_by_two_ranks, recipe

pytestmark = pytest.mark.slow

SEQ = 256
MANY, DOZEN, FEW = random_chats(100), random_chats(12, seed=1), random_chats(3, seed=2)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    tokenizer_with().save_pretrained(folder / "tuned")
    many = write_lines(folder / "many.jsonl", [*MANY, "{", chat("a " * SEQ, "b")])
    dozen, few = write_lines(folder / "dozen.jsonl", DOZEN), write_lines(folder / "few.jsonl", FEW)

    def sft(*data, **more):
        training = {"seq": SEQ, "gbs": 4, "tokens": 200 * SEQ, "tokenizer": str(folder / "tuned")}
        return recipe(*data, model={"vocab": VOCAB}, mode="sft", **training | more)

    plain = sft(many, validation=Validation(share=0.1))
    larger = replace(plain, cluster=replace(plain.cluster, gpus=4))
    cases = {
        "many": plain,
        "again": replace(larger, layout=replace(plain.layout, cp=2, dp=2)),
        "dozen": sft(dozen),
        "few": sft(few),
        "blend": sft(DataSource(path=str(dozen), weight=3), many),
        "synthetic": sft(),
        "none fits": sft(dozen, seq=16),
    }
    return built_by_two_ranks(folder, cases)


@pytest.fixture
def built(ranks):
    return ranks[0]


def packs_in(samples):
    arrays = (samples[key] for key in ("tokens", "labels", "loss_mask", "positions"))
    return [
        counted_labels_in(*rest, [*np.flatnonzero(positions == 0), SEQ])
        for *rest, positions in zip(*arrays, strict=True)
    ]


def conversations_in(samples):
    return {conversation for pack in packs_in(samples) for conversation in pack}


def test_every_rank_and_layout_has_the_same_samples(ranks):
    for name, result in ranks[0].items():
        np.testing.assert_equal({**result, "log": ""}, ranks[1][name])
    np.testing.assert_equal(ranks[0]["many"]["train"], ranks[0]["again"]["train"])


def test_whole_conversations_train_or_validate(built):
    for name, records, cut in (("many", MANY, 90), ("dozen", DOZEN, 11)):
        assert conversations_in(built[name]["train"]) == set(map(counted_labels, records[:cut]))
        held_out = conversations_in(built[name]["validation"])
        assert held_out == set(map(counted_labels, records[cut:]))
    assert conversations_in(built["few"]["train"]) == set(map(counted_labels, FEW))
    assert built["few"]["validation"] is None and "too small to hold out" in built["few"]["log"]


def test_each_pass_has_every_pack_once_and_the_passes_are_told(built):
    packs = list(map(tuple, packs_in(built["many"]["train"])))
    count = len(set(packs))
    first, second = packs[:count], packs[count : 2 * count]
    assert first != second and set(first) == set(second) == set(packs)
    assert sum(map(len, first)) == 90
    assert f"90 conversations in {count} sequences" in built["many"]["log"]
    assert f"makes {200 / count:.2f} passes" in built["many"]["log"]


def test_a_start_from_the_cache_reports_the_same_lines(built):
    assert "reusing" in built["again"]["log"] and "reusing" not in built["many"]["log"]
    for name in ("many", "again"):
        assert "many.jsonl: line 101: malformed" in built[name]["log"]
        assert "many.jsonl: line 102: too long" in built[name]["log"]
    assert "no conversation to train on (12 too long)" in built["none fits"]["error"]


def test_a_blend_follows_its_weights(built):
    small = set(map(counted_labels, DOZEN))
    sources = Counter(pack[0] in small for pack in packs_in(built["blend"]["train"])[:SAMPLES])
    assert sources == {True: 0.75 * SAMPLES, False: 0.25 * SAMPLES}


def test_synthetic_packs_hold_several_conversations(built):
    for part in ("train", "validation"):
        counts = list(map(len, packs_in(built["synthetic"][part])))
        assert min(counts) >= 1 and max(counts) > 2
