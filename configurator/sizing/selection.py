"""The model that a family, a preset or a recipe stands for, given a size and overrides."""

import contextlib
from collections.abc import Mapping
from typing import Any

from configurator.errors import InputError
from configurator.recipes.family import Family, Preset
from configurator.recipes.schema import Recipe
from configurator.sizing.counts import non_embedding_parameters, parameters
from configurator.sizing.ladder import ladder_model
from configurator.sizing.overrides import with_overrides
from configurator.sizing.shape import (
    SIZE_TOLERANCE,
    Count,
    Sized,
    require_size,
    size_error,
    sized_model,
    unsized_model,
)

BANDS, SCALING = "bands", "scaling"
# For each value of `sizing`, the parameters that a size counts.
COUNTS: dict[str, Count] = {BANDS: parameters, SCALING: non_embedding_parameters}


def select_model(
    base: Family | Preset | Recipe, billions: float | None, fixed: Mapping[str, Any], sizing: str
) -> Sized:
    """Return the model with its customary training settings. `fixed` fields stay as given."""
    if not isinstance(base, Family):
        model = with_overrides(base.model, fixed)
        if billions is not None:
            require_size(model, billions, COUNTS[sizing])
        return Sized(Preset(model, base.training))
    if billions is None and (base.why_no_size or not {"layers", "hidden"} <= fixed.keys()):
        model, training = base.preset(base.template)
        note = f"No size was given, so this is {model.name}."
        return Sized(Preset(with_overrides(model, fixed), training), (note,))
    if sizing == SCALING:
        return Sized(ladder_model(base, billions, fixed))
    if billions is None:
        return Sized(unsized_model(base, fixed))
    if billions not in base.published_sizes:
        return sized_model(base, billions, fixed)
    published = base.preset(base.published_sizes[billions])
    # Overrides that clash with the published shape may still suit one that is derived.
    with contextlib.suppress(InputError):
        model = with_overrides(published.model, fixed)
        unchanged = parameters(model) == parameters(published.model)
        if unchanged or size_error(model, billions) <= SIZE_TOLERANCE:
            return Sized(Preset(model, published.training))
    return sized_model(base, billions, fixed, published)
