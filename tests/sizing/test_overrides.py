"""Fields that follow an override, in models whose layers differ."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from configurator import InputError
from configurator.files.recipe_file import read_recipe
from configurator.recipes.catalog import PRESET_FAMILIES, find_model
from configurator.recipes.sections import Router
from configurator.sizing.counts import parameters
from configurator.sizing.overrides import with_overrides

V3 = find_model("deepseek_v3").model
UNGROUPED = replace(V3.router, groups=1, top_groups=1)
NO_EXPERTS = {"top_k": 0, "expert_ffn": None, "shared_expert_ffn": 0, "router": Router()}


@pytest.mark.parametrize("name", PRESET_FAMILIES)
def test_a_models_own_values_change_nothing(name):
    model = find_model(name).model
    assert with_overrides(model, {}) == with_overrides(model, vars(model)) == model


@pytest.mark.parametrize(
    ("preset", "changes", "following"),
    [
        ("deepseek_v3", {"layers": 8, "hidden": 1024, "ffn": 4096}, {}),
        ("deepseek_v3", {"layers": 2}, {"dense_layers": 1}),
        ("deepseek_v3", {"layers": 2, "dense_layers": 2}, {}),
        ("deepseek_v3", {"heads": 16}, {"kv_heads": 16}),
        ("deepseek_v3", {"experts": 16}, {}),
        ("deepseek_v3", {"experts": 12}, {"router": UNGROUPED}),
        ("deepseek_v3", {"experts": 8}, {"router": UNGROUPED}),
        ("deepseek_v3", {"top_k": 2}, {"router": UNGROUPED}),
        ("deepseek_v3", {"experts": 0}, {**NO_EXPERTS, "dense_layers": 0}),
        ("deepseek_v3", {"ffn_pattern": "DE"}, {"dense_layers": 0}),
        ("deepseek_v3", {"rope_scaling": None}, {"attention_scale": None}),
        ("deepseek_v2", {"expert_ffn": 512}, {"shared_expert_ffn": 1024}),
        ("deepseek_v32", {"latent_attention": None}, {"indexer": None, "attention_scale": None}),
        ("qwen3_next_80b_a3b", {"expert_ffn": 256}, {}),
        ("qwen3_next_80b_a3b", {"ffn": 256}, {"expert_ffn": None}),
        ("gpt_oss_20b", {"gated": False}, {"glu_clamp": None, "glu_offset": 0}),
        ("gpt_oss_20b", {"attention_pattern": "LLF"}, {"full_attention_every": None}),
        ("llama4_scout", {"sliding_window": None}, {"chunked_window": False}),
        ("olmo2_7b", {"qk_norm": False}, {"qk_norm_kind": "head"}),
        ("nemotron3_super", {"mtp_layers": 0}, {"mtp_pattern": None, "mtp_shared": False}),
        ("nemotron3_super", {"mtp_layers": 1}, {"mtp_shared": False}),
        ("nemotron3_super", {"layers": 8}, {}),
        ("nemotron3_nano", {"mtp_layers": 1}, {"mtp_pattern": "*E"}),
        ("nemotron_h_8b", {"mtp_layers": 1}, {"mtp_pattern": "*-"}),
        ("nemotron3_nano", {"hybrid_pattern": "M*-E"}, {"layers": 4}),
        ("nemotron3_nano", {"hybrid_pattern": "M*-E", "layers": 10}, {}),
        ("nemotron3_nano", {"hybrid_pattern": "*E"}, {"layers": 2, "mamba": None}),
        ("nemotron3_nano", {"hybrid_pattern": "M-"}, {**NO_EXPERTS, "layers": 2, "experts": 0}),
        (
            "nemotron_h_tiny",
            {"experts": 0},
            {**NO_EXPERTS, "hybrid_pattern": "M-M*-M*-", "expert_latent": None},
        ),
    ],
    ids=str,
)
def test_these_follow_and_nothing_else(preset, changes, following):
    model = find_model(preset).model
    assert with_overrides(model, changes) == replace(model, **changes, **following)


def test_experts_take_the_place_of_a_hybrids_ffns():
    model = find_model("nemotron_h_8b").model
    pattern = with_overrides(model, {"experts": 8}).hybrid_pattern
    assert (pattern.count("E"), pattern.count("-")) == (24, 0)


def test_top_groups_keep_their_share():
    for groups, top_groups in ((1, 1), (4, 2), (16, 8)):
        router = with_overrides(V3, {"router": {"groups": groups}}).router
        assert router == replace(V3.router, groups=groups, top_groups=top_groups)


def test_the_scale_of_latent_attention_follows_yarn_and_the_head():
    kimi = find_model("kimi_k2").model  # whose factor is 32
    as_kimi = with_overrides(V3, {"rope_scaling": {"factor": 32}})
    assert as_kimi.attention_scale == pytest.approx(kimi.attention_scale)
    wider = with_overrides(V3, {"head_dim": 4 * V3.head_dim})
    assert wider.attention_scale == pytest.approx(V3.attention_scale / 2)


@pytest.mark.parametrize(
    ("preset", "changes", "message"),
    [
        ("deepseek_v3", {"experts": 12, "router": {"groups": 8}}, "groups=8 must divide"),
        ("deepseek_v3", {"kv_heads": 8}, "must equal the 128 heads"),
        ("deepseek_v3", {"router": {"groups": "many"}}, "model.router.groups=many"),
        ("deepseek_v3", {"rope_scaling": {"factor": 0}}, "model.rope_scaling.factor=0"),
        ("deepseek_v3", {"router": {"scal": 2}}, "scale"),
        ("nemotron_h_8b", {"hybrid_pattern": "ME"}, "need model.experts"),
        ("nemotron3_nano", {"hybrid_pattern": "ME", "experts": 0}, "need model.experts"),
        ("llama_tiny", {"hybrid_pattern": "M-"}, "need model.mamba"),
    ],
    ids=str,
)
def test_what_cannot_follow_is_refused(preset, changes, message):
    with pytest.raises(InputError, match=message):
        with_overrides(find_model(preset).model, changes)


def test_usual_overrides_suit_every_decoder_in_any_mix():
    values = {"layers": [1, 2, 9], "hidden": [1920], "heads": [4, 12], "ffn": [512]}
    values |= {"mtp_layers": [0, 1, 2], "experts": [0, 24, 64], "qk_norm": [False]}
    rng = random.Random(0)
    for name in PRESET_FAMILIES:
        model = find_model(name).model
        for _ in range(3 if model.architecture == "decoder" else 0):
            changes = {key: rng.choice(values[key]) for key in rng.sample(sorted(values), 3)}
            if changes.keys() & {"hidden", "heads"}:
                changes["head_dim"] = 128
            changed = with_overrides(model, changes)
            assert {key: getattr(changed, key) for key in changes} == changes
            assert parameters(changed) > 0


@pytest.mark.slow
def test_sections_and_patterns_come_from_files_and_survive_an_update(configure):
    Path("mine.yaml").write_text(
        "base: nemotron_h_tiny\nhybrid_pattern: '*M-E'\nmamba: {heads: 4}\nrouter: {scale: 3}\n"
    )
    assert configure("model=mine.yaml model.mamba.groups=2 gpus=2 top=1 out=job").code == 0
    model = read_recipe(Path("job")).model
    assert (model.layers, model.mamba.heads, model.mamba.groups) == (4, 4, 2)
    assert (model.router.scale, model.router.scores) == (3, "sigmoid")
    assert "up to date" in configure("update job").out


@pytest.mark.slow
def test_patterns_and_choices_are_swept(configure):
    line = "-m model=nemotron_h_tiny model.hybrid_pattern=*E,m*-e gpus=2 top=1 out=jobs"
    assert configure(f"{line} model.router.selection_bias=none,buffer").code == 0
    models = [read_recipe(file).model for file in Path("jobs").glob("*/recipe.yaml")]
    assert {(x.hybrid_pattern, x.layers, x.router.selection_bias) for x in models} == {
        (pattern, len(pattern), bias) for pattern in ("*E", "M*-E") for bias in ("none", "buffer")
    }
