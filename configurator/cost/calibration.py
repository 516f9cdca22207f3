"""A set of fitted constants with its known error: the shipped one, or a user's file."""

import functools
import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from configurator.cost.constants import PRIORS, prior_of
from configurator.errors import InputError, named_in, shown, suggestion
from configurator.fields import Checked, FieldError, Range, from_mapping
from configurator.files.reading import read_text, read_yaml, take_format
from configurator.files.recipe_file import yaml_text
from configurator.files.writing import write_file
from configurator.recipes.schema import Recipe

FORMAT = 2
SHIPPED_FILE = Path(__file__).with_name("shipped.json")
FORMAT_1_FILE = SHIPPED_FILE.with_name("format_1_constants.json")  # where such files started
RANGE_COVERAGE = 0.8  # the share of held-out runs that fell within the range
# The model fields that add a kind of block, each with its name in messages.
_BLOCKS = {
    "experts": "expert",
    "latent_attention": "latent-attention",
    "indexer": "sparse-attention",
    "mamba": "Mamba",
    "gated_delta": "delta-net",
    "mtp_layers": "multi-token",
}


@dataclass(frozen=True)
class StepRange(Checked):
    """The likely range of the ratio of measured to predicted step time."""

    low: Annotated[float, Range(0.01, 1)]
    high: Annotated[float, Range(1, 100)]

    def including(self, other: "StepRange") -> "StepRange":
        return StepRange(min(self.low, other.low), max(self.high, other.high))


def features_of(recipe: Recipe) -> list[str]:
    """Return the job's precision and its kinds of block, each of which has kernels of its own."""
    blocks = [name for name in _BLOCKS if getattr(recipe.model, name)]
    precision = recipe.training.precision.replace("fp16", "bf16")  # which run at one rate
    return [precision, recipe.model.architecture, *blocks]


@dataclass(frozen=True, kw_only=True)
class Calibration(Checked):
    measured_gpus: tuple[str, ...]
    measured_features: tuple[str, ...]
    step_range: StepRange  # of a dense model
    expert_step_range: StepRange
    # For any other GPU or feature.
    unmeasured_step_range: StepRange
    unmeasured_expert_step_range: StepRange
    tie_share: Annotated[float, Range(0, 1)]  # layouts closer than this cannot be told apart
    constants: dict[str, float]

    def _check_together(self) -> None:
        for key, value in self.constants.items():
            if key.partition(".")[0] not in PRIORS:
                raise FieldError(f"constants.{shown(key)} is not known. {suggestion(key, PRIORS)}")
            # Wider than a fit may go, so that a file outlives a change of those limits.
            Range(prior_of(key).low / 10, prior_of(key).ceiling).check(f"constants.{key}", value)

    def covers(self, recipe: Recipe) -> bool:
        """Return whether Megatron jobs on this GPU were measured. Other engines never were."""
        on_gpu = recipe.cluster.gpu.name in self.measured_gpus
        return on_gpu and recipe.launch.runs_megatron

    def unmeasured_features(self, recipe: Recipe) -> list[str]:
        """Return the job's features that are in neither this calibration nor the shipped one."""
        measured = (*self.measured_features, *shipped_calibration().measured_features)
        return [name for name in features_of(recipe) if name not in measured]

    def feature_notes(self, recipe: Recipe) -> list[str]:
        names = [_BLOCKS.get(x, x).replace("_", "-") for x in self.unmeasured_features(recipe)]
        if not names or recipe.cluster.gpu.is_cpu:
            return []
        return [
            f"There are no measurements of {' or '.join(names)} jobs, so times are extrapolated, "
            "and their range is wider."
        ]

    def _ratios(self, recipe: Recipe) -> StepRange:
        usual, unmeasured = self.step_range, self.unmeasured_step_range
        if recipe.model.experts:
            usual, unmeasured = self.expert_step_range, self.unmeasured_expert_step_range
        if not self.covers(recipe) or self.unmeasured_features(recipe):
            return usual.including(unmeasured)
        if set(features_of(recipe)) <= set(self.measured_features):
            return usual
        return usual.including(shipped_calibration()._ratios(recipe))

    def range_of(self, step_seconds: float, recipe: Recipe) -> tuple[float, float]:
        ratios = self._ratios(recipe)
        return step_seconds * ratios.low, step_seconds * ratios.high


@functools.cache
def shipped_calibration() -> Calibration:
    return _from_document(json.loads(SHIPPED_FILE.read_text(encoding="utf-8")), SHIPPED_FILE)


def read_calibration(path: Path) -> Calibration:
    return _from_document(read_yaml(path), path)


def _from_document(values: dict[str, Any], path: Path) -> Calibration:
    version = take_format(values, path, "calibration", FORMAT)
    values.pop("digest", None)
    if "constants" not in values:
        raise InputError(f"{path}: has no constants. configure calibrate writes such a file.")
    with named_in(path):
        return _from_format_1(values) if version == 1 else from_mapping(Calibration, values)


def _from_format_1(values: dict[str, Any]) -> Calibration:
    """Convert a format-1 file: scale each shipped constant as the user's fit scaled it."""
    shipped = shipped_calibration()
    added = {
        "measured_features": shipped.measured_features,
        "expert_step_range": values.get("step_range"),
        "unmeasured_expert_step_range": shipped.unmeasured_expert_step_range,
    }
    old = from_mapping(Calibration, added | values)
    starts = json.loads(FORMAT_1_FILE.read_text(encoding="utf-8"))
    constants = dict(shipped.constants)
    for key, value in old.constants.items():
        prior = prior_of(key)
        factor = value / starts.get(key, prior.value)
        key = key.removesuffix("-ultra") if prior.varies_by == "cores" else key
        moved = constants.get(key, prior.value) * factor
        constants[key] = min(max(moved, prior.low / 10), prior.ceiling)
    return replace(old, constants=constants)


def _text(version: Any, values: dict[str, Any], path: Path) -> str:
    digest = hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
    document = {"format": version, **values, "digest": f"sha256:{digest}"}
    return json.dumps(document, indent=2) + "\n" if path.suffix == ".json" else yaml_text(document)


def calibration_text(calibration: Calibration, path: Path) -> str:
    """Return JSON or YAML, by the file's name. The digest shows later whether anyone edited it."""
    values = asdict(calibration) | {"constants": dict(sorted(calibration.constants.items()))}
    return _text(FORMAT, values, path)


def _is_unedited(path: Path) -> bool:
    try:
        read_calibration(path)
    except InputError:
        return False
    values = read_yaml(path)
    values.pop("digest", None)
    return read_text(path) == _text(values.pop("format"), values, path)


def write_calibration(calibration: Calibration, path: Path, *, overwrite: bool) -> None:
    write_file(path, calibration_text(calibration, path), replace=overwrite or _is_unedited(path))
