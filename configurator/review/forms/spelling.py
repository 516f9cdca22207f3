"""Megatron-LM's flags as the keys of another framework, for problems and proposed changes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from configurator.launchers.shell import quoted
from configurator.megatron.known_flags import flags_of_any_release
from configurator.megatron.settings import SETTINGS
from configurator.review.flags import Values
from configurator.review.layout import CHUNKS_A_RANK
from configurator.shell.launch_line import text_of

_FLAG = re.compile(r"(?<![\w-])(--[a-z][\w-]*)( (?=\d))?")
FIELDS_OF_FLAGS = {
    **{flag: x.field for x in SETTINGS.values() if (flag := x.off_flag or x.flag_name)},
    CHUNKS_A_RANK: "virtual_pipeline_model_parallel_size",
    "--vocab-size": "unpadded_vocab_size",  # `vocab_size` is that of the embedding
    "--grad-reduce-in-bf16": "grad_reduce_in_fp32",
}
_OFF_FLAGS = {"--grad-reduce-in-bf16", *(x.off_flag for x in SETTINGS.values())}


def field_of(flag: str) -> str:
    """Return megatron-core's name for what a flag sets."""
    return FIELDS_OF_FLAGS.get(flag) or flags_of_any_release()[flag].dest


def turns_on(flag: str) -> bool:
    """Return whether a switch makes its field true."""
    return flags_of_any_release()[flag].stores and flag not in _OFF_FLAGS


@dataclass(frozen=True)
class Spelling:
    framework: str
    key_of: Callable[[str], str | None]  # of a field; None if the framework cannot set it
    is_yaml: bool = True
    # Whole settings that are not a key with the flag's value: with the flag, and without it.
    phrases: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    keys: Mapping[str, str] = field(default_factory=dict)  # by field: those that the file has

    def _key(self, flag: str) -> str | None:
        if flag not in flags_of_any_release():
            return None
        return self.keys.get(field_of(flag)) or self.key_of(field_of(flag))

    def _value(self, flag: str, values: Values | None) -> str | None:
        known = flags_of_any_release()[flag]
        if known.takes == "0":
            return str(turns_on(flag) == (values is not None)).lower()
        words = [known.default] if values is None else list(map(text_of, values))
        if not any(words) and not self.is_yaml:  # without its flag, ms-swift recomputes
            return "none" if flag == "--recompute-granularity" else None
        if not any(words):
            return "null"
        if self.is_yaml and known.most_values > 1 and len(words) > 1:
            return f"[{', '.join(words)}]"
        if self.is_yaml and field_of(flag).endswith("_modules"):
            return f"[{words[0]}]"
        return " ".join(map(quoted, words))

    def step(self, name: str, values: Values | None, old: Values | None) -> str:
        """Return what to write for an edit of a flag or a variable. None is its absence."""
        if not name.startswith("--"):
            return f"unset  {name}" if values is None else f"export {name}={text_of(values[0])}"
        if name in self.phrases:
            return f"set    {self.phrases[name][values is None]}"
        if not (key := self._key(name)):
            flag = " ".join([name, *(quoted(text_of(word)) for word in values or ())])
            verb = "remove" if values is None else "add   "
            return f"{verb} {flag}  (Megatron-LM's flag: {self.framework} has no key for it)"
        if (value := self._value(name, values)) is None:
            return f"remove {key}"
        before = f"  (now {self._value(name, old)})" if old else ""
        return f"set    {key}{': ' if self.is_yaml else ' '}{value}{before}"

    def text(self, message: str) -> str:
        """Return a message with the framework's keys in place of flags."""

        def respelled(found: re.Match[str]) -> str:
            flag, space = found[1], found[2] or ""
            if flag in self.phrases:
                return self.phrases[flag][0] + space
            if not (key := self._key(flag)):
                return found[0]
            separator = " " if key.startswith("--") else "="
            if flags_of_any_release()[flag].takes == "0":
                return f"{key}{separator}{self._value(flag, ())}{space}"
            return key + separator if space else key

        return _FLAG.sub(respelled, message)
