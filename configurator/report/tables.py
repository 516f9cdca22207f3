"""Rows and figures for a terminal. Cells are always text, never markup."""

import sys
from collections.abc import Collection, Sequence

from configurator.files.tables import Record


def table_text(
    rows: Sequence[Record], *, left: Collection[str] = (), bold_first: bool = False
) -> str:
    """Return the rows in columns. A narrow terminal wraps the lines, and cuts no figure off."""
    titles = list(rows[0])
    grid = [titles, *([str(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(_width, column)) for column in zip(*grid, strict=True)]

    def padded(cell: str, title: str, width: int) -> str:
        gap = " " * (width - _width(cell))
        return cell + gap if title in left else gap + cell

    lines = ["  ".join(map(padded, cells, titles, widths)).rstrip() for cells in grid]
    if sys.stdout.isatty():
        lines[0] = _styled(lines[0], "bold")
        lines[1] = _styled(lines[1], "bold green") if bold_first else lines[1]
    return "\n".join(lines)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _styled(line: str, style: str) -> str:
    from rich.console import Console  # slow to import

    console = Console(file=sys.stdout)
    with console.capture() as captured:
        console.out(line, style=style, highlight=False, end="")
    return captured.get()


def short_count(number: float) -> str:
    """Return three significant digits and a suffix: 1234567 is 1.23M."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def figure(number: float) -> str:
    """Return at least three significant digits, without an exponent."""
    if number == 0:
        return "0"
    decimals = next((n for n in range(7) if number >= 10 ** (2 - n)), 7)
    return f"{number:,.{decimals}f}"


def approximate(number: float) -> str:
    """Return an estimate with three significant digits, however large: 4.22, 1,030 or 3.75M."""
    number = float(f"{number:.3g}")
    return short_count(number) if number >= 10_000 else figure(number)


def rounded(number: float) -> float:
    """Return six significant digits, for JSON and CSV."""
    return float(f"{number:.6g}")


def percent(share: float) -> str:
    """Return a share in percent, with a decimal only below 10%."""
    return f"{share:.1%}" if abs(share) < 0.1 else f"{share:.0%}"
