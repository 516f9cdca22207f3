"""What the blocks of a layer share: the norms and the residual sum, and GEMMs split over tp."""

from configurator.blocks.ops import (
    ALL_GATHER,
    REDUCE_SCATTER,
    SP,
    Block,
    Collective,
    Elementwise,
    Execution,
    Linear,
    Op,
    Tensor,
)
from configurator.recipes.schema import Model

NORM_PASSES = 2  # it reads and writes
COPY_PASSES = 2
FP8_CAST_PASSES = 3  # a GEMM's input is measured, then read and written


def hidden_states(model: Model, rows: str) -> Tensor:
    return Tensor(rows, model.hidden, SP)


def norm_parameters(model: Model, width: int) -> int:
    return width * (2 if model.norm == "layernorm" else 1)


def selective(module: str, model: Model, how: Execution) -> str:
    """Return the module, in jobs whose selective recomputation includes it.

    Megatron recomputes the activation only of grouped experts, and we the norms along with it.
    """
    return module if model.experts and how.grouped_gemm else ""


def column_parallel(linear: Linear) -> list[Op]:
    """Return a GEMM that splits its output, after the all-gather of its input."""
    return [Collective(ALL_GATHER, linear.input, linear.fp8, gathers_again=True), linear]


def row_parallel(linear: Linear) -> list[Op]:
    """Return a GEMM whose input is split, and the sum of its output over the ranks."""
    return [linear, Collective(REDUCE_SCATTER, linear.output, linear.fp8)]


def sublayer(
    role: str, model: Model, how: Execution, hidden: Tensor, ops: list[Op], norm_module: str = ""
) -> Block:
    """Return a block of `ops` between a norm and the residual sum.

    Only a norm that is not fused with the next GEMM is a module of its own.
    """
    weights, dropout = norm_parameters(model, model.hidden), model.dropout > 0
    before = [
        Elementwise("norm", hidden, NORM_PASSES, weights, how.value_bytes, norm_module),
        # An fp8 copy takes the place of the norm's output, which saves a byte.
        Elementwise("cast", hidden, FP8_CAST_PASSES * how.fp8, saved=-how.fp8),
    ]
    if model.norm_placement == "output":  # the fp8 copy is then beside the residual sum
        before = [before[1]._replace(saved=how.fp8)]
    if model.norm_placement in ("both", "output"):
        ops = [*ops, Elementwise("second_norm", hidden, NORM_PASSES, weights, how.value_bytes)]
    # It reads twice and writes. The next norm saves the sum, and dropout a mask of one byte.
    residual = Elementwise("residual", hidden, passes=3 + dropout, saved=how.value_bytes + dropout)
    return Block(role, (*before, *ops, residual))
