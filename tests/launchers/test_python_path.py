"""An engine's files in a subfolder reach the job, and lead its PYTHONPATH, under every launcher."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from configurator.engines import megatron_lm
from configurator.train.supervisor import free_port
from tests.cli.test_targets import SITES
from tests.launchers.test_kubeflow import start_pods  # noqa: F401
from tests.launchers.test_sagemaker import needs_toolkit
from tests.support.loopback_sagemaker import run_job
from tests.support.processes import ENV

JOB = "model=llama_tiny tp=1 pp=1 cp=1 mbs=1 top=1 engine=megatron-lm"
FILES = {"our fixes/sitecustomize.py": "IS_OURS = True\n", "more/deep/note.txt": "text"}
SCRIPT = """\
import json, os, sitecustomize, sys
assert sitecustomize.IS_OURS
folders = [os.path.realpath(x) for x in os.environ["PYTHONPATH"].split(":")]
assert open(f"{folders[1]}/deep/note.txt").read() == "text"
json.dump(folders, open(sys.argv[-1], "w"))
"""


@pytest.fixture
def plan(configure, monkeypatch, tmp_path):
    """Plans with an engine that brings FILES, for a script that writes to seen.json."""

    def command(recipe):
        changes = {"files": FILES, "python_path": ("our fixes", "more"), "module": None}
        return replace(megatron_lm.command(recipe), **changes)

    monkeypatch.setattr(megatron_lm, "ENGINE", megatron_lm.ENGINE._replace(command=command))
    Path("mine.py").write_text(SCRIPT)

    def run(settings, out="job"):
        own = f"entrypoint=mine.py extra_args={tmp_path}/seen.json out={out}"
        result = configure(f"{JOB} {own} {settings}")
        assert result.code == 0, result.err

    return run


def seen():
    return [os.path.relpath(folder) for folder in json.loads(Path("seen.json").read_text())]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("out", "setting", "inherited", "rest"),
    [
        ("job", "", "", []),
        ("at-12:00", "", "a:b", ["a", "b"]),
        ("job", "env.PYTHONPATH=c", "a", ["c"]),
    ],
)
def test_launch_sh_keeps_the_users_folders_behind_ours(plan, out, setting, inherited, rest):
    plan(f"gpus=1 env.MASTER_PORT={free_port()} {setting}", out)
    env = ENV | {"PYTHONPATH": inherited, "TMPDIR": str(Path.cwd())}
    subprocess.run([f"{out}/launch.sh"], env=env, check=True, timeout=120)
    assert seen() == [f"{out}/our fixes", f"{out}/more", *rest]


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
def test_slurm(plan, slurm):
    plan("gpus=1 launcher=slurm")
    state, log = slurm.outcome(slurm.submit("job/job.sbatch"))
    assert state == "COMPLETED", log
    assert seen()[:2] == ["job/our fixes", "job/more"]


@pytest.mark.slow
def test_kubeflow(plan, start_pods, tmp_path):  # noqa: F811
    plan(f"gpus=1 launcher=kubeflow image=a job_name=run mounts=runs:{tmp_path}/runs")
    assert [pod.wait(120) for pod in start_pods()] == [0]
    assert seen() == ["runs/run/our fixes", "runs/run/more"]


@pytest.mark.slow
@needs_toolkit
@pytest.mark.parametrize("setting", ["", "env.PYTHONPATH=/mine"])
def test_on_sagemaker_ours_come_before_the_launchers_own_sitecustomize(plan, setting):
    site = f"launcher=sagemaker {SITES['sagemaker']} env.MASTER_PORT={free_port()}"
    plan(f"cluster=ml.m5.4xlarge gpus=2 {site} {setting}")
    for base in run_job(json.loads(Path("job/request.json").read_text()), "hosts"):
        assert (base / "output/success").exists(), (base / "log").read_text()
    assert [Path(x).name for x in seen()[:4]] == ["our fixes", "more", "code", "own_disks"]


@pytest.mark.slow
def test_they_leave_with_their_job(plan, configure):
    plan("gpus=1")
    assert all(Path("job", name).is_file() for name in FILES)
    result = configure("export recipe=job engine=megatron-core out=job")
    assert result.code == 0, result.err
    left = {x.name for x in Path("job").glob("[!.]*")}
    assert left == {"launch.sh", "recipe.yaml", "request.yaml"}
