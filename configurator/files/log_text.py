"""A log's bytes as plain text, whatever terminal, editor or crash it went through."""

import codecs
import re

from configurator.files.encoding import encoding_of

_SAMPLE_BYTES = 4096
# Colours and cursor moves; window titles and links.
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")


def log_decoder(start: bytes) -> codecs.IncrementalDecoder:
    """Return a decoder for the pieces of a log that begins with `start`."""
    return codecs.getincrementaldecoder(encoding_of(start[:_SAMPLE_BYTES]))("replace")


def plain_text(text: str) -> str:
    """Remove terminal escapes and the NULs that a crash leaves, and unify line ends."""
    text = _ESCAPES.sub("", text.removeprefix("\ufeff").replace("\0", ""))
    return text.replace("\r\n", "\n").replace("\r", "\n")
