"""For tests that start real processes."""

import json
import os
import sys
import time
from pathlib import Path

import psutil

ENV = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
# Code that sends its own process SIGTERM while Python shuts down, after the last exit handler.
LATE_STOP = """
import os
class LateStop:
    def __del__(self, kill=os.kill, pid=os.getpid()):
        kill(pid, 15)
late_stop = LateStop()
"""


def metrics(out="run"):
    file = Path(out, "metrics.jsonl")
    lines = file.read_text().splitlines(keepends=True) if file.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def wait_until(condition, seconds=180, pause=0.005):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


def are_gone(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(is_alive, processes))
