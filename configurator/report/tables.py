"""Rows and figures for a terminal. Cells are always text, never markup."""

import sys
from collections.abc import Collection, Sequence

from configurator.files.tables import Record


def table_text(
    rows: Sequence[Record], *, left: Collection[str] = (), bold_first: bool = False
) -> str:
    from rich.console import Console  # a tenth of the start-up time, so only when it is needed
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, collapse_padding=True, padding=(0, 2))
    for title in rows[0]:
        table.add_column(Text(title), justify="left" if title in left else "right", no_wrap=True)
    for number, row in enumerate(rows):
        style = "bold green" if bold_first and number == 0 else None
        table.add_row(*(Text(str(cell)) for cell in row.values()), style=style)
    # A narrow terminal wraps the lines; rich would cut figures off instead.
    console = Console(file=sys.stdout, width=10_000, highlight=False)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def short_count(number: float) -> str:
    """1234567 as 1.23M."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def figure(number: float) -> str:
    """Three significant digits or more, and never an exponent."""
    if number == 0:
        return "0"
    decimals = next((n for n in range(7) if number >= 10 ** (2 - n)), 7)
    return f"{number:,.{decimals}f}"


def rounded(number: float) -> float:
    """For JSON and CSV."""
    return float(f"{number:.6g}")


def percent(share: float) -> str:
    return f"{share:.1%}" if abs(share) < 0.1 else f"{share:.0%}"
