"""A probe that starts a validated job's model from its weights, by Bridge's own loader."""

import contextlib
import functools
import importlib
import sys
from unittest import mock

import torch
from megatron.bridge.training.checkpointing import load_checkpoint
from megatron.bridge.training.state import GlobalState
from megatron.core.dist_checkpointing import ShardedTensor

from configurator.train import feature_fixes, megatron_fixes
from tests.support.real_bridge.built_models import built_chunks
from tests.support.real_bridge.engine_layers import TEColumnParallelGroupedLinear, TELinear

_IN_FP32 = {
    "params_dtype": torch.float32,
    "bf16": False,
    "dsa_indexer_weights_proj_output_dtype": "fp32",
}


@functools.cache
def _install_fixes():
    feature_fixes.install(megatron_fixes, importlib.import_module("init_fixes"))


def _sharded_experts(layer, prefix="", sharded_offsets=(), metadata=None):
    """As megatron-core's TEGroupedLinear stores them: stacked under one key."""
    axis, experts = len(sharded_offsets), len(layer.weight)
    return {
        f"{prefix}weight{number}": ShardedTensor.from_rank_offsets(
            f"{prefix}weight",
            getattr(layer, f"weight{number}"),
            *sharded_offsets,
            (axis, number, experts),
            prepend_axis_num=axis + 1,
        )
        for number in range(experts)
    }


def _as_in_transformer_engine(model):
    """Give Transformer Engine's names to views of the stack that the stand-in computes with."""
    for layer in model.modules():
        if isinstance(layer, TEColumnParallelGroupedLinear):
            stack = layer._parameters.pop("weight").data
            layer.weight = stack
            for number, weight in enumerate(stack):
                layer.register_parameter(f"weight{number}", torch.nn.Parameter(weight))
            layer.sharded_state_dict = functools.partial(_sharded_experts, layer)
        elif type(layer) is TELinear:
            layer.parallel_mode = "duplicated"


@contextlib.contextmanager
def _on_gloo():
    """Checkpoints are loaded with collectives, to which the fake backend gives no answer."""
    start = torch.distributed.init_process_group

    def start_gloo(*_, **__):
        start("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())

    with mock.patch.object(torch.distributed, "init_process_group", start_gloo):
        yield


def first_loss(config, request):
    """Return the loss on `tokens`. A weight that was not loaded makes it NaN."""
    with mock.patch.object(sys, "path", [f"{request['env']['JOB_DIR']}/megatron_fixes", *sys.path]):
        _install_fixes()
    state, tokens = GlobalState(), torch.tensor([request["tokens"]])
    state._cfg = config  # the setter would install signal handlers
    with torch.no_grad(), _on_gloo(), built_chunks(config.model, 1, 0, **_IN_FP32) as (model,):
        _as_in_transformer_engine(model)
        for weight in model.parameters():
            weight.fill_(torch.nan)
        load_checkpoint(state, [model], None, None)
        positions = torch.arange(tokens.shape[1] - 1)[None]
        model.config.cross_entropy_loss_fusion = False
        return model.eval()(tokens[:, :-1], positions, None, labels=tokens[:, 1:]).mean().item()
