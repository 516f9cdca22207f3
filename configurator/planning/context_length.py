"""Extends a model's `max_positions` when it is to train on longer sequences."""

from collections.abc import Collection
from dataclasses import replace

from configurator.errors import InputError
from configurator.recipes.schema import Model, Training


def with_room_for_seq(
    model: Model, training: Training, typed: Collection[str], known_positions: int
) -> tuple[Model, list[str]]:
    """Return the model with positions for the whole sequence, and a note for each change.

    `typed` are the fields that the user set, and `known_positions` is the length before those.
    """
    notes = []
    scaling = model.rope_scaling
    if training.init and scaling and scaling.kind == "yarn" and not scaling.original_positions:
        # Left open, it would follow max_positions to the new length, and stretch too little.
        model = replace(model, rope_scaling=replace(scaling, original_positions=known_positions))
        notes.append(
            f"YaRN stretches the model's {known_positions} positions. If the weights were trained "
            "on another length, set model.rope_scaling.original_positions."
        )
    longest = max(training.seq, training.decoder_seq or 0)
    if longest <= model.max_positions or "max_positions" in typed:
        return model, notes
    if training.init and model.position == "learned":
        key = "seq" if longest == training.seq else "decoder_seq"
        raise InputError(
            f"{key}={longest} is beyond the {model.max_positions} positions that the weights "
            f"of init have learned. Use {key}={model.max_positions} or less."
        )
    notes.append(f"model.max_positions grows from {model.max_positions} to {longest}, for seq.")
    if training.init and model.position == "rope" and not {"rope_theta", "rope_scaling"} & {*typed}:
        notes.append(
            "The weights of init have not seen such positions. Raise model.rope_theta, or set "
            "model.rope_scaling.kind=yarn with its factor."
        )
    return replace(model, max_positions=longest), notes
