"""A folder is replaced whole, wherever its writer is killed."""

import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest

from configurator.files import atomic_folders
from configurator.files.atomic_folders import recover, whole_folder

OWN = ("*.weights", "templates/*.jinja")
USERS = {"README.md": "mine", "notes/run.txt": "mine"}
OLD = {"1.weights": "old", "2.weights": "old", "templates/a.jinja": "old", **USERS}
NEW = {"1.weights": "new", "3.weights": "new"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {str(x.relative_to(folder)): x.read_text() for x in folder.rglob("*") if x.is_file()}


def write(folder, overwrite=True):
    with whole_folder(folder, OWN, overwrite=overwrite) as draft:
        fill(draft, NEW)


def killed_at(count, folder):
    """Write in a child that dies before its `count`th change of a name. Return whether it did."""
    if (child := os.fork()) == 0:
        calls = itertools.count()

        def dying(real):
            def call(*arguments, **options):
                if next(calls) == count:
                    os.kill(os.getpid(), signal.SIGKILL)
                return real(*arguments, **options)

            return call

        try:
            Path.rename, os.unlink, os.fsync = map(dying, (Path.rename, os.unlink, os.fsync))
            write(folder)
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.mark.parametrize("before", [{}, OLD], ids=["new", "replacing"])
def test_a_kill_at_any_point_leaves_the_old_or_the_new_folder(tmp_path, before):
    folder, after, seen = tmp_path / "model [1]", NEW | (USERS if before else {}), []
    for count in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        fill(folder, before)
        if not killed_at(count, folder):
            break
        weights = {name: x for name, x in contents(folder).items() if name not in USERS}
        assert weights in ({}, NEW) or contents(folder) == before
        recover(folder, OWN)
        seen.append(contents(folder))
        write(folder)
        assert contents(folder) == after
        assert list(tmp_path.iterdir()) == [folder]  # the dead writer's draft has gone too
    assert before in seen and after in seen
    assert all(found in (before, after) for found in seen)


def test_an_error_leaves_the_old_folder_and_no_draft(tmp_path):
    fill(folder := tmp_path / "model", OLD)
    with pytest.raises(KeyboardInterrupt), whole_folder(folder, OWN, overwrite=True) as draft:
        fill(draft, NEW)
        raise KeyboardInterrupt
    assert contents(folder) == OLD and list(tmp_path.iterdir()) == [folder]


def test_of_two_writers_the_later_one_needs_overwrite(tmp_path):
    folder = tmp_path / "model"
    with pytest.raises(OSError), whole_folder(folder, OWN, overwrite=False) as draft:
        fill(draft, OLD)
        write(folder, overwrite=False)
        assert contents(draft) == OLD  # a live writer's draft is left alone
    assert contents(folder) == NEW


def test_a_draft_from_another_host_goes_only_once_it_is_old(tmp_path):
    fill(draft := tmp_path / ".model.unfinished-1-1-a", NEW)
    write(tmp_path / "model")
    assert draft.exists()
    long_ago = draft.stat().st_mtime - 2 * atomic_folders.ABANDONED_SECONDS
    for path in (draft, *draft.iterdir()):
        os.utime(path, (long_ago, long_ago))
    write(tmp_path / "model")
    assert not draft.exists()
