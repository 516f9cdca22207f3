"""How each model type names and arranges its tensors, where it departs from the usual way.

The usual names are Llama's and DeepSeek's, which weight_map.py spells. The rest are those that
transformers 5.27 loads, and for prediction layers also Megatron Bridge 0.8.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from configurator.errors import InputError, shown

_WRAPPERS = re.compile(r"^((model|transformer|backbone|language_model)\.)+")


class PredictionNames(NamedTuple):
    """Where a prediction layer lies. The fields after `layer` are Megatron's modules.

    {n} is the number of one of its layers, counted on from the model's own. {k} counts from the
    first prediction layer instead. `final_layernorm` goes with its last layer, the rest its first.
    """

    layer: str = "layers.{n}."
    enorm: str = "layers.{n}.enorm"
    hnorm: str = "layers.{n}.hnorm"
    eh_proj: str = "layers.{n}.eh_proj"
    final_layernorm: str = "layers.{n}.shared_head.norm"


class Naming(NamedTuple):
    # Other beginnings for the usual names. The first mapping is the makers'; any more are what
    # transformers saves with `save_original_format=False`.
    spellings: tuple[Mapping[str, str], ...] = ({},)
    layer: str = "layers.{n}."
    prediction: PredictionNames = PredictionNames()
    joined: tuple[str, ...] = ()  # the makers' files have these in place of their parts
    transposed: tuple[str, ...] = ()  # the matrices under these names are (inputs, outputs)
    alternating_glu: bool = False  # the experts' gate and up rows take turns
    interleaved_rope: bool = False  # RoPE turns neighbours together, not a head's two halves
    interleave_key: str | None = None  # of config.json, which overrules that
    selection_bias_in_row: bool = False  # its shape is (1, experts)
    latent_norm_eps: float = 1e-6  # transformers' own, whatever config.json says


_USUAL = Naming()
_GPT2 = Naming(
    spellings=(
        {
            "embed_tokens": "wte",
            "embed_positions": "wpe",
            "norm": "ln_f",
            "input_layernorm": "ln_1",
            "post_attention_layernorm": "ln_2",
            "self_attn.qkv_proj": "attn.c_attn",
            "self_attn.o_proj": "attn.c_proj",
            "mlp.up_proj": "mlp.c_fc",
            "mlp.down_proj": "mlp.c_proj",
        },
    ),
    layer="h.{n}.",
    joined=("self_attn.qkv_proj.weight",),
    transposed=("self_attn", "mlp"),
)
_MIXTRAL = Naming(
    spellings=(
        {
            "mlp.experts.{expert}.gate_proj": "block_sparse_moe.experts.{expert}.w1",
            "mlp.experts.{expert}.up_proj": "block_sparse_moe.experts.{expert}.w3",
            "mlp.experts.{expert}.down_proj": "block_sparse_moe.experts.{expert}.w2",
            "mlp": "block_sparse_moe",
        },
        {},
    )
)
_DEEPSEEK_V3 = Naming(interleaved_rope=True, interleave_key="rope_interleave")
_ERNIE = Naming(
    spellings=tuple(
        {"mlp.gate.e_score_correction_bias": f"{module}.moe_statics.e_score_correction_bias"}
        for module in ("mlp", "mlp.gate")
    ),
    interleaved_rope=True,
    selection_bias_in_row=True,
)
_GPT_OSS = Naming(
    spellings=({"mlp.gate": "mlp.router"},),
    joined=("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    transposed=("mlp.experts",),
    alternating_glu=True,
)
_QWEN = Naming(
    spellings=({"mlp.shared_experts": "mlp.shared_expert"},),
    prediction=PredictionNames(
        layer="mtp.layers.{k}.",
        enorm="mtp.pre_fc_norm_embedding",
        hnorm="mtp.pre_fc_norm_hidden",
        eh_proj="mtp.fc",
        final_layernorm="mtp.norm",
    ),
)
_NEMOTRON_H = Naming(
    spellings=(
        {
            "embed_tokens": "embeddings",
            "norm": "norm_f",
            "input_layernorm": "norm",
            "post_attention_layernorm": "norm",
            "self_attn": "mixer",
            "mlp": "mixer",
        },
    ),
    prediction=PredictionNames(
        layer="mtp.layers.{k}.",
        enorm="mtp.layers.{k}.enorm",
        hnorm="mtp.layers.{k}.hnorm",
        eh_proj="mtp.layers.{k}.eh_proj",
        final_layernorm="mtp.layers.{k}.final_layernorm",
    ),
)

NAMINGS = {
    "gpt2": _GPT2,
    **dict.fromkeys(("llama", "mistral", "smollm3", "qwen2", "qwen3", "glm4_moe"), _USUAL),
    "mixtral": _MIXTRAL,
    "deepseek_v2": Naming(interleaved_rope=True),
    **dict.fromkeys(("deepseek_v3", "kimi_k2", "glm4_moe_lite"), _DEEPSEEK_V3),
    **dict.fromkeys(("ernie4_5", "ernie4_5_moe"), _ERNIE),
    "gpt_oss": _GPT_OSS,
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
    "qwen3_next": _QWEN._replace(joined=("linear_attn.in_proj_qkvz.weight",)),
    "nemotron_h": _NEMOTRON_H,
}


def naming_of(config: Mapping[str, Any]) -> Naming:
    """Return the naming of a config.json's language model."""
    text = config.get("text_config")
    if not isinstance(text, Mapping):
        text = config
    type_name = text.get("model_type", config.get("model_type"))
    naming = NAMINGS.get(str(type_name).removesuffix("_text"))
    if naming is None:
        raise InputError(
            f"weights of model_type {shown(type_name)} cannot be loaded. "
            f"These can: {', '.join(sorted(NAMINGS))}."
        )
    if naming.interleave_key in text:
        return naming._replace(interleaved_rope=bool(text[naming.interleave_key]))
    return naming


def short_name(name: str) -> str:
    """Return a stored name without the modules that wrap the language model."""
    return _WRAPPERS.sub("", name)
