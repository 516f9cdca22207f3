"""Make any supported release of Megatron importable on Python 3.11, without Triton.

Loading it imports only the standard library, since a sitecustomize.py does so.
"""

import sys
import typing
import warnings
from pathlib import Path

MUON_PACKAGE = Path(sys.prefix) / "emerging-optimizers"  # where scripts/test unpacks it


def wheel_tree(release: str) -> Path | None:
    """Return the folder into which scripts/test unpacks a release's wheel, if it is there."""
    tree = Path(sys.prefix) / f"megatron-{release}"
    return tree if (tree / "megatron").is_dir() else None


def _backport_python_312() -> None:
    """Supply the two features of Python 3.12 that the wheels from 0.17 on use."""
    stock_warn = warnings.warn

    def warn(message, category=None, stacklevel=1, source=None, *, skip_file_prefixes=()):
        stock_warn(message, category, stacklevel + 1, source)

    typing.override = lambda method: method
    warnings.warn = warn


def use_megatron(*trees: Path) -> None:
    """Let `import megatron` find these checkouts or unpacked wheels before an installed one."""
    from configurator.train import without_triton

    sys.path[:0] = [str(Path(tree).resolve()) for tree in trees]
    if sys.version_info < (3, 12):
        _backport_python_312()
    without_triton.apply()
