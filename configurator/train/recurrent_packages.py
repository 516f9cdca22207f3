"""The packages that Megatron's Mamba and gated delta net import, checked before any rank starts."""

import importlib.util

from configurator.errors import ConfiguratorError
from configurator.recipes.layers import GATED_DELTA, MAMBA, layer_kinds, mtp_kinds
from configurator.recipes.schema import Recipe

_TITLES = {MAMBA: "Mamba layers", GATED_DELTA: "Gated delta net layers"}
# By the name under which each is imported.
_EVERYWHERE = {MAMBA: {"einops": "einops"}, GATED_DELTA: {}}
_ON_A_GPU = {
    MAMBA: {"mamba_ssm": "mamba-ssm", "causal_conv1d": "causal-conv1d"},
    GATED_DELTA: {"fla": "flash-linear-attention"},
}


def require_kernels(recipe: Recipe) -> None:
    """Raise if a package is missing that the model's layers need on the recipe's device."""
    mixers = {kind.mixer for kind in (*layer_kinds(recipe.model), *mtp_kinds(recipe.model))}
    for mixer in (x for x in _TITLES if x in mixers):
        needed = _EVERYWHERE[mixer] | ({} if recipe.cluster.gpu.is_cpu else _ON_A_GPU[mixer])
        if missing := [name for x, name in needed.items() if not importlib.util.find_spec(x)]:
            raise ConfiguratorError(
                f"{_TITLES[mixer]} need {' and '.join(missing)}, which cannot be imported. "
                f"Run: pip install --no-build-isolation {' '.join(missing)}"
            )
