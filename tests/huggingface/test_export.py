"""Every decoder that our trainer runs has a config and names, and an inexact one is refused."""

import json
import math
import random
from dataclasses import replace
from pathlib import Path

import pytest

from configurator.errors import InputError
from configurator.huggingface.classes import CLASSES
from configurator.huggingface.equivalence import differences
from configurator.huggingface.exact_config import edited_config, new_config
from configurator.huggingface.export import plan_export
from configurator.huggingface.model_types import MODEL_TYPES
from configurator.huggingface.reading import model_of
from configurator.huggingface.weight_names import NAMINGS
from configurator.megatron.support import core_obstacles
from configurator.recipes.catalog import FAMILIES
from configurator.recipes.sections import RopeScaling, Router
from configurator.sizing.counts import mtp_parameters, parameters
from tests.huggingface.test_model_types import assert_is_built
from tests.train.test_huggingface import TINY_LLAMA
from tests.train.test_huggingface_architectures import KINDS

SHAPES = Path(__file__).parents[2] / "data" / "shapes"
PRESETS = {name: family.preset(name).model for family in FAMILIES.values() for name in family.rows}
YARN = RopeScaling(kind="yarn", factor=4, original_positions=64)
LLAMA = TINY_LLAMA | {"eos_token_id": [7, 9], "architectures": ["Mine"], "their_own": {"a": 1}}


def is_trained_by_us(model):
    """Chunks and the scaling of queries are no obstacle to sequences that end before they begin."""
    short = replace(model, chunked_window=False, query_scaling=None)
    return model.architecture == "decoder" and not model.indexer and not core_obstacles(short)


def shapes_of(config):
    return plan_export(model_of(config), config, {}).shapes


def test_every_type_that_our_trainer_runs_has_names():
    needed = {"deepseek_v2": {"num_experts_per_tok": 2}, "qwen3_omni_moe_text": {"head_dim": 64}}
    models = {x: model_of({"model_type": x, **needed.get(x, {})}) for x in MODEL_TYPES}
    assert {name for name, model in models.items() if is_trained_by_us(model)} == set(NAMINGS)


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in PRESETS if is_trained_by_us(PRESETS[x])])
def test_every_preset_that_our_trainer_runs_is_written_whole(name):
    model = PRESETS[name]
    new_config(model)
    model = replace(model, layers=min(model.layers, 8), experts=min(model.experts, 32))
    export = plan_export(model, None, {})
    is_counted = model.router.selection_bias == "parameter"
    apart = {part.name for part in export.copies} | (set() if is_counted else export.fp32_names)
    count = sum(math.prod(shape) for name, shape in export.shapes.items() if name not in apart)
    is_left_out = any("prediction layers are left out" in note for note in export.notes)
    assert is_left_out == name.startswith("ernie")
    assert count == parameters(model) + (0 if is_left_out else mtp_parameters(model))


@pytest.mark.parametrize(
    ("preset", "type_name"),
    {
        **{"gpt3_tiny": "gpt2", "llama31_8b": "llama", "mistral_7b": "mistral"},
        **{"qwen35_9b": "qwen3_5_text", "deepseek_v2": "deepseek_v2", "glm45": "glm4_moe"},
    }.items(),
)
def test_a_preset_has_its_makers_type(preset, type_name):
    assert new_config(PRESETS[preset])["model_type"] == type_name


@pytest.mark.parametrize(
    ("preset", "changes", "words"),
    [
        ("llama_tiny", {"attention_sinks": True}, "llama, has model.attention_sinks=false"),
        ("mixtral_tiny", {"normalize_top_k": False}, "mixtral, has model.normalize_top_k=true"),
        ("mixtral_tiny", {"dense_layers": 1}, "mixtral, has experts in other layers"),
        ("glm_tiny", {"shared_expert_ffn": 1}, "glm4_moe, has model.shared_expert_ffn=0"),
        ("glm_tiny", {"router": Router(scores="sigmoid")}, "model.router.selection_bias=buffer"),
        ("nemotron_h_tiny", {"tied": True}, "nemotron_h, has model.tied=false"),
        ("gpt3_tiny", {"head_dim": 8}, "gpt2, has model.head_dim=16"),
    ],
)
def test_a_model_that_no_type_describes_is_refused_by_what_differs(preset, changes, words):
    with pytest.raises(InputError, match=words):
        plan_export(replace(PRESETS[preset], **changes), None, {})


def test_a_section_that_only_one_model_has_is_a_difference():
    plain = PRESETS["llama_tiny"]
    scaled = replace(plain, rope_scaling=YARN)
    assert differences(plain, scaled) == ["model.rope_scaling"]
    assert differences(scaled, plain) == ["model.rope_scaling=null"]
    assert not differences(
        scaled, replace(plain, rope_scaling=replace(YARN, original_positions=None))
    )


@pytest.mark.parametrize("path", sorted(SHAPES.glob("*.json")), ids=lambda path: path.stem)
def test_an_unchanged_model_keeps_its_config(path):
    config = json.loads(path.read_text())
    assert edited_config(replace(model_of(config), dropout=0.3), config) == (config, [])


def test_a_width_that_no_layer_has_changes_nothing():
    source = KINDS["qwen3_5_moe"].config
    assert edited_config(replace(model_of(source), ffn=1234), source) == (source, [])


@pytest.mark.slow
def test_any_mix_of_fields_is_written_exactly_or_refused():
    rng, models = random.Random(0), list(filter(is_trained_by_us, PRESETS.values()))
    written = 0
    for _ in range(150):
        model, other = rng.sample(models, 2)
        unlike = [name for name, value in vars(other).items() if value != getattr(model, name)]
        try:
            mixed = replace(model, **{name: getattr(other, name) for name in rng.sample(unlike, 2)})
            config = new_config(mixed)
        except InputError:
            continue
        assert parameters(model_of(config)) == parameters(mixed)
        written += 1
    assert written > 50


def test_a_longer_context_changes_only_its_keys_and_as_transformers_4_spells_them():
    source = LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    source["quantization_config"] = {"quant_method": "fp8"}
    model = replace(model_of(source), rope_scaling=YARN, max_positions=256)
    scaling = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    changes = {"rope_theta": 500.0, "rope_scaling": scaling, "max_position_embeddings": 256}
    assert plan_export(model, source, {}).config == LLAMA | changes | {"head_dim": 8}
    assert "rope_parameters" in source


def test_a_scaling_that_names_no_length_does_not_follow_a_new_one():
    source = LLAMA | {"rope_scaling": {"type": "yarn", "factor": 4}}
    model = replace(model_of(source), rope_scaling=YARN, max_positions=256)
    config, changes = edited_config(model, source)
    assert not changes and config["rope_scaling"]["original_max_position_embeddings"] == 64


@pytest.mark.parametrize(
    ("source", "changes", "type_name"),
    [
        (LLAMA, {"sliding_window": 8}, "mistral"),
        (LLAMA | {"model_type": "phi3"}, {"rope_scaling": YARN}, "llama"),
    ],
)
def test_a_change_that_the_type_cannot_say_takes_another_type(source, changes, type_name):
    export = plan_export(replace(model_of(source), **changes), source, shapes_of(source))
    assert (export.config["model_type"], export.config["eos_token_id"]) == (type_name, [7, 9])
    assert f"written, as a {type_name}" in export.notes[0]
    assert export.shapes == shapes_of(LLAMA) and not export.carried


def test_without_its_other_parts_only_the_language_model_is_written():
    source = KINDS["qwen3_vl"].config
    export = plan_export(model_of(source), source, {})
    assert (export.config["model_type"], export.config["eos_token_id"]) == ("qwen3", 2)
    assert "vision_config" not in export.config and "Only the language model" in export.notes[0]


def test_names_and_second_copies_are_the_sources():
    source = LLAMA | {"tie_word_embeddings": True}
    stored = {x.removeprefix("model."): shape for x, shape in shapes_of(source).items()}
    assert "lm_head.weight" not in stored
    stored |= {"lm_head.weight": (301, 64), "layers.0.rotary_emb.inv_freq": (4,)}
    export = plan_export(model_of(source), source, stored)
    assert export.carried == ["layers.0.rotary_emb.inv_freq"]
    assert {*export.shapes, *export.carried} == set(stored)
    assert list(export.copies.values()) == ["embedding.word_embeddings.weight"]
    assert export.omits("output_layer.weight") and not export.omits("output_layer.bias")


def test_prediction_layers_that_were_not_trained_stay_as_they_were():
    source = KINDS["glm4_moe"].config | {"num_nextn_predict_layers": 1}
    stored, without = shapes_of(source), replace(model_of(source), mtp_layers=0)
    assert "model.layers.2.shared_head.head.weight" in stored
    export = plan_export(without, source, stored)
    assert export.config == source
    assert export.carried == [name for name in stored if name.startswith("model.layers.2.")]
    assert plan_export(without, source, {}).config["num_nextn_predict_layers"] == 0


def test_a_prediction_layer_that_is_applied_twice_is_written_once():
    model = replace(PRESETS["deepseek_tiny"], mtp_layers=2, mtp_shared=True)
    assert plan_export(model, None, {})[:1] == plan_export(PRESETS["deepseek_tiny"], None, {})[:1]


@pytest.mark.slow
def test_prediction_layers_that_the_type_lacks_are_left_out_with_a_note():
    export = plan_export(replace(PRESETS["llama_tiny"], mtp_layers=1), None, {})
    assert export.omits("mtp.layers.0.eh_proj.weight") and "left out" in export.notes[0]
    assert not plan_export(PRESETS["glm_tiny"], None, {}).omits("mtp.layers.0.unknown.weight")


SHAPES_OF_A_TYPE = 2
FUZZED = [x for x in CLASSES if x in NAMINGS and x not in ("gpt2", "gpt_bigcode", "phi3")]


@pytest.mark.slow
@pytest.mark.parametrize("type_name", FUZZED)
def test_transformers_builds_random_models_from_the_configs_that_we_write(type_name):
    from tests.huggingface import real_transformers as real

    rng, compared = random.Random(type_name), 0
    while compared < SHAPES_OF_A_TYPE:
        keys = real.random_config(type_name, rng)
        try:
            real.real_model(real.real_config(keys))
            model = model_of(keys)
        except Exception:  # keys that do not go together
            continue
        if model.ffn_bias != model.attention_out_bias:  # which Megatron cannot train
            continue
        config = new_config(model)
        assert not differences(model, model_of(config))
        assert_is_built(model_of(config), real.real_model(real.real_config(config)), real)
        compared += 1
