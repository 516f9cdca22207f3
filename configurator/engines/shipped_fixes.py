"""The fixes for megatron-core that a job carries, since its image may not hold this package."""

import functools
from importlib import resources

FIXES_FOLDER = "megatron_fixes"
_INSTALLER = "feature_fixes"


@functools.cache
def _source(module: str) -> str:
    return (resources.files("configurator") / f"train/{module}.py").read_text(encoding="utf-8")


def shipped_modules(*modules: str) -> dict[str, str]:
    """Return modules of `train/` as files that a job can import by their bare names."""
    return {f"{FIXES_FOLDER}/{module}.py": _source(module) for module in modules}


def fixes_files(*features: str) -> dict[str, str]:
    """Return a job's `FIXES_FOLDER`: a sitecustomize.py, and the modules that it imports.

    `features` are modules of `train/` with further fixes: see `train/feature_fixes.py`.
    """
    start_up, modules = _source("megatron_fixes"), (_INSTALLER, *features) if features else ()
    if features:  # these lines go on with the block that ends the file
        start_up += "".join(f"    import {module}\n" for module in modules)
        start_up += f"\n    {_INSTALLER}.install(sys.modules[__name__], {', '.join(features)})\n"
    return {f"{FIXES_FOLDER}/sitecustomize.py": start_up, **shipped_modules(*modules)}
