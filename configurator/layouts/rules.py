"""Every rule that a layout must meet for Megatron to start, each once and with its reason.

What a degree has to divide is read from the ops of the model's blocks.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from configurator.blocks.ops import ETP, ROUTED, TP, Block, Execution, Linear, Scores
from configurator.blocks.stack import stack_of
from configurator.layouts.architecture_rules import (
    ARCHITECTURE_RULES,
    may_have_mtp_before_loss,
    needs_even_split,
)
from configurator.layouts.columns import ALL_LAYERS, FULL, NONE, Column, Layouts
from configurator.layouts.feature_rules import FEATURE_RULES
from configurator.layouts.packing_rules import PACKING_RULES
from configurator.layouts.rule import Rule as Rule
from configurator.layouts.rule import data_parallel as data_parallel
from configurator.layouts.rule import divides
from configurator.layouts.software import TP_OVERLAP_SIZES, planned_software
from configurator.layouts.splits import is_even
from configurator.recipes.kernels import MXFP8_BLOCK, MXFP8_TILE, kernels_of
from configurator.recipes.schema import Recipe

_FP8_MULTIPLE = 16  # cuBLAS takes rows of whole 16 bytes


def _microbatches(r: Recipe, x: Layouts) -> Column:
    """Return the micro-batches per step; under a batch schedule, their common divisor."""
    return np.asarray(r.training.batch_divisor // (x.mbs * data_parallel(r.cluster.gpus, x)))


def _blocks(r: Recipe, role: str) -> list[Block]:
    return [block for block in stack_of(r.model).layer_blocks if block.role == role]


def _scores(r: Recipe) -> list[Scores]:
    """Return the attention whose heads tp splits."""
    scores = (op for block in stack_of(r.model).layer_blocks for op in block.scores)
    return [op for op in scores if op.query.split == TP]


def _input_widths(r: Recipe, role: str, split: str) -> list[int]:
    return [width for block in _blocks(r, role) for width in block.input_widths(split)]


def _expert_gemms(r: Recipe) -> list[Linear]:
    return [
        op for block in _blocks(r, "experts") for op in block.linears if op.input.rows == ROUTED
    ]


def _kv_heads_split(r: Recipe, x: Layouts) -> Any:
    heads = [op.key.heads for op in _scores(r)]
    return np.all([(count % x.tp == 0) | (x.tp % count == 0) for count in heads], axis=0)


def _projections_split(r: Recipe, x: Layouts) -> Any:
    outputs = (op.output for block in _blocks(r, "attention") for op in block.linears)
    return divides(x.tp, (output.width for output in outputs if output.split == TP))


def _sequence_splits(r: Recipe, x: Layouts) -> Any:
    splits = (r.training.seq % (x.cp * x.tp) == 0) & ((r.training.decoder_seq or 0) % x.tp == 0)
    return (x.sequence_parallel == 0) | splits


def _heads_exchange(r: Recipe, x: Layouts) -> Any:
    splits = divides(x.tp * x.cp, (op.key.heads for op in _scores(r)))
    return (x.cp == 1) | splits | (not planned_software(r).cp_all_to_all)


def _quantized_multiple(r: Recipe) -> int:
    if r.training.precision == "fp4":
        return 2 * _FP8_MULTIPLE
    return MXFP8_BLOCK if kernels_of(r).fp8_recipe == "mxfp8" else _FP8_MULTIPLE


def _fp8_widths_align(r: Recipe, x: Layouts) -> Any:
    if not r.training.is_quantized:
        return True
    blocks = stack_of(r.model, Execution(fp8=True)).layer_blocks
    sides = {t for block in blocks for op in block.linears if op.fp8 for t in (op.input, op.output)}
    aligned, parts, multiple = True, {TP: x.tp, ETP: x.etp}, _quantized_multiple(r)
    for side in sides:
        aligned = aligned & (side.width % (parts.get(side.split, 1) * multiple) == 0)
    return aligned


def _fp8_tokens_align(r: Recipe, x: Layouts) -> Any:
    if not r.training.is_quantized:
        return True
    unit = x.cp * np.where(x.sequence_parallel, x.tp, 1) * _quantized_multiple(r)
    shortest = np.gcd(r.training.seq, r.training.decoder_seq or 0)
    return shortest * x.mbs % unit == 0


def _mxfp8_tiles_align(r: Recipe, x: Layouts) -> Any:
    """Transformer Engine's buffers for tp overlap take MXFP8 only in whole tiles."""
    if not (r.training.is_quantized and (k := kernels_of(r)).fp8_recipe == "mxfp8"):
        return True
    overlaps = np.isin(x.tp, TP_OVERLAP_SIZES) & (x.sequence_parallel > 0) & bool(k.tp_overlap)
    return ~overlaps | (r.training.seq * x.mbs % (x.cp * x.tp * MXFP8_TILE) == 0)


_GRID = ("tp", "pp", "cp")

RULES = (
    Rule(
        "heads",
        ("tp",),
        lambda r, x: divides(x.tp, (op.query.heads for op in _scores(r))),
        "tp={tp} must divide the {model.heads} attention heads",
    ),
    Rule(
        "kv_heads",
        ("tp",),
        _kv_heads_split,
        "tp={tp} must divide the {model.kv_heads} KV heads, or be a multiple of them",
    ),
    Rule(
        "qkv_width",
        ("tp",),
        _projections_split,
        "tp={tp} must divide the width of the QKV projection",
    ),
    Rule(
        "ffn",
        ("tp",),
        lambda r, x: divides(x.tp, _input_widths(r, "mlp", TP)),
        "tp={tp} must divide the FFN width {model.ffn}",
    ),
    Rule(
        "shared_expert_ffn",
        ("tp",),
        lambda r, x: divides(x.tp, _input_widths(r, "experts", TP)),
        "tp={tp} must divide the shared expert's width {model.shared_expert_ffn}",
    ),
    Rule(
        "padded_vocab",
        ("tp",),
        lambda r, x: (r.model.padded_vocab or 0) % x.tp == 0,
        "tp={tp} must divide the recipe's padded vocabulary {model.padded_vocab}",
    ),
    Rule(
        "pipeline_architecture",
        ("pp",),
        lambda r, x: (x.pp == 1) | (r.model.architecture != "encoder_decoder"),
        "pp={pp} must be 1: Megatron cannot pipeline an encoder-decoder",
    ),
    Rule(
        "pipeline_depth",
        ("pp",),
        lambda r, x: x.pp <= r.model.layers,
        "pp={pp} must not exceed the {model.layers} layers",
    ),
    Rule(
        "context_architecture",
        ("cp",),
        lambda r, x: (x.cp == 1) | (r.model.architecture == "decoder"),
        "cp={cp} must be 1: Megatron splits sequences only for decoder-only models",
    ),
    Rule(
        "context_kernel",
        ("cp",),
        lambda r, x: (x.cp == 1) | planned_software(r).fused_attention | r.cluster.gpu.is_cpu,
        "cp={cp} needs fused attention, which this precision, GPU or head size lacks, or "
        "kernels.attention turns off",
    ),
    Rule(
        "context_length",
        ("cp",),
        lambda r, x: (x.cp == 1) | (r.training.seq % (2 * x.cp) == 0),
        "twice cp={cp} must divide seq={training.seq}",
    ),
    Rule(
        "context_window",
        ("tp", "cp"),
        _heads_exchange,
        "with a sliding window, sinks or kernels.context_exchange=all_to_all, tp={tp} x cp={cp} "
        "must divide the {model.kv_heads} KV heads",
    ),
    Rule(
        "gpus",
        _GRID,
        lambda r, x: r.cluster.gpus % (x.tp * x.pp * x.cp) == 0,
        "tp={tp} x pp={pp} x cp={cp} must divide gpus={gpus}",
    ),
    Rule(
        "dense_experts",
        ("ep", "etp"),
        lambda r, x: (r.model.experts > 0) | ((x.ep == 1) & (x.etp == 1)),
        "ep={ep} and etp={etp} must be 1: the model is dense, without experts",
    ),
    Rule(
        "experts",
        ("ep",),
        lambda r, x: divides(x.ep, (op.experts for op in _expert_gemms(r))),
        "ep={ep} must divide the {model.experts} experts",
    ),
    Rule(
        "expert_ffn",
        ("etp",),
        lambda r, x: divides(x.etp, _input_widths(r, "experts", ETP)),
        "etp={etp} must divide the experts' FFN width {model.active_ffn}",
    ),
    Rule(
        "expert_bias",
        ("etp",),
        lambda r, x: (x.etp == 1) | (not any(op.bias for op in _expert_gemms(r))),
        "etp={etp} must be 1 for experts with biases",
    ),
    # Megatron starts, but it keeps experts apart from dense weights only if ep > 1.
    Rule(
        "expert_replicas",
        ("tp", "ep", "etp"),
        lambda r, x: (r.model.experts == 0) | (x.ep > 1) | (x.etp == x.tp),
        "with ep=1, etp={etp} must equal tp={tp}: Megatron would sum the experts' gradients "
        "over the wrong GPUs",
    ),
    Rule(
        "expert_gpus",
        ("pp", "ep", "etp"),
        lambda r, x: r.cluster.gpus % (x.pp * x.ep * x.etp) == 0,
        "ep={ep} x etp={etp} x pp={pp} must divide gpus={gpus}",
    ),
    Rule(
        "batch",
        (*_GRID, "mbs"),
        lambda r, x: r.training.batch_divisor % (x.mbs * data_parallel(r.cluster.gpus, x)) == 0,
        "{training.batch_in_words} must be a multiple of mbs={mbs} x dp={dp}",
    ),
    Rule(
        "cuda_graphs_batch",
        ("cuda_graphs",),
        lambda r, x: (x.cuda_graphs == 0) | (not r.training.batch_grows),
        "cuda_graphs=true cannot go with batch_schedule: Megatron captures the graphs once, for "
        "the micro-batches of the first step",
    ),
    Rule(
        "sequence_parallel_tp",
        ("tp", "sequence_parallel"),
        lambda r, x: (x.sequence_parallel == 0) | (x.tp > 1),
        "sequence_parallel=true needs tp above 1",
    ),
    Rule(
        "sequence_parallel_length",
        ("tp", "cp", "sequence_parallel"),
        _sequence_splits,
        "with sequence parallelism, tp={tp} x cp={cp} must divide each sequence "
        "(seq={training.seq})",
    ),
    Rule(
        "sequence_parallel_experts",
        ("tp", "sequence_parallel"),
        lambda r, x: (r.model.experts == 0) | (x.tp == 1) | (x.sequence_parallel == 1),
        "with experts, tp={tp} needs sequence_parallel=true",
    ),
    Rule(
        "fp8_widths",
        ("tp", "etp"),
        _fp8_widths_align,
        "{training.precision} needs every matrix width on a GPU to be a multiple of 16 (32 with "
        "fp8_recipe=mxfp8 or fp4), and tp={tp} etp={etp} leaves one that is not",
    ),
    Rule(
        "fp8_tokens",
        ("tp", "cp", "mbs", "sequence_parallel"),
        _fp8_tokens_align,
        "{training.precision} needs a multiple of 16 tokens on a GPU (32 with fp8_recipe=mxfp8 or "
        "fp4), which mbs={mbs} tp={tp} cp={cp} does not give",
    ),
    Rule(
        "mxfp8_overlap",
        ("tp", "cp", "mbs", "sequence_parallel"),
        _mxfp8_tiles_align,
        "fp8_recipe=mxfp8 with kernels.tp_overlap needs a multiple of 128 tokens on a GPU, which "
        "mbs={mbs} tp={tp} cp={cp} does not give",
    ),
    Rule(
        "interleaving_pipeline",
        ("pp", "vpp"),
        lambda r, x: (x.vpp == 1) | (x.pp > 1),
        "vpp={vpp} needs pp above 1",
    ),
    Rule(
        "interleaving_depth",
        ("pp", "vpp"),
        lambda r, x: (
            (x.vpp == 1) | (x.pp * x.vpp <= r.model.layers + 2 + may_have_mtp_before_loss(r, x.pp))
        ),
        "pp={pp} x vpp={vpp} chunks must not exceed the {model.layers} layers, the embedding "
        "and the loss",
    ),
    Rule(
        "interleaving_batch",
        (*_GRID, "mbs", "vpp"),
        lambda r, x: (x.vpp == 1) | (_microbatches(r, x) % x.pp == 0),
        "with vpp={vpp}, {training.batch_in_words} must be a multiple of mbs={mbs} x dp={dp} x "
        "pp={pp}",
    ),
    Rule(
        "fsdp_pipeline",
        ("pp", "zero"),
        lambda r, x: (x.zero < 2) | (x.pp == 1),
        "zero={zero} needs pp=1: Megatron does not test its FSDP in a pipeline",
    ),
    Rule(
        "recompute_relative",
        ("recompute",),
        lambda r, x: (x.recompute == NONE) | (r.model.position != "relative"),
        "recompute={recompute} must be none: Megatron cannot recompute with relative positions",
    ),
    Rule(
        "recompute_layers",
        ("recompute", "recompute_layers"),
        lambda r, x: (x.recompute_layers == ALL_LAYERS) | (x.recompute == FULL),
        "recompute_layers={recompute_layers} needs recompute=full, not {recompute}",
    ),
    *ARCHITECTURE_RULES,
    *FEATURE_RULES,
    *PACKING_RULES,
)


def broken_rules(recipe: Recipe, rules: Sequence[Rule]) -> list[str]:
    """Return why the recipe's own layout is illegal; nothing if it is legal."""
    layouts = Layouts.of([recipe.layout])
    broken = [rule for rule in rules if not rule.check(recipe, layouts)[0]]
    if any(rule.name == "gpus" for rule in broken):  # then there is no dp to judge by
        return [rule.explain(recipe, layouts) for rule in broken if "{dp}" not in rule.reason]
    reasons = [rule.explain(recipe, layouts) for rule in broken]
    dp = data_parallel(recipe.cluster.gpus, recipe.layout)
    if recipe.layout.dp != dp:
        reasons.append(f"dp={recipe.layout.dp} must be {dp}, which is gpus / (tp x pp x cp)")
    return reasons or _broken_split(recipe)


def _broken_split(recipe: Recipe) -> list[str]:
    layout, chunks = recipe.layout, recipe.layout.chunk_layers
    if layout.pp == 1:
        return (
            _broken_mtp_place(recipe) if chunks is None else ["chunk_layers must be null with pp=1"]
        )
    if chunks is None or [len(rank) for rank in chunks] != [layout.vpp] * layout.pp:
        return [f"chunk_layers must list pp={layout.pp} ranks of vpp={layout.vpp} chunks each"]
    in_order = [layers for rank in chunks for layers in rank]
    if sum(in_order) != recipe.model.layers:
        return [f"chunk_layers adds up to {sum(in_order)}, not the {recipe.model.layers} layers"]
    if layout.mtp_before_loss:
        in_order[-1 - layout.vpp] += 1
    if 0 in in_order[1:-1]:
        return ["only the first and the last chunk of chunk_layers may be empty"]
    if recipe.model.hybrid_pattern and 0 in in_order:
        return ["no chunk of chunk_layers may be empty in a hybrid"]
    if needs_even_split(recipe) and not is_even(chunks):
        return ["an uneven chunk_layers in a hybrid needs megatron=0.17 or later"]
    return _broken_mtp_place(recipe)


def _broken_mtp_place(recipe: Recipe) -> list[str]:
    layout = recipe.layout
    if not layout.mtp_before_loss:
        return []
    if not may_have_mtp_before_loss(recipe, layout.pp):
        return ["mtp_before_loss=true needs model.mtp_layers and pp above 2, and no hybrid"]
    if recipe.chunk_layers[-1][-1]:
        return ["mtp_before_loss=true needs the last chunk of chunk_layers to be 0"]
    return []
