"""The parts of a page, and its HTML. Everything is escaped as text, except a chart's `svg`."""

import base64
import hashlib
import importlib.util
import re
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

from configurator.errors import ConfiguratorError
from configurator.planning.ranking import Candidate
from configurator.report.tables import approximate
from configurator.sizing.budget import SECONDS_PER_DAY

_MODULES = ("matplotlib", "jinja2")
# Control characters, overrides of the writing direction, and bytes that were not UTF-8.
_UNSHOWABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Headline(NamedTuple):
    value: str
    label: str


class Key(NamedTuple):
    """An entry of a legend. The browser lays it out, so that it wraps and covers nothing."""

    label: str
    colour: str
    mark: str = "■"


class Chart(NamedTuple):
    title: str  # the finding
    svg: str
    caption: str = ""
    legend: Sequence[Key] = ()
    wide_svg: str = ""  # takes two columns, where the window has them


class Number(NamedTuple):
    text: str
    value: float  # to sort by


PageRow = Mapping[str, str | Number | None]


class Log(NamedTuple):
    label: str
    text: str


class Section(NamedTuple):
    """A table, a list or some commands under a title. An empty one is not shown."""

    title: str
    rows: Sequence[PageRow] = ()
    marked_row: int | None = None
    sentences: Sequence[str] = ()
    logs: Sequence[Log] = ()
    caption: str = ""

    @property
    def columns(self) -> dict[str, bool]:
        """The columns that are not empty, and whether each holds numbers."""
        cells = {name: [row.get(name) for row in self.rows] for name in max(self.rows, key=len)}
        return {k: any(isinstance(x, Number) for x in v) for k, v in cells.items() if any(v)}


class Page(NamedTuple):
    title: str
    intro: Sequence[str]
    headlines: Sequence[Headline]
    charts: Sequence[Chart]
    sections: Sequence[Section]
    alerts: Sequence[str] = ()  # caveats, shown above the charts
    layout: str = ""  # the recommended one, named above the headlines


def require_plotting() -> None:
    if missing := [name for name in _MODULES if importlib.util.find_spec(name) is None]:
        raise ConfiguratorError(
            f"report=true needs the report extra, and {', '.join(missing)} cannot be imported. "
            'In a clone of llm-configurator, run: pip install ".[report]"'
        )


def number(value: float | None, text_of: Callable[[float], str] = approximate) -> Number | None:
    return None if value is None else Number(text_of(value), value)


def whole(value: float) -> str:
    return f"{value:,.0f}"


def time_unit(days: float) -> tuple[str, int]:
    """Return the largest unit in which the time is at least 1, and how many make a day."""
    units = (("days", 1), ("hours", 24), ("minutes", 24 * 60), ("seconds", SECONDS_PER_DAY))
    return next((x for x in units if days * x[1] >= 1), units[-1])


def duration(days: float) -> str:
    unit, in_a_day = time_unit(days)
    return f"{approximate(days * in_a_day)} {unit}"


def duration_range(best: Candidate, days: float) -> str:
    """Return the range of the run's time, in the unit that `duration(days)` has.

    Days that come from a stated TFLOP/s rate are no prediction, and get an empty text.
    """
    if days != best.days:
        return ""
    scale = days * time_unit(days)[1] / best.step_seconds
    return " to ".join(approximate(seconds * scale) for seconds in best.step_seconds_range)


def duration_headline(best: Candidate, days: float, label: str) -> Headline:
    span = duration_range(best, days)
    return Headline(duration(days), f"{label}; range {span}" if span else label)


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or f'{one}s'}"


def html_of(page: Page) -> str:
    import jinja2  # of the report extra

    def read(name: str) -> str:
        return files(__package__).joinpath(name).read_text(encoding="utf-8")

    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.tests["figure"] = lambda cell: isinstance(cell, Number)
    script = read("sort.js")
    html = environment.from_string(read("page.html")).render(
        page=page,
        style=read("page.css"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return _UNSHOWABLE.sub(lambda match: ascii(match[0])[1:-1], html)
