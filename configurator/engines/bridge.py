"""The engine that runs Megatron-Bridge's recipe runner."""

from dataclasses import replace
from importlib import resources

from configurator.engines.bridge_data import DATASET as CHAT_DATASET
from configurator.engines.bridge_data import with_packed_chats
from configurator.engines.bridge_features import (
    allocator_environment,
    feature_warnings,
    own_overrides,
)
from configurator.engines.bridge_finetuning import finetuning_warnings
from configurator.engines.bridge_overrides import overrides
from configurator.engines.bridge_providers import (
    BASE_RULES,
    VANILLA,
    base_obstacles,
    base_of,
    runner_recipe,
)
from configurator.engines.bridge_settings import (
    attention_environment,
    planned_settings,
    settings,
    tokenizer_warnings,
)
from configurator.engines.command import MEGATRON_METRICS, Command, Engine, Folder, Support, Under
from configurator.engines.environment import ENVIRONMENT_RULES, environment
from configurator.engines.initial_weights import init_fixes, with_initial_weights
from configurator.engines.megatron_data import data_warnings
from configurator.engines.megatron_models import model_notes, muon_fixes, on_release
from configurator.engines.megatron_saving import HOST_RULES
from configurator.engines.megatron_schedule import schedule_fixes, schedule_warnings
from configurator.engines.shipped_fixes import FIXES_FOLDER, fixes_files
from configurator.errors import shown
from configurator.layouts.lora_rules import LORA_RULES, lora_refusals
from configurator.layouts.packing_rules import packing_notes, stock_packing_refusals
from configurator.layouts.rules import RULES
from configurator.megatron.architecture_support import model_at_length, stock_obstacles
from configurator.megatron.flags import estimate_follows
from configurator.megatron.releases import NEWEST, OLDEST, at_least
from configurator.megatron.support import core_obstacles, core_substitutions, exact_release_hints
from configurator.recipes.kernels import precision_refusals
from configurator.recipes.schema import BRIDGE_MEGATRON, Model, Recipe

CHECKOUT = "BRIDGE_PATH"
COMMIT = "067f987df03b8355b03192d88d70f1709fedf51a"  # 0.7.0, whose runner is checked too
RUNNER = "scripts/training/run_recipe.py"
RECIPES_MODULE = "bridge_recipes"  # carried by the jobs whose base is not one of Bridge's recipes
FINETUNING_MODULE = "bridge_finetuning_recipes"
MOCK_DATASET, INDEXED_DATASET = "mock", "megatron-indexed"
# The runner's other options are short for overrides, and lose to ours without a word.
SWITCHES = ("--dry-run", "--deterministic", "--dump-env")
_NEWER_BRIDGE = "0.8.0"  # the first with a later megatron-core than that commit's


def _needs_newer_bridge(recipe: Recipe) -> bool:
    return not at_least(BRIDGE_MEGATRON, recipe.launch.megatron)


def _checkout(recipe: Recipe) -> Folder:
    version = f"release {_NEWER_BRIDGE}" if _needs_newer_bridge(recipe) else f"commit {COMMIT[:12]}"
    return Folder(
        recipe.launch.megatron_path or "Megatron-Bridge",
        f"Megatron-Bridge was not found. Set {CHECKOUT} to a checkout of "
        f"https://github.com/NVIDIA-NeMo/Megatron-Bridge at {version}",
    )


def _recipes_modules(recipe: Recipe) -> tuple[str, ...]:
    """Return the modules of recipes that the job carries. The first starts the runner."""
    if recipe.training.is_on_chats:
        return FINETUNING_MODULE, RECIPES_MODULE
    return () if base_of(recipe.model) is VANILLA else (RECIPES_MODULE,)


def _files(recipe: Recipe) -> dict[str, str]:
    lora_fixes = ("lora_fixes",) if recipe.training.mode == "lora" else ()
    files = fixes_files(
        *init_fixes(recipe), *lora_fixes, *muon_fixes(recipe), *schedule_fixes(recipe)
    )
    for name in (f"{module}.py" for module in _recipes_modules(recipe)):
        files[f"{FIXES_FOLDER}/{name}"] = (resources.files(__package__) / name).read_text("utf-8")
    return files


def _selection(recipe: Recipe) -> list[str]:
    """Return the runner's options that choose the recipe, the mode and the kind of data."""
    training, chosen = recipe.training, ["--recipe", runner_recipe(recipe)]
    if training.is_on_chats:
        return [*chosen, "--mode", training.mode, "--dataset", CHAT_DATASET]
    dataset = INDEXED_DATASET if training.data else MOCK_DATASET
    return [*chosen, "--mode", "pretrain", "--dataset", dataset]


def command(recipe: Recipe) -> Command:
    job = Command(
        entry_point=recipe.launch.entrypoint or Under(CHECKOUT, RUNNER),
        arguments=[*_selection(recipe), *overrides(settings(recipe)), *recipe.launch.extra_args],
        env=attention_environment(recipe) | allocator_environment(recipe) | environment(recipe),
        processes_per_node=recipe.cluster.ranks_per_node,
        folders={} if recipe.launch.entrypoint else {CHECKOUT: _checkout(recipe)},
        files=_files(recipe),
        module=next(iter(_recipes_modules(recipe)), None),
        python_path=(FIXES_FOLDER,),
        log_metrics=MEGATRON_METRICS,
    )
    return with_initial_weights(with_packed_chats(job, recipe), recipe)


def refusals(recipe: Recipe) -> list[str]:
    reasons = [*precision_refusals(recipe), *stock_packing_refusals(recipe), *lora_refusals(recipe)]
    if recipe.cluster.gpu.is_cpu and recipe.training.mode == "lora":
        reasons.append(
            "mode=lora needs GPUs, as Megatron-Bridge does. With gpu=cpu, mode=sft trains all the "
            "weights"
        )
    elif recipe.cluster.gpu.is_cpu:
        reasons.append(
            "gpu=cpu needs engine=megatron-core or megatron-lm: Megatron-Bridge runs only on GPUs"
        )
    unusable = [
        shown(word)
        for word in recipe.launch.extra_args
        if word not in SWITCHES and (word.startswith("-") or "=" not in word)
    ]
    if unusable:
        reasons.append(
            f"extra_args has {', '.join(unusable)}, but engine=bridge takes overrides such as "
            f"logger.log_interval=1, and the switches {', '.join(SWITCHES)}"
        )
    return reasons


def _left_to_core(recipe: Recipe) -> Recipe:
    """Return the recipe without the model fields that its Bridge provider handles itself."""
    model = model_at_length(recipe)
    plain = {name: getattr(Model, name) for name in base_of(model).adds}
    return replace(recipe, model=replace(model, **plain))


def _obstacles(recipe: Recipe) -> list[str]:
    model, training = recipe.model, recipe.training
    if model.architecture != "decoder":
        other_mode = "mode=finetune, with " if training.is_on_chats else ""
        return [
            "Megatron-Bridge has recipes for decoder-only models, but none for an "
            f"{model.architecture.replace('_', '-')}; use {other_mode}engine=megatron-core or "
            "megatron-lm"
        ]
    rest = _left_to_core(recipe)
    obstacles = [*core_obstacles(rest.model), *stock_obstacles(rest), *base_obstacles(recipe)]
    if model.position == "learned" and model.max_positions != training.seq:
        obstacles.append(
            f"Megatron-Bridge learns exactly seq={training.seq} positions, not "
            f"{model.max_positions}; set model.max_positions={training.seq}"
        )
    return obstacles


def _clashes(recipe: Recipe) -> list[str]:
    """Return warnings for `extra_args` and `env` that override what the estimate assumes."""
    planned = {key.lstrip("+") for key in planned_settings(recipe)}
    kernels, keys = attention_environment(recipe), own_overrides(recipe)
    clashing = {
        "extra_args": [key for key in keys if key in planned and not estimate_follows(key)],
        "env": [name for name, own in recipe.launch.env.items() if kernels.get(name, own) != own],
    }
    return [
        f"{setting} sets {', '.join(names)}, which the estimate ignores."
        for setting, names in clashing.items()
        if names
    ]


def support(recipe: Recipe) -> Support:
    if obstacles := _obstacles(recipe):
        return Support((), tuple(obstacles), ())
    substitutions = core_substitutions(recipe)
    if _left_to_core(recipe).model.scaled_embeddings:
        substitutions.append("embeddings that are not scaled by sqrt(hidden)")
    warnings = [*data_warnings(recipe), *_clashes(recipe), *exact_release_hints(recipe)]
    warnings += [*base_of(recipe.model).warnings, *feature_warnings(recipe)]
    warnings += [
        *finetuning_warnings(recipe),
        *schedule_warnings(recipe),
        *tokenizer_warnings(recipe),
    ]
    if _needs_newer_bridge(recipe):
        warnings.append(
            f"megatron={recipe.launch.megatron} needs Megatron-Bridge {_NEWER_BRIDGE}, which "
            "brings it."
        )
    elif recipe.launch.megatron != OLDEST:
        warnings.append("Megatron-Bridge runs on its own megatron-core, of 0.20 or later.")
    return Support(tuple(substitutions), (), tuple(warnings))


def _plan_notes(recipe: Recipe) -> list[str]:
    # The recipe's release limits no layout here.
    return [*model_notes(on_release(recipe, NEWEST)), *packing_notes(recipe)]


ENGINE = Engine(
    rules=(*RULES, *BASE_RULES, *LORA_RULES, *ENVIRONMENT_RULES, *HOST_RULES),
    support=support,
    command=command,
    refusals=refusals,
    plan_notes=_plan_notes,
    suits_release=lambda r: not exact_release_hints(r),  # its own is late enough for any of them
)
