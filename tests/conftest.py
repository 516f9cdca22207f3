import json
import signal
from typing import NamedTuple

import pytest
from hypothesis import settings

from configurator.cli.main import main
from tests.support.loopback_slurm import loopback_slurm

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A suite that is started in the background ignores Ctrl-C, and so would all that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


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
