"""Runs one of Megatron-LM's own entry scripts, unmodified, on a CPU.

torchrun --module -- configurator.train.megatron_lm_on_cpu CHECKOUT/pretrain_gpt.py FLAGS...
"""

import copy
import importlib.util
import sys
import typing
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from configurator.train import (
    cpu_patches,
    megatron_fixes,
    without_transformer_engine,
    without_triton,
)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _as_if_on_one_gpu(function: Callable[..., Any]) -> Callable[..., Any]:
    real_start = torch.distributed.init_process_group

    def start(*args: Any, device_id: Any = None, **kwargs: Any) -> None:
        real_start(*args, **kwargs)  # gloo cannot be bound to a CUDA device

    def run(*args: Any, **kwargs: Any) -> Any:
        with (
            mock.patch.multiple(torch.cuda, device_count=lambda: 1, set_device=_nothing),
            mock.patch.object(torch.distributed, "init_process_group", start),
        ):
            return function(*args, **kwargs)

    return run


def _borrow_indexer() -> None:
    """Let a checkout import the installed release's compiled indexer, which is the same in all."""
    import megatron.core.datasets

    megatron.core.datasets.__path__ += [f"{folder}/core/datasets" for folder in megatron.__path__]


def _patch_start_up() -> None:
    from megatron.core.models.bert import bert_layer_specs
    from megatron.training import arguments, initialize, training

    # pretrain_bert.py imports this name, which exists only with Transformer Engine.
    vars(bert_layer_specs).setdefault("bert_layer_with_transformer_engine_spec", None)
    # From Blackwell on, the validator asks for no CUDA variable.
    arguments.get_device_arch_version = lambda: 10
    training.initialize_megatron = partial(training.initialize_megatron, allow_no_cuda=True)
    # Where they count no GPU, these two make no groups and seed no tracker.
    initialize._initialize_distributed = _as_if_on_one_gpu(initialize._initialize_distributed)
    initialize._set_random_seed = _as_if_on_one_gpu(initialize._set_random_seed)
    # There is no kernel to build or warm up, no GPU memory to report, and nowhere to move a model.
    initialize._compile_dependencies = _nothing
    training.set_jit_fusion_options = training.report_memory = _nothing
    training.warmup_training_kernels = _nothing
    mock.patch.object(torch.nn.Module, "cuda", lambda module, *_, **__: module).start()


def _use_our_local_layers() -> None:
    """Supply the layers that Megatron has only with Transformer Engine, or has wrong without it."""
    from megatron.core.models.gpt import gpt_layer_specs
    from megatron.training import get_args

    from configurator.train import gated_delta, latent_experts, mamba
    from configurator.train.latent_attention import with_whole_down_projections
    from configurator.train.layer_specs import with_torch_attention

    stock_spec = gpt_layer_specs.get_gpt_layer_local_spec

    def local_spec(num_experts: int | None = None, *rest: Any, **options: Any) -> Any:
        spec, args = stock_spec(num_experts, *rest, **options), get_args()
        if args.multi_latent_attention:
            spec = with_whole_down_projections(spec, args, has_experts=bool(num_experts))
        is_stock = not args.multi_latent_attention and args.softmax_type != "learnable"
        return spec if is_stock else with_torch_attention(spec)

    gpt_layer_specs.get_gpt_layer_local_spec = local_spec
    latent_experts.allow()
    mamba.stand_in_for_stock_spec()
    gated_delta.stand_in_for_stock_spec()


def _teach_optimizer_torchs_adam() -> None:
    """Make the distributed optimizer, which expects a fused Adam, work with torch's."""
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    real_state_dict = DistributedOptimizer.state_dict
    real_load = DistributedOptimizer.load_state_dict
    real_set = DistributedOptimizer._set_main_param_and_optimizer_states

    def state_dict(self: Any) -> Any:
        """Create any missing state first: torch waits for the first step, but a load needs it."""
        for parameter in (x for group in self.optimizer.param_groups for x in group["params"]):
            if not self.optimizer.state[parameter]:
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                self.optimizer.state[parameter].update(step=torch.tensor(0.0), **moments)
        return real_state_dict(self)

    def load_state_dict(self: Any, state: Any) -> None:
        """Load, then unshare the step tensor, which AdamW would increment once per parameter."""
        real_load(self, state)
        for own in self.optimizer.state.values():
            own["step"] = copy.deepcopy(own["step"])

    def set_states(self: Any, parameter: Any, tensors: dict[str, Any]) -> None:
        step = self._get_main_param_and_optimizer_states(parameter)["step"]
        with torch.no_grad():
            real_set(self, parameter, {**tensors, "step": step})

    DistributedOptimizer.state_dict = state_dict
    DistributedOptimizer.load_state_dict = load_state_dict
    DistributedOptimizer._set_main_param_and_optimizer_states = set_states


def main() -> None:
    script = Path(sys.argv.pop(1))
    sys.path.insert(0, str(script.parent))  # as Python does for a script
    vars(typing).setdefault("override", lambda method: method)  # new in Python 3.12
    without_triton.apply()
    cpu_patches.apply()
    _borrow_indexer()
    if not hasattr(sys.modules.get("sitecustomize"), "_FIXES"):  # the job does not carry them
        megatron_fixes.install()
    without_transformer_engine.apply()
    if importlib.util.find_spec("apex") is None:
        _teach_optimizer_torchs_adam()
    _use_our_local_layers()
    _patch_start_up()
    # This stays the main module: a save's helper process imports that, and has no patches.
    sys.argv[0] = str(script)
    code = compile(script.read_bytes(), script, "exec")
    exec(code, {"__name__": "__main__", "__file__": str(script)})


if __name__ == "__main__":
    main()
