"""A recipe's `extra_args`, judged by reading its command back as any script is read."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from configurator.engines import engine_for, megatron_lm, rules_for
from configurator.engines.command import Under
from configurator.errors import ConfiguratorError
from configurator.layouts.columns import SELECTIVE, USUAL_MODULES, has_module
from configurator.layouts.pins import Pins, pin_text
from configurator.layouts.rules import Rule
from configurator.layouts.software import Software, planned_software
from configurator.megatron.flags import estimate_follows
from configurator.megatron.known_flags import dest_of
from configurator.megatron.layer_patterns import hybrid_in
from configurator.recipes.kernels import kernels_of
from configurator.recipes.schema import RECOMPUTE_MODES, Layout, Recipe
from configurator.review import features
from configurator.review.feature_conflicts import avoided_rules
from configurator.review.features import (
    FEATURE_FLAGS,
    FP8_RECIPE,
    MOMENTS,
    PRECISION_AWARE,
    RECOMPUTED,
    RECOMPUTED_MOE,
    WITHIN_EP_OVERLAP,
)
from configurator.review.flag_rules import GROUP_SIZE, Given, flag_rules
from configurator.review.flags import Flags, Problem, Unmodelled, edited, grouped
from configurator.review.hybrids import pattern_flag
from configurator.review.imported import Imported, Script, import_job
from configurator.review.layout import AXIS_FLAGS, CHUNKS_A_RANK, SPLIT_FLAGS
from configurator.review.passthrough import emitted_flags
from configurator.review.start_rules import software_of
from configurator.shell.launch_line import Launched, Unresolved, text_of

# The overrides of Bridge that bear on the layout. Their values mean what those of the flags mean.
_BRIDGE_FIELDS = {
    "virtual_pipeline_model_parallel_size": CHUNKS_A_RANK,
    "microbatch_group_size_per_vp_stage": GROUP_SIZE,
    **{
        dest_of(flag): flag
        for flag in (
            *AXIS_FLAGS.values(),
            *("--global-batch-size", "--rampup-batch-size", "--decrease-batch-size-if-needed"),
            *("--num-layers", "--num-attention-heads", "--seq-length", "--sequence-parallel"),
            *("--recompute-granularity", "--recompute-method", "--recompute-num-layers"),
            *("--defer-embedding-wgrad-compute", features.FORCED_BALANCE),
            *("--distribute-saved-activations", "--hierarchical-context-parallel-sizes"),
            *(flag for flags in FEATURE_FLAGS.values() for flag in flags),
            *(*WITHIN_EP_OVERLAP, PRECISION_AWARE, FP8_RECIPE, "--deterministic-mode"),
            *("--moe-shared-expert-overlap", "--overlap-dispatch-backward-with-experts-wgrad"),
            *("--moe-expert-capacity-factor", "--moe-pad-expert-input-to-capacity"),
        )
    },
}
_OVERRIDE = re.compile(
    r"\+*(?:model|train|dataset|optimizer|comm_overlap)\.(\w+)=\[?([\w, .'\"]*)\]?"
)
_OFF = ("false", "null")
_COSTED_TRAINING = (
    *("seq", "decoder_seq", "gbs"),
    *("precision", "grad_precision", "optimizer_state_precision"),
)
_FOLLOWS_TP = Rule(
    "--sequence-parallel",
    ("tp", "sequence_parallel"),
    lambda r, x: (x.tp == 1) | (x.sequence_parallel == 1),
    "--sequence-parallel contradicts sequence_parallel=false",
)
_WITHOUT_GROUPED_GEMM = Rule(
    "--no-moe-grouped-gemm",
    ("recompute", "recompute_modules"),
    lambda r, x: (
        (x.recompute != SELECTIVE)
        | (not kernels_of(r).grouped_gemm)
        | (x.recompute_modules != USUAL_MODULES)
        & ~has_module("recompute_modules", x.recompute_modules, "moe_act")
    ),
    "--no-moe-grouped-gemm contradicts recomputing moe_act",
)


class ReadBack(NamedTuple):
    job: Imported | None  # None if the flags describe none that can be predicted
    flag_problems: tuple[Problem, ...]

    @property
    def problems(self) -> list[str]:
        of_layout = self.job.layout_problems if self.job else ()
        return [*of_layout, *(problem.text for problem in self.flag_problems)]


def _bridge_values(recipe: Recipe) -> dict[str, list[str]]:
    """Return Bridge's overrides that have a flag, by that flag. Of two, the last one wins."""
    words = recipe.launch.extra_args if recipe.launch.engine == "bridge" else ()
    matches = (x for x in map(_OVERRIDE.fullmatch, words) if x and x[1] in _BRIDGE_FIELDS)
    return {_BRIDGE_FIELDS[x[1]]: re.findall(r"[\w.]+", x[2].lower()) or ["null"] for x in matches}


def extra_flags(recipe: Recipe) -> list[str]:
    """Return `extra_args` as Megatron-LM's flags. Bridge's overrides are translated or dropped."""
    if recipe.launch.engine != "bridge":
        return list(recipe.launch.extra_args)
    words = []
    for flag, values in _bridge_values(recipe).items():
        if values[0] not in _OFF:
            words += [flag] if values == ["true"] else [flag, *values]
    return words


def _given(recipe: Recipe) -> Given:
    return grouped(extra_flags(recipe), recipe.launch.megatron)[0]


def _under_megatron_lm(recipe: Recipe, words: Sequence[str]) -> Recipe:
    changes: dict[str, Any] = {"megatron": recipe.launch.own_megatron, "extra_args": tuple(words)}
    return replace(recipe, launch=replace(recipe.launch, engine="megatron-lm", **changes))


def _import_with(recipe: Recipe, words: Sequence[str]) -> Imported:
    recipe = _under_megatron_lm(recipe, words)
    command = megatron_lm.command(recipe)
    entry = command.entry_point
    launched = Launched(
        kind="script",
        entry_point=entry.name if isinstance(entry, Under) else entry,
        words=tuple(
            Unresolved(f"${x.variable}/{x.name}", (x.variable,)) if isinstance(x, Under) else x
            for x in command.arguments
        ),
        env=command.env,
    )
    return import_job(
        Script(
            recipe.model.name,
            launched,
            recipe.cluster,
            release=recipe.launch.megatron,
            is_ours=True,
            stored=recipe,
        )
    )


def with_stored_recipe(job: Imported, stored: Recipe) -> Imported:
    """Give the job of a launch file the recipe that it was made from, which says more than flags.

    Where `extra_args` change the model or the batch, `overridden` keeps what the flags say.
    """

    def costed(recipe: Recipe) -> list[Any]:
        training = (getattr(recipe.training, name) for name in _COSTED_TRAINING)
        return [recipe.model, kernels_of(recipe).fp8_recipe, *training]

    read = job.recipe
    differs = stored.launch.extra_args and costed(read) != costed(_import_with(stored, ()).recipe)
    recipe = replace(stored, cluster=job.script.cluster, layout=read.layout)
    return replace(
        job, recipe=recipe, overridden=read if differs else None, recipe_notes=(), held={}
    )


def _read(recipe: Recipe) -> ReadBack:
    try:
        job = _import_with(recipe, extra_flags(recipe))
    except ConfiguratorError as error:
        lines = (line.strip().removesuffix(".") for line in str(error).splitlines())
        texts = (f"the job {x}" if isinstance(error, Unmodelled) else x for x in lines)
        return ReadBack(None, tuple(map(Problem, texts)))
    if recipe.launch.engine == "bridge":  # it has its own defaults, and completes many settings
        return ReadBack(job, tuple(x for x in job.flag_problems if x.is_of_layout))
    return ReadBack(job, job.flag_problems)


def read_back(recipe: Recipe) -> ReadBack | None:
    """Read the recipe's command as `check` would. None if it has no flags of the user's."""
    if not extra_flags(recipe) or engine_for(recipe).support(recipe).obstacles:
        return None
    read = _read(recipe)
    return read._replace(job=read.job and with_stored_recipe(read.job, recipe))


def _named_flags(recipe: Recipe) -> set[str]:
    """Return the flags that `extra_args` set, also those that Bridge's overrides turn off."""
    return {*_given(recipe), *_bridge_values(recipe)}


def _decided_axes(recipe: Recipe) -> list[str]:
    named = _named_flags(recipe)
    return [axis for axis, flags in FEATURE_FLAGS.items() if named.intersection(flags)]


def with_extra_features(recipe: Recipe, *, in_any_layout: bool = False) -> Recipe:
    """Return the recipe with the features and number formats that its `extra_args` choose."""
    axes = _decided_axes(recipe)
    if not (axes or _named_flags(recipe) & {FP8_RECIPE, *MOMENTS}):
        return recipe
    own = _under_megatron_lm(recipe, extra_flags(recipe))
    off = {flag: None for flag, values in _bridge_values(recipe).items() if values[0] in _OFF}
    flags = Flags(edited(emitted_flags(own), off), {}, own.launch.megatron)
    read = features.with_features(flags, features.with_number_formats(flags, recipe))
    read, _ = features.without_doubtful(flags, read, in_any_layout=in_any_layout)
    changes = {axis: getattr(read.layout, axis) for axis in axes}
    if "recompute_modules" in changes:
        changes["recompute"] = read.layout.recompute
    return replace(read, layout=replace(recipe.layout, **changes))


def feature_warnings(recipe: Recipe, read: Imported) -> Iterator[str]:
    """Warn where `extra_args` choose other features than the layout, or some without a field."""
    own, launched = vars(recipe.layout), vars(with_extra_features(recipe).layout)
    if won := [f"{x}={pin_text(x, launched[x])}" for x in FEATURE_FLAGS if launched[x] != own[x]]:
        yield f"extra_args sets {', '.join(won)}, in place of what the layout says."
    if ignored := list(filter(estimate_follows, read.unmodelled)):
        yield f"extra_args sets {', '.join(ignored)}, which the estimate ignores."


def balances_routing(recipe: Recipe) -> bool:
    return features.FORCED_BALANCE in extra_flags(recipe)


def software_with(recipe: Recipe) -> Software:
    """Return the planned software, with the kernels that `extra_args` choose."""
    planned = planned_software(recipe)
    chosen = software_of(Flags(_given(recipe), {}, recipe.launch.megatron), recipe)
    tp_overlap = planned.tp_overlap and chosen.stack == planned.stack
    return chosen._replace(tp_overlap=tp_overlap, dp_overlap=planned.dp_overlap)


class Terms(NamedTuple):
    """What `extra_args` ask of a search."""

    pins: Pins
    rules: tuple[Rule, ...]
    flag_problems: tuple[Problem, ...] = ()  # those that no layout avoids
    overridden: Recipe | None = None  # the job, where they change its model or its batch


def search_terms(recipe: Recipe) -> Terms | None:
    """Return the pins and rules that `extra_args` bring, or None if there are none to judge.

    The command is read back at each ZeRO stage, since each emits other flags.
    """
    given, plain = _given(recipe), Layout(dp=recipe.cluster.gpus)
    first = read_back(replace(recipe, layout=plain))
    if first is None:
        return None
    if first.job is None:
        return _refused(first.flag_problems)
    chosen = _feature_pins(replace(recipe, layout=plain), given)
    pins = {**chosen, **dict(_pins(given, first.job.recipe.layout))}
    pinned = replace(plain, **{axis: values[0] for axis, values in pins.items()})
    problems, faithful = {}, []
    for zero in range(4):
        read = _read(replace(recipe, layout=replace(pinned, zero=zero)))
        problems[zero] = [x for x in read.flag_problems if not x.is_of_layout]
        if not problems[zero] and read.job and read.job.recipe.layout.zero == zero:
            faithful.append(zero)
    if all(problems.values()):
        return _refused(min((problems[1], *problems.values()), key=len))
    if faithful:
        pins["zero"] = tuple(zero for zero in faithful if zero < 2) or tuple(faithful)
    rules = [each.rule for each in flag_rules(given, recipe.launch.megatron)]
    rules += [_not_at_zero(zero, found) for zero, found in problems.items() if found]
    rules += [rule for rule in (_FOLLOWS_TP, _WITHOUT_GROUPED_GEMM) if rule.name in given]
    rules += _rules_of_pattern(given)
    rules += avoided_rules(Flags(given, {}, recipe.launch.megatron))
    if other := first.job.overridden:
        if "--padded-vocab-size" not in given:  # then it follows tp, unless the recipe has one
            other = replace(other, model=replace(other.model, padded_vocab=None))
        rules = [_applied_to(other, rule) for rule in (*rules, *rules_for(other))]
    named = tuple(rule._replace(reason=f"with extra_args, {rule.reason}") for rule in rules)
    return Terms(pins, named, overridden=other)


def _feature_pins(plain: Recipe, given: Given) -> Pins:
    """Return the features that the flags decide. One that no field holds stays off beside them."""
    selective = replace(plain.layout, recompute="selective", recompute_modules=("core_attn",))
    axes = _decided_axes(plain)
    probe = replace(plain, layout=selective) if "recompute_modules" in axes else plain
    read = with_extra_features(probe, in_any_layout=True).layout
    pins = {axis: (getattr(read, axis),) for axis in axes}
    return {"ep_overlap": (True,), **pins} if given.keys() & WITHIN_EP_OVERLAP else pins


def _rules_of_pattern(given: Given) -> Iterator[Rule]:
    """Yield the rule of a hybrid's pattern, which wins over the one with our split."""
    flag = pattern_flag(given)
    if not flag or not given[flag]:
        return
    chunks = hybrid_in(text_of(given[flag][0])).chunks
    if len(chunks) > 1:
        reason = f"pp={{pp}} x vpp={{vpp}} must be the {len(chunks)} stages of {flag}"
        yield Rule(flag, ("pp", "vpp"), lambda r, x: x.pp * x.vpp == len(chunks), reason)
    else:
        reason = f"{flag} without | needs vpp=1, and pp={{pp}} to divide its {chunks[0]} layers"
        yield Rule(flag, ("pp", "vpp"), lambda r, x: (x.vpp == 1) & (chunks[0] % x.pp == 0), reason)


def _pins(given: Given, read: Layout) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Yield the axes that the flags decide, whatever a layout says."""
    for axis, flag in AXIS_FLAGS.items():
        if flag in given:
            yield axis, (getattr(read, axis),)
    if CHUNKS_A_RANK in given:
        yield "vpp", (read.vpp,)
    elif given.keys() & SPLIT_FLAGS:  # these cannot stand beside our flag for the interleaving
        yield "vpp", (1,)
    if given.keys() & {"--recompute-method", "--recompute-num-layers"}:
        yield "recompute", ("selective" if read.recompute == "selective" else "full",)
        yield "recompute_layers", (read.recompute_layers,)
    elif given.keys() & {"--recompute-granularity", "--recompute-activations", RECOMPUTED_MOE}:
        yield "recompute", (read.recompute,)
    elif RECOMPUTED in given:  # it has its effect only where a layout is selective
        yield "recompute", RECOMPUTE_MODES


def _as_reason(problems: Sequence[Problem]) -> str:
    return "; ".join(x.text for x in problems).replace("{", "{{").replace("}", "}}")


def _refused(problems: Sequence[Problem]) -> Terms:
    rule = Rule(
        "extra_args", ("tp",), lambda r, x: False, f"with extra_args, {_as_reason(problems)}"
    )
    return Terms({}, (rule,), tuple(problems))


def _not_at_zero(zero: int, problems: Sequence[Problem]) -> Rule:
    reason = f"at zero={zero}, {_as_reason(problems)}"
    return Rule(f"extra_args at zero={zero}", ("zero",), lambda r, x: x.zero != zero, reason)


def _applied_to(other: Recipe, rule: Rule) -> Rule:
    """Return the rule with the model and the batch of `other` in place of the searched ones."""
    fields = r"(?<!\{)\{(?:model|training)\.\w+\}"
    reason = re.sub(fields, lambda match: match[0].format(**vars(other)), rule.reason)
    return Rule(f"extra_args: {rule.name}", rule.axes, lambda r, x: rule.holds(other, x), reason)
