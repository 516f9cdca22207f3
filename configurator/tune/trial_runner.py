"""Running one trial, on this machine or through Slurm."""

import contextlib
import json
import os
import select
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from configurator.errors import ConfiguratorError, InputError, shown
from configurator.tune import trial_supervisor
from configurator.tune.records import LOG_NAME
from configurator.tune.slurm_trial import is_submitted, run_on_slurm
from configurator.tune.trial_outcome import (
    ENDING_NAME,
    GRACE_SECONDS,
    UNBUFFERED,
    Ending,
    interruptions,
    naming_file_errors,
    recorded_ending,
    run_lock,
    throttled,
)

__all__ = ["Ending", "earlier_ending", "is_submitted", "run_locally", "run_on_slurm"]

SUPERVISOR = (sys.executable, "-I", "-S", trial_supervisor.__file__)
POLL_SECONDS = 0.1


def earlier_ending(folder: Path) -> Ending | None:
    """Return the ending of a trial whose tuner was killed, once its processes are gone."""
    if not folder.is_dir():
        return None
    with naming_file_errors(folder), run_lock(folder):
        return recorded_ending(folder)


def run_locally(
    words: Sequence[str],
    folder: Path,
    *,
    limit_seconds: float,
    env: Mapping[str, str] = {},
    has_enough: Callable[[], bool] = lambda: False,
    patience_seconds: float = 5.0,
) -> Ending:
    """Run a trial on this machine, and return how it ended.

    `env` adds to ours. `patience_seconds` lie between SIGTERM and SIGKILL.
    """
    if not words:
        raise InputError("The command is empty. Name a program, as in python train.py.")
    request = {
        "words": list(words),
        "env": {**UNBUFFERED, **os.environ, **env},
        "log": str(folder / LOG_NAME),
        "ending": str(folder / ENDING_NAME),
        "limit_seconds": limit_seconds,
        "grace_seconds": GRACE_SECONDS,
        "patience_seconds": patience_seconds,
    }
    with naming_file_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with run_lock(folder) as lock, interruptions() as received:
            (folder / ENDING_NAME).unlink(missing_ok=True)
            (folder / LOG_NAME).write_bytes(b"")
            code, problem = _supervise(json.dumps(request), lock, received, throttled(has_enough))
    if received:
        raise KeyboardInterrupt
    if problem:
        raise ConfiguratorError(f"The command {shown(words[0], 200)} {problem}.")
    if ending := recorded_ending(folder):
        return ending
    if code == 0:  # the signal went to the supervisor
        raise KeyboardInterrupt
    raise ConfiguratorError(
        f"The process that watched the trial in {folder} died (exit code {code}). "
        "See that nothing of the trial still runs, then run the same command again."
    )


def _supervise(
    request: str, lock: int, received: Sequence[int], has_enough: Callable[[], bool]
) -> tuple[int, str]:
    """Run the supervisor, and return its exit code and error text.

    An exception here closes its input, and waits for it to end.
    """
    with subprocess.Popen(
        SUPERVISOR,
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pass_fds=[lock],
        start_new_session=True,  # what kills the tuner's group must spare it
    ) as process:
        assert process.stdin and process.stdout
        pipe = process.stdin

        def send(message: bytes) -> None:
            with contextlib.suppress(BrokenPipeError):
                while message:
                    message = message[pipe.write(message) :]

        send(f"{request}\n".encode())
        passed_on, said_enough = 0, False
        while not select.select([process.stdout], [], [], POLL_SECONDS)[0]:
            if len(received) > passed_on:
                passed_on += 1
                send(trial_supervisor.INTERRUPT)
            elif not said_enough and (said_enough := has_enough()):
                send(trial_supervisor.HAS_ENOUGH)
        problem = process.stdout.read().decode()
    return process.returncode, problem
