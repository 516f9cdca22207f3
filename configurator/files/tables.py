"""Data for other programs: strict JSON, and CSV in which no cell is a formula."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

Record = Mapping[str, Any]


def _csv_cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # a spreadsheet would run it
    return value


def csv_text(rows: Sequence[Record]) -> str:
    text = io.StringIO()
    titles = list(dict.fromkeys(title for row in rows for title in row))
    writer = csv.DictWriter(text, titles, lineterminator="\n")
    writer.writeheader()
    writer.writerows({title: _csv_cell(cell) for title, cell in row.items()} for row in rows)
    return text.getvalue()


def json_text(document: Any) -> str:
    return json.dumps(document, indent=2, allow_nan=False) + "\n"
