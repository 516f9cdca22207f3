"""Starting the ranks of one machine, and ending all of them when one fails.

torchrun would do, but it buries the first error under those that follow from it.
"""

import contextlib
import io
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from configurator.errors import ConfiguratorError

ERROR_FOLDER = "CONFIGURE_ERROR_FOLDER"  # set only in the ranks that we started
POLL_SECONDS = 0.1
QUIET_PORTS = range(20000, 29500)  # below torchrun's, and those given to outgoing connections

Rank = subprocess.Popen[bytes]


def run_ranks(command: Sequence[str], count: int) -> int:
    """Run `count` ranks of a command, and return the job's exit code.

    The first SIGTERM or Ctrl-C asks the ranks to save; a second kills them.
    """
    signals: list[int] = []
    ranks: list[Rank] = []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:
                before = signal.signal(number, lambda number, _: signals.append(number))
                cleanup.callback(signal.signal, number, before)
        shared = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // count, 1)), **os.environ}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        shared |= {"WORLD_SIZE": str(count), ERROR_FOLDER: folder}
        for rank in map(str, range(count)):
            # A session each: Ctrl-C reaches only us, and a rank is killed with its children.
            own = shared | {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(
                subprocess.Popen(command, env=own, stdin=subprocess.PIPE, start_new_session=True)
            )
            cleanup.callback(_kill, ranks[-1])
        asked_to_stop = False
        while None in (codes := [process.poll() for process in ranks]) and not any(codes):
            if len(signals) > 1:
                return 128 + signals[-1]
            if signals and not asked_to_stop:
                asked_to_stop = True
                for process in ranks:
                    process.terminate()
            time.sleep(POLL_SECONDS)
        if not any(codes):
            return 0
        if signals and -signal.SIGTERM in codes:  # before training began
            return 128 + signals[0]
        message, code = _first_failure(codes, Path(folder))
    print(message, file=sys.stderr)
    return code


def free_port() -> int:
    """Return a free port below the ephemeral range, which other connections could take."""
    for port in random.SystemRandom().sample(QUIET_PORTS, 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise ConfiguratorError(
        f"No port from {QUIET_PORTS[0]} to {QUIET_PORTS[-1]} is free for the ranks."
    )


def _kill(process: Rank) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


def _first_failure(codes: Sequence[int | None], folder: Path) -> tuple[str, int]:
    """Return the message and exit code of the failure that caused the others.

    A rank that died without a message came first: the others then lost their connection to it.
    """
    for rank, code in enumerate(codes):
        if code and not (folder / f"{rank}.json").exists():
            how = (
                f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
            )
            hint = " The machine may have run out of memory." if code == -signal.SIGKILL else ""
            return f"Rank {rank} {how}, so the job was ended.{hint}", 1
    _, message, code = min(json.loads(file.read_text()) for file in folder.glob("*.json"))
    return message, int(code or 1)


@contextlib.contextmanager
def as_rank() -> Iterator[None]:
    """Wrap a rank's whole run. On an error, report it and exit at once: its peers may block."""
    if ERROR_FOLDER in os.environ:
        threading.Thread(target=_die_with_supervisor, daemon=True).start()
    sys.stdout = io.TextIOWrapper(
        _Display(1, "w", closefd=False), errors="backslashreplace", line_buffering=True
    )
    try:
        yield
    except ConfiguratorError as error:
        _fail(str(error), error.exit_code)
    except Exception as error:
        summary = traceback.format_exception_only(error)[-1].strip()
        _fail(f"Rank {os.environ['RANK']} failed: {summary}\n\n{traceback.format_exc()}", 1)


class _Display(io.FileIO):
    """A stdout that ignores write errors, so that ranks can still save after a `| tee` dies."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def _die_with_supervisor() -> None:
    os.read(0, 1)  # nothing is ever written; it returns when the supervisor is gone
    os.killpg(0, signal.SIGKILL)


def _fail(message: str, code: int) -> NoReturn:
    if folder := os.environ.get(ERROR_FOLDER):
        draft = Path(folder, os.environ["RANK"])
        draft.write_text(json.dumps([time.time(), message, code]))
        draft.replace(draft.with_suffix(".json"))
    else:
        with contextlib.suppress(OSError):
            print(message, file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(code)
