"""Matplotlib's figures as SVG to put inside a page: small, repeatable, and with text as text."""

import hashlib
import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from xml.etree import ElementTree

from configurator.errors import shown
from configurator.report.tables import short_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which every kind of colour vision tells apart (jfly.uni-koeln.de/color).
BLUE, SKY, GREEN, YELLOW = "#0072b2", "#56b4e9", "#009e73", "#f0e442"
ORANGE, RED, PURPLE = "#e69f00", "#d55e00", "#cc79a7"
INK, GREY, PALE = "#1c2430", "#7d8694", "#c5cbd4"

# In points, which a page shows at about a pixel each. A phone shrinks WIDTH by a seventh.
WIDTH, HEIGHT = 390, 260
WIDE = 830  # for a chart that takes two columns
FONT_SIZE = 12
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # the browser sets the text, in whichever script it is
    "svg.hashsalt": "fixed",
    "text.parse_math": False,
    "font.size": FONT_SIZE,
    "text.color": INK,
    "axes.edgecolor": PALE,
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8ebef",
    "xtick.major.pad": 6,
    "xtick.color": PALE,
    "ytick.color": PALE,
    "xtick.labelcolor": "#525c6b",
    "ytick.labelcolor": "#525c6b",
}
_NARROW = frozenset("abcdefghijklnopqrstuvxyz0123456789 .,:/_-()[]")
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
_REFERENCE = re.compile(r"(?<=^#)\w+$|(?<=^url\(#)\w+")

# For the `gid` of a line of markers: what pointing at each marker shows.
Tips = Mapping[str, Sequence[str]]


class Bar(NamedTuple):
    label: str
    value: float
    text: str
    colour: str = BLUE


def svg_of(
    draw: Callable[["Axes"], Tips | None], width: float = WIDTH, height: float = HEIGHT
) -> str:
    import matplotlib  # of the report extra, and half a second of start-up
    from matplotlib.figure import Figure

    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()  # whatever the user's matplotlibrc says
        matplotlib.rcParams.update(_STYLE)
        # Its own font only measures the text.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(width / 72, height / 72), layout="constrained")
        tips = draw(figure.add_subplot())
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=_NO_METADATA, transparent=True)
    return _inlined(ElementTree.fromstring(text.getvalue()), tips or {})


def _inlined(root: ElementTree.Element, tips: Tips) -> str:
    for element in root.iter():  # HTML knows SVG's names without their namespaces
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {k.rpartition("}")[2]: _compact(k, v) for k, v in element.items()}
        element.text, element.tail = element.text if element.tag == "text" else None, None
    for gid, texts in tips.items():
        for marker, text in zip(root.iterfind(f".//g[@id='{gid}']//use"), texts, strict=True):
            ElementTree.SubElement(marker, "title").text = text
    for definitions in root.findall("defs[style]"):  # it would style the whole page
        root.remove(definitions)
    _make_ids_unique(root)
    root.attrib = {"viewBox": root.attrib["viewBox"]}
    return ElementTree.tostring(root, encoding="unicode")


def _compact(name: str, value: str) -> str:
    if name == "style":  # the page's font, not a list of matplotlib's
        return re.sub(r"font-family:[^;]*;? ?", "", value)
    if name in ("d", "x", "y", "width", "height", "transform"):
        return re.sub(r"(\.\d\d)\d+", r"\1", " ".join(value.split()))
    return value


def _make_ids_unique(root: ElementTree.Element) -> None:
    """Make the ids unique among all charts of a page, and drop those that nothing refers to."""
    used = [x for element in root.iter() for _, v in element.items() for x in _REFERENCE.findall(v)]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(used))}
    content = [(x.text, x.get("d"), x.get("x"), x.get("y")) for x in root.iter()]
    prefix = "c" + hashlib.sha256(ascii(content).encode()).hexdigest()[:6]
    for element in root.iter():
        name = element.attrib.pop("id", None)
        for key, value in element.items():
            element.set(key, _REFERENCE.sub(lambda match: f"{prefix}{numbers[match[0]]}", value))
        if name in numbers:
            element.set("id", f"{prefix}{numbers[name]}")


def tick_text(value: float, _position: object = None) -> str:
    return short_count(value) if abs(value) >= 10_000 else f"{value:,.6g}"


def log_ticks(low: float, high: float) -> list[float]:
    """Return at most six round numbers for a logarithmic axis."""
    for steps, stride in (((1, 2, 3, 5, 7), 1), ((1, 2, 5), 1), ((1, 3), 1), ((1,), 1), ((1,), 3)):
        ticks = [x * 10.0**n for n in range(-9, 16, stride) for x in steps]
        if len(ticks := [x for x in ticks if low <= x <= high]) <= 6:
            break
    return ticks


def bars_svg(bars: Sequence[Bar], unit: str) -> str:
    """Draw horizontal bars. Each label sits above its bar, so that it has the whole width."""

    def draw(axes: "Axes") -> None:
        values, rows = [bar.value for bar in bars], range(len(bars))
        drawn = axes.barh(rows, values, height=0.36, color=[bar.colour for bar in bars])
        axes.bar_label(drawn, [bar.text for bar in bars], padding=4)
        for row, bar in enumerate(bars):
            label = axes.annotate(
                fitted(bar.label, WIDTH - 15),
                (0, row - 0.18),
                xytext=(3, 4),
                textcoords="offset points",
            )
            label.set_in_layout(False)
        axes.set(xlim=(0, max(values) * 1.25 or 1), ylim=(len(bars) - 0.6, -0.8), yticks=[])
        axes.set_xlabel(unit)
        axes.locator_params(axis="x", nbins=5)
        axes.xaxis.set_major_formatter(tick_text)

    return svg_of(draw, height=50 + 34 * len(bars))


def fitted(label: str, points: float) -> str:
    """Shorten a label to `points`. It is cut in the middle, as similar labels differ at an end."""

    def fits(text: str) -> bool:  # by generous widths, as we do not know the browser's font
        ems = (0.64 if x in _NARROW else 1.0 for x in text)
        return sum(ems) * FONT_SIZE <= points

    text = shown(label, 10_000)
    cuts = (f"{text[:kept]}…{text[-kept:]}" for kept in range(min(len(text) // 2, 40), 0, -1))
    return text if fits(text) else next(filter(fits, cuts))
