"""The command with its standard streams closed, as cron and daemons may start it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import ENV, metrics

pytestmark = pytest.mark.slow

PLAN = "model=llama_tiny gpu=cpu tp=1 pp=1 cp=1 mbs=1 top=1"
COMMAND = f"{sys.executable} -m configurator"
TABLE = Path(__file__).parents[1] / "data/history-format-1.csv"


def run(line, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    return subprocess.run(["bash", "-c", f"{COMMAND} {line}"], env=ENV, text=True, **streams)


@pytest.fixture
def unread_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize(
    "line",
    [
        f"{PLAN} >&-",
        f"{PLAN} format=json 1</dev/null",
        f"-m {PLAN} seed=1,2 <&- >&-",
        "check job/recipe.yaml >&-",
        "export recipe=job format=csv >&-",
        f"predict runs={TABLE} >&-",
        "--help >&-",
        "tune recipe=job trials=1 command='echo {mbs} step/s' metric=step/s out=tuned >&- 2>&-",
    ],
    ids=range(8),
)
def test_a_verb_does_its_work_without_them(configure, line):
    configure(f"{PLAN} out=job")
    done = run(line)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


def test_an_error_keeps_its_exit_code_and_stays_off_stdout(configure, unread_pipe):
    for done in (run("model=nothing 2>&-"), run("model=nothing", stderr=unread_pipe)):
        assert (done.returncode, done.stdout) == (2, "")


@pytest.mark.parametrize("streams", ["<&- >&- 2>&-", "| head -n 1"])
def test_ranks_train_without_them(configure, streams):
    configure(f"{PLAN} out=job")
    done = run(f"train recipe=job out=run steps=2 {streams}")
    assert (done.returncode, done.stderr) == (0, "") and len(metrics()) == 2
