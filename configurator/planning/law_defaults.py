"""Step Law's learning rate, batch and schedule as a job's defaults, and the notes on them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from configurator.errors import InputError
from configurator.planning.batches import LAW_BATCH_RATIO, law_batches
from configurator.recipes.schema import MAX_BATCH, Model, Recipe, Schedule, Training
from configurator.sizing import step_law
from configurator.sizing.counts import non_embedding_parameters
from configurator.sizing.round_numbers import ratio_between

TOKENS_PER_PARAMETER = 20  # about compute-optimal: Hoffmann et al. (arXiv:2203.15556)
FAR_FROM_LAW = 2  # a rate or batch off by this factor costs about 0.5% of loss
MAX_LAW_LR = 1  # beyond this the formula has plainly lost its meaning


def law_sequences(training: Training) -> float:
    """Return the law's batch in sequences, unrounded."""
    return min(max(step_law.batch_tokens(training.tokens) / training.seq, 1), MAX_BATCH)


def with_law(model: Model, training: Training, typed: Mapping[str, Any]) -> Training:
    """Return the settings with the law's rate, batch and schedule, except those in `typed`."""
    lr = training.lr if "lr" in typed else step_law.peak_lr(model, training.tokens)
    if lr > MAX_LAW_LR and "lr" not in typed:
        raise InputError(
            f"{step_law.NAME} gives lr={lr:g} for {_job(model, training)}, which cannot train. "
            "Set lr, or lower tokens."
        )
    # Our usual warm-up and decay are the law's. A tiny peak still decays, to the usual tenth.
    min_fraction = min(float(f"{step_law.FINAL_LR / lr:.15g}"), Schedule.min_lr_fraction)
    kept = {key: getattr(training.schedule, key) for key in typed.get("schedule", ())}
    return replace(
        training,
        lr=lr,
        gbs=training.gbs if "gbs" in typed else round(law_sequences(training)),
        schedule=replace(Schedule(min_lr_fraction=min_fraction), **kept),
    )


def following_notes(recipe: Recipe, typed: Collection[str]) -> list[str]:
    """Return notes on which settings follow Step Law, and whether it is extrapolated."""
    model, training = recipe.model, recipe.training
    free = ", ".join(key for key in ("lr", "gbs") if key not in typed)
    what = f"{free} and the schedule's defaults" if free else "Only the schedule's defaults"
    notes = [f"{what} follow {step_law.NAME}, for {_job(model, training)}.{_extrapolation(recipe)}"]
    best = law_sequences(training)
    if "gbs" not in typed and training.gbs != round(best):
        note = (
            f"The law's batch of {round(best)} moves to gbs={training.gbs}, which divides well "
            f"for gpus={recipe.cluster.gpus}."
        )
        if ratio_between(training.gbs, best) > LAW_BATCH_RATIO:
            note += " No nearer batch has a legal layout, so expect a higher loss."
        notes.append(note)
    return notes


def unused_notes(recipe: Recipe, mbs: int) -> list[str]:
    """Return why a recipe does not follow the law, although `sizing=scaling` was asked for."""
    if recipe.training.mode != "pretrain":
        reason = (
            f"is for pretraining, so lr, gbs and the schedule are mode={recipe.training.mode}'s"
        )
    elif not step_law.applies_to(recipe.model):
        reason = "was measured only on decoders, so lr, gbs and the schedule stay the model's own"
    else:
        law = _law_settings(recipe, mbs)
        settings = " ".join(f"{key}={value:g}" for key, value in law.items())
        note = f"A stored recipe keeps its lr, gbs and schedule. {step_law.NAME} gives {settings}."
        return [note + _extrapolation(recipe)]
    return [f"This run has {_job(recipe.model, recipe.training)}. {step_law.NAME} {reason}."]


def distance_notes(recipe: Recipe, typed: Collection[str], mbs: int) -> list[str]:
    """Return a line if a default rate or batch is far from the law, where that was measured."""
    model, training = recipe.model, recipe.training
    if training.mode != "pretrain" or training.init:
        return []
    if not step_law.is_measured(model, training.tokens):
        return []
    law = _law_settings(recipe, mbs)
    far = [
        key
        for key, value in law.items()
        if key not in typed and ratio_between(getattr(training, key), value) > FAR_FROM_LAW
    ]
    if not far:
        return []
    ours = " and ".join(f"{key}={getattr(training, key):g}" for key in far)
    verb = "is" if len(far) == 1 else "are"
    theirs = " ".join(f"{key}={law[key]:g}" for key in far)
    return [
        f"The default {ours} {verb} far from {step_law.NAME}, which gives {theirs} for this size "
        "and these tokens. Set that, or use sizing=scaling."
    ]


def _law_settings(recipe: Recipe, mbs: int) -> dict[str, float]:
    training = recipe.training
    return {
        "lr": step_law.peak_lr(recipe.model, training.tokens),
        "gbs": law_batches(law_sequences(training), recipe.cluster.gpus, mbs)[0],
    }


def _extrapolation(recipe: Recipe) -> str:
    """Return a sentence to append where the law was not measured, and otherwise nothing."""
    model, training = recipe.model, recipe.training
    if step_law.is_measured(model, training.tokens) and not training.init:
        return ""
    measured = step_law.measured_range(model)
    start = ", from random weights" if training.init else ""
    return (
        f" That extrapolates: it was measured on {measured.models} of {measured.parameters} "
        f"parameters and {measured.tokens} tokens{start}."
    )


def _job(model: Model, training: Training) -> str:
    def billions(count: int) -> str:
        return f"{float(f'{count / 1e9:.3g}'):g}B"

    size = billions(non_embedding_parameters(model))
    return f"{size} parameters without embeddings and {billions(training.tokens)} tokens"
