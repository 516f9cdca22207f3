"""Every family and preset, by name."""

from configurator.errors import match_name
from configurator.recipes import (
    bert,
    deepseek,
    ernie,
    gemma,
    glm,
    gpt3,
    gpt_oss,
    granite,
    llama,
    minimax,
    mistral,
    mixtral,
    mt5,
    nemotron,
    nemotron_h,
    olmo,
    qwen,
    qwen_next,
    smollm,
    starcoder,
    t5,
)
from configurator.recipes.family import Family, Preset

_MODULES = (
    gpt3,
    llama,
    mistral,
    mixtral,
    gemma,
    nemotron,
    starcoder,
    qwen,
    qwen_next,
    nemotron_h,
    deepseek,
    glm,
    gpt_oss,
    ernie,
    minimax,
    olmo,
    smollm,
    granite,
    bert,
    t5,
    mt5,
)

FAMILIES: dict[str, Family] = {
    **{module.FAMILY.name: module.FAMILY for module in _MODULES},
    "qwen_moe": qwen.MOE_FAMILY,
}
PRESET_FAMILIES: dict[str, Family] = {
    name: module.FAMILY for module in _MODULES for name in module.FAMILY.rows
}


def family_named(name: str) -> Family:
    return FAMILIES[match_name("family", name, FAMILIES)]


def find_model(name: str) -> Family | Preset:
    name = match_name("model", name, [*FAMILIES, *PRESET_FAMILIES])
    return FAMILIES[name] if name in FAMILIES else PRESET_FAMILIES[name].preset(name)
