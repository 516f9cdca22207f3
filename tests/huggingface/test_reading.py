import json
import random

import pytest

from configurator import InputError
from configurator.huggingface.model_types import MODEL_TYPES
from configurator.huggingface.reading import has_interleaved_rope, read_huggingface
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
DEEPSEEK_V2 = {"model_type": "deepseek_v2", "num_experts_per_tok": 6}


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


def test_numbers_may_be_text_or_have_a_point(read):
    clean = {"model_type": "qwen3_moe", "num_hidden_layers": 48, "decoder_sparse_step": 1}
    typed = {**clean, "num_hidden_layers": 48.0, "decoder_sparse_step": "1", "rms_norm_eps": "1e-6"}
    assert read(typed) == read(clean)
    assert read({**LLAMA3, "head_dim": "96"}).preset.model.head_dim == 96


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


@pytest.mark.parametrize(
    ("config", "fields"),
    [
        ({"model_type": "qwen2_moe", "mlp_only_layers": [0]}, {"dense_layers": 1}),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 2}, {"ffn_pattern": "DE"}),
        ({"model_type": "qwen3_moe"}, {"family": "qwen", "ffn_pattern": None}),
        ({"model_type": "deepseek_v3", "num_hidden_layers": 3}, {"experts": 0, "ffn": 18432}),
        (
            {"model_type": "qwen2", "use_sliding_window": True},
            {"attention_pattern": "F" * 28 + "L" * 4, "sliding_window": 4096},
        ),
        ({"model_type": "kimi_k2", "num_nextn_predict_layers": 0}, {"mtp_layers": 0}),
        ({"model_type": "deepseek_v3"}, {"mtp_layers": 1}),
        ({"model_type": "qwen3_5_text", "mtp_num_hidden_layers": 1}, {"mtp_layers": 1}),
        (
            {"model_type": "nemotron_h", "num_nextn_predict_layers": 1, "moe_latent_size": 64}
            | {"hybrid_override_pattern": "M*M*", "mtp_hybrid_override_pattern": "ME"},
            {"layers": 4, "hybrid_pattern": "M*", "mtp_pattern": "ME", "expert_latent": 64},
        ),
        ({"model_type": "nemotron_h", "time_step_limit": [0.0, 1e308]}, {"hybrid_pattern": "ME*-"}),
        ({"model_type": "minimax_m2", "rotary_dim": 64}, {"rope_fraction": 0.5}),
        ({"model_type": "llama4", "attn_temperature_tuning": 4}, {"rope_pattern": "RRRN"}),
        ({"model_type": "olmo3"}, {"rope_theta_in_window": None, "full_attention_every": 4}),
        ({"model_type": "granite", "logits_scaling": 8}, {"logit_scale": 0.125}),
    ],
)
def test_keys_become_the_fewest_fields(read, config, fields):
    model = read(config).preset.model
    assert {name: getattr(model, name) for name in fields} == fields


@pytest.mark.parametrize(
    ("config", "groups"),
    [
        ({"model_type": "deepseek_v3"}, (8, 4, None)),
        ({"model_type": "deepseek_v3", "topk_group": 2}, (8, 2, 2)),
        ({"model_type": "deepseek_v3", "topk_group": 8}, (1, 1, None)),
        ({**DEEPSEEK_V2, "n_group": 8, "topk_group": 3}, (1, 1, None)),
        (
            {**DEEPSEEK_V2, "n_group": 8, "topk_group": 3, "topk_method": "group_limited_greedy"},
            (8, 3, 1),
        ),
    ],
)
def test_groups_of_experts(read, config, groups):
    router = read(config).preset.model.router
    assert (router.groups, router.top_groups, router.best_per_group) == groups


@pytest.mark.parametrize(
    "whole",
    [
        {"model_type": "internvl_chat", "llm_config": LLAMA3},
        {"model_type": "multi_modality", "language_config": LLAMA3},
        {"model_type": "omni", "thinker_config": {"text_config": LLAMA3}},
        {"model_type": "llava", "text_config": {**LLAMA3, "model_type": None}},
    ],
)
def test_other_nestings_hold_the_model_too(read, whole):
    assert read(whole).preset == read(LLAMA3).preset


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({**DEEPSEEK_V2, "moe_layer_freq": 2}, "transformers ignores moe_layer_freq=2"),
        ({"model_type": "nemotron_h", "tie_word_embeddings": True}, "ignores tie_word_embeddings"),
        ({"model_type": "olmo3", "rope_parameters": {"rope_theta": 9.0}}, "ignores rope_param"),
        ({"model_type": "glm4_moe"}, "model.mtp_layers=0"),
        ({"model_type": "glm4_moe_lite"}, "transformers gives them 1e-06"),
        ({"model_type": "mistral3", "text_config": LLAMA3}, "model.tied=true"),
    ],
)
def test_a_note_says_where_the_plan_may_not_be_what_was_meant(read, config, words):
    assert words in read(config).notes[-1]


def test_interleaved_rope_is_known():
    assert has_interleaved_rope({"model_type": "ernie4_5", "rope_interleave": False})
    assert not has_interleaved_rope({"model_type": "deepseek_v3", "rope_interleave": False})
    assert not has_interleaved_rope({**LLAMA3, "rope_interleave": True})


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
        ({"model_type": "minicpm3", "kv_lora_rank": 512}, "minicpm3, with latent attention"),
        ({"model_type": "deepseek_v4"}, "deepseek_v4 is not modelled"),
        ({"model_type": "kimi_linear", "linear_attn_config": {}}, "kimi_linear, with linear"),
        ({"model_type": "llava", "text_config": {"model_type": "cohere"}}, "cohere is not"),
        ({"model_type": "mistral3"}, "no text_config"),
        ({"model_type": "deepseek_v3", "attention_bias": True}, "biases in latent attention"),
        ({"model_type": "deepseek_v3", "n_routed_experts": "many"}, "n_routed_experts"),
        ({"model_type": "deepseek_v3", "kv_lora_rank": 0}, "kv_lora_rank"),
        ({"model_type": "deepseek_v3", "n_group": 7}, "groups=7 must divide"),
        ({**DEEPSEEK_V2, "topk_method": "noaux_tc"}, "noaux_tc"),
        ({**DEEPSEEK_V2, "mlp_bias": True}, "not in the routed experts"),
        ({"model_type": "ernie4_5_moe", "use_bias": True}, "use_bias"),
        ({**DEEPSEEK_V2, "use_mla": False}, "use_mla"),
        ({"model_type": "glm_moe_dsa", "index_topk_pattern": "FS"}, "each of the 78 layers"),
        ({"model_type": "glm_moe_dsa", "indexer_types": ["shared"] * 78}, "start with F"),
        ({"model_type": "glm4_moe_lite", "mlp_layer_types": ["dense"]}, "1 entries, but .* 47"),
        ({"model_type": "gpt_oss", "swiglu_alpha": 1.0}, "swiglu_alpha"),
        ({"model_type": "gpt_oss", "per_layer_config": {"0": {}}}, "per_layer_config"),
        ({"model_type": "qwen3_next", "full_attention_interval": 0}, "full_attention_interval"),
        ({"model_type": "qwen3_next", "hidden_act": "relu"}, "hidden_act is not silu"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "MX"}, "hybrid_override_pattern"),
        ({"model_type": "nemotron_h", "use_bias": True}, "Mamba's projections"),
        ({"model_type": "nemotron_h", "mamba_conv_bias": False}, "its convolution"),
        ({"model_type": "nemotron_h", "time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": "0,1"}, "mlp_only_layers"),
        ({"model_type": "olmoe", "head_dim": 64}, "as wide as the queries"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, "2 entries"),
        (
            {"model_type": "olmo3", "rope_parameters": {"sliding_attention": {"type": "yarn"}}},
            "scaling in the sliding-window layers",
        ),
        ({"model_type": "mamba2"}, "Mamba"),
        ({"model_type": "jamba", "mamba_d_state": 16}, "Mamba"),
        ({"model_type": "falcon"}, "falcon is not modelled"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "cross attention"),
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


# The types whose keys have other names, and some of those that test_model_types.py varies more.
TEXT_TYPES = [
    *("gpt2", "gpt_bigcode", "starcoder2", "llama", "phi3", "mistral", "mixtral", "qwen2", "qwen3"),
    *("qwen2_moe", "qwen3_moe", "gemma", "gemma2", "gemma3_text", "nemotron", "bert", "t5", "mt5"),
]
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


@pytest.mark.parametrize("type_name", MODEL_TYPES)
def test_a_bad_value_of_any_key_is_an_input_error(read, type_name):
    model_type, rng, refused = MODEL_TYPES[type_name], random.Random(type_name), 0
    values = [None, -1, 0, 1.5, 10**400, float("nan"), "x", [], [[]], {}, {"a": 1}, True]
    for key in model_type.defaults:
        for name in model_type.spellings_of(key)[:1]:
            try:
                read({"model_type": type_name, "num_experts_per_tok": 2, name: rng.choice(values)})
            except InputError:
                refused += 1
    assert refused > 5
