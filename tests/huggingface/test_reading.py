import json

import pytest

from configurator import InputError
from configurator.huggingface.model_types import MODEL_TYPES
from configurator.huggingface.reading import read_huggingface
from configurator.megatron.pairs import position_config
from configurator.recipes.catalog import find_model
from configurator.sizing.counts import parameters

LLAMA3 = {
    "model_type": "llama",
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


@pytest.fixture
def read(tmp_path):
    def read(config, encoding="utf-8"):
        (tmp_path / "config.json").write_text(json.dumps(config), encoding=encoding)
        return read_huggingface(str(tmp_path))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_gives_the_presets_count(read, encoding):
    model, training = read(LLAMA3, encoding).preset
    assert parameters(model) == parameters(find_model("llama3_8b").model)
    assert (training.seq, training.tokenizer) == (8192, None)


def test_head_size_need_not_be_hidden_over_heads(read):
    assert read({**LLAMA3, "head_dim": 96}).preset.model.head_dim == 96
    assert read({**LLAMA3, "head_dim": None}).preset.model.head_dim == 128


def test_a_nested_text_config_is_the_model(read):
    nested = read({"model_type": "llava", "text_config": LLAMA3, "vision_config": {}})
    assert nested.preset == read(LLAMA3).preset
    assert "Only the language model" in nested.notes[0]


def test_nested_and_flat_rope_settings_read_alike(read):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    flat = read({**LLAMA3, "rope_theta": 5e5, "rope_scaling": scaling}).preset.model
    nested = read({**LLAMA3, "rope_parameters": {"rope_theta": 5e5, **scaling}}).preset.model
    assert flat == nested
    assert (flat.rope_theta, flat.rope_scaling.kind, flat.rope_scaling.factor) == (5e5, "yarn", 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        {},
        {"beta_fast": 16, "beta_slow": 2, "truncate": False},
        {"attention_factor": 0.9},
        {"mscale": 1.0, "mscale_all_dim": 0.707},
    ],
)
def test_yarn_reaches_megatron_as_transformers_computes_it(read, more):
    from megatron.core.models.common.embeddings import yarn_rotary_pos_embedding as theirs
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 1024, **more}
    config = {**LLAMA3, "rope_theta": 5e5, "rope_scaling": yarn}
    model = read(config).preset.model
    ours = position_config(model, "0.21")
    frequencies, factor = ROPE_INIT_FUNCTIONS["yarn"](LlamaConfig(**config))
    assert factor == pytest.approx(
        theirs._yarn_get_concentration_factor(8.0, ours["yarn_mscale"], ours["yarn_mscale_all_dim"])
    )
    names = "beta_fast", "beta_slow", "original_max_position_embeddings"
    fast, slow, positions = (ours[f"yarn_{name}"] for name in names)
    rounds = ours["yarn_correction_range_round_to_int"]
    ends = theirs._yarn_find_correction_range(fast, slow, model.head_dim, 5e5, positions, rounds)
    slowed = theirs._yarn_linear_ramp_mask(*ends, model.head_dim // 2, device="cpu").tolist()
    expected = [5e5 ** (-2 * n / model.head_dim) * (1 - x + x / 8) for n, x in enumerate(slowed)]
    assert frequencies.tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("config", "window", "period"),
    [
        ({"model_type": "mistral"}, 4096, None),
        ({"model_type": "mistral", "sliding_window": None}, None, None),
        ({"model_type": "qwen2", "sliding_window": 1024}, None, None),
        ({"model_type": "gemma2"}, 4096, 2),
        ({"model_type": "gemma3_text", "sliding_window": 512}, 512, 6),
    ],
)
def test_windows(read, config, window, period):
    model = read(config).preset.model
    assert (model.sliding_window, model.full_attention_every) == (window, period)


def test_an_untied_t5_counts_its_output_layer(read):
    tied, untied = (read({"model_type": "t5", "tie_word_embeddings": x}) for x in (True, False))
    assert parameters(untied.preset.model) - parameters(tied.preset.model) == 32128 * 512


@pytest.mark.parametrize(
    ("config", "tied", "has_note"),
    [
        ({"model_type": "t5", "scale_decoder_outputs": False}, False, False),
        ({"model_type": "t5", "scale_decoder_outputs": True}, True, False),
        ({"model_type": "mt5", "transformers_version": "5.0.0.dev0"}, False, True),
        ({"model_type": "mt5", "transformers_version": "4.57.6"}, True, False),
    ],
)
def test_transformers_5_calls_every_t5_tied(read, config, tied, has_note):
    found = read({**config, "tie_word_embeddings": True})
    assert (found.preset.model.tied, bool(found.notes)) == (tied, has_note)


def test_a_tokenizer_beside_the_config_is_used(read, tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    assert read(LLAMA3).preset.training.tokenizer == str(tmp_path)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "deepseek_v3", "kv_lora_rank": 512}, "latent attention"),
        ({"model_type": "mamba2"}, "Mamba"),
        ({"model_type": "jamba", "mamba_d_state": 16}, "Mamba"),
        ({"model_type": "falcon"}, "falcon is not modelled"),
        ({"model_type": "qwen2_moe", "mlp_only_layers": [0]}, "dense layers"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "cross attention"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "irregular"),
        ({"hidden_size": 64}, "no model_type"),
        ({"model_type": "t5", "scale_decoder_outputs": "no"}, "scale_decoder_outputs"),
        ([], "config.json"),
        ({**LLAMA3, "hidden_act": "mish"}, "mish"),
        ({**LLAMA3, "hidden_size": 0}, "hidden_size"),
        ({**LLAMA3, "hidden_size": "wide"}, "hidden_size"),
        ({**LLAMA3, "num_hidden_layers": 1.5}, "num_hidden_layers"),
        ({**LLAMA3, "num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({**LLAMA3, "num_key_value_heads": 5}, "kv_heads"),
        ({**LLAMA3, "rope_scaling": "yarn"}, "wrong type"),
        ({**LLAMA3, "text_config": [1]}, "wrong type"),
        ({"model_type": "gemma2", "layer_types": ["linear_attention"] * 26}, "linear_attention"),
        ({"model_type": "gemma2", "query_pre_attn_scalar": -1}, "attention_scale"),
    ],
)
def test_refusals_name_the_cause(read, config, cause):
    with pytest.raises(InputError, match=cause):
        read(config)


TEXT_TYPES = [name for name in MODEL_TYPES if name != "gemma3" and "_vl" not in name]
SMALL = {"num_hidden_layers": 3, "hidden_size": 96, "num_attention_heads": 4, "vocab_size": 40000}
# Each type reads some of these keys and ignores the rest; we must ignore the same ones.
CHANGES = {
    "defaults": {},
    "small": {**SMALL, "num_key_value_heads": 2, "intermediate_size": 200},
    "unusual": {
        **SMALL,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "attention_bias": True,
        "mlp_bias": True,
        "use_bias": False,
        "multi_query": False,
    },
}


def real_count(config):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**config)
    builder = {
        "bert": transformers.AutoModelForPreTraining,
        "t5": transformers.AutoModelForSeq2SeqLM,
        "mt5": transformers.AutoModelForSeq2SeqLM,
    }.get(config.model_type, transformers.AutoModelForCausalLM)
    with torch.device("meta"):
        if config.model_type in TEXT_TYPES:
            weights = builder.from_config(config).parameters()
        else:
            model = transformers.AutoModelForImageTextToText.from_config(config)
            weights = {*model.model.language_model.parameters(), *model.lm_head.parameters()}
    return sum(weight.numel() for weight in weights), config


@pytest.mark.slow
@pytest.mark.parametrize("changes", CHANGES)
@pytest.mark.parametrize("model_type", TEXT_TYPES)
def test_counts_equal_those_of_transformers(read, model_type, changes):
    config = {"model_type": model_type, **CHANGES[changes]}
    if model_type in ("t5", "mt5") and "num_hidden_layers" in config:
        config["num_layers"] = config.pop("num_hidden_layers")  # only this one sets both stacks
    if model_type == "nemotron":
        config.setdefault("num_key_value_heads", 48)  # transformers cannot build its own default
    if model_type == "mt5":
        config["tie_word_embeddings"] = True  # transformers 5 ties it whatever the file says
    count, real = real_count(config)
    assert parameters(read(config).preset.model) == count
    if model_type == "mt5":  # so a file of its own cannot say, and stands for Google's untied one
        count += real.vocab_size * real.d_model
    assert parameters(read(json.loads(real.to_json_string())).preset.model) == count


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma3", "qwen2_vl", "qwen2_5_vl"])
def test_language_models_of_multimodal_types_equal_those_of_transformers(read, model_type):
    count, real = real_count({"model_type": model_type})
    assert parameters(read({"model_type": model_type}).preset.model) == count
    assert parameters(read(json.loads(real.to_json_string())).preset.model) == count
