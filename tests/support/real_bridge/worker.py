"""Put command lines through Megatron-Bridge's override processing and validation.

    python -m tests.support.real_bridge.worker MEGATRON BRIDGE [RUNNER_FOLDER] < requests.json

client.py writes the requests and describes the replies.
"""

import argparse
import contextlib
import dataclasses
import importlib
import json
import os
import pkgutil
import signal
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from tests.support.real_bridge.stand_ins import load_bridge, on_gpu


def config_from_runner(argv):
    """Return the configuration that a checkout's run_recipe.py would train with."""
    runner = importlib.import_module("run_recipe")
    with mock.patch.multiple(runner, run_config=mock.DEFAULT, load_forward_step=mock.DEFAULT):
        runner.main(argv)
        return runner.run_config.call_args.kwargs["config"]


def config_from_library(argv):
    """Return the configuration that the runner's steps give, for a wheel, which has no runner."""
    from megatron.bridge import recipes
    from megatron.bridge.data.packing import PackedSequenceSpecs
    from megatron.bridge.recipes.utils.dataset_utils import build_dataset_config
    from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides

    parser = argparse.ArgumentParser(allow_abbrev=False)
    for option in ("--recipe", "--mode", "--dataset"):
        parser.add_argument(option, required=True)
    selection, overrides = parser.parse_known_args(argv)
    config = getattr(recipes, selection.recipe)()
    config.dataset = build_dataset_config(config, selection.dataset)
    config = process_config_with_overrides(config, cli_overrides=overrides)
    if isinstance(specs := getattr(config.dataset, "offline_packing_specs", None), dict):
        config.dataset.offline_packing_specs = PackedSequenceSpecs(**specs)
    config.model.seq_length = config.dataset.seq_length
    return config


def config_reader(runner_folder):
    if not runner_folder:
        return config_from_library
    sys.path.append(runner_folder)
    return config_from_runner


def dotted_values(config):
    """Return the attributes of the configuration and of its sections, by dotted key."""
    values = {"dataset.mock": getattr(config.dataset, "mock", None)}  # a property: not in vars()
    for name, value in vars(config).items():
        if dataclasses.is_dataclass(value):
            values |= {f"{name}.{key}": item for key, item in vars(value).items()}
        else:
            values[name] = value
    return values


def object_name(value):
    """Name what JSON cannot hold, in brackets to tell it from a word that was never converted."""
    return f"<{getattr(value, '__name__', value)}>"


def chunk_layers(model):
    """Return the layers that Megatron builds in each chunk of each pipeline rank."""
    from megatron.core import parallel_state
    from megatron.core.transformer.transformer_block import get_num_layers_to_build

    if pattern := getattr(model, "hybrid_layer_pattern", None):
        return [[len(stage)] for stage in pattern.partition("/")[0].split("|")]
    vpp = model.virtual_pipeline_model_parallel_size
    parallel_state.set_virtual_pipeline_model_parallel_world_size(vpp)
    chunks = range(vpp) if vpp else [None]
    layers = []
    for rank in range(model.pipeline_model_parallel_size):
        parallel_state.set_pipeline_model_parallel_rank(rank)
        layers.append([get_num_layers_to_build(model, chunk, rank) for chunk in chunks])
    return layers


def attention_kernels(model):
    """Return the kernels that Transformer Engine may use, or why no model can be built.

    Validation does not compare the backend with the environment. The model's constructor does.
    """
    from megatron.core.models.common.language_module import language_module

    try:
        if hasattr(language_module, "set_attention_backend"):
            language_module.set_attention_backend(model)
        else:  # a method in the megatron-core of Bridge 0.7.0
            language_module.LanguageModule._set_attention_backend(SimpleNamespace(config=model))
    except AssertionError as error:
        return str(error)
    kernels = ("flash", "fused", "unfused")
    return [name for name in kernels if os.environ.get(f"NVTE_{name.upper()}_ATTN", "1") == "1"]


def save_workers_block_stops(config):
    """Return whether SIGTERM is blocked where Bridge starts each process of asynchronous saves."""
    from megatron.bridge.training.state import GlobalState

    blocked = []

    def start(*_, **__):
        blocked.append(signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ()))

    package = mock.Mock(get_write_results_queue=start)
    package.AsyncCallsQueue.return_value.warmup_persistent_caller = start
    prefix = "nvidia_resiliency_ext.checkpointing.async_ckpt"
    state = SimpleNamespace(_async_calls_queue=None, cfg=config)
    with mock.patch.dict(
        sys.modules, {f"{prefix}.{name}": package for name in ("core", "filesystem_async")}
    ):
        GlobalState.initialize_async_checkpoint_worker(state)
    return blocked


def with_packs_unless_real(job_folder):
    """Let Bridge find the files of packed conversations in a job's folder that is made up."""
    if Path(job_folder).is_dir():
        return contextlib.nullcontext()
    finder = "megatron.bridge.data.packing.config.resolve_packed_parquet_paths"
    return mock.patch(finder, lambda path: [path])


def reply_to(request, read_config):
    """Return what Bridge makes of one command line, in that job's environment."""
    from megatron.bridge.training.config import runtime_config_update
    from megatron.bridge.training.utils.flop_utils import num_floating_point_operations

    from tests.support.real_bridge.built_models import logit_error, stage_parameters

    with mock.patch.dict(os.environ), with_packs_unless_real(request["env"]["JOB_DIR"]):
        for name in ("CUDA_DEVICE_MAX_CONNECTIONS", "PYTORCH_CUDA_ALLOC_CONF"):
            os.environ.pop(name, None)  # the job must set them, if it needs them
        inherited = os.environ.keys() - request["env"].keys()
        os.environ.update(request["env"])
        try:
            config = read_config(request["argv"])
            with on_gpu(**request["gpu"]):
                runtime_config_update(config)  # what training does first; it ends in validate()
            layers, built = chunk_layers(config.model), {}
            if config.checkpoint.async_save:
                built["blocks_stops"] = save_workers_block_stops(config)
            if request.get("build"):
                gpus = int(request["env"]["WORLD_SIZE"])
                built["stage_parameters"] = stage_parameters(config.model, gpus)
                # Training does both with every provider: after each step, and as it saves.
                num_floating_point_operations(config, 1)
                config.to_yaml(os.devnull)
            if "transformers" in request:
                built["logit_error"] = logit_error(config.model, request["transformers"])
            if "probe" in request:
                built["probe"] = pkgutil.resolve_name(request["probe"])(config, request)
        except Exception as error:  # Bridge refuses with asserts and errors of many kinds
            return {"error": f"{type(error).__name__}: {error}", "trace": traceback.format_exc()}
        return {
            "error": None,
            "config": dotted_values(config),
            "chunk_layers": layers,
            "env": {name: x for name, x in os.environ.items() if name not in inherited},
            "attention": attention_kernels(config.model),
            **built,
        }


def main(megatron, bridge, runner_folder=None):
    read_config = config_reader(runner_folder)
    with contextlib.redirect_stdout(sys.stderr):  # Bridge prints as it validates
        load_bridge(megatron, bridge)
        replies = [reply_to(request, read_config) for request in json.load(sys.stdin)]
    json.dump(replies, sys.stdout, default=object_name)


if __name__ == "__main__":
    main(*sys.argv[1:])
