"""The page of a sweep: the settings that differ, and what became of each job."""

import re
from collections.abc import Callable, Mapping, Sequence

from configurator.errors import ConfiguratorError
from configurator.report.pages.drawing import BLUE, SKY, Bar, bars_svg
from configurator.report.pages.page import (
    Chart,
    Headline,
    Log,
    Number,
    Page,
    PageRow,
    Section,
    counted,
    duration_headline,
    html_of,
    number,
    whole,
)
from configurator.report.pages.scaling import estimate_cells
from configurator.report.plan_data import WrittenPlan
from configurator.report.tables import approximate, percent, short_count
from configurator.sizing.counts import parameters

MOST_BARS = 16
_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_TYPED_NUMBER = re.compile(r"(-?\d{1,20}(?:\.\d{1,20})?(?:e[+-]?\d{1,2})?)([kmbt]?)", re.ASCII)


def sweep_page(
    jobs: Sequence[tuple[Mapping[str, str], WrittenPlan | ConfiguratorError]], made_by: str
) -> str:
    labels = [
        " ".join([f"#{n}", *(f"{key}={value}" for key, value in swept.items())])
        for n, (swept, _) in enumerate(jobs, start=1)
    ]
    results = {label: result for label, (_, result) in zip(labels, jobs, strict=True)}
    plans = {label: x for label, x in results.items() if isinstance(x, WrittenPlan)}
    failures = [Log(label, str(x)) for label, x in results.items() if label not in plans]
    keys = list(dict.fromkeys(key for swept, _ in jobs for key in swept))
    notes: dict[str, list[str]] = {}
    for label, written in plans.items():
        for note in written.notes:
            notes.setdefault(note, []).append(label.split()[0])
    headlines, charts = [Headline(f"{len(plans):,} of {len(jobs):,}", "jobs have a plan")], []
    if plans:
        days = {label: x.days(x.plan.best) for label, x in plans.items()}
        speeds = {label: x.plan.best.tokens_per_second for label, x in plans.items()}
        mfus = {label: 100 * x.plan.best.mfu for label, x in plans.items()}
        quickest, leanest = min(days, key=days.__getitem__), max(mfus, key=mfus.__getitem__)
        headlines += [
            duration_headline(
                plans[quickest].plan.best, days[quickest], f"the fastest: {quickest}"
            ),
            Headline(f"{percent(mfus[leanest] / 100)} MFU", f"the most efficient: {leanest}"),
        ]
        charts = [
            _chart("finishes first", days, "days", approximate, highest_wins=False),
            _chart("trains the most tokens a second", speeds, "tokens a second", short_count),
            _chart("has the highest MFU", mfus, "MFU, % of peak FLOP/s", "{:.0f}".format),
        ]
    rows = [_row(n, keys, *job) for n, job in enumerate(jobs, start=1)]
    title = f"A sweep of {counted(len(jobs), 'job')}"
    page = Page(
        title=f"{title} over {', '.join(keys)}" if keys else title,
        intro=["Each job has its own best layout. Every figure is a prediction."],
        headlines=headlines,
        charts=charts,
        sections=[
            Section("All jobs", rows),
            Section(f"{counted(len(failures), 'job')} without a plan", logs=failures),
            Section("Notes", sentences=[f"{', '.join(x)}: {note}" for note, x in notes.items()]),
            Section("Make it again", logs=[Log("This sweep was made by:", made_by)]),
        ],
    )
    return html_of(page)


def _chart(
    finding: str,
    values: Mapping[str, float],
    unit: str,
    text_of: Callable[[float], str],
    *,
    highest_wins: bool = True,
) -> Chart:
    best_first = sorted(values, key=values.__getitem__, reverse=highest_wins)[:MOST_BARS]
    bars = [
        Bar(label, value, text_of(value), BLUE if label == best_first[0] else SKY)
        for label, value in values.items()
        if label in best_first
    ]
    caption = f"The best {len(bars)} of {len(values):,}." if len(bars) < len(values) else ""
    return Chart(f"Job {best_first[0].split()[0]} {finding}", bars_svg(bars, unit), caption)


def _row(
    n: int, keys: Sequence[str], swept: Mapping[str, str], result: WrittenPlan | ConfiguratorError
) -> PageRow:
    settings = {"#": number(n, whole), **{f"{key}=": _typed(swept.get(key, "")) for key in keys}}
    if isinstance(result, ConfiguratorError):
        return {**settings, **estimate_cells(None)}
    best = result.plan.best
    return {
        **settings,
        "parameters": number(parameters(best.recipe.model), short_count),
        **estimate_cells(best),
        "days": number(result.days(best)),
        "cost": number(result.costs(best).get("cost")),
        "folder": result.folder.name,
    }


def _typed(text: str) -> str | Number:
    """Return a swept value as it was typed. A number sorts by size: 300B before 2T."""
    match = _TYPED_NUMBER.fullmatch(text.lower())
    return Number(text, float(match[1]) * _SUFFIXES[match[2]]) if match else text
