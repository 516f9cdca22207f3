"""What Megatron expects of a GPU cluster, faked in one CPU process. Only for worker.py."""

import argparse
import contextlib
import gc
import importlib
import logging
import runpy
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

TRANSFORMER_ENGINE = "2.19.0"
# TransformerConfig refuses a fusion whose Transformer Engine kernel is missing.
ROPE_KERNELS = ("fused_apply_rotary_pos_emb", "fused_apply_rotary_pos_emb_thd")
MOE_KERNELS = (
    "fused_permute",
    "fused_permute_with_probs",
    "fused_unpermute",
    "fused_sort_chunks_by_index",
    "fused_sort_chunks_by_index_with_probs",
)


def _training_attribute(name):
    """Find what megatron/training/__init__.py would have imported from its modules."""
    if name.startswith("get_"):
        return getattr(importlib.import_module("megatron.training.global_vars"), name)
    if name.startswith(("print_rank_", "is_last_rank")):
        return getattr(importlib.import_module("megatron.training.utils"), name)
    raise AttributeError(name)


def load_megatron(tree):
    """Import Megatron as on a node with a recent Transformer Engine, and return its parser."""
    if not (tree / "megatron/training/arguments.py").is_file():
        sys.exit(f"{tree} has no megatron/training/arguments.py")
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    runpy.run_path(str(Path(__file__).parents[1] / "any_megatron.py"))["use_megatron"](tree)

    # Bare packages: an installed megatron-core must not win over the tree, and the real
    # megatron/training/__init__.py imports the whole trainer with its GPU-only dependencies.
    for name in ("megatron", "megatron.training"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(tree.joinpath(*name.split(".")))]
    sys.modules["megatron.training"].__getattr__ = _training_attribute

    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.transformer.moe import moe_utils
    from megatron.training import arguments
    from packaging.version import Version

    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and name.endswith(("arguments", "_config", "container")):
            module.is_te_min_version = lambda *args, **kwargs: True
            module._validate_dsa_kernel_backend_dependencies = lambda backend: None
            module.get_te_version = lambda: Version(TRANSFORMER_ENGINE)
    for module, kernels in ((rope_utils, ROPE_KERNELS), (moe_utils, MOE_KERNELS)):
        for kernel in kernels:
            setattr(module, kernel, mock.sentinel.kernel)

    # parse_args would declare its 700 flags again for every request.
    parser = arguments.add_megatron_arguments(RaisingParser(allow_abbrev=False))
    arguments.add_megatron_arguments = lambda _: parser
    gc.freeze()  # spares the collector from rescanning torch as groups come and go
    return parser


class RaisingParser(argparse.ArgumentParser):
    def error(self, message):
        raise ValueError(message)


def gpu(capability):
    import torch

    major, minor = capability
    return mock.patch.multiple(
        torch.cuda,
        get_device_capability=lambda *_: capability,
        get_device_properties=lambda *_: types.SimpleNamespace(major=major, minor=minor),
    )


@contextlib.contextmanager
def fused_adam():
    """Supply Transformer Engine's Adam, whose signature the optimizer's config inspects."""

    def adam(master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad): ...

    name = "transformer_engine.pytorch.optimizers"
    sys.modules[name] = types.SimpleNamespace(FusedAdam=adam)
    try:
        yield
    finally:
        del sys.modules[name]


def release_series():
    """Return the loaded release as two numbers, such as (0, 18)."""
    from megatron.core import package_info

    return package_info.MAJOR, package_info.MINOR


class Group:
    """A process group that nobody communicates in, as its first member sees it."""

    def __init__(self, size):
        self._size = size

    def size(self):
        return self._size

    def rank(self):
        return 0


def grid_options(args):
    """What megatron/training/initialize.py hands to initialize_model_parallel."""
    names = (
        "tensor_model_parallel_size",
        "pipeline_model_parallel_size",
        "virtual_pipeline_model_parallel_size",
        "context_parallel_size",
        "hierarchical_context_parallel_sizes",
        "expert_model_parallel_size",
        "expert_tensor_parallel_size",
        "num_distributed_optimizer_instances",
    )
    order = "tp-cp-ep-pp-dp" if args.use_tp_pp_dp_mapping else "tp-cp-ep-dp-pp"
    options = {name: getattr(args, name) for name in names} | {"order": order}
    for prefix in ("", "expert_"):
        if size := getattr(args, f"{prefix}gtp_weight_remat_size", None):
            options[f"{prefix}gtp_remat_size"] = size
    return options


@contextlib.contextmanager
def process_groups(args, rank=0):
    """Megatron's own groups for one rank of the job, on torch's fake backend."""
    import torch.distributed as dist
    from megatron.core import parallel_state
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def new_group(ranks=None, **options):
        # Megatron makes thousands of groups that leave this rank out; torch is slow to say so.
        if ranks is not None and rank not in ranks:
            return dist.GroupMember.NON_GROUP_MEMBER
        return real_new_group(ranks, **options)

    real_new_group, excepthook = dist.new_group, sys.excepthook
    dist.init_process_group("fake", rank=rank, world_size=args.world_size, store=FakeStore())
    sys.excepthook = excepthook  # torch nests a new hook on every start
    try:
        with mock.patch.object(dist, "new_group", new_group):
            parallel_state.initialize_model_parallel(
                create_gloo_process_groups=False, **grid_options(args)
            )
        yield
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def pipeline_rank(config, stage):
    from megatron.core import parallel_state

    return mock.patch.multiple(
        parallel_state,
        _MPU_PIPELINE_MODEL_PARALLEL_RANK=stage,
        _VIRTUAL_PIPELINE_MODEL_PARALLEL_WORLD_SIZE=config.virtual_pipeline_model_parallel_size,
    )


def virtual_stages(config):
    vpp = config.virtual_pipeline_model_parallel_size
    return range(vpp) if vpp else [None]
