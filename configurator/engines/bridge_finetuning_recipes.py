"""The bare recipes of bridge_recipes.py under names for the runner's modes sft and lora.

    python -m bridge_finetuning_recipes RUNNER --recipe bare_gpt_config --mode lora ...

In these modes the runner refuses a recipe that is named for pretraining, and Bridge's own recipes
for them fetch a shape from the hub. A job carries both files.
"""

import importlib
from typing import Any

# Its neighbour, in this package and in a job's folder.
_bare: Any = importlib.import_module(f"{__package__}.bridge_recipes".lstrip("."))
_add_pretraining_recipes = _bare.add_recipes
PLAIN_PROVIDER = "gpt"  # the vanilla recipe's own


def recipe_name(provider: str) -> str:
    return f"bare_{provider}_config"


def add_recipes() -> None:
    """Put the recipes where the runner looks for Bridge's own."""
    _add_pretraining_recipes()
    recipes = importlib.import_module("megatron.bridge.recipes")
    names = {provider: _bare.recipe_name(provider) for provider in _bare.PROVIDERS}
    for provider, name in {PLAIN_PROVIDER: _bare.VANILLA_RECIPE, **names}.items():
        setattr(recipes, recipe_name(provider), getattr(recipes, name))


if __name__ == "__main__":
    _bare.add_recipes = add_recipes  # called once the path is as the runner expects it
    _bare.main()
