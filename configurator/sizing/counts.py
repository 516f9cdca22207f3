"""Exact parameter and FLOP counts of a model, from the ops of its blocks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from configurator.blocks.lora_targets import with_adapters
from configurator.blocks.ops import (
    DECODER_SEQ,
    ETP,
    ETP_ONLY,
    ROUTED,
    TP,
    VOCAB,
    Elementwise,
    Execution,
    Linear,
    Lookup,
    Number,
    Op,
    Scan,
    Scores,
    Tensor,
)
from configurator.blocks.stack import Stack, stack_of
from configurator.recipes.kernels import kernels_of
from configurator.recipes.schema import Model, Recipe, Training

VOCAB_MULTIPLE = 128  # Megatron pads the vocabulary to a multiple of this times tp
_SHARED_HOW = {TP: "over_tp", ETP: "over_ep_and_etp", ETP_ONLY: "over_etp"}  # by `weight_split`


class Weights(NamedTuple):
    """Numbers of parameters, by how a layout shares them among GPUs."""

    whole: Number = 0
    over_tp: Number = 0
    over_ep: Number = 0
    over_ep_and_etp: Number = 0
    per_word: Number = 0  # for each entry of the vocabulary
    buffers: Number = 0  # parameters only to transformers
    over_etp: Number = 0  # which all experts share


def weights_of(ops: Sequence[Op]) -> Weights:
    """Return the parameters of these ops. A tied output layer has no weight of its own."""
    found = dict.fromkeys(Weights._fields, 0)
    for op in ops:
        if isinstance(op, Elementwise):
            found["whole"] += op.parameters
            found["over_tp"] += op.split_parameters
            found["buffers"] += op.buffers
        elif isinstance(op, Lookup):
            found["per_word"] += op.output.width * (1 - op.tied)
        elif isinstance(op, Linear) and op.output.split == VOCAB:
            found["per_word"] += op.input.width * (1 - op.tied) + op.bias
        elif isinstance(op, Linear):
            # The weight is split if either side is, and the bias only with the output.
            outputs = op.experts * op.output.width
            shared_how = _SHARED_HOW.get(op.weight_split) or _shared_how(op.input, op.output)
            found[shared_how] += outputs * op.input.width
            found[_shared_how(op.output)] += outputs * op.bias
    return Weights(**found)


def _shared_how(*sides: Tensor) -> str:
    splits = [side.split for side in sides]
    if sides[0].rows == ROUTED:
        return "over_ep_and_etp" if ETP in splits else "over_ep"
    return "over_tp" if TP in splits else "whole"


def _summed(stack: Stack, amount: Callable[[Sequence[Op]], Any], *, with_mtp: bool = False) -> Any:
    """Return the sum of `amount` over the layers and both ends."""
    kinds = zip(stack.counts, stack.kinds, strict=True)
    in_layers = (n * amount(kind.ops) for n, kind in kinds if with_mtp or not kind.is_mtp)
    return sum(in_layers) + amount(stack.first.ops + stack.last.ops)


def _count(ops: Sequence[Op], vocab: int) -> int:
    weights = weights_of(ops)
    return int(sum(weights._replace(per_word=weights.per_word * vocab)))


def parameters(model: Model) -> int:
    """Return the number of parameters, as transformers counts them.

    The vocabulary is unpadded, tied weights count once, and multi-token prediction is left out.
    """
    return int(_summed(stack_of(model), lambda ops: _count(ops, model.vocab)))


def mtp_parameters(model: Model) -> int:
    """Return the number of parameters in the layers of multi-token prediction."""
    layer = stack_of(model).kinds[-1]
    return int(_count(layer.ops, model.vocab) * model.mtp_layers // layer.uses)


def trained_linears(ops: Sequence[Op]) -> list[Linear]:
    return [op for op in ops if isinstance(op, Linear) and op.trained]


def adapter_parameters(recipe: Recipe) -> int:
    """Return the number of parameters that LoRA trains, with those in multi-token prediction."""
    how = Execution(grouped_gemm=kernels_of(recipe).grouped_gemm is not False)
    stack = stack_of(recipe.model, with_adapters(how, recipe.model, recipe.training))
    kinds = zip(stack.counts, stack.kinds, strict=True)
    return sum(n * _count(trained_linears(kind.ops), 0) // kind.uses for n, kind in kinds)


def non_embedding_parameters(model: Model) -> int:
    """Return the number of parameters outside the embeddings and the output layer.

    Scaling laws count these. Tables of positions are embeddings too, and every expert counts.
    """
    stack = stack_of(model)
    return parameters(model) - _count([*stack.first.ops, stack.output_layer], model.vocab)


def active_parameters(model: Model) -> int:
    """Return the number of parameters that one token uses."""

    def idle(ops: Sequence[Op]) -> Any:
        linears = (op for op in ops if isinstance(op, Linear) and op.input.rows == ROUTED)
        return sum(weights_of([op._replace(experts=op.experts - op.input.top_k) for op in linears]))

    return parameters(model) - int(_summed(stack_of(model), idle))


def attended_keys(op: Scores, keys: Number) -> Number:
    """Return how many of a sequence's keys a query sees, averaged over the positions."""
    window: Number = np.where(op.window, np.minimum(op.window, keys), keys)
    causal = np.where(op.chunked, window / 2, window * (1 - window / (2 * keys)))
    return np.where(op.causal, causal, keys)


def _flops(ops: Sequence[Op], training: Training) -> float:
    """Return the FLOPs of these ops for one sequence."""

    def rows(tensor: Tensor) -> Any:
        return tensor.top_k * (training.decoder_seq if tensor.rows == DECODER_SEQ else training.seq)

    multiply_adds = 0.0
    for op in ops:
        if isinstance(op, Linear):
            share = 1 if op.trained else 2 / 3  # a frozen weight has no GEMM for its gradient
            multiply_adds += share * rows(op.input) * op.input.width * op.output.width
        elif isinstance(op, Scores):
            keys = float(attended_keys(op, rows(op.key)))
            multiply_adds += rows(op.query) * keys * (op.query.width + op.output.width)
        elif isinstance(op, Scan):
            multiply_adds += rows(op.input) * op.multiply_adds
    # Two FLOPs a multiply-add; the backward pass does twice the forward's work.
    return 6 * multiply_adds


def _trained_stack(model: Model, training: Training) -> Stack:
    if not training.lora_rank:
        return stack_of(model)
    return stack_of(model, with_adapters(Execution(), model, training))


def flops_per_sequence(model: Model, training: Training) -> float:
    """Return the FLOPs of the forward and backward GEMMs, without masked attention scores."""
    stack = _trained_stack(model, training)
    return float(_summed(stack, lambda ops: _flops(ops, training), with_mtp=True))


def step_seconds_at_peak(recipe: Recipe) -> float:
    """Return how long a step's FLOPs take at the cluster's peak rate for the recipe's precision."""
    training, cluster = recipe.training, recipe.cluster
    flops = training.gbs * flops_per_sequence(recipe.model, training)
    return flops / (cluster.gpus * (cluster.gpu.tflops(training.precision) or 0) * 1e12)


def padded(vocab: Any, tp: Any) -> Any:
    """Return the vocabulary as Megatron pads it; for numbers or columns."""
    multiple = VOCAB_MULTIPLE * tp
    return -(-vocab // multiple) * multiple


@functools.lru_cache(maxsize=64)
def loss_in_layers(model: Model, training: Training) -> float:
    """Return the FLOPs of the output layer, in layers."""
    output = (1 + model.mtp_layers) * _flops(
        [_trained_stack(model, training).output_layer], training
    )
    layers = model.layers + model.mtp_layers
    return output * layers / (flops_per_sequence(model, training) - output)
