"""The rules of packed conversations, in our trainer and in Megatron-Bridge."""

from collections.abc import Callable
from typing import Any

from configurator.layouts.columns import FULL, HYBRIDEP, Layouts
from configurator.layouts.rule import Rule
from configurator.recipes.kernels import kernels_of
from configurator.recipes.schema import Recipe

_OURS, _BRIDGE = "megatron-core", "bridge"


def _rule(
    engines: tuple[str, ...],
    name: str,
    axes: tuple[str, ...],
    allows: Callable[[Recipe, Layouts], Any],
    reason: str,
) -> Rule:
    """Return a rule that only jobs on conversations, under these engines, have to meet."""

    def holds(r: Recipe, x: Layouts) -> Any:
        return allows(r, x) if r.training.is_on_chats and r.launch.engine in engines else True

    return Rule(name, axes, holds, f"with mode={{training.mode}}, {reason}")


def packing_notes(recipe: Recipe) -> list[str]:
    """Return notes on the library versions that packed conversations need on GPUs."""
    model, on_gpu = recipe.model, not recipe.cluster.gpu.is_cpu
    if not (recipe.training.is_on_chats and on_gpu):
        return []
    notes = []
    if model.attention_sinks and kernels_of(recipe).attention == "fused":
        notes.append("Packs with attention sinks need Transformer Engine 2.12 and cuDNN 9.18.")
    elif recipe.layout.cp > 1 and kernels_of(recipe).context_exchange == "all_to_all":
        notes.append("Packs under cp with an all-to-all exchange need Transformer Engine 2.12.")
    if model.mamba:  # as Megatron's mixer asserts
        notes.append("Packs need mamba-ssm 2.2.6.post3 and causal-conv1d 1.5.3.post1, or later.")
    return notes


def stock_packing_refusals(recipe: Recipe) -> list[str]:
    """Return why Megatron's own layers cannot run the recipe's packs under any layout."""
    if not recipe.training.is_on_chats or recipe.cluster.gpu.is_cpu:
        return []
    if kernels_of(recipe).attention != "unfused":
        return []
    return [
        f"mode={recipe.training.mode} needs fused attention, which this precision, GPU or model "
        "lacks, or kernels.attention turns off: the unfused kernel pads each conversation of a "
        "pack to the longest, in memory that no plan can foresee. Use bf16 on Hopper or later, or "
        "mode=sft with engine=megatron-core"
    ]


PACKING_RULES = (
    # An assertion in fine_grained_callables.py, up to 0.21.
    _rule(
        (_OURS, _BRIDGE),
        "packs_overlap_prediction",
        ("ep_overlap",),
        lambda r, x: (x.ep_overlap == 0) | (r.model.mtp_layers == 0),
        "ep_overlap=true needs model.mtp_layers=0: its schedule cannot run multi-token "
        "prediction on packed sequences",
    ),
    # That schedule replays a layer by itself, and its router would see another pack's padding.
    _rule(
        (_OURS,),
        "packs_overlap_recompute",
        ("ep_overlap", "recompute"),
        lambda r, x: (x.ep_overlap == 0) | (x.recompute != FULL),
        "ep_overlap=true cannot run with recompute=full",
    ),
    _rule(
        (_OURS,),
        "packs_hybridep",
        ("cp", "dispatcher"),
        lambda r, x: (x.cp == 1) | (x.dispatcher != HYBRIDEP),
        "dispatcher=hybridep needs cp=1: its buffers are of one size, and under cp a pack grows "
        "by the padding of its conversations",
    ),
    _rule(
        (_OURS,),
        "packs_zero",
        ("zero",),
        lambda r, x: x.zero < 2,
        "zero={zero} needs engine=bridge: megatron-core runs ZeRO 0 and 1",
    ),
    _rule(
        (_BRIDGE,),
        "packs_micro_batch",
        ("mbs",),
        lambda r, x: x.mbs == 1,
        "mbs={mbs} must be 1: Bridge takes one pack at a time. A longer seq makes it larger",
    ),
    _rule(
        (_OURS, _BRIDGE),
        "packs_graphs",
        ("cuda_graphs",),
        lambda r, x: x.cuda_graphs == 0,
        "cuda_graphs must be false: a graph would keep the boundaries of its first pack",
    ),
)
