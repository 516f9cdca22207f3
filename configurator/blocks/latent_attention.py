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
)
from configurator.blocks.sublayer import (
    NORM_PASSES,
    column_parallel,
    hidden_states,
    norm_parameters,
    selective,
    sublayer,
)
from configurator.recipes.schema import Model
from configurator.recipes.sections import Indexer, LatentAttention


def latent_attention(
    model: Model, how: Execution, latent: LatentAttention, *, has_indexer: bool
) -> Block:
    """Return the block as Transformer Engine's spec builds it, with whole down projections."""
    hidden, bias, fp8 = hidden_states(model, SEQ), model.qkv_bias, how.fp8

    def heads(width: int) -> Tensor:
        return Tensor(SEQ, model.heads * width, TP, model.heads)

    def down_and_up(name: str, rank: int, beside: int, output: Tensor) -> list[Op]:
        narrow, normed = Tensor(SEQ, rank + beside, SP), Tensor(SEQ, rank, SP)
        weights, passes = norm_parameters(model, rank) * model.qk_norm, NORM_PASSES * model.qk_norm
        return [
            Linear(f"linear_{name}_down_proj", hidden, narrow, bias, fp8, saved=how.value_bytes),
            Elementwise("norm", normed, passes, weights, how.gemm_input_bytes * model.qk_norm),
            *column_parallel(Linear(f"linear_{name}_up_proj", normed, output, fp8=fp8)),
        ]

    query, value = heads(model.head_dim), heads(latent.value_dim)
    keys_and_values = heads(model.head_dim - latent.rope_dim + latent.value_dim)
    if latent.q_rank:
        ops = down_and_up("q", latent.q_rank, 0, query)
    else:
        ops = column_parallel(Linear("linear_q_proj", hidden, query, fp8=fp8))
    ops += down_and_up("kv", latent.kv_rank, latent.rope_dim, keys_and_values)
    # Every head gets a copy of the one rotated key, so all three tensors are written anew.
    ops += [Collective(ALL_GATHER, Tensor(SEQ, latent.rope_dim, SP))]
    ops += [Elementwise("rope", tensor, ROPE_PASSES) for tensor in (query, query, value)]
    if model.indexer and has_indexer:
        ops += _indexer(model, how, model.indexer, Tensor(SEQ, latent.q_rank, SP))
    # A query sees as many keys as through a window of the indexer's size.
    window = model.indexer.top_k if model.indexer else 0
    ops += [Scores(query, query, value, value, True, window, model.score_dropout > 0)]
    ops += output_projection(model, how, value)
    return sublayer("attention", model, how, hidden, ops, selective("layernorm", model, how))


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
