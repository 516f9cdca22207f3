"""Where a verb's results go, and in which form."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from configurator.errors import InputError
from configurator.fields import OneOf, Range, checked_as
from configurator.files.reading import user_path
from configurator.report import REPORT_NAME

# These are part of no recipe.
OUTPUT_KEYS = ("out", "overwrite", "format", "top", "explain", "report", "price", "objective")
Format = Annotated[str, OneOf("table", "json", "csv")]
OBJECTIVES = ("days", "gpu_hours", "cost")
Objective = Annotated[str, OneOf(*OBJECTIVES)]
Price = Annotated[float, Range(0, 10**9)]


@dataclass(frozen=True)
class Output:
    folder: Path | None
    overwrite: bool
    format: str
    explain: bool
    report: bool
    price: float | None  # of a GPU for an hour
    objective: str  # what a sweeper minimises

    @property
    def page_names(self) -> list[str]:
        return [REPORT_NAME] if self.report else []


def output_of(config: dict[str, Any]) -> Output:
    if config.get("report"):  # said now, before any work is done
        from configurator.report.pages import require_plotting

        require_plotting()
    if config.get("objective") == "cost" and "price" not in config:
        raise InputError("objective=cost needs price=, the price of one GPU-hour.")
    folder = user_path(config["out"]) if "out" in config else None
    return Output(
        folder=folder,
        overwrite=config["overwrite"],
        format=checked_as("format", config["format"], Format),
        explain=config.get("explain", False),
        report=config.get("report", False),
        price=checked_as("price", config.get("price"), Price | None),
        objective=checked_as("objective", config.get("objective", "days"), Objective),
    )
