"""How a model is trained: the mode, the batch, the optimizer, the schedule and the data."""

import math
from dataclasses import dataclass, field, replace
from os.path import normpath
from typing import Annotated

from configurator.fields import Checked, FieldError, OneOf, Range, rarely_set
from configurator.recipes.batch_schedule import (
    ENDLESS_TOKENS,
    BatchSchedule,
    Phase,
    check_batch_schedule,
    phases_of,
    phases_within,
    samples_in,
)
from configurator.recipes.branching import step_of_checkpoint, trunk_folder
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
STABLE_DECAYS = ("wsd", "constant")  # they hold the peak rate, so that a decay can branch off
DECAY_SHAPES = ("linear", "cosine", "minus_sqrt", "exponential")  # by Megatron's names
# The defaults of wsd are SmolLM3's: a linear decay over the last tenth of the steps
# (github.com/huggingface/smollm, text/pretraining/README.md).
STEPS_PER_DECAY_STEP = 10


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
    decay_shape: Annotated[str, OneOf(*DECAY_SHAPES)] = rarely_set("linear")  # of those steps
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
    # A checkpoint of this run without `branch`. The job goes on from it, decays at once, and ends.
    branch: str | None = rarely_set(None)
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
            check_batch_schedule(self.batch_schedule, self.gbs, self.seq)
        self._check_decay()
        if self.mode == "lora" and self.lora_rank is None:
            raise FieldError("lora_rank must be set under mode=lora.")
        for key in ("lora_rank", "lora_targets"):
            if self.mode != "lora" and getattr(self, key):
                raise FieldError(f"{key} is for mode=lora, not {self.mode}. Add that, or drop it.")

    def _check_decay(self) -> None:
        schedule, own_folder = self.schedule, self.checkpoints.folder
        if self.branch is not None:
            step_of_checkpoint(self.branch)
            if schedule.decay not in STABLE_DECAYS:
                raise FieldError(
                    "branch needs a run that held its peak rate, under schedule.decay=wsd or "
                    f"constant, not {schedule.decay}. To go on from the weights alone, use init=."
                )
            if own_folder and normpath(own_folder) == normpath(trunk_folder(self.branch)):
                raise FieldError(
                    "branch lies in the folder that this job would save to, where it would mix "
                    "with its trunk. Set checkpoints= to another folder."
                )
        for key in ("decay_steps", "decay_shape"):
            usual = getattr(Schedule, key)
            if self.decay != "wsd" and getattr(schedule, key) != usual:
                raise FieldError(
                    f"schedule.{key} is for schedule.decay=wsd, not {schedule.decay}. Add that, or "
                    f"set schedule.{key}={usual or 'null'}."
                )

    def check_length(self) -> None:
        """Refuse a warm-up, a decay or a branch that does not fit into the run."""
        warmup_steps = self.schedule.warmup_steps
        step, trunk_steps = self.first_step, self.trunk_steps
        if self.branch and not warmup_steps <= step <= trunk_steps:
            raise FieldError(
                f"branch is at step {step:,}, but must lie between the end of the warm-up, at "
                f"{warmup_steps:,}, and the end of its trunk, at {trunk_steps:,}. Keep the trunk's "
                "tokens, and set the branch's length with schedule.decay_steps."
            )
        if warmup_steps >= self.steps:
            raise FieldError(
                f"training.schedule.warmup_steps={warmup_steps} must be below "
                f"the run's {self.steps:,} steps. Shorten it, or raise tokens."
            )
        if warmup_steps + self.decay_steps > self.steps:
            raise FieldError(
                f"training.schedule.decay_steps={self.decay_steps} and the {warmup_steps:,} steps "
                f"of warm-up must fit into the run's {self.steps:,}. Shorten one, or raise tokens."
            )

    @property
    def is_on_chats(self) -> bool:
        return self.mode in CHAT_MODES

    @property
    def batches(self) -> tuple[int, ...]:
        """The different global batches, smallest first. A layout has to suit them all."""
        return tuple(dict.fromkeys(gbs for _, gbs in self.batch_schedule)) or (self.gbs,)

    @property
    def batch_grows(self) -> bool:
        return len(self.batches) > 1

    @property
    def batch_divisor(self) -> int:
        """The largest number that divides every batch."""
        return math.gcd(*self.batches)

    @property
    def batch_in_words(self) -> str:
        """The global batch, or all batches of a schedule, as the messages of rules name it."""
        if not self.batch_grows:
            return f"gbs={self.gbs}"
        return f"each batch of batch_schedule ({', '.join(map(str, self.batches))})"

    def _phases_of(self, tokens: int) -> tuple[Phase, ...]:
        return phases_of(self.batch_schedule or ((0, self.gbs),), self.seq, tokens)

    def phases_between(self, steps_done: int, last_step: int) -> tuple[Phase, ...]:
        """Return the phases of steps `steps_done + 1` to `last_step`, even past the run's end."""
        return phases_within(self._phases_of(ENDLESS_TOKENS), steps_done, last_step)

    def samples_after(self, steps: int) -> int:
        return samples_in(self.phases_between(0, steps))

    @property
    def phases(self) -> tuple[Phase, ...]:
        """The batches that this job runs, in their order, each with its steps."""
        return self.phases_between(self.first_step, self.steps)

    @property
    def mean_gbs(self) -> float:
        """The mean global batch over the steps that this job runs."""
        return samples_in(self.phases) / self.own_steps

    @property
    def decay(self) -> str:
        """The decay that actually runs. A branch always uses wsd."""
        return "wsd" if self.branch else self.schedule.decay

    @property
    def decay_steps(self) -> int:
        """The last steps, in which the rate of wsd falls. 0 under other schedules."""
        if self.decay != "wsd":
            return 0
        if self.branch:
            usual = self.first_step // (STEPS_PER_DECAY_STEP - 1)
        else:
            after_warmup = self.steps - self.schedule.warmup_steps
            usual = min(self.steps // STEPS_PER_DECAY_STEP, after_warmup)
        return self.schedule.decay_steps or max(usual, 1)

    def is_stable_after(self, step: int) -> bool:
        """Return whether a checkpoint of that step lies between the warm-up and any decay."""
        is_between = self.schedule.warmup_steps <= step <= self.steps - self.decay_steps
        return is_between and self.decay in STABLE_DECAYS

    @property
    def is_quantized(self) -> bool:
        return self.precision in QUANTIZED_PRECISIONS

    @property
    def trunk_steps(self) -> int:
        """The steps needed to train on `tokens`. For a branch, that is its trunk's length."""
        return sum(phase.steps for phase in self._phases_of(self.tokens))

    @property
    def first_step(self) -> int:
        """The steps that are done before this job begins."""
        return step_of_checkpoint(self.branch) if self.branch else 0

    @property
    def steps(self) -> int:
        """The number of the last step. A branch counts on from its trunk's."""
        return self.first_step + self.decay_steps if self.branch else self.trunk_steps

    @property
    def own_steps(self) -> int:
        return self.steps - self.first_step

    @property
    def own_tokens(self) -> int:
        """The tokens that this job trains on: for a branch, those of its decay."""
        return samples_in(self.phases) * self.seq if self.branch else self.tokens

    def with_room_for_warmup(self) -> "Training":
        """Return these settings with the warm-up cut to at most a tenth of the run."""
        warmup_steps = min(self.schedule.warmup_steps, self.trunk_steps // 10)
        if self.schedule.decay_steps and not self.branch:
            warmup_steps = min(warmup_steps, max(self.steps - self.decay_steps, 0))
        return replace(self, schedule=replace(self.schedule, warmup_steps=warmup_steps))


# OmegaConf reads annotations and takes no tuple within a tuple. The field keeps its own type.
Training.__annotations__["batch_schedule"] = list[list[int]]
