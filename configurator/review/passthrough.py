"""What a script has beyond a recipe's fields: what is passed through, and what to say of it."""

import re
from collections.abc import Iterable, Mapping

from configurator.engines import command_of
from configurator.engines.command import Under
from configurator.engines.environment import CONNECTIONS
from configurator.engines.shipped_fixes import FIXES_FOLDER
from configurator.errors import listed
from configurator.launchers.torchrun import SAVE_SECONDS, SAVE_VARIABLE
from configurator.layouts.software import Software
from configurator.megatron.known_flags import flags_of_any_release
from configurator.recipes.schema import Recipe
from configurator.review.features import DISPATCHER, FEATURE_FLAGS, FP8_RECIPE, RECOMPUTED
from configurator.review.flags import Flags, Values, grouped
from configurator.secrets import is_secret_variable, may_hold_secret, may_name_secret
from configurator.shell.launch_line import Unresolved, text_of

NO_MASK = "--no-create-attention-mask-in-dataloader"
# The launch files choose these for each layout and GPU.
_OURS_TO_CHOOSE = {
    *("--overlap-grad-reduce", "--overlap-param-gather", "--tp-comm-overlap", "--fp8-param-gather"),
    *("--transformer-impl", "--attention-backend", "--use-flash-attn", "--use-legacy-models"),
    *("--use-mcore-models", "--dist-ckpt-optim-fully-reshardable", "--local-rank"),
}
# Ours differ from Megatron's defaults in what is learned, so a script's defaults are spelled out.
_KEPT_DEFAULTS = (
    "--moe-router-load-balancing-type",
    "--fp8-recipe",
    "--fp8-amax-history-len",
    "--fp8-amax-compute-algo",
    "--short-seq-prob",
    "--vocab-extra-ids",
    *("--muon-momentum", "--muon-extra-scale-factor", "--muon-fp32-matmul-prec", "--muon-tp-mode"),
)
_UNTOLD_DEFAULTS = {RECOMPUTED: "core_attn", DISPATCHER: "allgather", "--cp-comm-type": "p2p"}
_IN_EVERY_ESTIMATE = (
    "--overlap-param-gather",
    "--moe-grouped-gemm",
    "--moe-permute-fusion",
    "--fp8-param-gather",
    "--delay-wgrad-compute",
    "--overlap-cpu-optimizer-d2h-h2d",
)
_WORTH_TELLING = (
    *_IN_EVERY_ESTIMATE,
    *("--overlap-grad-reduce", "--tp-comm-overlap", "--transformer-impl", "--moe-router-dtype"),
    *("--accumulate-allreduce-grads-in-fp32", "--bf16", "--tokenizer-hf-use-fast"),
    *("--legacy-tokenizer", "--tokenizer-special-tokens"),
    *("--dsa-indexer-loss-coeff", "--dsa-indexer-use-sparse-loss", "--dsa-kernel-backend"),
    *("--muon-nesterov", "--muon-use-nesterov", "--muon-no-split-qkv"),
    *("--layer-wise-param-layout", "--no-use-layer-wise-param-layout"),
)
_COSTLY = re.compile(
    "fusion|offload|cuda-graph|overlap|recompute|fp8-wgrad|ddp-|fsdp|nccl|sharp|tp-comm|capacity|deepep|"
    "dispatcher|dtype|precision-aware|fp32|in-bf16|layers-bf16|wgrad|saved-activations|cp-comm|"
    "hierarchical|hybrid-context|optimizer$|optimizer-instances|deterministic|empty-unused|"
    "microbatch-group|tp-pp-dp|window|^--spec$|scatter-gather|lm-cross-entropy|persist-layer|"
    "reset-attention|jit-fuser|grouped|dynamic-context|mlp-chunks|op-fuser|paged-stash|"
    "megakernel|varlen|sequence-packing|fp8-output|rmsnorm-impl|score-function|softmax-type|"
    "mem-eff|kernel-backend|mtp-detach|early-backward|linear-cp|dense-attn|"
    "fp[48]-recipe|fp4-param|hybridep|ep-overlap"
)
# Flags that suit only some layouts, and the axes that therefore stay as the script has them.
HOLDS = {
    "--distribute-saved-activations": ("tp", "sequence_parallel", "recompute"),
    "--no-overlap-p2p-communication": ("pp",),
    "--microbatch-group-size-per-virtual-pipeline-stage": ("tp", "pp", "vpp", "cp", "mbs"),
    "--overlap-param-gather-with-optimizer-step": ("pp", "vpp", "zero"),
    "--overlap-p2p-communication-warmup-flush": ("pp", "vpp"),
    "--overlap-moe-expert-parallel-comm": ("pp", "vpp", "ep", "recompute"),
    "--defer-embedding-wgrad-compute": ("pp",),
    "--hierarchical-context-parallel-sizes": ("cp",),
    "--cp-comm-type": ("tp", "cp"),
    "--hybrid-context-parallel": ("pp", "cp"),
    "--dynamic-context-parallel": ("cp", "zero"),
    "--num-distributed-optimizer-instances": ("tp", "pp", "ep", "zero"),
    "--use-precision-aware-optimizer": ("zero",),
    "--cpu-offloading-num-layers": ("pp", "recompute"),
    "--moe-layer-recompute": ("recompute",),
    "--recompute-modules": ("recompute",),
    "--moe-token-dispatcher-type": ("ep",),
    "--fp4-param-gather": ("zero",),
    **dict.fromkeys(FEATURE_FLAGS["cuda_graphs"], ("recompute",)),
}
_OF_THE_JOB = re.compile(r"(NCCL|CUDA|CUDNN|NVTE|PYTORCH|TORCH|TORCHINDUCTOR|UB|UCX|FI|GLOO|OMP)_")
_OF_THE_LAUNCHER = re.compile(
    rf"{CONNECTIONS}|CUDA_VISIBLE_DEVICES|JOB_DIR|MASTER_\w+|\w*RANK|WORLD_SIZE|\w*NODES?|\w*GPUS|"
    r"\w*NVLINK_DOMAIN\w*|USE_MNNVL"
)


def is_secret(name: str, *values: str) -> bool:
    """Return whether a name or its values look secret. Megatron's tokens are those of text."""
    by_name = name not in flags_of_any_release() and may_name_secret(name)
    return by_name or any(map(may_hold_secret, values))


def emitted_flags(recipe: Recipe) -> dict[str, Values]:
    words = command_of(recipe).arguments
    return grouped(
        [word.name if isinstance(word, Under) else word for word in words], recipe.launch.megatron
    )[0]


def _spelled(flag: str, values: Values) -> str:
    return " ".join([flag, *map(text_of, values)])


def drop_secrets(flags: Flags) -> None:
    secrets = [x for x, values in flags.given.items() if is_secret(x, *map(text_of, values))]
    for flag in secrets:
        del flags.given[flag]
    if secrets:
        flags.recipe_notes.append(f"Left out, since they may hold secrets: {listed(secrets)}.")


def passed_flags(flags: Flags, ours: Mapping[str, Values]) -> dict[str, Values]:
    """Return the flags to put after `ours`, which are those that the recipe leads to by itself."""
    table = flags.known
    wanted: dict[str, Values] = {x: (table[x].default,) for x in _KEPT_DEFAULTS if x in ours}
    if FP8_RECIPE in flags.taken:
        wanted.pop(FP8_RECIPE, None)
    if "training.tokenizer" in flags.keys:
        wanted.pop("--vocab-extra-ids", None)
    skipped = flags.taken | _OURS_TO_CHOOSE
    wanted |= {flag: values for flag, values in flags.given.items() if flag not in skipped}
    wanted |= flags.restated
    if flags.peek("--ckpt-format") in ("torch_dcp", "fsdp_dtensor", "torch_dist"):
        wanted.pop("--ckpt-format", None)
    for flag, usual in _UNTOLD_DEFAULTS.items():
        if wanted.get(flag) == (usual,):
            del wanted[flag]
    passed = {}
    for flag, values in wanted.items():
        if unresolved := [word for word in values if isinstance(word, Unresolved)]:
            flags.leave_out(flag, unresolved[0])
        elif ours.get(flag) != values and not flags.is_faulty(flag):
            passed[flag] = values
    return passed


def extra_args(passed: Mapping[str, Values]) -> tuple[str, ...]:
    words: list[str] = []
    for flag, values in passed.items():
        texts = list(map(text_of, values))
        is_like_a_flag = len(texts) == 1 and texts[0].startswith("-")
        words += [f"{flag}={texts[0]}"] if is_like_a_flag else [flag, *texts]
    return tuple(words)


def _is_set_by_launcher(name: str, value: str) -> bool:
    """Whether our own launch files set the variable anew."""
    is_our_path = name == "PYTHONPATH" and value.endswith(f"/{FIXES_FOLDER}")
    is_our_default = (name, value) == (SAVE_VARIABLE, str(SAVE_SECONDS))
    return is_our_path or is_our_default or bool(_OF_THE_LAUNCHER.fullmatch(name))


def passed_env(flags: Flags, env: Mapping[str, str]) -> dict[str, str]:
    """Return the settings of the libraries. Other variables are the site's, and may be secrets."""
    names = [name for name, value in env.items() if not _is_set_by_launcher(name, value)]
    kept = {
        name: env[name]
        for name in names
        if _OF_THE_JOB.match(name)
        and "TOKEN" not in name
        and not (is_secret_variable(name) or is_secret(name, env[name]))
    }
    if others := [name for name in names if name not in kept]:
        flags.recipe_notes.append(f"Left out of the environment: {listed(others)}.")
    return kept


def _has_in_effect(flags: Flags, flag: str, values: Values) -> bool:
    """Return whether the script has this setting, be it as its release's default."""
    if not values:
        return flags.has(flag)
    return flags.given.get(flag, (flags.peek(flag),)) == values


def unmodelled_flags(flags: Flags, passed: Mapping[str, Values]) -> list[str]:
    """Return those of Megatron's flags among `passed` that change memory or speed."""
    costly = (x for x in passed if x in flags.known and _COSTLY.search(x))
    return [
        x for x in costly if x != "--loss-scale-window" and passed[x] != (flags.known[x].default,)
    ]


def tell_differences(
    flags: Flags, ours: Mapping[str, Values], passed: Mapping[str, Values], software: Software
) -> list[str]:
    """Return the notes on the script's own figures, and add those for any use to `flags`."""
    if costly := unmodelled_flags(flags, passed):
        flags.notes.append(f"These affect memory or speed, and are not modelled: {listed(costly)}.")
    if foreign := [
        flag for flag in passed if flag not in flags.known and flag not in flags.fork.flags
    ]:
        flags.recipe_notes.append(
            f"These are not Megatron-LM's, and are not modelled: {listed(foreign)}."
        )
    if passed:
        flags.recipe_notes.append(f"Passed through in extra_args: {listed(passed, 40)}.")

    def lacking(names: Iterable[str]) -> list[str]:
        differing = (x for x in names if x in ours and x not in passed)
        return [_spelled(x, ours[x]) for x in differing if not _has_in_effect(flags, x, ours[x])]

    if added := lacking(_WORTH_TELLING):
        flags.recipe_notes.append(f"Where they apply, launch files add {listed(added)}.")
    unused = (
        *("--tp-comm-overlap", "--use-legacy-models", "--use-torch-fsdp2", "--fp16"),
        "--dist-ckpt-optim-fully-reshardable",
    )
    if dropped := [flag for flag in unused if flag in flags and flag not in ours]:
        flags.recipe_notes.append(f"Launch files go without {listed(dropped)}.")
    if "--reset-attention-mask" in flags and NO_MASK in ours:
        flags.recipe_notes.append(
            "A recipe builds no mask, so --reset-attention-mask does nothing."
        )
    assumed = lacking(_IN_EVERY_ESTIMATE[0 if software.dp_overlap else 1 :])
    return [f"The figures assume flags that it lacks: {listed(assumed)}."] if assumed else []
