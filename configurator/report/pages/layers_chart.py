"""The model's layers by kind, and the pipeline stage that runs each of them."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from configurator.recipes import layers
from configurator.recipes.schema import Model, Recipe
from configurator.report.architecture import FFN_NAMES, layer_stages, mixer_name, mtp_stage
from configurator.report.pages import drawing
from configurator.report.pages.page import Chart, Key, counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_LAYERS = 256  # more would each be under a point wide on a phone
MOST_LABELLED_STAGES = 8
_COLOURS = {
    layers.ATTENTION: drawing.BLUE,
    layers.WINDOW: drawing.SKY,
    layers.MAMBA: drawing.GREEN,
    layers.GATED_DELTA: drawing.GREEN,  # no model has both
    layers.DENSE: drawing.PALE,
    layers.EXPERTS: drawing.ORANGE,
}
_CROSS_ATTENTION = Key("self- and cross-attention", drawing.SKY)
_MTP = Key("multi-token prediction", drawing.PURPLE)
_ENDS = Key("embedding and output", drawing.INK)


class Column(NamedTuple):
    """A layer, the embedding or the output, in the order of the forward pass."""

    parts: Sequence[Key]  # drawn from the top down
    stage: int


def layers_chart(recipe: Recipe) -> Chart:
    pp, vpp, columns = recipe.layout.pp, recipe.layout.vpp, columns_of(recipe)
    per_stage = [sum(chunks) for chunks in recipe.chunk_layers]
    title = f"Every GPU runs all {counted(sum(per_stage), 'layer')}"
    if pp > 1:
        fewest, most = min(per_stage), max(per_stage)
        each = f"{most}" if fewest == most else f"{fewest} to {most}"
        title = f"Each of the {pp} pipeline stages runs {each} of the {sum(per_stage)} layers"
    counts = Counter(part for column in columns[1:-1] for part in column.parts)
    legend = [key._replace(label=f"{count} x {key.label}") for key, count in counts.items()]
    if sum(per_stage) > MOST_LAYERS:
        return Chart(title, "", "There are too many layers to draw.", legend)
    caption = "Each column is one layer, in the order of the forward pass."
    if pp > 1:
        caption += " The top row is the whole model; each row below is the part of one stage."
    if vpp > 1:
        caption += f" Each stage has {vpp} chunks (vpp)."
    wide_svg = _svg(columns, pp, drawing.WIDE) if pp > 1 else ""
    return Chart(title, _svg(columns, pp, drawing.WIDTH), caption, [*legend, _ENDS], wide_svg)


def columns_of(recipe: Recipe) -> list[Column]:
    model = recipe.model
    parts = [_parts(model, kind) for kind in layers.layer_kinds(model)]
    parts += [[_CROSS_ATTENTION, parts[-1][-1]]] * model.decoder_layers
    return [
        Column([_ENDS], 0),
        *(Column(*x) for x in zip(parts, layer_stages(recipe), strict=True)),
        *[Column([_MTP], mtp_stage(recipe) or 0)] * model.mtp_layers,
        Column([_ENDS], recipe.layout.pp - 1),
    ]


def _parts(model: Model, kind: layers.LayerKind) -> list[Key]:
    mixer = [Key(mixer_name(model, kind), _COLOURS[kind.mixer])] if kind.mixer else []
    return [*mixer, Key(FFN_NAMES[kind.ffn], _COLOURS[kind.ffn])] if kind.ffn else mixer


def _svg(columns: Sequence[Column], pp: int, width: int) -> str:
    """Draw the whole model in a row at the top, and under it a row for each stage."""
    rows = pp if pp > 1 else 0
    row_points = min(170 / pp, 26)
    model_points = 34 if rows else 130
    top = model_points + 10  # of the first stage's row; the axis counts points downwards
    height = top + rows * row_points
    column_points = (width - 70) / len(columns)

    # One line with breaks for each colour and height is far fewer bytes than a rectangle each.
    strokes: dict[tuple[str, float], list[tuple[int, float]]] = {}
    for x, (parts, stage) in enumerate(columns):
        cells = [(0.0, float(model_points))]
        if rows:
            cells.append((top + (stage + 0.08) * row_points, 0.84 * row_points))
        for start, points in cells:
            share = points / len(parts)
            for n, part in enumerate(parts):
                strokes.setdefault((part.colour, share), []).append((x, start + n * share))

    def draw(axes: "Axes") -> None:
        for (colour, points), starts in strokes.items():
            xs = [x for x, _ in starts for _ in range(3)]
            ys = [y for _, start in starts for y in (start, start + points, math.nan)]
            axes.plot(xs, ys, color=colour, linewidth=0.82 * column_points, solid_capstyle="butt")
        labelled = range(0, rows, math.ceil(pp / MOST_LABELLED_STAGES))
        if rows:
            middles = [top + (stage + 0.5) * row_points for stage in labelled]
            axes.set_yticks([model_points / 2, *middles], ["model", *map(str, labelled)])
            axes.set_ylabel("stage")
            axes.grid(axis="y")
        else:
            axes.set_yticks([])
            axes.spines["left"].set_visible(False)
        axes.set(xlim=(-0.6, len(columns) - 0.4), ylim=(height, 0), xlabel="layer")
        axes.locator_params(axis="x", nbins=width // 60, integer=True, steps=[1, 2, 5, 10])

    return drawing.svg_of(draw, width, height + 50)
