"""What the user asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from configurator.cost.calibration import Calibration, shipped_calibration
from configurator.layouts.columns import encoded
from configurator.layouts.pins import Pins
from configurator.layouts.space import FEATURE_AXES
from configurator.megatron.releases import AUTO
from configurator.planning.branch_layouts import search_for
from configurator.planning.ranking import DEFAULT_TOP
from configurator.planning.search import Search
from configurator.recipes import finetuning
from configurator.recipes.family import Family, Preset
from configurator.recipes.hardware import cluster_with
from configurator.recipes.schema import (
    QUANTIZED_PRECISIONS,
    Cluster,
    Launch,
    Recipe,
)
from configurator.recipes.training import CHAT_MODES
from configurator.sizing.selection import COUNTS

MAX_DAYS = 10**5
SIZINGS = tuple(COUNTS)  # the first is the default
_BEYOND_OUR_TRAINER = {"precision": QUANTIZED_PRECISIONS, "optimizer_state_precision": ("bf16",)}


@dataclass(frozen=True)
class Request:
    """What to plan. `model`, `training` and `launch` hold only the fields that the user set."""

    base: Family | Preset | Recipe
    cluster: Cluster
    size_billions: float | None = None
    sizing: str = SIZINGS[0]
    tokens_per_parameter: float | None = None  # in place of `training["tokens"]`
    size_is_typed: bool = True  # false where `days` decided it
    gpus_are_open: bool = False  # then `days` decides them, where the size is fixed
    days: float | None = None
    tflops: float | None = None
    model: Mapping[str, Any] = field(default_factory=dict)
    training: Mapping[str, Any] = field(default_factory=dict)
    fp8_recipe: str | None = None  # "auto": the GPU's usual one, also for a stored recipe
    renews_kernels: bool = False  # a stored recipe takes a new plan's, where it leaves them open
    launch: Mapping[str, Any] = field(default_factory=dict)
    pins: Pins = field(default_factory=dict)
    top: int = DEFAULT_TOP
    calibration: Calibration = field(default_factory=shipped_calibration)
    notes: tuple[str, ...] = ()
    weights: str | None = None  # a folder that came with the model, for fine-tuning to start from
    carried_args: tuple[str, ...] = ()  # of a script; `extra_args=` can only add to them

    @property
    def starts_finetuning(self) -> bool:
        """Whether a fine-tuning mode's defaults apply. A stored recipe of that mode has its own."""
        mode = self.training.get("mode")
        return mode in finetuning.MODES and mode != self._stored_mode

    @property
    def _stored_mode(self) -> str | None:
        return self.base.training.mode if isinstance(self.base, Recipe) else None

    @property
    def keeps_stored_training(self) -> bool:
        return isinstance(self.base, Recipe) and not self.starts_finetuning

    @property
    def batch_is_fixed(self) -> bool:
        return "gbs" in self.training or self.keeps_stored_training

    @property
    def least_mbs(self) -> int:
        return int(min(self.pins.get("mbs", (1,))))

    @property
    def tokens_are_typed(self) -> bool:
        return "tokens" in self.training or self.tokens_per_parameter is not None

    @property
    def implies_megatron_lm(self) -> str | None:
        """The setting that only Megatron-LM takes, if the engine was left open."""
        return self.beyond_our_trainer if self.engine_is_open else None

    @property
    def beyond_our_trainer(self) -> str | None:
        """The first setting that engine=megatron-core does not run."""
        settings = [f"zero={zero}" for zero in self.pins.get("zero", ()) if zero > 1]
        settings += ["cuda_graphs=true" for graphs in self.pins.get("cuda_graphs", ()) if graphs]
        settings += [key for key in ("megatron_path", "extra_args") if self.launch.get(key)]
        settings += [
            f"{key}={self.training[key]}"
            for key, values in _BEYOND_OUR_TRAINER.items()
            if self.training.get(key) in values
        ]
        return next(iter(settings), None)

    @property
    def engine(self) -> str:
        usual = self.base.launch.engine if isinstance(self.base, Recipe) else Launch.engine
        if self.training.get("mode") == "lora":
            usual = "bridge"
        elif self.implies_megatron_lm:
            usual = self.nvidia_engine
        return str(self.launch.get("engine", usual))

    @property
    def nvidia_engine(self) -> str:
        """The engine for what our trainer does not run. Megatron-LM reads no conversations."""
        mode = self.training.get("mode", self._stored_mode)
        return "bridge" if mode in CHAT_MODES else "megatron-lm"

    @property
    def engine_is_open(self) -> bool:
        return "engine" not in self.launch and not isinstance(self.base, Recipe)

    @property
    def release_is_open(self) -> bool:
        usual = None if isinstance(self.base, Recipe) else AUTO
        return bool(self.launch.get("megatron", usual) == AUTO)

    @property
    def pins_features(self) -> bool:
        """Whether a pin asks for one of the features whose rules depend on the release."""
        return any(encoded(axis, x) for axis in FEATURE_AXES for x in self.pins.get(axis, ()))

    @property
    def size_setting(self) -> str:
        return f"size={self.size_billions:.13g}"

    @property
    def size_is_open(self) -> bool:
        has_shape = self.size_billions or {"layers", "hidden"} <= self.model.keys()
        return isinstance(self.base, Family) and not has_shape

    def search(self, recipe: Recipe) -> Search:
        return search_for(recipe, self.pins, self.calibration.constants, self.base)

    def has_layout(self, recipe: Recipe) -> bool:
        """Return whether any layout is legal. Most jobs have a plain one, which is quick to see."""
        plain = replace(self, pins={"cp": (1,), "etp": (1,), "mbs": (1,), **self.pins})
        is_quick = not recipe.launch.extra_args  # whose own pins those would hide
        return (is_quick and plain.search(recipe).any_legal()) or self.search(recipe).any_legal()

    def with_training(self, **changes: Any) -> "Request":
        ratio = None if "tokens" in changes else self.tokens_per_parameter
        return replace(self, training={**self.training, **changes}, tokens_per_parameter=ratio)

    def with_release(self, release: str) -> "Request":
        return replace(self, launch={**self.launch, "megatron": release})

    def with_engine(self, engine: str) -> "Request":
        return replace(self, launch={**self.launch, "engine": engine})

    def with_libraries(self, *libraries: str) -> "Request":
        return replace(self, cluster=replace(self.cluster, libraries=libraries))

    def with_gpus(self, gpus: int) -> "Request":
        cluster = cluster_with({"gpus": gpus}, self.cluster)
        return replace(self, cluster=cluster, gpus_are_open=False)
