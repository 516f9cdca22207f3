"""Writing a folder of generated files, without ever losing a file that someone edited.

A file that still has its digest in the folder's manifest is ours to replace or remove.

A job's folder also holds checkpoints and the user's files, so it cannot be swapped whole. The old
job's files go, the recipe is replaced in one rename, and then the new job's files come. A kill may
leave a job incomplete, but never mixed with another, and never without the recipe to make it again.
"""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from configurator.errors import InputError, shown
from configurator.files.manifest import (
    GITIGNORE_NAME,
    MANIFEST_NAME,
    MERGED,
    RECIPE_NAME,
    REQUEST_NAME,
    Content,
    Digests,
    as_bytes,
    digest_of,
    digest_on_disk,
    read_manifest,
    write_manifest,
)
from configurator.files.staging import Staging, staging_in

_OLD_TEMPORARY = re.compile(r"\.(.+)\.\d+\.tmp")  # as version 0.1.0 named them


def is_edited(folder: Path, name: str, *, since_written: bool = False) -> bool:
    """Return whether the file is there, and the manifest does not show it to be ours.

    With `since_written`, edits that we took over when we last wrote it do not count.
    """
    digests = read_manifest(folder).get(name, [])
    digests += [digest.removeprefix(MERGED) for digest in digests if since_written]
    try:
        _refuse_to_lose_work(folder, {name: digests}, overwrite=False)
    except (InputError, OSError):
        return True
    return False


def write_atomically(path: Path, text: str) -> None:
    with staging_in(path.parent) as staging:
        staging.write(path, text.encode())
        _remove_old_temporaries([path], staging)


def write_file(path: Path, text: str, *, replace: bool) -> None:
    """Write one file that no manifest tracks. Without `replace`, refuse an existing one."""
    with _as_input_error(path), contextlib.ExitStack() as cleanup:
        if path.is_dir():
            raise InputError(f"out={shown(path, 200)} is a folder. Name a file.")
        if os.path.lexists(path) and not replace:
            raise _not_ours(path)
        _make_folder(path.parent, cleanup)
        write_atomically(path, text)


def require_writable_folder(folder: Path) -> None:
    """Raise InputError unless a file can be written in `folder`. Leaves nothing behind."""
    with _as_input_error(folder), contextlib.ExitStack() as cleanup:
        _make_folder(folder, cleanup)
        cleanup.enter_context(staging_in(folder)).draft(folder / "trial", b"")


def _not_ours(path: Path) -> InputError:
    return InputError(
        f"{path} was edited, or was not written by configure, so nothing was written. "
        "Choose another out, or add overwrite=true."
    )


def write_folder(
    folder: Path,
    files: Mapping[str, Content],
    *,
    overwrite: bool,
    keep_others: bool = False,
    keep_recipe: Callable[[Path], bool] = lambda _: False,
    merged: Collection[str] = (),
) -> list[str]:
    """Write all of `files` or none, and return the names of those that were written.

    Our own files from earlier go. With `keep_others` they stay, except for the launch files of a
    job that this one replaces. `keep_recipe` is asked, while nobody else can write, whether the
    recipe that is there should stay in place of the one in `files`. The `merged` files already
    hold any edits of those that they replace, and go on counting as edited.
    """
    with _as_input_error(folder), contextlib.ExitStack() as cleanup:
        _require_folder(folder)
        _make_folder(folder, cleanup)
        staging = cleanup.enter_context(staging_in(folder))
        contents = {name: as_bytes(content) for name, content in files.items()}
        if keep_recipe(folder / RECIPE_NAME):
            del contents[RECIPE_NAME]
        known = read_manifest(folder)
        new = {name: [digest_of(content)] for name, content in contents.items()}
        for name in new.keys() & merged:
            if is_edited(folder, name):
                new[name] = [MERGED + new[name][0]]
        either = {name: [*known.get(name, []), *new.get(name, [])] for name in (*known, *new)}
        _refuse_to_lose_work(folder, {x: either[x] for x in new if x not in merged}, overwrite)
        _refuse_to_lose_work(folder, {name: [] for name in merged}, overwrite=True)
        drafts = {name: staging.draft(folder / name, x) for name, x in contents.items()}
        for name in new:
            _make_folder((folder / name).parent, cleanup)

        present = {x: digest_on_disk(folder / x) for x in either if os.path.lexists(folder / x)}
        changed = {
            name
            for name in new.keys() & present.keys()
            if present[name] != new[name][0].removeprefix(MERGED)
        }
        others = known.keys() - new.keys()
        kept = _still_wanted(others, new, changed) if keep_others else set()
        stale = {name for name in others - kept if present.get(name) in known[name]}

        # Both versions are ours while the files change, so a kill leaves none looking edited.
        write_manifest(folder, either, staging)
        for name in sorted(
            stale | (changed - {RECIPE_NAME, REQUEST_NAME}), key=_arrival_order, reverse=True
        ):
            staging.remove(folder / name)
        for name in sorted(new, key=_arrival_order):
            drafts[name].replace(folder / name)
        write_manifest(folder, new | {x: known[x] for x in kept}, staging)
        _remove_old_temporaries([folder / name for name in (MANIFEST_NAME, *either)], staging)
        for name in others - kept:
            for parent in PurePosixPath(name).parents[:-1]:
                _remove_if_empty(folder / parent)
    return list(new)


def is_launch_file(name: str) -> bool:
    """Return whether a file helps to start the job, unlike the recipe, tables and reports."""
    return name not in (RECIPE_NAME, REQUEST_NAME, GITIGNORE_NAME) and not (
        name.startswith("candidates/") or name.endswith((".csv", ".html"))
    )


def _still_wanted(others: set[str], new: Collection[str], changed: set[str]) -> set[str]:
    """Return `others`, without their launch files if the new ones are for another job."""
    is_another_job = RECIPE_NAME in changed or any(map(is_launch_file, changed))
    if RECIPE_NAME in changed:
        others = others - {REQUEST_NAME}
    if is_another_job and any(map(is_launch_file, new)):
        return {name for name in others if not is_launch_file(name)}
    return others


def _arrival_order(name: str) -> tuple[bool, bool, bool, str]:
    """Return a sort key that puts the recipe first, and scripts after the files they need."""
    return name != RECIPE_NAME, name.endswith(".sbatch"), name.endswith(".sh"), name


def _remove_old_temporaries(paths: Collection[Path], staging: Staging) -> None:
    for folder in {path.parent for path in paths}:
        for file in folder.glob(".*.tmp"):
            if (match := _OLD_TEMPORARY.fullmatch(file.name)) and folder / match[1] in paths:
                staging.remove(file)


def refuse_links(paths: Iterable[Path]) -> None:
    """Raise if one of these places inside an output folder would lead a write out of it."""
    for path in paths:
        if path.is_symlink():
            raise InputError(
                f"{path} is a link, and configure writes through none. Remove it, or choose "
                "another out."
            )


def check_writable(folder: Path, names: Sequence[str], *, overwrite: bool) -> None:
    """Raise now what `write_folder` would raise about edited files later."""
    known = read_manifest(folder)
    with _as_input_error(folder):
        _require_folder(folder)
        _refuse_to_lose_work(folder, {name: known.get(name, []) for name in names}, overwrite)


@contextlib.contextmanager
def _as_input_error(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"out={shown(folder, 200)} cannot be written: {error.strerror}. Choose another folder."
        ) from None


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _make_folder(folder: Path, cleanup: contextlib.ExitStack) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent, cleanup)
        folder.mkdir(exist_ok=True)
        cleanup.callback(_remove_if_empty, folder)


def _require_folder(folder: Path) -> None:
    for part in (folder, *folder.parents):
        if part.exists() and not part.is_dir():
            where = "is a file" if part == folder else f"lies below the file {shown(part, 200)}"
            raise InputError(f"out={shown(folder, 200)} {where}. Name a folder.")


def _refuse_to_lose_work(folder: Path, ours: Digests, overwrite: bool) -> None:
    for name, digests in ours.items():
        path = folder / name
        refuse_links(folder / part for part in PurePosixPath(name).parents if part.name)
        if path.is_dir():
            raise InputError(f"{path} is a folder. Choose another out.")
        if not overwrite and os.path.lexists(path) and digest_on_disk(path) not in digests:
            raise _not_ours(path)
