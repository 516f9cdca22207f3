"""Latent attention without Transformer Engine, sharded and named as it is with it.

Megatron's local spec splits the down projections over tp, and gathers their output as if every
rank had the same gradient for it. But each rank's heads add their own part to the gradient of the
one RoPE key, so all parts but one are lost. With whole projections Megatron takes another path,
which sums them under sequence parallelism.
"""

from dataclasses import replace
from typing import Any

from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.identity_op import IdentityOp

from configurator.train.latent_experts import WholeLinear


def with_whole_down_projections(local_spec: Any, config: Any, *, has_experts: bool) -> Any:
    """Return a copy of a local layer's spec, whose checkpoints have Transformer Engine's keys."""
    # The module knows a whole projection only by this name.
    multi_latent_attention.TELinear = WholeLinear
    attention = local_spec.submodules.self_attention
    parts = replace(
        attention.submodules,
        linear_q_down_proj=WholeLinear,
        linear_kv_down_proj=WholeLinear,
        q_layernorm=attention.submodules.q_layernorm if config.q_lora_rank else IdentityOp,
    )
    fused_norms = {
        "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
        "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
    }
    if not has_experts:
        fused_norms["pre_mlp_layernorm."] = "mlp.linear_fc1.layer_norm_"
    layer = replace(
        local_spec.submodules,
        self_attention=replace(attention, submodules=parts),
        sharded_state_dict_keys_map=fused_norms,
    )
    return replace(local_spec, submodules=layer)
