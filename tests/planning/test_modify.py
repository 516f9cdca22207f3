import copy
import math
from dataclasses import replace

import numpy as np
import pytest

from configurator import InputError, estimate_training_time, modify_cfg, plan, why_illegal
from configurator.recipes import bert_110m
from tests.support.real_megatron.jobs import job

GPT = job("gpt3_7b")


def test_a_new_recipe_leaves_the_base_untouched():
    base = bert_110m.pretrain_recipe(num_nodes=1, num_gpus_per_node=8)
    before = copy.deepcopy(base)
    new = modify_cfg(base, tp=2, mbs=8)
    assert (new.layout.tp, new.layout.mbs, new.layout.dp) == (2, 8, 4)
    assert (new.training, new.cluster, new.launch) == (base.training, base.cluster, base.launch)
    assert base == before


def test_an_illegal_layout_is_none_and_has_its_reasons():
    base = bert_110m.pretrain_recipe()
    assert modify_cfg(base, tp=11, pp=4, cp=5) is None
    reasons = why_illegal(base, tp=11, pp=4, cp=5)
    assert "tp=11 must divide the 12 attention heads" in reasons
    assert "tp=11 x pp=4 x cp=5 must divide gpus=8" in reasons


@pytest.mark.parametrize("function", [modify_cfg, why_illegal])
@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 0},
        {"pp": -1},
        {"cp": 1.5},
        {"mbs": math.nan},
        {"tp": "two"},
        {"tp": None},
        {"tp": True},
        {"zero": 4},
        {"recompute": "some"},
        {"dp": 8},
        {"tpp": 2},
        {"chunk_layers": [16, 16]},
    ],
    ids=str,
)
def test_malformed_values_are_errors(function, layout):
    with pytest.raises(InputError, match=next(iter(layout))):
        function(GPT, **layout)


def test_what_is_not_given_stays():
    first = modify_cfg(GPT, tp=2, pp=2, vpp=2, sequence_parallel=False, recompute_layers=3)
    assert first.layout.recompute == "full"
    assert modify_cfg(first) == first
    assert modify_cfg(first, mbs=2).layout == replace(first.layout, mbs=2)


def test_what_depends_on_a_change_follows_it():
    first = modify_cfg(GPT, tp=2, pp=2, recompute_layers=3)
    assert first.layout.sequence_parallel
    assert not modify_cfg(first, tp=1).layout.sequence_parallel
    assert modify_cfg(first, pp=1).layout.chunk_layers is None
    assert len(modify_cfg(first, pp=4).layout.chunk_layers) == 4
    assert modify_cfg(first, recompute="none").layout.recompute_layers is None


def test_leaving_a_pipeline_leaves_its_interleaving():
    interleaved = modify_cfg(GPT, pp=2, vpp=2)
    assert modify_cfg(interleaved, pp=1) == modify_cfg(GPT)


def test_30_layers_on_4_stages():
    recipe = modify_cfg(job("gpt3_7b", model={"layers": 30}), pp=4)
    assert recipe.layout.chunk_layers == ((7,), (8,), (8,), (7,))


def test_126_layers_count_the_embedding_and_the_loss_as_one_each():
    chunks = modify_cfg(job("llama31_405b", 64), tp=8, pp=8, vpp=8).layout.chunk_layers
    assert [n for rank in chunks for n in rank] == [1, *[2] * 62, 1]


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ({"chunk_layers": [[32]]}, "must be null with pp=1"),
        ({"pp": 2, "chunk_layers": None}, "pp=2 ranks"),
        ({"pp": 2, "chunk_layers": [[8, 8], [8, 8]]}, "vpp=1 chunks"),
        ({"pp": 2, "chunk_layers": [[16], [15]]}, "adds up to 31"),
        ({"pp": 4, "chunk_layers": [[16], [0], [8], [8]]}, "may be empty"),
    ],
)
def test_bad_splits(layout, reason):
    (given,) = why_illegal(GPT, **layout)
    assert reason in given


def test_a_split_of_ones_own_is_kept():
    assert modify_cfg(GPT, pp=2, chunk_layers=[[20], [12]]).layout.chunk_layers == ((20,), (12,))


def test_more_ranks_than_kv_heads():
    assert why_illegal(job("llama3_8b", model={"kv_heads": 2}), tp=8) == []


def test_the_vocabulary_is_padded_once():
    assert modify_cfg(GPT, tp=1).model.padded_vocab == 50304
    wide = modify_cfg(GPT, tp=8)
    assert wide.model.padded_vocab == modify_cfg(wide, tp=1).model.padded_vocab == 51200


@pytest.mark.slow
def test_interleaving_with_a_bad_batch_is_refused_with_one_that_works(configure):
    line = "model=gpt3_126m gpus=4 tp=1 cp=1 pp=4 vpp=2 mbs=1"
    result = configure(f"{line} gbs=10")
    assert result.code == 1
    assert "gbs=8" in result.err or "gbs=12" in result.err
    assert configure(f"{line} gbs=12").code == configure(f"{line} gbs=8").code == 0


def test_numpys_numbers_are_numbers():
    base = bert_110m.pretrain_recipe(num_nodes=1, num_gpus_per_node=8)
    assert repr(modify_cfg(base, tp=np.int64(2))) == repr(modify_cfg(base, tp=2))
    assert plan(base, tp=np.array([2, 4]), top=1).best.layout.tp in (2, 4)
    days = estimate_training_time(175, np.int64(1024), np.float32(140), 300)
    assert days == estimate_training_time(175, 1024, 140, 300)
