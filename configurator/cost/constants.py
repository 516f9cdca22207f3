"""The constants of the time model, with the meaning, prior and limits of each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Annotated, NamedTuple, get_args

from configurator.blocks.ops import Number
from configurator.cost.job import Job

Values = Mapping[str, float]  # by `name`, or as in `name.hopper` where it varies


class Prior(NamedTuple):
    """A constant's value before fitting, and the limits of a fit."""

    value: float
    low: float
    high: float
    varies_by: str | None = None  # one of `_SCOPES`

    @property
    def ceiling(self) -> float:
        """The largest value that a calibration file may give. A share cannot exceed 1."""
        return 1 if 0.5 < self.high <= 1 else 10 * self.high


@dataclass(frozen=True)
class Constants:
    # Shares of the peak rate that very large kernels sustain, at their generation's usual power.
    matmul_efficiency: Annotated[Number, Prior(0.75, 0.4, 0.98, "cores")]
    fp8_efficiency: Annotated[Number, Prior(0.65, 0.3, 0.95, "cores")]
    attention_efficiency: Annotated[Number, Prior(0.55, 0.2, 0.8, "generation")]
    # Likewise for the chunked scans of Mamba and the delta rule, beside their memory traffic.
    scan_efficiency: Annotated[Number, Prior(0.05, 0.01, 0.5)]
    # Those rates grow with this power of the power limit.
    power_exponent: Annotated[Number, Prior(0.6, 0.3, 1.2)]
    # Efficiencies of GEMMs, relative to Transformer Engine's dense ones with one scale a tensor.
    stack_matmul_speed: Annotated[Number, Prior(1, 0.6, 1.2, "stack")]
    scaling_speed: Annotated[Number, Prior(1, 0.5, 1.5, "scaling")]
    release_gain: Annotated[Number, Prior(0.02, 0.002, 0.15)]  # of mxfp8 and fp4, with each release
    grouped_gemm_speed: Annotated[Number, Prior(0.9, 0.6, 1.3)]
    # Output elements of a GEMM's last wave of tiles that do no work; the share left for experts.
    idle_tile_elements: Annotated[Number, Prior(1e6, 4e5, 2.5e6, "cores")]
    grouped_idle_share: Annotated[Number, Prior(0.3, 0.05, 1)]
    # Shares of a GEMM's memory traffic that its arithmetic does not hide: of its operands, and of
    # the gradient that it adds to.
    operand_traffic_exposed: Annotated[Number, Prior(0.4, 0.05, 2)]
    accumulation_exposed: Annotated[Number, Prior(0.4, 0.05, 2)]
    # Keys per query at which fused attention reaches half its rate.
    attention_half_rate_keys: Annotated[Number, Prior(400, 200, 1200)]
    softmax_share: Annotated[Number, Prior(0.25, 0.1, 0.6)]  # of its time
    # The length of the samples that fine-tuning packs into a sequence.
    packed_sample_tokens: Annotated[Number, Prior(500, 100, 2000)]
    # Bytes moved for each score of unfused attention, and each logit of Megatron's fused loss.
    score_traffic_bytes: Annotated[Number, Prior(14, 6, 40)]
    native_loss_bytes: Annotated[Number, Prior(16, 10, 24)]
    # How much slower attention's GEMMs run when the head size is no multiple of 8.
    misaligned_slowdown: Annotated[Number, Prior(8, 1, 40)]
    # Share of memory bandwidth, as measured against the traffic of fully fused kernels.
    memory_efficiency: Annotated[Number, Prior(0.7, 0.15, 1, "stack")]
    # Passes over a tensor beyond those of the blocks: to quantize it, more so for experts; to add
    # the experts' biases; and over all tokens under the allgather dispatcher.
    quantize_passes: Annotated[Number, Prior(2, 0.5, 8, "scaling")]
    expert_quantize_passes: Annotated[Number, Prior(2, 0.2, 10)]
    expert_bias_passes: Annotated[Number, Prior(12, 4, 40)]
    gathered_passes: Annotated[Number, Prior(4, 1, 24)]
    # Share of the copies of routed rows that are left with DeepEP or HybridEP.
    library_permute_share: Annotated[Number, Prior(0.5, 0.2, 1)]
    # Share of the passes between their GEMMs that fused experts still make.
    fused_expert_share: Annotated[Number, Prior(0.3, 0.05, 1)]
    # How many more tokens than the mean the busiest of many ranks gets: in a run's first steps,
    # and once the router has learned to balance them. No published run shows the latter.
    early_imbalance: Annotated[Number, Prior(0.3, 0.05, 1.5)]
    settled_imbalance: Annotated[Number, Prior(0.15, 0.02, 1)]
    # Host time to launch one layer, forward and backward, and what each of these adds to it.
    layer_launch_seconds: Annotated[Number, Prior(3e-3, 5e-4, 1e-2, "stack")]
    tp_launch_seconds: Annotated[Number, Prior(1e-3, 1e-4, 4e-3)]
    quantize_launch_seconds: Annotated[Number, Prior(5e-4, 5e-5, 4e-3)]
    scan_launch_seconds: Annotated[Number, Prior(2e-3, 3e-4, 1e-2)]
    adapter_launch_seconds: Annotated[Number, Prior(4e-4, 5e-5, 2e-3)]
    routing_launch_seconds: Annotated[Number, Prior(2e-3, 5e-4, 1e-2)]
    overlap_launch_seconds: Annotated[Number, Prior(1e-3, 1e-4, 6e-3)]
    # Grouped GEMMs are still one launch for each local expert, matrix and pass.
    expert_launch_seconds: Annotated[Number, Prior(1e-4, 2e-5, 6e-4)]
    # Shares of that time: in the forward pass, and left under CUDA graphs.
    forward_launch_share: Annotated[Number, Prior(0.45, 0.25, 0.6)]
    graph_launch_share: Annotated[Number, Prior(0.2, 0.05, 0.7)]
    # How much longer a kind of CPU takes for all that than an x86 server's.
    host_slowdown: Annotated[Number, Prior(1, 0.5, 2.5, "host")]
    # How long the GPU idles when the host reads the experts' loads, and a micro-batch's loss.
    routing_wait_seconds: Annotated[Number, Prior(2e-4, 3e-5, 2e-3)]
    microbatch_wait_seconds: Annotated[Number, Prior(1e-3, 1e-4, 2e-2)]
    # Shares of the nominal link rates that collectives reach, and the delay of each hop.
    link_efficiency: Annotated[Number, Prior(0.75, 0.45, 0.95, "cores")]
    network_efficiency: Annotated[Number, Prior(0.85, 0.35, 1, "stack")]
    host_link_efficiency: Annotated[Number, Prior(0.5, 0.25, 0.95, "host")]
    link_latency_seconds: Annotated[Number, Prior(5e-6, 1e-6, 3e-5)]
    network_latency_seconds: Annotated[Number, Prior(2e-5, 3e-6, 2e-4)]
    # Rates of the dispatchers relative to those, over links and over the network.
    all_to_all_efficiency: Annotated[Number, Prior(0.7, 0.2, 1.2)]
    deepep_efficiency: Annotated[Number, Prior(0.65, 0.4, 1.2)]
    hybridep_efficiency: Annotated[Number, Prior(0.75, 0.45, 1.2)]
    all_to_all_network_efficiency: Annotated[Number, Prior(0.8, 0.3, 1.1)]
    library_network_efficiency: Annotated[Number, Prior(0.9, 0.5, 1.2)]
    # Shares of the traffic that overlap hides, given enough computation to hide behind.
    tp_hidden: Annotated[Number, Prior(0.7, 0.4, 0.9)]
    cp_hidden: Annotated[Number, Prior(0.7, 0.1, 0.98)]
    ep_hidden: Annotated[Number, Prior(0.7, 0.3, 0.95)]
    pp_hidden: Annotated[Number, Prior(0.85, 0.6, 0.97, "stack")]
    dp_hidden: Annotated[Number, Prior(0.8, 0.2, 0.95, "stack")]
    fsdp_hidden: Annotated[Number, Prior(0.85, 0.4, 0.99, "stack")]
    # Under an x86 host, the copies share the GPU's PCIe link with all its traffic to the network.
    offload_hidden: Annotated[Number, Prior(0.6, 0.3, 0.97, "host")]
    # Host time for each chunk that a pipeline rank runs, and for each step.
    chunk_launch_seconds: Annotated[Number, Prior(3e-4, 5e-5, 3e-3)]
    step_launch_seconds: Annotated[Number, Prior(1e-2, 1e-3, 5e-2)]
    # Time lost to the slowest GPU, as a share of the step for each doubling of the GPUs.
    straggler_share: Annotated[Number, Prior(4e-3, 5e-4, 2e-2)]
    # A cluster's overall slowdown, as from a power cap. Calibration files store it by this name.
    pace: Annotated[Number, Prior(1, 0.25, 4, "generation")]


PRIORS: dict[str, Prior] = {f.name: get_args(f.type)[1] for f in fields(Constants)}


_SCOPES: dict[str, Callable[[Job], str]] = {
    "generation": lambda job: job.generation,
    # Blackwell Ultra has the same tensor cores and links, and a faster softmax.
    "cores": lambda job: job.generation.removesuffix("-ultra"),
    "stack": lambda job: job.software.stack,
    "host": lambda job: job.host_cpu,
    "scaling": lambda job: job.scaling,
}


def prior_of(key: str) -> Prior:
    return PRIORS[key.partition(".")[0]]


def key_of(name: str, job: Job) -> str:
    """Return the key under which a job reads a constant."""
    scope = PRIORS[name].varies_by
    return f"{name}.{_SCOPES[scope](job)}" if scope else name


def constants_for(values: Values, job: Job) -> Constants:
    """Return the constants for a job's GPU and software. One never fitted keeps its prior."""
    chosen = {name: values.get(key_of(name, job), prior.value) for name, prior in PRIORS.items()}
    return Constants(**chosen)
