"""Choices that take several of Megatron's settings. Each is written and read side by side."""

import itertools
import re
from typing import Any

from configurator.errors import InputError
from configurator.layouts.splits import ChunkLayers
from configurator.megatron.releases import at_least
from configurator.megatron.setting import Config, FlagValues
from configurator.recipes.schema import MAX_LAYERS, Model
from configurator.recipes.yarn import yarn_attention_factor, yarn_mscale

POSITION_TYPES = {"learned": "learned_absolute", "rope": "rope", "relative": "relative"}
ACTIVATION_FLAGS = ("--swiglu", "--quick-geglu", "--squared-relu")
ZERO_FIELDS = ("use_distributed_optimizer", "use_megatron_fsdp", "data_parallel_sharding_strategy")
LLAMA3_FACTOR, LLAMA3_POSITIONS = 8.0, 8192  # Megatron's default factor, and its only length
# Megatron-LM 0.18 accepts the position type, and then cannot build the model. The other engines go
# by the same release, since stored jobs for earlier ones have trained with plain RoPE.
YARN_SINCE = "0.19"
_FSDP_STRATEGIES = {1: "optim", 2: "optim_grads", 3: "optim_grads_params"}
_MAX_LAYOUT_LETTERS = 8 * MAX_LAYERS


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
    activation = "silu" if swiglu else "relu2" if relu2 else "gelu"
    return {"activation": activation, "gated": swiglu or (geglu and not relu2)}


def can_run_yarn(model: Model, release: str) -> bool:
    return at_least(release, YARN_SINCE) and model.rope_fraction == 1  # it rotates whole heads


def position_config(model: Model, release: str) -> Config:
    """Return the settings of the positions. A scaling that Megatron lacks leaves plain RoPE."""
    config: dict[str, Any] = {"position_embedding_type": POSITION_TYPES[model.position]}
    scaling = model.rope_scaling if model.position == "rope" else None
    if scaling and scaling.kind == "llama3":
        config |= {"rope_scaling": True, "rope_scaling_factor": scaling.factor}
    elif scaling and scaling.kind == "linear":
        config["seq_len_interpolation_factor"] = whole_if_possible(scaling.factor)
    elif scaling and scaling.kind == "yarn" and can_run_yarn(model, release):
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
        "original_positions": config["yarn_original_max_position_embeddings"] or 4096,
        "beta_fast": config["yarn_beta_fast"] or 32.0,
        "beta_slow": config["yarn_beta_slow"] or 1.0,
        "truncate": config["yarn_correction_range_round_to_int"],
        "attention_factor": None if scales == (1, 0) else yarn_attention_factor(factor, *scales),
    }


def whole_if_possible(number: float) -> float:
    return number if number % 1 else round(number)


def window_size(window: int) -> tuple[int, int]:
    """Return the keys before and after a query. A recipe's window counts the query's own too."""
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
    """Return a layout's `recompute` and `recompute_layers` for the settings above."""
    is_limited = mode == "full" and method == "block"
    return mode or "none", min(layers, MAX_LAYERS) if layers and is_limited else None


def layout_string(chunk_layers: ChunkLayers) -> str:
    """Return the chunks in the order in which a micro-batch meets them: `Et*7|t*8|t*8|t*7L`."""
    in_order = itertools.chain.from_iterable(zip(*chunk_layers, strict=True))
    chunks = [f"t*{layers}" if layers > 1 else "t" * layers for layers in in_order]
    return "E" + "|".join(chunks) + "L"


def chunks_in(text: str) -> list[int] | None:
    """Return the layers of each chunk of a layout string, or None if it is of another form."""
    text = text.replace(",", "")
    for pattern in (r"\(([^()]+)\)\*(\d{1,4})", r"(.)\*(\d{1,4})"):
        added = sum(len(part) * int(times) for part, times in re.findall(pattern, text))
        if len(text) + added > _MAX_LAYOUT_LETTERS:
            raise InputError(
                f"--pipeline-model-parallel-layout is beyond the limit of {MAX_LAYERS} layers."
            )
        text = re.sub(pattern, lambda match: match[1] * int(match[2]), text)
    return [x.count("t") for x in text.split("|")] if re.fullmatch(r"E[t|]*L", text) else None
