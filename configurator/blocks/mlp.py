"""The dense feed-forward network."""

from configurator.blocks.ops import TP, Block, Elementwise, Execution, Linear, Op, Tensor, within
from configurator.blocks.sublayer import (
    column_parallel,
    hidden_states,
    row_parallel,
    sublayer,
)
from configurator.recipes.schema import Model


def mlp(model: Model, how: Execution, rows: str) -> Block:
    hidden = hidden_states(model, rows)
    ops = within("mlp", dense_ffn("mlp", model, how, hidden, model.ffn))
    return sublayer("mlp", model, how, hidden, ops)


def dense_ffn(name: str, model: Model, how: Execution, hidden: Tensor, width: int) -> list[Op]:
    """Return an FFN that every token passes, with its traffic over tp."""
    first, activation, second = ffn(name, model, how, hidden, Tensor(hidden.rows, width, TP))
    return [*column_parallel(first), activation, *row_parallel(second)]


def ffn(
    name: str, model: Model, how: Execution, outer: Tensor, inner: Tensor, experts: int = 1
) -> tuple[Linear, Elementwise, Linear]:
    """Return the two GEMMs of an FFN and the activation between them."""
    with_gate = inner._replace(width=inner.width * (1 + model.gated))
    # Unfused, the activation and the gating are separate kernels, with two more tensors between.
    unfused = model.gated and not how.fused_activation
    clamps = model.glu_clamp is not None  # both halves, in kernels of their own
    activation = Elementwise(
        "activation",
        inner,
        passes=2 + model.gated + 6 * unfused + 8 * clamps,
        saved=how.input_bytes(f"{name}.linear_fc2") + 2 * how.value_bytes * (unfused + clamps),
    )
    bias, fp8 = model.ffn_bias, how.fp8
    return (
        Linear(f"{name}.linear_fc1", outer, with_gate, bias, fp8, experts, saved=how.value_bytes),
        activation,
        Linear(f"{name}.linear_fc2", inner, outer, bias, fp8, experts),
    )
