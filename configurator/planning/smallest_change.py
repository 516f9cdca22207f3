"""The fewest settings of a script to change, so that it works or is clearly faster.

The search proposes. Each proposal is then written as flags and read back like any script, so that
what is printed is what was judged.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from configurator.cost.calibration import Calibration
from configurator.planning.check import judge_script
from configurator.planning.ranking import Candidate
from configurator.planning.script_layouts import MOST_CHANGES, ScriptSearch
from configurator.planning.shown_layouts import SAFETY_PRICE
from configurator.review.flags import Edits
from configurator.review.imported import Imported
from configurator.review.proposals import (
    REBALANCE,
    edits_for,
    effective_edits,
    held_axes,
    software_after,
    speed_ups_for,
    with_fixes,
    without_broken_features,
)

MOST_PROPOSALS_READ = 25  # of one size
_OFFLOADS = {"offload", "activation_offload"}


class Change(NamedTuple):
    edits: Edits
    job: Imported  # with the edits made
    candidate: Candidate


def _proposals(
    job: Imported, search: ScriptSearch, size: int, seconds: float
) -> Iterator[tuple[tuple[bool, float], Edits]]:
    """Yield the proposals that change `size` settings, ranked by headroom and then by speed."""
    available = speed_ups_for(job)
    for count in range(min(size, len(available)) + 1):
        for speed_ups in itertools.combinations(available, count):
            search.assume(software_after(job, speed_ups), rebalances=REBALANCE in speed_ups)
            # A new split is counted with the layout.
            changes = size - count + (REBALANCE in speed_ups)
            for table in search.fitting_within(changes, seconds):
                tight = table.tight
                for row in np.lexsort((table.seconds, tight))[:MOST_PROPOSALS_READ]:
                    new = table.values(row)
                    new |= search.splits[table.split[row]].layout_fields
                    rank = (bool(tight[row]), round(math.log(table.seconds[row]), 9))
                    yield rank, edits_for(job, new, speed_ups)


def smallest_change(script: Imported, calibration: Calibration) -> Change | None:
    """Return the fewest edits that make the script work, or clearly faster if it works already.

    Offloading, and giving up a feature that the script has, are last resorts.
    """
    change = _change_after(script, {}, _OFFLOADS, calibration)
    if change or not judge_script(script, calibration).problems:
        return change
    change = _change_after(script, {}, set(), calibration)
    if not change and (edits := without_broken_features(script)):
        return _change_after(script, edits, set(), calibration)
    return change


def _change_after(
    script: Imported, first_edits: Edits, held: set[str], calibration: Calibration
) -> Change | None:
    fixes, job = with_fixes(script, first_edits)
    verdict = judge_script(job, calibration)
    works = verdict.candidate if len(verdict.problems) == len(job.flag_problems) else None
    if fixes and works:
        return Change(effective_edits(script, fixes), job, works)
    seconds = works.step_seconds / (1 + calibration.tie_share) if works else math.inf
    search, available = (
        ScriptSearch(job, held | held_axes(job, bool(works)), calibration),
        speed_ups_for(job),
    )
    search.assume(software_after(job, tuple(available)), rebalances=REBALANCE in available)
    best = search.fastest(1)
    if best is None or best.seconds[0] > seconds:
        return None
    for size in range(MOST_CHANGES + len(available) + 1):
        proposals = sorted(_proposals(job, search, size, seconds), key=lambda x: x[0])
        for _, proposed in proposals[:MOST_PROPOSALS_READ]:
            edits, after = with_fixes(script, {**fixes, **proposed})
            problems, candidate = judge_script(after, calibration)
            is_no_worse = set(problems) <= {problem.text for problem in job.flag_problems}
            # As in a plan, giving up headroom must gain more.
            is_riskier = candidate and candidate.tight and works and not works.tight
            limit = seconds / (1 + SAFETY_PRICE) if is_riskier else seconds
            if candidate and is_no_worse and candidate.step_seconds <= limit:
                return Change(effective_edits(script, edits), after, candidate)
    return None
