"""The Hugging Face model types that we model, and where a multimodal file keeps its text model."""

import re
from typing import Any, NamedTuple

from configurator.errors import InputError
from configurator.huggingface.dense_types import DENSE_TYPES
from configurator.huggingface.expert_types import EXPERT_TYPES
from configurator.huggingface.keys import Config

MODEL_TYPES = DENSE_TYPES | EXPERT_TYPES

# Sections that hold the language model, or the part of the model in which it is.
_NESTINGS = ("text_config", "llm_config", "language_config", "thinker_config")

# Multimodal types with a text type of their own, which stands whatever the section says.
_OWN_TEXT_TYPES = {
    **{name.removesuffix("_text"): name for name in MODEL_TYPES if name.endswith("_text")},
    "qwen2_5_omni_thinker": "qwen2_5_omni_text",
    "qwen3_omni_moe_thinker": "qwen3_omni_moe_text",
}
# Those that take any text model, by the type that it has if the section does not say.
_USUAL_TEXT_TYPES = {
    wrapper: text_type
    for text_type, wrappers in {
        "llama": "deepseek_vl deepseek_vl_hybrid glmasr idefics3 janus llava llava_next "
        "llava_next_video perception_lm smolvlm video_llava vipllava voxtral",
        "mistral": "idefics2 mistral3",
        "qwen2": "audioflamingo3 fast_vlm got_ocr2 internvl llava_onevision ovis2 qwen2_audio "
        "video_llama_3",
        "qwen3": "lighton_ocr llava_onevision1_5 ovis2_5 qianfan_ocr qwen3_asr",
        "qwen3_5_text": "minicpmv4_6 minicpmv4_7",
        "granite": "granite_speech granite_speech_plus",
        "deepseek_v3": "kimi_k25",
        "nemotron_h": "nemotron_h_omni",
    }.items()
    for wrapper in wrappers.split()
}
# Text types whose tie_word_embeddings transformers never reads, and always reads.
_TIED_BY_OUTER = (
    *("qwen3_vl_text", "qwen3_vl_moe_text", "qwen3_5_text", "qwen3_5_moe_text"),
    *("qwen2_5_omni_text", "qwen3_omni_moe_text"),
)
_TIED_BY_ITSELF = ("llama4_text", "nemotron_h")
# transformers 5 ties these by default, though not on loading a checkpoint that has both matrices.
_TIED_UNLESS_SAID = (
    *("deepseek_vl", "deepseek_vl_hybrid", "gemma3", "glmasr", "got_ocr2", "granite_speech"),
    *("granite_speech_plus", "internvl", "janus", "kimi_k25", "lighton_ocr", "mistral3", "ovis2"),
    "qwen3_asr",
)


class TextModel(NamedTuple):
    type_name: str  # which need not be one that we model
    config: Config
    is_part: bool  # of a multimodal model


def sections_of(whole: Config) -> list[Any]:
    """Return the file and each section within it, down to that of the language model."""
    sections = [whole]
    while inner := next(filter(None, map(sections[-1].get, _NESTINGS)), None):
        sections.append(inner)
    return sections


def text_model_in(whole: Config) -> TextModel:
    """Return the language model that a file describes, by itself or as a part."""
    sections = sections_of(whole)
    config = sections[-1]
    *wrappers, own = names = [section.get("model_type") for section in sections]
    candidates = [
        *(_OWN_TEXT_TYPES.get(str(name)) for name in names),
        own,
        *(_USUAL_TEXT_TYPES.get(str(name), name) for name in reversed(wrappers)),
    ]
    type_name = next(filter(None, candidates), None)
    if not isinstance(type_name, str):
        raise InputError("has no model_type, so it is not a Hugging Face model configuration.")
    if type_name in _USUAL_TEXT_TYPES:
        raise InputError(f"{type_name} has no text_config, which describes its language model.")
    if wrappers:
        config = {**config, **_outer_tying(sections[-2], type_name, whole)}
    return TextModel(type_name, config, bool(wrappers) or "vision_config" in whole)


def _outer_tying(outer: Config, type_name: str, whole: Config) -> Config:
    """Return `tie_word_embeddings` of the section around the text model, where that one counts."""
    key = "tie_word_embeddings"
    if type_name in _TIED_BY_OUTER and outer.get("model_type") in _OWN_TEXT_TYPES:
        return {key: outer.get(key, False)}
    if type_name in _TIED_BY_ITSELF or outer.get(key) is None:
        return {}
    # transformers 5 moved the output layer, and with it this key, out of the text model.
    return {key: outer[key]} if outer[key] or is_from_transformers_5(whole) else {}


def is_tied_by_default(whole: Config) -> bool:
    """Whether transformers 5 ties a multimodal model's embeddings because the file is silent."""
    return whole.get("model_type") in _TIED_UNLESS_SAID and "tie_word_embeddings" not in whole


def is_from_transformers_5(config: Config) -> bool:
    """Whether transformers 5 or a later one wrote the file."""
    major = re.match(r"\d{1,3}", str(config.get("transformers_version")))
    return major is not None and int(major[0]) >= 5
