"""A plan as a person reads it: what was assumed, the ranking, and what to type next."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from configurator.blocks.lora_targets import targets_of
from configurator.cost.calibration import RANGE_COVERAGE, shipped_calibration
from configurator.launchers import launch_hint
from configurator.launchers.shell import quoted
from configurator.layouts.software import PLANNED_STACK
from configurator.megatron.releases import OLDEST, series
from configurator.planning.launch_estimate import launched_job
from configurator.planning.ranking import Candidate
from configurator.recipes.kernels import kernels_of
from configurator.recipes.schema import Recipe
from configurator.report.architecture import layer_lines, split_lines
from configurator.report.explanation import explanation_text
from configurator.report.features import extra_lines, other_settings
from configurator.report.plan_data import WrittenPlan
from configurator.report.tables import approximate, figure, short_count, table_text
from configurator.sizing.counts import active_parameters, adapter_parameters, parameters

RANGE_NOTES = (
    f"Ranges cover about {RANGE_COVERAGE:.0%} of the published runs that we tested against.",
    "To narrow them, run configure calibrate on about five of your Megatron logs.",
)


def describe_model(recipe: Recipe) -> str:
    """Return the model's size and shape on one line. It also heads every generated file."""
    model = recipe.model
    size = f"{short_count(parameters(model))} parameters"
    depth = f"{model.layers}+{model.decoder_layers}" if model.decoder_layers else model.layers
    heads = f"{model.heads} heads"
    if model.kv_heads != model.heads:
        heads += f" ({model.kv_heads} KV)"
    ffn = f"FFN {model.active_ffn}"
    if model.experts:
        size += f" ({short_count(active_parameters(model))} active)"
        ffn = f"top {model.top_k} of {model.experts} experts of {ffn}"
    shape = f"{depth} layers, hidden {model.hidden}, {heads}, {ffn}"
    return f"{model.name}: {size}, {shape}, lr {recipe.training.lr:g}"


def adapter_lines(recipe: Recipe) -> list[str]:
    model, training = recipe.model, recipe.training
    if not training.lora_rank:
        return []
    count = adapter_parameters(recipe)
    return [
        f"LoRA of rank {training.lora_rank} on {', '.join(targets_of(model, training))}: "
        f"{short_count(count)} trainable parameters ({count / parameters(model):.2%})"
    ]


def assumptions(recipe: Recipe) -> str:
    training, cluster, software = recipe.training, recipe.cluster, launched_job(recipe).software
    network = f" at {cluster.internode_gbps_per_gpu:g} Gb/s a GPU" if cluster.nodes > 1 else ""
    attention = "fused" if software.fused_attention else "unfused"
    layers = "Transformer Engine" if software.stack == PLANNED_STACK else "torch's own layers"
    if not recipe.launch.runs_megatron:
        layers = "transformers' layers"
        if not cluster.gpu.is_cpu:
            network += f", {cluster.node_memory_gib:.0f} GiB a host"
    precision = f"{training.precision} with {training.grad_precision} gradients"
    if fp8_recipe := kernels_of(recipe).fp8_recipe:
        precision = precision.replace(" with", f" ({fp8_recipe}) with")
    if training.optimizer_state_precision != "fp32":
        precision += f" and {training.optimizer_state_precision} moments"
    needs = [layers]
    if recipe.model.experts and recipe.launch.runs_megatron:
        needs += cluster.libraries
    if recipe.launch.own_megatron != OLDEST:
        needs.append(f"Megatron {series(recipe.launch.own_megatron)} or later")
    gbs = f"{training.batches[0]} to {training.gbs}" if training.batch_grows else training.gbs
    return (
        f"Assumes {cluster.gpus} x {cluster.gpu.name}{network}, seq {training.seq}, "
        f"gbs {gbs}, {short_count(training.own_tokens)} tokens, {precision}, "
        f"{', '.join(needs)}, {attention} attention"
    )


def memory_cell(candidate: Candidate) -> str:
    limit_gib = candidate.recipe.cluster.rank_memory_gib
    return f"{'!' if candidate.tight else ''}{candidate.peak_memory_gib:.1f}/{limit_gib:.1f}"


def _rows(written: WrittenPlan, others: Sequence[str]) -> list[dict[str, Any]]:
    candidates = written.plan.candidates
    optional = ("vpp", "cp", "ep", "etp")
    used = [axis for axis in optional if any(getattr(c.layout, axis) > 1 for c in candidates)]
    offloads = any(c.layout.offload != "none" for c in candidates)
    return [
        {
            "#": f"{rank}{'~' if rank > 1 and written.ties_with_best(c) else ' '}",
            **{axis: getattr(c.layout, axis) for axis in ("tp", "pp", *used, "dp", "mbs", "zero")},
            "sp": "yes" if c.layout.sequence_parallel else "no",
            "recompute": c.layout.recompute,
            **({"offload": c.layout.offload} if offloads else {}),
            "memory GiB": memory_cell(c),
            "step s": figure(c.step_seconds),
            "range s": "-".join(map(figure, c.step_seconds_range)),
            "tokens/s": short_count(c.tokens_per_second),
            "MFU": f"{c.mfu:.0%}",
            "days": approximate(written.days(c)),
            **({} if written.price is None else {"cost": approximate(written.costs(c)["cost"])}),
            **({"other settings": others[rank - 1]} if any(others) else {}),
        }
        for rank, c in enumerate(candidates, start=1)
    ]


def ranking_notes(written: WrittenPlan, tie: str, tight: str) -> list[str]:
    """Explain the marks in a ranking. `tie` and `tight` name them as the table does."""
    plan, recipe = written.plan, written.recipe
    lines: list[str] = []
    is_shipped = plan.best._estimate.calibration == shipped_calibration()
    if recipe.launch.runs_megatron and is_shipped and not recipe.cluster.gpu.is_cpu:
        lines += RANGE_NOTES
    if any(map(written.ties_with_best, plan.candidates[1:])):
        lines.append(f"{tie} marks a tie with #1: the estimates are too close to tell apart.")
    if any(candidate.tight for candidate in plan.candidates):
        lines.append(f"{tight} marks a tight fit: it could still run out of memory.")
    if reason := why_not_the_fastest(plan.candidates):
        lines.append(reason)
    if recipe.training.is_on_chats:
        lines.append("Times are for conversations that fill a sequence. Shorter ones run faster.")
    return [*lines, *_phase_lines(plan.best), *split_lines(recipe)]


def why_not_the_fastest(candidates: Sequence[Candidate]) -> str | None:
    """Return why #1 is ranked above a faster #2, or None if #1 is the fastest."""
    best, fastest = candidates[0], min(candidates, key=lambda x: x.step_seconds)
    if best.step_seconds <= fastest.step_seconds * (1 + 1e-6):
        return None
    if fastest.tight and not best.tight:
        return "#2 is slightly faster, but #1 has more memory headroom."
    return "#2 is slightly faster, but #1 is simpler or less risky."


def _phase_lines(best: Candidate) -> list[str]:
    if not best.recipe.training.batch_grows:
        return []
    return [
        "Step times and rates are for the last batch size; days add up all of them. For #1:",
        *(
            f"  gbs {x.gbs}: {x.steps:,} steps of {figure(x.step_seconds)} s, "
            f"{approximate(x.days)} days"
            for x in best.phases
        ),
    ]


def stated_rate_notes(written: WrittenPlan) -> list[str]:
    if not written.stated_tflops:
        return []
    return [
        f"By the rule of thumb at {written.stated_tflops:g} TFLOP/s a GPU it takes "
        f"{approximate(written.days(written.plan.best))} days; the predicted step time gives "
        f"{approximate(written.plan.best.days)} days."
    ]


def print_plan(written: WrittenPlan, page: Path | None) -> None:
    plan, recipe = written.plan, written.recipe
    print(describe_model(recipe), *layer_lines(recipe.model), *adapter_lines(recipe), sep="\n")
    print(assumptions(recipe), "", sep="\n")
    others = other_settings([candidate.layout for candidate in plan.candidates])
    rows = _rows(written, others.cells)
    print(table_text(rows, left=["recompute", "offload", "other settings"], bold_first=True))
    shown = f"These are the best {len(rows)}" if len(rows) > 1 else "This is the best"
    lines = ["", *others.lines, f"{shown} of {plan.considered:,} legal layouts evaluated."]
    lines += [*ranking_notes(written, "~", "!"), *stated_rate_notes(written)]
    lines += extra_lines(written.extras or ())
    recipe_file = quoted(str(written.folder / written.recipe_files[0]))
    lines += written.notes
    if written.explanation:
        lines += ["", explanation_text(written.explanation, plan.best), ""]
    if page:
        lines.append(f"Report: {quoted(str(page))}")
    lines.append(f"Recipe: {recipe_file}")
    if written.support.obstacles:
        lines.append(f"There is no launch script. Next: configure check {recipe_file}")
    else:
        lines.append(launch_hint(recipe, str(written.folder)))
    print("\n".join(lines))
