"""What the Hugging Face folder of a trained model holds: its config, and its tensors by name."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from configurator.huggingface.exact_config import edited_config, new_config
from configurator.huggingface.keys import Config
from configurator.huggingface.model_types import MODEL_TYPES, sections_of, text_model_in
from configurator.huggingface.reading import LATENT_NORM_EPS, model_of
from configurator.huggingface.weight_headers import Stored
from configurator.huggingface.weight_map import (
    OUTPUT_KEY,
    WORDS_KEY,
    Part,
    Shape,
    Weight,
    Weights,
    prediction_depths,
    prediction_map,
    weight_map,
)
from configurator.huggingface.weight_names import NAMINGS, Naming, naming_of, short_name
from configurator.huggingface.writing import ids_in
from configurator.recipes.model import Model

_OUTPUT_LAYER = "lm_head.weight"


class Export(NamedTuple):
    """The contents of an exported folder. The parts of `weights` and `copies` have full names."""

    config: dict[str, Any]
    weights: Weights
    copies: dict[Part, str]  # the key of each tensor that the files hold a second time
    carried: list[str]  # the source's other tensors, such as those of vision, to copy as they are
    notes: list[str]

    @property
    def keys(self) -> list[str]:
        return list(self.weights)

    @property
    def shapes(self) -> dict[str, Shape]:
        parts = [part for weight in self.weights.values() for part in weight.parts]
        return {part.name: part.shape for part in (*parts, *self.copies)}

    @property
    def fp32_names(self) -> set[str]:
        """The routers' selection biases, whose steps are too small for 16 bits."""
        biases = (x for key, x in self.weights.items() if key.endswith(".expert_bias"))
        return {part.name for weight in biases for part in weight.parts}

    def takes(self, key: str) -> bool:
        return key in self.weights

    def omits(self, key: str) -> bool:
        """Whether a key is left out on purpose: a tied output layer's, or a prediction layer's."""
        if key.startswith("mtp."):
            return not any(own.startswith("mtp.") for own in self.weights)
        return key == OUTPUT_KEY and key not in self.weights


def plan_export(model: Model, source: Config | None, stored: Mapping[str, Shape]) -> Export:
    """Return the folder's contents, or raise why no type of transformers is exactly this model.

    `source` is the config that the training began from, and `stored` that folder's tensors, if
    they can still be read. The folder then keeps their type, their names and their arrangement.
    """
    if source is None:
        return _export(model, _new_config(model), {}, [])
    text = text_model_in(source)
    if text.is_part and not stored:
        reason = "the weights of the source's other parts are not at hand"
    else:
        config, changes = edited_config(_with_written_depth(model, source, stored), source)
        if not changes:
            return _export(model, config, stored, [])
        reason = f"{text.type_name} has {', '.join(changes)}"
    config = _new_config(model)
    for section in sections_of(source):
        config |= ids_in(section)
    what = "Only the language model is written" if text.is_part else "It is written"
    return _export(model, config, {}, [f"{what}, as a {config['model_type']}: {reason}."])


def _new_config(model: Model) -> dict[str, Any]:
    config = new_config(model)
    if model.mtp_layers and not _predicts_ahead(config):
        return new_config(_without_prediction(model))
    return config


def _predicts_ahead(config: Config) -> bool:
    type_name = text_model_in(config).type_name
    has_count = "num_nextn_predict_layers" in MODEL_TYPES[type_name].defaults
    return has_count and NAMINGS[type_name].has_prediction


def _without_prediction(model: Model) -> Model:
    return replace(model, mtp_layers=0, mtp_shared=False)


def _with_written_depth(model: Model, source: Config, stored: Mapping[str, Shape]) -> Model:
    """Return the model with as many prediction layers as the folder has, trained or carried."""
    trained = len(prediction_depths(model)) if _predicts_ahead(source) else 0
    theirs = model_of(source)
    if stored and theirs.mtp_layers > trained:
        pattern = theirs.mtp_pattern
        return replace(model, mtp_layers=theirs.mtp_layers, mtp_shared=False, mtp_pattern=pattern)
    return model if trained else _without_prediction(model)


def _export(
    model: Model, config: dict[str, Any], shapes: Mapping[str, Shape], notes: list[str]
) -> Export:
    naming = naming_of(config)
    stored = {short_name(x): Stored(Path(), x, tuple(shape), "") for x, shape in shapes.items()}
    weights = weight_map(model, naming, stored)
    depths = prediction_depths(model) if _predicts_ahead(config) else ()
    for depth in depths:
        weights |= prediction_map(model, naming, stored, depth)
    if model.tied:
        del weights[OUTPUT_KEY]
    wrapper = _wrapper(weights, naming, stored)

    def in_full(part: Part) -> Part:
        is_outside = part.name.startswith((_OUTPUT_LAYER, "mtp."))
        usual = part.name if is_outside else wrapper + part.name
        return part._replace(name=stored[part.name].name if part.name in stored else usual)

    copies = {in_full(part): key for part, key in _copies(model, naming, weights, stored, depths)}
    weights = {key: x._replace(parts=tuple(map(in_full, x.parts))) for key, x in weights.items()}
    export = Export(config, weights, copies, [], [*notes, *_notes(model, config)])
    written = export.shapes
    return export._replace(carried=[name for name in shapes if name not in written])


def _wrapper(weights: Weights, naming: Naming, stored: Mapping[str, Stored]) -> str:
    """Return the prefix of the language model's tensor names, such as `model.`."""
    norm = weights["decoder.final_layernorm.weight"].parts[0].name
    return stored[norm].name.removesuffix(norm) if norm in stored else naming.wrapper


def _copies(
    model: Model,
    naming: Naming,
    weights: Mapping[str, Weight],
    stored: Mapping[str, Stored],
    depths: range | tuple[()],
) -> Iterator[tuple[Part, str]]:
    """Yield the embedding and the output layer under each further name that the files give them."""
    size, output = (model.vocab, model.hidden), WORDS_KEY if model.tied else OUTPUT_KEY
    if model.tied and _OUTPUT_LAYER in stored and weights[WORDS_KEY].parts[0].name != _OUTPUT_LAYER:
        yield Part(_OUTPUT_LAYER, size), WORDS_KEY
    names = naming.prediction
    for depth in depths:
        is_new = weights[f"mtp.layers.{depth}.eh_proj.weight"].parts[0].name not in stored
        for module, key in ((names.embedding, WORDS_KEY), (names.output_layer, output)):
            name = module and f"{module.format(n=model.layers + depth)}.weight"
            if name and (is_new or name in stored):
                yield Part(name, size), key


def _notes(model: Model, config: Config) -> list[str]:
    notes = {
        f"The prediction layers are left out: {text_model_in(config).type_name} has none like "
        "them. The next token does not depend on them.": model.mtp_layers
        and not _predicts_ahead(config),
        f"The latents' norms were trained with an epsilon of {model.norm_eps:g}, like the others; "
        f"transformers gives them {LATENT_NORM_EPS:g}.": model.latent_attention
        and model.norm_eps != LATENT_NORM_EPS,
    }
    return [note for note, due in notes.items() if due]
