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
# Keys that change no prediction. A source's stay as they are.
_TRAINING_KEYS = ("dropout", "attention_dropout", "initializer_range")


class Candidate(NamedTuple):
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


def _candidates(model: Model) -> Iterator[Candidate]:
    names = sorted((name for name in CLASSES if name in NAMINGS), key=_takes_experts)
    if any(kind.ffn == EXPERTS for kind in layer_kinds(model)):
        names = list(filter(_takes_experts, names))
    for type_name in names:
        config = _config_of_type(model, type_name)
        try:
            yield Candidate(config, _differences(model, config))
        except InputError:  # the type's other defaults do not go with this model's sizes
            continue


def _takes_experts(type_name: str) -> bool:
    return "num_local_experts" in MODEL_TYPES[type_name].defaults


def _config_of_type(model: Model, type_name: str) -> dict[str, Any]:
    model_type, own = MODEL_TYPES[type_name], CLASSES[type_name]
    # The makers' own code and the servers read the keys that transformers ignores.
    config = {**model_type.ignored, "num_hidden_layers": model.layers}
    if "n_layer" in own.spellings:
        del config["num_hidden_layers"]
    values = key_values(model, type_name)
    for key in sorted(values, key=lambda key: key == "moe_intermediate_size"):  # it wins a name
        if name := _spelling(type_name, key, model):
            config[name] = values[key]
    if own.has_layer_types and (window := _spelling(type_name, "sliding_window", model)):
        config[window] = model.sliding_window or model.max_positions  # these cannot take null
    if "rope_theta" in model_type.defaults:
        config |= rope_keys(model, model_type.defaults, {})
    config |= implied_keys(model, config) | token_ids(model)
    return config | {"model_type": type_name, "architectures": [own.architecture]}


def _spelling(type_name: str, key: str, model: Model) -> str | None:
    """Return the makers' name for a key, or None if their files go without it."""
    model_type, own = MODEL_TYPES[type_name], CLASSES.get(type_name, _NO_CLASS)
    names = model_type.spellings_of(key)
    lacks_list = key == "layer_types" and not own.has_layer_types and own is not _NO_CLASS
    if key not in model_type.defaults or not names or lacks_list:
        return None
    usual = key if key in names else names[0]
    return next((name for name in names if name in own.spellings), usual)


def edited_config(model: Model, source: Config) -> Candidate:
    """Return a copy of the source's config in which only what the model changes is changed."""
    config: dict[str, Any] = copy.deepcopy(dict(source))
    type_name, theirs = text_model_in(source).type_name, model_of(source)
    model_type, sections = MODEL_TYPES[type_name], sections_of(config)
    text, before = sections[-1], key_values(theirs, type_name)
    changes = {}
    for key, value in key_values(model, type_name).items():
        name = model_type.name_in(text, key) or _spelling(type_name, key, model)
        if name and key not in _TRAINING_KEYS and value != before.get(key):
            changes[name] = value
    if "rope_theta" in model_type.defaults:
        rope = rope_keys(model, model_type.defaults, text)
        if rope != rope_keys(theirs, model_type.defaults, text) or _has_moved(model, theirs):
            text.pop("rope_parameters", None)
            changes |= rope
    text |= changes
    for section in sections:  # transformers 4 repeats the text model's keys around it
        section.pop("quantization_config", None)
        section |= {key: changes[key] for key in changes if key in section}
    try:
        return Candidate(config, _differences(model, config))
    except InputError as error:
        return Candidate(config, [str(error)])


def _has_moved(model: Model, theirs: Model) -> bool:
    """Whether a scaling that leaves its original length or its factor unsaid would follow along."""
    return bool(model.rope_scaling) and model.max_positions != theirs.max_positions


def _differences(model: Model, config: Config) -> list[str]:
    found = differences(model, model_of(config))
    own = CLASSES.get(text_model_in(config).type_name, _NO_CLASS)
    if own.heads_divide_hidden and model.hidden % model.heads:
        found.append("heads that divide model.hidden")
    if model.rope_scaling and not own.scales_rope:
        found.append("model.rope_scaling=null")
    return found
