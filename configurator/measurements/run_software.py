"""The software of a row of a run table. An empty cell stands for its framework's own default."""

import re
from typing import Annotated, Any

from configurator.fields import OneOf, checked_as
from configurator.layouts.software import PLANNED_STACK, TRAITS, Software, planned_software
from configurator.measurements.table import Cells, given
from configurator.recipes.schema import Recipe

_NVIDIA_RECIPES = ("nemo", "megatron-bridge")
_OTHER_STACKS = {
    "megatron-deepspeed": "deepspeed",
    "deepspeed": "deepspeed",
    "fsdp": "pytorch",
    "pytorch": "pytorch",
    "nanotron": "nanotron",
}
# The first NeMo container with each series of megatron-core, by Megatron-Bridge's release notes.
_CONTAINERS = {"25.09": 14, "25.11": 15, "26.02": 16, "26.04": 17, "26.06": 18, "26.08": 19}
_OLDEST_SERIES = 13  # stands for all before those


def _stack(cells: Cells, recipe: Recipe) -> str:
    if "stack" in cells:
        return str(checked_as("stack", cells["stack"], Annotated[str, OneOf(*TRAITS)]))
    # Transformer Engine came with Hopper, and brought fused attention with it.
    is_apex = cells.get("flash_attention") is False and not recipe.cluster.gpu.fp8_tflops
    usual = "apex" if is_apex and "release" not in cells else PLANNED_STACK
    return _OTHER_STACKS.get(cells.get("framework", ""), usual)


def _series(release: str) -> int | None:
    """Return the 18 of megatron-core 0.18, from its version or from a container's."""
    if version := re.search(r"(?<![\d.])0\.(\d\d)(?!\d)", release):
        return int(version[1])
    if container := re.search(r"(?<![\d.])2\d\.[01]\d(?!\d)", release):
        return max((n for x, n in _CONTAINERS.items() if x <= container[0]), default=_OLDEST_SERIES)
    return None


def _has_fused_experts(cells: Cells) -> bool:
    """Return whether Bridge fused the experts: from 0.18, with graphs, overlap and mxfp8."""
    has_all = (
        cells.get("cuda_graphs") and cells.get("ep_overlap") and cells.get("fp8_recipe") == "mxfp8"
    )
    is_recent = (_series(cells.get("release", "")) or 18) >= 18
    return bool(has_all) and is_recent and cells.get("framework") == "megatron-bridge"


def _has_blackwell_expert_recipe(cells: Cells, recipe: Recipe) -> bool:
    """Return whether it ran Bridge's Blackwell expert recipe, which has graphs and mxfp8."""
    is_bridge = cells.get("framework") == "megatron-bridge"
    return is_bridge and recipe.model.experts > 0 and recipe.cluster.gpu.is_blackwell


def _usual_fp8_recipe(cells: Cells, recipe: Recipe) -> str:
    if _has_blackwell_expert_recipe(cells, recipe):
        return "mxfp8"
    return "tensorwise" if cells["framework"] == "megatron-bridge" else "delayed"


def software_of(cells: Cells, recipe: Recipe) -> Software:
    planned = planned_software(recipe)
    software = planned._replace(
        megatron_series=_series(cells.get("release", "")) or planned.megatron_series,
        fused_attention=cells.get("flash_attention", planned.fused_attention),
        **given(cells, "tp_overlap", "dp_overlap", "expandable_segments"),
    )
    if "engine" in cells:
        return software
    stack = _stack(cells, recipe)
    if "framework" in cells and "fp8_recipe" not in cells:
        software = software._replace(fp8_recipe=_usual_fp8_recipe(cells, recipe))
    has_fused_attention = planned.fused_attention and stack not in ("apex", "deepspeed")
    return software._replace(
        stack=stack,
        fused_attention=cells.get("flash_attention", has_fused_attention),
        tp_overlap=cells.get("tp_overlap", planned.tp_overlap and stack == PLANNED_STACK),
        dp_overlap=cells.get("dp_overlap", True),
        fused_activation=True,
        grouped_gemm=True,
        gathers_mxfp8=True,
        fused_experts=cells.get("fused_experts", _has_fused_experts(cells)),
    )


def layout_features(cells: Cells, recipe: Recipe, stack: str) -> dict[str, Any]:
    """Return the row's loss, dispatcher, expert overlap and CUDA graphs."""
    framework = cells.get("framework")
    is_fused = stack == PLANNED_STACK and framework in _NVIDIA_RECIPES
    is_fused = is_fused or (stack in ("pytorch", "nanotron") and "engine" not in cells)
    loss = "te" if cells.get("fused_cross_entropy", is_fused) else "plain"
    graphs = cells.get("cuda_graphs", _has_blackwell_expert_recipe(cells, recipe))
    features = {"loss": cells.get("loss", loss), "cuda_graphs": graphs}
    if not recipe.model.experts:
        return features
    library = "hybridep" if recipe.cluster.gpu.rack_gpus else "deepep"
    # Bridge's containers have the libraries, and so do those who publish runs of many nodes.
    is_large = recipe.cluster.gpus > recipe.cluster.link_domain_gpus
    is_usual = framework == "megatron-bridge" or bool(framework and is_large)
    has_library = cells.get("deepep", is_usual)
    dispatcher = cells.get("dispatcher", library if has_library else "alltoall")
    return features | {"dispatcher": dispatcher, **given(cells, "ep_overlap")}


def grad_precision_of(cells: Cells, recipe: Recipe) -> Any:
    """Return the gradients' precision. Megatron keeps fp16 ones under fp16.

    NVIDIA's recipes keep bf16 ones, and so do most who shard them, since every micro-batch then
    sends them.
    """
    precision = recipe.training.precision
    sharded = "framework" in cells and cells.get("zero", 0) >= 2
    usual = "bf16" if sharded or cells.get("framework") in _NVIDIA_RECIPES else "fp32"
    return cells.get("grad_precision", precision if precision in ("fp16", "fp32") else usual)
