"""Megatron's start-up checks on a script's flags, and the software that the flags select.

The conditions that involve only flags are in start_rules.txt. These also need the model, the
layout, the GPU or the environment.
"""

from collections.abc import Mapping

from configurator.engines.environment import CONNECTIONS
from configurator.errors import shown
from configurator.layouts.columns import Layouts
from configurator.layouts.software import Software, planned_software
from configurator.megatron.releases import at_least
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
from configurator.review.layout import AXIS_FLAGS
from configurator.review.rule_table import own_script_warnings, table_problems

_NCCL_ALGOS = ("Ring", "Tree", "CollnetDirect", "CollnetChain", "^NVLS")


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


def _check_sharding(flags: Flags, recipe: Recipe) -> None:
    release = flags.release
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


def _check_weight_decay(flags: Flags) -> None:
    if flags.peek(style := "--weight-decay-incr-style") == "constant":
        for flag in ("--start-weight-decay", "--end-weight-decay"):
            is_same = flag in flags and flags.peek(flag) == flags.peek("--weight-decay")
            holds = flag not in flags or (is_same and at_least(flags.release, "0.21"))
            flags.require(holds, f"{flag} needs {style} linear or cosine")


def _check_lists(flags: Flags, recipe: Recipe) -> None:
    """Check the flags that take one value, or one for each of several things."""
    kinds, weights = "--moe-router-load-balancing-type", "--moe-aux-loss-coeff"
    if (count := len(flags.words(kinds))) > 1 and len(flags.words(weights)) != count:
        has_unresolved = len(flags.words(weights)) < len(flags.given.get(weights, ()))
        flags.require(has_unresolved, f"{weights} needs a value for each of the {count} in {kinds}")
    if count > 1 and "quantile_balancing" in flags.words(kinds) and at_least(flags.release, "0.21"):
        flags.require(False, f"{kinds} quantile_balancing cannot go with another kind")
    layers, count = recipe.model.layers, len(flags.words(exchange := "--cp-comm-type"))
    if recipe.layout.cp > 1 and count > 1 and count != layers:
        text = f"{exchange} takes one value, or one for each of the {layers} layers"
        flags.problems.append(Problem(text, is_of_layout=True))


def _check_sizes(flags: Flags, recipe: Recipe) -> None:
    """Check the numbers whose limits follow from the layout."""
    layout, seq = recipe.layout, recipe.training.seq

    def require(holds: bool, text: str) -> None:
        if not holds:
            flags.problems.append(Problem(text, is_of_layout=True))

    if "--fp8-format" in flags and "--first-last-layers-bf16" in flags:
        most = recipe.model.layers // layout.pp
        for flag in ("--num-layers-at-start-in-bf16", "--num-layers-at-end-in-bf16"):
            for count in counts_of(flags.given, flag):
                require(count <= most, f"{flag} {count} is above the {most} layers of a stage")
    if not recipe.model.experts:  # Megatron makes the experts' process groups all the same
        for etp in filter(None, counts_of(flags.given, flag := AXIS_FLAGS["etp"])):
            text = f"{flag} {etp} x pp={layout.pp} must divide the {recipe.cluster.gpus} GPUs"
            require(recipe.cluster.gpus % (etp * layout.pp) == 0, text)
    is_dynamic = "--dynamic-context-parallel" in flags
    is_varlen = "--use-varlen-dataset" in flags and "--varlen-sbhd-validation" not in flags
    if is_dynamic or is_varlen or "--sequence-packing-scheduler" in flags:
        ranks = layout.cp * (layout.dp if is_dynamic else 1)
        for tokens in counts_of(flags.given, flag := "--max-seqlen-per-dp-cp-rank"):
            text = f"{flag} {tokens} on each of {ranks} ranks cannot hold a sequence of {seq}"
            require(tokens * ranks >= seq, text)
    # Without more shards of the weights than tp, which has no cost model, there is no choice.
    shards = layout.tp if layout.sequence_parallel else 1
    if flags.peek(flag := "--tensor-parallel-num-sequence-shards"):
        require(flags.peek(flag) == str(shards), f"{flag} must be {shards} in this layout")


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


def _check_attention_variables(flags: Flags, env: Mapping[str, str]) -> None:
    """Megatron sets these for its backend when it builds the model, and refuses other values."""
    backend = flags.peek("--attention-backend")
    for kernel in ("flash", "fused", "unfused") if backend else ():
        name, needed = f"NVTE_{kernel.upper()}_ATTN", str(int(backend in (kernel, "auto")))
        text = f"--attention-backend {backend} cannot go with {name}={shown(env.get(name))}"
        holds = env.get(name, needed) == needed or "--use-legacy-models" in flags
        flags.require(holds, text, {name: None})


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
    is_gpt = recipe.model.architecture == "decoder" and at_least(flags.release, "0.19")
    text = "--spec local is for BERT: a decoder takes a module and a name"
    flags.require(not is_gpt or flags.words("--spec") != ["local"], text)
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
    flags.problems += table_problems(flags)
    if flags.has_own_script:
        flags.warnings += own_script_warnings(flags)
    _check_sharding(flags, recipe)
    _check_weight_decay(flags)
    _check_lists(flags, recipe)
    _check_sizes(flags, recipe)
    _check_layout(flags, recipe)
    _check_needs_of_0_21(flags)
    _check_grouped_gemm(flags, recipe)
    _check_kernels(flags, recipe)
    check_features(flags, recipe)
    _check_connections(flags, recipe, env)
    _check_variables(flags, env)
    _check_attention_variables(flags, env)
