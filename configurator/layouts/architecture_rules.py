"""The rules that latent attention, YaRN, recurrent layers and multi-token prediction add."""

from typing import Any

import numpy as np

from configurator.blocks.ops import Number, Scan
from configurator.blocks.stack import stack_of
from configurator.layouts.columns import FULL, Layouts
from configurator.layouts.rule import Rule, divides
from configurator.recipes.schema import Recipe


def needs_even_split(recipe: Recipe) -> bool:
    """Return whether Megatron lacks the `|` with which a hybrid's pattern marks its chunks."""
    return bool(recipe.model.hybrid_pattern) and not recipe.launch.has_megatron("0.17")


def may_have_mtp_before_loss(recipe: Recipe, pp: Number) -> Number:
    """Return whether the prediction layers may leave the last rank. The first cannot have them."""
    return (pp > 2) & (recipe.model.mtp_layers > 0 and not recipe.model.hybrid_pattern)


def _scans(r: Recipe, role: str) -> list[Scan]:
    blocks = stack_of(r.model).layer_blocks
    return [op for block in blocks if block.role == role for op in block.scans]


def _groups(r: Recipe, role: str) -> list[int]:
    return [op.input.heads for op in _scans(r, role)]


def _mamba_context_splits(r: Recipe, x: Layouts) -> Any:
    ways, scans = x.tp * x.cp, _scans(r, "mamba")
    groups = [(op.input.heads % ways == 0) | (ways % op.input.heads == 0) for op in scans]
    return divides(ways, (op.output.heads for op in scans)) & np.all(groups, axis=0)


def _yarn_table_splits(r: Recipe, x: Layouts) -> Any:
    """Megatron splits a table of YaRN's original positions over cp as it builds the model."""
    scaling = r.model.rope_scaling
    runs_yarn = r.model.has_extensions or r.launch.has_megatron("0.19")
    if not (scaling and scaling.kind == "yarn" and runs_yarn):
        return True
    return (x.cp == 1) | ((scaling.original_positions or r.model.max_positions) % (2 * x.cp) == 0)


def _sums_over_tp(x: Layouts) -> Any:
    return (x.tp == 1) | (x.sequence_parallel == 1)


def _since(r: Recipe, release: str, feature: object) -> bool:
    """Return whether the job is without the feature, or runs only on that release and later."""
    return not feature or r.launch.has_megatron(release)


ARCHITECTURE_RULES = (
    Rule(
        "latent_sequence_parallel",
        ("tp", "sequence_parallel"),
        lambda r, x: _sums_over_tp(x) | (r.model.latent_attention is None),
        "with latent attention, tp={tp} needs sequence_parallel=true: Megatron would not sum "
        "the rotated key's gradient over tp",
    ),
    Rule(
        "indexer_context",
        ("cp",),
        lambda r, x: (x.cp == 1) | (r.model.indexer is None),
        "cp={cp} must be 1 with sparse attention, whose way of gathering keys is not modelled",
    ),
    Rule(
        "yarn_context",
        ("cp",),
        _yarn_table_splits,
        "twice cp={cp} must divide YaRN's original positions",
    ),
    Rule(
        "attention_gate",
        ("tp",),
        lambda r, x: (x.tp <= r.model.kv_heads) | _since(r, "0.17", r.model.attention_gate),
        "with gated attention, tp={tp} above the {model.kv_heads} KV heads needs megatron=0.17 "
        "or later",
    ),
    Rule(
        "mamba_groups",
        ("tp",),
        lambda r, x: divides(x.tp, _groups(r, "mamba")),
        "tp={tp} must divide Mamba's {model.mamba.groups} groups",
    ),
    Rule(
        "mamba_context",
        ("tp", "cp"),
        _mamba_context_splits,
        "tp={tp} x cp={cp} must divide Mamba's {model.mamba.heads} heads, and divide its "
        "{model.mamba.groups} groups or be a multiple of them",
    ),
    Rule(
        "delta_heads",
        ("tp", "cp"),
        lambda r, x: divides(x.tp * x.cp, _groups(r, "gated_delta")),
        "tp={tp} x cp={cp} must divide the delta net's {model.gated_delta.key_heads} key heads",
    ),
    Rule(
        "delta_context",
        ("cp",),
        lambda r, x: (x.cp == 1) | _since(r, "0.19", _scans(r, "gated_delta")),
        "cp={cp} with a gated delta net needs megatron=0.19 or later",
    ),
    Rule(
        "delta_sequence_parallel",
        ("tp", "sequence_parallel"),
        lambda r, x: _sums_over_tp(x) | _since(r, "0.21", _scans(r, "gated_delta")),
        "with a gated delta net, tp={tp} needs sequence_parallel=true: Megatron before 0.21 "
        "would not sum the gradient of its norm over tp",
    ),
    Rule(
        "hybrid_even_split",
        ("pp",),
        lambda r, x: (r.model.layers % x.pp == 0) | (not needs_even_split(r)),
        "pp={pp} must divide a hybrid's {model.layers} layers, or needs megatron=0.17 or later",
    ),
    Rule(
        "hybrid_interleaving",
        ("vpp",),
        lambda r, x: (x.vpp == 1) | (not needs_even_split(r)),
        "vpp={vpp} in a hybrid needs megatron=0.17 or later",
    ),
    Rule(
        "hybrid_depth",
        ("pp", "vpp"),
        lambda r, x: (x.pp * x.vpp <= r.model.layers) | (r.model.hybrid_pattern is None),
        "pp={pp} x vpp={vpp} chunks must not exceed a hybrid's {model.layers} layers",
    ),
    Rule(
        "hybrid_recompute",
        ("recompute",),
        lambda r, x: (x.recompute != FULL) | _since(r, "0.18", r.model.hybrid_pattern),
        "recompute=full in a hybrid needs megatron=0.18 or later: earlier releases ignore it",
    ),
    Rule(
        "hybrid_tied_mtp",
        ("pp",),
        lambda r, x: (
            (x.pp == 1) | (not (r.model.mtp_pattern and r.model.mtp_layers and r.model.tied))
        ),
        "pp={pp} must be 1 for a hybrid with tied embeddings and multi-token prediction: "
        "Megatron leaves the last stage's two copies untied",
    ),
    Rule(
        "mtp_hidden",
        ("tp",),
        lambda r, x: (r.model.hidden % x.tp == 0) | (r.model.mtp_layers == 0),
        "with multi-token prediction, tp={tp} must divide hidden={model.hidden}",
    ),
)
