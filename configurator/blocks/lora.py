"""LoRA (Hu et al., 2021): every weight is frozen, and some GEMMs get a trained adapter."""

from collections.abc import Iterator

from configurator.blocks.ops import (
    ALL_GATHER,
    ETP,
    ETP_ONLY,
    GATHERED,
    ROUTED,
    TP,
    WHOLE,
    Block,
    Collective,
    Elementwise,
    Execution,
    Linear,
    Lookup,
    Op,
)

SUM_PASSES = 5  # the adapter's output is scaled, then added to the GEMM's


def adapted(block: Block, how: Execution) -> Block:
    """Return the block with frozen weights and adapters, or unchanged without LoRA."""
    if not how.lora_rank:
        return block
    return block._replace(ops=tuple(new for op in block.ops for new in _adapted(op, how)))


def _adapted(op: Op, how: Execution) -> Iterator[Op]:
    if isinstance(op, Collective):  # only a weight's gradient needs the gathered input again
        yield op._replace(gathers_again=False)
    elif isinstance(op, Linear | Elementwise | Lookup):
        yield op._replace(trained=False)
    else:
        yield op
    if isinstance(op, Linear) and how.adapts(op.name):
        yield from _adapter(op, how)


def _adapter(op: Linear, how: Execution) -> Iterator[Op]:
    narrow = op.input._replace(width=how.lora_rank, split=WHOLE, heads=1)
    first = Linear(f"{op.name}.lora_a", op.input, narrow, saved=how.value_bytes, module=op.module)
    second = Linear(f"{op.name}.lora_b", narrow, op.output, module=op.module)
    yield from _split(op, first, second, how) if how.splits_adapters else (first, second)
    yield Elementwise("adapter_sum", op.output, SUM_PASSES, module=op.module)


def _split(op: Linear, first: Linear, second: Linear, how: Execution) -> list[Op]:
    """Return an adapter's GEMMs as Bridge's `ParallelLinearAdapter` spreads them over GPUs."""
    if op.input.rows == ROUTED:
        if how.grouped_gemm:  # all experts share one adapter, of which each ep rank has a copy
            return [x._replace(weight_split=ETP_ONLY) for x in (first, second)]
        return [x._replace(weight_split=ETP, experts=op.experts) for x in (first, second)]
    if TP not in (op.input.split, op.output.split):
        return [first, second]
    first, second = (x._replace(weight_split=TP) for x in (first, second))
    ops: list[Op] = [first, Collective(ALL_GATHER, first.output), second]
    if op.output.split == TP:  # it keeps the whole input, where a trained GEMM gathers it again
        ops += [Elementwise("input", op.input._replace(split=GATHERED), saved=how.value_bytes)]
    else:  # each rank has some of the output's columns
        ops += [Collective(ALL_GATHER, op.output)]
    return [x._replace(module=op.module) for x in ops]
