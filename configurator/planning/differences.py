"""Where two recipes differ, field by field."""

from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from configurator.fields import from_mapping, leaves, nested
from configurator.files.checkpoint_folders import model_fields
from configurator.layouts.pins import RECOMPUTE_DETAILS, Pins
from configurator.recipes.kernels import kernels_of
from configurator.recipes.schema import Recipe

LAYOUT = "layout"
FP8_RECIPE = "kernels.fp8_recipe"  # the one kernel choice that has a key
_REQUESTED = ("model", "training", "cluster", "launch", FP8_RECIPE)


class Difference(NamedTuple):
    before: Any
    after: Any


Differences = dict[str, Difference]


def is_among(path: str, paths: Collection[str]) -> bool:
    """Return whether a dotted path is one of `paths`, or lies in one."""
    return any(path == other or path.startswith(f"{other}.") for other in paths)


def _fields(recipe: Recipe, other: Recipe) -> dict[str, Any]:
    """Return a recipe's values, under dotted keys that suit `other` too."""
    model = {f"model.{x}": value for x, value in model_fields(recipe.model, other.model).items()}
    return model | dict(leaves(asdict(recipe) | {"model": {}}))


def differences(first: Recipe, second: Recipe) -> Differences:
    """Return every field that differs, with the kernels that each job really runs."""
    first, second = (replace(x, kernels=kernels_of(x)) for x in (first, second))
    before, after = _fields(first, second), _fields(second, first)
    pairs = {x: Difference(before.get(x), after.get(x)) for x in (*before, *after)}
    return {path: pair for path, pair in pairs.items() if pair.before != pair.after}


def departures(recipe: Recipe, asked: Recipe, pins: Pins) -> Differences:
    """Return where a recipe differs from the one `asked` for, or its layout from the pins."""
    found = differences(recipe, with_padding_of(recipe, asked))
    found = {path: x for path, x in found.items() if is_among(path, _REQUESTED)}
    for axis, allowed in pins.items():
        value = getattr(recipe.layout, axis)
        applies = (
            axis not in RECOMPUTE_DETAILS or recipe.layout.recompute == RECOMPUTE_DETAILS[axis]
        )
        if applies and value not in allowed:
            wanted = allowed[0] if len(allowed) == 1 else list(allowed)
            found[f"{LAYOUT}.{axis}"] = Difference(value, wanted)
    return found


def with_padding_of(recipe: Recipe, asked: Recipe) -> Recipe:
    """Return `asked` with the recipe's vocabulary padding, unless it sets its own."""
    if asked.model.padded_vocab is not None or asked.model.vocab != recipe.model.vocab:
        return asked
    return replace(asked, model=replace(asked.model, padded_vocab=recipe.model.padded_vocab))


def with_fields_of(recipe: Recipe, asked: Recipe, paths: Collection[str]) -> Recipe:
    """Return `asked` with the recipe's values at `paths`, and with its other kernels."""
    kernels = (f"kernels.{name}" for name in vars(recipe.kernels))
    paths = [*paths, *(path for path in kernels if path != FP8_RECIPE)]
    values = {path: x for path, x in _fields(asked, recipe).items() if not is_among(path, paths)}
    values |= {path: x for path, x in _fields(recipe, asked).items() if is_among(path, paths)}
    sections = nested(values)
    sections["launch"].setdefault("env", {})
    return from_mapping(Recipe, sections)
