"""The packages and kernels that Megatron-Bridge expects, faked on a CPU. Only for worker.py."""

import abc
import contextlib
import gc
import importlib
import importlib.abc
import importlib.machinery
import logging
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

from configurator.engines.bridge_finetuning_recipes import add_recipes
from tests.support.any_megatron import use_megatron
from tests.support.real_megatron.stand_ins import (
    MOE_KERNELS,
    ROPE_KERNELS,
    TRANSFORMER_ENGINE,
    fused_adam,
)


class Placeholder(abc.ABCMeta):
    """A class that can be inherited from, called, subscripted and asked for any attribute."""

    def __call__(cls, *args, **kwargs):
        return cls

    def __getitem__(cls, key):
        return cls

    def __getattr__(cls, name):
        return placeholder(name)


def placeholder(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return Placeholder(name, (), {})


class MissingPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Supplies a package of placeholders for each that Bridge imports and nobody installed."""

    def find_spec(self, name, path, target=None):
        parent = name.rpartition(".")[0]
        in_fake_package = getattr(sys.modules.get(parent), "__loader__", None) is self
        importer = _importing_module()
        # import_utils is how Bridge asks whether a package exists, and must hear that it does not.
        required = importer.startswith("megatron.bridge") and not importer.endswith("import_utils")
        if in_fake_package or (required and parent in ("", "megatron")):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__version__ = TRANSFORMER_ENGINE  # the one package that must look recent
        module.__getattr__ = placeholder


def _importing_module():
    frame = sys._getframe(2)  # the caller of find_spec
    while "importlib" in frame.f_code.co_filename and frame.f_back:
        frame = frame.f_back
    return frame.f_globals["__name__"]


def _supply_layers():
    """Replace the mocks that megatron-core has for absent layers, which Bridge subclasses."""
    import torch
    from megatron.core.extensions import transformer_engine

    from tests.support.real_bridge.engine_layers import LAYERS

    for name, value in list(vars(transformer_engine).items()):
        if name.startswith("TE") and isinstance(value, mock.Mock):
            setattr(transformer_engine, name, type(name, (torch.nn.Module,), {}))
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core"):
            vars(module).update({x: LAYERS[x] for x in LAYERS.keys() & vars(module).keys()})


def _let_models_be_built():
    """Have Megatron choose Transformer Engine's layers, and do without the recurrent kernels."""
    from megatron.core.extensions import transformer_engine, transformer_engine_spec_provider
    from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
    from megatron.core.transformer import multi_token_prediction, transformer_block

    from configurator.train import gated_delta, mamba

    _supply_layers()
    # These were bound as megatron.core was imported.
    multi_token_prediction.is_inference_column_parallel_linear = lambda layer: False
    hybrid_stack_spec.submodules.final_norm = transformer_engine.TENorm
    transformer_block.LayerNormImpl = transformer_engine.TENorm
    transformer_engine_spec_provider.is_te_min_version = lambda *_: True
    transformer_engine.HAVE_TE = True
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and name.endswith(("_specs", "moe_layer")):
            module.HAVE_TE = True
            module.TESpecProvider = transformer_engine_spec_provider.TESpecProvider
    mamba._stand_in_for_kernels()
    gated_delta._stand_in_for_kernels()


def _interpret_flex_attention():
    """Let Gemma 2's attention run on a CPU, without a compiler. Bridge 0.8.0 has none."""
    import torch
    from torch.nn.attention.flex_attention import flex_attention

    if gemma2 := sys.modules.get("megatron.bridge.models.gemma.gemma2_provider"):
        gemma2._flex_attn_func = torch._dynamo.config.patch(disable=False)(flex_attention)


def _pretend_to_have_kernels():
    """Satisfy the checks that ask only whether Transformer Engine's kernels are installed."""
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.transformer import transformer_config
    from megatron.core.transformer.moe import moe_utils

    transformer_config._validate_dsa_kernel_backend_dependencies = lambda backend: None
    transformer_config.is_te_min_version = lambda *args, **kwargs: True
    for module, kernels in ((rope_utils, ROPE_KERNELS), (moe_utils, MOE_KERNELS)):
        for kernel in kernels:
            setattr(module, kernel, mock.sentinel.kernel)


@contextlib.contextmanager
def on_gpu(name, major):
    """Show validation a GPU and a recent Transformer Engine, for which it has more checks."""
    properties = SimpleNamespace(name=name, major=major, minor=0)
    with (
        mock.patch("torch.cuda.get_device_properties", lambda *_: properties),
        mock.patch("megatron.core.utils.is_te_min_version", lambda *_: True),
        fused_adam(),
    ):
        yield


def load_bridge(megatron, bridge):
    """Import Bridge's recipes from the folder `bridge`, over the Megatron in `megatron`."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    gc.disable()  # imports make millions of objects and little garbage
    use_megatron(megatron, bridge)
    from configurator.train import cpu_patches, megatron_fixes

    megatron_fixes.install()  # every job carries them
    cpu_patches.apply()
    _supply_layers()
    # These look for optional packages, and must do so before there are fake ones.
    for name in ("torch._dynamo", "megatron.training.config", "transformers.modeling_utils"):
        importlib.import_module(name)
    _let_models_be_built()
    for name in ("torch.utils.tensorboard", "torch.utils.tensorboard.writer"):
        sys.modules[name] = mock.MagicMock()
    sys.meta_path.append(MissingPackages())
    importlib.import_module("megatron.bridge.recipes")
    add_recipes()
    _interpret_flex_attention()
    _pretend_to_have_kernels()
    gc.freeze()
    gc.enable()
