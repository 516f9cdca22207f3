"""Hugging Face safetensors of the GPT-2 and Llama architectures, as Megatron arranges them."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open

from configurator.errors import InputError
from configurator.huggingface.weight_files import check_weights
from configurator.recipes.schema import Model

_QKV = "self_attention.linear_qkv"
# Megatron's module: GPT-2's, and Llama's whose rows are joined to make it.
_OUTSIDE_LAYERS = {
    "embedding.word_embeddings": ("wte", "embed_tokens"),
    "embedding.position_embeddings": ("wpe", ""),
    "decoder.final_layernorm": ("ln_f", "norm"),
    "output_layer": ("lm_head", "lm_head"),
}
_IN_LAYERS = {
    "input_layernorm": ("ln_1", "input_layernorm"),
    _QKV: ("attn.c_attn", "self_attn.q_proj self_attn.k_proj self_attn.v_proj"),
    "self_attention.q_layernorm": ("", "self_attn.q_norm"),
    "self_attention.k_layernorm": ("", "self_attn.k_norm"),
    "self_attention.linear_proj": ("attn.c_proj", "self_attn.o_proj"),
    "pre_mlp_layernorm": ("ln_2", "post_attention_layernorm"),
    "mlp.linear_fc1": ("mlp.c_fc", "mlp.gate_proj mlp.up_proj"),
    "mlp.linear_fc2": ("mlp.c_proj", "mlp.down_proj"),
}
# Checkpoints name a norm after the product that Transformer Engine fuses it with.
_FUSED_NORMS = {
    f"{_QKV}.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


def open_weights(path: Path, model: Model) -> Callable[[str, tuple[int, ...]], torch.Tensor]:
    """A reader of whole tensors, by key of `sharded_state_dict()` and (global layer,) or ()."""
    stored = check_weights(path, model)
    is_gpt2 = model.position == "learned"

    def load(name: str) -> torch.Tensor:
        with safe_open(stored[name].file, framework="pt") as file:
            tensor: torch.Tensor = file.get_tensor(stored[name].name)
        return tensor

    def read(key: str, indices: tuple[int, ...]) -> torch.Tensor:
        name = key.removeprefix("decoder.layers.")
        for fused, plain in _FUSED_NORMS.items():
            name = name.replace(fused, plain)
        module, _, kind = name.rpartition(".")
        if module == "output_layer" and model.tied:
            module = "embedding.word_embeddings"
        table = _IN_LAYERS if indices else _OUTSIDE_LAYERS
        prefix = f"{'h' if is_gpt2 else 'layers'}.{indices[0]}." if indices else ""
        sources = table.get(module, ("", ""))[0 if is_gpt2 else 1].split()
        names = [f"{prefix}{source}.{kind}" for source in sources]
        # Megatron has one switch for several biases; one that the model lacks is zero.
        if kind == "bias" and names and not any(name in stored for name in names):
            weight = read(key.removesuffix("bias") + "weight", indices)
            return weight.new_zeros(len(weight))
        if not names or not all(name in stored for name in names):
            raise InputError(f"{path} has no tensor for {key}. Plan with model={path}.")
        parts = [load(name) for name in names]
        if is_gpt2 and indices:
            parts = [parts[0].t()]  # its Conv1D holds (inputs, outputs)
        if module != _QKV:
            return torch.cat(parts)
        # Each group's queries, then its key, then its value, so that tp can cut between groups.
        thirds = parts[0].chunk(3) if is_gpt2 else parts
        groups = [torch.unflatten(third, 0, (model.kv_heads, -1)) for third in thirds]
        return torch.cat(groups, dim=1).flatten(0, 1)

    return read
