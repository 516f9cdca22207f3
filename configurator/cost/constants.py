"""The constants of the time model: what each means, and where it may lie."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, NamedTuple, get_args

from configurator.blocks.ops import Number
from configurator.cost.job import Job

Values = Mapping[str, float]  # by `name`, `name.generation` or `name.stack`


class Prior(NamedTuple):
    """What is believed before any measurement."""

    value: float
    low: float
    high: float
    varies_by: str | None = None  # "generation" or "stack"

    @property
    def ceiling(self) -> float:
        """The most that makes any sense: a share cannot pass 1."""
        return 1 if 0.5 < self.high <= 1 else 10 * self.high


@dataclass(frozen=True)
class Constants:
    # Shares of the peak rate that very large kernels sustain.
    matmul_efficiency: Annotated[Number, Prior(0.75, 0.4, 0.98, "generation")]
    fp8_efficiency: Annotated[Number, Prior(0.65, 0.3, 0.95, "generation")]
    attention_efficiency: Annotated[Number, Prior(0.5, 0.3, 0.75, "generation")]
    # Likewise for the chunked scans of Mamba and the delta rule, beside their memory traffic.
    scan_efficiency: Annotated[Number, Prior(0.2, 0.03, 0.5)]
    # The rate of another stack's GEMMs, relative to Transformer Engine's.
    stack_matmul_speed: Annotated[Number, Prior(1, 0.6, 1.2, "stack")]
    # Output elements of a GEMM's last wave of tiles that do no work.
    idle_tile_elements: Annotated[Number, Prior(1e6, 4e5, 2.5e6, "generation")]
    # Share of a GEMM's memory traffic that its arithmetic does not hide.
    operand_traffic_exposed: Annotated[Number, Prior(0.4, 0.05, 1.5)]
    # Keys per query at which fused attention reaches half its rate.
    attention_half_rate_keys: Annotated[Number, Prior(300, 50, 2000)]
    # Bytes moved for each score of unfused attention, forward.
    score_traffic_bytes: Annotated[Number, Prior(14, 6, 40)]
    # How much slower attention's GEMMs run when the head size is no multiple of 8.
    misaligned_slowdown: Annotated[Number, Prior(8, 1, 40)]
    # Share of memory bandwidth, as measured against the traffic of fully fused kernels.
    memory_efficiency: Annotated[Number, Prior(0.7, 0.15, 0.92, "stack")]
    # Host time to launch one layer, forward and backward, and what routing adds to it.
    layer_launch_seconds: Annotated[Number, Prior(2e-3, 5e-4, 6e-3, "stack")]
    routing_launch_seconds: Annotated[Number, Prior(2e-3, 5e-4, 1e-2)]
    # Grouped GEMMs are still one launch for each local expert, matrix and pass.
    expert_launch_seconds: Annotated[Number, Prior(2e-4, 1e-4, 6e-4)]
    # Shares of the nominal link rates that collectives reach, and the delay of each hop.
    link_efficiency: Annotated[Number, Prior(0.75, 0.55, 0.88, "generation")]
    network_efficiency: Annotated[Number, Prior(0.85, 0.35, 0.95, "stack")]
    all_to_all_efficiency: Annotated[Number, Prior(0.8, 0.3, 1)]
    link_latency_seconds: Annotated[Number, Prior(5e-6, 1e-6, 3e-5)]
    network_latency_seconds: Annotated[Number, Prior(2e-5, 3e-6, 2e-4)]
    # Shares of the traffic that overlap hides, given enough computation to hide behind.
    tp_hidden: Annotated[Number, Prior(0.7, 0.5, 0.9)]
    cp_hidden: Annotated[Number, Prior(0.7, 0.1, 0.95)]
    pp_hidden: Annotated[Number, Prior(0.85, 0.7, 0.97, "stack")]
    dp_hidden: Annotated[Number, Prior(0.8, 0.2, 0.92, "stack")]
    # Host time for each chunk that a pipeline rank runs, and for each step.
    chunk_launch_seconds: Annotated[Number, Prior(3e-4, 5e-5, 3e-3)]
    step_launch_seconds: Annotated[Number, Prior(1e-2, 1e-3, 5e-2)]
    # Time lost to the slowest GPU, as a share of the step for each doubling of the GPUs.
    straggler_share: Annotated[Number, Prior(4e-3, 5e-4, 2e-2)]
    # How much longer everything takes on one cluster, as from a power cap. For calibration.
    pace: Annotated[Number, Prior(1, 0.25, 4, "generation")]


PRIORS: dict[str, Prior] = {f.name: get_args(f.type)[1] for f in fields(Constants)}


def prior_of(key: str) -> Prior:
    return PRIORS[key.partition(".")[0]]


def key_of(name: str, job: Job) -> str:
    """Return the key under which a job reads a constant."""
    scope = {"generation": f".{job.generation}", "stack": f".{job.software.stack}", None: ""}
    return name + scope[PRIORS[name].varies_by]


def constants_for(values: Values, job: Job) -> Constants:
    """Return the constants for a job's GPU and software. One never fitted keeps its prior."""
    chosen = {name: values.get(key_of(name, job), prior.value) for name, prior in PRIORS.items()}
    return Constants(**chosen)
