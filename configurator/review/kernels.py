"""The kernels that Megatron's flags choose, as those of a recipe."""

from dataclasses import replace
from typing import Any

from configurator.layouts.software import overlaps_tp_of
from configurator.recipes.kernels import kernels_of, with_only_own_kernels
from configurator.recipes.schema import Kernels, Recipe
from configurator.review.flags import Flags


def _beyond_fusions(flags: Flags, recipe: Recipe) -> dict[str, Any]:
    backend = flags.peek("--attention-backend")
    # A layout that has no use for an overlap says nothing about it.
    shows_tp_overlap = overlaps_tp_of(recipe)
    return {
        "attention": backend if backend in ("flash", "unfused") else None,
        "context_exchange": "all_to_all" if flags.peek("--cp-comm-type") == "a2a" else None,
        "grouped_gemm": flags.is_on("moe_grouped_gemm"),
        "fused_permute": flags.is_on("moe_permute_fusion"),
        "tp_overlap": flags.is_on("tp_comm_overlap") if shows_tp_overlap else None,
        "dp_overlap": flags.is_on("overlap_grad_reduce"),
    }


def with_kernels(flags: Flags, recipe: Recipe, *, only_fusions: bool) -> Recipe:
    """Return the recipe with the kernels that a launch file of ours was written for.

    Anyone else's script gets the usual ones. Its flags against fusions stay in `extra_args`,
    where the digests of stored tuning histories have them.
    """
    is_swiglu = recipe.model.gated and recipe.model.activation == "silu"
    chosen = {
        "fused_activation": flags.is_on("bias_swiglu_fusion" if is_swiglu else "bias_gelu_fusion"),
        "fused_bias_dropout": flags.is_on("bias_dropout_fusion"),
        "fused_rope": flags.is_on("apply_rope_fusion"),
        **({} if only_fusions else _beyond_fusions(flags, recipe)),
    }
    possible = kernels_of(replace(recipe, kernels=Kernels(**chosen)))
    return with_only_own_kernels(replace(recipe, kernels=possible))
