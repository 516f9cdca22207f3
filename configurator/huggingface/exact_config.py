"""The config.json of trained weights, which describes the model exactly or is refused.

Each candidate is read back by our own reader, which the tests hold to what transformers builds.
"""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from configurator.errors import InputError
from configurator.huggingface.classes import CLASSES, ModelClass
from configurator.huggingface.equivalence import differences
from configurator.huggingface.key_values import key_values
from configurator.huggingface.keys import Config
from configurator.huggingface.model_types import MODEL_TYPES, sections_of, text_model_in
from configurator.huggingface.reading import model_of
from configurator.huggingface.rope import rope_keys
from configurator.huggingface.weight_names import NAMINGS
from configurator.huggingface.writing import implied_keys, token_ids
from configurator.recipes.layers import EXPERTS, layer_kinds
from configurator.recipes.model import Model

_NO_CLASS = ModelClass("")  # of a type that transformers builds only within a multimodal model
# A source's stay as they are. The first three change no prediction, and a recipe that takes the
# source's weights can differ in the last only where no layer has a dense FFN.
_KEPT_KEYS = ("dropout", "attention_dropout", "initializer_range", "intermediate_size")


class ConfigMatch(NamedTuple):
    config: dict[str, Any]
    differences: list[str]  # what the model would have to be for this file to describe it


def new_config(model: Model) -> dict[str, Any]:
    """Return the config of the first type that is exact, or raise what the nearest one lacks."""
    nearest = min(_candidates(model), key=lambda candidate: len(candidate.differences))
    if nearest.differences:
        raise InputError(
            "transformers has no model that computes what this one does. The nearest type, "
            f"{nearest.config['model_type']}, has {', '.join(nearest.differences)}. Plan with "
            "those to train weights that can be converted."
        )
    return nearest.config


def _candidates(model: Model) -> Iterator[ConfigMatch]:
    names = sorted((name for name in CLASSES if name in NAMINGS), key=_takes_experts)
    if any(kind.ffn == EXPERTS for kind in layer_kinds(model)):
        names = list(filter(_takes_experts, names))
    for type_name in names:
        config = _config_of_type(model, type_name)
        try:
            yield ConfigMatch(config, _differences(model, config))
        except InputError:  # the type's other defaults do not go with this model's sizes
            continue


def _takes_experts(type_name: str) -> bool:
    return "num_local_experts" in MODEL_TYPES[type_name].defaults


def _config_of_type(model: Model, type_name: str) -> dict[str, Any]:
    model_type, own = MODEL_TYPES[type_name], CLASSES[type_name]
    # The makers' own code and the servers read the keys that transformers ignores.
    config = dict(model_type.ignored)
    config[_spelling(type_name, "num_hidden_layers") or "num_hidden_layers"] = model.layers
    for key, value in key_values(model, type_name).items():
        if name := _spelling(type_name, key):
            config[name] = value
    if own.has_layer_types and (window := _spelling(type_name, "sliding_window")):
        config[window] = model.sliding_window or model.max_positions  # these cannot take null
    if "rope_theta" in model_type.defaults:
        config |= rope_keys(model, model_type.defaults, {})
    config |= implied_keys(model, config) | token_ids(model)
    return config | {"model_type": type_name, "architectures": [own.architecture]}


def _spelling(type_name: str, key: str) -> str | None:
    """Return the name that the model's authors use for a key, or None if they omit it."""
    model_type, own = MODEL_TYPES[type_name], CLASSES.get(type_name, _NO_CLASS)
    names = model_type.spellings_of(key)
    lacks_list = key == "layer_types" and not own.has_layer_types and own is not _NO_CLASS
    if key not in model_type.defaults or not names or lacks_list:
        return None
    usual = key if key in names else names[0]
    return next((name for name in names if name in own.spellings), usual)


def edited_config(model: Model, source: Config) -> ConfigMatch:
    """Return a copy of the source's config in which only what the model changes is changed."""
    config: dict[str, Any] = copy.deepcopy(dict(source))
    type_name, theirs = text_model_in(source).type_name, model_of(source)
    sections = sections_of(config)
    text = sections[-1]
    changes = _changed_keys(model, theirs, type_name, text)
    if rope := _changed_rope(model, theirs, type_name, text):
        text.pop("rope_parameters", None)
        changes |= rope
    text |= changes
    for section in sections:  # transformers 4 repeats the text model's keys around it
        section.pop("quantization_config", None)
        section |= {key: changes[key] for key in changes if key in section}
    try:
        return ConfigMatch(config, _differences(model, config))
    except InputError as error:
        return ConfigMatch(config, [str(error)])


def _changed_keys(model: Model, theirs: Model, type_name: str, file: Config) -> dict[str, Any]:
    before, now = key_values(theirs, type_name), key_values(model, type_name)
    kept = set(_KEPT_KEYS)
    lists_layers = file.get("layer_types") or CLASSES.get(type_name, _NO_CLASS).has_layer_types
    if lists_layers and not model.sliding_window:  # it cannot be null, and no layer uses it
        kept.add("sliding_window")
    changes = {}
    for key, value in now.items():
        name = MODEL_TYPES[type_name].name_in(file, key) or _spelling(type_name, key)
        if name and key not in kept and value != before.get(key):
            changes[name] = value
    return changes


def _changed_rope(model: Model, theirs: Model, type_name: str, file: Config) -> dict[str, Any]:
    """Return all the keys of RoPE if any of them changes."""
    defaults = MODEL_TYPES[type_name].defaults
    if "rope_theta" not in defaults:
        return {}
    before, now = rope_keys(theirs, defaults, file), rope_keys(model, defaults, file)
    # A scaling that leaves its original length or its factor unsaid would follow a new length.
    if now == before and not (model.rope_scaling and model.max_positions != theirs.max_positions):
        return {}
    if model.rope_scaling and not model.latent_attention:
        now["head_dim"] = model.head_dim  # Mixtral's YaRN fails where the file does not say it
    return now


def _differences(model: Model, config: Config) -> list[str]:
    found = differences(model, model_of(config))
    own = CLASSES.get(text_model_in(config).type_name, _NO_CLASS)
    if own.heads_divide_hidden and model.hidden % model.heads:
        found.append("heads that divide model.hidden")
    if model.rope_scaling and not own.scales_rope:
        found.append("model.rope_scaling=null")
    return found
