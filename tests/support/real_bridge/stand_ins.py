"""The packages and kernels that Megatron-Bridge expects, faked on a CPU. Only for worker.py."""

import abc
import gc
import importlib
import importlib.abc
import importlib.machinery
import logging
import sys
import warnings
from unittest import mock

from tests.support.any_megatron import use_megatron
from tests.support.real_megatron.stand_ins import MOE_KERNELS, ROPE_KERNELS, TRANSFORMER_ENGINE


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


def _make_layers_inheritable():
    """Replace the mocks that megatron-core has for absent layers, which Bridge subclasses."""
    import torch
    from megatron.core.extensions import transformer_engine

    for name, value in list(vars(transformer_engine).items()):
        if name.startswith("TE") and isinstance(value, mock.Mock):
            setattr(transformer_engine, name, type(name, (torch.nn.Module,), {}))


def _pretend_to_have_kernels():
    """Satisfy the checks that ask only whether Transformer Engine's kernels are installed."""
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.transformer import transformer_config
    from megatron.core.transformer.moe import moe_utils

    transformer_config.is_te_min_version = lambda *args, **kwargs: True
    for module, kernels in ((rope_utils, ROPE_KERNELS), (moe_utils, MOE_KERNELS)):
        for kernel in kernels:
            setattr(module, kernel, mock.sentinel.kernel)


def load_bridge(megatron, bridge):
    """Import Bridge's recipes from the folder `bridge`, over the Megatron in `megatron`."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    gc.disable()  # imports make millions of objects and little garbage
    use_megatron(megatron, bridge)
    # These look for optional packages, and must do so before there are fake ones.
    for name in ("torch._dynamo", "megatron.training.config", "transformers.modeling_utils"):
        importlib.import_module(name)
    _make_layers_inheritable()
    for name in ("torch.utils.tensorboard", "torch.utils.tensorboard.writer"):
        sys.modules[name] = mock.MagicMock()
    sys.meta_path.append(MissingPackages())
    importlib.import_module("megatron.bridge.recipes")
    _pretend_to_have_kernels()
    gc.freeze()
    gc.enable()
