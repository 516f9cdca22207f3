"""How each model type names and arranges its tensors, where it departs from the usual way.

The usual names are Llama's and DeepSeek's, which weight_map.py spells. The rest are those that
transformers 5.27 loads, and for prediction layers also Megatron Bridge 0.8.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from configurator.errors import InputError, shown
from configurator.huggingface.model_types import text_model_in
from configurator.huggingface.reading import has_interleaved_rope

_WRAPPERS = re.compile(r"^((model|transformer|backbone|language_model|text_model|thinker|llm)\.)+")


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
    # Copies of the model's own, which DeepSeek's files have and vLLM loads.
    embedding: str | None = None
    output_layer: str | None = None


class Naming(NamedTuple):
    # Other beginnings for the usual names. The first mapping is the makers'; any more are what
    # transformers saves with `save_original_format=False`.
    spellings: tuple[Mapping[str, str], ...] = ({},)
    wrapper: str = "model."  # the module around all but the output layer
    layer: str = "layers.{n}."
    prediction: PredictionNames = PredictionNames()
    has_prediction: bool = False  # the makers' prediction layers are built as Megatron's are
    joined: tuple[str, ...] = ()  # the makers' files have these in place of their parts
    transposed: tuple[str, ...] = ()  # the matrices under these names are (inputs, outputs)
    # In place of `transposed`, where transformers 5 goes by the shape, and saves either way.
    maybe_transposed: tuple[str, ...] = ()
    qkv_in_groups: bool = False  # each group's queries, key and value in turn, as in Megatron
    alternating_glu: bool = False  # the experts' gate and up rows take turns
    selection_bias_in_row: bool = False  # its shape is (1, experts)
    interleaved_rope: bool = False  # config.json decides this one


_DEEPSEEK = Naming(
    has_prediction=True,
    prediction=PredictionNames(
        embedding="layers.{n}.embed_tokens", output_layer="layers.{n}.shared_head.head"
    ),
)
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
    wrapper="transformer.",
    layer="h.{n}.",
    joined=("self_attn.qkv_proj.weight",),
    transposed=("self_attn", "mlp"),
)
_STARCODER2 = Naming(spellings=({"mlp.up_proj": "mlp.c_fc", "mlp.down_proj": "mlp.c_proj"},))
_STACKED = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
_GRANITE_SHARED = {
    "mlp.shared_experts.gate_up_proj": "shared_mlp.input_linear",
    "mlp.shared_experts.down_proj": "shared_mlp.output_linear",
}
_GRANITE_MOE = Naming(
    spellings=(
        {
            **_GRANITE_SHARED,
            "mlp.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
            "mlp.experts.down_proj": "block_sparse_moe.output_linear.weight",
            "mlp.gate": "block_sparse_moe.router.layer",
        },
        {**_GRANITE_SHARED, "mlp.gate": "block_sparse_moe.router", "mlp": "block_sparse_moe"},
    ),
    joined=(*_STACKED, "mlp.shared_experts.gate_up_proj.weight"),
)
_LLAMA4 = Naming(
    spellings=(
        {
            "mlp.gate": "feed_forward.router",
            "mlp.shared_experts": "feed_forward.shared_expert",
            "mlp": "feed_forward",
        },
    ),
    joined=_STACKED,
    transposed=("mlp.experts",),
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
# Its published prediction layer has a dense FFN where Megatron's has experts, so it is not named.
_ERNIE = Naming(
    spellings=tuple(
        {"mlp.gate.e_score_correction_bias": f"{module}.moe_statics.e_score_correction_bias"}
        for module in ("mlp", "mlp.gate")
    ),
    selection_bias_in_row=True,
)
_GPT_OSS = Naming(
    spellings=({"mlp.gate": "mlp.router"},),
    joined=_STACKED,
    transposed=("mlp.experts",),
    alternating_glu=True,
)
_QWEN = Naming(
    spellings=({"mlp.shared_experts": "mlp.shared_expert"},),
    has_prediction=True,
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
    wrapper="backbone.",
    has_prediction=True,
    prediction=PredictionNames(
        layer="mtp.layers.{k}.",
        enorm="mtp.layers.{k}.enorm",
        hnorm="mtp.layers.{k}.hnorm",
        eh_proj="mtp.layers.{k}.eh_proj",
        final_layernorm="mtp.layers.{k}.final_layernorm",
    ),
)

_USUAL_TYPES = (
    *("llama", "mistral", "ministral", "ministral3", "smollm3", "granite", "ernie4_5"),
    *("qwen2", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3", "qwen3_vl_text"),
    *("qwen2_5_omni_text", "qwen3_omni_moe_text", "granite4_vision_text", "gemma", "nemotron"),
)
_DEEPSEEK_TYPES = (
    *("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe", "glm4_moe_lite", "glm4v_moe_text"),
)
NAMINGS = {
    **dict.fromkeys(_USUAL_TYPES, Naming()),
    **dict.fromkeys(_DEEPSEEK_TYPES, _DEEPSEEK),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"), _QWEN),
    "qwen3_next": _QWEN._replace(joined=("linear_attn.in_proj_qkvz.weight",)),
    "qwen3_vl_moe_text": Naming(joined=_STACKED, maybe_transposed=("mlp.experts",)),
    "gpt2": _GPT2,
    "gpt_bigcode": _GPT2._replace(transposed=(), qkv_in_groups=True),
    "starcoder2": _STARCODER2,
    "phi3": Naming(joined=("self_attn.qkv_proj.weight", "mlp.gate_up_proj.weight")),
    **dict.fromkeys(("granitemoe", "granitemoeshared"), _GRANITE_MOE),
    "llama4_text": _LLAMA4,
    "mixtral": _MIXTRAL,
    "ernie4_5_moe": _ERNIE,
    "gpt_oss": _GPT_OSS,
    "nemotron_h": _NEMOTRON_H,
}


def naming_of(config: Mapping[str, Any]) -> Naming:
    """Return the naming of a config.json's language model."""
    type_name = text_model_in(config).type_name
    if type_name not in NAMINGS:
        known = ", ".join(sorted(name.removesuffix("_text") for name in NAMINGS))
        raise InputError(
            f"weights of model_type {shown(type_name)} cannot be loaded. These can: {known}."
        )
    return NAMINGS[type_name]._replace(interleaved_rope=has_interleaved_rope(config))


def short_name(name: str) -> str:
    """Return a stored name without the modules that wrap the language model."""
    return _WRAPPERS.sub("", name)
