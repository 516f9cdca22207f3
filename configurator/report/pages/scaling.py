"""The page of one job on several clusters. A plan's page also shows its table and first chart."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from configurator.planning.ranking import Candidate
from configurator.planning.scaling import ScalingPoint
from configurator.recipes.schema import Cluster
from configurator.report.pages import drawing
from configurator.report.pages.drawing import GREY, INK, ORANGE, Bar, Tips
from configurator.report.pages.page import (
    Chart,
    Headline,
    Key,
    Log,
    Number,
    Page,
    PageRow,
    Section,
    duration,
    duration_headline,
    html_of,
    number,
    time_unit,
    whole,
)
from configurator.report.plan_data import hardware_notes
from configurator.report.plan_text import describe_model
from configurator.report.scaling import EFFICIENCY_NOTE, differ_only_in_node, node_text
from configurator.report.tables import approximate, figure, percent, short_count
from configurator.sizing.counts import parameters

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = (drawing.BLUE, drawing.RED, drawing.GREEN, drawing.PURPLE, drawing.SKY, INK)
_MARKS = (("o", "●"), ("s", "■"), ("^", "▲"), ("D", "◆"), ("v", "▼"))
MOST_LABELLED = 5  # points of a curve

Measure = Callable[[ScalingPoint], float | None]


def scaling_page(points: Sequence[ScalingPoint], made_by: str) -> str:
    planned = [point for point in points if point.best]
    bests = [point.best for point in points if point.best]
    sections = [
        scaling_section("The best layout on each cluster", points),
        Section("Make it again", logs=[Log("This page was made by:", made_by)]),
    ]
    if not planned:
        return html_of(Page("None of these clusters has a plan", [], [], [], sections))
    quickest, its_best = min(zip(planned, bests, strict=True), key=lambda x: x[0].days or 0)
    # A cluster that misses the deadline is not named the cheapest.
    in_time = [point for point in planned if not point.problem] or planned
    proviso = " of those in time" if len(in_time) < len(planned) else ""
    leanest = min(in_time, key=lambda x: x.gpu_hours or 0)
    headlines = [
        duration_headline(its_best, quickest.days or 0, f"the fastest: {_name(quickest)}"),
        Headline(
            f"{short_count(leanest.gpu_hours or 0)} GPU-hours",
            f"the fewest{proviso}: {_name(leanest)}",
        ),
    ]
    charts = [days_chart(points)]
    if _sizes_differ(planned):
        largest = max(planned, key=_size)
        size = short_count(_size(largest))
        headlines[0] = Headline(f"{size} parameters", f"the largest model: {_name(largest)}")
        svg, legend = _plot(planned, _size, "parameters")
        charts[0] = Chart(f"{_name(largest)} train {size} parameters in time", svg, legend=legend)
    if _has_curves(planned):
        worst = min(planned, key=lambda x: x.efficiency or 0)
        title = f"Efficiency is lowest on {_name(worst)}: {percent(worst.efficiency or 0)}"
        svg, legend = _plot(planned, lambda x: 100 * (x.efficiency or 0), "scaling efficiency, %")
        charts.append(Chart(title, svg, EFFICIENCY_NOTE, legend))
    svg, legend = _plot(planned, lambda x: x.gpu_hours, "GPU-hours")
    charts.append(Chart(f"{_name(leanest)} take the fewest GPU-hours{proviso}", svg, legend=legend))
    if all(point.cost for point in planned):
        cheapest = min(in_time, key=lambda x: x.cost or 0)
        headlines.append(
            Headline(
                approximate(cheapest.cost or 0), f"the lowest cost{proviso}: {_name(cheapest)}"
            )
        )
        svg, legend = _plot(planned, lambda x: x.cost, "cost, in the currency of price")
        charts.append(Chart(f"{_name(cheapest)} cost the least{proviso}", svg, legend=legend))
    models = dict.fromkeys(describe_model(best.recipe) for best in bests)
    names = dict.fromkeys(best.recipe.model.name for best in bests)
    title = "How many GPUs" if _has_curves(points) else "Which GPUs"
    title += f" for {next(iter(names))}?" if len(names) == 1 else "?"
    notes = dict.fromkeys(note for best in bests for note in hardware_notes(best))
    training = bests[0].recipe.training
    intro = [*models] if len(models) == 1 else []
    intro.append(
        f"Assumes seq {training.seq} and {short_count(training.tokens)} tokens, without restarts. "
        "Every figure is a prediction."
    )
    return html_of(Page(title, intro, headlines, charts, sections, [*notes]))


def estimate_cells(best: Candidate | None) -> PageRow:
    if best is None:
        return {"layout": "no plan"}
    low, high = best.step_seconds_range
    return {
        "layout": best.name,
        "step s": number(best.step_seconds),
        "range s": Number(f"{figure(low)} to {figure(high)}", low),
        "memory GiB": number(best.peak_memory_gib, "{:.1f}".format),
        "tokens/s": number(best.tokens_per_second, short_count),
        "MFU": number(best.mfu, percent),
    }


def scaling_section(
    title: str, points: Sequence[ScalingPoint], chosen: Cluster | None = None
) -> Section:
    sizes_differ = _sizes_differ(points)
    is_ambiguous = differ_only_in_node(points)

    def row(point: ScalingPoint) -> PageRow:
        recipe = point.best.recipe if point.best else None
        size = parameters(recipe.model) if recipe and sizes_differ else None
        return {
            "GPUs": number(point.cluster.gpus, whole),
            "GPU type": point.cluster.gpu.name,
            "node": node_text(point.cluster) if is_ambiguous else None,
            "parameters": number(size, short_count),
            "days": number(point.days),
            "GPU-hours": number(point.gpu_hours),
            "efficiency": number(point.efficiency, percent),
            "cost": number(point.cost),
            "gbs": number(recipe.training.gbs if recipe else None, whole),
            **{k: cell for k, cell in estimate_cells(point.best).items() if k != "tokens/s"},
        }

    rows = list(map(row, points))
    marked = next((n for n, point in enumerate(points) if point.cluster == chosen), None)
    problems = [f"{_name(point)}: {point.problem}" for point in points if point.problem]
    return Section(title, rows, marked, problems)


def days_chart(points: Sequence[ScalingPoint], chosen_gpus: int | None = None) -> Chart:
    """Draw the run's time on each cluster. At least one of the points must have a plan."""
    planned = [point for point in points if point.best]
    quickest = min(planned, key=lambda x: x.days or 0)
    title = f"{_name(quickest)} finish first, in {duration(quickest.days or 0)}"
    by_count = {point.cluster.gpus: point.days or 0 for point in planned}
    if chosen_gpus in by_count and 2 * chosen_gpus in by_count:
        speedup = by_count[chosen_gpus] / by_count[2 * chosen_gpus]
        gain = f"{speedup:.2f} times as fast" if speedup >= 1.005 else "no faster"
        title = f"Twice the GPUs would be {gain}"
    unit, in_a_day = time_unit(max(by_count.values()))
    falls = not _sizes_differ(planned)
    svg, legend = _plot(
        planned, lambda x: (x.days or 0) * in_a_day, unit, falls=falls, chosen_gpus=chosen_gpus
    )
    missing = ", ".join(_name(point) for point in points if not point.best)
    caption = "Each cluster has its own best layout."
    if missing:
        caption += f" No plan on {missing}."
    return Chart(title, svg, caption, legend)


def _name(point: ScalingPoint) -> str:
    return f"{point.cluster.gpus:,} x {point.cluster.gpu.name}"


def _size(point: ScalingPoint) -> int:
    return parameters(point.best.recipe.model) if point.best else 0


def _sizes_differ(points: Sequence[ScalingPoint]) -> bool:
    """Return whether the clusters train different models, as when `days` sets the size."""
    return len({_size(point) for point in points if point.best}) > 1


def _has_curves(points: Sequence[ScalingPoint]) -> bool:
    """Return whether there are several counts, and clusters differ only in GPU and count."""
    return len({x.cluster.gpus for x in points}) > 1 and not differ_only_in_node(points)


def _plot(
    points: Sequence[ScalingPoint],
    measure: Measure,
    unit: str,
    *,
    falls: bool = False,
    chosen_gpus: int | None = None,
) -> tuple[str, list[Key]]:
    """Draw a curve for each GPU, or bars at one count.

    `falls` marks a figure that ideally halves when the GPUs double.
    """
    if not _has_curves(points):
        labels = list(map(_name, points))
        if differ_only_in_node(points):
            labels = [f"{_name(x)}, {node_text(x.cluster)}" for x in points]
        values = [measure(x) or 0 for x in points]
        bars = list(map(Bar, labels, values, map(approximate, values)))
        return drawing.bars_svg(bars, unit), []
    curves: dict[str, dict[int, float]] = {}
    for point in sorted(points, key=lambda x: x.cluster.gpus):
        curves.setdefault(point.cluster.gpu.name, {})[point.cluster.gpus] = measure(point) or 0
    styles = list(zip(curves, itertools.cycle(_COLOURS), itertools.cycle(_MARKS)))
    legend = [Key(gpu, colour, mark) for gpu, colour, (_, mark) in styles]
    if falls:
        legend.append(Key("perfect scaling", GREY, "┅"))
    if chosen_gpus:
        legend.append(Key("this plan", ORANGE, "★"))
    ticks = _spaced(sorted({point.cluster.gpus for point in points}))

    def draw(axes: "Axes") -> Tips:
        tips = {}
        for n, (gpu, colour, (marker, _)) in enumerate(styles):
            counts, values = list(curves[gpu]), list(curves[gpu].values())
            if falls:
                axes.plot(counts, [values[0] * counts[0] / x for x in counts], ":", color=GREY)
            axes.plot(counts, values, color=colour, marker=marker, gid=f"curve{n}")
            tips[f"curve{n}"] = [f"{x:,} x {gpu}: {approximate(y)}" for x, y in curves[gpu].items()]
            for x, y in curves[gpu].items():
                if x == chosen_gpus:
                    axes.plot(x, y, "*", ms=17, color=ORANGE, mec=INK)
                if len(curves) == 1 and x in ticks:
                    offset = (10 * falls, 12 if x == chosen_gpus else 8)
                    axes.annotate(
                        approximate(y), (x, y), offset, textcoords="offset points", ha="center"
                    )
        axes.set(xscale="log", yscale="log" if falls else "linear", xlabel="GPUs", ylabel=unit)
        axes.margins(0.12)
        axes.set_xticks(ticks, map(whole, ticks))
        if falls:
            axes.set_yticks(drawing.log_ticks(*axes.get_ylim()))
        else:
            axes.set_ylim(0, 1.15 * max(max(curve.values()) for curve in curves.values()))
        axes.yaxis.set_major_formatter(drawing.tick_text)
        axes.minorticks_off()
        axes.grid(axis="y")
        return tips

    return drawing.svg_of(draw), legend


def _spaced(counts: Sequence[int]) -> list[int]:
    """Return the counts whose labels have room on a logarithmic axis."""
    kept, least_gap = [counts[0]], math.log(counts[-1] / counts[0]) / (MOST_LABELLED - 0.5)
    for count in counts[1:]:
        if math.log(count / kept[-1]) >= least_gap:
            kept.append(count)
    return kept
