"""Attention with grouped queries: over all keys, over a window, or over an encoder's output."""

from configurator.blocks.ops import (
    DECODER_SEQ,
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


def self_attention(
    model: Model, how: Execution, rows: str, *, causal: bool, window: int = 0
) -> Block:
    scores = _scores(model, rows, rows, causal=causal, window=window)
    projection = _projection("linear_qkv", model, how, scores.query, scores.key, scores.value)
    return _attention(model, how, projection, scores, rope=model.position == "rope")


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
    return Scores(query, key, key, query, causal, window, dropout=model.score_dropout > 0)


def _projection(name: str, model: Model, how: Execution, *parts: Tensor) -> list[Op]:
    """Return the one GEMM that makes all `parts` side by side."""
    rows = parts[0].rows
    output = Tensor(rows, sum(part.width for part in parts), TP)
    linear = Linear(name, hidden_states(model, rows), output, model.qkv_bias, how.fp8)
    return column_parallel(linear)


def _attention(
    model: Model, how: Execution, projections: list[Op], scores: Scores, *, rope: bool
) -> Block:
    hidden = hidden_states(model, scores.query.rows)
    norm_and_rope = [
        Elementwise(
            "qk_norm_and_rope",
            tensor,
            passes=NORM_PASSES * model.qk_norm + ROPE_PASSES * rope,
            parameters=norm_parameters(model, model.head_dim) * model.qk_norm,
            saved=how.value_bytes * model.qk_norm,
        )
        for tensor in (scores.query, scores.key)
    ]
    # The last GEMM shares the output that the scores save, unless it needs it in fp8.
    cast = Elementwise("cast", scores.output, saved=how.fp8)
    linear = Linear("linear_proj", scores.output, hidden, model.attention_out_bias, how.fp8)
    ops = [*projections, *norm_and_rope, scores, cast, *row_parallel(linear)]
    return sublayer("attention", model, how, hidden, ops)
