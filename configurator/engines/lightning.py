"""The engine that runs a LightningCLI script, from a trainer.yaml."""

from dataclasses import replace
from typing import Any

import yaml

from configurator.engines.command import JOB_FOLDER, Command, Engine, Support, Under
from configurator.engines.data_parallel import LIGHTNING_RULES, search_values
from configurator.engines.deepspeed import gradient_warnings, sharding_config
from configurator.engines.own_script import (
    script_command,
    script_refusals,
    script_support,
)
from configurator.files.recipe_file import comment_lines
from configurator.recipes.schema import Recipe

CONFIG_NAME = "trainer.yaml"
_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed", "fp32": "32-true"}


def _strategy(recipe: Recipe) -> dict[str, Any]:
    """Return Lightning's strategy. ZeRO uses DeepSpeed: FSDPStrategy cannot clip by norm."""
    strategies = "lightning.pytorch.strategies"
    if recipe.layout.zero:
        config = {"config": sharding_config(recipe)}
        return {"class_path": f"{strategies}.DeepSpeedStrategy", "init_args": config}
    without_copies = {"gradient_as_bucket_view": True}
    return {"class_path": f"{strategies}.DDPStrategy", "dict_kwargs": without_copies}


def trainer_config(recipe: Recipe) -> dict[str, Any]:
    """Return the contents of trainer.yaml, using only keys that every LightningCLI has."""
    training, cluster, validation = recipe.training, recipe.cluster, recipe.training.validation
    micro_batches = recipe.microbatches  # Lightning counts its intervals in these
    trainer = {
        "accelerator": "cpu" if cluster.gpu.is_cpu else "cuda",
        "devices": cluster.ranks_per_node,
        "num_nodes": cluster.nodes,
        "strategy": _strategy(recipe),
        "precision": _PRECISIONS[training.precision],
        "accumulate_grad_batches": micro_batches,
        "gradient_clip_val": training.optimizer.clip_grad,
        "gradient_clip_algorithm": "norm",
        "max_steps": training.steps,
        "max_epochs": -1,
        "check_val_every_n_epoch": None,
        "val_check_interval": validation.every_steps * micro_batches,
        "limit_val_batches": validation.batches * micro_batches if validation.share else 0,
    }
    return {"seed_everything": training.seed, "trainer": trainer}


def command(recipe: Recipe) -> Command:
    batch = f"With batches of {recipe.layout.mbs} on each rank, a step has {recipe.training.gbs}."
    text = comment_lines([batch]) + yaml.safe_dump(trainer_config(recipe), sort_keys=False)
    arguments = (
        *("fit", "--config", Under(JOB_FOLDER, CONFIG_NAME)),
        *("--trainer.default_root_dir", Under(JOB_FOLDER, "")),
    )
    script = script_command(recipe, "train_lightning.py", arguments, {CONFIG_NAME: text})
    return replace(script, task_per_gpu=True)


def refusals(recipe: Recipe) -> list[str]:
    cluster, reasons = recipe.cluster, script_refusals(recipe)
    if cluster.gpus % cluster.ranks_per_node:
        reasons.append(
            f"gpus={cluster.gpus} does not fill nodes of {cluster.gpus_per_node}, and Lightning "
            "takes one number of devices for all nodes. Change gpus or gpus_per_node"
        )
    return reasons


def support(recipe: Recipe) -> Support:
    warnings = gradient_warnings(recipe) if recipe.layout.zero else []
    if recipe.training.grad_precision == "bf16" and not recipe.layout.zero:
        warnings.append(
            "With zero=0 Lightning keeps gradients in fp32, despite grad_precision=bf16."
        )
    if recipe.launch.entrypoint and recipe.layout.zero and recipe.microbatches > 1:
        warnings.append(
            "Lightning and DeepSpeed each divide the loss by accumulate_grad_batches, which "
            "weakens clipping. Your training_step should multiply by it once."
        )
    left = (
        f"batches of {recipe.layout.mbs} on each rank, and the model, data, optimizer, schedule, "
        "recomputation and checkpoints"
    )
    return script_support(recipe, left, warnings)


ENGINE = Engine(LIGHTNING_RULES, support, command, refusals, search_values)
