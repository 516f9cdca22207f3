"""The example repository, under real git and real pre-commit."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import ENV
from tests.support.team import edit

ROOT = Path(__file__).parents[2]
IDENTITY = ("-c", "user.name=test", "-c", "user.email=test@example.org")


def git(*words, cwd="."):
    return subprocess.check_output(["git", *IDENTITY, *words], cwd=cwd, text=True)


def commit_all(folder="."):
    for step in (["init"], ["add", "."], ["commit", "--message", "All"]):
        git(*step, cwd=folder)


@pytest.fixture(autouse=True)
def team(configure, monkeypatch):
    monkeypatch.delenv("SCRATCH", raising=False)
    shutil.copytree(ROOT / "examples/team", "team", ignore=shutil.ignore_patterns("candidates"))
    monkeypatch.chdir("team")


@pytest.mark.slow
def test_the_example_is_current_and_its_experiments_plan(configure):
    assert configure("update jobs").out == "jobs/q8: up to date.\n"
    assert configure("--config-dir conf +experiment=q8_half top=1").code == 0
    assert "for the 3 of 3 jobs" in configure("--config-dir conf +experiment=ladder top=1").out
    assert configure("check .").out.count(": ok.") == 2


@pytest.mark.slow
def test_a_clone_passes_and_a_pull_request_is_small(configure, monkeypatch):
    line = f"--config-dir {Path('conf').absolute()} +experiment=q8 engine=megatron-lm out=jobs/lm"
    assert configure(line).code == 0
    for name in ("checkpoints/step-1/a.distcp", "slurm-7.out", "metrics.jsonl", "tensorboard/a"):
        Path("jobs/lm", name).parent.mkdir(parents=True, exist_ok=True)
        Path("jobs/lm", name).touch()
    commit_all()
    committed = {name.split("/")[0] for name in git("ls-files", cwd="jobs/lm").split()}
    launch_files = {"launch.sh", "job.sbatch", "megatron_fixes", "synthetic_corpus.py"}
    assert committed - launch_files == {
        ".generated.json",
        ".gitignore",
        "recipe.yaml",
        "request.yaml",
    }
    git("-c", "core.autocrlf=true", "clone", ".", "../clone")
    monkeypatch.chdir("../clone")
    shutil.rmtree("../team")
    monkeypatch.setenv("SCRATCH", "/elsewhere")
    code, out, _ = configure("check .")
    assert code == 0 and out.count(": ok.") == 2 and "request" not in out

    edit("conf/experiment/q8.yaml", "gpus: 64", "gpus: 128")
    assert configure("check .").code == 1 and configure("update .").code == 0
    changes = git("-c", "core.autocrlf=true", "diff", "--numstat", "jobs/lm").splitlines()
    assert len(changes) == 5 and sum(int(line.split()[0]) for line in changes) < 20


def test_inputs_that_were_committed_and_moved_fail(configure):
    commit_all()
    git("mv", "conf", "configs")
    code, _, err = configure("check .")
    assert code == 1 and "conf was moved or deleted" in err
    edit("jobs/q8/request.yaml", "- conf$", "- configs")
    assert configure("check .").code == 0


@pytest.mark.slow
def test_the_hook_stops_a_commit_that_leaves_a_job_behind(configure, tmp_path):
    junk = shutil.ignore_patterns(".git", ".venv", ".*_cache", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=junk)
    commit_all(source)
    edit(".pre-commit-config.yaml", r"\.\./\.\.", source.as_uri())
    edit(".pre-commit-config.yaml", "HEAD", git("rev-parse", "HEAD", cwd=source).strip())
    commit_all()
    env = ENV | {"PRE_COMMIT_HOME": str(tmp_path / "hooks")}
    subprocess.run(["pre-commit", "install"], env=env, check=True)

    def commit():
        words = ["git", *IDENTITY, "commit", "--all", "--message", "Change"]
        return subprocess.run(words, env=env, capture_output=True, text=True)

    edit("conf/cluster/lab.yaml", "gpu: 200", "gpu: 400")
    refused = commit()
    assert refused.returncode and "jobs/q8/recipe.yaml does not match" in refused.stderr
    assert configure("update jobs").code == 0
    accepted = commit()
    assert accepted.returncode == 0 and "Passed" in accepted.stderr, accepted.stderr
