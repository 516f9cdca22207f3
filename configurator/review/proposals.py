"""What the planner may change in a script, and each proposal as edits to its flags."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from configurator.engines.environment import CONNECTIONS, environment
from configurator.layouts.feature_rules import FEATURE_RULES
from configurator.layouts.pins import RECOMPUTE_DETAILS
from configurator.layouts.software import Software, overlaps_tp_of, planned_software
from configurator.recipes.muon import uses_muon
from configurator.recipes.schema import Layout
from configurator.review.edits import feature_edits, layout_edits
from configurator.review.feature_conflicts import avoided_rules, refused_rules
from configurator.review.features import FEATURE_FLAGS, PLAIN, broken_features
from configurator.review.flags import Edits, Flags, Problem, Values
from configurator.review.imported import Imported, import_job
from configurator.review.layout import AXIS_FLAGS
from configurator.review.passthrough import NO_MASK

REBALANCE = "rebalance"  # the speed-up that moves layers between stages
_SPEED_UPS = ("dp_overlap", "tp_overlap", "fused_attention", "stack")
_LONGEST_CHAIN_OF_FIXES = 4
_SMALL_MASK_BYTES = 2**28


def fixes_padded_vocab(job: Imported) -> bool:
    """Return whether the padded vocabulary is the same for every tp."""
    return "--padded-vocab-size" in job.flags


def asks_for_sequence_parallel(job: Imported) -> bool:
    return "--sequence-parallel" in job.flags


def etp_follows_tp(job: Imported) -> bool:
    return bool(job.recipe.model.experts) and AXIS_FLAGS["etp"] not in job.flags


def with_fixes(job: Imported, edits: Edits) -> tuple[Edits, Imported]:
    """Return the edits with those that they call for in turn, and the job after them."""
    for _ in range(_LONGEST_CHAIN_OF_FIXES):
        after = import_job(job.script, edits) if edits else job
        fixes = [problem.fix for problem in after.flag_problems if problem.fix]
        if not fixes:
            break
        edits = {**edits, **{name: values for fix in fixes for name, values in fix.items()}}
    return edits, after


def speed_ups_for(job: Imported) -> list[str]:
    """List the kernels and overlaps that our own plans have and the script could adopt."""
    planned, own = planned_software(job.recipe), job.software
    lacking = [x for x in _SPEED_UPS if getattr(planned, x) not in (getattr(own, x), False)]
    if own.stack != planned.stack:  # Transformer Engine brings its attention and overlap with it
        lacking = [x for x in lacking if x not in ("fused_attention", "tp_overlap")]
    # No other implementation reads the legacy one's checkpoints, and fused kernels take no mask.
    is_masked = "--reset-attention-mask" in job.flags and not own.fused_attention
    has_own_layers = "--use-legacy-models" in job.flags or "--spec" in job.script.fork.flags
    if has_own_layers or is_masked:
        lacking = [x for x in lacking if x == "dp_overlap"]
    # Below this size, leaving the mask out is not worth a line of advice.
    mask_is_large = job.recipe.training.seq**2 > _SMALL_MASK_BYTES
    if own.dense_mask and mask_is_large and not is_masked:
        lacking.append("dense_mask")
    lacking = [x for x in lacking if x not in job.held]
    return [*lacking, REBALANCE] if job.recipe.layout.pp > 1 else lacking


def software_after(job: Imported, speed_ups: tuple[str, ...]) -> Software:
    planned = planned_software(job.recipe)
    names = [x for x in speed_ups if x != REBALANCE]
    if "stack" in speed_ups:
        names.append("fused_attention")
    return job.software._replace(**{name: getattr(planned, name) for name in names})


def _held_features(job: Imported) -> set[str]:
    """Return the features that the script has, and those that may not suit its other flags."""
    recipe, flags = job.recipe, Flags(job.flags, {}, job.recipe.launch.megatron)
    held = {axis for axis in PLAIN if getattr(recipe.layout, axis) != PLAIN[axis]}
    # Recomputing is a cost and allgather an old default. Other dispatchers need a library.
    held = held - {"recompute_modules", "dispatcher"}
    if recipe.layout.dispatcher != "allgather":
        held.add("dispatcher")
    held |= {axis for axis, names in FEATURE_FLAGS.items() if set(names) & set(job.unmodelled)}
    rules = [*(rule for rule, _ in refused_rules(flags)), *avoided_rules(flags)]
    held |= {rule.axes[0] for rule in rules} & (PLAIN.keys() - {"dispatcher"})
    # A script of the user's own has to take part in these two.
    return held | {"ep_overlap", "cuda_graphs"} if recipe.launch.entrypoint else held


def without_broken_features(job: Imported) -> Edits:
    """Return the edits that turn off each feature whose rule the script breaks."""
    broken = broken_features(job.recipe, FEATURE_RULES)
    return feature_edits(job.recipe, {axis: PLAIN[axis] for axis in broken})


def held_axes(job: Imported, works: bool) -> set[str]:
    """Return the axes that no proposal may change."""
    held = _held_features(job) | set(job.held if not job.layout_problems else ())
    held -= set(_SPEED_UPS)
    balancing = job.flags.get("--moe-router-load-balancing-type", ("aux_loss",))
    by_micro_batch = "aux_loss" in balancing or "--moe-expert-capacity-factor" in job.flags
    if works and job.recipe.model.experts and by_micro_batch:  # the router would learn otherwise
        held.add("mbs")
    if "--sft" in job.flags:  # some releases take only one packed sequence at a time
        held.add("mbs")
    return held | (set(RECOMPUTE_DETAILS) if "recompute" in held else set())


def edits_for(job: Imported, new: Mapping[str, Any], speed_ups: tuple[str, ...]) -> Edits:
    """Return the edits that give the script the layout `new` and the speed-ups."""
    flags, old = job.flags, job.recipe.layout
    implied = {
        **vars(old),
        "sequence_parallel": asks_for_sequence_parallel(job) and new["tp"] > 1,
        "etp": new["tp"] if etp_follows_tp(job) else old.etp,
    }
    changes = {name: value for name, value in new.items() if value != implied[name]}
    if changes.keys() & (recomputation := ("recompute", *RECOMPUTE_DETAILS)):
        changes |= {name: new[name] for name in recomputation}
    has_no_split = job.layout_problems and not old.chunk_layers
    if has_no_split or changes.keys() & {"chunk_layers", "mtp_before_loss"}:
        changes |= {name: new[name] for name in ("chunk_layers", "mtp_before_loss") if name in new}
    edits: dict[str, Values | None] = dict(layout_edits(flags, changes))
    recipe, software = replace(job.recipe, layout=Layout(**new)), software_after(job, speed_ups)
    if "dp_overlap" in speed_ups or (software.dp_overlap and "zero" in changes):
        edits["--overlap-grad-reduce"] = ()
        if new["zero"] and "--use-legacy-models" not in flags and not uses_muon(recipe):
            edits["--overlap-param-gather"] = ()
    if "tp_overlap" in speed_ups and overlaps_tp_of(recipe):
        edits["--tp-comm-overlap"] = ()
    if "dense_mask" in speed_ups:
        edits[NO_MASK] = ()
    if "stack" in speed_ups:
        edits |= {"--transformer-impl": ("transformer_engine",), "--spec": None}
    if software.fused_attention and not job.software.fused_attention:
        edits["--attention-backend"] = None
    if environment(recipe).get(CONNECTIONS) == "1" and max(old.tp, old.cp) == 1:
        edits[CONNECTIONS] = ("1",)
    with_old_features = replace(recipe.layout, **{axis: getattr(old, axis) for axis in PLAIN})
    edits |= feature_edits(
        replace(recipe, layout=with_old_features), {x: changes[x] for x in PLAIN if x in changes}
    )
    if "--global-batch-size" not in flags or "--decrease-batch-size-if-needed" in flags:
        edits["--global-batch-size"] = (str(job.recipe.training.gbs),)
    return edits


def effective_edits(job: Imported, edits: Edits) -> Edits:
    """Drop the edits that change nothing in the script as written, retired flags included."""
    env = {name: (value,) for name, value in job.script.launched.env.items()}
    return {x: values for x, values in edits.items() if {**env, **job.written}.get(x) != values}


def argument_starts(words: Sequence[str], engine: str) -> list[int]:
    """Return where each argument of `extra_args` starts. Bridge's are one word each."""
    return [n for n, x in enumerate(words) if not n or engine == "bridge" or x.startswith("--")]


def words_to_add(problems: Iterable[Problem]) -> list[str]:
    """Return the flags and values that the problems' fixes add."""
    return [
        str(word)
        for problem in problems
        for flag, values in (problem.fix or {}).items()
        if values is not None and flag.startswith("--")
        for word in (flag, *values)
    ]
