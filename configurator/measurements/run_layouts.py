"""The layout of a row of a run table, or the layouts that it may have had."""

import re
from dataclasses import replace

from configurator.cost.calibration import shipped_calibration
from configurator.cost.job import Job
from configurator.cost.split_candidates import own_split_options, split_options
from configurator.errors import InputError, shown
from configurator.layouts.rules import data_parallel
from configurator.layouts.space import divisors
from configurator.layouts.splits import Split
from configurator.measurements.run_software import layout_features
from configurator.measurements.table import Cells, given
from configurator.megatron import layer_patterns
from configurator.recipes.schema import MAX_LAYERS, Layout, Recipe


def layouts_of(cells: Cells, recipe: Recipe, job: Job) -> tuple[Layout, ...]:
    gpus, gbs, layers = recipe.cluster.gpus, recipe.training.gbs, recipe.model.layers
    layout = Layout(
        **given(cells, "tp", "pp", "vpp", "cp", "ep", "mbs", "zero", "offload"),
        **given(cells, "recompute_modules", "activation_offload"),
        **layout_features(cells, recipe, job.software.stack),
        recompute_layers=cells.get("recompute_layers") or None,
    )
    implied = "selective" if layout.recompute_modules else "none"
    model_gpus = layout.tp * layout.pp * layout.cp
    if gpus % model_gpus:
        raise InputError(f"tp x pp x cp = {model_gpus} does not divide gpus={gpus}.")
    if layout.pp * layout.vpp > 2 * MAX_LAYERS:
        raise InputError(f"pp x vpp is above the limit of {2 * MAX_LAYERS} chunks.")
    if layout.ep > max(recipe.model.experts, 1):
        raise InputError(f"ep={layout.ep} is above the {recipe.model.experts} experts.")
    splits_experts = layout.ep == 1 or cells.get("framework") != "megatron-bridge"
    layout = replace(
        layout,
        dp=data_parallel(gpus, layout),
        etp=cells.get("etp", layout.tp if splits_experts else 1) if recipe.model.experts else 1,
        sequence_parallel=layout.tp > 1 and cells.get("sequence_parallel", True),
        recompute=cells.get("recompute", "full" if layout.recompute_layers else implied),
    )
    options = [layout]
    if "mbs" not in cells:
        per_replica = max(gbs // layout.dp, 1)
        depths = divisors(max(layers // layout.pp, 1)) if layout.pp > 1 else [1]
        options = [
            replace(layout, mbs=mbs, vpp=vpp, recompute=recompute)
            for mbs in divisors(per_replica)[:8]
            for vpp in ([layout.vpp] if "vpp" in cells else depths)
            for recompute in ([layout.recompute] if "recompute" in cells else ["none", "full"])
            if "vpp" in cells or vpp == 1 or per_replica // mbs % layout.pp == 0
        ]
    elif "framework" in cells and layout.recompute == "none" and "recompute" not in cells:
        chunk = layers // (layout.pp * layout.vpp)
        some = {quarters * chunk // 4 or None for quarters in range(4)}
        options.append(replace(layout, recompute="selective"))
        options += [
            replace(layout, recompute="full", recompute_layers=n) for n in sorted(some, key=str)
        ]
    return tuple(
        replace(option, vpp=len(split.chunk_layers[0]), **split._asdict())
        for option in options
        for split in _splits(cells, recipe, job, option)
    )


def _shared_evenly(total: int, parts: int) -> tuple[int, ...]:
    return tuple(total // parts + (n >= parts - total % parts) for n in range(parts))


def _splits(cells: Cells, recipe: Recipe, job: Job, layout: Layout) -> tuple[Split, ...]:
    layers, pp, vpp = recipe.model.layers, layout.pp, layout.vpp
    if pp == 1:
        return (Split((_shared_evenly(layers, vpp),)),)
    if "pipeline_layout" in cells:
        return (_written_split(cells["pipeline_layout"], layers, pp),)
    # A run of another framework has the even split; one of our own recipes, the planner's.
    if "framework" in cells:
        ours = split_options(recipe, pp, vpp, None)
    else:
        ours = own_split_options(recipe, job, layout, shipped_calibration().constants)
    if "stage_layers" not in cells and ours:
        return ours[-1:] if "framework" in cells else ours
    stages = _shared_evenly(layers, pp)
    if "stage_layers" in cells:
        stages = tuple(map(int, re.findall(r"\d{1,6}", cells["stage_layers"])))
    if len(stages) != pp or sum(stages) != layers:
        raise InputError(
            f"stage_layers={shown(cells['stage_layers'])} must be pp={pp} numbers that add up "
            f"to {layers}."
        )
    matching = tuple(split for split in ours if tuple(map(sum, split.chunk_layers)) == stages)
    return matching or (Split(tuple(_shared_evenly(stage, vpp) for stage in stages)),)


def _written_split(text: str, layers: int, pp: int) -> Split:
    chunks = layer_patterns.chunks_in(text)
    if chunks is None or len(chunks) % pp or sum(chunks) != layers:
        raise InputError(
            f"pipeline_layout={shown(text)} must be Megatron's layout string for {layers} layers, "
            f"with a multiple of pp={pp} stages."
        )
    by_rank = tuple(tuple(chunks[rank::pp]) for rank in range(pp))
    return Split(by_rank, layer_patterns.mtp_in(text)[1] and pp > 1)
