"""Charts of one plan: the winner among all layouts, its memory, and its step."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from configurator.planning.explaining import Census, Point
from configurator.planning.ranking import Candidate
from configurator.report.explanation import NOTICEABLE_SHARE, TIME_ITEMS, count_text
from configurator.report.pages import drawing
from configurator.report.pages.drawing import BLUE, GREY, INK, ORANGE, PALE, RED, SKY, Tips
from configurator.report.pages.page import Chart, Key
from configurator.report.plan_text import why_not_the_fastest
from configurator.report.tables import figure, percent

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_SAMPLED = 3_000
GRID_ROWS, GRID_COLUMNS = 20, 28  # at most one small mark is drawn in each cell
VIEW = 1.5  # the chart ends at this many times the winner's step, and the memory limit
MEMORY_KEYS = {
    "weights": Key("weights", BLUE),
    "gradients": Key("gradients", SKY),
    "optimizer": Key("optimizer", drawing.GREEN),
    "activations": Key("activations", ORANGE),
    "logits": Key("logits", drawing.YELLOW),
    "buffers": Key("buffers", drawing.PURPLE),
    "allocator": Key("allocator", GREY),
    "cuda": Key("CUDA and NCCL", PALE),
}
_ARITHMETIC = ("matmul", "attention", "memory_bound", "optimizer")
_TRAFFIC = ("tp", "cp", "ep", "pp", "dp", "offload")


def limit_name(best: Candidate) -> str:
    return "a rank's memory" if best.recipe.cluster.gpu.is_cpu else "the GPU's memory"


def _limit_key(best: Candidate) -> Key:
    return Key(f"{limit_name(best)}, {best.recipe.cluster.rank_memory_gib:.1f} GiB", RED, "╍")


def _points(candidates: Sequence[Candidate]) -> list[Point]:
    return [Point(x.name, x.step_seconds, x.peak_memory_gib) for x in candidates]


def _thinned(points: Sequence[Point], seconds: float, gib: float) -> list[Point]:
    """Keep the first point in each cell of a grid, since more would only cover each other."""
    cells: dict[tuple[float, float], Point] = {}
    for point in points:
        cells.setdefault((point.step_seconds // seconds, point.peak_memory_gib // gib), point)
    return list(cells.values())


def layouts_chart(
    candidates: Sequence[Candidate], leaders: Sequence[Candidate], census: Census
) -> Chart:
    """Draw step time against memory, for the layouts near the winner.

    Nearly all legal layouts are slow, so a sample of them has few near the winner, or none. The
    `leaders` of the search fill that part.
    """
    best, limit_gib = candidates[0], candidates[0].recipe.cluster.rank_memory_gib
    ranked = [x._replace(name=f"#{n} {x.name}") for n, x in enumerate(_points(candidates), start=1)]
    most_seconds = max(VIEW * best.step_seconds, *(x.step_seconds for x in ranked))
    most_gib, names = VIEW * limit_gib, {x.name for x in candidates}
    near = [x for x in _points(leaders) if x.step_seconds <= most_seconds]
    sample = census.points(MOST_SAMPLED, most_seconds, most_gib)
    others = [x for x in (*near, *sample) if x.name not in names]
    shown = [*ranked, *others]
    # A span of 0, as of a single layout, would make cells of no size.
    seconds = np.ptp([x.step_seconds for x in shown]) or 1
    gib = np.ptp([x.peak_memory_gib for x in shown]) or 1
    dots = _thinned(others, float(seconds) / GRID_ROWS, float(gib) / GRID_COLUMNS)
    too_large = [x for x in dots if x.peak_memory_gib > limit_gib]
    fitting = [x for x in dots if x.peak_memory_gib <= limit_gib]
    groups: list[tuple[Sequence[Point], Key, dict[str, Any]]] = [
        (too_large, Key("does not fit", GREY, "✕"), {"marker": "x", "ms": 4, "alpha": 0.6}),
        (fitting, Key("fits", SKY, "●"), {"marker": "o", "ms": 4, "mew": 0, "alpha": 0.7}),
        (ranked[1:], Key("listed below", BLUE, "◆"), {"marker": "D", "ms": 7, "mec": "white"}),
        (ranked[:1], Key("winner", ORANGE, "★"), {"marker": "*", "ms": 17, "mec": INK}),
    ]
    groups = [group for group in groups if group[0]]

    def draw(axes: "Axes") -> Tips:
        tips = {}
        for number, (points, key, style) in enumerate(groups):
            _, seconds, gib = zip(*points, strict=True)
            axes.plot(gib, seconds, ls="", color=key.colour, gid=f"dots{number}", **style)
            tips[f"dots{number}"] = [
                f"{x.name}: {figure(x.step_seconds)} s, {x.peak_memory_gib:.1f} GiB" for x in points
            ]
        axes.axvline(limit_gib, color=RED, ls="--", zorder=1.9)
        axes.set(xlabel="peak memory, GiB", ylabel="step, seconds")
        axes.margins(0.07)
        axes.locator_params(nbins=6)
        axes.yaxis.set_major_formatter(drawing.tick_text)
        axes.grid(axis="y")
        return tips

    about, legal = "" if census.is_exact else "about ", census.fitting + census.too_large
    all_legal, fit = (about + count_text(census, x) for x in (legal, census.fitting))
    title = f"Of {all_legal} legal layouts, {fit} fit"
    if legal == 1:
        title = "The one legal layout fits"
    elif not census.too_large:
        title = f"All of {all_legal} legal layouts fit"
    caption = ["Lower is faster. Point at a mark for its layout."]
    if reason := why_not_the_fastest(candidates):
        caption.append(reason)
    if len(ranked) + len(dots) < legal:
        caption.append(
            f"The small marks are a sample of the layouts within {VIEW:g} times the winner's "
            f"step time and {limit_name(best)}."
        )
    legend = [*(key for _, key, _ in reversed(groups)), _limit_key(best)]
    return Chart(title, drawing.svg_of(draw), " ".join(caption), legend)


def memory_chart(best: Candidate) -> Chart:
    stages, limit_gib = best._estimate.stage_gib, best.recipe.cluster.rank_memory_gib
    totals = [sum(stage.values()) for stage in stages]
    heaviest = totals.index(max(totals))
    items = [item for item in stages[0] if any(stage[item] for stage in stages)]
    has_much_headroom = limit_gib > 4 * max(totals)  # then the limit would flatten the bars

    def draw(axes: "Axes") -> None:
        half = 0.4 if len(stages) <= 32 else 0.5
        edges = [stage + side for stage in range(len(stages)) for side in (-half, half)]
        bottom = np.zeros(len(edges) - 1)
        for item in items:  # one outline for all stages, which is flat between their bars
            top = bottom + [gib for stage in stages for gib in (stage[item], 0)][:-1]
            axes.stairs(top, edges, baseline=bottom, fill=True, color=MEMORY_KEYS[item].colour)
            bottom = top
        if not has_much_headroom:
            axes.axhline(limit_gib, color=RED, ls="--")
        ticks = range(0, len(stages), -(-len(stages) // 8))
        axes.set(xticks=ticks, xlabel="pipeline stage", ylabel="peak memory, GiB")
        room = 0.6 if len(stages) > 1 else 1
        axes.set_xlim(-room, len(stages) - 1 + room)
        axes.set_ylim(0, 1.05 * (max(totals) if has_much_headroom else limit_gib))
        axes.grid(axis="y")

    subject = f"Stage {heaviest} is the fullest, at" if len(stages) > 1 else "The peak is"
    title = f"{subject} {percent(max(totals) / limit_gib)} of {limit_name(best)}"
    largest = sorted(items, key=lambda item: -stages[heaviest][item])[:3]
    parts = ", ".join(f"{MEMORY_KEYS[x].label} {figure(stages[heaviest][x])}" for x in largest)
    caption = f"The largest parts of its {figure(max(totals))} GiB: {parts}."
    legend = [MEMORY_KEYS[item] for item in items]
    if has_much_headroom:
        caption += f" The limit of {limit_gib:.1f} GiB is far above the chart."
    else:
        legend.append(_limit_key(best))
    return Chart(title, drawing.svg_of(draw), caption, legend)


def time_chart(best: Candidate) -> Chart:
    seconds, step = best._estimate.seconds, best.step_seconds
    longest_first = sorted(seconds, key=lambda item: -seconds[item])
    items = [item for item in longest_first if seconds[item] >= NOTICEABLE_SHARE / 2 * step]
    colours = dict.fromkeys(_ARITHMETIC, BLUE) | dict.fromkeys(_TRAFFIC, ORANGE)

    def draw(axes: "Axes") -> None:
        labels = [TIME_ITEMS[item].removeprefix("the ") for item in items]
        values = [seconds[item] for item in items]
        bars = axes.barh(labels, values, height=0.7, color=[colours.get(x, GREY) for x in items])
        axes.bar_label(bars, [percent(value / step) for value in values], padding=3)
        axes.set(xlim=(0, 1.25 * values[0]), ylim=(len(items) - 0.4, -0.6), xlabel="seconds a step")
        axes.locator_params(axis="x", nbins=4, steps=[1, 2, 5, 10])
        axes.tick_params(axis="y", length=0, labelcolor=INK)

    work, traffic = (sum(seconds[x] for x in kind) / step for kind in (_ARITHMETIC, _TRAFFIC))
    title = f"{percent(work)} of the step is compute"
    if traffic >= NOTICEABLE_SHARE:
        title += f", {percent(traffic)} is traffic"
    legend = [Key("compute", BLUE), Key("traffic", ORANGE), Key("waiting and overhead", GREY)]
    caption = "Traffic counts only where it does not overlap with compute."
    if best.layout.pp > 1:
        caption += " The times are those of the slowest stage."
    return Chart(title, drawing.svg_of(draw), caption, legend)
