"""`configure train` as a process: how it starts, stops, fails and refuses."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from configurator.files.checkpoint_folders import Progress, describe, find_checkpoint
from configurator.files.recipe_file import read_recipe
from configurator.train import machine, supervisor
from configurator.train.supervisor import free_port
from tests.support.processes import ENV, are_gone, metrics, wait_until
from tests.support.warm_python import warm_python

TINY = "model=llama_tiny gpu=cpu out=job"
TRAIN = [sys.executable, "-m", "configurator", "train", "recipe=job/recipe.yaml", "out=run"]


def warm_train():
    """The same command, for the starts that only prepare or check what a test is about."""
    return [warm_python(), *TRAIN[1:]]


@pytest.fixture
def start():
    started = []

    def run(*words, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        started.append(psutil.Popen(words, **{"env": ENV, **options}))
        return started[-1]

    yield run
    for process in started:
        if process.poll() is None:
            process.kill()
        process.communicate()


@pytest.mark.slow
def test_the_launch_script_trains(configure, start):
    assert configure(f"{TINY} gpus=2").code == 0
    job = start("job/launch.sh")
    out, err = job.communicate()
    assert (job.returncode, err) == (0, "")
    lines = metrics("job")
    assert [line["step"] for line in lines] == list(range(1, 101))
    assert {"step", "loss", "lr", "grad_norm", "step_seconds"} == lines[0].keys()
    assert lines[-1]["loss"] < lines[0]["loss"] - 1
    assert [line["step"] for line in lines if "validation_loss" in line] == [50, 100]
    assert "step 100/100" in out and "\x1b" not in out
    assert list(Path("job/tensorboard").glob("events.*"))
    assert "nothing to do" in configure("train recipe=job out=job").out


@pytest.mark.slow
def test_sigterm_saves_and_the_job_goes_on_under_torchrun(configure, start):
    configure(f"{TINY} gpus=2 pp=2 tokens=1B")
    job = start(*warm_train())
    wait_until(metrics)
    job.terminate()
    assert job.wait(120) == 0
    stopped_at = len(metrics())
    assert find_checkpoint(Path("run")).progress.step == stopped_at

    port = free_port()
    torchrun = f"torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} -m --"
    again = start(*torchrun.split(), *TRAIN[2:], f"steps={stopped_at + 2}", "lr=1e-4")
    out, err = again.communicate()
    assert again.returncode == 0, err
    assert [line["step"] for line in metrics()] == list(range(1, stopped_at + 3))
    assert "The recipe's schedule wins" in out and f"Step {stopped_at + 1} uses lr" in out


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_sent_to_every_process_saves_also_after_a_periodic_save(configure, start, number):
    configure(f"{TINY} gpus=2 tokens=1B checkpoints.every_steps=7")
    job = start(*TRAIN)
    wait_until(lambda: len(metrics()) > 7)
    family = job.children(recursive=True)
    assert len(family) > len(job.children())  # the loaders' workers
    for process in (*reversed(family), job):
        process.send_signal(number)
    _, err = job.communicate(timeout=120)
    assert (job.returncode, err) == (0, "")
    assert find_checkpoint(Path("run")).progress.step == len(metrics())
    wait_until(lambda: are_gone(family), 10)


@pytest.mark.slow
def test_loaders_do_not_outlive_a_rank_that_was_killed(configure, start):
    configure(f"{TINY} gpus=1 gbs=128 tokens=1B")  # a batch then overfills a worker's pipe
    job = start(*f"torchrun --master-port {free_port()} -m --".split(), *TRAIN[2:])
    wait_until(metrics)
    (rank,) = job.children()
    workers = rank.children()
    rank.kill()
    assert len(workers) >= 2
    wait_until(lambda: are_gone(workers), 20)


@pytest.mark.slow
def test_a_save_that_fails_names_the_cause_and_keeps_the_checkpoint_before(configure, start):
    configure(f"{TINY} gpus=1")
    assert start(*warm_train(), "steps=1").wait(180) == 0
    # As on a full disk, a write fails in mid-file.
    job = start("prlimit", "--fsize=1000000", *TRAIN, "steps=2")
    _, err = job.communicate(timeout=180)
    assert job.returncode == 1 and "Step 2 cannot be saved" in err.splitlines()[-1]
    assert find_checkpoint(Path("run")).progress.step == 1


@pytest.mark.slow
def test_a_rank_killed_in_a_save_ends_the_job_and_the_last_checkpoint_works(configure, start):
    configure(f"{TINY} gpus=2 tokens=1B checkpoints.every_steps=1")
    job = start(*TRAIN)
    wait_until(lambda: len(metrics()) > 2 and list(Path("run").glob("*/unfinished/*.distcp")))
    family = job.children(recursive=True)
    next(rank for rank in job.children() if rank.environ()["RANK"] == "1").kill()
    _, err = job.communicate(timeout=60)
    assert job.returncode == 1 and err.startswith("Rank 1 was killed by SIGKILL")
    wait_until(lambda: are_gone(family), 10)

    saved = find_checkpoint(Path("run")).progress.step
    main, terminal = pty.openpty()
    again = start(*warm_train(), f"steps={saved + 2}", stdout=terminal, env=ENV | {"TERM": "xterm"})
    assert again.wait(180) == 0
    assert [line["step"] for line in metrics()] == list(range(1, saved + 3))
    assert "\u2501" in os.read(main, 10**6).decode()  # a terminal gets a bar
    os.close(main)
    os.close(terminal)


def ranks_that(body):
    program = "import os, subprocess, time\nfrom configurator.train.supervisor import as_rank\n"
    program += f"rank = int(os.environ['RANK'])\nwith as_rank():\n    {body}\n"
    return [sys.executable, "-c", program]


@pytest.mark.slow
def test_the_first_error_is_told_and_no_process_is_left(tmp_path, capfd):
    file = tmp_path / "child"
    leaves_a_child = f"open({str(file)!r}, 'w').write(str(subprocess.Popen(['sleep', '99']).pid))"
    waits = f"[time.sleep(0.01) for _ in iter(lambda: os.path.exists({str(file)!r}), True)]"
    body = f"({waits}, time.sleep(0.3), 1 / 0) if rank else ({leaves_a_child}, time.sleep(99))"
    assert supervisor.run_ranks(ranks_that(body), 2) == 1
    assert capfd.readouterr().err.startswith("Rank 1 failed: ZeroDivisionError")
    child = int(file.read_text())
    wait_until(lambda: not psutil.pid_exists(child) or are_gone([psutil.Process(child)]), 10)


@pytest.mark.slow
def test_ranks_do_not_outlive_their_supervisor(start):
    call = f"run_ranks({ranks_that('print(flush=True); time.sleep(99)')!r}, 2)"
    parent = start(sys.executable, "-c", f"from configurator.train.supervisor import *; {call}")
    assert [parent.stdout.readline() for _ in range(2)] == ["\n", "\n"]
    ranks = parent.children()
    parent.send_signal(signal.SIGKILL)
    wait_until(lambda: are_gone(ranks), 10)


def test_srun_tasks_become_ranks(monkeypatch):
    task = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
    monkeypatch.setattr(os, "environ", task | {"SLURM_JOB_ID": "7", "MASTER_ADDR": "node0"})
    assert machine.started_as_rank(4)
    assert [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")] == ["3", "1", "4"]


def fake_checkpoint(step, out="run"):
    folder = Path(out, f"checkpoints/step-{step:07}")
    folder.mkdir(parents=True)
    describe(folder, read_recipe(Path("job")), Progress(step=step))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("planned", "settings", "code", "words"),
    [
        ("model=gpt3 size=7 gpus=64 out=job", "", 2, "64 GPUs on 8 nodes"),
        ("model=llama3_70b gpu=cpu gpu.memory_gib=9000 out=job", "", 2, "this machine has"),
        ("model=gemma2_2b out=job", "", 1, "plan only"),
        ("model=llama3_8b zero=3 out=job", "", 1, "needs engine=megatron-lm"),
        (TINY, "precision=fp8", 2, "not available on cpu"),
        (TINY, "steps=-1", 2, "steps=-1 must be from 0"),
        (TINY, "steps=101", 2, "last step, 100"),
        (TINY, "tp=2", 2, "no meaning for configure train"),
        (TINY, "resume=job", 2, "holds no checkpoint"),
        (TINY, "load_optimizer=false", 2, "go with resume="),
        (TINY, "init=nowhere", 2, "no such folder"),
        (TINY, "data=nowhere", 2, "nowhere"),
        (TINY, "checkpoints=job/recipe.yaml/x", 2, "cannot be written"),
        ("model=bert_tiny gpu=cpu out=job", "init=job", 2, "norms before each block"),
    ],
)
def test_what_cannot_run_is_refused_before_any_rank_starts(
    configure, planned, settings, code, words
):
    assert configure(planned).code == 0
    result = configure(f"train recipe=job/recipe.yaml out=run {settings}")
    assert result.code == code and words in result.err
    assert not Path("run").exists()


@pytest.mark.slow
def test_missing_gpus_and_a_precision_that_they_lack_are_refused(configure, start):
    configure("model=llama_tiny gpus=1 out=job")
    none = start(*TRAIN, env=ENV | {"CUDA_VISIBLE_DEVICES": ""})
    assert "torch finds 0 GPUs" in none.communicate()[1] and none.returncode == 2
    poses_as_v100 = (
        "import sys, torch; from configurator.cli.main import main; cuda = torch.cuda;"
        "cuda.device_count, cuda.get_device_capability = lambda: 1, lambda _: (7, 0);"
        "cuda.get_device_name = lambda _: 'V100'; sys.exit(main())"
    )
    old = start(warm_python(), "-c", poses_as_v100, *TRAIN[3:])
    assert "bf16 is not available on V100" in old.communicate()[1] and old.returncode == 2


@pytest.mark.slow
def test_without_the_extra_the_install_command_is_given(configure, monkeypatch):
    configure(TINY)
    monkeypatch.setitem(sys.modules, "torch", None)
    result = configure("train recipe=job")
    assert result.code == 1 and 'pip install ".[train]"' in result.err


@pytest.mark.slow
@pytest.mark.parametrize("key", ["resume", "init"])
def test_a_checkpoint_of_another_model_is_refused_by_field(configure, key):
    configure(TINY)
    fake_checkpoint(2, "earlier")
    configure(f"{TINY} model.ffn=128")
    result = configure(f"train recipe=job out=run {key}=earlier")
    assert result.code == 2 and "model.ffn is 192 there and 128 here" in result.err


@pytest.mark.slow
def test_a_checkpoint_of_a_newer_format_is_refused(configure):
    configure(TINY)
    file = fake_checkpoint(2) / "checkpoint.json"
    file.write_text(file.read_text().replace('"format": 2', '"format": 3'))
    result = configure("train recipe=job out=run")
    assert result.code == 2 and "Upgrade" in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("seed=2", "another seed"),
        ("resume=other", "would replace"),
        ("resume=run/checkpoints/step-0000002", "would replace"),
        ("init=run overwrite=true", "would be overwritten"),
    ],
)
def test_no_checkpoint_is_lost_without_being_asked(configure, settings, words):
    configure(TINY)
    kept = [fake_checkpoint(2), fake_checkpoint(4), fake_checkpoint(3, "other")]
    result = configure(f"train recipe=job out=run {settings}")
    assert result.code == 2 and words in result.err
    assert all(folder.exists() for folder in kept)


@pytest.mark.slow
def test_a_refusal_names_the_folder_that_the_checkpoints_are_in(configure):
    configure(TINY)
    fake_checkpoint(2, "other")
    line = "train recipe=job out=run checkpoints=other/checkpoints"
    err = configure(line, "seed=2").err
    assert "Set checkpoints=" in err and "resume=other/checkpoints" in err
    Path("other/checkpoints/latest.json").write_text("{}")
    assert "holds a run of DeepSpeed or Lightning" in configure(line).err


@pytest.mark.skipif(sys.platform != "linux", reason="reads the range from /proc")
def test_the_ranks_port_is_none_that_an_outgoing_connection_could_take():
    first_outgoing = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    assert max(free_port() for _ in range(50)) < first_outgoing
