"""The records that the parts of the tuner pass to one another."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from configurator.recipes.schema import Recipe

LOG_NAME = "log.txt"  # in a trial's folder: all that it printed
# As run tables spell them.
OK, OUT_OF_MEMORY, CRASH, TIMEOUT, NO_METRIC = "ok", "oom", "crash", "timeout", "no_metric"


class Metric(NamedTuple):
    name: str | None = None  # None: the step time, from any log that we know
    maximize: bool = False


@dataclass(frozen=True)
class Option:
    """A layout that the tuner could try."""

    name: str  # unique in its job, and fit to name a folder
    recipe: Recipe  # for the cost model


@dataclass(frozen=True)
class Start:
    """A command of the user's, as one trial runs it: from the user's working folder, no shell."""

    words: Sequence[str]
    files: Mapping[str, str] = field(default_factory=dict)  # to write into the trial's folder


# Given the option, its folder, and whether this is the winner's full run rather than a trial.
Starter = Callable[[Option, Path, bool], Start]


class Result(NamedTuple):
    status: str
    value: float | None = None  # of the metric
    step_seconds: float | None = None  # where the log or the metric's unit gives it
    peak_memory_gib: float | None = None  # all that the process held, where the log gives it
    detail: str = ""  # of a failure: its cause, then the log's last lines
