"""The chart of a model's layers names their kinds and puts each on its stage."""

from collections import Counter
from dataclasses import replace

import pytest

from configurator import modify_cfg
from configurator.report.pages.layers_chart import columns_of, layers_chart
from configurator.report.tables import approximate
from tests.support.jobs import recipe_for


@pytest.mark.parametrize(
    ("preset", "counts"),
    [
        ("llama3_8b", {"attention": 32, "dense FFN": 32}),
        ("gpt_oss_20b", {"sliding-window attention (128 tokens)": 12, "attention": 12}),
        ("deepseek_v3", {"latent attention": 61, "dense FFN": 3, "multi-token prediction": 1}),
        ("deepseek_v32", {"sparse latent attention": 61, "experts": 58}),
        ("nemotron3_nano", {"Mamba-2": 23, "experts": 23, "attention": 6}),
        ("qwen3_next_80b_a3b", {"gated delta net": 36, "gated attention": 12}),
        ("t5_3b", {"attention": 24, "self- and cross-attention": 24, "dense FFN": 48}),
    ],
)
def test_each_kind_of_layer_has_its_count_and_its_own_colour(preset, counts):
    parts = Counter(x for column in columns_of(recipe_for(preset, 8)) for x in column.parts)
    assert counts.items() <= {key.label: count for key, count in parts.items()}.items()
    assert len({key.colour for key in parts}) == len(parts)


def test_interleaved_stages_take_turns_and_prediction_comes_before_the_output():
    recipe = modify_cfg(recipe_for("deepseek_v3", 8, model={"layers": 8}), pp=4, vpp=2)
    chunks = ((2, 1), (1, 1), (1, 1), (1, 0))
    layout = replace(recipe.layout, chunk_layers=chunks, mtp_before_loss=True)
    embedding, *layers, prediction, output = columns_of(replace(recipe, layout=layout))
    assert [x.stage for x in layers] == [0, 0, 1, 2, 3, 0, 1, 2]
    assert (embedding.stage, prediction.stage, output.stage) == (0, 2, 3)


def test_a_very_deep_model_is_counted_and_not_drawn():
    chart = layers_chart(recipe_for("llama3_8b", 8, model={"layers": 512}))
    assert not chart.svg and chart.legend[0].label == "512 x attention"


def test_an_estimate_has_three_significant_digits():
    values = [0.22437, 99.96, 1219.4, 9996, 395_737, 9_364_814]
    assert list(map(approximate, values)) == ["0.224", "100", "1,220", "10k", "396k", "9.36M"]
