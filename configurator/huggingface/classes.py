"""transformers' class for each model type that we write, and how its config spells our keys."""

from typing import NamedTuple


class ModelClass(NamedTuple):
    architecture: str
    # Of a key's several spellings, those that the makers' files have.
    spellings: tuple[str, ...] = ("rms_norm_eps",)
    has_layer_types: bool = False
    heads_divide_hidden: bool = False  # or transformers refuses the file
    scales_rope: bool = True  # by any kind that a `Model` can describe


_GPT = (
    *("n_layer", "n_embd", "n_head", "n_inner", "n_positions", "activation_function"),
    *("layer_norm_epsilon", "resid_pdrop", "attn_pdrop"),
)
_T5 = ("num_layers", "d_model", "num_heads", "d_ff", "d_kv", "layer_norm_epsilon", "dropout_rate")
_BERT = ("layer_norm_eps", "hidden_dropout_prob", "attention_probs_dropout_prob")
_QWEN_MOE = ("rms_norm_eps", "num_experts")
_QWEN3_5 = (*_QWEN_MOE, "mtp_num_hidden_layers")
_ROUTED = ("rms_norm_eps", "n_routed_experts")
_ERNIE_MOE = ("rms_norm_eps", "moe_num_experts", "moe_k")

# Of types that suit a model equally, the first is taken: older ones run on more servers.
CLASSES = {
    "gpt2": ModelClass("GPT2LMHeadModel", _GPT, heads_divide_hidden=True),
    "gpt_bigcode": ModelClass("GPTBigCodeForCausalLM", _GPT, heads_divide_hidden=True),
    "llama": ModelClass("LlamaForCausalLM", heads_divide_hidden=True),
    "mistral": ModelClass("MistralForCausalLM"),
    "mixtral": ModelClass("MixtralForCausalLM"),
    "qwen2": ModelClass("Qwen2ForCausalLM", has_layer_types=True),
    "qwen3": ModelClass("Qwen3ForCausalLM", has_layer_types=True),
    "qwen2_moe": ModelClass("Qwen2MoeForCausalLM", _QWEN_MOE, has_layer_types=True),
    "qwen3_moe": ModelClass("Qwen3MoeForCausalLM", _QWEN_MOE),
    "gemma": ModelClass("GemmaForCausalLM"),
    "gemma2": ModelClass("Gemma2ForCausalLM", has_layer_types=True, heads_divide_hidden=True),
    "gemma3_text": ModelClass("Gemma3ForCausalLM", has_layer_types=True, heads_divide_hidden=True),
    "starcoder2": ModelClass("Starcoder2ForCausalLM", ("norm_epsilon", "residual_dropout")),
    "nemotron": ModelClass("NemotronForCausalLM", ()),
    # It takes LongRoPE alone, and a Model does not hold LongRoPE's factors.
    "phi3": ModelClass("Phi3ForCausalLM", ("rms_norm_eps", "resid_pdrop"), scales_rope=False),
    "bert": ModelClass("BertForPreTraining", _BERT, heads_divide_hidden=True),
    "t5": ModelClass("T5ForConditionalGeneration", _T5),
    "mt5": ModelClass("MT5ForConditionalGeneration", _T5),
    "ministral": ModelClass("MinistralForCausalLM", has_layer_types=True),
    "ministral3": ModelClass("Ministral3ForCausalLM"),
    "smollm3": ModelClass("SmolLM3ForCausalLM", has_layer_types=True),
    "granite": ModelClass("GraniteForCausalLM"),
    "granitemoe": ModelClass("GraniteMoeForCausalLM"),
    "granitemoeshared": ModelClass("GraniteMoeSharedForCausalLM"),
    "ernie4_5": ModelClass("Ernie4_5ForCausalLM"),
    "ernie4_5_moe": ModelClass("Ernie4_5_MoeForCausalLM", _ERNIE_MOE),
    "deepseek_v2": ModelClass("DeepseekV2ForCausalLM", _ROUTED, heads_divide_hidden=True),
    "deepseek_v3": ModelClass("DeepseekV3ForCausalLM", _ROUTED),
    "glm4_moe": ModelClass("Glm4MoeForCausalLM", _ROUTED),
    "glm4_moe_lite": ModelClass("Glm4MoeLiteForCausalLM", _ROUTED),
    "gpt_oss": ModelClass("GptOssForCausalLM", has_layer_types=True),
    "llama4_text": ModelClass("Llama4ForCausalLM", has_layer_types=True),
    "qwen3_next": ModelClass("Qwen3NextForCausalLM", _QWEN_MOE, has_layer_types=True),
    "qwen3_5_text": ModelClass("Qwen3_5ForCausalLM", _QWEN3_5, has_layer_types=True),
    "qwen3_5_moe_text": ModelClass("Qwen3_5MoeForCausalLM", _QWEN3_5, has_layer_types=True),
    "nemotron_h": ModelClass("NemotronHForCausalLM", ("n_routed_experts",)),
}
