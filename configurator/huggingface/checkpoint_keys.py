"""The keys of Megatron's checkpoints, as weight_map.py spells them."""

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


def map_key(key: str, index: tuple[int, ...]) -> str:
    """Return the map's key for a shard. Like layers, and experts, are stacked under one key."""
    if re.match(r"decoder\.layers\.\D", key):
        key = key.replace("layers.", f"layers.{index[0]}.", 1)
    if ".experts.experts." in key:
        key = key.replace(".experts.experts.", f".experts.{index[-1]}.")
    for pattern, replacement in _SYNONYMS.items():
        key = re.sub(pattern, replacement, key)
    return key
