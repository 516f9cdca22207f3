"""The dataclasses of a recipe. docs/formats.md describes the fields."""

import re
from dataclasses import dataclass, field
from typing import Annotated

from configurator.errors import shown
from configurator.fields import Checked, FieldError, OneOf, Range, rarely_set
from configurator.recipes.durations import duration_seconds
from configurator.recipes.layout import LIBRARIES
from configurator.recipes.layout import OFFLOAD_MODES as OFFLOAD_MODES
from configurator.recipes.layout import RECOMPUTE_MODES as RECOMPUTE_MODES
from configurator.recipes.layout import Layout as Layout
from configurator.recipes.limits import MAX_BATCH as MAX_BATCH
from configurator.recipes.limits import MAX_GPUS as MAX_GPUS
from configurator.recipes.limits import MAX_GPUS_PER_NODE as MAX_GPUS_PER_NODE
from configurator.recipes.limits import MAX_LAYERS as MAX_LAYERS
from configurator.recipes.limits import (
    Degree,
    Name,
    Positive,
    Rate,
)
from configurator.recipes.model import Model as Model
from configurator.recipes.sections import RopeScaling as RopeScaling
from configurator.recipes.training import QUANTIZED_PRECISIONS as QUANTIZED_PRECISIONS
from configurator.recipes.training import Checkpoints as Checkpoints
from configurator.recipes.training import DataSource as DataSource
from configurator.recipes.training import Optimizer as Optimizer
from configurator.recipes.training import Schedule as Schedule
from configurator.recipes.training import Training as Training
from configurator.recipes.training import Validation as Validation
from configurator.secrets import is_secret_variable

# The latest of each series that we test against. It stands for its whole series.
MEGATRON_RELEASES = ("0.16.1", "0.17.1", "0.18.2", "0.19.2", "0.20.1", "0.21.0")
BRIDGE_MEGATRON = "0.20.1"  # the oldest that Megatron-Bridge brings with it

FP8_RECIPES = ("delayed", "tensorwise", "blockwise", "mxfp8")
ENGINES = ("megatron-core", "megatron-lm", "bridge", "deepspeed", "lightning")
LAUNCHERS = ("torchrun", "slurm", "sagemaker", "kubeflow")
GENERATIONS = ("volta", "ampere", "ada", "hopper", "blackwell", "blackwell-ultra", "other", "cpu")


@dataclass(frozen=True, kw_only=True)
class Gpu(Checked):
    """A GPU's specification.

    Peak rates are for dense matrices; link rates are per GPU and direction.
    """

    name: Name
    generation: Annotated[str, OneOf(*GENERATIONS)]
    # CUDA's total, which is less than nvidia-smi's. On a CPU, that of the whole node.
    memory_gib: Annotated[float, Range(0.1, 10**5)]
    fp16_tflops: Rate
    bf16_tflops: Rate | None
    fp8_tflops: Rate | None
    fp4_tflops: Rate | None = rarely_set(None)
    memory_gb_per_s: Rate
    link: Annotated[str, OneOf("nvlink", "xgmi", "pcie")]
    link_gb_per_s: Rate
    # Without a switch, each pair of a node's GPUs has only its share of the links.
    link_is_switched: bool = rarely_set(True)
    rack_gpus: Degree | None  # GPUs that the link joins, where it reaches beyond a node
    pcie_gb_per_s: Rate | None = rarely_set(None)  # to the host; None: as its generation has
    # The host memory of its usual node, divided by that node's GPUs. None: twice its own memory.
    host_gib_per_gpu: Positive | None = rarely_set(None)
    host_cpu: Annotated[str, OneOf("x86", "grace")] = rarely_set("x86")  # launches the kernels
    power_watts: Positive | None = rarely_set(None)  # its limit; None: as is usual for its rates

    def tflops(self, precision: str) -> float | None:
        """Return the peak TFLOP/s at a precision, or None if the GPU lacks that precision."""
        if self.is_cpu and precision == "fp32":
            return self.fp16_tflops
        # fp32 GEMMs run as TF32, at half the 16-bit rate; before that existed, at an eighth.
        fp32 = self.fp16_tflops / (2 if self.bf16_tflops else 8)
        rates = {"fp16": self.fp16_tflops, "bf16": self.bf16_tflops, "fp8": self.fp8_tflops}
        return {**rates, "fp4": self.fp4_tflops}.get(precision, fp32)

    @property
    def host_link_gb_per_s(self) -> float:
        """The bandwidth to the host: by default, that of 16 lanes of the generation's PCIe."""
        usual = {"volta": 16, "ampere": 32, "ada": 32}.get(self.generation, 64)
        return self.pcie_gb_per_s or usual

    @property
    def is_cpu(self) -> bool:
        return self.generation == "cpu"

    @property
    def is_blackwell(self) -> bool:
        return self.generation.startswith("blackwell")

    @property
    def usual_precision(self) -> str:
        return "fp32" if self.is_cpu else "bf16" if self.bf16_tflops else "fp16"


@dataclass(frozen=True, kw_only=True)
class Cluster(Checked):
    gpus: Degree
    gpus_per_node: Annotated[int, Range(1, MAX_GPUS_PER_NODE)]
    internode_gbps_per_gpu: Rate
    host_memory_gib: Positive | None = rarely_set(None)  # of a node; None: as is usual for the GPU
    instance_type: Name | None = rarely_set(None)  # SageMaker's name for a node
    libraries: tuple[Annotated[str, OneOf(*LIBRARIES)], ...] = rarely_set(())  # installed there
    gpu: Gpu

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.gpus_per_node)

    @property
    def ranks_per_node(self) -> int:
        return min(self.gpus, self.gpus_per_node)

    @property
    def rank_memory_gib(self) -> float:
        """The memory that one rank may use: its GPU's, or on a CPU its share of the node's."""
        return self.gpu.memory_gib / (self.ranks_per_node if self.gpu.is_cpu else 1)

    @property
    def node_memory_gib(self) -> float:
        """The host memory that the job has on one node.

        Unless `host_memory_gib` is set, a job on some of a node's GPUs has only their share.
        """
        if self.host_memory_gib:
            return self.host_memory_gib
        if self.gpu.is_cpu:
            return self.gpu.memory_gib
        return self.ranks_per_node * (self.gpu.host_gib_per_gpu or 2 * self.gpu.memory_gib)

    @property
    def link_domain_gpus(self) -> int:
        """How many GPUs talk to one another without the network."""
        return max(self.gpu.rack_gpus or 1, self.gpus_per_node)


@dataclass(frozen=True, kw_only=True)
class Kernels(Checked):
    """A recipe's kernel choices. None means the default, which `kernels.kernels_of` resolves."""

    attention: Annotated[str, OneOf("fused", "flash", "unfused")] | None = rarely_set(None)
    context_exchange: Annotated[str, OneOf("ring", "all_to_all")] | None = rarely_set(None)
    fused_activation: bool | None = rarely_set(None)
    fused_bias_dropout: bool | None = rarely_set(None)
    fused_rope: bool | None = rarely_set(None)
    grouped_gemm: bool | None = rarely_set(None)
    fused_permute: bool | None = rarely_set(None)
    fp8_recipe: Annotated[str, OneOf(*FP8_RECIPES)] | None = rarely_set(None)
    tp_overlap: bool | None = rarely_set(None)  # in the layouts that allow it
    dp_overlap: bool | None = rarely_set(None)
    expandable_segments: bool | None = rarely_set(None)  # of torch's allocator


def release_named(version: object) -> str:
    """Return the supported release in a version's series: 0.18.2 for 0.18 or 0.18.0."""
    text = f"{version:.2f}" if version == 0.2 else str(version)  # YAML reads 0.20 as a number
    for release in MEGATRON_RELEASES:
        if re.fullmatch(rf"{re.escape(release.rpartition('.')[0])}(\.[0-9]+)?", text):
            return release
    choices = ", ".join(release.rpartition(".")[0] for release in MEGATRON_RELEASES)
    raise FieldError(
        f"megatron={shown(version)} is not a supported release. Choose from {choices}."
    )


_ENV_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True, kw_only=True)
class Launch(Checked):
    megatron: str = MEGATRON_RELEASES[0]  # the job starts on this release and on every later one
    megatron_path: str | None = None
    extra_args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    entrypoint: str | None = rarely_set(None)  # the user's script, in place of the engine's
    # The site's settings. Each launcher names those that it reads.
    job_name: Name | None = rarely_set(None)
    time_limit: Name | None = rarely_set(None)
    image: Name | None = rarely_set(None)
    mounts: tuple[str, ...] = rarely_set(())
    account: Name | None = rarely_set(None)
    partition: Name | None = rarely_set(None)
    sbatch_args: tuple[str, ...] = rarely_set(())
    role: Name | None = rarely_set(None)
    bucket: Name | None = rarely_set(None)
    namespace: Name | None = rarely_set(None)
    runtime: Name | None = rarely_set(None)
    # Last and never left out, so that a file which was cut short is noticed.
    engine: Annotated[str, OneOf(*ENGINES)] = "megatron-core"
    launcher: Annotated[str, OneOf(*LAUNCHERS)] = "torchrun"

    @property
    def runs_megatron(self) -> bool:
        """Whether the engine builds Megatron's modules, rather than those of transformers."""
        return self.engine not in ("deepspeed", "lightning")

    @property
    def own_megatron(self) -> str:
        """The oldest release that the job runs on. Bridge brings its own."""
        own = BRIDGE_MEGATRON if self.engine == "bridge" else self.megatron
        return max(own, self.megatron, key=MEGATRON_RELEASES.index)

    def has_megatron(self, first: str) -> bool:
        """Return whether the job's Megatron release is `first` or later."""
        place = MEGATRON_RELEASES.index
        return place(self.own_megatron) >= place(release_named(first))

    @property
    def time_limit_seconds(self) -> int | None:
        return None if self.time_limit is None else duration_seconds("time_limit", self.time_limit)

    def _check_together(self) -> None:
        object.__setattr__(self, "megatron", release_named(self.megatron))
        if self.time_limit is not None:
            duration_seconds("time_limit", self.time_limit)
        if self.entrypoint == "":
            raise FieldError("entrypoint is empty.")
        for name in self.env:
            if not _ENV_NAME.fullmatch(name):
                raise FieldError(f"env.{shown(name)} must be named with letters, digits and _.")
            if name == "JOB_DIR":
                raise FieldError("env.JOB_DIR is set by the launch files, to their own folder.")
            if is_secret_variable(name):
                raise FieldError(
                    f"env.{name} looks like a secret, and recipes get committed. "
                    "Export it in the shell that runs launch.sh; the job inherits it."
                )


@dataclass(frozen=True, kw_only=True)
class Recipe(Checked):
    """One complete job. Whether its layout is legal is for `layouts.rules` to say."""

    model: Model
    training: Training
    cluster: Cluster
    layout: Layout = field(default_factory=Layout)
    kernels: Kernels = rarely_set(Kernels())
    launch: Launch = field(default_factory=Launch)

    def _check_together(self) -> None:
        model, training, gpu = self.model, self.training, self.cluster.gpu
        if (model.architecture == "encoder_decoder") != (training.decoder_seq is not None):
            raise FieldError(
                "training.decoder_seq must be set for an encoder-decoder, and only so."
            )
        if training.is_on_chats and model.architecture != "decoder":
            raise FieldError(
                f"mode={training.mode} needs a decoder-only model. For this one, use mode=finetune."
            )
        if max(training.seq, training.decoder_seq or 0) > model.max_positions:
            raise FieldError(
                f"model.max_positions={model.max_positions} is below the sequence length "
                f"{max(training.seq, training.decoder_seq or 0)}. Raise it, or lower seq."
            )
        if gpu.tflops(training.precision) is None:
            usable = [name for name in ("bf16", "fp16", "fp32") if gpu.tflops(name)]
            raise FieldError(
                f"precision={training.precision} is not available on {shown(gpu.name)}. "
                f"Choose from {', '.join(usable)}."
            )
        training.check_length()

    @property
    def microbatches(self) -> int:
        """Micro-batches per step on one replica, also called gradient accumulation steps."""
        return self.training.gbs // (self.layout.mbs * self.layout.dp)

    @property
    def chunk_layers(self) -> tuple[tuple[int, ...], ...]:
        """Layers in each chunk of each pipeline rank, also where there is no pipeline."""
        return self.layout.chunk_layers or ((self.model.layers + self.model.decoder_layers,),)
