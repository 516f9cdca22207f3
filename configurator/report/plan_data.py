"""A plan as JSON and as CSV rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from configurator.blocks.lora_targets import targets_of
from configurator.engines import command_of, engine_for
from configurator.engines.command import JOB_FOLDER, Support, Under, support_notes
from configurator.engines.environment import environment
from configurator.engines.initial_weights import WEIGHTS
from configurator.engines.megatron_saving import save_host_gib_of
from configurator.fields import stored_fields
from configurator.layouts.columns import AXES
from configurator.layouts.pins import pin_text
from configurator.planning.explaining import Explanation
from configurator.planning.extras import Extra
from configurator.planning.ranking import Candidate, Plan
from configurator.planning.scaling import ScalingPoint
from configurator.recipes.kernels import kernels_of
from configurator.recipes.schema import Recipe
from configurator.report.explanation import explanation_data
from configurator.report.tables import rounded
from configurator.sizing.counts import (
    active_parameters,
    adapter_parameters,
    mtp_parameters,
    non_embedding_parameters,
    parameters,
)
from configurator.sizing.selection import BANDS


@dataclass(frozen=True)
class WrittenPlan:
    plan: Plan
    folder: Path
    recipe_files: Sequence[str]  # in `folder`, one for each candidate
    support: Support
    stated_tflops: float | None
    stated_rate_days: float | None
    price: float | None = None  # of a GPU for an hour
    explanation: Explanation | None = None
    sizing: str = BANDS
    extras: Sequence[Extra] | None = None  # None where they were not looked for

    @property
    def recipe(self) -> Recipe:
        return self.plan.best.recipe

    @property
    def notes(self) -> list[str]:
        notes = [*self.plan.notes, *hardware_notes(self.plan.best), *support_notes(self.support)]
        if not self.support.obstacles:
            notes += engine_for(self.recipe).plan_notes(self.recipe)
        return notes

    @property
    def counted_size(self) -> dict[str, int]:
        """The parameters without embeddings, where that is what `size` counts."""
        count = non_embedding_parameters(self.recipe.model)
        return {} if self.sizing == BANDS else {"non_embedding_parameters": count}

    def point(self, candidate: Candidate) -> ScalingPoint:
        """Return a candidate's days, GPU-hours and cost."""
        cluster = candidate.recipe.cluster
        return ScalingPoint(cluster, candidate, self.days(candidate), None, self.price)

    def ties_with_best(self, candidate: Candidate) -> bool:
        best = self.plan.best
        tie_share = best._estimate.calibration.tie_share
        return candidate.step_seconds <= best.step_seconds * (1 + tie_share)

    def days(self, candidate: Candidate) -> float:
        return candidate.days if self.stated_rate_days is None else self.stated_rate_days

    def costs(self, candidate: Candidate) -> dict[str, float]:
        """Return the GPU-hours and the cost, or nothing if no price was given."""
        point = self.point(candidate)
        figures = {"gpu_hours": point.gpu_hours, "cost": point.cost}
        return {} if self.price is None else {key: rounded(x or 0) for key, x in figures.items()}


def is_measured(candidate: Candidate) -> bool:
    return candidate._estimate.calibration.covers(candidate.recipe)


def hardware_notes(candidate: Candidate) -> list[str]:
    if candidate.recipe.cluster.gpu.is_cpu:
        return ["Times on a CPU are rough guesses. The ranks share this machine's memory equally."]
    recipe = candidate.recipe
    lacking = f"on {recipe.cluster.gpu.name}"
    if not recipe.launch.runs_megatron:
        lacking = f"of engine={recipe.launch.engine}"
    note = (
        f"There are no measurements {lacking}, so times are extrapolated. "
        "To improve them, run configure calibrate on a few of your logs."
    )
    notes = [] if is_measured(candidate) else [note]
    return [*notes, *candidate._estimate.calibration.feature_notes(recipe)]


def layout_data(recipe: Recipe) -> dict[str, Any]:
    chunks = [list(rank) for rank in recipe.chunk_layers]
    values = {key: value for key, value in vars(recipe.layout).items() if key in ("dp", *AXES)}
    if recipe.model.mtp_layers:
        values["mtp_before_loss"] = recipe.layout.mtp_before_loss
    return {**values, "stage_layers": list(map(sum, chunks)), "chunk_layers": chunks}


def _layout_cells(recipe: Recipe) -> dict[str, Any]:
    values = layout_data(recipe)
    del values["chunk_layers"]
    return {key: pin_text(key, x) if isinstance(x, tuple) else x for key, x in values.items()}


def _extra_data(extra: Extra) -> dict[str, Any]:
    return {
        "setting": extra.setting,
        "speedup": rounded(extra.speedup),
        "changes_numerics": extra.changes_numerics,
        "name": extra.best.name,
        "step_seconds": rounded(extra.best.step_seconds),
    }


def estimate_data(candidate: Candidate) -> dict[str, Any]:
    return {
        "step_seconds": rounded(candidate.step_seconds),
        "step_seconds_range": list(map(rounded, candidate.step_seconds_range)),
        "peak_memory_gib": rounded(candidate.peak_memory_gib),
        "tight": candidate.tight,
        "tokens_per_second": rounded(candidate.tokens_per_second),
        "mfu": rounded(candidate.mfu),
        "days": rounded(candidate.days),
    }


def _phase_data(candidate: Candidate) -> dict[str, Any]:
    if not candidate.recipe.training.batch_grows:
        return {}
    phases = [
        x._asdict() | {"step_seconds": rounded(x.step_seconds), "days": rounded(x.days)}
        for x in candidate.phases
    ]
    return {"phases": phases}


def _rare_training_data(recipe: Recipe) -> dict[str, Any]:
    """Return the keys of `training` that only some jobs have."""
    training = recipe.training
    values = {
        "mode": training.is_on_chats and training.mode,
        "lora_rank": training.lora_rank,
        "lora_targets": targets_of(recipe.model, training),
        "batch_schedule": training.batch_schedule,
        "branch": training.branch,
        "branch_tokens": training.branch and training.own_tokens,
    }
    return {key: value for key, value in values.items() if value}


def _trainable_data(recipe: Recipe) -> dict[str, int]:
    return {"trainable_parameters": adapter_parameters(recipe)} if recipe.training.lora_rank else {}


def _breakdown_data(candidate: Candidate) -> dict[str, Any]:
    def items(values: dict[str, float]) -> dict[str, float]:
        return {name: rounded(value) for name, value in values.items()}

    estimate = candidate._estimate
    return {
        "seconds_by_item": items(estimate.seconds),
        "stage_memory_gib": [items(stage) for stage in estimate.stage_gib],
    }


def _command_data(written: WrittenPlan, recipe: Recipe) -> dict[str, Any]:
    """Return Megatron-LM's flags and environment, under any engine that runs Megatron's models."""
    if not recipe.launch.runs_megatron:  # its ZeRO stages are not Megatron's
        return {"megatron_args": None, "env": dict(recipe.launch.env)}
    env = recipe.launch.env if written.support.obstacles else environment(recipe)
    extra_args = () if recipe.launch.engine == "bridge" else recipe.launch.extra_args
    launch = replace(recipe.launch, engine="megatron-lm", extra_args=extra_args)
    recipe = replace(recipe, launch=launch)
    if recipe.training.is_on_chats or engine_for(recipe).support(recipe).obstacles:
        return {"megatron_args": None, "env": dict(env)}
    command = command_of(recipe)

    folders = {JOB_FOLDER: written.folder, WEIGHTS.variable: Path(recipe.training.init or "")}
    words = [
        str(folders[x.variable] / x.name) if isinstance(x, Under) else x for x in command.arguments
    ]
    return {"megatron_args": words, "env": dict(command.env)}


def plan_document(written: WrittenPlan) -> dict[str, Any]:
    model, training, cluster = written.recipe.model, written.recipe.training, written.recipe.cluster
    why, save_gib = written.explanation, save_host_gib_of(written.recipe)
    shape = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab")
    settings = (
        "seq",
        "gbs",
        "lr",
        "tokens",
        "precision",
        "grad_precision",
        "optimizer_state_precision",
    )
    return {
        "model": {
            "name": model.name,
            "family": model.family,
            "parameters": parameters(model),
            "active_parameters": active_parameters(model),
            "mtp_parameters": mtp_parameters(model),
            **_trainable_data(written.recipe),
            **written.counted_size,
            **{name: getattr(model, name) for name in shape},
        },
        "training": {name: getattr(training, name) for name in settings}
        | _rare_training_data(written.recipe),
        "cluster": {
            "gpus": cluster.gpus,
            "gpus_per_node": cluster.gpus_per_node,
            "gpu": cluster.gpu.name,
            "memory_gib": cluster.gpu.memory_gib,
            "libraries": cluster.libraries,
            "measured": is_measured(written.plan.best),
            "save_host_gib": None if save_gib is None else rounded(save_gib),
        },
        "megatron": written.recipe.launch.megatron,
        "considered": written.plan.considered,
        "notes": written.notes,
        **({} if written.extras is None else {"extras": list(map(_extra_data, written.extras))}),
        **({"explanation": explanation_data(why, written.plan.best)} if why else {}),
        "candidates": [
            {
                "name": candidate.name,
                "recipe": str(written.folder / file),
                "layout": layout_data(candidate.recipe),
                "kernels": {"fp8_recipe": None, **stored_fields(kernels_of(candidate.recipe))},
                **estimate_data(candidate),
                "days": rounded(written.days(candidate)),
                "ties_with_best": written.ties_with_best(candidate),
                **written.costs(candidate),
                **_phase_data(candidate),
                **_breakdown_data(candidate),
                **_command_data(written, candidate.recipe),
            }
            for candidate, file in zip(written.plan.candidates, written.recipe_files, strict=True)
        ],
    }


def plan_rows(written: WrittenPlan) -> list[dict[str, Any]]:
    pairs = zip(written.plan.candidates, written.recipe_files, strict=True)
    return [
        {
            "rank": rank,
            "name": candidate.name,
            **_layout_cells(candidate.recipe),
            **estimate_data(candidate),
            "days": rounded(written.days(candidate)),
            "ties_with_best": written.ties_with_best(candidate),
            **written.costs(candidate),
            "recipe": str(written.folder / file),
        }
        for rank, (candidate, file) in enumerate(pairs, start=1)
    ]
