"""The engine that runs our own trainer, `configure train`, on the recipe itself."""

from configurator.engines.command import (
    JOB_FOLDER,
    RECIPE_NAME,
    TRAINER_METRICS,
    Command,
    Engine,
    Program,
    Support,
    Under,
)
from configurator.engines.environment import ENVIRONMENT_RULES, environment
from configurator.engines.megatron_data import names_text, tokenizer_obstacles
from configurator.engines.megatron_models import model_notes, model_refusals, runs_faithfully
from configurator.engines.megatron_saving import HOST_RULES
from configurator.layouts.packing_rules import packing_notes
from configurator.layouts.rules import RULES, Rule
from configurator.layouts.software import overlaps_tp_of
from configurator.megatron.architecture_support import model_at_length, present
from configurator.megatron.support import core_obstacles, core_substitutions, exact_release_hints
from configurator.recipes.schema import Recipe

_NOT_ON_PATH = (
    "configure is not on PATH. Activate the environment that llm-configurator is installed in, "
    'or install it with its trainer: pip install ".[train]", in a clone'
)
_NO_TP_OVERLAP = (
    "Under cp, packs differ in length, so our trainer cannot overlap the traffic of tp. "
    "A step may take longer than estimated."
)
_NO_LORA = (
    "mode=lora needs engine=bridge, on GPUs: our trainer has no adapters. "
    "With mode=sft it trains all the weights"
)
# For conversations the way out is another, so the rules of packs refuse these.
_OWN_RULES = (
    Rule(
        "core_zero",
        ("zero",),
        lambda r, x: (x.zero < 2) | r.training.is_on_chats,
        "zero={zero} needs engine=megatron-lm: megatron-core runs ZeRO 0 and 1",
    ),
    # A graph keeps the random generators that it was captured with. The trainer makes new ones
    # for every step, so that its checkpoints need no random state.
    Rule(
        "core_cuda_graphs",
        ("cuda_graphs",),
        lambda r, x: (x.cuda_graphs == 0) | r.training.is_on_chats,
        "cuda_graphs=true needs engine=megatron-lm: megatron-core captures no graphs",
    ),
)


def command(recipe: Recipe) -> Command:
    return Command(
        module="configurator",
        entry_point="train",
        arguments=[Under(JOB_FOLDER, RECIPE_NAME, "recipe="), Under(JOB_FOLDER, "", "out=")],
        env=environment(recipe),
        processes_per_node=recipe.cluster.ranks_per_node,
        on_one_node=Program("configure", _NOT_ON_PATH),
        reads_recipe=True,
        log_metrics=TRAINER_METRICS,
    )


def support(recipe: Recipe) -> Support:
    training, moments = recipe.training, recipe.training.optimizer_state_precision
    other = "bridge" if training.is_on_chats else "megatron-lm"
    others = {
        f"precision={training.precision} needs engine={other}": training.is_quantized,
        # Transformer Engine's Adam then packs its state, and our checkpoints hold it plain.
        f"optimizer_state_precision={moments} needs engine={other}": moments != "fp32",
        _NO_LORA: training.mode == "lora",
        f"sparse attention needs engine={other} and GPUs": recipe.model.indexer,
    }
    of_model = core_obstacles(model_at_length(recipe))
    if obstacles := (*of_model, *tokenizer_obstacles(recipe), *present(others)):
        return Support((), obstacles, ())
    keys = ("megatron_path", "extra_args", "entrypoint")
    unused = (key for key in keys if getattr(recipe.launch, key))
    warnings = tuple(
        f"{key} is not used: it is for other engines, such as engine=megatron-lm." for key in unused
    )
    if names_text(recipe) and not recipe.training.tokenizer:
        warnings += ("Text data needs a tokenizer before the job can start. Set tokenizer=.",)
    return Support(tuple(core_substitutions(recipe)), (), (*warnings, *exact_release_hints(recipe)))


def refusals(recipe: Recipe) -> list[str]:
    return model_refusals(recipe) + present({_NO_LORA: recipe.training.mode == "lora"})


def plan_notes(recipe: Recipe) -> list[str]:
    if recipe.cluster.gpu.is_cpu:
        return []
    grows = recipe.training.is_on_chats and recipe.layout.cp > 1
    return [
        *model_notes(recipe),
        *packing_notes(recipe),
        *present({_NO_TP_OVERLAP: grows and overlaps_tp_of(recipe)}),
        "Our trainer has not run on a GPU yet. engine=megatron-lm runs NVIDIA's own scripts.",
    ]


ENGINE = Engine(
    rules=(*_OWN_RULES, *RULES, *ENVIRONMENT_RULES, *HOST_RULES),
    support=support,
    command=command,
    refusals=refusals,
    search_values=lambda _: {"cuda_graphs": (False,)},
    plan_notes=plan_notes,
    suits_release=runs_faithfully,
)
