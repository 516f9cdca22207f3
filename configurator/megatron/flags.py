"""Megatron's settings as Megatron-LM's flags."""

from collections.abc import Iterable
from typing import Any

from configurator.megatron.releases import at_least
from configurator.megatron.setting import Config, FlagValues, Setting
from configurator.megatron.settings import LAYOUT, megatron_config
from configurator.recipes.schema import Recipe

# The endings of the settings in `extra_args` that the search and the estimate take into account.
_FOLLOWED_SETTINGS = (
    *("parallel_size", "micro_batch_size", "stages_per_pipeline_rank", "sequence_parallel"),
    *("recompute_granularity", "recompute_method", "recompute_num_layers"),
    *("recompute_modules", "token_dispatcher_type", "flex_dispatcher_backend"),
    *("expert_parallel_comm", "delay_wgrad_compute", "te_rng_tracker"),
    *("cuda_graph_impl", "cuda_graph_scope", "cuda_graph_modules"),
    *("cross_entropy_loss_fusion", "cross_entropy_fusion_impl"),
    *("cpu_offloading_num_layers", "activation_offloading", "offload_modules"),
    *("optimizer_cpu_offload", "optimizer_offload_fraction", "optimizer_d2h_h2d"),
    *("precision_aware_optimizer", "exp_avg_dtype", "exp_avg_sq_dtype", "fp8_recipe"),
    # As flags, and not as Bridge's keys.
    *("__transformer_impl", "__attention_backend"),
)


def estimate_follows(flag_or_key: str) -> bool:
    return flag_or_key.replace("-", "_").endswith(_FOLLOWED_SETTINGS)


def spelled(settings: Iterable[Setting], config: Config, release: str) -> FlagValues:
    """Return the release's flags for these settings, including those whose value omits them."""
    flags: dict[str, Any] = {}
    for setting in settings:
        value = config[setting.field]
        if not at_least(release, setting.since):
            continue
        if setting.codec:
            flags |= setting.codec(value, config, release)
        elif setting.off_flag:
            flags[setting.off_flag] = value is False
        elif setting.flag_name:
            flags[setting.flag_name] = value
    return flags


def layout_flags(recipe: Recipe) -> FlagValues:
    return spelled(LAYOUT, megatron_config(recipe), recipe.launch.megatron)
