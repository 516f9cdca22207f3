"""Attention with grouped queries: over all keys, over a window, or over an encoder's output."""

from configurator.blocks.ops import (
    DECODER_SEQ,
    FP32_BYTES,
    KV_HEADS,
    SEQ,
    TP,
    Block,
    Elementwise,
    Execution,
    Linear,
    Op,
    Scores,
    Tensor,
    offloaded_as,
)
from configurator.blocks.sublayer import (
    NORM_PASSES,
    column_parallel,
    hidden_states,
    norm_parameters,
    row_parallel,
    sublayer,
)
from configurator.recipes.schema import Model

ROPE_PASSES = 2  # it reads and writes
GATE_PASSES = 3  # it reads twice and writes


def self_attention(
    model: Model, how: Execution, rows: str, *, causal: bool, rope: bool, window: int = 0
) -> Block:
    scores = _scores(model, rows, rows, causal=causal, window=window)
    gates = [scores.output] if model.attention_gate else []
    parts = scores.query, *gates, scores.key, scores.value
    return _attention(model, how, _projection("linear_qkv", model, how, *parts), scores, rope=rope)


def cross_attention(model: Model, how: Execution) -> Block:
    scores = _scores(model, DECODER_SEQ, SEQ, causal=False, window=0)
    projections = [
        *_projection("linear_q", model, how, scores.query),
        *_projection("linear_kv", model, how, scores.key, scores.value),
    ]
    return _attention(model, how, projections, scores, rope=False)


def _scores(model: Model, query_rows: str, key_rows: str, *, causal: bool, window: int) -> Scores:
    query = Tensor(query_rows, model.heads * model.head_dim, TP, model.heads)
    key = Tensor(key_rows, model.kv_heads * model.head_dim, KV_HEADS, model.kv_heads)
    dropout, chunked = model.score_dropout > 0, model.chunked_window
    return Scores(query, key, key, query, causal, window, dropout, chunked)


def _projection(name: str, model: Model, how: Execution, *parts: Tensor) -> list[Op]:
    """Return the one GEMM that makes all `parts` side by side."""
    rows = parts[0].rows
    output = Tensor(rows, sum(part.width for part in parts), TP)
    linear = Linear(name, hidden_states(model, rows), output, model.qkv_bias, how.fp8)
    return column_parallel(linear)


def _attention(
    model: Model, how: Execution, projections: list[Op], scores: Scores, *, rope: bool
) -> Block:
    norm_and_rope = [_norm_and_rope(model, how, x, rope=rope) for x in (scores.query, scores.key)]
    if not (rope or model.qk_norm) and model.kv_heads < model.heads:
        # Queries are copied out of the projection, all of which the keys and values keep alive.
        norm_and_rope[0] = Elementwise("copy", scores.query, saved=how.value_bytes)
    ops = offloaded_as("qkv_linear", [*projections, *norm_and_rope])
    ops += [scores, *output_projection(model, how, scores.output)]
    return sublayer("attention", model, how, hidden_states(model, scores.query.rows), ops)


def _norm_and_rope(model: Model, how: Execution, tensor: Tensor, *, rope: bool) -> Elementwise:
    kind = model.qk_norm_kind if model.qk_norm else None
    has_norm = rope if kind == "l2" else model.qk_norm
    # The norm over a whole projection is not fused: it keeps an fp32 copy and the normed values.
    saved = how.value_bytes + FP32_BYTES * (kind == "whole")
    return Elementwise(
        "qk_norm_and_rope",
        tensor,
        passes=NORM_PASSES * has_norm + ROPE_PASSES * rope,
        parameters=norm_parameters(model, model.head_dim) * (kind == "head"),
        split_parameters=norm_parameters(model, tensor.width) * (kind == "whole"),
        saved=saved * has_norm,
    )


def output_projection(model: Model, how: Execution, heads: Tensor) -> list[Op]:
    """Return the ops from the heads' output back to the hidden states."""
    sinks = heads.heads * model.attention_sinks
    # The last GEMM shares the output that the scores save, unless it needs it quantized.
    kept = how.input_bytes("linear_proj")
    before = Elementwise(
        "cast", heads, saved=kept % how.value_bytes, split_parameters=sinks, offload="attn_proj"
    )
    if model.attention_gate:  # the gate stays, and so does the gated output
        before = before._replace(name="gate", passes=GATE_PASSES, saved=how.value_bytes + kept)
    hidden = hidden_states(model, heads.rows)
    linear = Linear("linear_proj", heads, hidden, model.attention_out_bias, how.fp8)
    return [before, *row_parallel(linear)]
