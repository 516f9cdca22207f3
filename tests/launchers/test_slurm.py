"""job.sbatch under a real Slurm."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from configurator.files.checkpoint_folders import find_checkpoint
from configurator.recipes.durations import duration_seconds
from configurator.train import machine
from tests.support.example_jobs import TINY, plain_training, plan, save_weights
from tests.support.processes import ENV, metrics, wait_until

pytestmark = pytest.mark.xdist_group("slurm")

TWO_NODES = "model=llama_tiny gpu=cpu gpus=2 gpus_per_node=1 launcher=slurm"
AWKWARD = "two words 'a' \"b\" $HOME `id` $$ $local_rank #c \\ é"
FIRST_HOSTS = {
    "abc": "abc",
    "abc[23]": "abc23",
    "abc[23-24]": "abc23",
    "abc[23-24, 45-40, 40]": "abc23",
    "a1,b[007,009],c2": "a1",
    "b[007,009]": "b007",
    "r[1-2]n[01-02]": "r1n01",
    "gpu-[3,5]-ib": "gpu-3-ib",
}


def directives(folder="job"):
    return re.findall(r"^#SBATCH (.*)", Path(folder, "job.sbatch").read_text(), re.M)


def what_srun_gets(node_list="a"):
    """The script's own work, before it needs Slurm."""
    Path("srun").write_text('#!/bin/bash\nprintf "%s\\0" "$MASTER_ADDR" "$@"\n')
    Path("srun").chmod(0o755)
    env = ENV | {"PATH": f"{Path.cwd()}:{ENV['PATH']}"}
    env |= {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": node_list}
    return subprocess.check_output(["job/job.sbatch"], env=env, text=True).split("\0")


@pytest.mark.slow
def test_the_rendezvous_is_on_the_first_host_of_the_node_list(configure, monkeypatch):
    configure(f"{TWO_NODES} out=job")
    for node_list, host in FIRST_HOSTS.items():
        assert what_srun_gets(node_list)[0] == host
        step = {"STEP_NUM_TASKS": "2", "PROCID": "0", "LOCALID": "0", "JOB_ID": "7"}
        env = {f"SLURM_{k}": v for k, v in (step | {"STEP_NODELIST": node_list}).items()}
        monkeypatch.setattr(machine.os, "environ", env)
        assert machine.started_as_rank(2) and env["MASTER_ADDR"] == host


def test_a_container_gets_the_job_and_the_mounts(configure):
    image, mount = "nvcr.io#nvidia/pytorch:25.10-py3", f"/{AWKWARD}\nx"
    assert configure(f"{TWO_NODES} out=job image={image}", f"mounts=/a:/b:ro,{mount}").code == 0
    words, here = what_srun_gets(), Path.cwd()
    assert f"--container-image={image}" in words and f"--container-workdir={here}" in words
    ours = f"{here}/job:{here}/job,{here}:{here}"
    assert f"--container-mounts={ours},/a:/b:ro,{mount}:{mount}" in words


@pytest.mark.slow
def test_part_of_a_node_is_not_taken_whole(configure):
    configure("model=gpt3_126m gpus=2 launcher=slurm out=job")
    assert {"--gpus-per-node=2", "--cpus-per-task=8"} <= set(directives())
    assert "--exclusive" not in directives()


@pytest.mark.slow
def test_a_cluster_file_carries_the_sites_settings(configure):
    Path("ours.yaml").write_text(
        "base: dgx-h100\nlaunch: {launcher: slurm, account: a, partition: p}"
    )
    result = configure("model=gpt3_126m cluster=ours.yaml partition=debug out=job")
    assert "Next: sbatch job/job.sbatch" in result.out
    assert {"--account=a", "--partition=debug"} <= set(directives())


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1h30m", 5400), ("1.5H", 5400), ("04:00:00", 14400), ("1-12:00:00", 129600)],
)
def test_time_limits_are_read_as_written(text, seconds):
    assert duration_seconds("time_limit", text) == seconds


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("time_limit=90", "with its unit"),
        ("time_limit=1:30", "with its unit"),
        ("time_limit=20s", "1m or more"),
        ("time_limit=400d", "365d"),
        ("account=a\nb", "printable"),
        ("sbatch_args=['--a\nb']", "line break"),
        ("sbatch_args=hetjob", "must be a flag"),
        ("mounts=/a", "Set image="),
        ("mounts=['/a,b']", "without a comma"),
        ("slurm.account=a", "Did you mean account?"),
    ],
)
def test_what_slurm_cannot_take_is_refused_before_anything_is_written(configure, setting, named):
    result = configure(TWO_NODES, setting)
    assert result.code == 2 and named in result.err
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_slurm_grants_what_is_asked_and_text_arrives_unchanged(configure, slurm):
    text, out = f"{AWKWARD}\nline", Path(f"a {AWKWARD}")
    Path("mine.py").write_text(
        "import json, os, sys\n"
        "json.dump([sys.argv, dict(os.environ)], open(f'rank{os.environ[\"RANK\"]}.json', 'w'))"
    )
    settings = "gpus=3 gpus_per_node=2 engine=megatron-lm entrypoint=mine.py time_limit=25h30m"
    awkward = [f"{key}={AWKWARD}" for key in ("account", "job_name")] + [f"env.TEXT={text}"]
    result = configure(
        f"model=gpt3_126m launcher=slurm partition=batch {settings}",
        *(*awkward, "sbatch_args=--comment 'a b'", f"out={out}"),
    )
    assert result.code == 0, result.err
    job = slurm.submit(out / "job.sbatch", text)
    state, log = slurm.outcome(job)
    assert state == "COMPLETED", log
    assert slurm.field(job, "TimeLimit") == "1-01:30:00"
    assert "Comment=a b" in slurm.run("scontrol", "show", "job", job).stdout
    for rank in range(3):
        argv, env = json.loads(Path(f"rank{rank}.json").read_text())
        assert argv[-1] == env["TEXT"] == text and env["JOB_DIR"] == str(out.resolve())
        assert env["SLURM_JOB_NAME"] == AWKWARD
        assert env["SLURM_JOB_ACCOUNT"].lower() == AWKWARD.lower()
        assert (env["WORLD_SIZE"], env["SLURM_NODEID"]) == ("3", str(rank // 2))
        assert len(env["CUDA_VISIBLE_DEVICES"].split(",")) >= 2


@pytest.mark.slow
def test_a_job_saves_before_its_limit_and_goes_on_after_the_requeue(configure, slurm):
    assert configure(f"{TWO_NODES} time_limit=1h tokens=1B out=job").code == 0
    job = slurm.submit("job/job.sbatch", "overwrite=true")  # which must not apply twice
    wait_until(lambda: metrics("job"), pause=0.2)
    # Its second run is to end after three steps, and well before the new limit's warning.
    script, last = Path("job/launch.sh"), "steps=$(($(wc -l <job/metrics.jsonl) + 3))"
    script.write_text(script.read_text().replace('"$@"', f'"$@" {last}'))
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=9")  # the warning is now due
    slurm.wait_for(job, "PENDING", "FAILED", "COMPLETED")
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    state, log = slurm.outcome(job)
    assert state == "COMPLETED", log
    saved = int(re.search(r"Stopped after step (\d+)", log)[1])
    assert f"Resuming after step {saved}," in log
    assert [x["step"] for x in metrics("job")] == list(range(1, saved + 4))
    assert slurm.field(job, "Restarts") == "1"


@pytest.mark.slow
def test_a_failed_job_fails_and_is_not_requeued(configure, slurm):
    configure("model=llama_tiny gpu=cpu gpus=2 launcher=slurm out=job")
    job = slurm.submit("job/job.sbatch", "data=missing")
    state, log = slurm.outcome(job)
    assert state == "FAILED" and "missing" in log
    assert slurm.field(job, "Restarts") == "0"


@pytest.mark.slow
def test_a_cancelled_job_saves_and_stays_cancelled(configure, slurm):
    configure("model=llama_tiny gpu=cpu tokens=1B launcher=slurm out=job")
    job = slurm.submit("job/job.sbatch")
    wait_until(lambda: metrics("job"), pause=0.2)
    slurm.run("scancel", job)
    state, log = slurm.outcome(job)
    assert state == "CANCELLED"
    assert (found := find_checkpoint(Path("job"))), log
    assert found.progress.step == metrics("job")[-1]["step"]


@pytest.mark.slow
def test_lightning_gets_a_task_for_each_rank_and_the_recipes_batch(configure, slurm):
    init = save_weights(plan(Path("shape"), f"engine=lightning model=llama_tiny {TINY}"), "weights")
    plan(Path("job"), f"{TWO_NODES} engine=lightning {TINY} init={init}")
    state, log = slurm.outcome(slurm.submit("job/job.sbatch"))
    assert state == "COMPLETED", log
    losses, _ = plain_training(Path("job"))
    assert [x["loss"] for x in metrics("job")] == pytest.approx(losses, rel=1e-4)


def test_lightning_has_as_many_tasks_as_devices(configure):
    configure("model=gpt3_126m gpus=16 engine=lightning launcher=slurm out=job")
    assert "--ntasks-per-node=8" in directives()
    assert "torchrun" not in Path("job/launch.sh").read_text()
