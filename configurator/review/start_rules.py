"""Megatron's rules on flags that a recipe never gets wrong, and the software that flags select."""

from collections.abc import Iterator, Mapping

from configurator.engines.environment import CONNECTIONS
from configurator.errors import shown
from configurator.layouts.columns import Layouts
from configurator.layouts.software import Software, planned_software
from configurator.megatron.releases import at_least, releases_before, releases_from
from configurator.recipes.kernels import (
    ALLOCATOR_VARIABLES,
    EXPANDABLE_SEGMENTS,
    kernels_of,
    precision_refusals,
)
from configurator.recipes.schema import Recipe
from configurator.review.feature_checks import check_features
from configurator.review.features import (
    BY_MODULE,
    EP_OVERLAP,
    FP8_RECIPE,
    GRAPHS,
    OPTIMIZER_OFFLOAD,
    RECOMPUTED,
    graph_kind,
    recomputed_names,
)
from configurator.review.flag_rules import counts_of, flag_rules
from configurator.review.flags import Flags, Problem

# Two settings, and the releases that have the rule unless all do. A | separates alternatives.
Pair = tuple[str, str] | tuple[str, str, tuple[str, ...]]


# What the flag on the left cannot do without. Adding that changes nothing that is learned.
_NEEDS: tuple[Pair, ...] = (
    ("--overlap-param-gather", "--overlap-grad-reduce"),
    ("--overlap-param-gather-with-optimizer-step", "--overlap-param-gather"),
    ("--optimizer-cpu-offload", "--use-precision-aware-optimizer"),
    ("--use-torch-fsdp2", "--no-gradient-accumulation-fusion"),
    ("--fsdp-manual-registration", "--use-nccl-ub"),
    ("--moe-use-grouped-tensor", "--moe-grouped-gemm"),
    ("--moe-single-grouped-weight", "--moe-grouped-gemm"),
    ("--moe-single-grouped-weight", "--moe-use-grouped-tensor", releases_from("0.21")),
)
# The same, where adding it is for the user to decide.
_NEEDS_A_CHOICE: tuple[Pair, ...] = (
    ("--attention-backend local", "--spec local"),
    ("--batch-invariant-mode", "--attention-backend flash"),
    ("--ckpt-format torch_dcp", "--use-torch-fsdp2"),
    ("--ckpt-format fsdp_dtensor", "--use-megatron-fsdp"),
    ("--cp-comm-type a2a+p2p", "--hierarchical-context-parallel-sizes"),
    ("--delay-wgrad-compute", "--overlap-moe-expert-parallel-comm"),
    ("--dynamic-context-parallel", "--calculate-per-token-loss"),
    ("--ep-overlap-early-attn-memory-release", "--overlap-moe-expert-parallel-comm"),
    ("--exp-avg-dtype bf16|fp16|fp8", "--use-precision-aware-optimizer"),
    ("--exp-avg-sq-dtype bf16|fp16|fp8", "--use-precision-aware-optimizer"),
    ("--fim-data", "--fim-rate"),
    ("--fine-grained-activation-offloading", "--offload-modules"),
    ("--fp32-residual-connection", "--bf16|--fp16"),
    ("--fp4-param-gather", "--fp4-format"),
    ("--fp8-output-proj", "--fp8-format"),
    ("--fp8-output-proj", "--fp8-recipe mxfp8"),
    ("--fp8-param-gather", "--fp8-format"),
    ("--fsdp-manual-registration", "--use-megatron-fsdp"),
    ("--fused-residual-rmsnorm", "--normalization RMSNorm"),
    ("--hybrid-context-parallel", "--calculate-per-token-loss"),
    ("--load-main-params-from-ckpt", "--no-load-optim"),
    ("--main-grads-dtype bf16", "--use-precision-aware-optimizer"),
    ("--main-params-dtype fp16", "--use-precision-aware-optimizer"),
    ("--mla-down-proj-fusion", "--multi-latent-attention"),
    ("--moe-enable-deepep", "--moe-token-dispatcher-type flex"),
    ("--moe-flex-dispatcher-backend ncclep", "--moe-token-dispatcher-type flex"),
    ("--moe-paged-stash", "--moe-expert-rank-capacity-factor"),
    ("--moe-pad-expert-input-to-capacity", "--moe-expert-capacity-factor"),
    ("--moe-router-enable-expert-bias", "--moe-router-score-function sigmoid|sqrtsoftplus"),
    ("--moe-router-group-topk", "--moe-router-num-groups"),
    ("--moe-router-padding-for-fp8", "--fp8-format|--fp4-format"),
    ("--moe-router-padding-for-quantization", "--fp8-format|--fp4-format"),
    ("--non-persistent-ckpt-type local", "--non-persistent-local-ckpt-dir"),
    ("--overlap-param-gather-with-optimizer-step", "--ckpt-format torch"),
    ("--replication", "--replication-jump"),
    ("--replication", "--non-persistent-ckpt-type local"),
    ("--replication-jump", "--replication", releases_from("0.21")),
    ("--rope-type yarn", "--multi-latent-attention"),
    ("--rmsnorm-impl liger", "--normalization RMSNorm"),
    ("--sequence-packing-scheduler", "--calculate-per-token-loss"),
    ("--use-varlen-dataset", "--calculate-per-token-loss"),
    ("--weight-decay-incr-style linear|cosine", "--start-weight-decay"),
    ("--weight-decay-incr-style linear|cosine", "--end-weight-decay"),
)
_MULTIPLES = (
    ("--log-memory-interval", "--log-interval"),
    ("--save-retain-interval", "--save-interval"),
)
_NCCL_ALGOS = ("Ring", "Tree", "CollnetDirect", "CollnetChain", "^NVLS")
_EXCLUDES: tuple[Pair, ...] = (
    ("--use-torch-fsdp2", "--use-distributed-optimizer"),
    ("--use-torch-fsdp2", "--fp16"),
    ("--use-legacy-models", "--overlap-param-gather"),
    ("--deterministic-mode", "--use-flash-attn", releases_before("0.19")),
    ("--deterministic-mode", "--tp-comm-overlap", releases_from("0.19")),
    ("--fp16-lm-cross-entropy", "--bf16"),
    ("--fim-data", "--mock-data"),
    ("--defer-embedding-wgrad-compute", "--no-gradient-accumulation-fusion"),
    ("--hybrid-context-parallel", "--use-megatron-fsdp"),
    ("--dynamic-context-parallel", "--use-megatron-fsdp"),
    ("--optimizer lion", "--use-megatron-fsdp", releases_from("0.18")),
    ("--optimizer lion|sgd", "--use-precision-aware-optimizer"),
    ("--optimizer muon|dist_muon", "--use-distributed-optimizer", releases_before("0.18")),
    ("--optimizer muon", "--overlap-grad-reduce|--overlap-param-gather", releases_before("0.18")),
    ("--optimizer dist_muon", "--overlap-grad-reduce", releases_before("0.17")),
    ("--optimizer muon|dist_muon", "--fp16|--use-torch-fsdp2"),
    ("--megatron-fsdp-version 2", "--use-distributed-optimizer"),
    ("--megatron-fsdp-version 2", "--fsdp-manual-registration"),
    ("--fp4-format", "--fp8-format"),
    ("--delay-wgrad-compute", "--transformer-impl local|inference_optimized"),
    ("--fine-grained-activation-offloading", "--transformer-impl local|inference_optimized"),
    ("--moe-enable-deepep", "--moe-flex-dispatcher-backend hybridep"),
    ("--cuda-graph-scope", "--cuda-graph-modules"),
    ("--enable-cuda-graph", "--external-cuda-graph"),
    (
        "--enable-cuda-graph|--external-cuda-graph",
        "--cuda-graph-impl local|transformer_engine|full_iteration",
    ),
    ("--save-params-interval", "--overlap-param-gather"),
)


def software_of(flags: Flags, recipe: Recipe) -> Software:
    """Return the kernels and overlaps that the flags select."""
    planned = planned_software(recipe)
    if recipe.cluster.gpu.is_cpu:
        return planned
    has_engine = flags.peek("--transformer-impl") != "local"
    if "--use-legacy-models" in flags:
        fused = "--use-flash-attn" in flags or has_engine
    else:
        fused = has_engine and flags.peek("--attention-backend") not in ("unfused", "local")
    return planned._replace(
        stack=planned.stack if has_engine else "apex",
        fused_attention=planned.fused_attention and fused,
        tp_overlap=planned.tp_overlap and has_engine and "--tp-comm-overlap" in flags,
        dp_overlap="--overlap-grad-reduce" in flags,
    )


def _in_force(pairs: tuple[Pair, ...], release: str) -> Iterator[tuple[str, str]]:
    return ((pair[0], pair[1]) for pair in pairs if len(pair) == 2 or release in pair[2])


def _check_pairs(flags: Flags, recipe: Recipe) -> None:
    release = flags.release
    for flag, needed in _in_force(_NEEDS, release):
        holds = flag not in flags or flags.has(needed)
        flags.require(holds, f"{flag} needs {needed}", {needed: ()})
    for one, other in _in_force(_EXCLUDES, release):
        holds = not (flags.has_setting(one) and flags.has_setting(other))
        flags.require(holds, f"{one} cannot go with {other}".replace("|", " or "))
    sharding, has_fsdp = "--use-distributed-optimizer", "--use-megatron-fsdp" in flags
    is_sharded = recipe.layout.zero > 0 or has_fsdp
    for flag in ("--overlap-param-gather", "--fp8-param-gather"):
        flags.require(flag not in flags or is_sharded, f"{flag} needs {sharding}", {sharding: ()})
    # From 0.18 on, FSDP turns the distributed optimizer on. From 0.20 on, any optimizer will do.
    if not at_least(release, "0.18" if has_fsdp else "0.20"):
        flag = "--use-precision-aware-optimizer"
        holds = flag not in flags or sharding in flags
        flags.require(holds, f"{flag} needs {sharding}", {sharding: ()})
    if OPTIMIZER_OFFLOAD in flags and (flag := "--fp8-param-gather") in flags:
        text = f"{OPTIMIZER_OFFLOAD} with {flag} needs {FP8_RECIPE} delayed"
        flags.require(flags.peek(FP8_RECIPE) in ("", "delayed"), text, {flag: None})
    flags.require(
        "--use-torch-fsdp2" not in flags or not recipe.model.tied,
        "--use-torch-fsdp2 needs untied embeddings",
    )
    for flag, form in (("--use-megatron-fsdp", "fsdp_dtensor"), ("--use-legacy-models", "torch")):
        holds = flag not in flags or flags.peek("--ckpt-format") == form
        flags.require(holds, f"{flag} needs --ckpt-format {form}", {"--ckpt-format": (form,)})


def _check_choices(flags: Flags) -> None:
    for setting, needed in _in_force(_NEEDS_A_CHOICE, flags.release):
        holds = not flags.has_setting(setting) or flags.has_setting(needed) is not False
        flags.require(holds, f"{setting} needs {needed}".replace("|", " or "))
    if flags.peek(style := "--weight-decay-incr-style") == "constant":
        for flag in ("--start-weight-decay", "--end-weight-decay"):
            is_same = flag in flags and flags.peek(flag) == flags.peek("--weight-decay")
            holds = flag not in flags or (is_same and at_least(flags.release, "0.21"))
            flags.require(holds, f"{flag} needs {style} linear or cosine")
    for flag, unit in _MULTIPLES:
        counts = [*counts_of(flags.given, flag), *counts_of(flags.given, unit)]
        if len(counts) == 2 and counts[1] and counts[0] % counts[1]:
            flags.problems.append(Problem(f"{flag} must be a multiple of {unit} {counts[1]}"))


def _check_variable(
    flags: Flags, env: Mapping[str, str], flag: str, name: str, values: tuple[str, ...]
) -> None:
    if name in env:
        text = f"{flag} needs {name}={' or '.join(values)}, not {shown(env[name])}"
        flags.require(env[name] in values, text, {name: values[:1]})
    else:
        flags.warnings.append(f"{flag} needs {name} to be exported, as in {name}={values[0]}.")


def _check_variables(flags: Flags, env: Mapping[str, str]) -> None:
    if BY_MODULE in flags:
        _check_variable(flags, env, BY_MODULE, "NVTE_CPU_OFFLOAD_V1", ("1",))
    expands = EXPANDABLE_SEGMENTS in env.get(ALLOCATOR_VARIABLES[0], "")
    if expands and graph_kind(flags) == "transformer_engine":
        what = f"{GRAPHS} transformer_engine with expandable segments"
        _check_variable(flags, env, what, "NCCL_GRAPH_REGISTER", ("0",))
    if (flag := "--deterministic-mode") not in flags:
        return
    if not at_least(flags.release, "0.19"):
        _check_variable(flags, env, flag, "NCCL_ALGO", _NCCL_ALGOS)
    else:  # it takes a list, and chooses Ring where there is none
        holds = "Tree" not in env.get("NCCL_ALGO", "").split(",")
        flags.require(holds, f"{flag} cannot go with NCCL_ALGO=Tree", {"NCCL_ALGO": ("Ring",)})


def _check_needs_of_0_21(flags: Flags) -> None:
    """Check what 0.21 refuses, where earlier releases quietly did something else."""
    if not at_least(flags.release, "0.21"):
        return
    worker = "--use-persistent-ckpt-worker"
    if "--async-save" in flags and flags.peek("--ckpt-format") != "torch":
        flags.require(worker in flags, f"--async-save needs {worker}", {worker: ()})
    in_fp32 = "--accumulate-allreduce-grads-in-fp32" in flags
    if "--bf16" in flags:
        in_fp32 = (
            "--grad-reduce-in-bf16" not in flags and flags.peek("--main-grads-dtype") == "fp32"
        )
    if in_fp32 and "--use-megatron-fsdp" in flags:
        for flag, values in (
            ("--megatron-fsdp-main-grads-dtype", "fp32"),
            ("--megatron-fsdp-grad-comm-dtype", "fp32|auto"),
        ):
            text = f"--use-megatron-fsdp with gradients in fp32 needs {flag} fp32"
            flags.require(
                flags.has_setting(f"{flag} {values}") is not False, text, {flag: ("fp32",)}
            )


def _check_layout(flags: Flags, recipe: Recipe) -> None:
    layouts = Layouts.of([recipe.layout])
    for rule, fix in flag_rules(flags.given, flags.release):
        if not rule.check(recipe, layouts)[0]:
            flags.problems.append(Problem(rule.explain(recipe, layouts), fix, is_of_layout=True))


def _check_grouped_gemm(flags: Flags, recipe: Recipe) -> None:
    on, off = "--moe-grouped-gemm", "--no-moe-grouped-gemm"
    if recipe.cluster.gpu.generation == "volta" and flags.has(on):
        if off not in flags.known:
            flags.require(False, f"{on} needs Ampere or later", {on: None})
        elif recipe.model.experts and flags.peek("--transformer-impl") != "local":
            text = f"grouped GEMM is on unless there is {off}, and needs Ampere or later"
            flags.require(False, text, {on: None, off: ()})
    # The recipe of a script is taken to have grouped GEMM, so its own rule misses this.
    is_assumed = kernels_of(recipe).grouped_gemm is not False
    if "moe_act" in recomputed_names(flags) and is_assumed and not flags.has(on):
        flags.problems.append(Problem(f"{RECOMPUTED} moe_act needs {on}", {on: ()}, True))


def _check_kernels(flags: Flags, recipe: Recipe) -> None:
    for reason in precision_refusals(recipe):
        flags.require(False, reason.replace("fp8_recipe=", f"{FP8_RECIPE} "))
    uses = {
        recipe.training.precision: recipe.training.is_quantized,
        "relative positions": recipe.model.position == "relative",
    }
    for what in (what for what, used in uses.items() if used):
        flags.require(
            flags.peek("--transformer-impl") != "local",
            f"--transformer-impl local lacks {what}",
            {"--transformer-impl": ("transformer_engine",)},
        )


def _check_connections(flags: Flags, recipe: Recipe, env: Mapping[str, str]) -> None:
    layout, gpu, value = recipe.layout, recipe.cluster.gpu, env.get(CONNECTIONS)
    if "--use-megatron-fsdp" in flags or "--use-torch-fsdp2" in flags:
        flags.require(value != "1", f"FSDP cannot run with {CONNECTIONS}=1", {CONNECTIONS: None})
    elif max(layout.tp, layout.cp) > 1 and not (gpu.is_blackwell or gpu.is_cpu):
        if EP_OVERLAP in flags:
            return
        text = f"tp or cp above 1 needs {CONNECTIONS}=1 on this GPU"
        flags.require(value in (None, "1"), f"{text}, not {value}", {CONNECTIONS: ("1",)})
        if value is None:
            flags.warnings.append(f"Megatron will not start unless {CONNECTIONS}=1 is exported.")


def check_start(flags: Flags, recipe: Recipe, env: Mapping[str, str]) -> None:
    """Add to `flags` each reason for its release not to start."""
    _check_pairs(flags, recipe)
    _check_choices(flags)
    _check_layout(flags, recipe)
    _check_needs_of_0_21(flags)
    _check_grouped_gemm(flags, recipe)
    _check_kernels(flags, recipe)
    check_features(flags, recipe)
    _check_connections(flags, recipe, env)
    _check_variables(flags, env)
