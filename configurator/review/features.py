"""The dispatcher, overlap, graphs, loss, offload and number formats that Megatron's flags choose.

Flags that ask for something that no field holds are not taken. They are passed on, and named.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from configurator.engines.environment import environment
from configurator.layouts.columns import Layouts
from configurator.layouts.feature_rules import CAUTIONS, FEATURE_RULES
from configurator.layouts.rule import Rule
from configurator.megatron.feature_settings import graphed_modules, recomputed_modules
from configurator.megatron.releases import AUTO, at_least
from configurator.recipes.kernels import (
    ALLOCATOR_VARIABLES,
    EXPANDABLE_SEGMENTS,
    kernels_of,
    with_only_own_kernels,
)
from configurator.recipes.layers import DENSE, layer_kinds
from configurator.recipes.layout import (
    DISPATCHERS,
    LIBRARIES,
    LOSSES,
    OFFLOADABLE_MODULES,
    RECOMPUTABLE_MODULES,
    Layout,
)
from configurator.recipes.schema import FP8_RECIPES, MAX_LAYERS, Recipe
from configurator.review.flags import Flags

DISPATCHER, BACKEND = "--moe-token-dispatcher-type", "--moe-flex-dispatcher-backend"
GRANULARITY = "--recompute-granularity"
RECOMPUTED, RECOMPUTED_MOE = "--recompute-modules", "--moe-layer-recompute"
EP_OVERLAP = "--overlap-moe-expert-parallel-comm"
GRAPHS, GRAPH_SCOPES = "--cuda-graph-impl", ("--cuda-graph-modules", "--cuda-graph-scope")
OLD_GRAPHS = {"--external-cuda-graph": "transformer_engine", "--enable-cuda-graph": "local"}
FUSED_LOSS, LOSS = "--cross-entropy-loss-fusion", "--cross-entropy-fusion-impl"
OFFLOADED_LAYERS = "--cpu-offloading-num-layers"
BY_MODULE, OFFLOADED_MODULES = "--fine-grained-activation-offloading", "--offload-modules"
OFFLOADED_SHARE = "--activation-offload-fraction"
OPTIMIZER_OFFLOAD, OPTIMIZER_SHARE = "--optimizer-cpu-offload", "--optimizer-offload-fraction"
PRECISION_AWARE = "--use-precision-aware-optimizer"
MOMENTS = ("--exp-avg-dtype", "--exp-avg-sq-dtype")
FP8_RECIPE = "--fp8-recipe"
FORCED_BALANCE = "--moe-router-force-load-balancing"

# The flags that decide each axis. The graphs' scope depends on the axes before it.
FEATURE_FLAGS = {
    "dispatcher": (DISPATCHER, BACKEND, "--moe-enable-deepep"),
    "recompute_modules": (RECOMPUTED, RECOMPUTED_MOE),
    "ep_overlap": (EP_OVERLAP,),
    "cuda_graphs": (GRAPHS, *GRAPH_SCOPES, *OLD_GRAPHS),
    "loss": (FUSED_LOSS, LOSS),
    "activation_offload": (OFFLOADED_LAYERS, BY_MODULE, OFFLOADED_MODULES, OFFLOADED_SHARE),
    "offload": (OPTIMIZER_OFFLOAD, OPTIMIZER_SHARE),
}
PLAIN: dict[str, Any] = {axis: getattr(Layout, axis) for axis in FEATURE_FLAGS}
# Megatron refuses these without expert overlap.
WITHIN_EP_OVERLAP = ("--delay-wgrad-compute", "--ep-overlap-early-attn-memory-release")

_NO_FIELD = object()


def _is_whole(flags: Flags, fraction: str) -> bool:
    return fraction not in flags or float(flags.peek(fraction)) == 1


def _dispatcher(flags: Flags, recipe: Recipe) -> Any:
    kind = flags.peek(DISPATCHER)
    name = flags.peek(BACKEND) if kind == "flex" else kind
    if not recipe.model.experts:
        return PLAIN["dispatcher"]
    return name if name in DISPATCHERS else _NO_FIELD


def recomputed_names(flags: Flags) -> set[str]:
    """Return the modules that selective recomputation runs again, if it is on."""
    mode = flags.peek(GRANULARITY)
    with_moe = RECOMPUTED_MOE in flags and mode != "full"
    if not (with_moe or mode == "selective" or "--recompute-activations" in flags):
        return set()
    return {*(flags.words(RECOMPUTED) or ["core_attn"]), *(["moe"] if with_moe else [])}


def _recomputable(recipe: Recipe) -> set[str]:
    return {name for name in RECOMPUTABLE_MODULES if recipe.model.experts or name != "moe_act"}


def _recomputed(flags: Flags, recipe: Recipe) -> Any:
    """Return the modules that have a cost model, or None if they are the usual ones."""
    names = recomputed_names(flags) & _recomputable(recipe)
    usual = recomputed_modules(replace(recipe, kernels=kernels_of(recipe))) or ["core_attn"]
    return None if names == set(usual) else sorted(names)


def graph_kind(flags: Flags) -> str:
    """Return the value of --cuda-graph-impl, which older flags and one scope stand for."""
    kind = next((kind for flag, kind in OLD_GRAPHS.items() if flag in flags), flags.peek(GRAPHS))
    # Before 0.18, the scope does not turn graphs on by itself.
    is_on = kind != "none" or at_least(flags.release, "0.18")
    return "full_iteration" if is_on and "full_iteration" in graph_scope(flags) else kind


def graph_scope(flags: Flags) -> set[str]:
    """Return the parts of a layer that are captured. None of them stands for the whole layer."""
    return {word for flag in GRAPH_SCOPES for word in flags.words(flag)} - {"full"}


def _captured(recipe: Recipe, scope: Iterable[str]) -> set[str]:
    """Return the parts of a scope that the model has. Beside experts, dense MLPs do not count."""
    model = recipe.model
    has_mlp = not model.experts and any(kind.ffn == DENSE for kind in layer_kinds(model))
    parts = {"attn": True, "mlp": has_mlp, "mamba": model.mamba, "moe": model.experts}
    return {part for part in set(scope) or parts if parts.get(part, True)}


def _graphs(flags: Flags, recipe: Recipe) -> Any:
    if (kind := graph_kind(flags)) == "none":
        return False
    ours = graphed_modules(_with_axis(recipe, "cuda_graphs", True)) or ()
    is_ours = _captured(recipe, graph_scope(flags)) == _captured(recipe, ours)
    return (kind == "transformer_engine" and is_ours) or _NO_FIELD


def _loss(flags: Flags, _: Recipe) -> Any:
    name = flags.peek(LOSS) if FUSED_LOSS in flags else PLAIN["loss"]
    return name if name in LOSSES else _NO_FIELD


def _offloaded_activations(flags: Flags, _: Recipe) -> Any:
    layers, modules = int(flags.peek(OFFLOADED_LAYERS)), flags.words(OFFLOADED_MODULES)
    if BY_MODULE not in flags:
        return min(max(layers, 0), MAX_LAYERS)
    is_known = modules and set(modules) <= set(OFFLOADABLE_MODULES)
    return modules if is_known and not layers and _is_whole(flags, OFFLOADED_SHARE) else _NO_FIELD


def _offload(flags: Flags, _: Recipe) -> Any:
    if OPTIMIZER_OFFLOAD not in flags:
        return PLAIN["offload"]
    return "optimizer" if _is_whole(flags, OPTIMIZER_SHARE) else _NO_FIELD


_READERS: dict[str, Callable[[Flags, Recipe], Any]] = {
    "dispatcher": _dispatcher,
    "recompute_modules": _recomputed,
    "ep_overlap": lambda flags, _: EP_OVERLAP in flags,
    "cuda_graphs": _graphs,
    "loss": _loss,
    "activation_offload": _offloaded_activations,
    "offload": _offload,
}


def _with_axis(recipe: Recipe, axis: str, value: Any) -> Recipe:
    return replace(recipe, layout=replace(recipe.layout, **{axis: value}))


def with_features(flags: Flags, recipe: Recipe) -> Recipe:
    """Return the recipe with the axes that the flags choose, whether or not they are legal."""
    recipe = replace(recipe, layout=replace(recipe.layout, **PLAIN))
    if RECOMPUTED_MOE in flags and recipe.layout.recompute == "none":
        recipe = _with_axis(recipe, "recompute", "selective")
    for axis, names in FEATURE_FLAGS.items():
        value = _READERS[axis](flags, recipe) if flags.are_readable(names) else _NO_FIELD
        if value is not _NO_FIELD:
            flags.taken.update(names)
            recipe = _with_axis(recipe, axis, value)
    if (recomputed := recomputed_names(flags)) - _recomputable(recipe):
        flags.taken -= set(FEATURE_FLAGS["recompute_modules"])
        if recomputed.isdisjoint(_recomputable(recipe)):  # without any, it would be the usual ones
            flags.carry(GRANULARITY, "selective")
            recipe = _with_axis(recipe, "recompute", "none")
    return recipe


def with_libraries(recipe: Recipe) -> Recipe:
    """Return the recipe with its dispatcher's library, which a script shows to be installed."""
    cluster, used = recipe.cluster, (*recipe.cluster.libraries, recipe.layout.dispatcher)
    libraries = tuple(name for name in LIBRARIES if name in used)
    return replace(recipe, cluster=replace(cluster, libraries=libraries))


def broken_features(recipe: Recipe, rules: Sequence[Rule]) -> dict[str, str]:
    """Return each axis that is off its plain value and breaks a rule, with the reason."""
    layouts, broken = Layouts.of([recipe.layout]), dict[str, str]()
    for rule in rules:
        axis = next((x for x in rule.axes if x in PLAIN), None)
        if axis and not rule.check(recipe, layouts)[0]:
            broken.setdefault(axis, rule.explain(recipe, layouts))
    return {axis: x for axis, x in broken.items() if getattr(recipe.layout, axis) != PLAIN[axis]}


def cautions(release: str) -> set[str]:
    """Return the rules that keep our own plans safe, and by which no script is illegal."""
    # Their limits are those of one version of each library, and a script's is not known.
    names = {*CAUTIONS, "deepep_ranks", "deepep_tokens", "hybridep_tokens", "hybridep_batch"}
    names.add("optimizer_offload_zero")  # `check_start` has the rule of each release
    return names if at_least(release, "0.17") else {*names, "overlap_recomputed_moe"}


def without_doubtful(
    flags: Flags, recipe: Recipe, *, in_any_layout: bool = False
) -> tuple[Recipe, list[str]]:
    """Return the recipe without the features that break only `cautions`, and the reasons.

    Their flags are passed on instead. `in_any_layout` leaves those that another layout would suit.
    """
    rules = [x for x in FEATURE_RULES if len(x.axes) == 1 or not in_any_layout]
    lenient = cautions(flags.release)
    illegal = broken_features(recipe, [x for x in rules if x.name not in lenient])
    doubts = {x: why for x, why in broken_features(recipe, rules).items() if x not in illegal}
    for axis in doubts:
        flags.taken -= set(FEATURE_FLAGS[axis])
        recipe = _with_axis(recipe, axis, PLAIN[axis])
    return recipe, list(doubts.values())


def with_number_formats(flags: Flags, recipe: Recipe) -> Recipe:
    """Return the recipe with the scaling of fp8 and the type of Adam's moments."""
    training, kernels = recipe.training, recipe.kernels
    typed = flags.keys.get("kernels.fp8_recipe")
    scaling = flags.peek(FP8_RECIPE) if typed in (None, AUTO) else typed
    if training.precision == "fp8" and (scaling in FP8_RECIPES or typed not in (None, AUTO)):
        flags.taken.update((FP8_RECIPE, "--reuse-grad-buf-for-mxfp8-param-ag"))
        kernels = replace(kernels, fp8_recipe=scaling)
    # The optimizer on the host has fp32 moments, whatever these flags say.
    has_choice = PRECISION_AWARE in flags and OPTIMIZER_OFFLOAD not in flags and recipe.layout.zero
    is_halved = has_choice and all(flags.peek(flag) == "bf16" for flag in MOMENTS)
    if "training.optimizer_state_precision" in flags.keys:
        flags.taken.update(MOMENTS)
    elif is_halved and training.precision not in ("fp16", "fp32"):
        training = replace(training, optimizer_state_precision="bf16")
    return with_only_own_kernels(replace(recipe, training=training, kernels=kernels))


def without_own_variables(recipe: Recipe) -> Recipe:
    """Return the recipe without the variables that its launch files set by themselves."""
    env, kernels = recipe.launch.env, recipe.kernels
    if env.get(ALLOCATOR_VARIABLES[0]) == EXPANDABLE_SEGMENTS and not recipe.cluster.gpu.is_cpu:
        kernels = replace(kernels, expandable_segments=True)
    bare = replace(recipe, kernels=kernels, launch=replace(recipe.launch, env={}))
    own = environment(bare)
    env = {name: value for name, value in env.items() if own.get(name) != value}
    return replace(bare, launch=replace(bare.launch, env=env))
