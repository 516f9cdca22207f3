"""Quoting for bash, so that words arrive exactly as they were given."""

import re
import shlex
from collections.abc import Sequence

from configurator.engines.command import Under, Word

LITERAL_TEXT = "# shellcheck disable=SC1003,SC2016,SC2088  # quoted text is meant literally"


def quoted(word: Word) -> str:
    if isinstance(word, Under):
        below = f"/{quoted(word.name)}" if word.name else ""
        return f'{word.prefix and quoted(word.prefix)}"${word.variable}"{below}'
    if word.isprintable():
        return shlex.quote(word)
    # Kept on one line, so that the word is also safe inside a comment.
    escaped = (
        letter
        if letter.isprintable() and letter not in "\\'"
        else "".join(f"\\x{byte:02x}" for byte in letter.encode(errors="surrogateescape"))
        for letter in word
    )
    return "$'" + "".join(escaped) + "'"


def _array_element(word: Word) -> str:
    """Quote a word for an array, including bare commas, which shellcheck takes for mistakes."""
    text = quoted(word)
    return f"'{text}'" if text == word and "," in text else text


def one_flag_a_line(words: Sequence[Word]) -> list[str]:
    """Return quoted words, with a new line at each flag or dotted Hydra override."""
    lines: list[str] = []
    for word in words:
        if not lines or (isinstance(word, str) and re.match(r"--|[a-z_.0-9]+\.[a-z_0-9]+=", word)):
            lines.append(_array_element(word))
        else:
            lines[-1] += f" {_array_element(word)}"
    return lines
