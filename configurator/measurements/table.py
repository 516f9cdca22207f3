"""A table of runs as spreadsheets save it, read into typed cells."""

import csv
import io
import re
import unicodedata
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from configurator.errors import InputError, shown
from configurator.files.reading import read_text, user_path

MAX_TABLE_BYTES = 16 * 2**20
MAX_ROWS = 50_000
MAX_TITLE_LINES = 50

REQUIRED = ("gpu", "gpus", "layers", "hidden", "heads", "seq", "gbs")
_IN_CONFIG = ("layers", "hidden", "heads")
_WHOLE = (
    *("gpus", "gpus_per_node", "year", "layers", "decoder_layers", "hidden", "heads", "kv_heads"),
    *("head_dim", "ffn", "vocab", "experts", "top_k", "expert_ffn", "shared_expert_ffn", "seq"),
    *("decoder_seq", "gbs", "mbs", "tp", "pp", "vpp", "cp", "ep", "etp", "zero"),
    *("recompute_layers", "mtp_layers", "lora_rank"),
)
_REAL = (
    *("internode_gbps_per_gpu", "dropout", "step_seconds", "peak_memory_gib", "peak_reserved_gib"),
    "metric_value",
)
_SWITCHES = (
    *("gated", "tied", "sequence_parallel", "flash_attention", "tp_overlap", "dp_overlap"),
    *("fused_cross_entropy", "deepep", "ep_overlap", "cuda_graphs", "balanced_routing"),
    *("expandable_segments", "fused_experts"),
)
_WORDS = (
    *("framework", "family", "recompute", "precision", "grad_precision", "status", "memory_kind"),
    *("memory_rank", "stage_layers", "engine", "offload", "mode", "fp8_recipe", "dispatcher"),
    *("recompute_modules", "loss", "optimizer", "optimizer_state_precision", "activation_offload"),
    *("stack", "context_exchange", "lora_targets"),
)
_TEXT = (
    *("id", "gpu", "source", "sweep", "model", "notes", "metric", "model_fields", "config"),
    *("pipeline_layout", "release"),
)
COLUMNS = (*_WHOLE, *_REAL, *_SWITCHES, *_WORDS, *_TEXT)

_EMPTY = {"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null"}
_TRUTH = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "y", "on", "wahr", "vrai"), True),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no", "n", "off", "falsch", "faux"), False),
}
_SPACES = re.compile(r"[\s'\u2019_]")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")


Cells = Mapping[str, Any]


class Row(NamedTuple):
    id: str
    cells: dict[str, Any]  # only those that are not empty
    error: str | None  # about the first cell that could not be read
    others: Mapping[str, str] = MappingProxyType({})  # cells of columns that we do not know


class Table(NamedTuple):
    rows: list[Row]
    unknown_columns: list[str]


def given(cells: Cells, *names: str) -> dict[str, Any]:
    """Return those of the cells that are not empty."""
    return {name: cells[name] for name in names if name in cells}


def required(present: Container[str]) -> list[str]:
    return [name for name in REQUIRED if not (name in _IN_CONFIG and "config" in present)]


def read_table(path: Path, *, may_be_empty: bool = False) -> Table:
    text = read_text(path, MAX_TABLE_BYTES)
    try:
        table = _parse(text)
        if not (table.rows or may_be_empty):
            raise InputError("has a header but no runs.")
        for row in table.rows:
            if "config" in row.cells:
                row.cells["config"] = str(path.parent / user_path(row.cells["config"]))
        return table
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None


def _column_name(title: str) -> str:
    return re.sub(r"[\s-]+", "_", title.strip().strip("\"'#\ufeff ").lower())


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Return the line and the delimiter that give the most known column names."""

    def known(place: tuple[int, str]) -> int:
        return len(set(COLUMNS) & set(map(_column_name, lines[place[0]].split(place[1]))))

    places = [(n, mark) for n in range(min(len(lines), MAX_TITLE_LINES)) for mark in ",;\t|"]
    best = max(places, key=known)
    if known(best) < 2:
        raise InputError(f"has no header row. It needs at least the columns {', '.join(REQUIRED)}.")
    return best


def _records(text: str) -> tuple[list[str], list[list[str]], str]:
    lines = text.split("\n")
    start, delimiter = _find_header(lines)
    body = io.StringIO("\n".join(lines[start:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    titles = list(map(_column_name, next(reader)))
    records = []
    for record in reader:
        filled = [cell for cell in record if cell.strip()]
        is_remark = len(filled) <= 1 or (record[0].startswith("#") and len(record) < len(titles))
        if not is_remark and list(map(_column_name, record)) != titles:
            records.append(record)
        if len(records) > MAX_ROWS:
            raise InputError(f"has more than the limit of {MAX_ROWS:,} rows.")
    return titles, records, delimiter


def _parse(text: str) -> Table:
    titles, records, delimiter = _records(text)
    if missing := [name for name in required(titles) if name not in titles]:
        noun = "columns" if len(missing) > 1 else "column"
        raise InputError(f"lacks the {noun} {', '.join(missing)}.")
    if twice := [name for name in COLUMNS if titles.count(name) > 1]:
        raise InputError(f"has the column {twice[0]} twice. Remove one.")
    texts = [dict(zip(titles, map(_unwrapped, record), strict=False)) for record in records]
    decimal_mark = next(_decimal_marks(texts), {";": ",", ",": "."}.get(delimiter))
    rows = []
    for number, (record, cells) in enumerate(zip(records, texts, strict=True), start=1):
        name = cells.get("id") or str(number)
        try:
            if any(cell.strip() for cell in record[len(titles) :]):
                raise InputError("has more cells than the header. Quote any that hold a comma.")
            present = {k: v for k, v in cells.items() if k in COLUMNS and v.lower() not in _EMPTY}
            typed = {k: _typed(k, v, decimal_mark) for k, v in present.items()}
            others = {k: v for k, v in cells.items() if k and k not in COLUMNS}
            rows.append(Row(name, typed, None, others))
        except InputError as error:
            rows.append(Row(name, {}, str(error)))
    return Table(rows, [title for title in titles if title and title not in COLUMNS])


def _unwrapped(cell: str) -> str:
    """Return a cell without the marks that make a spreadsheet keep it as text."""
    cell = cell.strip()
    return cell[2:-1] if re.fullmatch(r'=".*"', cell) else cell.removeprefix("'")


def _decimal_marks(rows: list[dict[str, str]]) -> Iterator[str]:
    """Yield the decimal mark of each number that can be read in only one way."""
    for cells in rows:
        for name in _REAL:
            digits = _SPACES.sub("", cells.get(name, ""))
            marks = re.findall(r"[.,]", digits)
            if marks and not _THOUSANDS.fullmatch(digits):
                yield marks[-1]


def _typed(name: str, text: str, decimal_mark: str | None) -> Any:
    if name in _TEXT:
        return text
    text = unicodedata.normalize("NFKC", text)  # full-width letters and digits
    if name in _WORDS:
        return text.lower()
    if name in _SWITCHES:
        if text.lower() not in _TRUTH:
            raise InputError(f"{name}={shown(text)} must be 0 or 1.")
        return _TRUTH[text.lower()]
    if name == "metric_value" and text.startswith("-"):
        return -_number(name, text[1:], decimal_mark)
    number = _number(name, text, decimal_mark)
    if name in _WHOLE and not number.is_integer():
        raise InputError(f"{name}={shown(text)} must be a whole number.")
    return int(number) if name in _WHOLE else number


def _number(name: str, text: str, decimal_mark: str | None) -> float:
    digits = _SPACES.sub("", text)
    if grouped := _THOUSANDS.fullmatch(digits):
        # 1.024 is a count of 1024, but 8.000 may be an 8 with three decimals.
        whole_count = name in _WHOLE and not digits.endswith(f"{decimal_mark}000")
        if whole_count or grouped[2] or (decimal_mark == "." and grouped[1] == ","):
            digits = digits.replace(grouped[1], "")
        elif decimal_mark is None and grouped[1] == ",":
            raise InputError(f"{name}={shown(text)} can be read in two ways. Use a decimal point.")
    elif "." in digits and "," in digits:
        digits = digits.replace(min(".,", key=digits.index), "")
    if not re.fullmatch(r"\+?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,3})?", digits):
        raise InputError(f"{name}={shown(text)} must be a number, 0 or above.")
    return float(digits.replace(",", "."))
