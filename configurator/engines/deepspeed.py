"""The engine that runs a script under DeepSpeed, from a ds_config.json."""

from dataclasses import replace
from typing import Any

from configurator.cost import deepspeed as buffers
from configurator.engines.command import JOB_FOLDER, Command, Engine, Support, Under
from configurator.engines.data_parallel import DEEPSPEED_RULES, search_values
from configurator.engines.own_script import (
    script_command,
    script_refusals,
    script_support,
)
from configurator.files.tables import json_text
from configurator.layouts.rules import Rule
from configurator.recipes.schema import Recipe

CONFIG_NAME = "ds_config.json"
_SHORTEST_WARMUP_STEPS = 2  # DeepSpeed refuses 0, and makes 2 of 1
# In 0.20.3, engine.backward scales the loss only for ZeRO's optimizers, yet every step unscales.
_FP16_RULE = Rule(
    "deepspeed_fp16_stage",
    ("zero",),
    lambda r, x: (x.zero > 0) | (r.training.precision != "fp16"),
    "zero=0 with precision=fp16 needs another engine: DeepSpeed scales the loss only under ZeRO",
)


def _zero_optimization(recipe: Recipe) -> dict[str, Any]:
    layout, on_gpu = recipe.layout, not recipe.cluster.gpu.is_cpu
    zero: dict[str, Any] = {"stage": layout.zero}
    if layout.zero:
        zero |= {
            "overlap_comm": on_gpu,
            "contiguous_gradients": True,
            "reduce_bucket_size": buffers.REDUCE_BUCKET_PARAMETERS,
            "allgather_bucket_size": buffers.ALLGATHER_BUCKET_PARAMETERS,
        }
    if layout.zero == 3:
        zero |= {
            "stage3_prefetch_bucket_size": buffers.PREFETCH_BUCKET_PARAMETERS,
            "stage3_max_live_parameters": buffers.MAX_LIVE_PARAMETERS,
            "stage3_max_reuse_distance": buffers.MAX_LIVE_PARAMETERS,
            "sub_group_size": buffers.SUB_GROUP_PARAMETERS,
        }
    host = {"device": "cpu", "pin_memory": on_gpu}
    if layout.offload != "none":
        zero["offload_optimizer"] = dict(host)
    if layout.offload == "parameters":
        zero["offload_param"] = dict(host)
    return zero


def sharding_config(recipe: Recipe) -> dict[str, Any]:
    """Return the part of ds_config.json that Lightning's DeepSpeedStrategy also takes."""
    training = recipe.training
    config: dict[str, Any] = {"train_micro_batch_size_per_gpu": recipe.layout.mbs}
    if training.precision == "bf16":
        config["bf16"] = {"enabled": True}
        if training.grad_precision == "fp32" and recipe.layout.zero:  # stage 0 raises on the mix
            config["data_types"] = {"grad_accum_dtype": "fp32"}
    if training.precision == "fp16":  # 0: dynamic
        config["fp16"] = {"enabled": True, "loss_scale": 0, "initial_scale_power": 16}
    return config | {"zero_optimization": _zero_optimization(recipe)}


def _optimizer(recipe: Recipe) -> dict[str, Any]:
    adam = recipe.training.optimizer
    settings = {
        "lr": recipe.training.lr,
        "betas": [adam.beta1, adam.beta2],
        "eps": adam.eps,
        "weight_decay": adam.weight_decay,
    }
    # DeepSpeed's own Adam is compiled on first use, which is worth its minutes only with GPUs.
    return {"type": "AdamW", "params": settings | {"torch_adam": recipe.cluster.gpu.is_cpu}}


def _scheduler(recipe: Recipe) -> dict[str, Any] | None:
    training, schedule = recipe.training, recipe.training.schedule
    warmup_steps = max(schedule.warmup_steps, _SHORTEST_WARMUP_STEPS)
    decay_steps, min_fraction = training.steps - schedule.warmup_steps, schedule.min_lr_fraction
    warmup = {"warmup_num_steps": warmup_steps, "warmup_type": "linear"}  # the default is log
    if schedule.decay == "inverse-square-root":
        return None
    if schedule.decay == "cosine":
        ratios = {"warmup_min_ratio": 0.0, "cos_min_ratio": min_fraction}
        total = {"total_num_steps": warmup_steps + decay_steps}
        return {"type": "WarmupCosineLR", "params": warmup | ratios | total}
    rates = {"warmup_min_lr": 0.0, "warmup_max_lr": training.lr}
    if schedule.decay == "constant" or min_fraction == 1:
        return {"type": "WarmupLR", "params": warmup | rates}
    # WarmupDecayLR has no minimum, so its length is stretched to reach ours at the last step.
    total = {"total_num_steps": warmup_steps + round(decay_steps / (1 - min_fraction))}
    return {"type": "WarmupDecayLR", "params": warmup | rates | total}


def deepspeed_config(recipe: Recipe) -> dict[str, Any]:
    scheduler = _scheduler(recipe)
    return {
        "train_batch_size": recipe.training.gbs,
        "gradient_accumulation_steps": recipe.microbatches,
        **sharding_config(recipe),
        "gradient_clipping": recipe.training.optimizer.clip_grad,
        "optimizer": _optimizer(recipe),
        **({"scheduler": scheduler} if scheduler else {}),
    }


def command(recipe: Recipe) -> Command:
    arguments = ("--deepspeed_config", Under(JOB_FOLDER, CONFIG_NAME))
    files = {CONFIG_NAME: json_text(deepspeed_config(recipe))}
    script = script_command(recipe, "train_deepspeed.py", arguments, files)
    device = {"DS_ACCELERATOR": "cpu"} if recipe.cluster.gpu.is_cpu else {}
    return replace(script, env={**device, **script.env})


def refusals(recipe: Recipe) -> list[str]:
    reasons = script_refusals(recipe)
    if recipe.launch.entrypoint and _scheduler(recipe) is None:
        reasons.append(
            "training.schedule.decay=inverse-square-root cannot be written into ds_config.json: "
            "DeepSpeed has no such scheduler. Choose cosine, linear or constant"
        )
    return reasons


def gradient_warnings(recipe: Recipe) -> list[str]:
    training = recipe.training
    if (training.precision, training.grad_precision, recipe.layout.zero) == ("bf16", "fp32", 0):
        return ["With zero=0 DeepSpeed accumulates gradients in bf16, despite grad_precision=fp32."]
    if training.precision == "fp16":
        return ["DeepSpeed accumulates fp16 gradients in fp16, despite grad_precision=fp32."]
    return []


def support(recipe: Recipe) -> Support:
    warnings, warmup_steps = gradient_warnings(recipe), recipe.training.schedule.warmup_steps
    if recipe.launch.entrypoint and warmup_steps < _SHORTEST_WARMUP_STEPS:
        warnings.append(
            f"DeepSpeed warms up for at least {_SHORTEST_WARMUP_STEPS} steps, where "
            f"training.schedule.warmup_steps={warmup_steps}."
        )
    return script_support(recipe, "the model, data, steps, recomputation and checkpoints", warnings)


ENGINE = Engine((*DEEPSPEED_RULES, _FP16_RULE), support, command, refusals, search_values)
