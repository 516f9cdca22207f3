"""Installs the fixes that only some jobs need, beside those of megatron_fixes.py.

Each such file has `FIXES`, which maps a module's name to a function `fix(module, wrap)`. `wrap` is
`megatron_fixes._wrap`. Jobs carry these files, so they import only the standard library.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any


def _in_turn(
    earlier: Callable[[Any], None] | None, fix: Callable[[Any], None], module: Any
) -> None:
    if earlier:
        earlier(module)
    fix(module)


def install(megatron_fixes: Any, *files: Any) -> None:
    """Add the fixes of `files`, once in a process, and after `megatron_fixes.install`."""
    for name, fix in (entry for file in files for entry in file.FIXES.items()):
        bound = functools.partial(fix, wrap=megatron_fixes._wrap)
        if name in sys.modules:
            bound(sys.modules[name])
        else:
            earlier = megatron_fixes._FIXES.get(name)
            megatron_fixes._FIXES[name] = functools.partial(_in_turn, earlier, bound)
