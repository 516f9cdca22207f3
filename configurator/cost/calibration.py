"""A set of fitted constants with its known error: the shipped one, or a user's file."""

import functools
import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from configurator.cost.constants import PRIORS, prior_of
from configurator.errors import InputError, named_in, shown, suggestion
from configurator.fields import Checked, FieldError, Range, from_mapping
from configurator.files.reading import read_text, read_yaml, take_format
from configurator.files.recipe_file import yaml_text
from configurator.files.writing import write_file
from configurator.recipes.schema import Recipe

FORMAT = 1
SHIPPED_FILE = Path(__file__).with_name("shipped.json")
RANGE_COVERAGE = 0.8  # the share of runs, left out of the fit, that fell within the range


@dataclass(frozen=True)
class StepRange(Checked):
    """Measured over predicted step time."""

    low: Annotated[float, Range(0.01, 1)]
    high: Annotated[float, Range(1, 100)]


# For models with extensions, of which no run was fitted. docs/accuracy.md gives its origin.
UNFITTED_RANGE = StepRange(0.7, 1.6)
UNFITTED_NOTE = (
    "No run of this architecture was fitted, so times are extrapolated, and their range is wider."
)


@dataclass(frozen=True, kw_only=True)
class Calibration(Checked):
    measured_gpus: tuple[str, ...]
    step_range: StepRange
    unmeasured_step_range: StepRange  # for any other card
    tie_share: Annotated[float, Range(0, 1)]  # layouts closer than this cannot be told apart
    constants: dict[str, float]

    def _check_together(self) -> None:
        for key, value in self.constants.items():
            if key.partition(".")[0] not in PRIORS:
                raise FieldError(f"constants.{shown(key)} is not known. {suggestion(key, PRIORS)}")
            # Wider than a fit may go, so that a file outlives a change of those limits.
            Range(prior_of(key).low / 10, prior_of(key).ceiling).check(f"constants.{key}", value)

    def covers(self, recipe: Recipe) -> bool:
        """Return whether runs like this one were measured. None ran transformers' own models."""
        on_gpu = recipe.cluster.gpu.name in self.measured_gpus
        return on_gpu and recipe.launch.runs_megatron

    def range_of(self, step_seconds: float, recipe: Recipe) -> tuple[float, float]:
        ratios = self.step_range if self.covers(recipe) else self.unmeasured_step_range
        low, high = ratios.low, ratios.high
        if recipe.model.has_extensions:
            low, high = min(low, UNFITTED_RANGE.low), max(high, UNFITTED_RANGE.high)
        return step_seconds * low, step_seconds * high


@functools.cache
def shipped_calibration() -> Calibration:
    return _from_document(json.loads(SHIPPED_FILE.read_text(encoding="utf-8")), SHIPPED_FILE)


def read_calibration(path: Path) -> Calibration:
    return _from_document(read_yaml(path), path)


def _from_document(values: dict[str, object], path: Path) -> Calibration:
    take_format(values, path, "calibration", FORMAT)
    values.pop("digest", None)
    if "constants" not in values:
        raise InputError(f"{path}: has no constants. configure calibrate writes such a file.")
    with named_in(path):
        return from_mapping(Calibration, values)


def calibration_text(calibration: Calibration, path: Path) -> str:
    """JSON or YAML, by the file's name. The digest shows later whether anyone edited it."""
    values = asdict(calibration) | {"constants": dict(sorted(calibration.constants.items()))}
    digest = hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
    document = {"format": FORMAT, **values, "digest": f"sha256:{digest}"}
    return json.dumps(document, indent=2) + "\n" if path.suffix == ".json" else yaml_text(document)


def write_calibration(calibration: Calibration, path: Path, *, overwrite: bool) -> None:
    def is_unedited() -> bool:
        try:
            return read_text(path) == calibration_text(read_calibration(path), path)
        except InputError:
            return False

    write_file(path, calibration_text(calibration, path), replace=overwrite or is_unedited())
