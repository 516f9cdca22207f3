"""One job on several clusters: days, GPU-hours, efficiency and cost."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from configurator.planning.scaling import ScalingPoint
from configurator.recipes.schema import Cluster
from configurator.report.explanation import explanation_text
from configurator.report.plan_data import WrittenPlan, plan_document
from configurator.report.plan_text import describe_model, memory_cell
from configurator.report.tables import approximate, figure, rounded, short_count, table_text
from configurator.sizing.counts import parameters

EFFICIENCY_NOTE = "Efficiency is throughput per GPU, relative to the smallest cluster of that GPU."
_TEXTS = ("gpu", "node", "layout")


class Scaling(NamedTuple):
    points: Sequence[ScalingPoint]
    plans: Sequence[WrittenPlan | None]  # one for each point

    @property
    def notes(self) -> list[str]:
        """The plans' notes and problems. A note that all plans share comes once, first."""
        own = [
            [*(plan.notes if plan else ()), *filter(None, [x.problem])]
            for x, plan in zip(*self, strict=True)
        ]
        planned = [notes for notes, plan in zip(own, self.plans, strict=True) if plan]
        shared = [x for x in next(iter(planned), ()) if all(x in notes for notes in planned)]
        labelled = zip(_labels(self.points), own, strict=True)
        return shared + [
            f"{label}: {x}" for label, notes in labelled for x in notes if x not in shared
        ]


def differ_only_in_node(points: Sequence[ScalingPoint]) -> bool:
    """Return whether two of the clusters have the same GPU and the same count of it."""
    return len({(x.cluster.gpus, x.cluster.gpu.name) for x in points}) < len(points)


def node_text(cluster: Cluster) -> str:
    usual = f"{cluster.gpus_per_node} a node, {cluster.internode_gbps_per_gpu:g} Gb/s"
    return cluster.instance_type or usual


def _labels(points: Sequence[ScalingPoint]) -> list[str]:
    clusters = [point.cluster for point in points]
    if differ_only_in_node(points):
        return [f"{x.gpus} x {x.gpu.name} ({node_text(x)})" for x in clusters]
    return [f"{x.gpus} x {x.gpu.name}" for x in clusters]


def scaling_rows(scaling: Scaling) -> list[dict[str, Any]]:
    rows = []
    for point, plan in zip(*scaling, strict=True):
        best, cluster = point.best, point.cluster
        figures = {
            **{x: getattr(best, x, None) for x in ("step_seconds", "peak_memory_gib", "mfu")},
            **{x: getattr(point, x) for x in ("days", "gpu_hours", "efficiency", "cost")},
        }
        rows.append(
            {
                "gpu": cluster.gpu.name,
                "gpus": cluster.gpus,
                "nodes": cluster.nodes,
                "internode_gbps_per_gpu": cluster.internode_gbps_per_gpu,
                "instance_type": cluster.instance_type,
                "status": "no plan" if best is None else "late" if point.problem else "ok",
                "name": best and best.name,
                "gbs": best and best.recipe.training.gbs,
                **{name: x and rounded(x) for name, x in figures.items()},
                "recipe": plan and str(plan.folder / plan.recipe_files[0]),
                "problem": point.problem,
            }
        )
    return rows


def scaling_document(scaling: Scaling) -> dict[str, Any]:
    pairs = zip(scaling_rows(scaling), scaling.plans, strict=True)
    rows = [row | {"plan": plan and plan_document(plan)} for row, plan in pairs]
    return {"notes": scaling.notes, "scaling": rows}


def _table_row(point: ScalingPoint, with_node: bool) -> dict[str, Any]:
    node = {"node": node_text(point.cluster)} if with_node else {}
    row: dict[str, Any] = {"gpu": point.cluster.gpu.name, **node, "gpus": point.cluster.gpus}
    if (best := point.best) is None:
        return row | {"layout": "no plan"}
    row |= {
        "layout": best.name,
        "parameters": short_count(parameters(best.recipe.model)),
        "gbs": best.recipe.training.gbs,
        "memory GiB": memory_cell(best),
        "step s": figure(best.step_seconds),
        "MFU": f"{best.mfu:.0%}",
        "days": approximate(point.days or 0),
        "GPU-hours": approximate(point.gpu_hours or 0),
        "efficiency": f"{point.efficiency:.0%}",
    }
    return row | ({} if point.cost is None else {"cost": approximate(point.cost)})


def print_scaling(scaling: Scaling) -> None:
    plans = [plan for plan in scaling.plans if plan]
    with_node = differ_only_in_node(scaling.points)
    rows = [_table_row(point, with_node) for point in scaling.points]
    one_model = len({parameters(plan.recipe.model) for plan in plans}) == 1
    titles = [x for x in max(rows, key=len) if x != "parameters" or not one_model]
    training = plans[0].recipe.training
    lines = [describe_model(plans[0].recipe)] if one_model else []
    lines += [
        f"Assumes seq {training.seq} and {short_count(training.tokens)} tokens, without restarts",
        "",
        table_text([{x: row.get(x, "") for x in titles} for row in rows], left=_TEXTS),
        "",
        EFFICIENCY_NOTE,
        *scaling.notes,
    ]
    for label, plan in zip(_labels(scaling.points), scaling.plans, strict=True):
        if plan and plan.explanation:
            lines += ["", label, explanation_text(plan.explanation, plan.plan.best), ""]
    print("\n".join(lines))
