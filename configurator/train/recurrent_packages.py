"""The packages that Megatron's Mamba and gated delta net import, checked before any rank starts."""

import importlib.util

from configurator.errors import ConfiguratorError
from configurator.megatron.architecture_support import gpu_packages
from configurator.recipes.schema import Recipe

_WITHOUT_STAND_IN = "einops"  # a CPU needs it too


def require_kernels(recipe: Recipe) -> None:
    """Raise if a package is missing that the model's layers need on the recipe's device."""
    missing = [
        package
        for module, package in gpu_packages(recipe).items()
        if (module == _WITHOUT_STAND_IN or not recipe.cluster.gpu.is_cpu)
        and importlib.util.find_spec(module) is None
    ]
    if missing:
        raise ConfiguratorError(
            f"The layers of {recipe.model.name} need {', '.join(missing)}, which cannot be "
            f"imported. Run: pip install --no-build-isolation {' '.join(missing)}"
        )
