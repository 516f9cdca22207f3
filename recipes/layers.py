"""Converts between a `Model`'s pattern fields and the kind of each decoder layer."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from configurator.recipes.model import Model

ATTENTION, WINDOW, GATED_DELTA, MAMBA = "attention", "window", "gated_delta", "mamba"
DENSE, EXPERTS = "dense", "experts"


class LayerKind(NamedTuple):
    mixer: str | None  # what mixes the tokens. A layer of a hybrid has either this or an FFN.
    ffn: str | None
    rope: bool = False
    has_indexer: bool = False


def repeated(pattern: str, layers: int) -> str:
    """Repeat or cut `pattern` to one letter per layer."""
    return "".join(itertools.islice(itertools.cycle(pattern), layers))


@functools.lru_cache(maxsize=1024)
def layer_kinds(model: Model) -> tuple[LayerKind, ...]:
    """Return the kind of each layer, without those of multi-token prediction."""
    layers = model.layers
    if model.hybrid_pattern:
        return _hybrid_kinds(model, repeated(model.hybrid_pattern, layers))
    limited = GATED_DELTA if model.gated_delta else WINDOW if model.sliding_window else ATTENTION
    every = model.full_attention_every
    mixers = model.attention_pattern or ("L" * (every - 1) + "F" if every else "L")
    ffns = repeated(model.ffn_pattern or ("E" if model.experts else "D"), layers)
    ropes = model.rope_pattern or ("R" if model.position == "rope" else "N")
    indexers = (model.indexer.pattern or "F") if model.indexer else "S"
    letters = zip(ffns, *(repeated(x, layers) for x in (mixers, ropes, indexers)), strict=True)
    return tuple(
        LayerKind(
            mixer=ATTENTION if mixer == "F" else limited,
            ffn=EXPERTS if ffn == "E" and index >= model.dense_layers else DENSE,
            rope=rope == "R",
            has_indexer=indexer == "F",
        )
        for index, (ffn, mixer, rope, indexer) in enumerate(letters)
    )


def mtp_kinds(model: Model) -> tuple[LayerKind, ...]:
    """Return what one prediction layer is made of: as a rule, a copy of the last layer."""
    if not model.mtp_layers:
        return ()
    return _hybrid_kinds(model, model.mtp_pattern) if model.mtp_pattern else layer_kinds(model)[-1:]


def _hybrid_kinds(model: Model, pattern: str) -> tuple[LayerKind, ...]:
    kinds = {
        "M": LayerKind(MAMBA, None),
        "*": LayerKind(ATTENTION, None, rope=model.position == "rope"),
        "-": LayerKind(None, DENSE),
        "E": LayerKind(None, EXPERTS),
    }
    return tuple(kinds[letter] for letter in pattern)


def shortest_pattern(letters: str) -> str:
    """Return the shortest pattern that repeats to give `letters`, or `letters` if none does."""
    lengths = range(1, len(letters) // 2 + 1)
    starts = (letters[:n] for n in lengths)
    return next((x for x in starts if repeated(x, len(letters)) == letters), letters)


def attention_fields(is_full: Sequence[bool]) -> dict[str, Any]:
    """Return the `Model` fields that place full attention as `is_full` says (not all True)."""
    letters = "".join("F" if full else "L" for full in is_full)
    every = letters.find("F") + 1
    if not every or letters == repeated(letters[:every], len(letters)):
        return {"full_attention_every": every or None}
    return {"attention_pattern": shortest_pattern(letters)}


def ffn_fields(has_experts: Sequence[bool]) -> dict[str, Any]:
    """Return the `Model` fields that place experts as `has_experts` says."""
    letters = "".join("E" if experts else "D" for experts in has_experts)
    if "D" not in letters.lstrip("D"):
        return {"dense_layers": letters.count("D")}
    return {"ffn_pattern": shortest_pattern(letters)}


def rope_pattern(has_rope: Sequence[bool]) -> str | None:
    """Return the pattern that gives RoPE to these layers, or None if that is all of them."""
    return None if all(has_rope) else shortest_pattern("".join("R" if x else "N" for x in has_rope))


def indexer_letters(first: int, period: int, layers: int) -> str:
    """Return an indexer pattern: F for the `first` layers, and then one F in every `period`."""
    return "".join("S" if max(n - first, 0) % period else "F" for n in range(1, layers + 1))
