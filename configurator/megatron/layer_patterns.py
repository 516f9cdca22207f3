"""Writes and parses Megatron's layer patterns: frequencies, pipeline layouts and hybrids."""

import ast
import itertools
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from configurator.errors import InputError, shown
from configurator.layouts.splits import ChunkLayers, in_order
from configurator.recipes import layers
from configurator.recipes.schema import MAX_LAYERS, Model

Frequency = int | list[int]  # a period, or a 1 or a 0 for each layer
_MAX_LETTERS = 8 * MAX_LAYERS


def frequency_text(frequency: Frequency | None) -> str | None:
    """Return a frequency as the value of a flag: `4`, `[0]*3+[1]*58` or `[0,1]*24`."""
    if not isinstance(frequency, list):
        return None if frequency is None else str(frequency)
    digits = "".join(map(str, frequency))
    period = layers.shortest_pattern(digits)
    times, rest = divmod(len(digits), len(period))
    if times > 1:
        parts = [(period, times), (period[:rest], 1)]
    else:
        parts = [(digit, len(list(run))) for digit, run in itertools.groupby(digits)]
    return "+".join(f"[{','.join(x)}]" + (f"*{n}" if n > 1 else "") for x, n in parts if x)


def frequency_in(text: str) -> Frequency | None:
    """Parse a frequency flag's value as Megatron does, or return None if Megatron cannot."""
    if len(text) > _MAX_LETTERS or not re.fullmatch(r"[,\d\[\]()+*]+", text):
        return None
    try:
        return _evaluated(ast.parse(text, mode="eval").body) if "[" in text else int(text) or None
    except InputError:  # also a ValueError
        raise
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def _evaluated(node: ast.expr) -> Any:
    """Return the value of sums and products of lists, which Megatron gives to `eval`."""
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Add | ast.Mult):
        value = ast.literal_eval(node)
        if any(type(x) is not int for x in (value if isinstance(value, list) else [value])):
            raise TypeError
        return value
    left, right = _evaluated(node.left), _evaluated(node.right)
    combine = operator.add if isinstance(node.op, ast.Add) else operator.mul
    sizes = [len(x) if isinstance(x, list) else x for x in (left, right)]
    if max(*sizes, combine(*sizes)) > _MAX_LETTERS:
        raise InputError(f"A pattern of layers is beyond the limit of {MAX_LAYERS} layers.")
    return combine(left, right)


def _marks(frequency: Frequency, depth: int, *, period_starts: bool = False) -> list[bool]:
    """Return a frequency as one bool per layer.

    A period marks all of its layers but the last, or with `period_starts` only the first.
    """
    if isinstance(frequency, list):
        return [bool(mark) for mark in frequency]
    return [n % frequency == 0 if period_starts else (n + 1) % frequency > 0 for n in range(depth)]


def expert_frequency(model: Model) -> Frequency | None:
    """Return `moe_layer_freq`, unless every layer has experts or a hybrid's pattern places them."""
    marks = [int(kind.ffn == layers.EXPERTS) for kind in layers.layer_kinds(model)]
    return marks if model.experts and not model.hybrid_pattern and not all(marks) else None


def expert_fields(frequency: Frequency, depth: int) -> dict[str, Any]:
    return layers.ffn_fields(_marks(frequency, depth, period_starts=True))


def limited_frequency(model: Model) -> Frequency | None:
    """Return which layers have the window or the gated delta net, unless all have."""
    if not model.attention_pattern:
        return model.full_attention_every
    return [int(kind.mixer != layers.ATTENTION) for kind in layers.layer_kinds(model)]


def limited_fields(frequency: Frequency, depth: int) -> dict[str, Any]:
    """Return the fields for `window_attn_skip_freq` or `linear_attention_freq`."""
    if isinstance(frequency, int):
        return {"full_attention_every": frequency}
    return layers.attention_fields([not mark for mark in _marks(frequency, depth)])


def no_rope_frequency(model: Model) -> Frequency | None:
    marks = [int(not kind.rope) for kind in layers.layer_kinds(model)]
    return marks if model.rope_pattern and any(marks) else None


def no_rope_fields(frequency: Frequency, depth: int) -> dict[str, Any]:
    marks = _marks(frequency, depth)
    has_rope = marks if isinstance(frequency, int) else [not mark for mark in marks]
    return {"rope_pattern": layers.rope_pattern(has_rope)}


def layout_string(
    chunk_layers: ChunkLayers, mtp_layers: int = 0, mtp_before_loss: bool = False
) -> str:
    """Return `pipeline_model_parallel_layout`, such as `Et*7|t*8|t*8|t*6mL`."""
    chunks = [f"t*{count}" if count > 1 else "t" * count for count in in_order(chunk_layers)]
    chunks[-2 if mtp_before_loss else -1] += "m" * mtp_layers
    return "E" + "|".join(chunks) + "L"


def _expanded_layout(text: str) -> str:
    text = text.replace(",", "")
    for pattern in (r"\(([^()]+)\)\*(\d{1,4})", r"(.)\*(\d{1,4})"):
        added = sum(len(part) * int(times) for part, times in re.findall(pattern, text))
        if len(text) + added > _MAX_LETTERS:
            raise InputError(
                f"--pipeline-model-parallel-layout is beyond the limit of {MAX_LAYERS} layers."
            )
        text = re.sub(pattern, lambda match: match[1] * int(match[2]), text)
    return text


def chunks_in(text: str) -> list[int] | None:
    """Return the layers of each chunk of a layout string, or None if it is of another form."""
    text = _expanded_layout(text)
    is_known = re.fullmatch(r"E[t|]*(m+\|?)?L", text)
    return [chunk.count("t") for chunk in text.split("|")] if is_known else None


def mtp_in(text: str) -> tuple[int, bool]:
    """Return the `mtp_layers` and `mtp_before_loss` of a layout string that `chunks_in` reads."""
    text = _expanded_layout(text)
    return text.count("m"), "m|" in text


def hybrid_string(model: Model, chunk_layers: ChunkLayers) -> str | None:
    """Return `hybrid_layer_pattern`: `|` ends a chunk, and `/` starts a prediction layer."""
    if not model.hybrid_pattern:
        return None
    letters = layers.repeated(model.hybrid_pattern, model.layers)
    return with_chunk_marks(letters, chunk_layers) + f"/{model.mtp_pattern}" * model.mtp_layers


def with_chunk_marks(letters: str, chunk_layers: ChunkLayers) -> str:
    rest = iter(letters)
    return "|".join("".join(itertools.islice(rest, count)) for count in in_order(chunk_layers))


class HybridString(NamedTuple):
    fields: dict[str, Any]  # of a `Model`
    chunks: Sequence[int]  # as of `chunks_in`; there is one where the string has no `|`


def hybrid_in(text: str) -> HybridString:
    """Parse a hybrid's pattern. `Model` refuses the letters that are not modelled."""
    main, *predictions = text.split("/")
    if len(set(predictions)) > 1:
        raise InputError(f"The prediction layers of {shown(text)} must all be alike.")
    letters = main.replace("|", "")
    fields: dict[str, Any] = {"layers": len(letters), "hybrid_pattern": letters}
    if any(predictions):
        fields |= {"mtp_layers": len(predictions), "mtp_pattern": predictions[0]}
    return HybridString(fields, [len(chunk) for chunk in main.split("|")])
