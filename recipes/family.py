"""A model family: one architecture, its usual training settings, and its published sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from configurator.errors import match_name
from configurator.fields import patched
from configurator.recipes.bands import DECODER_BANDS, Band
from configurator.recipes.hardware import DEFAULT_GPU, cluster_of
from configurator.recipes.kernels import with_good_practice
from configurator.recipes.schema import Layout, Model, Recipe, Training

BILLION, TRILLION = 10**9, 10**12
MIN_LAYERS = 6  # with fewer, a model is mostly its embeddings
# With fewer, one layer of experts more or less can be over a tenth of a model, and miss its size.
MIN_EXPERT_LAYERS = 12

# Presets that train in seconds. 1024 entries need no padding up to tp 8.
TINY_MODEL: dict[str, Any] = {"vocab": 1024, "max_positions": 64}
TINY_TRAINING: dict[str, Any] = {
    "seq": 64,
    "gbs": 8,
    "tokens": 64 * 8 * 100,
    "tokenizer": None,
    "schedule": {"warmup_steps": 10},
    "validation": {"every_steps": 50, "batches": 2},
}


class Preset(NamedTuple):
    model: Model
    training: Training


class Size(NamedTuple):
    """One size. `model` and `training` hold what else differs from the family's template."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    lr: float
    model: Mapping[str, Any] = {}
    training: Mapping[str, Any] = {}


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    block: Mapping[str, Any]  # Model fields that every row starts from
    training: Mapping[str, Any]  # Training fields that every row starts from
    rows: Mapping[str, Size]
    template: str  # the preset that other sizes are scaled from, and the default
    published_sizes: Mapping[float, str] = field(default_factory=dict)
    why_no_size: str | None = None  # None: other sizes are derived from the template
    min_layers: int = MIN_LAYERS  # a size takes a narrower band rather than fewer
    bands: tuple[Band, ...] = DECODER_BANDS
    # NeMo's corrections to the rule of thumb, for a vocabulary that dominates small models.
    budget_size_factor: float = 1.0
    budget_days_factor: float = 1.0

    def preset(self, name: str) -> Preset:
        row = self.rows[match_name("preset", name, self.rows)]
        two_stacks = self.block.get("architecture") == "encoder_decoder"
        shape: dict[str, Any] = {
            "name": name,
            "family": self.name,
            "layers": row.layers,
            "decoder_layers": row.layers if two_stacks else 0,
            "hidden": row.hidden,
            "heads": row.heads,
            "kv_heads": row.kv_heads,
            "head_dim": row.hidden // row.heads,
            "ffn": row.ffn,
        }
        model = Model(**{**shape, **self.block, **row.model})
        training = patched(Training(lr=row.lr, **self.training), row.training, "training")
        return Preset(model, training)

    def pretrain_recipe(
        self,
        preset: str | None = None,
        *,
        num_nodes: int = 1,
        num_gpus_per_node: int = 8,
        gpu: str = DEFAULT_GPU,
    ) -> Recipe:
        """Return a complete data-parallel recipe, for `plan` or `modify_cfg` to lay out.

        The batch is the customary one, rounded up where the GPUs cannot share it.
        """
        model, training = self.preset(preset or self.template)
        cluster = cluster_of(gpu, gpus_per_node=num_gpus_per_node, gpus=1)
        cluster = replace(cluster, gpus=num_nodes * cluster.gpus_per_node)
        gbs = -(-training.gbs // cluster.gpus) * cluster.gpus
        training = replace(training, gbs=gbs, precision=cluster.gpu.usual_precision)
        recipe = Recipe(
            model=model,
            training=training.with_room_for_warmup(),
            cluster=cluster,
            layout=Layout(dp=cluster.gpus),
        )
        return with_good_practice(recipe)
