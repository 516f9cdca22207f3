"""The parent of one local trial. It outlives a killed tuner, and ends all that the trial started.

It is run as a script, and imports only the standard library. Its input is one line of JSON, then
single bytes; the input closes when the tuner dies. What it prints is an error for the user.
"""

import contextlib
import ctypes
import json
import math
import os
import select
import signal
import subprocess
import time
from pathlib import Path
from typing import Any, NamedTuple

HAS_ENOUGH, INTERRUPT = b"e", b"i"  # a second INTERRUPT kills at once
POLL_SECONDS = 0.05
CENSUS_SECONDS = 0.5  # without a subreaper, a child must be seen before its parent dies
LONGEST_DEATH_SECONDS = 120  # a process that frees much memory is slow to die even of SIGKILL
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36  # linux/prctl.h


class Process(NamedTuple):
    parent: int
    group: int
    started: str  # tells it from a later process with its pid


def _prctl(option: int, value: int) -> bool:
    prctl = getattr(ctypes.CDLL(None), "prctl", None)
    return prctl is not None and prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) == 0


def _processes_from_proc() -> dict[int, Process]:
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            found[int(folder.name)] = Process(int(fields[1]), int(fields[2]), fields[19].decode())
    return found


def _processes_from_ps() -> dict[int, Process]:
    columns = [f"-o{name}=" for name in ("pid", "ppid", "pgid", "stat", "lstart")]
    with subprocess.Popen(["/bin/ps", "-A", *columns], stdout=subprocess.PIPE, text=True) as ps:
        rows = [line.split(None, 4) for line in ps.communicate()[0].splitlines()]
    return {
        int(pid): Process(int(parent), int(group), started)
        for pid, parent, group, state, started in rows
        if int(pid) != ps.pid and not state.startswith("Z")
    }


class Trial:
    def __init__(self, words: list[str], env: dict[str, str], log: str) -> None:
        self.adopts_orphans = _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        with Path(log).open("wb") as output:
            self._command = subprocess.Popen(
                words,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),  # if we are killed
            )
        self._group: int | None = self._command.pid
        self._members: dict[int, Process] = {}
        self._has_children = True  # unlike a list of processes, this misses none that is forking

    def exit_code(self) -> int | None:
        """Also reaps the orphans that have ended."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._command.pid and self._command.returncode is None:
                    self._command.returncode = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            self._has_children = False
        return self._command.returncode

    def members(self) -> dict[int, Process]:
        """Return the trial's processes: our children, the command's group, and all descendants."""
        everyone = _processes_from_proc() if self.adopts_orphans else _processes_from_ps()
        if all(process.group != self._group for process in everyone.values()):
            self._group = None  # its number may now go to a stranger
        known = {(pid, process.started) for pid, process in self._members.items()}
        self._members = {}
        while joining := {
            pid: process
            for pid, process in everyone.items()
            if pid not in self._members
            if process.parent == os.getpid()
            or process.parent in self._members
            or process.group == self._group
            or (pid, process.started) in known
        }:
            self._members |= joining
        return self._members

    def end(self, patience_seconds: float, orders: "Orders") -> list[int]:
        """Send SIGTERM, and later SIGKILL. Return the processes that would not die."""
        deadline, asked = time.monotonic() + patience_seconds, set()
        while True:
            self.exit_code()
            members, late_seconds = self.members(), time.monotonic() - deadline
            if not (members or self._has_children) or late_seconds > LONGEST_DEATH_SECONDS:
                return sorted(members)
            for pid, process in members.items():
                # A launcher passes the request on to its workers in its own way.
                leads = process.group == self._group or process.parent not in members
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    if late_seconds >= 0 or orders.interrupts > 1:
                        os.kill(pid, signal.SIGKILL)
                    elif leads and pid not in asked:
                        asked.add(pid)
                        os.kill(pid, signal.SIGTERM)
            orders.wait()


class Orders:
    def __init__(self) -> None:
        self.interrupts, self.tuner_is_gone, self.enough_since = 0, False, math.inf
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._interrupt)

    def _interrupt(self, *_: object) -> None:
        self.interrupts = max(self.interrupts, 1)

    def wait(self) -> None:
        if select.select([] if self.tuner_is_gone else [0], [], [], POLL_SECONDS)[0]:
            received = os.read(0, 64)
            self.tuner_is_gone = not received
            self.interrupts += received.count(INTERRUPT)
            if HAS_ENOUGH in received:
                self.enough_since = min(self.enough_since, time.monotonic())


def _watch(trial: Trial, orders: Orders, request: dict[str, Any]) -> dict[str, object] | None:
    """Wait for the trial, and return its ending, or None if it was cut short."""
    started = counted = time.monotonic()
    limit = request["limit_seconds"]
    while True:
        orders.wait()
        code, now = trial.exit_code(), time.monotonic()
        if orders.interrupts and code != 0:
            return None
        deadline = min(started + limit, orders.enough_since + request["grace_seconds"])
        is_complete = orders.tuner_is_gone and orders.enough_since < math.inf
        if code is not None or now >= deadline or is_complete:
            return {"exit_code": code, "timed_out": code is None, "seconds": now - started}
        if orders.tuner_is_gone:
            return None
        if not trial.adopts_orphans and now - counted > CENSUS_SECONDS:
            trial.members()
            counted = now


def main() -> str:
    orders = Orders()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, exit codes are thrown away
    with open(0, "rb", buffering=0, closefd=False) as tuner:  # a buffer would swallow orders
        line = tuner.readline()
    if not line.endswith(b"\n"):
        return ""
    request = json.loads(line)
    try:
        trial = Trial(request["words"], request["env"], request["log"])
    except (OSError, ValueError) as error:
        return f"cannot be started: {getattr(error, 'strerror', error)}"
    try:
        if ending := _watch(trial, orders, request):
            draft = Path(f"{request['ending']}.tmp")
            draft.write_text(json.dumps(ending))
            draft.replace(request["ending"])
    except OSError as error:
        return f"ran, but its ending cannot be recorded: {error.strerror}"
    finally:
        left = trial.end(request["patience_seconds"], orders)
    return f"left processes that cannot be killed: {', '.join(map(str, left))}" if left else ""


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        os.write(1, main().encode())
