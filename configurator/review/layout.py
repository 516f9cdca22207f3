"""The layout that Megatron's flags ask for, with its rules for splitting a pipeline."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from configurator.errors import shown
from configurator.fields import checked_as
from configurator.layouts.rules import data_parallel
from configurator.layouts.splits import ChunkLayers, Split
from configurator.megatron import layer_patterns, pairs
from configurator.megatron.muon_settings import SHARDED_MUON
from configurator.megatron.releases import at_least
from configurator.megatron.settings import LAYOUT
from configurator.recipes.limits import Degree
from configurator.recipes.schema import MAX_LAYERS, Layout
from configurator.review.flags import Flags, Unmodelled
from configurator.review.hybrids import MTP_LAYERS, pattern_flag
from configurator.review.settings import read_config

_FLAG_OF_KEY = {setting.source: str(setting.flag_name) for setting in LAYOUT}
AXIS_FLAGS = {x: _FLAG_OF_KEY[f"layout.{x}"] for x in ("tp", "pp", "cp", "ep", "etp", "mbs")}
CHUNKS_A_RANK = "--num-virtual-stages-per-pipeline-rank"
LAYERS_A_CHUNK = "--num-layers-per-virtual-pipeline-stage"
LAYOUT_STRING = "--pipeline-model-parallel-layout"
UNEVEN = ("--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers")
AS_LAYERS = ("--account-for-embedding-in-pipeline-split", "--account-for-loss-in-pipeline-split")
SPLIT_FLAGS = (CHUNKS_A_RANK, LAYERS_A_CHUNK, LAYOUT_STRING, *UNEVEN, *AS_LAYERS)


class _NoSplit(Exception):
    """Megatron cannot share the layers out like this."""


def degree(flags: Flags, axis: str) -> int | None:
    number = flags.count(AXIS_FLAGS[axis], f"layout.{axis}")
    return number and int(checked_as(AXIS_FLAGS[axis], number, Degree))


def _by_rank(chunks: Sequence[int], flag: str, layers: int, pp: int) -> ChunkLayers:
    if len(chunks) % pp:
        raise _NoSplit(f"pp={pp} must divide the {len(chunks)} stages of {flag}")
    if sum(chunks) != layers:
        raise _NoSplit(f"{flag} has {sum(chunks)} layers, and the model has {layers}")
    return tuple(tuple(chunks[rank::pp]) for rank in range(pp))


def _from_string(flags: Flags, text: str, layers: int, mtp_layers: int, pp: int) -> Split:
    chunks = layer_patterns.chunks_in(text)
    if chunks is None and re.search(r"m[\d*]*\|\|+L$", text.replace(",", "")):
        raise Unmodelled.of({"empty stages between prediction layers and loss": LAYOUT_STRING})
    if chunks is None:
        raise _NoSplit(
            f"{LAYOUT_STRING} {shown(text)} must be E, then t and |, then any m in one stage, "
            "then L"
        )
    by_rank = _by_rank(chunks, LAYOUT_STRING, layers, pp)
    listed, before_loss = layer_patterns.mtp_in(text)
    if listed != mtp_layers and "model.mtp_layers" not in flags.keys:
        raise _NoSplit(f"{LAYOUT_STRING} has {listed} m, and {MTP_LAYERS} is {mtp_layers}")
    if before_loss and pp == 1:
        raise _NoSplit(f"{LAYOUT_STRING} must have m in the last virtual stage of a rank")
    if before_loss and mtp_layers and pp == 2:
        raise Unmodelled.of({"prediction layers on the first rank": LAYOUT_STRING})
    return Split(by_rank, before_loss and mtp_layers > 0)


def _uneven_stages(first: int | None, last: int | None, layers: int, pp: int) -> list[int]:
    ends = [n for n in (first, last) if n]
    left, middle = layers - sum(ends), pp - len(ends)
    named = " and ".join(f"{x} {n}" for x, n in zip(UNEVEN, (first, last), strict=True) if n)
    if left < 0:
        raise _NoSplit(f"with {named}, the stages have more than the model's {layers} layers")
    if pp < (fewest := len(ends) + (left > 0)):
        verb = "need" if len(ends) > 1 else "needs"
        raise _NoSplit(f"{named} {verb} a pipeline of at least {fewest} stages, not pp={pp}")
    if middle and (not left or left % middle):
        raise _NoSplit(
            f"with {named}, the other {left} layers cannot be shared equally by the other "
            f"{middle} stages"
        )
    return [n for n in (first, *[left // max(middle, 1)] * middle, last) if n]


def _from_counts(flags: Flags, layers: int, pp: int) -> ChunkLayers:
    vpp, chunk = flags.count(CHUNKS_A_RANK), flags.count(LAYERS_A_CHUNK)
    first, last = map(flags.count, UNEVEN)
    embedding, loss = map(flags.switch, AS_LAYERS)
    given = [flag for flag in SPLIT_FLAGS if flag in flags]
    is_uneven = bool(first or last)
    if (vpp and chunk) or (is_uneven and (chunk or embedding or loss)):
        raise _NoSplit(f"{' and '.join(given)} cannot go together")
    if pp > layers + 2:
        raise _NoSplit("")  # the rule on the pipeline's depth says it
    slots = layers + embedding + loss
    if not is_uneven and slots % pp:
        counted = " (with the embedding or the loss)" * (slots > layers)
        raise _NoSplit(f"pp={pp} must divide the {slots} layers{counted}")
    stages = _uneven_stages(first, last, layers, pp) if is_uneven else [slots // pp] * pp
    for stage in stages:
        if stage % (chunk or vpp or 1):
            named = f"{LAYERS_A_CHUNK} {chunk}" if chunk else f"{CHUNKS_A_RANK} {vpp}"
            raise _NoSplit(f"{named} must divide the {stage} layers of a stage")
    vpp = stages[0] // chunk if chunk else vpp or 1
    chunks = [[stage // vpp] * vpp for stage in stages]
    chunks[0][0] -= embedding
    chunks[-1][-1] -= loss
    return tuple(map(tuple, chunks))


def _split(flags: Flags, model: Mapping[str, Any], stages: Sequence[int], pp: int) -> Split:
    flags.taken.update(SPLIT_FLAGS)
    layers, given = min(model["layers"], MAX_LAYERS), [x for x in SPLIT_FLAGS if x in flags]
    # Megatron-LM 0.16 takes some of these with a hybrid, and then builds other layers than asked.
    if stages and (others := [x for x in given if len(stages) > 1 or x not in UNEVEN]):
        where = " that has | in its pattern" if others[0] in UNEVEN else ""
        raise _NoSplit(f"a hybrid{where} cannot go with {' and '.join(others)}")
    if len(stages) > 1:
        by_rank = _by_rank(stages, flag := str(pattern_flag(flags.given)), layers, pp)
        if 0 in stages:
            raise Unmodelled.of({"a stage without layers in a hybrid": flag})
        return Split(by_rank)
    if not (text := flags.value(LAYOUT_STRING)):
        return Split(_from_counts(flags, layers, pp))
    if len(given) > 1:
        raise _NoSplit(f"{' and '.join(given)} cannot go together")
    return _from_string(flags, text, layers, model["mtp_layers"], pp)


def _zero(flags: Flags) -> int:
    zero = pairs.zero_of(read_config(flags, pairs.ZERO_FIELDS))
    zero = max(zero, int(flags.peek("--optimizer") == SHARDED_MUON))
    if flags.switch("--use-torch-fsdp2"):
        flags.notes.append("Torch's FSDP2 is treated as Megatron's own FSDP, zero=3.")
        return 3
    return zero


def _recompute(flags: Flags, chunks: ChunkLayers, *, is_hybrid: bool) -> tuple[str, int | None]:
    method, count = flags.value("--recompute-method"), flags.count("--recompute-num-layers", low=0)
    granularity = flags.value("--recompute-granularity")
    granularity = "selective" if flags.switch("--recompute-activations") else granularity
    mode, layers = pairs.recompute_of(granularity, method, count)
    sizes = {size for rank in chunks for size in rank}
    if mode == "selective":
        surplus = [x for x in ("--recompute-method", "--recompute-num-layers") if x in flags]
        text = f"selective recomputation takes no {' or '.join(surplus)}"
        flags.require(not surplus, text, dict.fromkeys(surplus))
    if mode != "full":
        return mode, None
    if (method, count) == ("block", 0):
        flags.notes.append("With --recompute-num-layers 0, no layer is recomputed.")
        return "none", None
    above_zero = " above 0" if count == 0 else ""
    flags.require(
        method and count,
        "--recompute-granularity full needs --recompute-method and --recompute-num-layers"
        + above_zero,
        {
            "--recompute-method": (method or "uniform",),
            "--recompute-num-layers": (f"{count or 1}",),
        },
    )
    if is_hybrid and not at_least(flags.release, "0.18"):
        flags.warnings.append("Before Megatron-LM 0.18, a hybrid ignores full recomputation.")
        return "none", None
    if method == "uniform" and count and count > 1:
        flags.require(
            not any(size % count for size in sizes),
            f"--recompute-num-layers {count} must divide the layers of each chunk",
            {"--recompute-num-layers": ("1",)},
        )
        flags.notes.append(f"Layers are taken to be recomputed one by one, not {count} at a time.")
    return mode, layers


def gpus_of_one_replica(layout: Layout) -> int:
    """Return the fewest GPUs that the layout runs on. It also runs on their multiples."""
    return layout.pp * math.lcm(layout.tp * layout.cp, layout.ep * layout.etp)


def read_layout(
    flags: Flags, model: Mapping[str, Any], hybrid_stages: Sequence[int], gpus: int
) -> tuple[Layout, str | None]:
    """Return the layout, and why the layers cannot be split as asked if `chunk_layers` is None.

    `hybrid_stages` has the layers between each two | of a hybrid, and is empty for other models.
    """
    tp, pp, cp, ep = (degree(flags, axis) or 1 for axis in ("tp", "pp", "cp", "ep"))
    etp, mbs = degree(flags, "etp"), flags.required(AXIS_FLAGS["mbs"], "layout.mbs")
    chunks: ChunkLayers = ()
    no_split, mtp_before_loss = None, False
    try:
        chunks, mtp_before_loss = _split(flags, model, hybrid_stages, pp)
    except _NoSplit as error:
        no_split = str(error)
    recompute, recompute_layers = _recompute(flags, chunks, is_hybrid=bool(hybrid_stages))
    layout = Layout(
        tp=tp,
        pp=pp,
        vpp=len(chunks[0]) if chunks else 1,
        cp=cp,
        ep=ep,
        etp=(etp or tp) if model["experts"] else 1,
        mbs=mbs,
        zero=_zero(flags),
        sequence_parallel=flags.switch("--sequence-parallel") and tp > 1,  # as Megatron has it
        recompute=recompute,
        recompute_layers=recompute_layers,
        chunk_layers=chunks if chunks and pp > 1 else None,
        mtp_before_loss=mtp_before_loss,
    )
    return replace(layout, dp=data_parallel(gpus, layout)), no_split
