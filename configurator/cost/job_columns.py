"""Stacks many jobs into one whose numbers are columns, so that they are costed at once."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from configurator.blocks.stack import Stack
from configurator.cost.job import Job
from configurator.cost.stages import Stages
from configurator.layouts.columns import Column


def form_of(job: Job) -> Hashable:
    """Return what jobs must share to be stacked: everything but their numbers."""
    return _stack_form(job.stack), job.transformers_model


@functools.lru_cache(maxsize=1024)
def _stack_form(stack: Stack) -> str:
    return repr(_without_numbers(stack._replace(order=())))


def _without_numbers(value: Any) -> Any:
    if isinstance(value, tuple):
        return type(value).__name__, *map(_without_numbers, value)
    return value if isinstance(value, str) else None


def stacked(jobs: Sequence[Job]) -> Job:
    """Return jobs of one form as one. If their stacks differ, only `Stages` knows the order."""
    numbers: dict[Stack, int] = {}
    stack_of_row = np.array([numbers.setdefault(job.stack, len(numbers)) for job in jobs])
    stacks = [stack if len(numbers) == 1 else stack._replace(order=()) for stack in numbers]
    names = (field.name for field in fields(Job) if field.name != "stack")
    columns = {name: _merged([getattr(job, name) for job in jobs], slice(None)) for name in names}
    return Job(stack=_merged(stacks, stack_of_row), **columns)


def rows_of(value: Any, rows: Column) -> Any:
    """Return some rows of a stacked job, or of its stages."""
    if isinstance(value, np.ndarray):
        return value.take(rows, axis=-1)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(rows_of(part, rows) for part in value)
    if isinstance(value, Job | Stages):
        return type(value)(**{name: rows_of(x, rows) for name, x in vars(value).items()})
    return value


def _merged(values: Sequence[Any], rows: Column | slice) -> Any:
    """Return the first value, with a column in place of each number in which the others differ."""
    first = values[0]
    if values.count(first) == len(values):
        return first
    if isinstance(first, tuple):
        parts = [_merged(part, rows) for part in zip(*values, strict=True)]
        return getattr(first, "_make", tuple)(parts)
    return np.array(values)[rows]
