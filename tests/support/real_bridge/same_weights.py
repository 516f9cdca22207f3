"""Give a Megatron model the weights of transformers', for the layers that only Bridge has."""

import torch


def _qkv(attention, config):
    """Megatron keeps each KV head next to its queries."""
    parts = attention.q_proj, attention.k_proj, attention.v_proj
    groups = [x.weight.unflatten(0, (config.num_query_groups, -1)) for x in parts]
    return torch.cat(groups, dim=1).flatten(0, 1)


def _attention(layer, config):
    attention = layer.self_attn
    if not config.multi_latent_attention:
        norms = {x: getattr(attention, f"{x}_norm", None) for x in "qk"}
        return {
            "linear_qkv.layer_norm_weight": layer.input_layernorm.weight,
            "linear_qkv.weight": _qkv(attention, config),
            **{f"{x}_layernorm.weight": norm.weight for x, norm in norms.items() if norm},
        }
    modules = {
        "linear_q_down_proj": attention.q_a_proj,
        "q_layernorm": attention.q_a_layernorm,
        "linear_q_up_proj": attention.q_b_proj,
        "linear_kv_down_proj": attention.kv_a_proj_with_mqa,
        "kv_layernorm": attention.kv_a_layernorm,
        "linear_kv_up_proj": attention.kv_b_proj,
    }
    weights = {f"{name}.weight": module.weight for name, module in modules.items()}
    for name, weight in attention.indexer.named_parameters() if attention.indexer else ():
        prefix = "" if name.startswith("k_norm") else "linear_"
        weights[f"core_attention.indexer.{prefix}{name}"] = weight
    return weights


def _dense(mlp, prefix=""):
    return {
        f"{prefix}linear_fc1.weight": torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
        f"{prefix}linear_fc2.weight": mlp.down_proj.weight,
    }


def _ffn(mlp):
    if not hasattr(mlp, "experts"):
        return _dense(mlp)
    return {
        "router.weight": mlp.gate.weight,
        "experts.linear_fc1.weight": mlp.experts.gate_up_proj,
        "experts.linear_fc2.weight": mlp.experts.down_proj,
        **(_dense(mlp.shared_experts, "shared_experts.") if hasattr(mlp, "shared_experts") else {}),
    }


def _layer(layer, config):
    before_ffn = getattr(layer, "pre_feedforward_layernorm", layer.post_attention_layernorm)
    norms = {
        "input_layernorm.weight": layer.input_layernorm,
        "self_attention.linear_proj.post_layernorm.weight": layer.post_attention_layernorm,
        "pre_mlp_layernorm.weight": before_ffn,
        "mlp.linear_fc1.layer_norm_weight": before_ffn,
        "mlp.linear_fc2.post_layernorm.weight": getattr(layer, "post_feedforward_layernorm", None),
    }
    return {
        **{name: norm.weight for name, norm in norms.items() if norm},
        **{f"self_attention.{name}": x for name, x in _attention(layer, config).items()},
        "self_attention.linear_proj.weight": layer.self_attn.o_proj.weight,
        **{f"mlp.{name}": x for name, x in _ffn(layer.mlp).items()},
    }


def copy_weights(theirs, ours):
    weights = {
        "embedding.word_embeddings.weight": theirs.model.embed_tokens.weight,
        "decoder.final_layernorm.weight": theirs.model.norm.weight,
        "output_layer.weight": theirs.lm_head.weight,
    }
    for index, layer in enumerate(theirs.model.layers):
        weights |= {f"decoder.layers.{index}.{k}": x for k, x in _layer(layer, ours.config).items()}
    for name, weight in ours.named_parameters():
        weight.copy_(weights[name])
