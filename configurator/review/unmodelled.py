"""What Megatron can train and the cost model cannot predict, refused by name."""

import re

from configurator.errors import InputError, shown
from configurator.megatron import pairs
from configurator.review.flags import Flags
from configurator.review.layout import AXIS_FLAGS

_UNMODELLED_FLAGS = {
    "multi-latent attention": ("--multi-latent-attention",),
    "a Mamba or hybrid model": (
        "--is-hybrid-model",
        "--hybrid-override-pattern",
        "--hybrid-attention-ratio",
        "--hybrid-layer-pattern",
    ),
    "multi-token prediction": ("--mtp-num-layers",),
    "linear or sparse attention": ("--experimental-attention-variant",),
    "gated attention": ("--attention-output-gate",),
    "layers of different shapes": (
        "--heterogeneous-layers-config-path",
        "--heterogeneous-layers-config-encoded-json",
    ),
    "experts in a latent space": ("--moe-latent-size",),
    "a vision model": ("--vision-pretraining", "--vision-model-type"),
    "retrieval (Retro)": ("--retro-add-retriever", "--retro-project-dir"),
    "reinforcement learning": ("--perform-rl-step",),
    "fp4": ("--fp4-format",),
    "Megatron-DeepSpeed": ("--deepspeed", "--deepspeed_config", "--deepspeed-config"),
    "settings in a YAML file": ("--yaml-cfg",),
}
_UNMODELLED_SCRIPTS = {
    "a Mamba or hybrid model": "mamba|hybrid",
    "a vision model": "vlm|vision|llava|multimodal",
    "retrieval": r"retro|_ict\b",
    "inference": "generat|inference|server",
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
}


class Unmodelled(InputError):
    """The flags ask for something that has no cost model."""


def refuse_unmodelled(flags: Flags, script_name: str) -> None:
    if found := _of_every_release(flags, script_name) or _of_later_releases(flags):
        listed = ", ".join(f"{what} ({shown(source)})" for what, source in found.items())
        raise Unmodelled(f"cannot be predicted: there is no cost model for {listed}.")


def _of_every_release(flags: Flags, script_name: str) -> dict[str, str]:
    """Return each unmodelled feature, with the flag or script that asks for it."""
    found = {
        what: flag
        for what, names in _UNMODELLED_FLAGS.items()
        for flag in names
        if flags.given.get(flag, ("0",)) not in (("0",), ("0.0",))
    }
    found |= {
        x: script_name for x, name in _UNMODELLED_SCRIPTS.items() if re.search(name, script_name)
    }
    experts = flags.peek("--num-experts") not in ("", "0")
    if experts and re.sub(r"[\s()]|\*\d+", "", flags.peek("--moe-layer-freq")) not in ("1", "[1]"):
        found["dense layers among those with experts"] = "--moe-layer-freq"
    if (position := flags.peek("--position-embedding-type")) not in (
        "",
        "rotary",
        "yarn",
        *pairs.POSITION_TYPES.values(),
    ):
        found[f"positions of the kind {shown(position)}"] = "--position-embedding-type"
    if "muon" in flags.peek("--optimizer"):
        found["the Muon optimizer"] = "--optimizer"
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
        if flags.given.get(flag, ("0",)) != ("0",)
    }
    for flag, degree in _WEIGHT_SHARDS.items():
        if flag in flags and flags.peek(flag) != (
            flags.peek(degree) or flags.peek(AXIS_FLAGS["tp"])
        ):
            found["weights in more shards than tp"] = flag
        flags.taken.add(flag)  # as many as tp is the default, which follows another layout
    if flags.peek("--optimizer") == "soap":
        found["the SOAP optimizer"] = "--optimizer"
    return found
