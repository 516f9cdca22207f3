"""Two recipes side by side, for a reviewer: fields, predictions and checkpoints."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from configurator.cost.calibration import Calibration
from configurator.errors import shown
from configurator.planning.check import Verdict, judge
from configurator.planning.differences import Differences, differences
from configurator.planning.ranking import Candidate
from configurator.planning.resuming import Resumption, resumption
from configurator.planning.scaling import ScalingPoint
from configurator.recipes.schema import Recipe
from configurator.report.plan_data import estimate_data
from configurator.report.plan_text import memory_cell
from configurator.report.tables import approximate, rounded, short_count, table_text

_VERDICTS = {
    "yes": "Checkpoints carry over",
    "with_steps": "Checkpoints carry over, with an extra step",
    "no": "Checkpoints do not carry over",
    "unknown": "Checkpoints may not carry over",
}


def _gpu_hours(candidate: Candidate) -> float:
    return ScalingPoint(candidate.recipe.cluster, candidate, candidate.days).gpu_hours or 0


# Each with its title, its key in JSON, and its value.
_FIGURES: list[tuple[str, str, Callable[[Candidate], float]]] = [
    ("step s", "step_seconds", lambda x: x.step_seconds),
    ("tokens/s", "tokens_per_second", lambda x: x.tokens_per_second),
    ("memory GiB", "peak_memory_gib", lambda x: x.peak_memory_gib),
    ("days", "days", lambda x: x.days),
    ("GPU-hours", "gpu_hours", _gpu_hours),
]


@dataclass(frozen=True)
class RecipeDiff:
    fields: Differences
    before: Verdict
    after: Verdict
    checkpoints: Resumption
    tie_share: float


def recipe_diff(before: Recipe, after: Recipe, calibration: Calibration) -> RecipeDiff:
    return RecipeDiff(
        fields=differences(before, after),
        before=judge(before, calibration),
        after=judge(after, calibration),
        checkpoints=resumption(before, after),
        tie_share=calibration.tie_share,
    )


def value_text(value: Any) -> str:
    """Return a field's value on one short line."""
    is_plain = not isinstance(value, list | tuple | dict)
    return shown(value if is_plain else json.dumps(value, ensure_ascii=False), 60)


def diff_text(diff: RecipeDiff) -> str:
    if not diff.fields:
        return "The recipes are the same."
    rows = [
        {"field": path, "before": value_text(x.before), "after": value_text(x.after)}
        for path, x in diff.fields.items()
    ]
    parts = [table_text(rows, left=list(rows[0]))]
    if any(verdict.candidate for verdict in (diff.before, diff.after)):
        parts.append(table_text(list(_prediction_rows(diff)), left=["predicted"]))
    return "\n\n".join([*parts, "\n".join(_notes(diff))])


def _prediction_rows(diff: RecipeDiff) -> Iterator[dict[str, str]]:
    old, new = diff.before.candidate, diff.after.candidate
    for title, key, value_of in _FIGURES:
        text_of = short_count if key == "tokens_per_second" else approximate
        before, after = (
            "-" if x is None else memory_cell(x) if "memory" in key else text_of(value_of(x))
            for x in (old, new)
        )
        change = f"{value_of(new) / value_of(old) - 1:+.1%}" if old and new else ""
        yield {"predicted": title, "before": before, "after": after, "change": change}


def _notes(diff: RecipeDiff) -> Iterator[str]:
    for name, verdict in (("first", diff.before), ("second", diff.after)):
        yield from (f"The {name} recipe cannot run: {problem}." for problem in verdict.problems)
    old, new = diff.before.candidate, diff.after.candidate
    if old and new and 0 < abs(new.step_seconds / old.step_seconds - 1) <= diff.tie_share:
        yield f"Step times within {diff.tie_share:.0%} are too close to tell apart."
    verdict_name, reasons = diff.checkpoints
    yield ": ".join(filter(None, [_VERDICTS[verdict_name], "; ".join(reasons)])) + "."


def diff_document(diff: RecipeDiff) -> dict[str, Any]:
    def side(verdict: Verdict) -> dict[str, Any]:
        if (found := verdict.candidate) is None:
            return {"problems": verdict.problems}
        figures = estimate_data(found) | {"gpu_hours": rounded(_gpu_hours(found))}
        return {"name": found.name, **figures, "problems": verdict.problems}

    return {
        "fields": {path: x._asdict() for path, x in diff.fields.items()},
        "before": side(diff.before),
        "after": side(diff.after),
        "checkpoints": diff.checkpoints._asdict(),
    }


def diff_rows(diff: RecipeDiff) -> list[dict[str, Any]]:
    """Return a row for each field, each prediction and the checkpoints."""
    sides = diff.before.candidate, diff.after.candidate
    rows: dict[str, Any] = {
        path: [json.dumps(x) if isinstance(x, tuple | dict) else x for x in pair]
        for path, pair in diff.fields.items()
    }
    rows |= {key: [x and rounded(value_of(x)) for x in sides] for _, key, value_of in _FIGURES}
    rows["checkpoints"] = [None, diff.checkpoints.verdict]
    return [{"field": name, "before": old, "after": new} for name, (old, new) in rows.items()]
