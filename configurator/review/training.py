"""The batch, the optimizer, the precision and the data that Megatron's flags ask for."""

import re
from collections.abc import Mapping
from typing import Any

from configurator.megatron.muon_settings import SHARDED_MUON
from configurator.recipes.schema import QUANTIZED_PRECISIONS, Optimizer, Training, Validation
from configurator.review.flag_rules import RAMP, counts_of
from configurator.review.flags import Flags
from configurator.review.model import either, tokenizer_type
from configurator.review.schedules import schedule_values
from configurator.review.settings import read_section
from configurator.shell.launch_line import Unresolved

_TOKENIZER_FLAGS = re.compile(r"--(tokenizer-|tiktoken-|legacy-tok|merge-file|vocab-(file|extra))")
_DATA_FLAGS = ("--data-path", "--train-data-path")
_DATA_BEYOND_A_RECIPE = (
    "--valid-data-path",
    "--test-data-path",
    "--data-args-path",
    "--per-split-data-args-path",
)
_FOLDER_KEY = "training.checkpoints.folder"
# --pretrained-checkpoint implies them at the first start, and at later ones they do harm.
_OF_A_FIRST_START = (
    "--finetune",
    "--no-load-optim",
    "--no-load-rng",
    "--exit-on-missing-checkpoint",
)
_PEEKED_AT = {
    "training.validation.share": "--split",
    "training.validation.every_steps": "--eval-interval",
    "training.validation.batches": "--eval-iters",
    "training.checkpoints.every_steps": "--save-interval",
}
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")


def _precision(flags: Flags) -> dict[str, str]:
    bf16, fp16 = flags.switch("--bf16"), flags.switch("--fp16")
    flags.require(not (bf16 and fp16), "--fp16 and --bf16 exclude each other")
    quantized = [name for name in QUANTIZED_PRECISIONS if f"--{name}-format" in flags]
    precision = next(iter(quantized), "bf16" if bf16 else "fp16" if fp16 else "fp32")
    precision = flags.keys.get("training.precision", precision)
    unused = tuple(f"--{name}-" for name in QUANTIZED_PRECISIONS if name != precision)
    flags.taken |= {flag for flag in flags.given if flag.startswith(unused)}
    flags.taken.add("--accumulate-allreduce-grads-in-fp32")
    halved = flags.switch("--grad-reduce-in-bf16") and precision not in ("fp16", "fp32")
    return {"precision": precision, "grad_precision": "bf16" if halved else "fp32"}


def _path(flags: Flags, flag: str, key: str) -> str | None:
    """Return a flag's path, or None if a key replaces it or it is unresolved."""
    flags.taken.add(flag)
    word = None if key in flags.keys else next(iter(flags.given.get(flag, ())), None)
    if isinstance(word, Unresolved):
        flags.leave_out(flag, word, key)
        return None
    return word


def _sources(flags: Flags) -> list[dict[str, Any]]:
    given = [flag for flag in (*_DATA_FLAGS, "--mock-data") if flags.switch(flag)]
    flags.require(len(given) < 2, f"{' and '.join(given)} exclude each other")
    beyond = [flag for flag in _DATA_BEYOND_A_RECIPE if flags.switch(flag)]
    if "training.data" in flags.keys:
        return list(flags.keys["training.data"])
    if beyond:
        flags.recipe_notes.append(
            f"Left out: {', '.join(beyond)}. A recipe has one blend, data=, which it splits."
        )
    words = flags.given[given[0]] if given else ()
    if unresolved := [word for word in words if isinstance(word, Unresolved)]:
        names = dict.fromkeys(name for word in unresolved for name in word.names)
        flags.leave_out(given[0], Unresolved(unresolved[0].text, tuple(names)), "training.data")
        return []
    paths = [word for word in words if isinstance(word, str) and word]
    if len(paths) % 2 == 0 and all(map(_NUMBER.fullmatch, paths[::2])):
        pairs = zip(map(float, paths[::2]), paths[1::2], strict=True)
        return [{"path": path, "weight": weight} for weight, path in pairs if weight]
    if len(paths) > 1:  # Megatron then weighs them by their sizes
        flags.carry("--data-path", *paths)
    return [{"path": path, "weight": 1.0} for path in paths]


def _tokenizer(flags: Flags, architecture: str, has_data: bool) -> str | None:
    """Return the tokenizer's path. Flags that differ from our own go to `extra_args`."""
    own = [flag for flag in flags.given if _TOKENIZER_FLAGS.match(flag)]
    words = [(flag, word) for flag in own for word in flags.given[flag]]
    unresolved = [(flag, word) for flag, word in words if isinstance(word, Unresolved)]
    if "training.tokenizer" in flags.keys or unresolved or not has_data:
        flags.taken |= {*own, "--vocab-size"}
        for flag, word in unresolved if "training.tokenizer" not in flags.keys else ():
            flags.leave_out(flag, word, "training.tokenizer")
        if own and not has_data and not unresolved and flags.peek("--tokenizer-type")[:4] != "Null":
            flags.recipe_notes.append("Left out: its tokenizer, since the data is synthetic.")
        return None
    kind = tokenizer_type(flags, architecture)
    if own:
        flags.carry("--tokenizer-type", kind)
    if kind.startswith("Bert"):
        return flags.peek("--vocab-file") or None
    return flags.peek("--tokenizer-model") or None


def _validation(flags: Flags) -> dict[str, Any]:
    """Return the fields of a `Validation`. Flags that they only approximate are passed on too."""
    if "--data-path" in flags and "--split" not in flags and "--split" not in flags.taken:
        flags.carry("--split", "969,30,1")
    parts = [float(x[0]) for x in _NUMBER.finditer(flags.peek("--split")[:100])]
    share = parts[1] / sum(parts) if len(parts) > 1 and 0 < sum(parts) < 1e300 else 0.0
    every, batches = (_whole(flags, flag) for flag in ("--eval-interval", "--eval-iters"))
    return {
        "share": min(round(share, 6), 0.5) if "--split" in flags else Validation.share,
        "every_steps": every or Validation.every_steps,
        "batches": batches or Validation.batches,
    }


def _whole(flags: Flags, flag: str) -> int:
    return int(text) if re.fullmatch(r"\d{1,12}", text := flags.peek(flag)) else 0


def _checkpoints(flags: Flags) -> dict[str, Any]:
    saves = "--save" in flags or _FOLDER_KEY in flags.keys
    folder = _path(flags, "--save" if "--save" in flags else "--load", _FOLDER_KEY)
    flags.taken.add("--load")
    # Without --finetune, a script's own folder is a place to resume, and moves with the key.
    own = flags.given.get("--save") if "--finetune" not in flags else None
    if saves and flags.given.get("--load") != own and (start := _path(flags, "--load", "")):
        _carry_start(flags, start, flags.keys.get(_FOLDER_KEY, folder))
    return {
        "folder": folder,
        "every_steps": _whole(flags, "--save-interval") or 1000,
        "save": saves,
    }


def _carry_start(flags: Flags, start: str, folder: str | None) -> None:
    """Pass on the checkpoint that the job starts from.

    --load with --finetune is replaced: a job that Slurm requeues would begin again each time.
    """
    if start == folder:
        return
    if "--finetune" not in flags or "--pretrained-checkpoint" in flags:
        flags.carry("--load", start)
        return
    flags.carry("--pretrained-checkpoint", start)
    flags.taken.update(_OF_A_FIRST_START)
    flags.recipe_notes.append(
        "--load with --finetune becomes --pretrained-checkpoint, so that a second start resumes."
    )


def _optimizer_name(flags: Flags) -> str:
    """Return ours for --optimizer. Any other that can be modelled is passed on beside AdamW's."""
    has_muon = flags.peek("--optimizer") in ("muon", SHARDED_MUON)
    if has_muon or "training.optimizer.name" in flags.keys:
        flags.taken.add("--optimizer")
    if has_muon and flags.keys.get("training.optimizer.name") == "adamw":
        flags.taken |= {flag for flag in flags.given if "muon" in flag or "layer-wise" in flag}
    return "muon" if has_muon else "adamw"


def global_batch(flags: Flags, samples_at_once: int) -> int:
    gbs = flags.count("--global-batch-size", "training.gbs") or samples_at_once
    if "--decrease-batch-size-if-needed" in flags:
        gbs = gbs // samples_at_once * samples_at_once or gbs
    return int(gbs)


def _check_ramp(flags: Flags, gbs: int) -> None:
    if not flags.switch(RAMP):
        return
    flags.notes.append(f"The figures are for the full batch of {gbs}.")
    flags.recipe_notes.append(f"Left out: {RAMP}. A recipe counts steps of one batch size.")
    words, numbers = flags.given[RAMP], counts_of(flags.given, RAMP)
    if len(numbers) == 3:
        start, step, _ = numbers
        flags.require(
            step and 0 < start < gbs and (gbs - start) % step == 0,
            f"{RAMP} must get from {start} up to {gbs} in whole steps of {step}",
        )
    elif all(isinstance(word, str) for word in words) and not flags.is_faulty(RAMP):
        flags.require(False, f"{RAMP} takes the first batch, its increment and the ramp's samples")


def training_values(
    flags: Flags, architecture: str, samples_at_once: int, *, is_ours: bool
) -> dict[str, Any]:
    """Return the fields of a `Training`. `samples_at_once` is mbs x dp."""
    seq = either(flags, "--seq-length", "--encoder-seq-length", "training.seq")
    gbs = global_batch(flags, samples_at_once)
    _check_ramp(flags, gbs)
    data = _sources(flags)
    flags.taken |= {flag for key, flag in _PEEKED_AT.items() if key in flags.keys}

    model = {"architecture": architecture, "experts": 0}
    optimizer = read_section(flags, "training.optimizer", Optimizer, model)
    values = {
        "seq": seq,
        "gbs": gbs,
        **read_section(flags, "training", Training, model),
        "optimizer": {"name": _optimizer_name(flags), **optimizer},
        "data": data,
        "tokenizer": _tokenizer(flags, architecture, bool(data)),
        "data_cache": _path(flags, "--data-cache-path", "training.data_cache"),
        "validation": _validation(flags),
        "checkpoints": _checkpoints(flags),
        **schedule_values(flags, gbs, seq, is_ours=is_ours and not data),
        **_precision(flags),
    }
    if values["branch"] and "--save" not in flags:  # then the folder is the trunk's
        values["checkpoints"]["folder"] = None
    if architecture == "encoder_decoder":
        values["decoder_seq"] = flags.required("--decoder-seq-length", "training.decoder_seq")
    if len(flags.given.get("--moe-aux-loss-coeff", ())) < 2 and "--num-experts" in flags:
        values["expert_balance_loss"] = flags.value(
            "--moe-aux-loss-coeff", "training.expert_balance_loss", for_verdict=False
        )
    return values


def stored_start(flags: Flags, stored: Training) -> dict[str, Any]:
    """Return the mode and the weights of a launch file of ours, which finds them as it starts."""
    flag = "--pretrained-checkpoint"
    if not (isinstance(next(iter(flags.given.get(flag, ())), None), Unresolved) or stored.branch):
        return {}
    flags.taken.add(flag)
    return {"mode": stored.mode, "init": stored.init}


def auxiliary_objectives(flags: Flags, model: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a `Training` that only some models have a use for."""
    has_bias = model["experts"] and model["router"]["selection_bias"] != "none"
    uses = {
        "mtp_loss": ("--mtp-loss-scaling-factor", model["mtp_layers"]),
        "selection_bias_rate": ("--moe-router-bias-update-rate", has_bias),
    }
    flags.taken |= {flag for flag, _ in uses.values()}
    return {
        name: flags.value(flag, f"training.{name}", for_verdict=False)
        for name, (flag, is_used) in uses.items()
        if is_used
    }
