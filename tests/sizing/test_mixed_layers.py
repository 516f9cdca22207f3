"""Sizes of the families that have latent attention, dense first layers or shared experts."""

import numpy as np
import pytest

from configurator import InputError, derive_shape
from configurator.recipes.catalog import FAMILIES, find_model
from configurator.sizing.selection import COUNTS, select_model

each_sizing = pytest.mark.parametrize("sizing", COUNTS)


def model_of(family, size, sizing, **fixed):
    return select_model(FAMILIES[family], size, fixed, sizing).preset.model


@pytest.mark.slow
@each_sizing
@pytest.mark.parametrize("family", ["deepseek", "glm", "gpt_oss"])
def test_sizes_land_in_the_familys_proportions(family, sizing):
    template = find_model(FAMILIES[family].template).model
    for size in np.geomspace(0.2, 1500, 25).tolist():
        model = model_of(family, size, sizing)
        assert COUNTS[sizing](model) == pytest.approx(size * 1e9, rel=0.05)
        for field in ("head_dim", "experts", "top_k", "router", "mtp_layers", "sliding_window"):
            assert getattr(model, field) == getattr(template, field)
        if template.dense_layers:
            assert 1 <= model.dense_layers <= max(1, model.layers // 12)
            assert model.shared_expert_ffn == model.expert_ffn and model.ffn % 256 == 0
        if latent := model.latent_attention:
            assert latent.kv_rank <= latent.q_rank <= min(1536, model.hidden / 2)
            assert latent.kv_rank % 64 == latent.q_rank % 64 == 0


def test_latent_ranks_pass_through_the_published_ones():
    narrow, wide = (model_of("deepseek", None, "bands", layers=61, hidden=x) for x in (2048, 7168))
    flash, v3 = (find_model(name).model for name in ("glm47_flash", "deepseek_v3"))
    assert ranks(narrow) == ranks(flash)
    assert (ranks(wide), wide.dense_layers) == (ranks(v3), v3.dense_layers)


def ranks(model):
    return model.latent_attention.q_rank, model.latent_attention.kv_rank


@pytest.mark.slow
@each_sizing
@pytest.mark.parametrize("family", ["deepseek", "glm"])
@pytest.mark.parametrize(
    "fixed",
    [
        *({"layers": 20}, {"hidden": 1280}, {"heads": 8}, {"experts": 32}, {"experts": 0}),
        *({"dense_layers": 0}, {"dense_layers": 5}, {"ffn_pattern": "DE"}, {"ffn": 4000}),
        *({"expert_ffn": 256}, {"shared_expert_ffn": 1000}, {"mtp_layers": 0}),
    ],
    ids=str,
)
def test_fixed_fields_stay_and_the_size_lands(family, sizing, fixed):
    model = model_of(family, 9, sizing, **fixed)
    assert {key: getattr(model, key) for key in fixed} == fixed
    assert COUNTS[sizing](model) == pytest.approx(9e9, rel=0.05)


def test_a_fixed_rank_leaves_the_other_to_scale():
    latent = model_of("deepseek", 3, "bands", latent_attention={"kv_rank": 96}).latent_attention
    assert (latent.kv_rank, latent.q_rank) == (96, 384)


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["size=3", "size=3 sizing=scaling", "days=3"])
@pytest.mark.parametrize("family", ["nemotron_h", "qwen_next", "granite"])
def test_a_family_without_a_rule_refuses_a_size(configure, family, keys):
    result = configure(f"model={family} {keys}")
    assert result.code == 2
    assert "takes no size" in result.err and FAMILIES[family].template in result.err
    with pytest.raises(InputError, match="takes no size"):
        derive_shape(family, 3)


@pytest.mark.slow
def test_days_choose_a_size(configure):
    plan = configure("model=deepseek days=2 tokens=100 gpus=16 tflops=200 top=1 format=json").json
    assert 1.5 < plan["candidates"][0]["days"] <= 2
