"""How a trial ended, and what the local runner and the Slurm runner share."""

import contextlib
import json
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from configurator.errors import ConfiguratorError

ENDING_NAME = "ending.json"  # in a trial's folder
LOCK_NAME = ".running.lock"  # beside the trials' folders
GRACE_SECONDS = 30.0  # for a trial that has logged enough to end by itself
# A stopped trial would lose the lines in its buffer, and a running one would seem to have none.
UNBUFFERED = {"PYTHONUNBUFFERED": "1"}


class Ending(NamedTuple):
    exit_code: int | None  # minus the signal that killed it; None if it was stopped, or is lost
    timed_out: bool
    seconds: float  # of running
    slurm_state: str = ""  # where Slurm ended the job: OUT_OF_MEMORY, NODE_FAIL, CANCELLED ...


def recorded_ending(folder: Path) -> Ending | None:
    try:
        return Ending(**json.loads((folder / ENDING_NAME).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


@contextlib.contextmanager
def run_lock(folder: Path) -> Iterator[int]:
    """Hold the lock on running trials, waiting for any that a killed tuner left.

    It yields the descriptor. A child process that inherits it keeps the lock.
    """
    import fcntl  # not on Windows, where planning must still work

    with (folder.parent / LOCK_NAME).open("ab") as lock:
        with contextlib.suppress(OSError):  # Lustre may be mounted without locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock.fileno()


@contextlib.contextmanager
def naming_file_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfiguratorError(
            f"The trial in {folder} cannot be run: {error.filename or folder}: {error.strerror}."
        ) from None


@contextlib.contextmanager
def interruptions() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM, so that neither cuts short the ending of a trial."""
    received: list[int] = []
    with contextlib.ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    before = signal.signal(number, lambda number, _: received.append(number))
                    cleanup.callback(signal.signal, number, before)
        yield received


def throttled(question: Callable[[], bool]) -> Callable[[], bool]:
    """Wrap a check so that it runs at most once a second and 2% of the time, and stays true."""
    due, answer = 0.0, False

    def ask() -> bool:
        nonlocal due, answer
        if not answer and (asked := time.monotonic()) >= due:
            answer = question()
            due = asked + max(1.0, 50 * (time.monotonic() - asked))
        return answer

    return ask
