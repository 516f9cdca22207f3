"""The model of an ms-swift job, whose shape is in a Hugging Face config and not in its flags."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from configurator.engines.megatron_lm import flag_words
from configurator.errors import InputError, UnknownNameError, match_name, shown
from configurator.files.reading import path_exists, read_json, user_path
from configurator.huggingface.reading import read_huggingface
from configurator.megatron.architecture_settings import ARCHITECTURE
from configurator.megatron.flags import spelled
from configurator.megatron.settings import MODEL, megatron_config
from configurator.megatron.support import as_flags_express, model_obstacles
from configurator.recipes.catalog import PRESET_FAMILIES
from configurator.recipes.family import Preset
from configurator.recipes.hardware import cluster_with
from configurator.recipes.schema import MEGATRON_RELEASES, Launch, Layout, Recipe
from configurator.review.flags import Unmodelled, how_to_give
from configurator.review.forms.form import Entry
from configurator.review.imported import unknown_values
from configurator.shell.launch_line import Unresolved, Word, text_of

# What the name of a repository has beside that of its shape.
_VARIANT = re.compile(
    r"^meta-|(-(instruct|chat|base|it|thinking|hf|mcore|bf16|fp8|\d{4}|v0\.\d))+$", re.IGNORECASE
)
# ms-swift loads these with their vision or audio towers.
_MULTIMODAL = re.compile(
    r"vl|omni|vision|audio|llava|ocr|\dv\b|qwen3[._][56]|llama-?4|gemma-?[34]|kimi-k2\.\d", re.I
)
# Settings of the run that the table lists beside the model's. ms-swift has its own.
_OF_THE_RUN = re.compile(
    r"seq_length|.*_fusion|hidden_dropout|moe_(router_dtype|router_load|aux_loss|token|grouped).*"
    r"|mtp_.*|dsa_(kernel|indexer_loss).*"
)


class Shape(NamedTuple):
    words: Mapping[str, tuple[Word, ...]]  # by release
    preset: Preset
    notes: tuple[str, ...]


def _preset_named(name: str) -> str | None:
    stem = re.sub(r"(\d)\.(\d+b)", r"\1p\2", _VARIANT.sub("", name), flags=re.IGNORECASE)
    try:
        return match_name("model", stem, PRESET_FAMILIES)
    except UnknownNameError:
        return None


def _config_of(word: Word, folder: Path) -> str | None:
    """Return the model's config.json, from here or from the script's folder."""
    if isinstance(word, Unresolved):
        return None
    files = (f"{word}/config.json", f"{folder / word}/config.json")
    return next(filter(path_exists, files), None)


def _last_name(word: Word) -> str:
    return text_of(word).rstrip("/").rpartition("/")[2]


def refuse_multimodal(source: Entry | None, folder: Path) -> None:
    if source:
        file = _config_of(source.value, folder)
        config = read_json(user_path(file)) if file else {}
        has_tower = any(re.match(r"(vision|audio|thinker)_config", key) for key in config)
        if has_tower if file else _MULTIMODAL.search(_last_name(source.value)):
            raise Unmodelled.of({"a vision or audio model": _last_name(source.value)})


def _found(source: Entry | None, folder: Path) -> tuple[Preset, tuple[str, ...]]:
    if source is None:
        raise unknown_values(["the model's shape, since there is no --model: give model="])
    key, word = source
    if file := _config_of(word, folder):
        return read_huggingface(file)
    if name := _preset_named(_last_name(word)):
        note = f"The shape is taken to be that of {name}, going by its name; model= sets it."
        return PRESET_FAMILIES[name].preset(name), (note,)
    if isinstance(word, Unresolved):
        raise unknown_values([f"{key} {how_to_give(word, 'model')}"])
    raise unknown_values([f"the shape of {shown(word)}: give model=, a preset or its config.json"])


def _words(preset: Preset, release: str) -> tuple[Word, ...]:
    model = replace(preset.model, mtp_layers=0, mtp_shared=False)
    launch = Launch(engine="megatron-lm", megatron=release)
    recipe = Recipe(
        model=model,
        training=preset.training,
        cluster=cluster_with({}),
        layout=Layout(),
        launch=launch,
    )
    if release == MEGATRON_RELEASES[-1] and (obstacles := model_obstacles(recipe)):
        raise InputError(f"cannot be predicted: {'; '.join(obstacles)}.")
    settings = [x for x in (*MODEL, *ARCHITECTURE) if not _OF_THE_RUN.fullmatch(x.field)]
    config = {**megatron_config(as_flags_express(recipe)), "bias_activation_fusion": True}
    return tuple(map(str, flag_words(spelled(settings, config, release))))


def shape_of(source: Entry | None, folder: Path, chosen: Preset | None) -> Shape:
    """Return the flags of the model that model= chose, or else of the one that `source` names."""
    preset, notes = (chosen, ()) if chosen else _found(source, folder)
    if preset.model.architecture != "decoder":
        raise InputError(f"ms-swift trains decoders, and {shown(preset.model.name)} is none.")
    return Shape({x: _words(preset, x) for x in reversed(MEGATRON_RELEASES)}, preset, notes)
