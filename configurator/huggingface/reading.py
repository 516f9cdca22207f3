"""A Hugging Face config.json as a model, read as transformers reads it, without transformers."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from configurator.errors import InputError, shown
from configurator.fields import checked, checked_as, field_types
from configurator.files.reading import read_json, user_path
from configurator.huggingface.keys import ACTIVATIONS, PLAIN_FIELDS, Config, ModelType
from configurator.huggingface.layer_mix import with_layer_mix
from configurator.huggingface.model_types import (
    MODEL_TYPES,
    TextModel,
    is_from_transformers_5,
    is_tied_by_default,
    text_model_in,
)
from configurator.huggingface.refusals import refuse_unknown_type, refuse_variants
from configurator.huggingface.rope import (
    rope_fields,
    unread_rope_keys,
    with_rope_parameters,
)
from configurator.recipes.catalog import FAMILIES
from configurator.recipes.family import Family, Preset
from configurator.recipes.schema import Model, Training
from configurator.recipes.sections import Router
from configurator.sizing.shape import Sized, band_lr

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.txt", "vocab.json")
# Keys in which null stands for a value that the others give.
_DERIVED_IF_NULL = (
    *("num_key_value_heads", "head_dim", "intermediate_size", "num_decoder_layers"),
    *("partial_rotary_factor", "num_nextn_predict_layers"),
)
LATENT_NORM_EPS = 1e-6  # transformers' own, whatever the file says


def read_huggingface(given_path: str) -> Sized:
    """Read a model and its training defaults from a config.json or its folder."""
    path = user_path(given_path)
    if path.is_dir():
        path /= "config.json"
    config = read_json(path)
    name = _name_of(path.absolute())
    try:
        (model, training), notes = _convert(config, name or "model")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (TypeError, AttributeError, ArithmeticError, LookupError, ValueError) as error:
        raise InputError(f"{path}: a value has the wrong type or size: {shown(error)}.") from None
    has_tokenizer = any((path.parent / file).is_file() for file in _TOKENIZER_FILES)
    training = replace(training, tokenizer=_folder(given_path) if has_tokenizer else None)
    return Sized(Preset(model, training), notes)


def _folder(given_path: str) -> str:
    return str(Path(given_path) if user_path(given_path).is_dir() else Path(given_path).parent)


def weights_folder(given_path: str) -> str | None:
    """Return the folder of a config.json if it holds safetensors weights, or else None."""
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


def has_interleaved_rope(config: Config) -> bool:
    """Whether the weights rotate neighbouring channels together, rather than the two halves."""
    return bool(_keys_of(text_model_in(config)).get("rope_interleave"))


def _convert(whole: Config, name: str) -> Sized:
    text = text_model_in(whole)
    keys = _keys_of(text)
    model_type = MODEL_TYPES[text.type_name]
    fields = _fields(model_type, text.config, keys)
    refuse_variants(text.type_name, text.config, keys, fields)
    family = FAMILIES[model_type.family]
    model = Model(name=name, family=family.name, **fields)
    return Sized(Preset(model, _training(family, model, keys)), _notes(whole, text, keys, model))


def _keys_of(text: TextModel) -> Config:
    """Return the keys that the model's type reads, each under one name."""
    type_name, config, _ = text
    refuse_unknown_type(type_name, config)
    keys = MODEL_TYPES[type_name].keys_in(config)
    if _tying_is_lost(text):
        keys["tie_word_embeddings"] = False
    if type_name == "t5" and "scale_decoder_outputs" in config:
        # transformers 5 calls every T5 tied, and moves what that key used to say to this one.
        scaled = config["scale_decoder_outputs"]
        keys["tie_word_embeddings"] = checked_as("scale_decoder_outputs", scaled, bool)
    return with_rope_parameters(config, keys)


def _tying_is_lost(text: TextModel) -> bool:
    return text.type_name == "mt5" and is_from_transformers_5(text.config)


def _fields(model_type: ModelType, config: Config, keys: Config) -> dict[str, Any]:
    plain = _plain_fields(model_type, config, keys)
    fields = plain | _block(config, keys) | dict(model_type.block)
    if "latent_attention" in fields:  # whose head_dim, in a file, is the rotated part alone
        fields["head_dim"] = keys["qk_nope_head_dim"] + keys["qk_rope_head_dim"]
        fields["kv_heads"] = fields["heads"]
    if "router" in fields:
        router = vars(Router()) | plain.get("router", {}) | fields["router"]
        fields["router"] = router | _expert_groups(keys)
    if not fields.get("qk_norm"):
        fields.pop("qk_norm_kind", None)
    if fields.get("architecture") == "encoder":
        fields["sentence_head"] = "maskedlm" not in str(config.get("architectures")).lower()
    fields |= rope_fields(keys, fields["head_dim"])
    if (
        fields.get("rope_theta_in_window") == fields.get("rope_theta")
        and "rope_scaling" not in fields
    ):
        fields["rope_theta_in_window"] = None
    return with_layer_mix(keys, fields)


def _plain_fields(model_type: ModelType, config: Config, keys: Config) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, field in PLAIN_FIELDS.items():
        if key not in keys or (keys[key] is None and key in _DERIVED_IF_NULL):
            continue
        section, _, name = field.rpartition(".")
        owner = field_types(Model)[section].kind if section else Model
        spelled = model_type.name_in(config, key) or key
        values = fields.setdefault(section, {}) if section else fields
        values[name] = checked(spelled, keys[key], field_types(owner)[name])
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
    if "logits_scaling" in keys:
        block["logit_scale"] = 1 / keys["logits_scaling"]
    if "n_shared_experts" in keys:
        block["shared_expert_ffn"] = (keys["n_shared_experts"] or 0) * keys["moe_intermediate_size"]
    return block


def _expert_groups(keys: Config) -> dict[str, Any]:
    """Return the router's fields that keep a token's experts within a few groups."""
    groups, chosen, method = keys.get("n_group"), keys.get("topk_group"), keys.get("topk_method")
    if method == "greedy" or not groups or not chosen or chosen >= groups:
        return {}
    best = 1 if method else 2  # DeepSeek-V2 scores a group by one expert, and later models by two
    is_usual = best == keys["num_experts_per_tok"] // chosen
    return {"groups": groups, "top_groups": chosen, "best_per_group": None if is_usual else best}


def _training(family: Family, model: Model, keys: Config) -> Training:
    training = family.preset(family.template).training
    seq = min(training.seq, model.max_positions)
    return replace(
        training,
        seq=seq,
        decoder_seq=training.decoder_seq and min(training.decoder_seq, seq),
        lr=band_lr(family, model),
        expert_balance_loss=keys.get("router_aux_loss_coef", training.expert_balance_loss),
    )


def _notes(whole: Config, text: TextModel, keys: Config, model: Model) -> tuple[str, ...]:
    config = text.config
    ignored = MODEL_TYPES[text.type_name].ignored.items()
    unread = [f"{key}={shown(config[key])}" for key, x in ignored if config.get(key, x) != x]
    unread += unread_rope_keys(config, keys)
    notes = {
        "Only the language model is planned, not the vision or audio parts.": text.is_part,
        "quantization_config is left out: training is planned unquantized.": "quantization_config"
        in {*whole, *config},
        "The router's jitter noise is left out.": config.get("router_jitter_noise"),
        "transformers 5 calls every mT5 tied. This one is planned untied, as Google's are; "
        "model.tied=true changes that.": _tying_is_lost(text) and config.get("tie_word_embeddings"),
        "The embeddings are planned untied, as the language model's are. A new model of this type "
        "is tied in transformers 5; model.tied=true changes that.": is_tied_by_default(whole)
        and not model.tied,
        f"transformers ignores {', '.join(unread)} in this type, and so does the plan.": unread,
        "Multi-token prediction is planned as Megatron builds it; model.mtp_layers=0 leaves it "
        "out.": model.mtp_layers,
        f"The latents' norms have an epsilon of {model.norm_eps:g}, like the others; transformers "
        f"gives them {LATENT_NORM_EPS:g}.": model.latent_attention
        and model.norm_eps != LATENT_NORM_EPS,
    }
    return tuple(note for note, due in notes.items() if due)
