"""What the deepspeed and lightning engines share: a script of the user's, or else our example."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from configurator.engines.command import JOB_FOLDER, TRAINER_METRICS, Command, Support, Under, Word
from configurator.engines.megatron_data import TOKENIZER_SUFFIXES, names_text, tokenizer_obstacles
from configurator.fields import leaves, nested
from configurator.files.tables import json_text
from configurator.huggingface.writing import config_text, model_support, unwritten_features
from configurator.megatron.releases import OLDEST
from configurator.recipes.schema import Recipe, Training

MODEL_NAME = "config.json"
SETTINGS_NAME = "training.json"
_EXAMPLES = Path(__file__).parent.parent / "examples"
_EXAMPLE_MODULES = ("example_data.py", "example_run.py")
# Training settings of what is not built here.
_MEGATRON_ONLY = (
    *("mtp_loss", "selection_bias_rate", "lora_rank", "lora_targets", "batch_schedule"),
    *("branch", "schedule.decay_steps", "schedule.decay_shape"),
)


def _settings(recipe: Recipe) -> dict[str, Any]:
    """Return the contents of training.json: all that a script needs of the recipe."""
    model_keys = ("architecture", "vocab", "sentence_head", "token_types")
    layout_keys = ("dp", "mbs", "zero", "offload", "recompute")
    training = leaves(asdict(recipe.training))
    return {
        "format": 1,
        "engine": recipe.launch.engine,
        **{key: getattr(recipe.model, key) for key in model_keys},
        **{key: getattr(recipe.layout, key) for key in layout_keys},
        "steps": recipe.training.steps,
        **nested({key: x for key, x in training if key not in _MEGATRON_ONLY}),
    }


def _example(name: str) -> str:
    """Return an example's source, with imports that work outside this package."""
    source = (_EXAMPLES / name).read_text(encoding="utf-8")
    return source.replace("from configurator.examples.", "from ")


def script_command(
    recipe: Recipe, example: str, arguments: Sequence[Word], files: Mapping[str, str]
) -> Command:
    launch = recipe.launch
    files = {**files, SETTINGS_NAME: json_text(_settings(recipe))}
    if not model_support(recipe.model).obstacles:
        files[MODEL_NAME] = config_text(recipe.model)
    if not launch.entrypoint:
        files |= {name: _example(name) for name in (example, *_EXAMPLE_MODULES)}
    own = launch.entrypoint
    if own and own.startswith("-"):  # it would be taken for a flag
        own = f"./{own}"
    return Command(
        entry_point=own or Under(JOB_FOLDER, example),
        arguments=[*arguments, *launch.extra_args],
        env=launch.env,
        processes_per_node=recipe.cluster.ranks_per_node,
        files=files,
        log_metrics=TRAINER_METRICS,
    )


def _megatron_settings(training: Training) -> list[str]:
    """Return the settings that only the engines on Megatron follow."""
    is_set = {
        "mode=sft": training.mode == "sft",
        "training.optimizer.name=muon": training.optimizer.name == "muon",
        "training.schedule.decay=wsd": training.schedule.decay == "wsd",
        "batch_schedule": training.batch_grows,
        "branch": training.branch,
    }
    return [setting for setting, holds in is_set.items() if holds]


def script_refusals(recipe: Recipe) -> list[str]:
    precision, engine = recipe.training.precision, recipe.launch.engine
    # Not even for a script of the user's: the memory of transformers' layers would be a guess.
    if features := unwritten_features(recipe.model):
        return [f"engine={engine} does not plan a model with {features}. Use engine=megatron-lm"]
    if recipe.training.mode == "lora":
        return [f"mode=lora is not a setting of engine={engine}. Use engine=bridge"]
    if settings := _megatron_settings(recipe.training):
        return [f"{settings[0]} is not a setting of engine={engine}. Use engine=megatron-core"]
    way_out = f"is not a setting of engine={engine}. Use {{}}, or engine=megatron-lm"
    if recipe.training.is_quantized:
        return [f"precision={precision} {way_out.format('bf16')}"]
    if recipe.training.optimizer_state_precision == "bf16":
        return [f"optimizer_state_precision=bf16 {way_out.format('fp32')}"]
    if precision == "fp16" and recipe.cluster.gpu.is_cpu:
        return [f"precision=fp16 needs GPUs under engine={engine}. On a CPU, use fp32 or bf16"]
    return []


def _data_obstacles(recipe: Recipe) -> list[str]:
    training, obstacles = recipe.training, tokenizer_obstacles(recipe)
    if names_text(recipe) and not training.tokenizer and not obstacles:
        obstacles.append("text data needs its tokenizer; set tokenizer=")
    if training.data and (training.tokenizer or "").endswith(TOKENIZER_SUFFIXES):
        obstacles.append(
            "the example needs a Hugging Face name or folder as tokenizer=, not a file"
        )
    return obstacles


def script_support(recipe: Recipe, left_to_script: str, warnings: Sequence[str] = ()) -> Support:
    """Return an engine's support. `left_to_script` names what its own file cannot hold."""
    launch, model, warnings = recipe.launch, model_support(recipe.model), [*warnings]
    if launch.megatron_path:
        warnings.append("megatron_path is not used: it is for engine=megatron-lm.")
    if launch.megatron != OLDEST:
        warnings.append("megatron is not used: this engine does not run Megatron.")
    if launch.entrypoint:
        warnings.append(
            f"Your script must set {left_to_script}. It finds the recipe's in "
            f"${JOB_FOLDER}/{SETTINGS_NAME}."
        )
        if launch.entrypoint.startswith("~"):
            warnings.append("entrypoint is passed on as it is: ~ will not be expanded.")
        if model.obstacles:  # the script may build what transformers cannot
            warnings.append(f"No {MODEL_NAME} is written: {model.obstacles[0]}.")
    elif obstacles := (*model.obstacles, *_data_obstacles(recipe)):
        return Support((), obstacles, ())
    elif recipe.training.data_cache:
        warnings.append("data_cache is not used: the example keeps no index.")
    return Support(model.substitutions, (), (*model.warnings, *warnings))
