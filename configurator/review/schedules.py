"""The length of a run, its learning rate, its batch schedule and its branch, from its flags."""

from typing import Any, NamedTuple

from configurator.fields import FieldError
from configurator.megatron.releases import at_least
from configurator.megatron.run_length import SHORTENED_SYNTHETIC_STEPS
from configurator.recipes.batch_schedule import (
    ENDLESS_TOKENS,
    BatchSchedule,
    check_batch_schedule,
    phases_of,
    phases_within,
    samples_in,
)
from configurator.review.flag_rules import RAMP, SCHEDULE, scheduled_batches
from configurator.review.flags import Edits, Flags

ASSUMED_STEPS = 1000
ASSUMED_LR = 1e-4
_END, _WARMUP, _WSD = "--lr-decay-iters", "--lr-warmup-iters", "--lr-wsd-decay-iters"
_IN_SAMPLES = {x: x.replace("iters", "samples") for x in ("--train-iters", _END, _WARMUP, _WSD)}
_OVERRIDE = "--override-opt_param-scheduler"


class _Batches(NamedTuple):
    """Converts between a run's steps and its samples."""

    gbs: int
    seq: int
    growth: BatchSchedule

    def samples(self, steps: int) -> int:
        phases = phases_of(self.growth or ((0, self.gbs),), self.seq, ENDLESS_TOKENS)
        return samples_in(phases_within(phases, 0, steps))

    def steps_for(self, tokens: int) -> int:
        return sum(x.steps for x in phases_of(self.growth or ((0, self.gbs),), self.seq, tokens))

    def steps(self, samples: int) -> int:
        """Return the steps for these samples: rounded down, or up under a batch schedule."""
        return self.steps_for(samples * self.seq) if self.growth else samples // self.gbs


def _batch_schedule(flags: Flags, gbs: int, seq: int) -> BatchSchedule:
    if "training.batch_schedule" in flags.keys:
        return tuple(map(tuple, flags.keys["training.batch_schedule"]))
    schedule = tuple(scheduled_batches(flags.given).items())
    if len(schedule) < 2:
        return ()
    if "--train-iters" in flags and not at_least(flags.release, "0.21"):
        flags.warnings.append(
            f"With {SCHEDULE}, Megatron-LM before 0.21 takes an iteration for one micro-batch on "
            "each replica, so the data and the decay would end early. Use --train-samples."
        )
    why = f"gbs={gbs} replaces it."
    if "training.gbs" not in flags.keys:
        try:
            check_batch_schedule(schedule, gbs, seq)
            return schedule
        except FieldError as error:
            why = str(error)
    batches = [batch for _, batch in schedule]
    flags.require(batches == sorted(batches), f"the batches of {SCHEDULE} may only grow")
    flags.recipe_notes.append(f"Left out: {SCHEDULE}. {why}")
    return ()


def _steps(flags: Flags, flag: str, batches: _Batches, before_step: int | None = None) -> int:
    """Return a length in steps, or 0. It counts from the start, or back from `before_step`."""
    steps = flags.count(flag, low=0, for_verdict=False)
    samples = flags.count(_IN_SAMPLES[flag], low=0, for_verdict=False)
    if steps or not samples:
        return int(steps or 0)
    if before_step and batches.growth:
        return before_step - batches.steps(max(batches.samples(before_step) - samples, 0))
    return batches.steps(samples)


def _carry(flags: Flags, flag: str, steps: range, batches: _Batches) -> None:
    """Pass a stretch of steps on as a flag, in the unit that our own flags will have."""
    if batches.growth:
        flags.carry(_IN_SAMPLES[flag], batches.samples(steps.stop) - batches.samples(steps.start))
    else:
        flags.carry(flag, len(steps))


def _check_units(flags: Flags, gbs: int) -> None:
    def is_set(flag: str) -> bool:
        return flags.peek(flag) not in ("", "0")

    lengths = [x for x in _IN_SAMPLES if x != _WSD or flags.peek("--lr-decay-style") == "WSD"]
    in_steps = [flag for flag in lengths if is_set(flag)]
    in_samples = [flag for flag in (*map(_IN_SAMPLES.__getitem__, lengths), RAMP) if is_set(flag)]
    fix: dict[str, Any] = {}
    for flag in in_steps:
        if flags.peek(flag).isdecimal() and not is_set(_IN_SAMPLES[flag]):
            fix |= {flag: None, _IN_SAMPLES[flag]: (str(int(flags.peek(flag)) * gbs),)}
    whole_fix: Edits | None = fix if len(fix) == 2 * len(in_steps) else None
    flags.require(
        not (in_steps and in_samples),
        f"{', '.join(in_steps)} cannot go with {', '.join(in_samples)}: a run is counted "
        "either in steps or in samples",
        whole_fix,
    )
    fixed = [flag for flag in (_WARMUP, _IN_SAMPLES[_WARMUP]) if is_set(flag)]
    flags.require(
        not (fixed and "--lr-warmup-fraction" in flags),
        f"--lr-warmup-fraction cannot go with {', '.join(fixed)}",
    )


def _branch(flags: Flags, end: int, wsd_steps: int) -> str | None:
    """Return the checkpoint of a job that loads another's at the start of its decay, and ends."""
    start = end - wsd_steps
    trunk = flags.peek("--load")
    is_branch = (flags.peek("--ckpt-step"), flags.peek("--exit-interval")) == (str(start), str(end))
    if not (is_branch and start > 0 and trunk and flags.has(_OVERRIDE)):
        return None
    if flags.given.get("--save") == (trunk,) or "--finetune" in flags:
        return None
    flags.taken |= {"--ckpt-step", "--exit-interval"}
    flags.switch(_OVERRIDE)
    return f"{trunk.rstrip('/')}/iter_{start:07}"


def _rate(flags: Flags) -> tuple[float, float]:
    """Return the peak rate, and the last one as a share of it."""
    lr = flags.value("--lr", "training.lr", for_verdict=False)
    if lr is None and "--lr" not in flags:
        flags.notes.append(f"It has no --lr, so {ASSUMED_LR:g} is assumed; lr= sets it.")
    min_lr = flags.value("--min-lr", for_verdict=False)
    flags.require(
        lr is None or min_lr <= lr, f"--min-lr {min_lr:g} must not exceed --lr {lr or 0:g}"
    )
    return lr or ASSUMED_LR, float(f"{min(min_lr / lr, 1):.15g}") if lr else 0.0


def _wsd_fields(
    flags: Flags, batches: _Batches, decay: range, steps_after_warmup: int
) -> dict[str, Any]:
    """Return the fields of a `Schedule` for a script with WSD, whose decay takes these steps."""
    is_unresolved = _WSD in flags or _IN_SAMPLES[_WSD] in flags
    flags.require(
        decay or is_unresolved,
        f"--lr-decay-style WSD needs {_WSD} or {_IN_SAMPLES[_WSD]}",
    )
    fits = len(decay) <= steps_after_warmup
    if not fits and "training.schedule.decay_steps" not in flags.keys:
        _carry(flags, _WSD, decay, batches)
    shape = flags.value("--lr-wsd-decay-style", "training.schedule.decay_shape", for_verdict=False)
    return {"decay_steps": len(decay) if decay and fits else None, "decay_shape": shape}


def schedule_values(flags: Flags, gbs: int, seq: int, *, is_ours: bool) -> dict[str, Any]:
    """Return those fields of a `Training`. `is_ours` is for our own job on synthetic data."""
    _check_units(flags, gbs)
    batches = _Batches(gbs, seq, _batch_schedule(flags, gbs, seq))
    steps, end, warmup = (_steps(flags, flag, batches) for flag in ("--train-iters", _END, _WARMUP))
    wsd_steps = _steps(flags, _WSD, batches, end or steps)
    decay = flags.value("--lr-decay-style", "training.schedule.decay", for_verdict=False)
    has_wsd = flags.peek("--lr-decay-style") == "WSD" and decay in ("WSD", "wsd")
    branch = _branch(flags, end, wsd_steps) if has_wsd else None
    if is_ours and steps == SHORTENED_SYNTHETIC_STEPS and not branch:
        steps = end or steps
    if "training.tokens" in flags.keys:
        steps, end = batches.steps_for(flags.keys["training.tokens"]), end if branch else 0
    elif not steps and not ("--train-iters" in flags or "--train-samples" in flags):
        flags.notes.append(
            f"It has no length, so {ASSUMED_STEPS} steps are assumed; tokens= sets it."
        )
    steps = steps or ASSUMED_STEPS
    last = end or steps
    fraction = flags.value("--lr-warmup-fraction", for_verdict=False) or 0
    warmup = warmup or round(min(max(fraction, 0), 1) * last)
    warmup = flags.keys.get("training.schedule.warmup_steps", warmup)
    if not flags.unknown_to_recipe:
        flags.require(
            warmup < last, f"the warm-up of {warmup} steps must end before the decay, at {last}"
        )
    # A recipe decays until its last step. Other lengths travel as flags.
    if end and not branch:
        _carry(flags, _END, range(end), batches)
    if steps <= warmup < end:
        _carry(flags, _WARMUP, range(warmup), batches)
    lr, min_lr_fraction = _rate(flags)
    schedule: dict[str, Any] = {
        "warmup_steps": warmup if warmup < steps else steps // 10,
        "decay": "wsd" if decay == "WSD" else decay,
        "min_lr_fraction": min_lr_fraction,
    }
    if has_wsd:
        room = (end if branch else steps) - schedule["warmup_steps"]
        schedule |= _wsd_fields(flags, batches, range(last - wsd_steps, last), room)
    elif flags.peek("--lr-decay-style") == "WSD" or decay == "wsd":  # a key replaces the schedule
        flags.taken.add("--lr-wsd-decay-style")
    elif wsd_steps:
        _carry(flags, _WSD, range(last - wsd_steps, last), batches)
    return {
        "tokens": batches.samples(steps) * seq,
        "batch_schedule": [list(entry) for entry in batches.growth],
        "branch": branch,
        "lr": lr,
        "schedule": schedule,
    }
