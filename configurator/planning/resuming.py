"""Whether the checkpoints of one recipe resume under another. docs/checkpoints.md has the rules."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from configurator.engines.megatron_saving import SCHEDULE_OVERRIDES
from configurator.errors import InputError
from configurator.files.checkpoint_folders import FIXED_IN_A_RUN, model_differences
from configurator.planning.differences import Differences, differences, is_among
from configurator.planning.schedules import jump_of_rate, require_stable_trunk
from configurator.recipes.schema import Recipe

# Megatron's buckets hold 40M parameters, or 1M for each rank that reduces them if that is more.
_RANKS_OF_SMALLEST_BUCKET = 40
AXES_OF_OPTIMIZER_STATE = ("tp", "pp", "vpp", "ep", "etp", "zero")
_TIED_TO_OPTIMIZER_STATE = (
    *(f"layout.{axis}" for axis in (*AXES_OF_OPTIMIZER_STATE, "chunk_layers")),
    *("layout.mtp_before_loss", "kernels.dp_overlap", "model.padded_vocab"),
)
# Megatron's scheduler asserts that these are as they were saved. It counts in samples.
_CHECKED_BY_SCHEDULER = (
    *("training.lr", "training.optimizer.weight_decay"),
    *(f"training.schedule.{x}" for x in ("warmup_steps", "decay", "min_lr_fraction")),
)
_ADAPTERS = ("training.lora_rank", "training.lora_targets")
# These change the types of what Megatron stores, or the class of optimizer that stores it.
_STORED_FORMATS = (
    *(f"training.{x}" for x in ("precision", "grad_precision", "optimizer_state_precision")),
    *("kernels.fp8_recipe", "layout.offload"),
)
_FIXED_IN_EXAMPLES = (
    *(f"training.{name}" for name in ("data", "init", "seed", "seq", "gbs", "precision")),
    *(f"layout.{axis}" for axis in ("mbs", "dp", "zero")),
)


class Resumption(NamedTuple):
    verdict: Literal["yes", "with_steps", "no", "unknown"]
    reasons: Sequence[str] = ()  # what stands in the way, or what to do; without full stops


def resumption(saved: Recipe, resumed: Recipe) -> Resumption:
    """Return whether the job `resumed` can continue from the checkpoints of `saved`."""
    changed = differences(saved, resumed)
    engines = {saved.launch.engine, resumed.launch.engine}
    if not saved.training.checkpoints.save:
        return Resumption("no", ["the first job saves no checkpoints"])
    if names := model_differences(saved.model, resumed.model):
        return Resumption("no", [f"it is another model ({_listed(f'model.{x}' for x in names)})"])
    if engines == {"megatron-lm", "bridge"}:
        return Resumption("unknown", ["going between Megatron-LM and Bridge is not tested"])
    if len(engines) > 1:
        return Resumption("no", [f"engine={resumed.launch.engine} cannot read their format"])
    if "lora" in (saved.training.mode, resumed.training.mode) and (
        other := _among(changed, ("training.mode", *_ADAPTERS))
    ):
        reason = f"a LoRA checkpoint holds only the adapters, and {other} changes them"
        return Resumption("no", [reason])
    is_branch = bool(resumed.training.branch) and "training.branch" in changed
    if is_branch:
        try:
            require_stable_trunk(saved.training, resumed.training)
        except InputError as error:
            return Resumption("no", [str(error).removesuffix(".")])
        # A branch names its checkpoint, and brings its own schedule.
        named = ("training.branch", "training.schedule", "training.checkpoints.folder")
        changed = {path: x for path, x in changed.items() if not is_among(path, named)}
    if engines == {"megatron-core"}:
        found = Resumption("yes") if is_branch else _under_our_trainer(saved, resumed, changed)
    elif saved.launch.entrypoint or resumed.launch.entrypoint:
        return Resumption("unknown", ["a script of your own saves and loads them"])
    elif saved.launch.runs_megatron:
        found = _under_megatron(saved, resumed, changed)
    else:
        fixed = _among(changed, _FIXED_IN_EXAMPLES)
        found = (
            Resumption("no", [f"the example script refuses another {fixed}"])
            if fixed
            else Resumption("yes")
        )
    if "training.tokenizer" in changed and found.verdict in ("yes", "with_steps"):
        caveat = "they load, but with another tokenizer the tokens may mean something else"
        return Resumption("unknown", [caveat, *found.reasons])
    if not is_branch and found.verdict in ("yes", "with_steps"):
        found = _with_steps(found, _stable_checkpoints_only(saved, resumed))
    if "training.checkpoints.folder" in changed and found.verdict in ("yes", "with_steps"):
        move = "the second job looks in another folder, so move them there"
        return _with_steps(found, [move])
    return found


def _with_steps(found: Resumption, steps: Sequence[str]) -> Resumption:
    return Resumption("with_steps", [*found.reasons, *steps]) if steps else found


def _stable_checkpoints_only(saved: Recipe, resumed: Recipe) -> list[str]:
    """Return a note if, under wsd, only checkpoints up to some step resume smoothly."""
    before, now = saved.training, resumed.training
    starts = [x.steps - x.decay_steps for x in (before, now)]
    if not jump_of_rate(before, now, before.steps):
        return []
    last = min(starts) if before.is_stable_after(starts[0]) else before.schedule.warmup_steps
    return [f"use a checkpoint up to step {last:,}, since the learning rate would jump after it"]


def _under_our_trainer(saved: Recipe, resumed: Recipe, changed: Differences) -> Resumption:
    if saved.training.optimizer.name != resumed.training.optimizer.name:
        step = "another optimizer has no state there, so add resume= and load_optimizer=false"
        return Resumption("with_steps", [step])
    if fixed := _among(changed, [f"training.{name}" for name in FIXED_IN_A_RUN]):
        return Resumption("with_steps", [f"with another {fixed}, name them with resume="])
    return Resumption("yes")


def _under_megatron(saved: Recipe, resumed: Recipe, changed: Differences) -> Resumption:
    zeros = saved.layout.zero, resumed.layout.zero
    if (zeros[0] > 1) != (zeros[1] > 1):
        return Resumption("no", ["zero=2 and 3 save in another format than zero=0 and 1"])
    if "training.optimizer.name" in changed:
        return Resumption("no", ["they hold the state of another optimizer"])
    if saved.training.is_on_chats != resumed.training.is_on_chats:
        reason = "the job would continue the other mode's step and sample counts; use init="
        return Resumption("no", [reason])
    if _stores_half_masters(saved) != _stores_half_masters(resumed):
        halves = "optimizer_state_precision=bf16 stores only the low half of each master weight"
        return Resumption("no", [f"{halves}, and the other job stores all of it"])
    tied = _among(changed, _TIED_TO_OPTIMIZER_STATE)
    override = SCHEDULE_OVERRIDES[saved.launch.engine]
    arguments = {
        tuple(x for x in job.launch.extra_args if x != override) for job in (saved, resumed)
    }
    other_args = ["launch.extra_args"] if len(arguments) > 1 else []
    untested = _among(changed, [*_STORED_FORMATS, *other_args])
    if saved.training.optimizer.name == "muon":  # whose state is dealt out by whole matrices
        untested = untested or tied or _among(changed, ["layout.dp", "layout.cp"])
    if tied and zeros != (1, 1):
        untested = untested or tied
    if untested:
        return Resumption("unknown", [f"a change of {untested} is not tested for these jobs"])
    steps = []
    if not tied and zeros == (1, 1) and _bucket_ranks(saved) != _bucket_ranks(resumed):
        tied = "dp x cp, where that is above 40"
    if tied:
        steps.append(
            f"the optimizer's state is tied to {tied}, so first run the old job for one more "
            "step, as docs/checkpoints.md says"
        )
    schedule = _among(changed, _CHECKED_BY_SCHEDULER) or _other_samples(saved, resumed)
    if schedule and not (resumed.training.branch or override in resumed.launch.extra_args):
        steps.append(f"Megatron refuses another {schedule} unless extra_args has {override}")
    return Resumption("with_steps" if steps else "yes", steps)


def _stores_half_masters(recipe: Recipe) -> bool:
    """Return whether Transformer Engine's Adam keeps only the 16 bits that a bf16 weight lacks."""
    training = recipe.training
    is_in_bf16 = training.precision == training.optimizer_state_precision == "bf16"
    return is_in_bf16 and recipe.layout.offload == "none"


def _bucket_ranks(recipe: Recipe) -> int:
    return max(recipe.layout.dp * recipe.layout.cp, _RANKS_OF_SMALLEST_BUCKET)


def _other_samples(saved: Recipe, resumed: Recipe) -> str:
    lengths = {
        (x.samples_after(x.steps), x.samples_after(x.schedule.warmup_steps))
        for x in (saved.training, resumed.training)
    }
    return "number of samples in the run or its warm-up" if len(lengths) > 1 else ""


def _among(changed: Differences, paths: Sequence[str]) -> str:
    return _listed(path for path in changed if is_among(path, paths))


def _listed(paths: Iterable[str]) -> str:
    names = list(paths)
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
