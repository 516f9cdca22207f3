"""Patterns of layers, whose lengths Megatron's validation does not check."""

import random

import pytest

from configurator.errors import InputError
from configurator.megatron import layer_patterns as patterns
from configurator.megatron.settings import megatron_config
from configurator.recipes.catalog import PRESET_FAMILIES
from tests.support.real_megatron.architectures import KINDS, random_job
from tests.support.real_megatron.jobs import arguments_of, job

LISTS = ("moe_layer_freq", "window_attn_skip_freq", "linear_attention_freq", "no_rope_freq")


def test_a_list_is_spelled_so_that_python_and_we_read_it_back():
    chance = random.Random(0)
    for _ in range(300):
        period = chance.choices([0, 1], k=chance.randint(1, 9))
        marks = (period * 30)[: chance.randint(1, 30)]
        text = patterns.frequency_text(marks)
        assert eval(text) == patterns.frequency_in(text) == marks  # Megatron calls eval


@pytest.mark.parametrize(
    "text", ["", "0", "[1]+2", "[1]**9", "[[1]]", "[1", "[a]", "(" * 999 + "["]
)
def test_what_is_no_pattern_is_read_as_none(text):
    assert patterns.frequency_in(text) is None


@pytest.mark.parametrize("text", ["[1]*99999*99999", "[]*" + "9" * 30, "+".join(["[1]*999"] * 99)])
def test_a_huge_pattern_is_refused_before_it_is_made(text):
    with pytest.raises(InputError, match="beyond the limit"):
        patterns.frequency_in(text)


@pytest.mark.slow
def test_every_pattern_has_one_entry_for_each_layer():
    recipes = [job(name) for name in PRESET_FAMILIES]
    recipes += [random_job(kind, seed, "0.21", {"pp": 4}) for kind in KINDS for seed in range(3)]
    seen = set()
    for recipe in recipes:
        config, model = megatron_config(recipe), recipe.model
        for field in (x for x in LISTS if isinstance(config[x], list)):
            assert len(config[field]) == model.layers, (model.name, field)
            seen.add(field)
        if model.hybrid_pattern:
            main, *predictions = config["hybrid_layer_pattern"].split("/")
            assert len(main.replace("|", "")) == model.layers
            assert main.count("|") == recipe.layout.pp * recipe.layout.vpp - 1
            assert len(predictions) == model.mtp_layers
        elif text := config["pipeline_model_parallel_layout"]:
            assert sum(patterns.chunks_in(text)) == model.layers
            assert patterns.mtp_in(text) == (model.mtp_layers, recipe.layout.mtp_before_loss)
    assert seen == set(LISTS)


def test_deepseek_v3_has_the_pattern_of_nvidias_script():
    words = arguments_of(job("deepseek_v3"))
    assert words[words.index("--moe-layer-freq") + 1] == "[0]*3+[1]*58"


@pytest.mark.parametrize(
    ("chunks", "mtp", "text"),
    [
        (((3,), (1,)), (1, False), "Et*3|tmL"),
        (((2,), (2,), (0,)), (2, True), "Et*2|t*2mm|L"),
        (((0, 2), (1, 0), (1, 0)), (1, True), "E|t|t|t*2|m|L"),
    ],
)
def test_prediction_layers_stand_with_the_loss_or_just_before_it(chunks, mtp, text):
    assert patterns.layout_string(chunks, *mtp) == text
    assert patterns.mtp_in(text) == mtp


@pytest.mark.parametrize("text", ["Em|tL", "Et|m|tL", "Et|m|m|L", "Etm||L"])
def test_prediction_layers_elsewhere_are_not_read(text):
    assert patterns.chunks_in(text) is None
