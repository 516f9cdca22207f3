"""Someone's own Megatron-LM job as a recipe, with all that is wrong with it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

from configurator.errors import InputError, shown
from configurator.fields import from_mapping, merged, patched
from configurator.layouts.software import Software
from configurator.megatron.known_flags import RENAMED
from configurator.megatron.releases import ENTRY_SCRIPTS, at_least
from configurator.recipes.kernels import kernels_of
from configurator.recipes.muon import uses_muon
from configurator.recipes.schema import Cluster, Launch, Model, Recipe, Training
from configurator.review import features, hybrids, megatron_bugs, passthrough
from configurator.review.architecture_rules import check_architecture
from configurator.review.coverage import uncovered_flags
from configurator.review.edits import feature_edits, layout_edits
from configurator.review.flag_rules import SCHEDULE, scheduled_batches
from configurator.review.flags import (
    Edits,
    Flags,
    Problem,
    Values,
    edited,
    grouped,
    how_to_give,
)
from configurator.review.fork import NO_FORK, Fork
from configurator.review.kernels import with_kernels
from configurator.review.layout import degree, read_layout
from configurator.review.layout_problems import in_flags, layout_problems
from configurator.review.logged_flags import logged_flags
from configurator.review.memory_flags import MemoryEffect, memory_effects, unknown_effect
from configurator.review.model import architecture_of, model_values
from configurator.review.other_tasks import other_tasks, unknown_layer_flags
from configurator.review.script_release import assumed_release, moved_script
from configurator.review.settings import defaults_of
from configurator.review.start_rules import check_start, software_of
from configurator.review.training import auxiliary_objectives, stored_start, training_values
from configurator.review.unmodelled import refuse_unmodelled
from configurator.secrets import may_hold_secret
from configurator.shell.launch_line import Launched, Unresolved, text_of

_FAMILIES = {"decoder": "gpt3", "encoder": "bert", "encoder_decoder": "t5"}
_STOCK_SCRIPTS = (*ENTRY_SCRIPTS.values(), *hybrids.STOCK_SCRIPTS)
_REQUIRED = {"training.lr": ("--lr",), "training.tokens": ("--train-iters", "--train-samples")}
MAX_LINES_SHOWN = 30
_AT_MOST_1 = re.compile(r"1(\.0*)?|0?\.\d+")


@dataclass(frozen=True)
class Script:
    """What was launched, where it is to run, and the keys that override it."""

    name: str
    launched: Launched
    cluster: Cluster
    keys: Mapping[str, Any] = field(default_factory=dict)  # nested: model, training and layout
    unknown: tuple[str, ...] = ()  # what the cluster lacks, with how to give it
    release: str | None = None  # of Megatron; None: the oldest that takes its flags
    fork: Fork = NO_FORK
    is_ours: bool = False
    stored: Recipe | None = None  # the recipe beside a launch file of ours
    # The flags of features stay in extra_args, where older tuning histories have them.
    passes_features: bool = False


@dataclass(frozen=True)
class Imported:
    script: Script
    recipe: Recipe
    software: Software
    halves_gradients: bool  # fp16 gradients, which a recipe cannot ask for
    written: Mapping[str, Values]  # its flags as they stand, and as keys override them
    flags: Mapping[str, Values]  # as Megatron would take them today
    flag_problems: tuple[Problem, ...]
    layout_problems: tuple[str, ...]
    held: Mapping[str, str]  # axes that a passed flag depends on, each with that flag
    notes: tuple[str, ...]
    check_notes: tuple[str, ...]
    recipe_notes: tuple[str, ...]
    unknown_to_recipe: tuple[str, ...]
    warnings: tuple[str, ...]  # those of the notes that may keep it from starting
    bug_warnings: tuple[str, ...]  # about Megatron's own bugs, which our launch files avoid
    unmodelled: tuple[str, ...]  # the passed flags that change memory or speed
    memory_effects: tuple[MemoryEffect, ...]  # what its estimate leaves out
    uncovered: tuple[str, ...]  # the flags and settings whose rules are not known
    unknown_layers: tuple[str, ...]  # the flags by which it may build another model than we read
    overridden: Recipe | None = None  # what a stored `recipe` becomes through its extra_args

    @property
    def as_launched(self) -> "Imported":
        return replace(self, recipe=self.overridden or self.recipe)

    @property
    def balances_routing(self) -> bool:
        """Whether no expert gets more than its even share of the tokens."""
        capacity = text_of((self.flags.get("--moe-expert-capacity-factor") or ("",))[0])
        return features.FORCED_BALANCE in self.flags or bool(_AT_MOST_1.fullmatch(capacity))

    @property
    def problems(self) -> list[str]:
        return [*self.layout_problems, *(problem.text for problem in self.flag_problems)]


def unknown_values(lines: Iterable[str]) -> InputError:
    unique = list(dict.fromkeys(lines))
    listed = unique[:MAX_LINES_SHOWN]
    if more := len(unique) - len(listed):
        listed.append(f"and {more} more")
    head = "some values cannot be known without running it. Add them to the command:"
    return InputError("\n  ".join([head, *listed]))


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, x in values.items():
        flat |= _flat(x, f"{prefix}{name}.") if isinstance(x, Mapping) else {prefix + name: x}
    return flat


def _built(cls: Any, values: Mapping[str, Any], path: str) -> Any:
    """Build a section of the recipe. Fields that no flag sets keep their defaults."""
    return from_mapping(cls, merged(defaults_of(cls), values), path)


def _flags_of(script: Script, edits: Edits) -> tuple[Flags, dict[str, str]]:
    launched = script.launched
    release, assumption = (script.release, None) if script.release else assumed_release(launched)
    given, stray = grouped(launched.words, release, script.fork)
    given = logged_flags(launched.logged, release) if launched.kind == "log" else given
    keys = {name: x for name, x in script.keys.items() if name != "layout"}
    # Edits of flags that it has come first, since they may fix a spelling.
    given = edited(given, {x: edits[x] for x in edits if x in given})
    flags = Flags(given, _flat(keys), release, script.fork)
    flags.is_whole = launched.kind == "script" and _script_name(launched) in _STOCK_SCRIPTS
    flags.has_own_script = launched.kind == "script" and not _is_stock(launched)
    if assumption:
        flags.notes.append(assumption)
    is_stock = _is_stock(launched)
    extra = script.stored.launch.extra_args if script.stored else ()
    own_script = "" if is_stock else text_of(launched.entry_point or "").strip("\"'")
    tasks = {} if script.stored else other_tasks(flags, own_script)  # a recipe says what it trains
    refuse_unmodelled(flags, _telling_name(script), tasks)
    flags.fix_spelling(is_stock=is_stock, extra={word.partition("=")[0] for word in extra})
    if "muon" in flags.peek("--optimizer") and any(x.startswith("--optimizer") for x in extra):
        _require_muon_key(flags, script)
    passthrough.drop_secrets(flags)
    _take_last_batch(flags)
    all_edits = {**layout_edits(flags.given, script.keys.get("layout", {})), **edits}
    flags.given = edited(flags.given, {x: v for x, v in all_edits.items() if x.startswith("--")})
    env = {x: v and text_of(v[0]) for x, v in all_edits.items() if not x.startswith("--")}
    for word in stray:
        if isinstance(word, Unresolved):
            flags.unknown.append(f"flags may be in {how_to_give(word)}")
        elif is_stock or word not in extra:  # a user's own script may take such words
            hidden = "a word" if may_hold_secret(word) else shown(word)
            flags.problems.append(Problem(f"{hidden} is neither a flag nor the value of one"))
    flags.unknown += script.unknown
    return flags, edited(launched.env, env)


def _require_muon_key(flags: Flags, script: Script) -> None:
    """Refuse Muon in `extra_args`, beside which the other flags would be those of AdamW."""
    if script.stored and not uses_muon(script.stored):
        raise flags.broken("Muon is chosen by training.optimizer.name=muon, not by --optimizer")


def _take_last_batch(flags: Flags) -> None:
    """Read a schedule of batch sizes as its last one, which Megatron calls the global batch."""
    if SCHEDULE not in flags or flags.is_faulty(SCHEDULE):
        return
    gbs, text, batches = (
        "--global-batch-size",
        flags.value(SCHEDULE),
        list(scheduled_batches(flags.given).values()),
    )
    for other in (gbs, "--decrease-batch-size-if-needed"):
        flags.require(other not in flags, f"{SCHEDULE} cannot go with {other}")
    if batches:
        flags.meant |= {gbs} - flags.given.keys()
        flags.given[gbs] = (str(batches[-1]),)
        flags.notes.append(f"The figures are for the last batch of the schedule, {batches[-1]}.")
    elif text:
        flags.require(False, f"{SCHEDULE} takes tokens:batch pairs from 0 on, as in '0:64 2B:128'")


def _script_name(launched: Launched) -> str:
    name = PurePosixPath(text_of(launched.entry_point or "").strip("\"'")).name
    return name if name.endswith(".py") or isinstance(launched.entry_point, str) else ""


def _is_stock(launched: Launched) -> bool:
    return _script_name(launched) in ("", *_STOCK_SCRIPTS)


def _telling_name(script: Script) -> str:
    """Return the entry script's name, as a sign of what is trained, or a stored recipe's."""
    if script.stored and script.stored.launch.entrypoint:
        model = script.stored.model
        return "hybrid" if model.hybrid_pattern else ENTRY_SCRIPTS[model.architecture]
    return _script_name(script.launched)


def _checkout_of(entry: str) -> str:
    """Return the checkout that holds a stock entry script."""
    return str(PurePosixPath(entry.removesuffix(moved_script(entry) or PurePosixPath(entry).name)))


def _launch(flags: Flags, launched: Launched, env: Mapping[str, str]) -> Launch:
    launch = Launch(
        engine="megatron-lm", megatron=flags.release, env=passthrough.passed_env(flags, env)
    )
    entry, is_stock = launched.entry_point, _script_name(launched) in _STOCK_SCRIPTS
    if isinstance(entry, Unresolved):
        key = "megatron_path" if is_stock else "entrypoint"
        flags.leave_out("the script", entry, key)
    elif entry and not is_stock:
        flags.notes.append(f"{shown(entry)} is taken to train as Megatron-LM's own script does.")
        return replace(launch, entrypoint=entry)
    elif entry and (folder := _checkout_of(entry)) not in (".", "Megatron-LM"):
        return replace(launch, megatron_path=folder)
    return launch


def _recipe(flags: Flags, script: Script, env: Mapping[str, str]) -> tuple[Recipe, str | None]:
    architecture = architecture_of(flags, _telling_name(script))
    hybrid = hybrids.read_hybrid(flags, _telling_name(script))
    model = model_values(flags, architecture, degree(flags, "tp") or 1, hybrid)
    stages = hybrid.chunks if hybrid else ()
    layout, no_split = read_layout(flags, model, stages, script.cluster.gpus)
    training = training_values(flags, architecture, layout.mbs * layout.dp, is_ours=script.is_ours)
    training |= auxiliary_objectives(flags, model)
    if script.stored:
        training |= stored_start(flags, script.stored.training)
    if flags.unknown:
        raise unknown_values([*flags.unknown, *script.launched.unread_sources])
    longest = max(training["seq"], training.get("decoder_seq", 0))
    if longest > model["max_positions"]:
        is_free = at_least(flags.release, "0.21") and model["position"] != "learned"
        flags.require(
            is_free or "training.seq" in flags.keys,
            f"--max-position-embeddings {model['max_positions']} is below the sequence length "
            f"{longest}",
        )
        model["max_positions"] = longest
    if model.get("top_k", 0) > model.get("experts", 0):
        text = f"--moe-router-topk {model['top_k']} is above --num-experts {model['experts']}"
        raise flags.broken(text)
    model |= {"name": script.name, "family": _FAMILIES[architecture]}
    recipe = Recipe(
        model=_built(Model, merged(model, script.keys.get("model", {})), "model"),
        training=_built(Training, merged(training, script.keys.get("training", {})), "training"),
        cluster=script.cluster,
        layout=layout,
        launch=_launch(flags, script.launched, env),
    )
    if script.is_ours:  # keys that change the layout also change which overlaps it has a use for
        recipe = with_kernels(flags, recipe, only_fusions=bool(script.keys.get("layout")))
    # Passing this flag through would not do: with grouped GEMM, we recompute more modules.
    if flags.switch("--no-moe-grouped-gemm") and kernels_of(recipe).grouped_gemm:
        recipe = replace(recipe, kernels=replace(recipe.kernels, grouped_gemm=False))
    return recipe, no_split


def _with_features(flags: Flags, recipe: Recipe) -> Recipe:
    recipe = features.with_features(flags, features.with_number_formats(flags, recipe))
    if flags.unknown:
        raise unknown_values(flags.unknown)
    return recipe


def _typed_features(script: Script) -> Edits:
    """Return the edits for the keys that choose features, whose flags depend on the model."""
    keys = script.keys.get("layout", {})
    changes = {axis: keys[axis] for axis in features.FEATURE_FLAGS if axis in keys}
    if not changes and keys.get("recompute") != "selective":
        return {}
    flags, env = _flags_of(script, {})
    if keys.get("recompute") == "selective" and features.RECOMPUTED not in flags:
        changes.setdefault("recompute_modules", None)
    return feature_edits(features.with_features(flags, _recipe(flags, script, env)[0]), changes)


def _check_required(flags: Flags) -> None:
    """Report the flags that Megatron's parser lets a job leave out, and that training needs."""
    for key, names in _REQUIRED.items():
        is_given = key in flags.keys or any(name in flags for name in names)
        flags.require(is_given or not flags.is_whole, f"Megatron needs {' or '.join(names)}")


def _loads_dense_mask(flags: Flags, recipe: Recipe) -> bool:
    """Return whether the data loader sends a whole attention mask with each micro-batch."""
    is_decoder = recipe.model.architecture == "decoder"
    return is_decoder and not (flags.has(passthrough.NO_MASK) or "--sft" in flags)


def _bug_warnings(
    flags: Flags, script: Script, recipe: Recipe, ours: Mapping[str, Values]
) -> Iterator[str]:
    if script.launched.kind == "framework":  # NeMo, Bridge or ms-swift, whose release is a guess
        return
    if not script.is_ours:
        yield from megatron_bugs.pipeline_warnings(flags, recipe.layout)
        yield from megatron_bugs.gradient_warnings(flags, recipe)
        yield from megatron_bugs.model_warnings(flags, recipe)
    # A launch file of ours that has the flag unasked is of a release that shipped no fix.
    asked_for = (*ours, *(script.stored.launch.extra_args if script.stored else ()))
    if not (script.is_ours and megatron_bugs.RESHARDABLE in asked_for):
        yield from megatron_bugs.checkpoint_warnings(flags, recipe.layout)


def _uncovered(flags: Flags, script: Script) -> tuple[str, ...]:
    foreign = (flag for flag in flags.given if flag not in flags.known)
    changed = (flag for flag in flags.restated if flag in flags.fork.flags)
    # A script of the user's own may still take a flag that Megatron has retired.
    retired = () if _is_stock(script.launched) else (x for x in flags.retired if x in RENAMED)
    return (*uncovered_flags(flags), *foreign, *changed, *retired, *script.launched.unread)


def import_job(script: Script, edits: Edits | None = None) -> Imported:
    """Read a script as a recipe, after making `edits` to it as its author would."""
    flags, env = _flags_of(script, {**_typed_features(script), **(edits or {})})
    recipe, no_split = _recipe(flags, script, env)
    if not script.passes_features:
        recipe = _with_features(flags, recipe)
    check_start(flags, recipe, env)
    _check_required(flags)
    check_architecture(flags, recipe)
    if not script.passes_features:
        recipe, doubts = features.without_doubtful(flags, recipe)
        if not flags.problems:
            flags.warnings += [f"Megatron does not check that {in_flags(x)}." for x in doubts]
        recipe = features.without_own_variables(features.with_libraries(recipe))
    if not script.is_ours:
        megatron_bugs.check_t5_recompute(flags, recipe)
        megatron_bugs.check_prediction_layers(flags, recipe)
    software, ours = software_of(flags, recipe), passthrough.emitted_flags(recipe)
    software = software._replace(dense_mask=_loads_dense_mask(flags, recipe))
    passed = passthrough.passed_flags(flags, ours)
    check_notes = passthrough.tell_differences(flags, ours, passed, software)
    if flags.left_out:
        lines = dict.fromkeys(flags.left_out[:MAX_LINES_SHOWN])
        head = "Left out, since they cannot be known without running the script:"
        flags.recipe_notes.append("\n  ".join([head, *lines]))
    launch = patched(recipe.launch, {"extra_args": passthrough.extra_args(passed)}, "launch")
    return Imported(
        script=script,
        recipe=replace(recipe, launch=launch),
        software=software,
        halves_gradients=recipe.training.precision == "fp16"
        and "--accumulate-allreduce-grads-in-fp32" not in flags,
        written={**flags.retired, **{x: v for x, v in flags.given.items() if x not in flags.meant}},
        flags=flags.given,
        # A log shows that its own release of Megatron started.
        flag_problems=() if script.launched.kind == "log" else tuple(flags.problems),
        layout_problems=tuple(layout_problems(flags, recipe, no_split, is_ours=script.is_ours)),
        held={axis: flag for flag in passed for axis in passthrough.HOLDS.get(flag, ())},
        notes=(*script.launched.notes, *flags.notes, *flags.warnings),
        check_notes=tuple(check_notes),
        recipe_notes=tuple(flags.recipe_notes),
        unknown_to_recipe=tuple(flags.unknown_to_recipe),
        warnings=tuple(flags.warnings),
        unmodelled=tuple(passthrough.unmodelled_flags(flags, passed)),
        memory_effects=(
            *memory_effects(flags, recipe, passed, ours),
            *map(unknown_effect, script.launched.unread),
        ),
        uncovered=() if script.launched.kind == "log" else _uncovered(flags, script),
        unknown_layers=() if script.stored else tuple(unknown_layer_flags(flags)),
        bug_warnings=tuple(_bug_warnings(flags, script, recipe, ours)),
    )
