"""Makes Megatron-LM, which expects a shared folder, work on instances that have a disk each.

It leaves it to rank 0 to write the data's indexes. In the bundle this is a sitecustomize.py, which
Python runs at its start: it amends the builder of datasets as that is imported, so that each
instance indexes for itself. It uses only the standard library.
"""

import contextlib
import fcntl
import importlib.machinery
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_BUILDER = "megatron.core.datasets.blended_megatron_dataset_builder"


@contextlib.contextmanager
def as_rank_zero(distributed: Any) -> Iterator[None]:
    """Pretend to be rank 0, the only rank on which Megatron's datasets write an index."""
    get_rank, distributed.get_rank = distributed.get_rank, lambda *_, **__: 0
    try:
        yield
    finally:
        distributed.get_rank = get_rank


def _compile_helpers(package: str) -> None:
    """Build Megatron's C++ helpers on this host, since Megatron does so only on rank 0."""
    importlib.invalidate_caches()
    if importlib.util.find_spec(f"{package}.helpers_cpp") is None:
        importlib.import_module(f"{package}.utils").compile_helpers()
        importlib.invalidate_caches()


def _index_on_each_host(module: Any) -> None:
    """Patch the builder so that on each host, the first rank to need a dataset indexes it."""
    builder = module.BlendedMegatronDatasetBuilder
    build = builder.build_generic_dataset
    distributed, among_threads = module.torch.distributed, threading.Lock()

    def build_here(kind: Any, *arguments: Any) -> Any:
        def dataset(*given: Any) -> Any:
            if os.environ.get("GROUP_RANK", "0") == "0":
                return kind(*given)
            with among_threads, Path(__file__).open("rb") as among_ranks:
                fcntl.flock(among_ranks, fcntl.LOCK_EX)
                _compile_helpers(module.__package__)
                with as_rank_zero(distributed):
                    return kind(*given)

        return build(dataset, *arguments)

    builder.build_generic_dataset = staticmethod(build_here)


class _AmendingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        _index_on_each_host(module)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _BUILDER else None
        if spec and spec.origin:
            spec.loader = _AmendingLoader(name, spec.origin)
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
