"""What Megatron can train and the cost model cannot predict, refused by name."""

import re

from configurator.errors import shown
from configurator.megatron import pairs
from configurator.megatron.releases import ENTRY_SCRIPTS
from configurator.review import hybrids
from configurator.review.attention import GATED_DELTA_VARIANTS, VARIANT
from configurator.review.flags import Flags, Unmodelled
from configurator.review.layer_lists import LAYERS_WITHOUT_ROPE
from configurator.review.layout import AXIS_FLAGS

_ZERO = (("0",), ("0.0",))
_UNMODELLED_FLAGS = {
    "layers of different shapes": (
        "--heterogeneous-layers-config-path",
        "--heterogeneous-layers-config-encoded-json",
    ),
    "a vision model": ("--vision-pretraining", "--vision-model-type"),
    "retrieval (Retro)": ("--retro-add-retriever", "--retro-project-dir"),
    "reinforcement learning": ("--perform-rl-step",),
    "Megatron-DeepSpeed": ("--deepspeed", "--deepspeed_config", "--deepspeed-config"),
    "settings in a YAML file": ("--yaml-cfg",),
    "a layout that a checkpoint decides": ("--use-mp-args-from-checkpoint-args",),
}
# Of the releases after the oldest.
_WEIGHT_SHARDS = {
    "--tensor-parallel-num-weight-shards": AXIS_FLAGS["tp"],
    "--expert-tensor-parallel-num-weight-shards": AXIS_FLAGS["etp"],
}
_LATER_FLAGS = {
    "several residual streams": ("--enable-mhc-connections", "--wide-residual"),
    "shortcuts around experts": ("--moe-shortcut-connection",),
    "routing by hash": ("--moe-num-hash-layers",),
    "frozen layers": ("--freeze-all-layers", "--freeze-base-model-for-mtp"),
    "distillation": ("--logits-save-dir", "--logits-load-dir"),
    "prediction layers that mix hidden states": ("--mtp-hsm",),
    "prediction layers that learn from the main head": ("--mtp-kl-loss-weight",),
    "a norm on the output of latent experts": ("--moe-use-norm-before-up-proj",),
    "activations clamped by tanh": (
        "--activation-func-tanh-clamp-scale",
        "--activation-func-tanh-clamp-scale-linear",
    ),
}
_LATER_CHOICES = {
    (VARIANT, "gdn2"): "the second gated delta net",
    (VARIANT, "dsv4_hybrid"): "compressed attention",
    ("--dsa-indexer-mode", "simplified"): "the simplified indexer",
    ("--optimizer", "soap"): "the SOAP optimizer",
    ("--optimizer", "adaptive_muon"): "adaptive Muon",
}
# The letters of a hybrid's pattern beyond M, *, - and E.
_HYBRID_LETTERS = {
    "G": "the gated delta net",
    "K": "Kimi's delta attention",
    "+": "latent attention",
    "D": "sparse attention",
    **dict.fromkeys("CHW", "compressed attention"),
}


def refuse_unmodelled(flags: Flags, script_name: str, tasks: dict[str, str]) -> None:
    """Raise for the features that we cannot predict, or else for the other `tasks` found."""
    found = _of_every_release(flags, script_name, tasks) or _of_later_releases(flags)
    if found := found or _of_combinations(flags, script_name):
        raise Unmodelled.of(found)


def _of_every_release(flags: Flags, script_name: str, tasks: dict[str, str]) -> dict[str, str]:
    found = {
        what: flag
        for what, names in _UNMODELLED_FLAGS.items()
        for flag in names
        if flags.given.get(flag, ("0",)) not in _ZERO
    }
    found = found or dict(tasks)
    if (position := flags.peek("--position-embedding-type")) not in (
        "",
        "rotary",
        "yarn",
        *pairs.POSITION_TYPES.values(),
    ):
        found[f"positions of the kind {shown(position)}"] = "--position-embedding-type"
    has_16_bits = "--bf16" in flags or "--fp16" in flags or "training.precision" in flags.keys
    for flag in ("--fp8-format", "--fp4-format"):
        if flag in flags and not has_16_bits:
            found["quantized GEMMs in a job without --bf16"] = flag
    trains = any(
        flag.startswith(("--lr", "--train-iters", "--train-samples")) for flag in flags.given
    )
    if "--skip-train" in flags or not (trains or found or re.match("$|pretrain", script_name)):
        found["a run that does not train"] = script_name or "--skip-train"
    return found


def _of_later_releases(flags: Flags) -> dict[str, str]:
    found = {
        what: flag
        for what, names in _LATER_FLAGS.items()
        for flag in names
        if flags.given.get(flag, ("0",)) not in _ZERO
    }
    for flag, degree in _WEIGHT_SHARDS.items():
        if flag in flags and flags.peek(flag) != (
            flags.peek(degree) or flags.peek(AXIS_FLAGS["tp"])
        ):
            found["weights in more shards than tp"] = flag
        flags.taken.add(flag)  # as many as tp is the default, which follows another layout
    found |= {x: flag for (flag, value), x in _LATER_CHOICES.items() if flags.peek(flag) == value}
    if flags.peek(pooling := "--dsa-indexer-kpool") not in ("", "1"):
        found["an indexer that pools its keys"] = pooling
    gathers_keys = flags.peek("--cp-comm-type") in ("allgather", "all_gather")
    if gathers_keys and flags.peek(VARIANT) == "dsa" and flags.peek(AXIS_FLAGS["cp"]) != "1":
        found["sparse attention with context parallelism"] = AXIS_FLAGS["cp"]
    return found


def _of_hybrids(flags: Flags, script_name: str) -> dict[str, str]:
    found = {
        f"{what} as a letter of a hybrid's pattern": letter
        for flag in (hybrids.PATTERN, hybrids.OLD_PATTERN, hybrids.MTP_PATTERN)
        for letter, what in _HYBRID_LETTERS.items()
        if letter in flags.peek(flag)
    }
    is_own_script = script_name not in ("", *ENTRY_SCRIPTS.values())
    if (spec := hybrids.spec_name(flags)) not in ("", *hybrids.STOCK_SPECS):
        found["a hybrid of other layers than Megatron's usual ones"] = f"--spec {spec}"
    elif is_own_script and not (spec or re.search(hybrids.SCRIPT_WORDS, script_name)):
        # In Pai-Megatron-Patch's script for Qwen3-Next, M is a gated delta net.
        found["a hybrid without --spec, whose script chooses its layers"] = script_name
    return found


def _of_combinations(flags: Flags, script_name: str) -> dict[str, str]:
    """Return the features that are modelled only apart."""

    def flag_if(flag: str, *values: str) -> str | None:
        return flag if (flags.peek(flag) in values if values else flag in flags) else None

    is_rope = "--use-rotary-position-embeddings" in flags
    percent = flags.peek("--rotary-percent")
    rotates_part = flags.peek("--rope-type") == "rope" and not re.fullmatch(r"1(\.0*)?|", percent)
    window = {"a sliding window": flag_if("--window-size")}
    gated_delta = {"the gated delta net": flag_if(VARIANT, *GATED_DELTA_VARIANTS)}
    if is_hybrid := hybrids.is_hybrid(flags, script_name):
        first = "a hybrid"
        others = {
            "latent attention": flag_if("--multi-latent-attention"),
            "a variant of attention": flag_if(VARIANT),
            "layers without RoPE": flag_if(LAYERS_WITHOUT_ROPE),
            **window,
        }
    elif "--multi-latent-attention" in flags:
        first = "latent attention"
        position = flag_if("--position-embedding-type", "learned_absolute", "relative")
        others = {
            "positions other than rotary": None if is_rope else position,
            "a part of its rotary width": "--rotary-percent" if rotates_part else None,
            "sinks": flag_if("--softmax-type", "learnable"),
            **window,
            **gated_delta,
        }
    else:
        first, others = "the gated delta net", window if any(gated_delta.values()) else {}
    found = {f"{first} with {what}": flag for what, flag in others.items() if flag}
    return {**found, **_of_hybrids(flags, script_name)} if is_hybrid else found
