"""What the cost model and the rules need to know of the software that runs a job."""

from typing import Any, NamedTuple

import numpy as np

from configurator.layouts.columns import Column, Layouts
from configurator.recipes.kernels import gathers_mxfp8, gpu_attention, kernels_of
from configurator.recipes.schema import Recipe

PLANNED_STACK = "transformer-engine"
# From userbuffers.cu of Transformer Engine 2.11. At any other tp it launches no kernel, without an
# error, and the sum over ranks is never taken.
TP_OVERLAP_SIZES = (2, 4, 8, 16, 32)


class Traits(NamedTuple):
    """How a software stack differs in memory and traffic. Its speed is in the fitted constants."""

    # Each tp rank sends only its slice to the next stage, even without sequence parallelism.
    slices_pipeline_sends: bool = False
    # A stage's outputs live until their backward pass; megatron-core frees them once sent.
    keeps_stage_outputs: bool = False
    # Autograd's 16-bit gradients stay allocated beside the fp32 ones that they are added to.
    keeps_both_gradients: bool = False
    bucket_bytes: float = 0
    cached_bytes: float = 0  # what nvidia-smi shows beyond all that is counted


TRAITS = {
    PLANNED_STACK: Traits(),
    "apex": Traits(slices_pipeline_sends=True),
    # By default DeepSpeed reduces and gathers in 16-bit buckets of 5e8 values, and has three.
    "deepspeed": Traits(
        slices_pipeline_sends=True,
        keeps_stage_outputs=True,
        keeps_both_gradients=True,
        bucket_bytes=3 * 5e8 * 2,
        cached_bytes=5 * 2**30,  # the median over BLOOM's readings
    ),
    "pytorch": Traits(),
    "nanotron": Traits(keeps_stage_outputs=True),
}


class Software(NamedTuple):
    stack: str  # which traits and fitted constants apply
    fused_attention: bool
    tp_overlap: bool  # where the layout allows it: see `overlaps_tp`
    dp_overlap: bool
    cp_all_to_all: bool  # rather than a ring
    fused_activation: bool = True
    grouped_gemm: bool = True
    fp8_recipe: str = "tensorwise"
    expandable_segments: bool = False
    # The experts are two kernels that need no sync with the host. We do not ask for them.
    fused_experts: bool = False
    gathers_mxfp8: bool = True  # rather than its weights in 16 bits
    megatron_series: int = 16  # of megatron-core 0.16
    dense_mask: bool = False  # the data loader sends seq x seq bytes with each sample


def planned_software(recipe: Recipe) -> Software:
    """Return the software that our launch files ask for."""
    if not recipe.launch.runs_megatron:
        return _transformers_software(recipe)
    kernels, on_cpu = kernels_of(recipe), recipe.cluster.gpu.is_cpu
    return Software(
        stack="pytorch" if on_cpu else PLANNED_STACK,
        fused_attention=kernels.attention != "unfused",
        tp_overlap=bool(kernels.tp_overlap),
        dp_overlap=bool(kernels.dp_overlap) and not on_cpu,  # the same cores would do both
        cp_all_to_all=kernels.context_exchange == "all_to_all",
        fused_activation=bool(kernels.fused_activation),
        grouped_gemm=kernels.grouped_gemm is not False,
        fp8_recipe=kernels.fp8_recipe or "tensorwise",
        gathers_mxfp8=gathers_mxfp8(recipe),
        megatron_series=int(recipe.launch.own_megatron.split(".")[1]),
        expandable_segments=bool(kernels.expandable_segments),
    )


def _transformers_software(recipe: Recipe) -> Software:
    model, on_cpu = recipe.model, recipe.cluster.gpu.is_cpu
    has_bias = model.position == "relative"
    return Software(
        stack="pytorch",
        fused_attention=not has_bias if on_cpu else gpu_attention(recipe) != "unfused",
        tp_overlap=False,
        dp_overlap=not on_cpu,
        cp_all_to_all=False,
        fused_activation=model.activation == "silu",  # as in the runs that "pytorch" is fitted to
    )


def within_link_domain(span: Any, gpus: Any, gpus_per_node: Any, domain_gpus: Any) -> Column:
    """Whether every aligned block of `span` consecutive ranks avoids the network.

    A job takes whole nodes of a domain, so blocks of 16 fit 64 of a rack's 72 GPUs, while blocks
    of 3 straddle nodes of 8.
    """
    used_gpus = domain_gpus // span * span
    return np.asarray((gpus <= domain_gpus) | ((used_gpus > 0) & (used_gpus % gpus_per_node == 0)))


def overlaps_tp(allowed: Any, layouts: Layouts, tp_within_domain: Column) -> Column:
    has_kernel = np.isin(layouts.tp, TP_OVERLAP_SIZES) & tp_within_domain
    return np.asarray(allowed & has_kernel & (layouts.sequence_parallel > 0) & (layouts.zero < 2))


def overlaps_tp_of(recipe: Recipe) -> bool:
    cluster, layouts = recipe.cluster, Layouts.of([recipe.layout])
    is_local = within_link_domain(
        layouts.tp, cluster.gpus, cluster.gpus_per_node, cluster.link_domain_gpus
    )
    return bool(overlaps_tp(planned_software(recipe).tp_overlap, layouts, is_local)[0])
