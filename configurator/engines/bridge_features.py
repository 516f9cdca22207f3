"""Megatron-Bridge's own settings and warnings for the speed and memory features."""

from configurator.engines.bridge_overrides import Settings
from configurator.recipes.kernels import ALLOCATOR_VARIABLES, allocator_settings, kernels_of
from configurator.recipes.schema import Recipe

_ASYNC_SAVE = "checkpoint.async_save"


def allocator_environment(recipe: Recipe) -> dict[str, str]:
    """Return the variable that turns Bridge's default expandable segments off, if needed."""
    if kernels_of(recipe).expandable_segments:
        return {}
    return {ALLOCATOR_VARIABLES[0]: allocator_settings(recipe) or "expandable_segments:False"}


def own_overrides(recipe: Recipe) -> dict[str, str]:
    """Return the value that `extra_args` gives each key."""
    parts = (word.lstrip("+~").partition("=") for word in recipe.launch.extra_args)
    return {key: value for key, _, value in parts}


def feature_settings(recipe: Recipe) -> Settings:
    """Return the keys that only Bridge has, and None for those that must be left out."""
    # A save widens 16-bit moments to fp32, by default on the GPU.
    widens = recipe.training.optimizer_state_precision == "bf16" and recipe.layout.zero == 1
    # With `++`, a Bridge before 0.8.0 skips the key instead of stopping.
    settings = {"++checkpoint.stage_precision_aware_optimizer_state_on_cpu": widens or None}
    if "model.cuda_graph_scope" in own_overrides(recipe):  # its old name; Megatron refuses both
        settings["model.cuda_graph_modules"] = None
    return settings


def feature_warnings(recipe: Recipe) -> list[str]:
    """Return warnings on features that Bridge accepts at start-up, but may get wrong later."""
    layout = recipe.layout
    is_async = own_overrides(recipe).get(_ASYNC_SAVE, "").lower() == "true"
    may_hang = is_async and kernels_of(recipe).expandable_segments
    warnings = {
        "offload=optimizer resumes exactly only on Megatron-Bridge 0.8.0: earlier ones round the "
        "master weights to 16 bits as they load.": layout.offload == "optimizer",
        "loss=te needs Transformer Engine 2.19. Megatron-LM refuses earlier ones as unstable, and "
        "Megatron-Bridge does not check.": layout.loss == "te",
        f"With expandable segments, {_ASYNC_SAVE}=true hangs at the first save unless the nodes "
        "have kernel.yama.ptrace_scope=0. Otherwise set "
        f"env.{ALLOCATOR_VARIABLES[0]}=expandable_segments:False.": may_hang,
    }
    return [text for text, applies in warnings.items() if applies]
