"""One setting of Megatron: where its value comes from, and how each engine is given it."""

from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from typing import Any, NamedTuple

from configurator.fields import value_at
from configurator.megatron.releases import OLDEST
from configurator.recipes.schema import Model, Recipe

Config = Mapping[str, Any]  # values by field; None leaves Megatron's default
# A value of True is a bare flag, None or False leaves the flag out, and a list is several words.
FlagValues = Mapping[str, Any]

LIKE_FIELD = ""  # the flag of `hidden_size` is --hidden-size
TRANSFORMER = "transformer"  # the section of TransformerConfig's own fields


class Setting(NamedTuple):
    field: str  # megatron-core's own name
    # A key of the recipe, which the script reader also follows backwards; a function of the
    # recipe; or None where one of `pairs` gives several values at once. The key of an optional
    # section makes a switch, which is on where the recipe has that section.
    source: str | Callable[[Recipe], Any] | None
    flag: str | None = LIKE_FIELD  # None: Megatron-LM has none, or derives the value
    off_flag: str | None = None  # for a switch that is on by default
    sections: str = TRANSFORMER  # of Bridge's config, between spaces; "model" is GPTModel's
    applies: Callable[[Model], object] | None = None
    since: str = OLDEST  # the first release whose flag reaches the model
    codec: Callable[[Any, Config, str], FlagValues] | None = None  # of value, config and release
    is_costed: bool = True  # false where the estimate does not depend on it
    usual: Any = None  # the source's value that is Megatron's default, and so is left out

    @property
    def flag_name(self) -> str | None:
        return f"--{self.field.replace('_', '-')}" if self.flag == LIKE_FIELD else self.flag

    def value_in(self, recipe: Recipe) -> Any:
        if self.source is None or (self.applies and not self.applies(recipe.model)):
            return None
        source = self.source
        value = value_at(recipe, source) if isinstance(source, str) else source(recipe)
        return None if value == self.usual else is_dataclass(value) or value
