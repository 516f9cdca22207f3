"""Which encoding a file has."""

from collections.abc import Sequence

UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def encoding_of(content: bytes, candidates: Sequence[str] = UNICODE) -> str:
    """Return the candidate that `content` is written in, or UTF-8 if it is in none."""
    import chardet  # slow to import, and most plans read no file of the user's

    found = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=candidates, no_match_encoding="utf-8"
    )
    return found["encoding"] or "utf-8"
