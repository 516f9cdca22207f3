"""A row of a run table as a job and a layout. docs/formats.md states the defaults."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any

from configurator.blocks.lora_targets import targets_of
from configurator.cost.job import Job, job_of
from configurator.errors import InputError
from configurator.fields import OneOf, Range, checked_as, stored_fields
from configurator.layouts.lora_rules import target_refusals
from configurator.measurements.run_layouts import layouts_of
from configurator.measurements.run_models import model_of
from configurator.measurements.run_software import grad_precision_of, software_of
from configurator.measurements.table import COLUMNS, Cells, Row, given, required
from configurator.recipes.hardware import cluster_with, shipped_gpu
from configurator.recipes.limits import Width
from configurator.recipes.lora import USUAL_LORA_RANK
from configurator.recipes.schema import (
    Kernels,
    Launch,
    Layout,
    Model,
    Recipe,
    Schedule,
    Training,
)

_Mode = Annotated[str, OneOf("pretrain", "finetune", "sft", "lora")]
_Optimizer = Annotated[str, OneOf("adamw", "muon")]
_GradPrecision = Annotated[str, OneOf("fp32", "bf16", "fp16")]
_OUTCOME_COLUMNS = {
    "status": Annotated[str, OneOf("ok", "oom", "crash", "failed", "timeout", "no_metric")],
    "step_seconds": Annotated[float, Range(1e-6, 10**7)],
    "peak_memory_gib": Annotated[float, Range(1e-6, 10**7)],
    "peak_reserved_gib": Annotated[float, Range(1e-6, 10**7)],
    "memory_kind": Annotated[str, OneOf("allocated", "reserved", "nvidia-smi")],
    "memory_rank": Annotated[str, OneOf("max", "first", "last", "unknown")],
}


@dataclass(frozen=True)
class Run:
    row: Row
    recipe: Recipe  # without the layout
    job: Job
    # More than one where the layout is not fully known; the fastest that fits stands for the run.
    layouts: tuple[Layout, ...]
    status: str = "ok"
    step_seconds: float | None = None
    peak_memory_gib: float | None = None
    peak_reserved_gib: float | None = None
    memory_kind: str = "nvidia-smi"
    memory_rank: str = "max"


def run_of(row: Row, gpu_named: Callable[[str], Cells] = shipped_gpu) -> Run:
    """Return the run that a row describes, or raise `InputError` if there can be none."""
    cells = row.cells
    if row.error:
        raise InputError(row.error)
    for name in required(cells):
        if not cells.get(name):
            raise InputError(f"{name} is empty or 0, and has no default.")
    recipe = _recipe(cells, gpu_named(cells["gpu"]))
    job = _job(cells, recipe)
    layouts = layouts_of(cells, recipe, job)
    outcome = {
        name: checked_as(name, cells[name], kind)
        for name, kind in _OUTCOME_COLUMNS.items()
        if name in cells
    }
    return Run(row, recipe, job, layouts, **outcome)


def _job(cells: Cells, recipe: Recipe) -> Job:
    mode = checked_as("mode", cells.get("mode", "pretrain"), _Mode)
    is_lora = mode == "lora"
    rank = checked_as("lora_rank", cells.get("lora_rank", USUAL_LORA_RANK), Width) if is_lora else 0
    grads = checked_as("grad_precision", grad_precision_of(cells, recipe), _GradPrecision)
    software = software_of(cells, recipe)
    if is_lora and (targets := tuple(cells.get("lora_targets", "").split())):
        adapters = replace(recipe.training, mode=mode, lora_rank=rank, lora_targets=targets)
        recipe = replace(recipe, training=adapters)
        if reasons := target_refusals(recipe):
            raise InputError(f"{reasons[0]}.")
    return replace(
        job_of(recipe, software, lora_rank=rank),
        grad_bytes=4 if grads == "fp32" else 2,
        muon=checked_as("optimizer", cells.get("optimizer", "adamw"), _Optimizer) == "muon",
        balanced_routing=cells.get("balanced_routing", "framework" in cells),
        early_routing=cells.get("balanced_routing") is False,
        packed=mode in ("sft", "lora"),
    )


def planned_run(name: str, recipe: Recipe) -> Run:
    """Return a recipe with a legal layout as a run that has not been measured yet."""
    chunks = recipe.layout.chunk_layers or ((recipe.model.layers,),)
    layout = replace(recipe.layout, chunk_layers=chunks)
    return Run(Row(name, {}, None), recipe, job_of(recipe), (layout,))


def cells_of(recipe: Recipe) -> dict[str, Any]:
    """Return a recipe as a row of a run table, as far as the table has columns for it."""
    model, training, cluster, layout = recipe.model, recipe.training, recipe.cluster, recipe.layout
    planned = planned_run("", recipe)
    halved = "fp16" if training.precision == "fp16" else "bf16"
    fields = vars(model) | vars(training) | vars(cluster) | vars(layout)
    software, targets = planned.job.software, targets_of(model, training)
    del fields["lora_targets"]  # only rows of LoRA have the column
    return {
        "model": model.name,
        **{name: _cell(x) for name, x in fields.items() if name in COLUMNS},
        **({"lora_targets": _cell(targets)} if targets else {}),
        "optimizer": training.optimizer.name,
        "fp8_recipe": software.fp8_recipe if training.precision == "fp8" else None,
        "expandable_segments": software.expandable_segments,
        "release": recipe.launch.own_megatron if recipe.launch.runs_megatron else None,
        "gpu": cluster.gpu.name,
        "grad_precision": "fp32" if planned.job.grad_bytes == 4 else halved,
        "stage_layers": " ".join(str(sum(rank)) for rank in planned.layouts[0].chunk_layers or ()),
        "engine": recipe.launch.engine,
        **({"model_fields": _fields_without_columns(model)} if model.has_extensions else {}),
    }


def _cell(value: Any) -> Any:
    return " ".join(value) if isinstance(value, tuple) else value


def _fields_without_columns(model: Model) -> str:
    left_out = (*COLUMNS, "name", "padded_vocab")
    values = {name: x for name, x in stored_fields(model).items() if name not in left_out}
    return json.dumps(values, default=stored_fields)


def _recipe(cells: Cells, gpu_fields: Cells) -> Recipe:
    model = model_of(cells)
    nodes = given(cells, "gpus", "gpus_per_node", "internode_gbps_per_gpu")
    cluster = cluster_with({**gpu_fields, **nodes})
    training = Training(
        seq=cells["seq"],
        decoder_seq=cells.get("decoder_seq") or -(-cells["seq"] // 4)
        if model.decoder_layers
        else None,
        gbs=cells["gbs"],
        precision=cells.get("precision", cluster.gpu.usual_precision),
        **given(cells, "optimizer_state_precision"),
        # None of these has a part in the cost of a step.
        lr=1e-4,
        tokens=1,
        schedule=Schedule(warmup_steps=0),
    )
    kernels = Kernels(**given(cells, "fp8_recipe", "context_exchange"))
    launch = Launch(**given(cells, "engine"))
    return Recipe(model=model, training=training, cluster=cluster, kernels=kernels, launch=launch)
