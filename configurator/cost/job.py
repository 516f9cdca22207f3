"""A recipe without its layout, as the ops and the plain numbers that the cost formulas read."""

from dataclasses import dataclass, replace

from configurator.blocks.lora_targets import with_adapters
from configurator.blocks.ops import Execution, Number
from configurator.blocks.stack import Stack, stack_of
from configurator.layouts.software import TRAITS, Software, Traits, planned_software
from configurator.recipes.lora import USUAL_LORA_TARGETS
from configurator.recipes.schema import Gpu, Model, Recipe
from configurator.recipes.sections import Mamba

GIB = 2**30
# Of the V100, A100, H100 and B200 in their SXM boards.
_USUAL_WATTS_PER_TFLOPS = {
    "volta": 300 / 125,
    "ampere": 400 / 312,
    "hopper": 700 / 989,
    **dict.fromkeys(("blackwell", "blackwell-ultra"), 1000 / 2250),
}


@dataclass(frozen=True)
class Job:
    """The ops, sizes and hardware rates of a recipe, independent of its layout."""

    stack: Stack
    padded_vocab: Number  # 0: pad for each layout's tp
    # Set where transformers' modules run under DeepSpeed's ZeRO, in place of Megatron's.
    transformers_model: Model | None

    seq: Number
    decoder_seq: Number
    gbs: Number
    value_bytes: Number  # of a weight or an activation
    fp8: Number
    grad_bytes: Number

    generation: str
    gpus: Number
    gpus_per_node: Number
    domain_gpus: Number
    on_cpu: Number
    memory_bytes: Number
    flops_per_second: Number  # at `value_bytes`
    # Twice that in fp4. Blackwell Ultra has a higher peak in it, but not the power to reach that.
    fp8_flops_per_second: Number
    fp8_keeps_transpose: Number
    memory_bytes_per_second: Number
    link_bytes_per_second: Number
    link_is_switched: Number
    network_bytes_per_second: Number
    pcie_bytes_per_second: Number

    relative_power: Number  # its watts for each TFLOP/s of peak, over those of its generation
    host_cpu: str
    scaling: str  # the recipe that its quantized GEMMs run in

    expert_groups: Number
    chosen_groups_share: Number  # of those, by one token

    software: Software
    traits: Traits
    ddp_at_zero_0: Number  # torch's DDP under autocast, rather than DeepSpeed's stage 0
    fp4: Number = False  # then `fp8` is set too
    moment_bytes: Number = 4  # of each of Adam's two. Below 4 the optimizer is precision-aware.
    lora_rank: Number = 0
    muon: Number = False
    mean_gbs: Number = 0  # under a batch schedule, for the search: it times the run's mean step
    balanced_routing: Number = False  # forced to be even, as in benchmarks
    early_routing: Number = False  # by a router that has yet to learn to balance its experts
    # A sequence is of short samples, which do not attend to one another. Only run tables say so: a
    # plan has not read the conversations, and allows for ones that fill a whole sequence.
    packed: Number = False


def _relative_power(gpu: Gpu) -> float:
    usual = _USUAL_WATTS_PER_TFLOPS.get(gpu.generation)
    return gpu.power_watts / gpu.fp16_tflops / usual if gpu.power_watts and usual else 1


def _fp8_scaling(recipe: str, gpu: Gpu) -> str:
    """Return the recipe whose kernels run. Blackwell has none for blockwise, and converts it."""
    return "mxfp8" if recipe == "blockwise" and gpu.is_blackwell else recipe


def job_of(recipe: Recipe, software: Software | None = None, *, lora_rank: int = 0) -> Job:
    """Return the job of a recipe, under the software that we plan for unless another is given.

    `lora_rank` is for a row of a run table, whose recipe has no mode.
    """
    software = software or planned_software(recipe)
    model, training, cluster = recipe.model, recipe.training, recipe.cluster
    if model.mamba and recipe.launch.engine == "megatron-lm":  # it has no flag for the chunk
        model = replace(model, mamba=replace(model.mamba, chunk=Mamba.chunk))
    gpu, fp8 = cluster.gpu, training.is_quantized
    # DeepSpeed adds up fp16 gradients as they are.
    halves_gradients = training.grad_precision != "fp32" or (
        not recipe.launch.runs_megatron and training.precision == "fp16"
    )
    how = Execution(
        value_bytes=4 if training.precision == "fp32" else 2,
        fp8=fp8,
        fused_activation=software.fused_activation,
        fp4=training.precision == "fp4",
        lora_rank=lora_rank,
        lora_targets=USUAL_LORA_TARGETS if lora_rank else (),
        grouped_gemm=software.grouped_gemm,
    )
    how = with_adapters(how, model, training)
    return Job(
        stack=stack_of(model, how),
        padded_vocab=model.padded_vocab or 0,
        transformers_model=None if recipe.launch.runs_megatron else model,
        seq=training.seq,
        decoder_seq=training.decoder_seq or 0,
        gbs=training.gbs,
        value_bytes=how.value_bytes,
        fp8=int(fp8),
        grad_bytes=2 if halves_gradients else 4,
        generation=gpu.generation,
        gpus=cluster.gpus,
        gpus_per_node=cluster.gpus_per_node,
        domain_gpus=cluster.link_domain_gpus,
        on_cpu=gpu.is_cpu,
        memory_bytes=cluster.rank_memory_gib * GIB,
        flops_per_second=(gpu.tflops("fp16" if fp8 else training.precision) or 0) * 1e12,
        fp8_flops_per_second=(gpu.fp8_tflops or 0) * 1e12 * (1 + how.fp4),
        fp8_keeps_transpose=int(not gpu.is_blackwell),
        memory_bytes_per_second=gpu.memory_gb_per_s * 1e9,
        link_bytes_per_second=gpu.link_gb_per_s * 1e9,
        link_is_switched=gpu.link_is_switched and gpu.link != "xgmi",
        network_bytes_per_second=cluster.internode_gbps_per_gpu * 1e9 / 8,
        pcie_bytes_per_second=gpu.host_link_gb_per_s * 1e9,
        relative_power=_relative_power(gpu),
        host_cpu=gpu.host_cpu,
        scaling="nvfp4" if how.fp4 else _fp8_scaling(software.fp8_recipe, gpu),
        expert_groups=model.router.groups,
        chosen_groups_share=model.router.top_groups / model.router.groups,
        software=software,
        traits=TRAITS[software.stack],
        ddp_at_zero_0=recipe.launch.engine == "lightning",
        fp4=how.fp4,
        moment_bytes=4 if training.optimizer_state_precision == "fp32" else 2,
        lora_rank=how.lora_rank,
        muon=training.optimizer.name == "muon",
    )
