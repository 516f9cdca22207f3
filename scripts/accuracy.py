"""Score the shipped model against the runs in data/. --write updates the docs' tables and plot.

python scripts/accuracy.py [--write]
"""

import argparse
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from published import SIDE_SOURCES, TABLES, grouped, is_main, published_runs, source_of
from scoring import (
    Answer,
    answers,
    by_row,
    by_source,
    calibrated_answers,
    left_out_answers,
    left_out_calibrations,
    overall,
    percent,
    samples,
    timed_main_sources,
)
from tuned import tuned_cases

from configurator.cost.calibration import shipped_calibration
from configurator.measurements.runs import Run

ROOT = Path(__file__).parent.parent
# A comment with a table's name marks its place in one of these.
PAGES = (ROOT / "docs/cost-model.md", ROOT / "data/README.md")
PLOT = ROOT / "docs/accuracy.png"
TITLES = {
    "time": "Step time, mean error",
    "in_range": "Within their range",
    "memory": "Allocated memory, mean error",
    "first_pick": "Throughput lost by the first pick",
    "three_picks": "Lost by the best of three picks",
    "oom_fits": "Out of memory, but said to fit",
    "oom_safe": "Out of memory, and not even tight",
    "ran_refused": "Ran, but said not to fit",
    "ran_tight": "Ran, but called tight",
}
# The figures that the time constants have a part in.
TIMED = ("time", "in_range", "first_pick", "three_picks")


def markdown(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        return f"{value:.1f}%" if isinstance(value, float) else "" if value is None else str(value)

    lines = [titles, ["---"] * len(titles), *rows]
    return "".join(f"| {' | '.join(map(cell, line))} |\n" for line in lines)


def fitted_cells(found: Sequence[Answer]) -> dict[str, list[object]]:
    """Return the first cells of each row of a summary. They need no fit, so a test checks them."""
    rows, means = by_row(found), overall(found)
    return {
        name: [title, len(rows[name]), means[name], percent(rows[name])]
        for name, title in TITLES.items()
    }


def summary(fitted: Sequence[Answer], left_out: Sequence[Answer]) -> str:
    rows, means = by_row(left_out), overall(left_out)
    return markdown(
        ["", "Covers", "Fitted, by source", "by row", "Left out, by source", "by row"],
        [
            [*cells, *((means[name], percent(rows[name])) if name in TIMED else (None, None))]
            for name, cells in fitted_cells(fitted).items()
        ],
    )


def sources(fitted: Sequence[Answer], left_out: Sequence[Answer]) -> str:
    rows, crossed = [], by_source(left_out)
    for source, own in by_source(fitted).items():
        is_side = source in SIDE_SOURCES
        other = own if is_side else crossed[source]
        errors = percent(own["time"]), None if is_side else percent(other["time"])
        rest = (
            percent(other[name]) for name in ("in_range", "first_pick", "memory", "ran_refused")
        )
        rows.append([source + " (side)" * is_side, len(own["time"]), *errors, *rest])
    titles = ["Source", "Timed", "Time, fitted", "left out", "In range", "First pick", "Memory"]
    return markdown([*titles, "Refused"], rows)


def ranges() -> str:
    x = shipped_calibration()
    rows = {
        "Dense": (x.step_range, x.unmeasured_step_range),
        "With experts": (x.expert_step_range, x.unmeasured_expert_step_range),
    }
    return markdown(
        ["Model", "Measured GPU, precision and blocks", "Any other"],
        [
            [name, *(f"{own.low - 1:+.0%} to {own.high - 1:+.0%}" for own in pair)]
            for name, pair in rows.items()
        ],
    )


def calibrating(before: Sequence[Answer], after: Sequence[Answer]) -> str:
    ids = {x.run.row.id for x in after}
    rows = {"Source left out": [x for x in before if x.run.row.id in ids], "Then calibrated": after}

    def cells(found: Sequence[Answer]) -> list[object]:
        width = percent([np.sqrt(x.seconds_range[1] / x.seconds_range[0]) - 1 for x in found])
        return [len(found), *(percent(samples(found)[x]) for x in ("time", "in_range")), width]

    return markdown(
        ["", "Runs", "Mean error", "In range", "Half the range"],
        [[name, *cells(found)] for name, found in rows.items()],
    )


def tuned(runs: Sequence[Run]) -> str:
    cases = tuned_cases(runs)
    gaps = np.array([case.gap for case in cases])
    has_experts = np.array([case.run.recipe.model.experts > 0 for case in cases])
    rows = {"Dense": gaps[~has_experts], "With experts": gaps[has_experts], "All": gaps}
    return markdown(
        ["", "Layouts", "Fit", "Within 10%", "Within 20%", "Median gap"],
        [
            [
                name,
                len(own),
                *(int(np.sum(own <= x)) for x in (1e9, 0.1, 0.2)),
                100 * np.median(own),
            ]
            for name, own in rows.items()
        ],
    )


def plot(found: Sequence[Answer]) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 5), layout="constrained")
    time_axes, memory_axes = figure.subplots(1, 2)
    colours = iter(colormaps["tab20"].colors + colormaps["tab20b"].colors)
    for source, members in sorted(grouped([x.run for x in found], source_of).items()):
        own = [found[n] for n in members]
        style = {"s": 8, "color": "0.8", "zorder": 0}
        if is_main(own[0].run):
            style = {"s": 16, "color": next(colours), "label": source}
        if timed := [(x.run.step_seconds, x.seconds) for x in own if x.run.step_seconds]:
            time_axes.scatter(*zip(*timed, strict=True), **style)
        if held := [(x.run.peak_memory_gib, x.memory_gib) for x in own if x.run.peak_memory_gib]:
            memory_axes.scatter(*zip(*held, strict=True), **style)
    for axes, what in ((time_axes, "step time (s)"), (memory_axes, "peak memory (GiB)")):
        axes.set(xscale="log", yscale="log", xlabel=f"Measured {what}", ylabel=f"Predicted {what}")
        axes.axline((1, 1), (10, 10), color="black", linewidth=0.6)
        axes.legend(fontsize=7, ncols=2, title="Side sources in grey", title_fontsize=8)
    figure.suptitle("Each main source's times predicted with that source left out of the fit")
    figure.savefig(PLOT, dpi=90, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    write = parser.parse_args().write
    by_table = {name: published_runs(name) for name in TABLES}
    runs = [run for own in by_table.values() for run in own]
    calibrations = left_out_calibrations(runs, timed_main_sources(runs))
    tables, fitted, left_out = {}, [], []
    for name, own in by_table.items():
        pair = answers(own, shipped_calibration()), left_out_answers(own, calibrations)
        tables[name] = summary(*pair)
        fitted, left_out = fitted + pair[0], left_out + pair[1]
    tables |= {
        "sources": sources(fitted, left_out),
        "ranges": ranges(),
        "calibrating": calibrating(left_out, calibrated_answers(runs, calibrations)),
        "tuned": tuned(runs),
    }
    for name, table in tables.items():
        print(table)
        if write:
            place = re.compile(rf"(<!-- {name} -->\n\n)(\|.*\n)*")
            for page in PAGES:
                page.write_text(place.sub(rf"\g<1>{table}", page.read_text()))
    if write:
        plot(left_out)


if __name__ == "__main__":
    main()
