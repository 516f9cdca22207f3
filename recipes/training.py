"""How a model is trained: the mode, the batch, the optimizer, the schedule and the data."""

from dataclasses import dataclass, field, replace
from typing import Annotated

from configurator.fields import Checked, FieldError, OneOf, Range, rarely_set
from configurator.recipes.batch_schedule import (
    BatchSchedule,
    Phase,
    check_batch_schedule,
    phases_of,
)
from configurator.recipes.limits import (
    Batch,
    Length,
    Name,
    Positive,
    Probability,
    Share,
    Small,
    Steps,
    StepsOrZero,
)

QUANTIZED_PRECISIONS = ("fp8", "fp4")  # of the layers' GEMMs; all else stays in bf16
CHAT_MODES = ("sft", "lora")  # their data is conversations, of which only the answers count
DECAYS = ("cosine", "linear", "constant", "inverse-square-root", "wsd")


@dataclass(frozen=True, kw_only=True)
class Optimizer(Checked):
    name: Annotated[str, OneOf("adamw", "muon")] = "adamw"
    beta1: Probability = 0.9
    beta2: Annotated[float, Range(0, 0.999999)] = 0.95
    eps: Small = 1e-8
    weight_decay: Annotated[float, Range(0, 100)] = 0.1
    clip_grad: Annotated[float, Range(0, 10**9)] = 1.0  # 0: no clipping


@dataclass(frozen=True, kw_only=True)
class Schedule(Checked):
    """A linear warm-up from zero, then a decay that ends with the last token."""

    warmup_steps: StepsOrZero = 2000
    decay: Annotated[str, OneOf(*DECAYS)] = "cosine"
    # Under wsd the rate stays at its peak until these last steps. None: a tenth of the run.
    decay_steps: Steps | None = rarely_set(None)
    min_lr_fraction: Share = 0.1


@dataclass(frozen=True, kw_only=True)
class DataSource(Checked):
    path: str
    weight: Positive = 1.0

    def _check_together(self) -> None:
        if not self.path:
            raise FieldError("path is empty.")


@dataclass(frozen=True, kw_only=True)
class Validation(Checked):
    share: Annotated[float, Range(0, 0.5)] = 0.01  # of the data; 0: no validation
    every_steps: Steps = 1000
    batches: Steps = 10


@dataclass(frozen=True, kw_only=True)
class Checkpoints(Checked):
    folder: str | None = None  # None: beside the launch script
    every_steps: Steps = 1000
    save: bool = rarely_set(True)  # false for a run that is only timed


@dataclass(frozen=True, kw_only=True)
class Training(Checked):
    mode: Annotated[str, OneOf("pretrain", "finetune", *CHAT_MODES)] = "pretrain"
    lora_rank: Annotated[int, Range(1, 4096)] | None = rarely_set(None)
    lora_targets: tuple[Name, ...] = rarely_set(())  # empty: the usual ones of the model
    init: str | None = None  # weights to start from: our checkpoint, or Hugging Face's
    seq: Length
    decoder_seq: Length | None = None
    gbs: Batch  # the last one, under a `batch_schedule`
    batch_schedule: BatchSchedule = rarely_set(())
    lr: Annotated[float, Range(1e-12, 10)]
    tokens: Annotated[int, Range(1, 10**16)]
    precision: Annotated[str, OneOf("bf16", "fp16", "fp32", *QUANTIZED_PRECISIONS)] = "bf16"
    grad_precision: Annotated[str, OneOf("fp32", "bf16")] = "fp32"
    # Of Adam's moments. bf16 takes Megatron's precision-aware optimizer.
    optimizer_state_precision: Annotated[str, OneOf("fp32", "bf16")] = rarely_set("fp32")
    seed: Annotated[int, Range(1, 2**31 - 1)] = 1234  # Megatron refuses 0
    optimizer: Optimizer = field(default_factory=Optimizer)
    schedule: Schedule = field(default_factory=Schedule)
    expert_balance_loss: Share = 0.01
    selection_bias_rate: Share = rarely_set(0.001)  # what a step adds to an idle expert's bias
    mtp_loss: Share = rarely_set(0.1)  # the weight of the prediction layers' mean loss
    mask_probability: Annotated[float, Range(0.01, 0.99)] = 0.15
    tokenizer: str | None = None
    data: tuple[DataSource, ...] = ()  # empty: synthetic
    data_cache: str | None = None  # a folder for its indexes; None: the engine's usual place
    validation: Validation = field(default_factory=Validation)
    checkpoints: Checkpoints = field(default_factory=Checkpoints)

    def _check_together(self) -> None:
        for key in ("grad_precision", "optimizer_state_precision"):
            if getattr(self, key) == "bf16" and self.precision in ("fp16", "fp32"):
                raise FieldError(f"{key}=bf16 needs precision=bf16 or fp8, not {self.precision}.")
        if self.batch_schedule:
            check_batch_schedule(self.batch_schedule, self.gbs)
        if self.mode == "lora" and self.lora_rank is None:
            raise FieldError("lora_rank must be set under mode=lora.")
        for key in ("lora_rank", "lora_targets"):
            if self.mode != "lora" and getattr(self, key):
                raise FieldError(f"{key} is for mode=lora, not {self.mode}. Add that, or drop it.")

    @property
    def is_on_chats(self) -> bool:
        return self.mode in CHAT_MODES

    @property
    def phases(self) -> tuple[Phase, ...]:
        """The batches of the run in their order, each with its steps."""
        return phases_of(self.batch_schedule or ((0, self.gbs),), self.seq, self.tokens)

    @property
    def is_quantized(self) -> bool:
        return self.precision in QUANTIZED_PRECISIONS

    @property
    def steps(self) -> int:
        return sum(phase.steps for phase in self.phases)

    def with_room_for_warmup(self) -> "Training":
        """These settings, with the warm-up cut to a tenth of a run that is too short for it."""
        warmup_steps = min(self.schedule.warmup_steps, self.steps // 10)
        return replace(self, schedule=replace(self.schedule, warmup_steps=warmup_steps))
