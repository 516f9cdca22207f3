"""Replaces a large folder atomically: a kill leaves the old one or the new one.

The new folder is written under a hidden name beside its place, and then renamed.
"""

import contextlib
import glob
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from configurator.files.staging import is_abandoned, staging_in, writer_name

# Of a writer on another host. A live one changes some file of its draft every few seconds.
ABANDONED_SECONDS = 3600
_DRAFT, _REPLACED = ".unfinished-", ".replaced-by-configure"


@contextlib.contextmanager
def whole_folder(folder: Path, own_files: Sequence[str], *, overwrite: bool) -> Iterator[Path]:
    """Yield an empty draft folder, which replaces `folder` if the block succeeds.

    Of the folder that it replaces, files that match `own_files` are deleted and the rest are kept.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = folder.with_name(f".{folder.name}{_DRAFT}{writer_name()}")
    draft.mkdir()
    try:
        _remove_abandoned_drafts(folder, draft)
        yield draft
        for path in (*draft.rglob("*"), draft):
            _flush(path)
        with staging_in(folder.parent):
            _finish_replacing(folder, own_files)
            if overwrite and folder.exists():
                shutil.copymode(folder, draft)
                folder.rename(_replaced(folder))
            try:
                draft.rename(folder)  # fails if another writer has filled it meanwhile
                _flush(folder.parent)
            finally:
                _finish_replacing(folder, own_files)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def recover(folder: Path, own_files: Sequence[str]) -> None:
    """Finish or undo the replacement of `folder`, if a kill came between its renames."""
    if _replaced(folder).exists():
        with staging_in(folder.parent):
            _finish_replacing(folder, own_files)


def _replaced(folder: Path) -> Path:
    """Return where the old folder waits. It is not hidden, so that its owner can find it."""
    return folder.with_name(folder.name + _REPLACED)


def _finish_replacing(folder: Path, own_files: Sequence[str]) -> None:
    old = _replaced(folder)
    if not old.exists():
        return
    if not (folder.exists() and any(folder.iterdir())):
        old.rename(folder)
        return
    superseded = {x.relative_to(old).parts[0] for pattern in own_files for x in old.glob(pattern)}
    for path in list(old.iterdir()):
        if path.name not in superseded and not os.path.lexists(folder / path.name):
            path.rename(folder / path.name)
    shutil.rmtree(old)


def _remove_abandoned_drafts(folder: Path, own: Path) -> None:
    start = f".{folder.name}{_DRAFT}"
    for other in folder.parent.glob(f"{glob.escape(start)}*"):
        with contextlib.suppress(OSError):  # it has just ended, or it is another user's
            changed = max(path.lstat().st_mtime for path in (other, *other.iterdir()))
            is_old = own.stat().st_mtime - changed > ABANDONED_SECONDS
            if other != own and is_abandoned(other.name.removeprefix(start), is_old=is_old):
                # Renamed first, so that a writer wrongly taken for dead cannot publish a part.
                shutil.rmtree(other.rename(other.with_name(start + writer_name())))


def _flush(path: Path) -> None:
    """Sync a path to disk, so that after a power cut no rename outlasts its contents."""
    is_folder = path.is_dir()
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not is_folder:  # some network file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)
