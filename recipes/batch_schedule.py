"""A global batch that grows during a run, as a list of [tokens, gbs]."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from configurator.fields import FieldError
from configurator.recipes.limits import MAX_BATCH

MAX_PHASES = 64
ENDLESS_TOKENS = 10**30  # more than any run has
# From that many tokens on, each step takes that batch, as in Megatron's step batch size schedule.
BatchSchedule = tuple[tuple[int, ...], ...]


class Phase(NamedTuple):
    gbs: int
    steps: int


def check_batch_schedule(schedule: BatchSchedule, gbs: int, seq: int) -> None:
    """Raise FieldError for a schedule that Megatron refuses, or that does not end at `gbs`."""
    if len(schedule) > MAX_PHASES or any(len(entry) != 2 for entry in schedule):
        raise FieldError(
            f"batch_schedule must be a list of at most {MAX_PHASES} pairs [tokens,gbs], such as "
            "[[0,256],[10B,512]]."
        )
    if not all(1 <= batch <= MAX_BATCH for _, batch in schedule):
        raise FieldError(f"batch_schedule must have batches from 1 to {MAX_BATCH:,}.")
    if schedule[0][0] != 0:
        raise FieldError("batch_schedule must start at 0 tokens, as in [[0,256],[10B,512]].")
    for (start, batch), (next_start, next_batch) in itertools.pairwise(schedule):
        if next_start // seq <= start // seq:
            raise FieldError(
                f"batch_schedule goes from {start:,} to {next_start:,} tokens, but must rise by a "
                f"sequence of {seq:,} at least. Billions are written as in 10B."
            )
        if next_batch < batch:
            raise FieldError(
                f"batch_schedule goes from a batch of {batch} down to {next_batch}, but may only "
                "grow: Megatron stops at a smaller batch. Resume with another gbs instead."
            )
    if schedule[-1][1] != gbs:
        raise FieldError(
            f"gbs={gbs} must be the last batch of batch_schedule, {schedule[-1][1]}. Change the "
            "schedule, or remove it with batch_schedule=null."
        )


def batch_schedule_text(schedule: Iterable[Sequence[int]]) -> str:
    """Format a schedule as a user types it, such as `[[0,256],[10B,512]]`."""
    return f"[{','.join(f'[{tokens_text(tokens)},{gbs}]' for tokens, gbs in schedule)}]"


def tokens_text(tokens: int) -> str:
    """Format a token count without rounding, such as `10B`.

    Small counts get the suffix k, because a small bare number is read as billions.
    """
    units = {"T": 10**12, "B": 10**9, "M": 10**6}
    suffix = next(
        (x for x, unit in units.items() if tokens % (unit // 10) == 0 < tokens // unit), ""
    )
    if suffix:
        return f"{tokens / units[suffix]:.15g}{suffix}"
    return f"{tokens / 1000:g}k" if 0 < tokens < 10**5 else str(tokens)


def phases_of(schedule: BatchSchedule, seq: int, tokens: int) -> tuple[Phase, ...]:
    """Return the batches that a run of `tokens` reaches, each with its steps."""
    total, done, phases = -(-tokens // seq), 0, []
    # Megatron rounds each start down to whole samples, and never cuts a step short.
    ends = [*(min(start // seq, total) for start, _ in schedule[1:]), total]
    for (_, gbs), end in zip(schedule, ends, strict=True):
        if (steps := -(-(end - done) // gbs)) > 0:
            phases.append(Phase(gbs, steps))
            done += steps * gbs
    return tuple(phases)


def phases_within(phases: Iterable[Phase], steps_done: int, last_step: int) -> tuple[Phase, ...]:
    """Return the phases cut to the steps from `steps_done + 1` to `last_step`."""
    start, parts = 0, []
    for gbs, steps in phases:
        if (own := min(start + steps, last_step) - max(start, steps_done)) > 0:
            parts.append(Phase(gbs, own))
        start += steps
    return tuple(parts)


def samples_in(phases: Iterable[Phase]) -> int:
    return sum(gbs * steps for gbs, steps in phases)
