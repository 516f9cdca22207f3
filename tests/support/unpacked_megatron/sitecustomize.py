"""Lets Python 3.11 run a wheel of megatron-core that was built for 3.12.

Triton's absence is left to the trainer, which has to deal with it for its users.
"""

import importlib.machinery
import runpy
import sys
import sysconfig
from pathlib import Path


class InstalledIndexer:
    """Finds the compiled indexer of the installed release; its source is the same in all."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "megatron.core.datasets.helpers_cpp":
            return None
        folder = f"{sysconfig.get_path('platlib')}/megatron/core/datasets"
        return importlib.machinery.PathFinder.find_spec(name, [folder])


if sys.version_info < (3, 12):
    runpy.run_path(str(Path(__file__).parents[1] / "any_megatron.py"))["_backport_python_312"]()
    sys.meta_path.append(InstalledIndexer)
