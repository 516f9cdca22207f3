"""The planner's rules on layouts, applied to a script and worded in Megatron's flags."""

import re

from configurator.engines import rules_for
from configurator.layouts.columns import Layouts
from configurator.layouts.rules import broken_rules
from configurator.recipes.schema import Recipe
from configurator.review import features, megatron_bugs
from configurator.review.flag_rules import GROUP_SIZE, SCHEDULE
from configurator.review.flags import Flags
from configurator.review.layout import AXIS_FLAGS

_FLAGS_OF_KEYS = {**AXIS_FLAGS, "gbs": "--global-batch-size", "seq": "--seq-length"}
_RESPELLED = {
    **{f"{key}=": f"{flag} " for key, flag in _FLAGS_OF_KEYS.items()},
    "sequence_parallel=true": "--sequence-parallel",
    "ep_overlap=true": features.EP_OVERLAP,
    "cuda_graphs=true": f"{features.GRAPHS} transformer_engine",
    "dispatcher=(?=all)": f"{features.DISPATCHER} ",
    "dispatcher=": f"{features.BACKEND} ",
    "loss=": f"{features.LOSS} ",
    "activation_offload=": f"{features.OFFLOADED_LAYERS} ",
    "activation_offload": features.OFFLOADED_MODULES,
    "offload=optimizer": features.OPTIMIZER_OFFLOAD,
    "recompute_modules": features.RECOMPUTED,
    "recompute=(?=full|selective)": f"{features.GRANULARITY} ",
    "fp8_recipe=": f"{features.FP8_RECIPE} ",
}


def layout_problems(
    flags: Flags, recipe: Recipe, no_split: str | None, *, is_ours: bool
) -> list[str]:
    # Megatron runs any split that `read_layout` has read. A recipe cannot have every one.
    trusts_split = not is_ours and no_split is None
    is_scheduled = SCHEDULE in flags and "training.batch_schedule" not in flags.keys
    is_scheduled = is_scheduled and recipe.training.batch_grows
    skipped = {
        "expert_gpus": not recipe.model.experts,  # it would repeat the rule on the GPUs
        # With the one, a round is not pp micro-batches. The other has rules of its own.
        "interleaving_batch": GROUP_SIZE in flags or is_scheduled,
        **dict.fromkeys(("batch", "cuda_graphs_batch"), is_scheduled),
        "hybrid_even_split": not is_ours,
        "hybrid_depth": no_split is not None,
        **dict.fromkeys(("pipeline_depth", "interleaving_depth"), trusts_split),
        **dict.fromkeys(megatron_bugs.WARNED_RULES, not is_ours),
        "mxfp8_overlap": "--tp-comm-overlap" not in flags,
        # `check_start` judges the script's own variables.
        **dict.fromkeys(("graphs_registration", "offload_version"), True),
        **dict.fromkeys(features.cautions(flags.release), True),
    }
    rules = [rule for rule in rules_for(recipe) if not skipped.get(rule.name)]
    layouts = Layouts.of([recipe.layout])
    # Where all rules hold, `broken_rules` goes on to the split, which `no_split` explains better.
    skips_split = trusts_split or no_split is not None
    is_legal = skips_split and all(x.check(recipe, layouts)[0] for x in rules)
    reasons = [] if is_legal else broken_rules(recipe, rules)
    if no_split:
        reasons.append(no_split)

    return list(map(in_flags, reasons))


def in_flags(reason: str) -> str:
    """Return a rule's reason with Megatron's flags in place of our keys."""
    for pattern, flag in _RESPELLED.items():
        reason = re.sub(rf"\b{pattern}", flag, reason)
    return re.sub(r" x --[a-z-]+-parallel-size 1\b", "", reason)
