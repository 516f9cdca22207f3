"""Rewrites a recipe for another layout. Every candidate's recipe is made here."""

from dataclasses import replace
from typing import Any

from configurator.cost.calibration import shipped_calibration
from configurator.cost.job import job_of
from configurator.cost.split_candidates import own_split_options
from configurator.errors import InputError, suggestion
from configurator.layouts.columns import AXES
from configurator.layouts.pins import RECOMPUTE_DETAILS
from configurator.layouts.rules import data_parallel
from configurator.layouts.splits import Split
from configurator.planning.launch_estimate import reasons_against
from configurator.recipes.schema import Layout, Recipe
from configurator.sizing.counts import padded

_NEEDING_EP = ("dispatcher", "ep_overlap")


def modify_cfg(base: Recipe, **layout: Any) -> Recipe | None:
    """Return a copy of `base` with the layout changed, or None if that is not legal.

    The keys are the search's axes, `chunk_layers` and `mtp_before_loss`. What is not given stays
    as in `base`, but for what has to follow: `dp`, the pipeline split, `vpp` when the pipeline
    goes, the dispatcher and its overlap when `ep` does, and sequence parallelism when `tp` changes.
    `why_illegal` gives the reasons for a None. Whether the result fits is for `plan` to say.
    """
    recipe = rewritten(base, layout)
    return None if reasons_against(recipe) else recipe


def why_illegal(base: Recipe, **layout: Any) -> list[str]:
    """Return each rule that `modify_cfg(base, **layout)` would break; empty if it is legal."""
    return reasons_against(rewritten(base, layout))


def _likely_split(base: Recipe, layout: Layout) -> dict[str, Any]:
    values = shipped_calibration().constants
    options = own_split_options(base, job_of(base), layout, values)
    return (options[0] if options else Split(())).layout_fields


def rewritten(base: Recipe, changes: dict[str, Any]) -> Recipe:
    """Return `base` with the layout changed, whether or not that is legal."""
    keys = (*AXES, *Split._fields)
    for key in changes:
        if key not in keys:
            raise InputError(f"{key} is not part of a layout. {suggestion(key, keys)}")
    model, training, old = base.model, base.training, base.layout
    new = replace(old, **changes)
    if "vpp" not in changes and new.pp == 1 < old.pp:
        new = replace(new, vpp=1)
    following: dict[str, Any] = {"dp": data_parallel(base.cluster.gpus, new)}
    if "sequence_parallel" not in changes and new.tp != old.tp:
        lengths = (training.seq // new.cp, training.decoder_seq or 0)
        following["sequence_parallel"] = new.tp > 1 and not any(n % new.tp for n in lengths)
    if "etp" not in changes and model.experts and new.ep == 1:
        following["etp"] = new.tp
    for axis, mode in RECOMPUTE_DETAILS.items():
        if "recompute" not in changes and changes.get(axis):
            following["recompute"] = mode
    for axis, mode in RECOMPUTE_DETAILS.items():
        if axis not in changes and following.get("recompute", new.recompute) != mode:
            following[axis] = None
    if new.ep == 1 < old.ep:
        following |= {x: getattr(Layout, x) for x in _NEEDING_EP if x not in changes}
    if "chunk_layers" not in changes and (new.pp, new.vpp) != (old.pp, old.vpp):
        following |= _likely_split(base, replace(new, **following))
    elif "mtp_before_loss" not in changes and "chunk_layers" in changes:
        following["mtp_before_loss"] = False
    if model.padded_vocab is None:
        model = replace(model, padded_vocab=padded(model.vocab, min(new.tp, model.heads)))
    return replace(base, model=model, layout=replace(new, **following))
