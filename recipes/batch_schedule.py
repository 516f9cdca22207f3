"""A global batch that changes during a run, as a list of [tokens, gbs]."""

import itertools
from typing import NamedTuple

from configurator.fields import FieldError
from configurator.recipes.limits import MAX_BATCH

MAX_PHASES = 64
# From that many tokens on, each step takes that batch, as in Megatron's step batch size schedule.
BatchSchedule = tuple[tuple[int, ...], ...]


class Phase(NamedTuple):
    gbs: int
    steps: int


def check_batch_schedule(schedule: BatchSchedule, gbs: int) -> None:
    """Refuse a schedule that does not start with the run, or does not end at `gbs`."""
    if len(schedule) > MAX_PHASES or any(len(entry) != 2 for entry in schedule):
        raise FieldError(
            f"batch_schedule must be a list of at most {MAX_PHASES} pairs [tokens,gbs], such as "
            "[[0,256],[10B,512]]."
        )
    starts = [start for start, _ in schedule]
    if starts[0] != 0 or any(a >= b for a, b in itertools.pairwise(starts)):
        raise FieldError("batch_schedule must start at 0 tokens, and its tokens must rise.")
    if not all(1 <= batch <= MAX_BATCH for _, batch in schedule):
        raise FieldError(f"batch_schedule must have batches from 1 to {MAX_BATCH:,}.")
    if schedule[-1][1] != gbs:
        raise FieldError(
            f"gbs={gbs} must be the last batch of batch_schedule, {schedule[-1][1]}. Change the "
            "schedule, or remove it with batch_schedule=null."
        )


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
