"""Muon's memory and time on the most loaded GPU.

Under ZeRO 1 the replicas take whole tensors in turn, by size. So the fullest has the mean share,
and what the largest tensor has beyond its own mean share.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from configurator.blocks.ops import ETP, FP32_BYTES, ROUTED, TP, Linear, Number
from configurator.blocks.stack import Layer
from configurator.cost.constants import Constants
from configurator.cost.kernel_time import gemm_flops_per_second, local_experts
from configurator.cost.network import Group
from configurator.cost.shard import Shard
from configurator.cost.stages import Stages, largest_present, summed
from configurator.recipes.muon import NEWTON_SCHULZ_STEPS, STACKED_PROJECTION

# For each value of the whole matrix, in fp32: the direction, the iterations' result, and that
# scaled in two steps.
_WORKSPACE_BYTES = 4 * FP32_BYTES
_OfMatrix = Callable[[Linear], Number]


def _matrices(kind: Layer) -> list[Linear]:
    linears = (op for op in kind.ops if isinstance(op, Linear))
    return [op for op in linears if op.name != STACKED_PROJECTION and np.any(op.trained)]


def _whole_values(op: Linear) -> Number:
    return op.trained * op.input.width * op.output.width


def _parts(shard: Shard, op: Linear) -> Number:
    """Return the number of GPUs that the matrix is split among."""
    splits = op.input.split, op.output.split
    return shard.layouts.etp if ETP in splits else shard.layouts.tp if TP in splits else 1


def _sharers(shard: Shard, op: Linear) -> Number:
    """Return the number of replicas among which one keeps the matrix's state."""
    replicas = shard.expert_replicas if op.input.rows == ROUTED else shard.replicas
    return np.where(shard.layouts.zero > 0, replicas, 1)


def _mean_share(shard: Shard, stages: Stages, amount: _OfMatrix) -> Number:
    """Return an amount summed over each stage's matrices, for the mean of its replicas."""

    def of_layer(kind: Layer) -> Number:
        ops = _matrices(kind)
        counts = (local_experts(shard, op.experts) if op.input.rows == ROUTED else 1 for op in ops)
        each = (n * amount(op) / _sharers(shard, op) for n, op in zip(counts, ops, strict=True))
        return sum(each) / kind.uses

    return summed(stages.layers, [of_layer(kind) for kind in shard.job.stack.kinds])


def _largest(shard: Shard, stages: Stages, amount: _OfMatrix) -> Number:
    def of_layer(amounts: Sequence[Number]) -> Number:
        return functools.reduce(np.maximum, amounts, 0)

    kinds = shard.job.stack.kinds
    return largest_present(stages, [of_layer([*map(amount, _matrices(x))]) for x in kinds])


def _excess(shard: Shard, stages: Stages, amount: _OfMatrix, *, of_experts: bool) -> Number:
    """Return what the fullest replica has beyond the mean. Experts are shared out on their own."""

    def beyond_mean(op: Linear) -> Number:
        is_counted = (op.input.rows == ROUTED) == of_experts
        return is_counted * amount(op) * (1 - 1 / _sharers(shard, op))

    return _largest(shard, stages, beyond_mean)


def matrix_parameters(shard: Shard, stages: Stages) -> Number:
    """Return the mean replica's share of the parameters that have one moment, and not two."""
    return _mean_share(shard, stages, lambda op: _whole_values(op) / _parts(shard, op))


def uneven_bytes(shard: Shard, stages: Stages, adam_bytes: Number, muon_bytes: Number) -> Number:
    """Return the fullest replica's state beyond the mean, given the bytes for each parameter."""
    stack, x = shard.job.stack, shard.layouts
    of_matrices = [
        muon_bytes
        * _excess(shard, stages, lambda op: _whole_values(op) / _parts(shard, op), of_experts=n)
        for n in (False, True)
    ]
    has_words = stages.is_first | stages.is_last | (stack.has_mtp & (stages.layers[-1] > 0))
    # Megatron deals back and forth, so of two replicas one can get the two largest tensors.
    has_both = (shard.replicas == 2) & (x.pp == 1) & np.logical_not(stack.output_layer.tied)
    words = has_words * (1 + has_both) * shard.trained.word_parameters
    of_words = (x.zero > 0) * adam_bytes * words * (1 - 1 / shard.replicas)
    return np.maximum(of_matrices[0], of_words) + of_matrices[1]


def workspace_bytes(shard: Shard, stages: Stages, held: Number) -> Number:
    """Return the temporary bytes of a Muon step, on a GPU with `held` parameters."""
    # Megatron gathers the new weights into a second copy of them, beside a copy of its own share.
    gathers = (shard.layouts.zero > 0) & (shard.replicas > 1)
    gathering = gathers * shard.job.value_bytes * held * (1 + 1 / shard.replicas)
    return np.maximum(_WORKSPACE_BYTES * _largest(shard, stages, _whole_values), gathering)


def orthogonalizing_seconds(shard: Shard, stages: Stages, c: Constants) -> Number:
    """Return the time of the slowest GPU. Each tp rank gathers a matrix and iterates on it."""
    flops_per_second = gemm_flops_per_second(shard.job, c)

    @functools.cache
    def group(split: str) -> Group:
        return Group(shard, c, shard.layouts.etp if split == ETP else shard.layouts.tp, 1)

    def seconds(op: Linear) -> Number:
        widths = op.input.width, op.output.width
        short, long = np.minimum(*widths), np.maximum(*widths)
        # X times its transpose, the square of that, and their sum times X.
        iteration = short * short * (4.0 * long + 2 * short) / flops_per_second
        # A small matrix waits for the host, which launches these three as it does an expert's.
        total = NEWTON_SCHULZ_STEPS * np.maximum(iteration, c.expert_launch_seconds)
        for split in {op.input.split, op.output.split} & {TP, ETP}:
            total = total + group(split).gather_seconds(FP32_BYTES * _whole_values(op))
        return op.trained * total

    uneven = sum(_excess(shard, stages, seconds, of_experts=x) for x in (False, True))
    return (_mean_share(shard, stages, seconds) + uneven).max(axis=0)
