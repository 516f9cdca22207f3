"""The extra ops of a multi-token prediction layer (DeepSeek-V3)."""

from configurator.blocks.ops import (
    ALL_GATHER,
    REDUCE_SCATTER,
    SEQ,
    SP,
    TP,
    VOCAB,
    Block,
    Collective,
    Elementwise,
    Execution,
    Linear,
    Lookup,
    Tensor,
)
from configurator.blocks.sublayer import (
    COPY_PASSES,
    NORM_PASSES,
    column_parallel,
    hidden_states,
    norm_parameters,
)
from configurator.recipes.schema import Model

MTP = "mtp"


def mtp_join(model: Model, how: Execution) -> Block:
    """Return the ops that join the next token's embedding to the hidden states, and a last norm."""
    hidden, both = hidden_states(model, SEQ), Tensor(SEQ, 2 * model.hidden, SP)
    norm = Elementwise(
        "norm", hidden, NORM_PASSES, norm_parameters(model, model.hidden), how.value_bytes
    )
    ops = (
        Lookup(Tensor(SEQ, model.vocab, VOCAB), hidden, tied=True),
        Collective(REDUCE_SCATTER, hidden),
        norm,  # of the embedding
        norm,  # of the hidden states
        Elementwise("concatenate", both, COPY_PASSES, saved=how.input_bytes("eh_proj")),
        *column_parallel(Linear("eh_proj", both, Tensor(SEQ, model.hidden, TP), fp8=how.fp8)),
        Collective(ALL_GATHER, hidden),
        norm,
    )
    return Block(MTP, ops)
