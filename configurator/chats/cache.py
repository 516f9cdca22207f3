"""The folders of the data's cache, which plain text uses too."""

import hashlib
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def digest_of(path: Path, rules: object) -> str:
    """Return a name for what `rules` make of the file's content."""
    digest = hashlib.sha256(repr(rules).encode())
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()[:24]


@contextmanager
def published(folder: Path) -> Iterator[Path]:
    """A draft that becomes `folder` in one rename, so that a killed job leaves no half of it."""
    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}")
    draft.mkdir(parents=True)
    try:
        yield draft
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # else another job has just written the same
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
