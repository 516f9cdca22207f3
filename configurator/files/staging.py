"""A hidden folder in which one writer at a time prepares the files of the folder around it.

It needs no flock, which Lustre may lack and NFS may not share between hosts. A writer makes its
own staging folder, and goes ahead if it then sees no other. Every change is a rename into or out
of that folder, so a writer that was wrongly taken for dead can change nothing more.
"""

import contextlib
import errno
import os
import platform
import random
import re
import shutil
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

# A write takes milliseconds. Only its age can show that a writer on another host is dead.
ABANDONED_SECONDS = 30
_LONGEST_PAUSE_SECONDS = 0.05
_WRITER = re.compile(r"(?P<host>\d+)-(?P<pid>\d{1,9})-[0-9a-f]+")
_NAME = re.compile(rf"\.configure-(?P<writer>{_WRITER.pattern})\.(?P<state>tmp|dead)")


class Staging:
    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0

    def _place_for(self, path: Path, suffix: str) -> Path:
        self._count += 1
        return self._folder / f"{self._count}.{path.name}.{suffix}"

    def draft(self, path: Path, content: bytes) -> Path:
        """Write `content` to a file that is ready to be renamed to `path`."""
        draft = self._place_for(path, "new")
        mode = 0o777 if content.startswith(b"#!") else 0o666  # the umask narrows it
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
        return draft

    def write(self, path: Path, content: bytes) -> None:
        self.draft(path, content).replace(path)

    def remove(self, path: Path) -> None:
        if os.path.lexists(path):
            path.rename(self._place_for(path, "old"))


@contextlib.contextmanager
def staging_in(folder: Path) -> Iterator[Staging]:
    """Wait until nobody else writes to `folder`, and clear away what killed writers left."""
    own, chance = folder / f".configure-{writer_name()}.tmp", random.SystemRandom()
    try:
        while True:
            own.mkdir(parents=True)  # another writer that gives up removes a folder that it made
            if not _has_rival(own):
                break
            own.rmdir()
            time.sleep(chance.uniform(0, _LONGEST_PAUSE_SECONDS))
        yield Staging(own)
    except FileNotFoundError:
        if own.exists() or not folder.exists():
            raise
        raise OSError(errno.EBUSY, "this write stalled, and another writer took it over") from None
    finally:
        shutil.rmtree(own, ignore_errors=True)


def _has_rival(own: Path) -> bool:
    """Return whether another live writer is staging here, and clear away dead ones."""
    now = own.stat().st_mtime  # the file server's clock, which the hosts' may differ from
    for other in own.parent.glob(".configure-*"):
        if other == own or not (name := _NAME.fullmatch(other.name)):
            continue
        # It has just ended, or it is another user's in a folder such as /tmp.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            is_old = abs(now - other.lstat().st_mtime) >= ABANDONED_SECONDS
            if name["state"] == "tmp" and not is_abandoned(name["writer"], is_old=is_old):
                return True
            shutil.rmtree(other.rename(other.with_suffix(".dead")), ignore_errors=True)
    return False


def writer_name() -> str:
    """Return a new name for a draft, from which others can tell whether its writer lives."""
    return f"{_host()}-{os.getpid()}-{random.SystemRandom().getrandbits(32):x}"


def is_abandoned(name: str, *, is_old: bool) -> bool:
    """Return whether the writer of that `writer_name` is to be taken for dead."""
    if not (writer := _WRITER.fullmatch(name)):
        return False
    return is_old or (int(writer["host"]) == _host() and not _may_be_running(int(writer["pid"])))


def _host() -> int:
    return zlib.crc32(platform.node().encode())


def _may_be_running(pid: int) -> bool:
    try:
        if os.name == "posix":  # on Windows, signal 0 is Ctrl-C
            os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
