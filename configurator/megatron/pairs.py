"""Converts both ways between a recipe's choices and groups of Megatron's settings."""

import re
from typing import Any

from configurator.megatron.releases import at_least
from configurator.megatron.setting import Config, FlagValues
from configurator.recipes.schema import MAX_LAYERS, Model
from configurator.recipes.yarn import (
    latent_mscales,
    yarn_attention_factor,
    yarn_mscale,
    yarn_softmax_factor,
)

POSITION_TYPES = {
    "learned": "learned_absolute",
    "rope": "rope",
    "relative": "relative",
    "none": "none",
}
ACTIVATION_FLAGS = ("--swiglu", "--quick-geglu", "--squared-relu")
ZERO_FIELDS = ("use_distributed_optimizer", "use_megatron_fsdp", "data_parallel_sharding_strategy")
LLAMA3_FACTOR, LLAMA3_POSITIONS = 8.0, 8192  # Megatron's default factor, and its only length
# Megatron-LM 0.18 accepts the position type, and then cannot build the model. With older models
# the other engines go by the same release, since stored jobs have trained with plain RoPE.
YARN_SINCE = "0.19"
_FSDP_STRATEGIES = {1: "optim", 2: "optim_grads", 3: "optim_grads_params"}
YARN_POSITIONS = 4096  # Megatron's default for the length before scaling


def activation_flags(activation: str, config: Config, _release: str) -> FlagValues:
    """Return the nearest activation that Megatron-LM has a flag for. Without one it runs GELU."""
    gated, unfused = config["gated_linear_unit"], not config["bias_activation_fusion"]
    swiglu, relu2 = gated and activation == "silu", not gated and activation == "relu2"
    # The GELU fusion is on by default wherever there are biases.
    might_fuse_gelu = not swiglu and (gated or relu2 or config["add_bias_linear"])
    return {
        **dict(zip(ACTIVATION_FLAGS, (swiglu, gated and not swiglu, relu2), strict=True)),
        "--no-bias-gelu-fusion": unfused and might_fuse_gelu,
        "--no-bias-swiglu-fusion": unfused and swiglu,
    }


def activation_of(swiglu: bool, geglu: bool, relu2: bool) -> dict[str, Any]:
    """Return the fields of a `Model` for `ACTIVATION_FLAGS`."""
    activation = "silu" if swiglu else "relu2" if relu2 else "quick_gelu" if geglu else "gelu"
    return {"activation": activation, "gated": swiglu or (geglu and not relu2)}


def can_scale_rope(model: Model, kind: str, release: str) -> bool:
    """Return whether megatron-core's model of this shape has that kind of RoPE scaling."""
    if model.hybrid_pattern:
        return False
    if model.latent_attention:  # which has a RoPE of its own
        return kind == "yarn"
    if kind != "yarn":
        return kind in ("llama3", "linear")
    is_due = at_least(release, YARN_SINCE) or model.has_extensions
    return is_due and model.rope_fraction == 1  # it rotates whole heads


def position_config(model: Model, release: str) -> Config:
    """Return the settings of the positions. A scaling that Megatron lacks leaves plain RoPE."""
    config: dict[str, Any] = {"position_embedding_type": POSITION_TYPES[model.position]}
    if model.latent_attention:
        # Its scale follows from YaRN's settings. From 0.21 on, `softmax_scale` would multiply it.
        return {**config, "softmax_scale": None, **_latent_rope_config(model)}
    scaling = model.rope_scaling if model.position == "rope" else None
    if not (scaling and can_scale_rope(model, scaling.kind, release)):
        return config
    if scaling.kind == "llama3":
        config |= {"rope_scaling": True, "rope_scaling_factor": scaling.factor}
    elif scaling.kind == "linear":
        config["seq_len_interpolation_factor"] = whole_if_possible(scaling.factor)
    else:
        config |= {
            "position_embedding_type": "yarn",
            "yarn_rotary_scaling_factor": scaling.factor,
            "yarn_original_max_position_embeddings": scaling.original_positions
            or model.max_positions,
            "yarn_beta_fast": scaling.beta_fast,
            "yarn_beta_slow": scaling.beta_slow,
            "yarn_mscale": yarn_mscale(scaling.factor, scaling.attention_factor),
            "yarn_mscale_all_dim": 0.0,
            "yarn_correction_range_round_to_int": scaling.truncate,
        }
    return config


def position_of(config: Config) -> dict[str, Any]:
    """Return the fields of a `Model` for the settings of `position_config`."""
    kind = config["position_embedding_type"]
    position = next((ours for ours, name in POSITION_TYPES.items() if name == kind), "rope")
    scaling = None
    if kind == "yarn":
        scaling = _yarn_of(config)
    elif kind == "rope" and config["rope_scaling"]:
        factor = config["rope_scaling_factor"] or LLAMA3_FACTOR
        scaling = {"kind": "llama3", "factor": factor, "original_positions": LLAMA3_POSITIONS}
    elif kind == "rope" and (factor := config["seq_len_interpolation_factor"]):
        scaling = {"kind": "linear", "factor": factor, "original_positions": None}
    whole_heads = {"rope_fraction": 1.0} if kind == "yarn" else {}
    return {"position": position, "rope_scaling": scaling, **whole_heads}


def _yarn_of(config: Config) -> dict[str, Any]:
    factor = config["yarn_rotary_scaling_factor"]
    scales = config["yarn_mscale"], config["yarn_mscale_all_dim"]
    return {
        "kind": "yarn",
        "factor": factor,
        # Megatron-LM fills in these three defaults after it has parsed its flags.
        "original_positions": config["yarn_original_max_position_embeddings"] or YARN_POSITIONS,
        "beta_fast": config["yarn_beta_fast"] or 32.0,
        "beta_slow": config["yarn_beta_slow"] or 1.0,
        "truncate": config["yarn_correction_range_round_to_int"],
        "attention_factor": None if scales == (1, 0) else yarn_attention_factor(factor, *scales),
    }


def _latent_rope_config(model: Model) -> Config:
    scaling = model.rope_scaling
    if not scaling or scaling.kind != "yarn":
        # The default is YaRN by 40, whose factor would reach the softmax under either type.
        return {"rope_type": "rope", "rotary_scaling_factor": 1.0}
    softmax_factor = model.attention_scale * model.head_dim**0.5 if model.attention_scale else 1
    mscale, all_dim = latent_mscales(scaling.factor, scaling.attention_factor, softmax_factor)
    return {
        "rope_type": "yarn",
        "rotary_scaling_factor": scaling.factor,
        "mscale": mscale,
        "mscale_all_dim": all_dim,
        "original_max_position_embeddings": scaling.original_positions or model.max_positions,
        "beta_fast": scaling.beta_fast,
        "beta_slow": scaling.beta_slow,
    }


def latent_attention_of(config: Config) -> dict[str, Any]:
    """Return the fields of a `Model` that latent attention's flags decide, beside its section."""
    head_dim = config["qk_head_dim"] + config["qk_pos_emb_head_dim"]
    factor, all_dim = config["rotary_scaling_factor"], config["mscale_all_dim"]
    softmax_factor, scales = yarn_softmax_factor(factor, all_dim), (config["mscale"], all_dim)
    yarn = {
        "kind": "yarn",
        "factor": factor,
        "original_positions": config["original_max_position_embeddings"] or YARN_POSITIONS,
        "attention_factor": None if scales == (1, 0) else yarn_attention_factor(factor, *scales),
    }
    return {
        "head_dim": head_dim,
        "position": "rope",  # whatever --position-embedding-type says
        "rope_fraction": 1.0,
        "rope_scaling": yarn if config["rope_type"] != "rope" and factor > 1 else None,
        "attention_scale": None if softmax_factor == 1 else softmax_factor * head_dim**-0.5,
    }


def softmax_comes_first(model: Model) -> bool:
    """Return `moe_router_pre_softmax`: the weights of the chosen experts are not normalised."""
    return model.router.scores == "softmax" and (model.top_k == 1 or not model.normalize_top_k)


def routing_of(config: Config, top_k: int) -> dict[str, Any]:
    """Return the fields of a `Model` for the rows of `ROUTER` and `moe_router_pre_softmax`."""
    scores, top_groups = config["moe_router_score_function"], config["moe_router_group_topk"]
    router = {
        "scores": scores,
        "selection_bias": "buffer" if config["moe_router_enable_expert_bias"] else "none",
        "groups": (top_groups and config["moe_router_num_groups"]) or 1,
        "top_groups": top_groups or 1,
        "scale": config["moe_router_topk_scaling_factor"] or 1.0,
        "weighs_input": config["moe_apply_probs_on_input"],
    }
    normalises = top_k > 1 if scores == "sigmoid" else not config["moe_router_pre_softmax"]
    return {"router": router, "normalize_top_k": normalises}


def whole_if_possible(number: float) -> float:
    return number if number % 1 else round(number)


def window_size(window: int) -> tuple[int, int]:
    """Return Megatron's (left, right) window. A recipe's window includes the query itself."""
    return window - 1, 0


def window_of(text: str) -> int | None:
    """Return the recipe's window for `--window-size`, or None if it is not a causal one."""
    before = re.fullmatch(r"\(?(\d{1,9}), ?0\)?", text)
    return int(before[1]) + 1 if before else None


def zero_config(zero: int) -> Config:
    return {
        "use_distributed_optimizer": zero > 0,
        "use_megatron_fsdp": zero > 1,
        "data_parallel_sharding_strategy": _FSDP_STRATEGIES[zero] if zero > 1 else None,
        "ckpt_format": "fsdp_dtensor" if zero > 1 else "torch_dist",
    }


def zero_of(config: Config) -> int:
    stages = {strategy: zero for zero, strategy in _FSDP_STRATEGIES.items()}
    of_fsdp = stages.get(config["data_parallel_sharding_strategy"], 0)
    return max(
        int(config["use_distributed_optimizer"]), of_fsdp if config["use_megatron_fsdp"] else 0
    )


def recompute_config(mode: str, layers: int | None) -> Config:
    full = mode == "full"
    return {
        "recompute_granularity": None if mode == "none" else mode,
        "recompute_method": ("block" if layers else "uniform") if full else None,
        "recompute_num_layers": (layers or 1) if full else None,
    }


def recompute_of(
    mode: str | None, method: str | None, layers: int | None
) -> tuple[str, int | None]:
    """Return a layout's `recompute` and `recompute_layers` for Megatron's three settings."""
    is_limited = mode == "full" and method == "block"
    return mode or "none", min(layers, MAX_LAYERS) if layers and is_limited else None
