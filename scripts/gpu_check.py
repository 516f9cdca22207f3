"""Measure one card, and compare with what the cost model says about it. Needs torch.

    python scripts/gpu_check.py h100

For GPT layers of several sizes it measures the matrix products, fused attention, and the
activations that a layer keeps: Transformer Engine's layer if that is installed, else one in plain
torch. Exits with 1 if any is further from the model than its tolerance.
"""

import argparse
import importlib.util
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from configurator.cost.calibration import shipped_calibration
from configurator.cost.constants import constants_for
from configurator.cost.job import job_of
from configurator.cost.layer_bytes import bytes_by_kind
from configurator.cost.layer_time import Timer
from configurator.cost.shard import Shard
from configurator.layouts.columns import Layouts
from configurator.recipes import gpt3
from configurator.recipes.schema import Layout

HEAD_DIM = 128
# The constants come from whole jobs, whose kernels share power and bandwidth with their traffic.
TIME_TOLERANCE = 0.35
MEMORY_TOLERANCE = 0.05


class Case(NamedTuple):
    hidden: int
    seq: int
    mbs: int


class Figures(NamedTuple):
    matmul_seconds: float
    attention_seconds: float
    activation_bytes: float


CASES = (Case(1024, 2048, 1), Case(2048, 2048, 4), Case(4096, 4096, 1), Case(8192, 8192, 1))


class PlainLayer(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.before_attention = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, 3 * hidden))
        self.after_attention = nn.Linear(hidden, hidden)
        self.ffn = nn.Sequential(
            nn.LayerNorm(hidden),
            nn.Linear(hidden, 4 * hidden),
            nn.GELU(),
            nn.Linear(4 * hidden, hidden),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # [batch, seq, hidden]
        qkv = self.before_attention(x).unflatten(-1, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(*qkv, is_causal=True)
        x = x + self.after_attention(heads.transpose(1, 2).flatten(2))
        return x + self.ffn(x)


def predicted(case: Case, gpu: str) -> Figures:
    base = gpt3.pretrain_recipe(gpu=gpu, num_gpus_per_node=1)
    heads = case.hidden // HEAD_DIM
    shape = {"hidden": case.hidden, "heads": heads, "kv_heads": heads, "ffn": 4 * case.hidden}
    model = replace(base.model, max_positions=case.seq, dropout=0, **shape)
    # Plain torch keeps its gradients in 16 bits.
    training = replace(base.training, seq=case.seq, grad_precision="bf16")
    recipe = replace(base, model=model, training=training)
    job = job_of(recipe)
    constants = constants_for(shipped_calibration().constants, job)
    shard = Shard(job, Layouts.of([Layout(mbs=case.mbs)]))
    seconds = Timer(shard, constants).layers(job.stack.counts)[0].items
    saved = bytes_by_kind(shard)[0].saved
    return Figures(seconds["matmul"].both[0], seconds["attention"].both[0], saved[0])


def sustained_seconds(forward: Callable[[], list[torch.Tensor]], budget_seconds: float) -> float:
    """Forward and backward. The first half of the time is not counted: clocks have to settle."""
    gradients = [torch.randn_like(output) for output in forward()]
    for _ in range(2):
        start, rounds = time.perf_counter(), 0
        while not rounds or time.perf_counter() - start < budget_seconds / 2:
            for _ in range(5):
                torch.autograd.backward(forward(), gradients)
            if gradients[0].is_cuda:
                torch.cuda.synchronize()
            rounds += 5
    return (time.perf_counter() - start) / rounds


def saved_bytes(layer: nn.Module, x: torch.Tensor) -> int:
    """Each storage that autograd keeps for the backward pass, once, without the weights."""
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = layer(x)
    weights = {parameter.untyped_storage().data_ptr() for parameter in layer.parameters()}
    output.sum().backward()
    return sum(size for address, size in storages.items() if address not in weights)


def real_layer(hidden: int, device: str) -> nn.Module:
    if device == "cpu" or importlib.util.find_spec("transformer_engine") is None:
        return PlainLayer(hidden).to(device, torch.bfloat16)
    from transformer_engine.pytorch import TransformerLayer

    return TransformerLayer(
        hidden,
        4 * hidden,
        hidden // HEAD_DIM,
        hidden_dropout=0,
        attention_dropout=0,
        params_dtype=torch.bfloat16,
        attn_input_format="bshd",
    )


def measured(case: Case, device: str, budget_seconds: float) -> Figures:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, device=device, dtype=torch.bfloat16, requires_grad=True)

    hidden, tokens = case.hidden, case.mbs * case.seq
    shapes = [(3 * hidden, hidden), (hidden, hidden), (4 * hidden, hidden), (hidden, 4 * hidden)]
    operands = [(random(tokens, inputs), random(outputs, inputs)) for outputs, inputs in shapes]
    qkv = [random(case.mbs, hidden // HEAD_DIM, case.seq, HEAD_DIM) for _ in range(3)]

    def fresh(*activations: torch.Tensor) -> list[torch.Tensor]:
        """Without a gradient to add to, as inside a model."""
        return [tensor.detach().requires_grad_() for tensor in activations]

    def products() -> list[torch.Tensor]:
        return [functional.linear(*fresh(x), weight) for x, weight in operands]

    def attention() -> list[torch.Tensor]:
        return [functional.scaled_dot_product_attention(*fresh(*qkv), is_causal=True)]

    return Figures(
        sustained_seconds(products, budget_seconds),
        sustained_seconds(attention, budget_seconds),
        saved_bytes(real_layer(hidden, device), random(case.mbs, case.seq, hidden)),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu", help="the card's name in configure --help; it needs bf16")
    gpu = parser.parse_args().gpu
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU, so there is nothing to measure.")
    print(f"{torch.cuda.get_device_name()} against the model of {gpu}")
    all_close = True
    tolerances = (TIME_TOLERANCE, TIME_TOLERANCE, MEMORY_TOLERANCE)
    for case in CASES:
        figures = (measured(case, "cuda", 4), predicted(case, gpu), tolerances)
        for name, real, model, tolerance in zip(Figures._fields, *figures, strict=True):
            close = abs(model / real - 1) <= tolerance
            all_close &= close
            print(
                f"{case} {name:18}{real:10.3g}{model:10.3g}{model / real - 1:+7.0%}",
                "!" * (not close),
            )
    return 0 if all_close else 1


if __name__ == "__main__":
    sys.exit(main())
