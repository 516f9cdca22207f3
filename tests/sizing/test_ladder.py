"""Shapes for `sizing=scaling`, and the count that its sizes mean."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from configurator import InputError
from configurator.recipes.catalog import FAMILIES, PRESET_FAMILIES, find_model
from configurator.sizing.counts import non_embedding_parameters, parameters
from configurator.sizing.ladder import ladder_model
from configurator.sizing.round_numbers import round_multiples
from configurator.sizing.shape import sized_model
from tests.sizing.test_sizing import SIZED

SIZES = np.geomspace(0.02, 1000, 300).tolist()


def model_of(family, size, **fixed):
    return ladder_model(FAMILIES[family], size, fixed).model


def assert_grows_and_lands(sizes, models):
    for size, model in zip(sizes, models, strict=True):
        assert non_embedding_parameters(model) == pytest.approx(size * 1e9, rel=0.05)
    for smaller, larger in itertools.pairwise(models):
        for key in ("layers", "hidden", "heads", "kv_heads"):
            assert getattr(smaller, key) <= getattr(larger, key), (key, smaller, larger)
        assert non_embedding_parameters(smaller) <= non_embedding_parameters(larger)


@pytest.mark.parametrize(
    ("preset", "billions"),
    # "Number of Parameters (Non-Embedding)" on Qwen's model cards.
    [("qwen3_0p6b", 0.44), ("qwen3_8b", 6.95), ("qwen25_7b", 6.53), ("qwen3_30b_a3b", 29.9)],
)
def test_counts_without_embeddings_are_the_published_ones(preset, billions):
    assert float(f"{non_embedding_parameters(find_model(preset).model) / 1e9:.3g}") == billions


@pytest.mark.parametrize("preset", PRESET_FAMILIES)
def test_no_embedding_moves_the_count(preset):
    model = find_model(preset).model
    other = replace(model, vocab=777, max_positions=99, token_types=5, tied=not model.tied)
    assert non_embedding_parameters(other) == non_embedding_parameters(model)
    assert 0 < non_embedding_parameters(model) <= parameters(model) - model.vocab * model.hidden


def test_round_multiples_come_four_to_a_doubling():
    assert round_multiples(3, 96) == [3 * n for n in (*range(1, 9), 10, 12, 14, 16, 20, 24, 28, 32)]


@pytest.mark.slow
@pytest.mark.parametrize("family", SIZED)
def test_a_ladder_grows_lands_and_divides(family):
    template = FAMILIES[family].preset(FAMILIES[family].template).model
    own_third = SIZES[SIZED.index(family) % 3 :: 3]
    sizes = [size for size in own_third if size >= 0.07 or template.experts <= 128]
    models = [model_of(family, size) for size in sizes]
    assert_grows_and_lands(sizes, models)
    has_narrow_experts = template.active_ffn <= template.hidden
    latent, span = template.latent_attention, min(template.head_dim, 128)
    assert {model.head_dim for model in models} == {template.head_dim if latent else span}
    for model in models:
        assert model.hidden == model.heads * span
        assert (model.kv_heads < model.heads) == (template.kv_heads < template.heads)
        assert model.decoder_layers == (model.layers if template.decoder_layers else 0)
        assert model.layers % (4 if model.layers > 6 else 2) == 0
        if model.hidden >= 768:
            assert model.heads % (8 if model.hidden >= 4096 else 2) == 0
            assert model.active_ffn % (16 if has_narrow_experts else 128) == 0
            proportion = model.active_ffn / model.hidden * template.hidden / template.active_ffn
            assert 0.6 < proportion < 1.6


def test_the_ladder_passes_through_gpt3s_shapes():
    for preset in ("gpt3_126m", "gpt3_7b", "gpt3_175b"):
        published = find_model(preset).model
        model = model_of("gpt3", non_embedding_parameters(published) / 1e9)
        for key in ("layers", "hidden", "ffn"):
            assert getattr(model, key) == getattr(published, key)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fixed",
    [{"layers": 18}, {"hidden": 1920}, {"heads": 12}, {"head_dim": 64}, {"experts": 16}],
    ids=str,
)
def test_the_rest_still_grows_around_a_fixed_field(fixed):
    sizes = np.geomspace(0.5, 20, 40).tolist()
    models = [model_of("llama", size, **fixed) for size in sizes]
    assert_grows_and_lands(sizes, models)
    assert all(getattr(model, key) == value for model in models for key, value in fixed.items())


@pytest.mark.parametrize(
    ("family", "fixed"),
    [
        ("llama", {"ffn": 8192}),
        ("llama", {"ffn": 8192, "layers": 10}),
        ("llama", {"kv_heads": 8}),
        ("llama", {"layers": 20, "hidden": 2048}),
        ("qwen", {"heads": 32, "head_dim": 128}),
        ("qwen_moe", {"expert_ffn": 256}),
        ("t5", {"decoder_layers": 4}),
    ],
    ids=str,
)
def test_fixed_fields_stay_and_the_size_lands(family, fixed):
    model = model_of(family, 1, **fixed)
    assert {key: getattr(model, key) for key in fixed} == fixed
    assert non_embedding_parameters(model) == pytest.approx(1e9, rel=0.05)


@pytest.mark.parametrize(
    ("size", "fixed", "message"),
    [
        (1, {"layers": 4, "hidden": 1024}, "contradicts .* without embeddings"),
        (1e-4, {}, "cannot be reached .* give model.layers and model.hidden"),
        (1e6, {}, "cannot be reached"),
        (0.01, {"hidden": 8192}, "cannot be reached .* free one of model.hidden"),
        (1, {"heads": 0}, "model.heads"),
    ],
)
def test_a_size_out_of_reach_is_refused(size, fixed, message):
    with pytest.raises(InputError, match=message):
        model_of("llama", size, **fixed)


@pytest.mark.slow
def test_a_name_is_neither_a_presets_nor_the_bands():
    for name in SIZED:
        family = FAMILIES[name]
        for size in (1, 3, *family.published_sizes):
            taken = {*PRESET_FAMILIES, sized_model(family, size, {}).preset.model.name}
            assert model_of(name, size).name not in taken
    assert model_of("llama", 1, name="mine").name == "mine"
