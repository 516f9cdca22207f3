"""The flags that change memory in ways that the estimate leaves out, and in which direction.

Picked from each release's flags, and not measured. A flag counts only where the recipe has no field
for its value. Flags whose effect lies within the allocator's allowance, such as the size of
gradient buckets or fused RoPE, are not listed.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from configurator.recipes.schema import Recipe
from configurator.review.flags import Flags, Values

# The items of an estimate that a flag can shrink.
ACTIVATIONS = ("activations", "logits", "buffers", "allocator")
LOGITS, ALLOCATOR = ("logits", "allocator"), ("allocator",)
WEIGHTS, GRADIENTS, OPTIMIZER = ("weights",), ("gradients",), ("optimizer",)
STATE = (*WEIGHTS, *GRADIENTS, *OPTIMIZER)
ANYTHING = (*STATE, *ACTIVATIONS)

_SAVE = {
    ACTIVATIONS: """
        --recompute-modules --moe-layer-recompute --distribute-saved-activations
        --fine-grained-activation-offloading --cpu-offloading-num-layers --mlp-chunks-for-training
        --moe-expert-capacity-factor --moe-permute-fusion-into-hybridep --moe-dispatch-fwd-dtype
        --ep-overlap-early-attn-memory-release --use-fused-weighted-squared-relu
        --use-transformer-engine-op-fuser --fused-residual-rmsnorm --mla-down-proj-fusion
        --gdn-gated-output-norm-fusion --gdn-pre-gated-delta-rule-fusion --dsa-indexer-topk-freq
        --use-varlen-dataset --mtp-loss-early-backward
    """,
    LOGITS: "--fp16-lm-cross-entropy --cross-entropy-fusion-impl --cross-entropy-mxfp8-grad",
    ALLOCATOR: "--empty-unused-memory-level",
    OPTIMIZER: """
        --optimizer --optimizer-cpu-offload --use-precision-aware-optimizer --exp-avg-dtype
        --exp-avg-sq-dtype --main-params-dtype --megatron-fsdp-main-params-dtype
    """,
    GRADIENTS: "--main-grads-dtype",
    WEIGHTS: "--fp4-param-gather --reuse-grad-buf-for-mxfp8-param-ag",
}
_ADD = """
    --cuda-graph-impl --enable-cuda-graph --external-cuda-graph --optimizer-cuda-graph
    --fp32-residual-connection --no-bias-swiglu-fusion --no-bias-gelu-fusion --disable-jit-fuser
    --disable-mamba-mem-eff-path --dsa-fwd-use-dense-attn
    --overlap-moe-expert-parallel-comm --overlap-dispatch-backward-with-experts-wgrad
    --moe-shared-expert-overlap
    --moe-hybridep-pad-uneven-dispatch-inputs --moe-use-upcycling --no-fp8-wgrad
    --keep-fp8-transpose-cache --keep-mtp-in-bf16 --fsdp-double-buffer --use-nccl-ub
    --megatron-fsdp-max-pool-double-buffer --torch-fsdp2-no-reshard-after-forward
    --ddp-reduce-scatter-with-fp32-accumulation --symmetric-ar-type
    --ddp-param-name-patterns-for-fp32-local-accumulation --first-last-layers-bf16
"""
_MULTIPLY = """
    --num-distributed-optimizer-instances --expert-num-distributed-optimizer-instances
    --defer-embedding-wgrad-compute --moe-pad-expert-input-to-capacity --moe-router-force-biased
"""
_SAVE_OR_ADD = {
    ACTIVATIONS: """
        --moe-flex-dispatcher-backend --moe-enable-deepep --moe-expert-rank-capacity-factor
        --moe-paged-stash --moe-megakernel-backend --moe-use-legacy-grouped-gemm
        --moe-virtual-expert-load-balance --microbatch-group-size-per-virtual-pipeline-stage
        --cp-comm-type --hybrid-context-parallel --dynamic-context-parallel --linear-cp-mode
        --sequence-packing-scheduler --tensor-parallel-num-sequence-shards --dsa-kernel-backend
        --gdn-kernel-backend --mamba-kernel-backend --mamba-training-ssm-states-dtype
        --use-te-activation-func --use-kitchen-attention --output-logit-dtype --fp8-output-proj
        --rmsnorm-impl --megatron-fsdp-version
    """,
    (*WEIGHTS, *ACTIVATIONS): """
        --spec --te-precision-config-file --fp8-quantizer-factory --fp4-quantizer-factory
    """,
    GRADIENTS: "--megatron-fsdp-main-grads-dtype",
    STATE: "--expert-data-parallel-sharding-strategy",
    ANYTHING: "--use-checkpoint-args",
}
# Every estimate includes these, so a job that lacks one needs more.
_ASSUMED = ("--moe-permute-fusion", "--fp8-param-gather")


class MemoryEffect(NamedTuple):
    cause: str  # a flag, or a setting of another kind of file
    saves_from: tuple[str, ...] = ()
    adds: bool = False
    has_no_limit: bool = False  # otherwise it adds at most one more copy of what is counted
    is_known: bool = True  # otherwise we know nothing of it, and it may do either


EFFECTS = {
    **{x: MemoryEffect(x, items) for items, names in _SAVE.items() for x in names.split()},
    **{x: MemoryEffect(x, adds=True) for x in _ADD.split()},
    **{x: MemoryEffect(x, adds=True, has_no_limit=True) for x in _MULTIPLY.split()},
    **{
        x: MemoryEffect(x, items, adds=True, has_no_limit=items != ACTIVATIONS)
        for items, names in _SAVE_OR_ADD.items()
        for x in names.split()
    },
}


def unknown_effect(cause: str) -> MemoryEffect:
    return MemoryEffect(cause, ANYTHING, adds=True, has_no_limit=True, is_known=False)


def _is_idle(flag: str, flags: Flags, recipe: Recipe) -> bool:
    """Return whether the job lacks the part that a flag acts on."""
    model, layout = recipe.model, recipe.layout
    is_swiglu = model.gated and model.activation == "silu"
    parts = {
        "--moe-": model.experts,
        "fp8": recipe.training.is_quantized,
        "fsdp": layout.zero > 1,
        "--cp-": layout.cp > 1 and flags.words(flag) not in (["p2p"], ["a2a"]),
        "swiglu": is_swiglu,
        "gelu": model.activation == "gelu",
        "--spec": not model.hybrid_pattern and flags.words(flag) != ["local"],
        "virtual-pipeline": layout.vpp > 1,
    }
    return any(word in flag and not is_there for word, is_there in parts.items())


def _approximated(flags: Flags, recipe: Recipe) -> Iterator[MemoryEffect]:
    """Yield the flags that are costed as something like them."""
    in_groups = flags.peek("--recompute-method") == "uniform" and recipe.layout.recompute == "full"
    if in_groups and flags.peek(count := "--recompute-num-layers") not in ("", "1"):
        yield MemoryEffect(count, ACTIVATIONS, adds=True, has_no_limit=True)
    if (fsdp := "--use-torch-fsdp2") in flags:
        yield MemoryEffect(fsdp, ALLOCATOR, adds=True)
    if "--use-legacy-models" in flags:
        yield MemoryEffect("--use-legacy-models", ACTIVATIONS, adds=True)
    is_sparse = flags.peek("--experimental-attention-variant") == "dsa"
    if is_sparse and flags.peek(backend := "--dsa-kernel-backend") in ("", "none"):
        yield MemoryEffect(f"the lack of {backend}", adds=True, has_no_limit=True)


def memory_effects(
    flags: Flags,
    recipe: Recipe,
    passed: Mapping[str, Values],
    ours: Mapping[str, Values],
) -> Iterator[MemoryEffect]:
    """Yield what the estimate leaves out. It covers the flags `ours`, and not those `passed`."""
    yield from _approximated(flags, recipe)
    for flag, values in passed.items():
        is_megatrons = flag in flags.known and flag not in flags.fork.flags
        is_set = is_megatrons and values != (flags.known[flag].default,)
        if flag in EFFECTS and is_set and not _is_idle(flag, flags, recipe):
            yield EFFECTS[flag]
    for flag in _ASSUMED:
        if flag in ours and not flags.has(flag):
            yield MemoryEffect(f"the lack of {flag}", adds=True)
    changed = [flag for flag in passed if flag in flags.fork.flags and flag in flags.known]
    for flag in [*(flag for flag in flags.given if flag not in flags.known), *changed]:
        memory = flags.fork.flags[flag].memory if flag in flags.fork.flags else None
        if memory is None:
            yield EFFECTS.get(flag) or unknown_effect(flag)
        elif memory != "same":
            adds = memory != "less"
            yield MemoryEffect(flag, () if memory == "more" else ANYTHING, adds, has_no_limit=adds)
