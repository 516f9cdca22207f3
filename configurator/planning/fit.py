"""Whether a job fits in memory, where flags change its memory beyond what the estimate covers."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from configurator.cost.estimate import Estimate
from configurator.errors import listed
from configurator.planning.ranking import Candidate

if TYPE_CHECKING:
    from configurator.review.memory_flags import MemoryEffect

FITS, MAY_FIT, MAY_NOT_FIT, TOO_LARGE = "fits", "may fit", "may not fit", "does not fit"


class Fit(NamedTuple):
    verdict: str
    notes: tuple[str, ...] = ()  # which flags the estimate leaves out, and in which direction
    needs_unknown_flags: bool = False  # only flags that we know nothing of could make it fit


def _least_gib(estimate: Estimate, effects: Iterable["MemoryEffect"]) -> float:
    """Return the peak if each flag saved all that it bears on, less the model's own error."""
    gone = {item for effect in effects for item in effect.saves_from}
    least_gib = max(sum(x[item] for item in x.keys() - gone) for x in estimate.stage_gib)
    has_error = gone and "activations" not in gone  # nearly all of the error is in those
    return least_gib - estimate.error_gib if has_error else least_gib


def _directions(effects: Sequence["MemoryEffect"]) -> tuple[str, ...]:
    causes: dict[str, list[str]] = {}
    for x in effects:
        amount = " or ".join(word for word, y in (("more", x.adds), ("less", x.saves_from)) if y)
        causes.setdefault(amount, []).append(x.cause)
    return tuple(
        f"It may need {amount} memory than estimated, through {listed(names)}."
        for amount, names in causes.items()
    )


def fit_of(candidate: Candidate, effects: Sequence["MemoryEffect"]) -> Fit:
    """Return a firm verdict only where none of the effects could reverse it."""
    estimate, memory_gib = candidate._estimate, candidate.recipe.cluster.rank_memory_gib
    notes = _directions(effects)
    if estimate.peak_memory_gib <= memory_gib:
        fits_twice = 2 * estimate.peak_memory_gib <= memory_gib
        may_overflow = any(x.has_no_limit or (x.adds and not fits_twice) for x in effects)
        return Fit(MAY_NOT_FIT if may_overflow else FITS, notes)
    if _least_gib(estimate, effects) > memory_gib:
        return Fit(TOO_LARGE, notes)
    known = (x for x in effects if x.is_known)
    return Fit(MAY_FIT, notes, needs_unknown_flags=_least_gib(estimate, known) > memory_gib)


def fit_text(verdict: str, *, tight: bool) -> str:
    """Return what follows "is legal and", for a job that is not certain to be too large."""
    if verdict == MAY_FIT:
        return f"{MAY_FIT}, though the estimate is too large"
    fits = "fits tightly" if tight else FITS
    return f"{fits} by the estimate, but {MAY_NOT_FIT}" if verdict == MAY_NOT_FIT else fits
