"""Sweeps under Hydra's real launchers and sweeper."""

import csv
import json
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.processes import ENV
from tests.support.team import contents, experiment, write

pytestmark = pytest.mark.slow
SWEEP = ["configure", "-m", "-cd", "conf", "+experiment=e", "gpus=1,2,4", "top=2"]


def run(*words):
    return subprocess.run(words, env=ENV, capture_output=True, text=True, timeout=600)


@pytest.fixture
def assert_as_without_plugin(configure):
    write("model/mine", "base: gpt3_tiny\nlayers: 2\n")
    experiment("model: mine\ntp: 2\nenv: {A: '${B}, c'}\nseed: ${gpus}\n")

    def compare(done):
        plain = configure("", *SWEEP[1:], "out=plain")
        assert done.returncode == plain.code == 1, done.stderr
        assert done.stdout.replace("plugin", "plain") == plain.out
        assert "[3/3]" in done.stderr and "gpus=1: no plan" in done.stderr
        for name in ("gpus-2", "gpus-4"):
            assert contents(f"plugin/{name}") == contents(f"plain/{name}")
        assert len(Path("plugin/summary.csv").read_text().splitlines()) == 4
        assert not list(Path("plugin").glob(".sweep-*"))

    return compare


def test_joblib(assert_as_without_plugin):
    words = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "out=plugin")
    assert_as_without_plugin(run(*SWEEP, *words))


@pytest.mark.xdist_group("slurm")
def test_submitit_on_slurm(assert_as_without_plugin, slurm):
    words = ("hydra/launcher=submitit_slurm", "hydra.launcher.partition=batch", "out=plugin")
    assert_as_without_plugin(slurm.run(*SWEEP, *words, check=False))
    assert len(list(Path("plugin/.submitit").glob("*_*/*_result.pkl"))) == 3


def test_a_launcher_that_fails_is_one_line(configure, monkeypatch):
    monkeypatch.setenv("PATH", "")
    code, _, err = configure("-m model=gpt3_tiny gpus=1,2 hydra/launcher=submitit_slurm")
    assert code == 1 and err.count("\n") == 1 and "launcher or sweeper failed" in err


@pytest.mark.parametrize(("objective", "gpus"), [("days", 64), ("cost", 8)])
def test_optuna_minimises_the_objective(configure, objective, gpus):
    experiment(f"""
        defaults:
          - override /hydra/sweeper: optuna
          - override /hydra/sweeper/sampler: grid
        model: llama3_8b
        price: 2
        objective: {objective}
        hydra:
          sweeper:
            n_jobs: 1
            params:
              gpus: choice(1, 8, 64)
    """)
    done = run(*SWEEP[:5], "top=1", "cluster.internode_gbps_per_gpu=25", "format=json")
    assert done.returncode == 0, done.stderr
    found = yaml.safe_load(Path("generated/sweep/optimization_results.yaml").read_text())
    assert found["best_params"] == {"gpus": gpus}
    assert json.loads(done.stdout)["best"] == {"gpus": str(gpus)}
    rows = list(csv.DictReader(Path("generated/sweep/summary.csv").read_text().splitlines()))
    assert {row["gpus"]: row["status"] for row in rows} == {"1": "no plan", "8": "ok", "64": "ok"}
    best = min(float(row[objective]) for row in rows if row["status"] == "ok")
    assert found["best_value"] == pytest.approx(best, rel=1e-5)


def test_optuna_samples_intervals_and_names_under_joblib(configure):
    space = ("gpus=int(interval(1,8))", "gpu=a100,h100", "lr=tag(log,interval(1e-4,1e-2))")
    plugins = ("hydra/sweeper=optuna", "hydra/launcher=joblib", "hydra.sweeper.sampler.seed=1")
    trials = ("hydra.sweeper.n_trials=4", "hydra.launcher.n_jobs=2")
    done = run(
        "configure", "-m", "model=gpt3_tiny", "top=1", "env.A=a b", *space, *plugins, *trials
    )
    assert done.returncode == 0 and "Best job tried: " in done.stdout, done.stderr
    assert configure("check generated/sweep").out.count(": ok.") == done.stdout.count(" ok ") > 1
