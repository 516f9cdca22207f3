"""The layouts of a branch on Megatron-LM or Bridge, which must load its trunk's optimizer."""

from configurator.cost.constants import Values
from configurator.layouts.pins import Pins
from configurator.layouts.splits import Split
from configurator.planning.resuming import AXES_OF_OPTIMIZER_STATE, resumption
from configurator.planning.search import Search
from configurator.recipes.schema import Recipe

_KEPT_AXES = (*AXES_OF_OPTIMIZER_STATE, "cp", "offload")


class _BranchSearch(Search):
    """A search that keeps the axes and the split that the trunk's optimizer state is tied to."""

    def __init__(self, recipe: Recipe, pins: Pins, values: Values, trunk: Recipe) -> None:
        self._trunk = trunk
        kept = {axis: (getattr(trunk.layout, axis),) for axis in _KEPT_AXES}
        super().__init__(recipe, {**pins, **kept}, values)

    def _split_options(self, pp: int, vpp: int) -> tuple[Split, ...]:
        return (Split(self._trunk.chunk_layers, self._trunk.layout.mtp_before_loss),)


def search_for(recipe: Recipe, pins: Pins, values: Values, base: object) -> Search:
    """Return the search of a recipe that was made from `base`, which for a branch is its trunk.

    A pin that rules out the trunk's layout frees all of it, as after a save that suits any layout.
    """
    is_tied = recipe.training.branch and recipe.launch.engine != "megatron-core"  # ours reshards
    if is_tied and isinstance(base, Recipe) and base.model.layers == recipe.model.layers:
        pinned = (axis for axis in _KEPT_AXES if axis in pins)
        if all(getattr(base.layout, axis) in pins[axis] for axis in pinned):
            return _BranchSearch(recipe, pins, values, base)
    return Search(recipe, pins, values)


def branch_warnings(recipe: Recipe, base: object) -> list[str]:
    """Return warnings about what may keep a branch from loading its trunk, `base`."""
    if not recipe.training.branch:
        return []
    if not isinstance(base, Recipe):
        return ["To have the branch checked and laid out as its trunk, plan it with recipe=TRUNK."]
    if base.training.branch:
        return []
    return [f"The branch may not load its trunk: {x}." for x in resumption(base, recipe).reasons]
