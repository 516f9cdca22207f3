"""The features of a layout that other flags rule out."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from configurator.layouts.columns import (
    ALLGATHER,
    DEEPEP,
    FULL,
    HYBRIDEP,
    SELECTIVE,
    Layouts,
    has_module,
)
from configurator.layouts.rule import Rule
from configurator.megatron.releases import at_least
from configurator.recipes.schema import Recipe
from configurator.review import features
from configurator.review.features import (
    BACKEND,
    DISPATCHER,
    FEATURE_FLAGS,
    GRAPHS,
    RECOMPUTED,
)
from configurator.review.flags import Edits, Flags

_SHARED_OVERLAP = "--moe-shared-expert-overlap"

Holds = Callable[[Recipe, Layouts], Any]


class _Feature(NamedTuple):
    name: str
    axes: tuple[str, ...]
    is_on: Callable[[Layouts], Any]


def _dispatcher(name: str, is_on: Callable[[Any], Any]) -> _Feature:
    return _Feature(name, ("dispatcher",), lambda x: is_on(x.dispatcher))


def _recomputing(module: str) -> _Feature:
    return _Feature(
        f"{RECOMPUTED} {module}",
        ("recompute", "recompute_modules"),
        lambda x: (
            (x.recompute == SELECTIVE)
            & has_module("recompute_modules", x.recompute_modules, module)
        ),
    )


_OVERLAP = _Feature(features.EP_OVERLAP, ("ep_overlap",), lambda x: x.ep_overlap > 0)
_GRAPHS = _Feature(f"{GRAPHS} transformer_engine", ("cuda_graphs",), lambda x: x.cuda_graphs > 0)
_FUSED_LOSS = _Feature(features.FUSED_LOSS, ("loss",), lambda x: x.loss > 0)
_OPTIMIZER = _Feature(features.OPTIMIZER_OFFLOAD, ("offload",), lambda x: x.offload > 0)
_LAYERS = _Feature(
    features.OFFLOADED_LAYERS, ("activation_offload",), lambda x: x.activation_offload > 0
)
_MODULES = _Feature(features.BY_MODULE, ("activation_offload",), lambda x: x.activation_offload < 0)
_FULL = _Feature("full recomputation", ("recompute",), lambda x: x.recompute == FULL)
_ALLGATHER = _dispatcher(f"{DISPATCHER} allgather", lambda column: column == ALLGATHER)
_FLEX = _dispatcher(f"{DISPATCHER} flex", lambda column: column >= DEEPEP)
_DEEPEP = _dispatcher(f"{BACKEND} deepep", lambda column: column == DEEPEP)
_HYBRIDEP = _dispatcher(f"{BACKEND} hybridep", lambda column: column == HYBRIDEP)

# Megatron starts some of these jobs, and may fail later. Graphs are captured for one shape and one
# number of micro-batches, and the optimizer on the host keeps everything in fp32.
_AVOIDED = {
    (_OVERLAP, _GRAPHS, _LAYERS, _MODULES, _OPTIMIZER): (
        "--transformer-impl local|inference_optimized",
        *("--use-legacy-models", "--use-torch-fsdp2"),
    ),
    (_OVERLAP, _GRAPHS): (
        *("--moe-use-legacy-grouped-gemm", "--moe-megakernel-backend", "--moe-paged-stash"),
        *("--defer-embedding-wgrad-compute", "--distribute-saved-activations"),
    ),
    (_OVERLAP, _GRAPHS, _HYBRIDEP): (
        *("--sft", "--use-varlen-dataset", "--sequence-packing-scheduler"),
        *("--hybrid-context-parallel", "--dynamic-context-parallel"),
        "--dataloader-inter-document-masking",
    ),
    (_GRAPHS,): (
        *("--rampup-batch-size", "--step-batch-size-schedule", "--reset-attention-mask"),
        *("--moe-router-padding-for-fp8", "--moe-router-padding-for-quantization"),
        *("--moe-expert-capacity-factor", "--no-gradient-accumulation-fusion"),
    ),
    (_FLEX,): ("--fake-process-group",),
    (_OPTIMIZER,): (
        *("--optimizer sgd|lion", "--optimizer-cuda-graph"),
        *("--fp8-param-gather", "--fp4-param-gather"),
        *("--main-params-dtype fp16", "--main-grads-dtype bf16"),
        *(f"{flag} bf16|fp16|fp8" for flag in features.MOMENTS),
    ),
}
_REFUSES, _AVOIDS = "cannot go with", "is not planned beside"


def _rule(feature: _Feature, verb: str, flag: str, unless: Holds = lambda r, x: False) -> Rule:
    reason = f"{feature.name} {verb} {flag}"
    return Rule(reason, feature.axes, lambda r, x: ~feature.is_on(x) | unless(r, x), reason)


def _beside_other_graphs(flags: Flags, verb: str, found: Iterable[_Feature]) -> Iterator[Rule]:
    """Yield rules for CUDA graphs of another kind or scope than `cuda_graphs=true` selects."""
    if features.graph_kind(flags) not in ("", "none"):
        for feature in found:
            rule = _rule(feature, verb, "these CUDA graphs", lambda r, x: x.cuda_graphs > 0)
            yield rule._replace(axes=(*rule.axes, "cuda_graphs"))


def _refused_by_graphs(flags: Flags) -> Iterator[_Feature]:
    kind, scope = features.graph_kind(flags), features.graph_scope(flags)
    is_early = not at_least(flags.release, "0.18")
    if kind != "full_iteration":
        yield _FULL
    if kind != "full_iteration" or is_early:
        yield _LAYERS
    if scope & {"moe", "mlp"} if kind == "transformer_engine" else is_early:
        yield _OVERLAP
    if kind == "transformer_engine" and "moe_router" in scope:
        yield _recomputing("moe")


def refused_rules(flags: Flags) -> Iterator[tuple[Rule, Edits | None]]:
    """Yield the rules by which Megatron refuses a feature beside these flags, each with its fix."""
    for flag in ("--overlap-dispatch-backward-with-experts-wgrad", _SHARED_OVERLAP):
        if flag in flags:
            yield _rule(_OVERLAP, _REFUSES, flag), {flag: None}
    if (flag := "--deterministic-mode") in flags:
        yield _rule(_FUSED_LOSS, _REFUSES, flag), {features.FUSED_LOSS: None}
    if (flag := "--moe-pad-expert-input-to-capacity") in flags:
        yield _rule(_DEEPEP, _REFUSES, flag), None
    if (flag := _SHARED_OVERLAP) in flags:
        others = [_ALLGATHER, _recomputing("shared_experts")]
        for feature in others if at_least(flags.release, "0.18") else [*others, _FLEX]:
            rule = _rule(feature, _REFUSES, flag, lambda r, x: not r.model.shared_expert_ffn)
            yield rule, {flag: None}
    for rule in _beside_other_graphs(flags, _REFUSES, _refused_by_graphs(flags)):
        yield rule, None


def avoided_rules(flags: Flags) -> Iterator[Rule]:
    """Yield the rules that keep us from adding a feature to these flags, beyond Megatron's own."""

    def unasked(found: Iterable[_Feature]) -> list[_Feature]:
        return [x for x in found if flags.given.keys().isdisjoint(FEATURE_FLAGS[x.axes[0]])]

    for found, settings in _AVOIDED.items():
        for setting in settings:
            flag, _, values = setting.partition(" ")
            if flag in flags and flags.has_setting(setting):
                spelled = f"{flag} {flags.peek(flag)}" if values else flag
                yield from (_rule(feature, _AVOIDS, spelled) for feature in unasked(found))
    yield from _beside_other_graphs(
        flags, _AVOIDS, unasked((_OVERLAP, _LAYERS, _MODULES, _OPTIMIZER))
    )
