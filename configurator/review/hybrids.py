"""The layers of a Mamba hybrid and their stages, from the entry script, a pattern or ratios."""

import re
from collections.abc import Mapping
from typing import Any

from configurator.errors import InputError, shown
from configurator.megatron.architecture_settings import HYBRID_PATTERN_SINCE
from configurator.megatron.layer_patterns import HybridString, hybrid_in
from configurator.megatron.releases import ENTRY_SCRIPTS, OLDEST, at_least, hybrid_spec, series
from configurator.recipes.limits import MAX_LAYERS
from configurator.recipes.sections import Mamba
from configurator.review.flags import Flags, Values
from configurator.review.settings import defaults_of, read_section
from configurator.shell.launch_line import text_of

PATTERN, OLD_PATTERN = "--hybrid-layer-pattern", "--hybrid-override-pattern"
MTP_PATTERN, MTP_LAYERS = "--mtp-hybrid-override-pattern", "--mtp-num-layers"
_RATIOS = ("--hybrid-attention-ratio", "--hybrid-mlp-ratio")
STOCK_SCRIPTS = ("pretrain_mamba.py", "pretrain_hybrid.py")
SCRIPT_WORDS = "mamba|hybrid"  # in the name of any script that trains one
STOCK_SPECS = ("mamba_stack_spec", "hybrid_stack_spec")
DEFAULT_SPEC_SINCE = "0.19"


def pattern_flag(given: Mapping[str, Values]) -> str | None:
    return next((flag for flag in (PATTERN, OLD_PATTERN) if flag in given), None)


def spec_name(flags: Flags) -> str:
    return text_of((flags.given.get("--spec") or ("",))[-1])


def first_release_of(word: str) -> str:
    """Return the first release that has a hybrid's script, spec or marks in its pattern."""
    if word in (STOCK_SCRIPTS[1], STOCK_SPECS[1]):
        return "0.18"
    return HYBRID_PATTERN_SINCE if re.fullmatch(r"[-M*E]+[|/][-M*E|/]*", word) else OLDEST


def _asking_flag(flags: Flags) -> str | None:
    """Return a flag that only a hybrid has a use for."""
    ratios = (x for x in _RATIOS if x in flags and not re.fullmatch(r"[0.]+", flags.peek(x)))
    spec = "--spec" if spec_name(flags) in STOCK_SPECS else None
    return pattern_flag(flags.given) or next(ratios, spec)


def is_hybrid(flags: Flags, script_name: str) -> bool:
    return bool(_asking_flag(flags) or re.search(SCRIPT_WORDS, script_name))


def _spread(letters: list[str], letter: str, count: int, gap: float) -> None:
    """Put a letter in place of a Mamba layer after every `gap` of them, rounding as Megatron."""
    ahead = gap
    for index in [n for n, x in enumerate(letters) if x == "M" and count]:
        if ahead < 0.5:
            letters[index] = letter
        ahead += gap if ahead < 0.5 else -1


def _by_ratios(flags: Flags, layers: int) -> str:
    shares = [flags.value(flag) or 0 for flag in _RATIOS]
    if flags.unknown:
        return "M"
    if min(shares) < 0 or sum(shares) > 1:
        raise flags.broken(f"{' and '.join(_RATIOS)} must be shares that add up to at most 1")
    attention, dense = (round(layers * share) for share in shares)
    letters = ["M"] * layers
    _spread(letters, "*", attention, (layers - attention) / (attention + 1))
    _spread(letters, "-", dense, (layers - attention - dense) / max(dense, 1))
    return "".join(letters)


def _check_letters(flags: Flags, flag: str, text: str) -> None:
    if len(text) > 3 * MAX_LAYERS:
        raise InputError(f"{flag} is beyond the limit of {MAX_LAYERS} layers.")
    has_marks = at_least(flags.release, HYBRID_PATTERN_SINCE)
    if stray := re.search(r"[^-M*E|/]" if has_marks else r"[^-M*E]", text):
        since = f", before Megatron-LM {HYBRID_PATTERN_SINCE}" if stray[0] in "|/" else ""
        raise flags.broken(f"{flag} takes the letters M, *, - and E, not {shown(stray[0])}{since}")


def _before_stages(flags: Flags, text: str | None) -> str:
    layers = flags.count("--num-layers") or flags.required("--encoder-num-layers", "model.layers")
    spread = _by_ratios(flags, min(layers, MAX_LAYERS))
    if text and not flags.unknown:
        if len(text) != layers:
            raise flags.broken(f"{OLD_PATTERN} has {len(text)} layers, and the model has {layers}")
        flags.require(
            not any(map(flags.value, _RATIOS)) or sorted(text) == sorted(spread),
            f"{OLD_PATTERN} must have as many layers of each kind as {' and '.join(_RATIOS)} give",
        )
    return text or spread


def _with_stages(flags: Flags, flag: str, text: str) -> str:
    main, *predictions = text.split("/")
    old_form, depth = flags.value(MTP_PATTERN), flags.count(MTP_LAYERS, low=0)
    if old_form and depth and not predictions:
        _check_letters(flags, MTP_PATTERN, old_form)
        predictions = [old_form] * min(depth, MAX_LAYERS)
    if len(set(predictions)) > 1 or "|" in "".join(predictions):
        raise flags.broken(f"in {flag}, the parts after each / must be the same, and have no |")
    if not main.strip("|"):
        raise flags.broken(f"{flag} has no layers")
    return "/".join([main, *predictions])


def _check_script(flags: Flags, script_name: str) -> None:
    if script_name in ENTRY_SCRIPTS.values():
        raise flags.broken(
            f"{script_name} builds no hybrid: with {_asking_flag(flags)}, start {STOCK_SCRIPTS[0]}"
        )
    if script_name in STOCK_SCRIPTS and not at_least(flags.release, DEFAULT_SPEC_SINCE):
        text = f"in Megatron-LM {series(flags.release)}, {script_name} needs --spec"
        flags.require("--spec" in flags, text, {"--spec": tuple(hybrid_spec(flags.release))})
    for word in (script_name, spec_name(flags)):
        since = first_release_of(word)
        text = f"{word} came in Megatron-LM {since}: give megatron={since}"
        flags.require(at_least(flags.release, since), text)


def read_hybrid(flags: Flags, script_name: str) -> HybridString | None:
    """Return the layers of a hybrid, or None for another model."""
    if not is_hybrid(flags, script_name):
        return None
    _check_script(flags, script_name)
    flag = pattern_flag(flags.given)
    text = flags.value(flag) if flag else None
    flags.require(
        PATTERN not in flags or OLD_PATTERN not in flags,
        f"{PATTERN} and {OLD_PATTERN} exclude each other",
    )
    flags.taken |= {OLD_PATTERN, "--is-hybrid-model", "--spec", *_RATIOS}
    if flag and text:
        _check_letters(flags, flag, text)
    if not at_least(flags.release, HYBRID_PATTERN_SINCE):
        text = _before_stages(flags, text)
    elif flag and text:
        text = _with_stages(flags, flag, text)
    elif not flags.unknown:
        raise flags.broken(f"from Megatron-LM {HYBRID_PATTERN_SINCE} on, a hybrid needs {PATTERN}")
    hybrid = hybrid_in(text or "M")
    if flags.count(MTP_LAYERS, low=0) and "mtp_layers" not in hybrid.fields:
        if at_least(flags.release, "0.20"):
            flags.require(False, f"in a hybrid, {MTP_LAYERS} needs a part such as /*E in {flag}")
        else:
            flags.notes.append(f"Without a / in its pattern, a hybrid ignores {MTP_LAYERS}.")
    return hybrid


def _mamba(flags: Flags, hidden: int) -> dict[str, Any]:
    mamba = read_section(flags, "model.mamba", Mamba, {})
    head_dim, groups = mamba["head_dim"], mamba["groups"]
    heads = mamba["heads"] or 2 * hidden // head_dim
    if not flags.unknown:
        if not mamba["heads"] and 2 * hidden % head_dim:
            raise flags.broken(
                f"--mamba-head-dim {head_dim} must divide twice --hidden-size {hidden}, unless "
                "there is --mamba-num-heads"
            )
        if heads % groups:
            raise flags.broken(f"--mamba-num-groups {groups} must divide the {heads} Mamba heads")
    return {**defaults_of(Mamba), **mamba, "heads": heads}


def hybrid_values(flags: Flags, hybrid: HybridString, model: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields in which a hybrid differs from the `model` that its other flags give."""
    values = {"mtp_layers": 0, **hybrid.fields, "layers": model["layers"]}
    letters = values["hybrid_pattern"] + values.get("mtp_pattern", "")
    if "E" in letters and not model["experts"]:
        raise flags.broken("the pattern's layers with experts (E) need --num-experts")
    if "M" in letters:
        values["mamba"] = _mamba(flags, model["hidden"])
    if model["qk_norm"] and not at_least(flags.release, "0.18"):
        flags.notes.append("Before Megatron-LM 0.18, a hybrid has no QK norms, whatever it asks.")
        values |= {"qk_norm": False, "qk_norm_kind": "head"}
    if model["rope_scaling"] and model["rope_scaling"]["kind"] == "llama3":
        flags.notes.append("A hybrid ignores --use-rope-scaling.")
        values["rope_scaling"] = None
    return values
