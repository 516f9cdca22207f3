"""One name for each tensor, whichever of Megatron's layers and releases saved it.

Jobs carry this file, so it imports only the standard library.
"""

import re

# Megatron's other names for what the map has one key for. Checkpoints name a norm after the
# product that Transformer Engine fuses it with.
_SYNONYMS = {
    r"\.(transformer_layer|mtp_model_layer)\.(?!layers)": ".layers.0.",
    r"\.mtp_model_layer\.": ".",
    r"\.final_norm\.": ".final_layernorm.",
    r"(?<=\d\.)norm\.": "input_layernorm.",
    r"(self_attention|mixer)\.(linear_qkv|in_proj)\.layer_norm_": "input_layernorm.",
    r"mlp\.linear_fc1\.layer_norm_": "pre_mlp_layernorm.",
    r"linear_(q|kv)_up_proj\.layer_norm_": r"\1_layernorm.",
}
_LAYERS, _EXPERTS = re.compile(r"decoder\.layers\.\D"), ".experts.experts."


def stacked_axes(key: str) -> int:
    """Count the leading axes along which like layers, and experts, are stacked under one key."""
    return bool(_LAYERS.match(key)) + (_EXPERTS in key)


def map_key(key: str, index: tuple[int, ...]) -> str:
    """Return the key that `huggingface/weight_map.py` has for the tensor at `index` of a stack."""
    if _LAYERS.match(key):
        key = key.replace("layers.", f"layers.{index[0]}.", 1)
    if _EXPERTS in key:
        key = key.replace(_EXPERTS, f".experts.{index[-1]}.")
    for pattern, replacement in _SYNONYMS.items():
        key = re.sub(pattern, replacement, key)
    return key
