import ctypes
import gc
import json
import os
import signal
from typing import NamedTuple

import psutil
import pytest
from hypothesis import settings

from configurator.cli.main import main
from tests.support.loopback_slurm import loopback_slurm

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A suite that is started in the background ignores Ctrl-C, and so would all that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
# gloo's polling thread spins on a lock whenever it preempts the thread that holds it, which on two
# cores cost a quarter of the ranks' time. Under this policy, which is inherited, it waits its turn.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
gc.set_threshold(50_000)  # plans make many small objects and few cycles


def pytest_collection_finish():
    gc.freeze()  # the tests and their modules stay to the end


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """Give the tests that share a module's fixture to one worker, so that it is computed once."""
    for item in items:
        scopes = {x[-1].scope for x in item._fixtureinfo.name2fixturedefs.values()}
        if "module" in scopes and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))


class _Memory:
    """Gives back what tests have freed. A worker can otherwise grow to 5 GB."""

    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's
    settled_bytes = 0

    @classmethod
    def release(cls):
        if psutil.Process().memory_info().rss > cls.settled_bytes + 2**29:
            gc.collect()
            if cls.trim:
                cls.trim(0)
            cls.settled_bytes = psutil.Process().memory_info().rss


def pytest_runtest_logfinish():
    _Memory.release()


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def configure(tmp_path, monkeypatch, capsys):
    """The command, in an empty folder. The first argument is split at spaces, the others not."""
    monkeypatch.chdir(tmp_path)

    def run(line="", *words):
        code = main([*line.split(), *map(str, words)])
        return Result(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def slurm():
    """Tests that use it share `xdist_group("slurm")`, so that one cluster serves them all."""
    with loopback_slurm() as cluster:
        yield cluster
