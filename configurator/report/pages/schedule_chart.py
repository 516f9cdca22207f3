"""The winner's pipeline schedule as a chart, cut down where it would be too large to read."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from configurator.planning.ranking import Candidate
from configurator.report.pages import drawing
from configurator.report.pages.drawing import INK, ORANGE, SKY
from configurator.report.pages.page import Chart, Key, counted
from configurator.report.pages.schedule import Pass, chunk_seconds, simulate
from configurator.report.tables import percent

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_SIMULATED = 100_000  # passes
MOST_DRAWN = 4_000
MOST_IN_A_ROW = 64  # unless it takes more to fill the pipeline
MOST_ROWS = 16
MOST_NUMBERED = 300
# By direction. A stage's chunks take turns between the colour and a darker shade of it.
COLOURS = {(True, 0): SKY, (True, 1): "#2f93cf", (False, 0): ORANGE, (False, 1): "#c27c00"}


def schedule_chart(best: Candidate) -> Chart:
    layout = best.layout
    pp, vpp = layout.pp, layout.vpp
    in_step = best.recipe.microbatches
    share = percent(best._estimate.seconds["bubble"] / best.step_seconds)
    title = f"The pipeline bubble takes {share} of the step"
    if pp == 1:
        title = "There is no pipeline, and so no bubble"
    microbatches = _simulated_microbatches(pp, vpp, in_step)
    if not microbatches:
        return Chart(title, "", f"{pp} stages of {vpp} chunks each are too many to draw.")
    passes = simulate(chunk_seconds(best), microbatches)
    most_rows = min(pp, MOST_ROWS, max(MOST_DRAWN // len(passes[0]), 2))
    rows = {int(n): passes[n] for n in np.linspace(0, pp - 1, most_rows).round().astype(int)}

    order = (
        f"Interleaved 1F1B, with {vpp} chunks a stage in alternate shades" if vpp > 1 else "1F1B"
    )
    caption = f"{order}, simulated from the predicted times. Gaps are idle time."
    if pp == 1:
        caption = "Every GPU takes each of its micro-batches through all layers, and back."
    caption += f" A step has {counted(in_step, 'micro-batch', 'micro-batches')}"
    if microbatches < in_step:
        caption += f"; the chart shows {microbatches}"
        if pp > 1:
            caption += ", so the gaps look larger"
    caption += "."
    if len(rows) < pp:
        caption += f" {len(rows)} of the {pp} stages are drawn."
    caption += " Pipeline and data-parallel traffic and the optimizer are left out."
    legend = [Key("forward", SKY), Key("backward", ORANGE)]
    wide_svg = _svg(rows, drawing.WIDE) if pp > 1 else ""
    return Chart(title, _svg(rows, drawing.WIDTH), caption, legend, wide_svg)


def _simulated_microbatches(pp: int, vpp: int, in_step: int) -> int:
    """Return enough micro-batches to reach the steady state, or 0 if that is too many to draw."""
    group = pp if vpp > 1 else 1  # interleaving takes whole groups
    wanted = 4 if pp == 1 else max(MOST_IN_A_ROW // (2 * vpp), 2 * pp)
    affordable = min(MOST_SIMULATED // pp, MOST_DRAWN // 2) // (2 * vpp)
    return min(in_step, wanted, affordable) // group * group


def _svg(rows: Mapping[int, Sequence[Pass]], width: int) -> str:
    row_height = min(max(200 / len(rows), 15), 70)
    end = max(passes[-1].end for passes in rows.values())
    point = end / (width - 55)  # seconds in a point of the chart, near enough
    placed = [(row, x) for row, passes in enumerate(rows.values()) for x in passes]
    typical_points = float(np.median([x.end - x.start for _, x in placed])) / point
    seam = 0.8 * point if typical_points > 6 else 0

    def draw(axes: "Axes") -> None:
        for kind, colour in COLOURS.items():
            # One line with breaks is a fraction of the bytes of as many rectangles.
            own = [(row, x) for row, x in placed if (x.task.is_forward, x.task.chunk % 2) == kind]
            xs = [t for _, x in own for t in (x.start, max(x.end - seam, x.start), math.nan)]
            ys = [row for row, _ in own for _ in range(3)]
            axes.plot(xs, ys, color=colour, linewidth=0.8 * row_height, solid_capstyle="butt")
        if len(placed) <= MOST_NUMBERED and typical_points > 14:
            for row, (task, start, stop) in placed:
                if (stop - start) / point > 6.5 * len(label := str(task.microbatch + 1)):
                    middle = (start + stop - seam) / 2
                    text = axes.text(middle, row, label, ha="center", va="center", color=INK)
                    text.set(fontsize=11, in_layout=False)
        axes.set(xlim=(0, end), ylim=(len(rows) - 0.5, -0.5), xlabel="seconds", ylabel="stage")
        axes.set_yticks(range(len(rows)), map(str, rows))
        axes.locator_params(axis="x", nbins=width // 80)

    return drawing.svg_of(draw, width, 46 + row_height * len(rows))
