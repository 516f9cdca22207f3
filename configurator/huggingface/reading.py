"""A Hugging Face config.json as a model, read as transformers reads it, without transformers."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from configurator.errors import InputError, shown
from configurator.fields import checked, checked_as, field_types
from configurator.files.reading import read_json, user_path
from configurator.huggingface.model_types import (
    ACTIVATIONS,
    MODEL_TYPES,
    PLAIN_FIELDS,
    SPELLINGS,
    ModelType,
)
from configurator.recipes.catalog import FAMILIES
from configurator.recipes.family import Preset
from configurator.recipes.schema import Model
from configurator.recipes.yarn import YARN_FIELDS, yarn_attention_factor
from configurator.sizing.shape import Sized, band_lr

Config = Mapping[str, Any]

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.txt", "vocab.json")


def read_huggingface(given_path: str) -> Sized:
    """`given_path` is a config.json or its folder."""
    path = user_path(given_path)
    if path.is_dir():
        path /= "config.json"
    config = read_json(path)
    name = _name_of(path.absolute())
    try:
        (model, training), notes = _convert(config, name or "model")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (TypeError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{path}: a value has the wrong type or size: {shown(error)}.") from None
    has_tokenizer = any((path.parent / file).is_file() for file in _TOKENIZER_FILES)
    training = replace(training, tokenizer=_folder(given_path) if has_tokenizer else None)
    return Sized(Preset(model, training), notes)


def _folder(given_path: str) -> str:
    return str(Path(given_path) if user_path(given_path).is_dir() else Path(given_path).parent)


def weights_folder(given_path: str) -> str | None:
    """The model's folder, if it holds weights. Those beside another JSON file are not its own."""
    path = user_path(given_path)
    is_own = path.is_dir() or path.name == "config.json"
    folder = _folder(given_path)
    return folder if is_own and any(user_path(folder).glob("*.safetensors")) else None


def _name_of(path: Path) -> str:
    if path.name != "config.json":
        return path.stem
    cached = re.search(r"models--[^/]+?--([^/]+)/snapshots/[^/]+$", path.parent.as_posix())
    return cached[1] if cached else path.parent.name  # the hub's cache names folders by commit


def model_of(config: Config) -> Model:
    return _convert(config, "model").preset.model


def _convert(whole: Config, name: str) -> Sized:
    config = whole.get("text_config") or whole
    type_name = config.get("model_type", whole.get("model_type"))
    _refuse_what_is_not_modelled(config, type_name)
    model_type = MODEL_TYPES[type_name]
    keys = _with_defaults(config, model_type)
    if whole.get("tie_word_embeddings") and "tie_word_embeddings" not in config:
        keys["tie_word_embeddings"] = True
    tying_is_lost = type_name == "mt5" and _is_from_transformers_5(whole)
    if tying_is_lost:
        keys["tie_word_embeddings"] = False
    if type_name == "t5" and "scale_decoder_outputs" in config:
        # transformers 5 calls every T5 tied, and moves what that key used to say to this one.
        scaled = config["scale_decoder_outputs"]
        keys["tie_word_embeddings"] = checked_as("scale_decoder_outputs", scaled, bool)
    fields = {**_rope_scaling(config, keys), **_plain_fields(keys)}
    fields |= {**_block(config, keys), **_window(config, keys, fields), **model_type.block}
    if fields.get("architecture") == "encoder":
        fields["sentence_head"] = "maskedlm" not in str(config.get("architectures")).lower()
    family = FAMILIES[model_type.family]
    model = Model(name=name, family=family.name, **fields)

    training = family.preset(family.template).training
    seq = min(training.seq, model.max_positions)
    training = replace(
        training,
        seq=seq,
        decoder_seq=training.decoder_seq and min(training.decoder_seq, seq),
        lr=band_lr(family, model),
        expert_balance_loss=keys.get("router_aux_loss_coef", training.expert_balance_loss),
    )
    notes = {
        "Only the language model is planned, not the vision or audio parts.": config is not whole
        or "vision_config" in whole,
        "quantization_config is left out: training is planned unquantized.": "quantization_config"
        in whole,
        "The router's jitter noise is left out.": config.get("router_jitter_noise"),
        "transformers 5 calls every mT5 tied. This one is planned untied, as Google's are; "
        "model.tied=true changes that.": tying_is_lost and config.get("tie_word_embeddings"),
    }
    return Sized(Preset(model, training), tuple(note for note, due in notes.items() if due))


def _is_from_transformers_5(config: Config) -> bool:
    """Whether transformers 5 or a later one wrote the file."""
    major = re.match(r"\d{1,3}", str(config.get("transformers_version")))
    return major is not None and int(major[0]) >= 5


def _refuse_what_is_not_modelled(config: Config, type_name: object) -> None:
    if not isinstance(type_name, str):
        raise InputError("has no model_type, so it is not a Hugging Face model configuration.")
    words = " ".join([type_name, *config]).lower()
    features = {
        "latent attention (MLA)": "kv_lora_rank" in config,
        "Mamba (state-space) layers": "mamba" in words or "ssm_" in words,
        "dense layers among its expert layers": config.get("mlp_only_layers")
        or config.get("decoder_sparse_step", 1) != 1,
        "cross attention in a single stack": config.get("add_cross_attention"),
        "attention scaled by layer number": config.get("scale_attn_by_inverse_layer_idx"),
        "bidirectional attention in a decoder": config.get("use_bidirectional_attention"),
        "BERT as a decoder": type_name == "bert" and config.get("is_decoder"),
        "BERT with relative positions": type_name == "bert"
        and config.get("position_embedding_type", "absolute") != "absolute",
    }
    for kind in config.get("layer_types") or ():
        features[f"{shown(kind)} layers"] = kind not in ("full_attention", "sliding_attention")
    for feature, present in features.items():
        if present:
            raise InputError(f"{shown(type_name)} here uses {feature}, which is not modelled.")
    if type_name not in MODEL_TYPES:
        known = ", ".join(name for name in MODEL_TYPES if not name.endswith("_text"))
        raise InputError(f"model_type {shown(type_name)} is not modelled. These are: {known}.")


def _with_defaults(config: Config, model_type: ModelType) -> dict[str, Any]:
    keys = {}
    for key, default in model_type.defaults.items():
        spellings = [x for x in (key, *SPELLINGS.get(key, ())) if x not in model_type.unread]
        keys[key] = next((config[name] for name in spellings if name in config), default)
    return keys


def _plain_fields(keys: Config) -> dict[str, Any]:
    types = field_types(Model)
    optional = ("num_key_value_heads", "head_dim", "intermediate_size", "num_decoder_layers")
    fields: dict[str, Any] = {}
    for key, field in PLAIN_FIELDS.items():
        section, _, name = field.rpartition(".")
        if key in keys and section:
            fields.setdefault(section, {})[name] = keys[key]
        elif key in keys and not (keys[key] is None and key in optional):
            fields[name] = checked(key, keys[key], types[name])
    fields.setdefault("kv_heads", 1 if keys.get("multi_query") else fields["heads"])
    fields.setdefault("head_dim", fields["hidden"] // fields["heads"])
    fields.setdefault("ffn", 4 * fields["hidden"])
    if "num_decoder_layers" in keys:
        fields.setdefault("decoder_layers", fields["layers"])
    if fields["attention_dropout"] == fields.get("dropout", 0):
        fields["attention_dropout"] = None
    return fields


def _block(config: Config, keys: Config) -> dict[str, Any]:
    block: dict[str, Any] = {}
    activation = keys.get("hidden_act")
    if "feed_forward_proj" in keys:
        spelled = keys["feed_forward_proj"]
        activation = "gelu_new" if spelled == "gated-gelu" else spelled.removeprefix("gated-")
        # transformers derives these two from that key, and then lets the file's own values win.
        block["gated"] = config.get("is_gated_act", spelled.startswith("gated-"))
        activation = config.get("dense_act_fn", activation)
    if activation not in ACTIVATIONS:
        raise InputError(f"the activation {shown(activation)} is not modelled.")
    block["activation"] = ACTIVATIONS[activation]
    if keys.get("attention_bias") or keys.get("use_bias"):
        block |= {"qkv_bias": True, "attention_out_bias": True}
    if keys.get("use_bias"):
        block["ffn_bias"] = True
    if "query_pre_attn_scalar" in keys:
        block["attention_scale"] = keys["query_pre_attn_scalar"] ** -0.5
    if not keys.get("scale_attn_weights", True):
        block["attention_scale"] = 1.0
    return block


def _rope_scaling(config: Config, keys: dict[str, Any]) -> dict[str, Any]:
    """Return the scaling, and move what transformers 5 nests in `rope_parameters` into `keys`."""
    if "rope_theta" not in keys:
        return {}
    rope: Any = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if "sliding_attention" in rope and "rope_local_base_freq" in keys:
        keys["rope_local_base_freq"] = rope["sliding_attention"].get("rope_theta", 1e4)
    rope = rope.get("full_attention", rope)
    keys |= {k: rope[k] for k in ("rope_theta", "partial_rotary_factor") if k in rope and k in keys}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind in ("default", "mrope"):  # on text alone, multimodal RoPE is plain RoPE
        return {}
    if kind == "llama3" and (rope.get("low_freq_factor"), rope.get("high_freq_factor")) != (1, 4):
        raise InputError("llama3 RoPE scaling is modelled with frequency factors 1 and 4 only.")
    name = "original_max_position_embeddings"
    original = rope.get(name, config.get(name))
    factor = rope.get("factor") or keys["max_position_embeddings"] / original
    scaling = {"kind": kind, "factor": factor, "original_positions": original}
    return {"rope_scaling": scaling | (_yarn_fields(rope, factor) if kind == "yarn" else {})}


def _yarn_fields(rope: dict[str, Any], factor: float) -> dict[str, Any]:
    fields = {x: rope[x] for x in YARN_FIELDS if rope.get(x) is not None}
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        of_scales = yarn_attention_factor(factor, rope["mscale"], rope["mscale_all_dim"])
        fields.setdefault("attention_factor", of_scales)
    return fields


def _window(config: Config, keys: Config, fields: Config) -> dict[str, Any]:
    if not (keys.get("sliding_window") and keys.get("use_sliding_window", True)):
        return {}
    numbers = range(1, fields["layers"] + 1)
    if config.get("layer_types"):
        full = [kind != "sliding_attention" for kind in config["layer_types"]]
    elif "sliding_window_pattern" in keys:
        full = [number % keys["sliding_window_pattern"] == 0 for number in numbers]
    elif "shared_expert_intermediate_size" in keys:  # Qwen2 MoE alternates, up to a depth
        full = [n % 2 == 0 or n > config.get("max_window_layers", 28) for n in numbers]
    else:
        full = [number <= keys.get("max_window_layers", 0) for number in numbers]
    if all(full):
        return {}
    period = full.index(True) + 1 if any(full) else None
    if period and full != [number % period == 0 for number in numbers]:
        raise InputError("an irregular mix of sliding-window and full attention is not modelled.")
    return {"sliding_window": keys["sliding_window"], "full_attention_every": period}
