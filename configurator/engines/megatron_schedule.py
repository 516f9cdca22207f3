"""The flags, keys and fixes that Megatron-LM and Bridge need for a growing batch or a branch."""

from configurator.engines.bridge_overrides import NULL, Settings, path_from_launch
from configurator.megatron.releases import at_least
from configurator.megatron.schedule_settings import BATCH_SCHEDULE_SINCE
from configurator.megatron.setting import FlagValues
from configurator.recipes.branching import trunk_folder
from configurator.recipes.schema import Recipe


def schedule_fixes(recipe: Recipe) -> tuple[str, ...]:
    """Return the modules of `train/` that the job carries for its schedule."""
    training = recipe.training
    needed = {"batch_fixes": training.batch_grows, "branch_fixes": training.branch}
    return tuple(module for module, is_needed in needed.items() if is_needed)


def schedule_flags(recipe: Recipe) -> FlagValues:
    """Return the flags that replace those of a job without a branch."""
    if not (branch := recipe.training.branch):
        return {}
    trunk = trunk_folder(branch)
    return {"--load": f"./{trunk}" if trunk.startswith("-") else trunk}


def schedule_overrides(recipe: Recipe) -> Settings:
    """Return the keys that replace those of Bridge's base recipe and of a job without a branch."""
    training = recipe.training
    settings: dict[str, object] = {}
    if training.batch_grows:  # Bridge refuses iterations beside samples
        settings |= {
            "train.train_iters": NULL,
            "scheduler.lr_decay_iters": NULL,
            "scheduler.lr_wsd_decay_iters": NULL,
            "scheduler.lr_warmup_iters": 0,
        }
    if training.branch:
        settings["checkpoint.load"] = path_from_launch(trunk_folder(training.branch))
    return settings


def schedule_obstacles(recipe: Recipe) -> list[str]:
    """Return why Megatron-LM of the recipe's release cannot follow its schedule."""
    if not recipe.training.batch_grows or at_least(recipe.launch.megatron, BATCH_SCHEDULE_SINCE):
        return []
    return [
        f"batch_schedule needs megatron={BATCH_SCHEDULE_SINCE} or later, or engine=megatron-core"
    ]


def schedule_warnings(recipe: Recipe) -> list[str]:
    training = recipe.training
    if not (training.branch and training.data and training.steps > training.trunk_steps):
        return []
    return [
        f"The branch ends after its trunk's {training.trunk_steps:,} steps. If it then needs one "
        "more pass over a corpus, Megatron shuffles that corpus anew, and samples may come twice."
    ]
