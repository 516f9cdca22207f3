"""A model as a Hugging Face config.json, for engines whose scripts build it with transformers.

Each model type is given as much of the model as it has keys for. Our own reader then says what that
file describes, and the type that comes nearest is kept.
"""

import functools
import json
import math
from typing import Any, NamedTuple

from configurator.errors import InputError, shown
from configurator.fields import field_types, rare_fields, value_at
from configurator.huggingface.classes import CLASSES
from configurator.huggingface.keys import PLAIN_FIELDS, SPELLINGS, Config
from configurator.huggingface.model_types import MODEL_TYPES
from configurator.huggingface.reading import model_of
from configurator.huggingface.rope import scaling_keys
from configurator.recipes.schema import Model

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# The types that the example scripts train.
_TARGETS = (
    *("gpt2", "gpt_bigcode", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen2_moe"),
    *("qwen3_moe", "gemma", "gemma2", "gemma3_text", "starcoder2", "nemotron", "phi3"),
    *("bert", "t5", "mt5"),
)
_EMBEDDING_DROPOUT = {"resid_pdrop": "embd_pdrop", "residual_dropout": "embedding_dropout"}
_ACTIVATION_NAMES = {"gelu_tanh": "gelu_pytorch_tanh"}

# Model fields that no weight's shape depends on, but for a row or two of token types.
_SUBSTITUTABLE = {
    *("activation", "norm_eps", "zero_centered_norm", "scaled_embeddings", "init_std"),
    *("rope_theta", "rope_theta_in_window", "rope_fraction", "rope_scaling"),
    *("sliding_window", "full_attention_every", "attention_scale", "attention_softcap"),
    *("logit_softcap", "normalize_top_k", "dropout", "attention_dropout", "token_types"),
}

# Megatron's T5 has learned positions, LayerNorm and biases, which transformers' T5 lacks.
# Blenderbot has the same layers.
_BLENDERBOT_BLOCK: dict[str, Any] = {
    **MODEL_TYPES["gpt2"].block,
    **dict.fromkeys(("gated", "qk_norm", "zero_centered_norm", "sentence_head"), False),
    **dict.fromkeys(("sliding_window", "attention_scale", "attention_softcap", "logit_softcap")),
    "norm_placement": "before",
    "norm_eps": 1e-5,
    "token_types": 0,
}


class _Export(NamedTuple):
    config: dict[str, Any]
    needs: list[str]  # changes to the model's weights, without which this type cannot build it
    substitutions: list[str]


class ModelSupport(NamedTuple):
    substitutions: tuple[str, ...] = ()  # differences that keep the shape of every weight
    obstacles: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def config_text(model: Model) -> str:
    """Return the model's config.json, or refuse a model that transformers cannot build."""
    if obstacles := model_support(model).obstacles:
        raise InputError(f"{obstacles[0]}.")
    return json.dumps(_nearest(model).config, indent=2, sort_keys=True) + "\n"


def model_support(model: Model) -> ModelSupport:
    """Return how the nearest model of transformers differs from this one."""
    if features := unwritten_features(model):
        return ModelSupport((), (f"no config.json is written for {features}",))
    config, needs, substitutions = _nearest(model)
    if needs:
        nearest = f"the nearest, {config['model_type']}, needs {', '.join(needs)}"
        return ModelSupport((), (f"transformers has no model with these weights; {nearest}",))
    warning = "transformers soft-caps attention scores only with eager or flash attention."
    return ModelSupport(tuple(substitutions), (), (warning,) if model.attention_softcap else ())


def unwritten_features(model: Model) -> str:
    """Return the model's `rarely_set` fields, which no type written here can express."""
    return ", ".join(f"model.{name}" for name in rare_fields(model))


@functools.lru_cache(maxsize=16)  # every candidate of a plan asks
def _nearest(model: Model) -> _Export:
    exports = [_export(model, name) for name in _TARGETS if _is_same_kind(model, name)]
    if model.decoder_layers:
        exports.append(_blenderbot(model))
    return min(exports, key=lambda export: (len(export.needs), len(export.substitutions)))


def _is_same_kind(model: Model, type_name: str) -> bool:
    _, block, keys, *_ = MODEL_TYPES[type_name]
    return (
        block.get("architecture", "decoder") == model.architecture
        and ("num_local_experts" in keys) == bool(model.experts)
        and (model.shared_expert_ffn > 0 or "shared_expert_intermediate_size" not in keys)
        and type_name != ("mt5" if model.tied else "t5")  # they differ in scaling tied outputs
    )


def _export(model: Model, type_name: str) -> _Export:
    config = _config(model, type_name)
    needs, substitutions = _differences(model, model_of(config))
    if CLASSES[type_name].heads_divide_hidden and model.hidden % model.heads:
        needs.append("heads that divide model.hidden")
    if type_name == "bert" and not model.tied:  # untied, it keeps a second, unused output bias
        needs.append("model.tied=true")
    if model.decoder_layers:
        substitutions.append(f"T5's own initial weights for model.init_std={model.init_std:g}")
    if type_name == "mt5":
        substitutions.append("an output layer tied to the embeddings, as transformers 5 builds it")
    return _Export(config, needs, substitutions)


def _config(model: Model, type_name: str) -> dict[str, Any]:
    target, model_type = CLASSES[type_name], MODEL_TYPES[type_name]
    config: dict[str, Any] = {}
    for key, value in common_values(model).items():
        if key in model_type.defaults:
            spellings = [name for name in SPELLINGS.get(key, ()) if name in target.spellings]
            config.setdefault(spellings[0] if spellings else key, value)
    if "activation" in model_type.block:
        del config["hidden_act"]
    if "moe_intermediate_size" in config:
        config["intermediate_size"] = model.ffn
    config |= implied_keys(model, config)
    if target.has_layer_types:
        config["layer_types"] = _layer_types(model)
        config["sliding_window"] = model.sliding_window or model.max_positions  # never null
    scaling = model.rope_scaling if "rope_theta" in config and target.scales_rope else None
    if scaling and scaling.kind != "longrope":
        config["rope_scaling"] = scaling_keys(scaling, model.max_positions)
    is_masked_lm = type_name == "bert" and not model.sentence_head
    architecture = "BertForMaskedLM" if is_masked_lm else target.architecture
    return {**config, **token_ids(model), "model_type": type_name, "architectures": [architecture]}


def implied_keys(model: Model, config: Config) -> dict[str, Any]:
    """Return the keys that our reader passes over, and that transformers needs beside these."""
    keys = {alias: config[key] for key, alias in _EMBEDDING_DROPOUT.items() if key in config}
    widths = model.expert_latent or model.hidden, model.active_ffn
    if model.experts and any(width % 8 for width in widths):
        keys["experts_implementation"] = "eager"  # grouped GEMMs need rows of 16 bytes
    return keys


def common_values(model: Model) -> dict[str, Any]:
    """Return a value for each key of a plain transformer, in the reader's spelling."""
    activation = _ACTIVATION_NAMES.get(model.activation, model.activation)
    gated = "gated-gelu" if model.activation.startswith("gelu") else f"gated-{activation}"
    scale = model.score_scale
    return {
        **{key: value_at(model, field) for key, field in PLAIN_FIELDS.items() if "." not in field},
        "intermediate_size": model.active_ffn,
        "moe_intermediate_size": model.active_ffn,
        "attention_dropout": model.score_dropout,
        "rope_local_base_freq": model.rope_theta_in_window or model.rope_theta,
        "type_vocab_size": max(model.token_types, 1),  # BERT always looks up type 0
        "hidden_act": activation,
        "feed_forward_proj": gated if model.gated else activation,
        "attention_bias": model.attention_out_bias,
        "use_bias": model.ffn_bias,
        "multi_query": model.kv_heads < model.heads,
        "scale_attn_weights": scale != 1,
        "query_pre_attn_scalar": max(round(scale**-2), 1),
        "sliding_window": model.sliding_window,
        "use_sliding_window": model.sliding_window is not None,
    }


def _layer_types(model: Model) -> list[str]:
    period = (model.full_attention_every or model.layers + 1) if model.sliding_window else 1
    numbers = range(1, model.layers + 1)
    return ["sliding_attention" if number % period else "full_attention" for number in numbers]


def ids_in(config: Config) -> dict[str, Any]:
    """Return the token ids that a config sets."""
    return {key: config[key] for key in TOKEN_IDS if config.get(key) is not None}


def token_ids(model: Model) -> dict[str, int | None]:
    """Return null token ids, since a type's default ids may lie beyond the vocabulary."""
    ids: dict[str, int | None] = dict.fromkeys(TOKEN_IDS)
    if model.decoder_layers:  # labels are shifted into the decoder's input with these
        ids |= {"pad_token_id": 0, "decoder_start_token_id": 0}
    return ids


def _blenderbot(model: Model) -> _Export:
    stacks = {"encoder": model.layers, "decoder": model.decoder_layers}
    config = {
        **{f"{stack}_layers": layers for stack, layers in stacks.items()},
        **{f"{stack}_attention_heads": model.heads for stack in stacks},
        **{f"{stack}_ffn_dim": model.ffn for stack in stacks},
        **token_ids(model),
        "model_type": "blenderbot",
        "architectures": ["BlenderbotForConditionalGeneration"],
        "d_model": model.hidden,
        "vocab_size": model.vocab,
        "max_position_embeddings": model.max_positions,
        "tie_word_embeddings": True,
        "activation_function": common_values(model)["hidden_act"],
        "scale_embedding": model.scaled_embeddings,
        "dropout": model.dropout,
        "attention_dropout": model.score_dropout,
        "init_std": model.init_std,
        "forced_eos_token_id": None,
    }
    head_dim = model.head_dim if model.hidden % model.heads else model.hidden // model.heads
    shape = {"kv_heads": model.heads, "head_dim": head_dim, "tied": True}
    built = Model(**{**vars(model), **_BLENDERBOT_BLOCK, **shape})
    needs, substitutions = _differences(model, built)
    if model.hidden % model.heads:
        needs.append("heads that divide model.hidden")
    substitutions += ["a position table of the decoder's own", "a closing norm on each stack"]
    if model.output_bias:
        substitutions.append("an output layer without a bias")
    return _Export(config, needs, substitutions)


def _differences(model: Model, built: Model) -> tuple[list[str], list[str]]:
    """Return how `built` differs from `model`: in the shapes of weights, and otherwise."""
    wanted, got = _fields_to_preserve(model), _fields_to_preserve(built)
    needs, substitutions = [], []
    for field, value in got.items():
        if field not in wanted or are_equal(wanted[field], value):
            continue
        change = f"model.{field}={_spelled(value)}"
        if field in _SUBSTITUTABLE:
            substitutions.append(f"{change} for {_spelled(wanted[field])}")
        else:
            needs.append(change)
    return needs, substitutions


def _fields_to_preserve(model: Model) -> dict[str, Any]:
    """Return the fields that affect training this model, with defaults in place of None."""
    kinds = _layer_types(model)
    window = model.sliding_window if "sliding_attention" in kinds else None
    fields = {name: getattr(model, name) for name in field_types(Model)} | {
        "ffn": model.active_ffn,
        "attention_dropout": model.score_dropout,
        "attention_scale": model.score_scale,
        "rope_theta_in_window": model.rope_theta_in_window or model.rope_theta,
        "sliding_window": window,
        "full_attention_every": model.full_attention_every if len(set(kinds)) > 1 else None,
    }
    if model.rope_scaling:
        fields["rope_scaling"] = scaling_keys(model.rope_scaling, model.max_positions)
    idle = {
        ("name", "family", "padded_vocab", "expert_ffn"): True,
        ("rope_theta", "rope_fraction", "rope_scaling"): model.position != "rope",
        ("rope_theta_in_window",): model.position != "rope" or not window,
        ("relative_buckets", "relative_max_distance"): model.position != "relative",
        ("normalize_top_k",): not model.experts,
        ("shared_expert_gate",): not model.shared_expert_ffn,
    }
    unused = {name for names, is_idle in idle.items() if is_idle for name in names}
    return {name: value for name, value in fields.items() if name not in unused}


def are_equal(first: object, second: object) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6)  # as near as fp32 tells apart
    return first == second


def _spelled(value: object) -> str:
    if isinstance(value, dict):
        return f"{value['rope_type']} by {value['factor']:g}"
    return f"{value:g}" if isinstance(value, float) else shown(value)
