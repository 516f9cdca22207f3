"""The data behind an explanation: what each rule removed, and the runners-up."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from configurator.cost.job import GIB
from configurator.layouts.columns import Layouts
from configurator.layouts.rules import data_parallel
from configurator.planning.attempts import attempt
from configurator.planning.ranking import Candidate, Plan
from configurator.planning.request import Request
from configurator.planning.resolving import resolve
from configurator.recipes.schema import Layout

MOST_COUNTED = 200_000  # layouts; beyond about this many, a sample stands for them
RUNNERS_UP = 3


class Removal(NamedTuple):
    rule: str
    layouts: int
    example: str


class Point(NamedTuple):
    name: str
    step_seconds: float
    peak_memory_gib: float


@dataclass(frozen=True)
class Census:
    """Counts all combinations of the axes: removed by a rule, too large, or fitting."""

    removals: tuple[Removal, ...]  # the largest first
    too_large: int
    fitting: int
    is_exact: bool
    _costed: Layouts | None
    _gpus: int

    @property
    def combinations(self) -> int:
        return sum(removal.layouts for removal in self.removals) + self.too_large + self.fitting

    def points(self, most: int, seconds: float = np.inf, gib: float = np.inf) -> list[Point]:
        """Return at most `most` legal layouts within `seconds` and `gib`, spread by speed."""
        table = self._costed
        if table:
            table = table.select((table.seconds <= seconds) & (table.peak_bytes <= gib * GIB))
        if not table:
            return []
        table = table.select(np.argsort(table.seconds, kind="stable")[:: -(-len(table) // most)])
        dp = data_parallel(self._gpus, table).tolist()
        names = (Layout(**table.values(row), dp=dp[row]).name for row in range(len(table)))
        return list(map(Point, names, table.seconds.tolist(), (table.peak_bytes / GIB).tolist()))


@dataclass(frozen=True)
class Explanation:
    census: Census
    runners_up: Mapping[int, Candidate]  # by rank
    free_choice: Candidate | None  # where axes were pinned: the winner without the pins


def census_of(request: Request) -> Census:
    search = request.search(resolve(request)[0])
    table, stride = search.costed_sample(MOST_COUNTED)
    counts = search.space.removed.most_common()
    removals = (Removal(rule, n, search.space.examples[rule]) for rule, n in counts)
    fits = np.zeros(0, bool) if table is None else table.peak_bytes <= search.job.memory_bytes
    return Census(
        removals=tuple(removals),
        too_large=int((~fits).sum()) * stride,
        fitting=int(fits.sum()) * stride,
        is_exact=stride == 1,
        _costed=table,
        _gpus=request.cluster.gpus,
    )


def explain(request: Request, plan: Plan) -> Explanation:
    best = plan.best.recipe
    request = request.with_release(best.launch.megatron) if request.release_is_open else request
    top = RUNNERS_UP + 1
    wider = attempt(replace(request, top=top))[1] if request.top < top else plan
    free = None
    if request.pins:  # which may also have decided the batch and the engine
        same_job = request.with_training(gbs=best.training.gbs)
        launch = {**request.launch, "engine": best.launch.engine}
        free = attempt(replace(same_job, pins={}, launch=launch, top=1))[1]
    rivals: dict[Layout, tuple[int, Candidate]] = {}
    for rank, candidate in enumerate((wider or plan).candidates[1:], start=2):
        # Those that differ only in their interleaving all tell the same story.
        plain = replace(candidate.layout, vpp=1, chunk_layers=None, mtp_before_loss=False)
        rivals.setdefault(plain, (rank, candidate))
    runners_up = dict(list(rivals.values())[:RUNNERS_UP])
    return Explanation(census_of(request), runners_up, free.best if free else None)
