"""Megatron-LM's flags under MODEL_ARGS, as in its functional tests and Megatron-MoE-ModelZoo."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from configurator.errors import InputError, shown
from configurator.megatron.known_flags import flags_of_any_release
from configurator.megatron.releases import ENTRY_SCRIPTS
from configurator.review.flags import Unmodelled
from configurator.review.forms.form import Form, section
from configurator.shell.launch_line import Unresolved, Word

_VARIABLE = re.compile(r"\$(?:\{([A-Za-z_]\w*)(?::?-([^${}]*))?\}|([A-Za-z_]\w*))")
_OF_IMAGES = ("--img-h", "--img-w", "--patch-dim", "--vision-backbone-type")
_MODES = {"inference": "inference", "rl": "reinforcement learning"}


def _expanded(value: Any, variables: Mapping[str, str]) -> Word:
    """Return a value with its variables filled in, as envsubst and then the shell would."""
    lacking: list[str] = []

    def value_of(found: re.Match[str]) -> str:
        name, default = found[1] or found[3], found[2]
        if name in variables or default is not None:
            return variables.get(name) or default or ""
        lacking.append(name)
        return found[0]

    text = _VARIABLE.sub(value_of, str(value))
    if lacking or re.search(r"\$[({]|`", text):
        return Unresolved(text, tuple(dict.fromkeys(lacking)))
    return text


def _words_of(flag: str, value: Any, variables: Mapping[str, str]) -> list[Word]:
    """Return a flag with its values. `true` is the bare flag, and `false` leaves it out."""
    known = flags_of_any_release().get(flag)
    if isinstance(value, dict):
        raise InputError(f"{shown(flag)} takes a value, and not a section.")
    if isinstance(value, list):
        value = f"[{','.join(map(str, value))}]"
    word = _expanded("" if value is None else value, variables)
    if isinstance(word, Unresolved):
        return [flag, word]
    text = word.replace("\\", "").strip().strip("\"'")  # these are there for the shell
    if text.lower() in ("true", "false"):
        return [flag] if text.lower() == "true" else []
    if known and known.most_values <= 1:
        return [flag, text] if text else [flag]
    if items := re.fullmatch(r"\[([^]]*)\]", text):
        text = items[1].replace(",", " ")
    return [flag, *text.split()]


def _is_bert(path: Path, flags: Mapping[str, Any]) -> bool:
    """The file does not name its script. Of the default tokenizers, only BERT's has no merges."""
    has_wordpieces = "--vocab-file" in flags and not {"--merge-file", "--tokenizer-type"} & {*flags}
    is_named = re.match(r"bert[_-]", path.absolute().parent.name)
    return bool(is_named or has_wordpieces) and "--decoder-seq-length" not in flags


def read_flags_yaml(path: Path, document: Mapping[str, Any], given: Mapping[str, str]) -> Form:
    if (mode := str(document.get("MODE"))) in _MODES:
        raise Unmodelled.of({_MODES[mode]: f"MODE: {mode}"})
    flags = section(document, "MODEL_ARGS")
    if stranger := next((name for name in flags if not name.startswith("--")), None):
        raise InputError(f"MODEL_ARGS has {shown(stranger)}, which is no flag of Megatron-LM.")
    # With the script not named, these are the only sign of Megatron's own vision models.
    if sign := next((flag for flag in _OF_IMAGES if flag in flags), None):
        raise Unmodelled.of({"a vision model": sign})
    if re.search(r"vlm|llava", str(flags.get("--model-provider"))):
        raise Unmodelled.of({"a vision model": "--model-provider"})
    exported = {name: _expanded(x, given) for name, x in section(document, "ENV_VARS").items()}
    env = {name: value for name, value in exported.items() if isinstance(value, str)}
    variables = {**env, **given}
    words = [x for flag, value in flags.items() for x in _words_of(flag, value, variables)]
    notes = ["Flags that the launching script adds to MODEL_ARGS are not seen."]
    is_bert = _is_bert(path, flags)
    if is_bert:
        notes.append("It is taken to train BERT. If not, give model.architecture=decoder.")
    if later := [str(name) for name in document if re.fullmatch(r"MODEL_ARGS_\d+", str(name))]:
        notes.append(f"Only the first run was read, and not {shown(', '.join(later))}.")
    return Form(
        "flags",
        entry_point=ENTRY_SCRIPTS["encoder"] if is_bert else None,
        words=tuple(words),
        env=env,
        notes=tuple(notes),
    )
