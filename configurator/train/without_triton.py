"""Importing megatron-core where Triton is not installed, as beside torch's CPU build.

Some of its modules of GPU kernels import Triton unguarded, and from 0.19 on `megatron.core` imports
those. A stand-in for Triton itself would mislead torch, which also looks for it.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder, SourceFileLoader
from typing import Any, NoReturn

_PACKAGES = ("megatron.", "emerging_optimizers.")  # the second has Megatron's Muon


def _missing_kernel(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"Megatron's {name} needs Triton, which is not installed.")

    return refuse


class _Importer(SourceFileLoader):
    """Import Megatron's modules; those that need Triton get kernels that raise when called."""

    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> Any:
        found = PathFinder.find_spec(name, path) if name.startswith(_PACKAGES) else None
        if found and isinstance(found.loader, SourceFileLoader):
            found.loader = cls(name, found.loader.path)
        return found

    def exec_module(self, module: Any) -> None:
        try:
            super().exec_module(module)
        except ModuleNotFoundError as error:
            if error.name != "triton":
                raise
            module.__getattr__ = _missing_kernel


def apply() -> None:
    """Let megatron be imported from now on. It changes nothing where Triton is installed."""
    if importlib.util.find_spec("triton") is None:
        # Just before the ordinary finder, so that those which patch a module come first.
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Importer)
