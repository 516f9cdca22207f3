"""Latent attention (DeepSeek-V2), and the indexer that makes it sparse (DeepSeek-V3.2)."""

from configurator.blocks.attention import ROPE_PASSES, output_projection
from configurator.blocks.ops import (
    ALL_GATHER,
    SEQ,
    SP,
    TP,
    WHOLE,
    Block,
    Collective,
    Elementwise,
    Execution,
    Linear,
    Op,
    Scores,
    Tensor,
    offloaded_as,
    within,
)
from configurator.blocks.sublayer import (
    NORM_PASSES,
    column_parallel,
    hidden_states,
    norm_parameters,
    sublayer,
)
from configurator.recipes.schema import Model
from configurator.recipes.sections import Indexer, LatentAttention

_INDEX_BYTES = 4
_UP = "mla_up_proj"  # from the latents to the rotated queries, keys and values


def latent_attention(
    model: Model, how: Execution, latent: LatentAttention, *, has_indexer: bool
) -> Block:
    """Return the block as Transformer Engine's spec builds it, with whole down projections."""
    hidden, bias, fp8 = hidden_states(model, SEQ), model.qkv_bias, how.fp8

    def down_and_up(name: str, rank: int, beside: int, output: Tensor) -> list[Op]:
        narrow, normed = Tensor(SEQ, rank + beside, SP), Tensor(SEQ, rank, SP)
        weights, passes = norm_parameters(model, rank) * model.qk_norm, NORM_PASSES * model.qk_norm
        up = Linear(f"linear_{name}_up_proj", normed, output, fp8=fp8)
        norm = Elementwise(
            "norm", normed, passes, weights, how.input_bytes(up.name) * model.qk_norm
        )
        return [
            Linear(f"linear_{name}_down_proj", hidden, narrow, bias, fp8, saved=how.value_bytes),
            *within(_UP, [norm, *column_parallel(up)]),
        ]

    query, value = _heads(model, model.head_dim), _heads(model, latent.value_dim)
    keys_and_values = _heads(model, model.head_dim - latent.rope_dim + latent.value_dim)
    if latent.q_rank:
        ops = down_and_up("q", latent.q_rank, 0, query)
    else:
        ops = within(_UP, column_parallel(Linear("linear_q_proj", hidden, query, fp8=fp8)))
    ops += down_and_up("kv", latent.kv_rank, latent.rope_dim, keys_and_values)
    ops = offloaded_as(
        "qkv_linear", [*ops, Collective(ALL_GATHER, Tensor(SEQ, latent.rope_dim, SP))]
    )
    if model.indexer:
        if has_indexer:
            ops += _indexer(model, how, model.indexer, Tensor(SEQ, latent.q_rank, SP))
        ops += _sparse_scores(model, how, latent, model.indexer.top_k)
    else:
        # Every head gets a copy of the one rotated key, so all three tensors are written anew.
        ops += [Elementwise("rope", x, ROPE_PASSES, module=_UP) for x in (query, query, value)]
        ops += [
            Scores(query, query, value, value, True, 0, model.score_dropout > 0, input_module=_UP)
        ]
    ops += output_projection(model, how, value)
    return sublayer("attention", model, how, hidden, ops, own_norm="attn_norm")


def _heads(model: Model, head_dim: int) -> Tensor:
    return Tensor(SEQ, model.heads * head_dim, TP, model.heads)


def _sparse_scores(model: Model, how: Execution, latent: LatentAttention, top_k: int) -> list[Op]:
    """Return attention over the `top_k` chosen keys, costed as a window of that size.

    It attends to the latent itself: the up projection is applied to the queries and the output.
    """
    key, nothing = Tensor(SEQ, latent.kv_rank + latent.rope_dim, WHOLE), Tensor(SEQ, 0, WHOLE)
    query, output = _heads(model, key.width), _heads(model, latent.kv_rank)
    return [
        Elementwise("rope", _heads(model, model.head_dim), ROPE_PASSES, saved=how.value_bytes),
        Elementwise("chosen_keys", Tensor(SEQ, top_k, WHOLE), saved=_INDEX_BYTES),
        Scores(query, key, nothing, output, causal=True, window=top_k, dropout=False),
        Elementwise("values", _heads(model, latent.value_dim), saved=how.value_bytes),
    ]


def _indexer(model: Model, how: Execution, indexer: Indexer, query_latent: Tensor) -> list[Op]:
    """Return the ops that score all keys. Every tp rank runs them whole."""
    hidden, nothing = hidden_states(model, SEQ), Tensor(SEQ, 0, WHOLE)
    query = Tensor(SEQ, indexer.heads * indexer.head_dim, WHOLE, indexer.heads)
    key = Tensor(SEQ, indexer.head_dim, WHOLE)
    return [
        Linear("indexer.linear_wq_b", query_latent, query),
        Linear("indexer.linear_wk", hidden, key, saved=how.value_bytes),
        Elementwise("norm", key, NORM_PASSES, parameters=2 * indexer.head_dim),  # a LayerNorm
        Linear("indexer.linear_weights_proj", hidden, Tensor(SEQ, indexer.heads, WHOLE)),
        Elementwise("rope", query, ROPE_PASSES),
        Scores(query, key, nothing, nothing, causal=True, window=0, dropout=False),
    ]
