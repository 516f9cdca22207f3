"""What comes before the layers: the embeddings of words, positions and token types."""

from configurator.blocks.ops import (
    REDUCE_SCATTER,
    VOCAB,
    Block,
    Collective,
    Elementwise,
    Lookup,
    Tensor,
)
from configurator.blocks.sublayer import hidden_states
from configurator.recipes.schema import Model


def embedding(model: Model, rows: str) -> Block:
    hidden = hidden_states(model, rows)
    table_rows = model.token_types + model.max_positions * (model.position == "learned")
    stacks = 1 + (model.decoder_layers > 0)
    relative = stacks * model.relative_buckets * model.heads * (model.position == "relative")
    ops = (
        Lookup(Tensor(rows, model.vocab, VOCAB), hidden),
        Collective(REDUCE_SCATTER, hidden),
        Elementwise("positions", hidden, parameters=table_rows * model.hidden + relative),
    )
    return Block("embedding", ops)
