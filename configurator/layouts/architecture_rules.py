"""The rules that latent attention, YaRN, recurrent layers and multi-token prediction add."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from configurator.blocks.ops import Number, Scan
from configurator.blocks.stack import stack_of
from configurator.layouts.columns import FULL, Layouts
from configurator.layouts.rule import Rule, divides
from configurator.recipes.schema import Model, Recipe


class _Limit(NamedTuple):
    """A restriction on some models' layouts, and the Megatron release that lifts it."""

    lifted_in: str
    concerns: Callable[[Model], object]

    def is_lifted(self, recipe: Recipe) -> bool:
        return not self.concerns(recipe.model) or recipe.launch.has_megatron(self.lifted_in)


_GATE_HEADS = _Limit("0.17", lambda m: m.attention_gate)
_HYBRID_SPLIT = _Limit("0.17", lambda m: m.hybrid_pattern)
_HYBRID_RECOMPUTE = _Limit("0.18", lambda m: m.hybrid_pattern)
_DELTA_CONTEXT = _Limit("0.19", lambda m: m.gated_delta)
_DELTA_SUM = _Limit("0.21", lambda m: m.gated_delta)  # it only rules out layouts that never win


def release_with_more_layouts(recipe: Recipe) -> str | None:
    """Return the release that lifts the main limits on the model's layouts, if it is later."""
    limits = _GATE_HEADS, _HYBRID_SPLIT, _HYBRID_RECOMPUTE, _DELTA_CONTEXT
    return max((x.lifted_in for x in limits if not x.is_lifted(recipe)), default=None)


def needs_even_split(recipe: Recipe) -> bool:
    """Return whether Megatron lacks the `|` with which a hybrid's pattern marks its chunks."""
    return not _HYBRID_SPLIT.is_lifted(recipe)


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
    """Return where cp divides YaRN's table of original positions, which Megatron splits."""
    scaling = r.model.rope_scaling
    runs_yarn = r.model.has_extensions or r.launch.has_megatron("0.19")
    if not (scaling and scaling.kind == "yarn" and runs_yarn):
        return True
    return (x.cp == 1) | ((scaling.original_positions or r.model.max_positions) % (2 * x.cp) == 0)


def _sums_over_tp(x: Layouts) -> Any:
    return (x.tp == 1) | (x.sequence_parallel == 1)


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
        lambda r, x: (x.tp <= r.model.kv_heads) | _GATE_HEADS.is_lifted(r),
        "with gated attention, tp={tp} above the {model.kv_heads} KV heads needs "
        f"megatron={_GATE_HEADS.lifted_in} or later",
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
        lambda r, x: (x.cp == 1) | _DELTA_CONTEXT.is_lifted(r),
        f"cp={{cp}} with a gated delta net needs megatron={_DELTA_CONTEXT.lifted_in} or later",
    ),
    Rule(
        "delta_sequence_parallel",
        ("tp", "sequence_parallel"),
        lambda r, x: _sums_over_tp(x) | _DELTA_SUM.is_lifted(r),
        "with a gated delta net, tp={tp} needs sequence_parallel=true: Megatron before "
        f"{_DELTA_SUM.lifted_in} would not sum the gradient of its norm over tp",
    ),
    Rule(
        "hybrid_even_split",
        ("pp",),
        lambda r, x: (r.model.layers % x.pp == 0) | (not needs_even_split(r)),
        "pp={pp} must divide a hybrid's {model.layers} layers, or needs "
        f"megatron={_HYBRID_SPLIT.lifted_in} or later",
    ),
    Rule(
        "hybrid_interleaving",
        ("vpp",),
        lambda r, x: (x.vpp == 1) | (not needs_even_split(r)),
        f"vpp={{vpp}} in a hybrid needs megatron={_HYBRID_SPLIT.lifted_in} or later",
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
        lambda r, x: (x.recompute != FULL) | _HYBRID_RECOMPUTE.is_lifted(r),
        f"recompute=full in a hybrid needs megatron={_HYBRID_RECOMPUTE.lifted_in} or later: "
        "earlier releases ignore it",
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
