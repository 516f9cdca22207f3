import dataclasses
import json
import random
from dataclasses import replace

import pytest

from configurator import InputError
from configurator.huggingface.reading import model_of, read_huggingface
from configurator.huggingface.writing import config_text, model_support
from configurator.recipes.catalog import PRESET_FAMILIES, find_model
from configurator.recipes.schema import Model, RopeScaling
from configurator.recipes.sections import Router
from configurator.sizing.counts import parameters

PRESETS = {name: find_model(name).model for name in PRESET_FAMILIES}
# Gated, with learned positions, LayerNorm and biases.
GATED_MEGATRON_T5 = ["t5_3b", "t5_11b", *(name for name in PRESETS if name.startswith("mt5_"))]
BLENDERBOTS = ["t5_tiny", "t5_220m"]
RARE_FIELDS = {x.name: x.default for x in dataclasses.fields(Model) if "rarely_set" in x.metadata}
UNWRITTEN = [
    name
    for name, model in PRESETS.items()
    if any(getattr(model, field) != default for field, default in RARE_FIELDS.items())
]
EXPRESSIBLE = [name for name in PRESETS if name not in GATED_MEGATRON_T5 + UNWRITTEN]
TYPES = {
    "gpt3_7b": "gpt2",
    "llama31_8b": "llama",
    "mistral_7b": "mistral",
    "mixtral_8x7b": "mixtral",
    "gemma_7b": "gemma",
    "gemma2_27b": "gemma2",
    "nemotron4_15b": "nemotron",
    "starcoder_15b": "gpt_bigcode",
    "starcoder2_7b": "starcoder2",
    "qwen25_7b": "qwen2",
    "qwen3_8b": "qwen3",
    "qwen3_30b_a3b": "qwen3_moe",
    "bert_110m": "bert",
    "google_t5_base": "t5",
    "google_mt5_base": "mt5",
    "t5_220m": "blenderbot",
}


@pytest.mark.parametrize(("name", "model_type"), TYPES.items())
def test_the_type_follows_from_the_fields(name, model_type):
    model = replace(PRESETS[name], name="x", family="y")
    assert json.loads(config_text(model))["model_type"] == model_type


@pytest.mark.parametrize("name", [name for name in EXPRESSIBLE if name not in BLENDERBOTS])
def test_our_reader_reads_a_preset_back(name, tmp_path):
    model = PRESETS[name]
    (tmp_path / "config.json").write_text(config_text(model))
    read = read_huggingface(str(tmp_path)).preset.model
    assert replace(read, name=model.name, family=model.family) == model
    assert bool(model_support(model).substitutions) == (model.architecture == "encoder_decoder")


@pytest.mark.parametrize("name", GATED_MEGATRON_T5)
def test_other_weights_are_an_obstacle_with_a_way_out(name):
    (obstacle,) = model_support(PRESETS[name]).obstacles
    assert "needs model.gated=false" in obstacle
    with pytest.raises(InputError, match="no model with these weights"):
        config_text(PRESETS[name])
    mended = replace(PRESETS[name], gated=False, hidden=64 * PRESETS[name].heads)
    assert not model_support(mended).obstacles


@pytest.mark.parametrize(
    ("name", "changes", "substitution"),
    [
        ("gpt3_tiny", {"logit_softcap": 30.0}, "model.logit_softcap=null for 30"),
        ("gemma_2b", {"activation": "relu"}, "model.activation=gelu_tanh for relu"),
        (
            "llama_tiny",
            {"rope_scaling": RopeScaling(kind="longrope", factor=4)},
            "model.rope_scaling=null for longrope by 4",
        ),
    ],
)
def test_a_difference_that_keeps_the_weights_is_named(name, changes, substitution):
    support = model_support(replace(PRESETS[name], **changes))
    assert support.substitutions[0] == substitution and not support.obstacles


# A value for each rarely set field, on a preset in which it has what it needs.
FEATURES = {
    "llama_tiny": {"rope_pattern": "RN", "mtp_layers": 1, "mtp_shared": True, "qkv_clip": 8.0}
    | {"attention_sinks": True, "attention_gate": True, "glu_clamp": 7.0, "glu_offset": 1.0}
    | {"query_scaling": PRESETS["ministral3_8b"].query_scaling, "hybrid_pattern": "*-"}
    | {"gated_delta": PRESETS["qwen3_next_tiny"].gated_delta},
    "mistral_7b": {"attention_pattern": "FFL", "chunked_window": True},
    "qwen3_8b": {"qk_norm_kind": "whole"},
    "mixtral_tiny": {"dense_layers": 1, "ffn_pattern": "ED", "expert_latent": 16}
    | {"router": Router(scores="sigmoid")},
    "t5_tiny": {"embedding_scale": 2.0, "residual_scale": 0.5, "logit_scale": 0.5},
    "llama2_7b": {"latent_attention": PRESETS["deepseek_v3"].latent_attention},
    "deepseek_v3": {"indexer": PRESETS["deepseek_v32"].indexer},
    "nemotron_h_tiny": {"mamba": PRESETS["nemotron_h_8b"].mamba, "mtp_pattern": "*E"},
}


@pytest.mark.parametrize("field", RARE_FIELDS)
def test_a_feature_that_is_not_written_is_refused_by_name(field):
    name, values = next((name, x) for name, x in FEATURES.items() if field in x)
    model = replace(PRESETS[name], **{field: values[field]})
    with pytest.raises(InputError, match=rf"model\.{field}\b"):
        config_text(model)


def test_norms_on_the_outputs_alone_are_refused():
    (obstacle,) = model_support(replace(PRESETS["llama_tiny"], norm_placement="output")).obstacles
    assert "model.norm_placement=before" in obstacle


@pytest.mark.parametrize(
    "changes",
    [
        {"activation": "quick_gelu"},
        {"rope_scaling": replace(PRESETS["llama31_8b"].rope_scaling, high_freq_factor=2.0)},
    ],
)
def test_newer_values_of_written_fields_are_kept(changes):
    model = replace(PRESETS["llama31_8b"], **changes)
    read = model_of(json.loads(config_text(model)))
    assert replace(read, name=model.name) == model


@pytest.mark.parametrize("engine", ["deepspeed", "lightning", "deepspeed entrypoint=train.py"])
@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("deepseek_tiny", "latent_attention"),
        ("gpt_oss_tiny", "attention_sinks"),
        ("qwen3_next_tiny", "gated_delta"),
        ("nemotron_h_tiny", "mamba"),
    ],
)
def test_engines_refuse_by_name_what_they_cannot_build(engine, name, field, configure, tmp_path):
    done = configure(f"model={name} gpu=cpu gpus=2 engine={engine} out=job")
    assert done.code and f"model.{field}" in done.err
    assert not (tmp_path / "job").exists()


def build(model, folder, device):
    import torch
    import transformers

    (folder / "config.json").write_text(config_text(model))
    config = transformers.AutoConfig.from_pretrained(folder)
    auto = {
        "decoder": transformers.AutoModelForCausalLM,
        "encoder": transformers.AutoModelForMaskedLM,
        "encoder_decoder": transformers.AutoModelForSeq2SeqLM,
    }[model.architecture]
    with torch.device(device):
        real = (transformers.AutoModelForPreTraining if model.sentence_head else auto).from_config(
            config
        )
    assert [type(real).__name__] == config.architectures
    return real


def expected_parameters(model):
    named = {
        "an output layer tied to the embeddings": -model.vocab * model.hidden,
        "a position table of the decoder's own": model.max_positions * model.hidden,
        "a closing norm on each stack": 4 * model.hidden,
        "an output layer without a bias": -model.vocab,
        "model.token_types=1 for 0": model.hidden,
    }
    said = "; ".join(model_support(model).substitutions)
    return parameters(model) + sum(count for words, count in named.items() if words in said)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPRESSIBLE)
def test_transformers_builds_a_preset_with_our_count(name, tmp_path):
    model = PRESETS[name]
    real = build(model, tmp_path, "meta")
    assert real.num_parameters() == expected_parameters(model)
    for key, value in real.config.to_dict().items():
        assert not key.endswith("token_id") or value is None or value < model.vocab

    # transformers keeps a misspelled key without a word, and uses its default.
    declared = {field.name for field in dataclasses.fields(real.config)} | {"model_type"}
    read_anyway = {"head_dim", "rope_theta", "rope_scaling", "partial_rotary_factor"}
    read_anyway |= {"tie_word_embeddings", "decoder_start_token_id", "bos_token_id"}
    ours = {"max_position_embeddings", "initializer_range"} if model.decoder_layers else set()
    assert set(json.loads(config_text(model))) <= declared | read_anyway | ours
    if name not in BLENDERBOTS:
        real.config.save_pretrained(tmp_path)
        read = read_huggingface(str(tmp_path)).preset.model
        assert replace(read, name=name, family=model.family) == model


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"model_type": "t5"},
        {"model_type": "t5", "tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"},
        {"model_type": "t5", "is_gated_act": True, "dense_act_fn": "silu"},
        {"model_type": "mt5", "tie_word_embeddings": False},
    ],
)
def test_a_t5_means_the_same_from_either_transformers_and_as_we_write_it(keys, tmp_path):
    import torch
    import transformers

    shape = {"num_layers": 2, "d_model": 32, "num_heads": 4, "d_kv": 8, "d_ff": 48}
    file = tmp_path / "config.json"
    file.write_text(json.dumps({**keys, **shape, "transformers_version": "4.57.6"}))
    model = read_huggingface(str(file)).preset.model
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    config.save_pretrained(tmp_path)
    assert json.loads(file.read_text())["tie_word_embeddings"]
    assert read_huggingface(str(file)).preset.model == model

    theirs = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    ours = build(model, tmp_path, "cpu").eval()
    ours.load_state_dict(theirs.state_dict())
    tokens = torch.arange(8)[None]
    logits = [x(input_ids=tokens, decoder_input_ids=tokens).logits for x in (ours, theirs)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


VARIATIONS = {
    "kv_heads": [1, 2, 4],
    "head_dim": [8, 16],
    "hidden": [30],
    "tied": [True, False],
    "activation": ["gelu", "gelu_tanh", "relu", "relu2", "silu"],
    "gated": [True, False],
    "qk_norm": [True],
    "qkv_bias": [True, False],
    "ffn_bias": [True, False],
    "rope_fraction": [0.5],
    "rope_scaling": [RopeScaling(kind=kind, factor=2) for kind in ("linear", "yarn", "dynamic")],
    "sliding_window": [None, 4],
    "full_attention_every": [1, 2, 5],
    "attention_scale": [1.0, 0.3],
    "dropout": [0.2],
}
SMALL = {"layers": 2, "hidden": 32, "heads": 4, "head_dim": 8, "ffn": 48, "vocab": 99}


def small_models():
    bases = [PRESETS[name] for name in TYPES]
    bases += [
        replace(PRESETS["gemma2_2b"], qk_norm=True, rope_theta_in_window=100.0),
        replace(PRESETS["mixtral_tiny"], shared_expert_ffn=24, shared_expert_gate=True),
        replace(PRESETS["bert_tiny"], sentence_head=False, token_types=0),
    ]
    rng = random.Random(5)
    for base in bases:
        kv_heads = 4 if base.kv_heads == base.heads else min(base.kv_heads, 2)
        small = replace(base, **SMALL, kv_heads=kv_heads, max_positions=16)
        small = replace(small, decoder_layers=min(base.decoder_layers, 1))
        yield small
        for _ in range(8):
            yield replace(
                small, **{k: rng.choice(VARIATIONS[k]) for k in rng.sample([*VARIATIONS], 2)}
            )


@pytest.mark.slow
def test_whatever_has_no_obstacle_trains_with_the_weights_that_we_count(tmp_path):
    import torch

    models = [model for model in small_models() if not model_support(model).obstacles]
    assert len(models) > 80
    tokens = torch.arange(83, 99)[None]
    for model in models:
        real = build(model, tmp_path, "cpu")
        assert real.num_parameters() == expected_parameters(model), model
        order = {"next_sentence_label": torch.tensor([0])} if model.sentence_head else {}
        loss = real(input_ids=tokens, labels=tokens, **order).loss
        loss.backward()
        assert loss.isfinite(), model
