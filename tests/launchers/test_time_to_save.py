"""After SIGTERM the ranks have the time to save a large checkpoint, under every launcher."""

import re
import subprocess
from pathlib import Path

import pytest

from configurator.train.supervisor import free_port
from tests.launchers.test_kubeflow import manifest, pod_spec, start_pods  # noqa: F401
from tests.launchers.test_launch_script import launch  # noqa: F401
from tests.launchers.test_slurm import directives
from tests.support.processes import ENV, wait_until

VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
JOB = "model=llama_tiny gpus=1 tp=1 pp=1 cp=1 mbs=1 top=1 engine=megatron-lm out=job"
SLOW_SAVE = """\
import pathlib, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
pathlib.Path("started").touch()
signal.sigtimedwait([signal.SIGTERM], 120)
time.sleep({seconds})
pathlib.Path("saved").touch()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "inherited", "seconds"),
    [("", "", "600"), ("", "45", "45"), (f"env.{VARIABLE}=1800", "45", "1800")],
)
def test_torchrun_waits_ten_minutes_unless_the_user_says_otherwise(
    configure,
    launch,  # noqa: F811
    setting,
    inherited,
    seconds,
):
    configure(f"{JOB} {setting}")
    assert launch(**{VARIABLE: inherited})["env"][VARIABLE] == seconds


@pytest.mark.slow
def test_a_save_of_more_than_half_a_minute_ends_under_the_real_torchrun(configure):
    Path("mine.py").write_text(SLOW_SAVE.format(seconds=33))
    configure(f"{JOB} entrypoint=mine.py env.MASTER_PORT={free_port()}")
    with subprocess.Popen(["job/launch.sh"], env=ENV) as job:
        wait_until(Path("started").exists, 60, pause=0.1)
        job.terminate()
    assert Path("saved").exists()


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [
        ("", 600),
        ("time_limit=4h", 600),
        ("time_limit=20m", 300),
        (f"time_limit=4h env.{VARIABLE}=1800", 1800),
        (f"env.{VARIABLE}=100000", 65535),
    ],
)
def test_slurm_warns_early_enough(configure, settings, seconds):
    configure(f"{JOB} launcher=slurm {settings}")
    assert f"--signal=B:USR2@{seconds}" in directives()


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "seconds"), [("", 600), (f"env.{VARIABLE}=1800", 1800)])
def test_a_pods_grace_period_is_the_time_to_save(configure, setting, seconds):
    configure(f"{JOB} launcher=kubeflow image=a {setting}")
    assert pod_spec()["terminationGracePeriodSeconds"] == seconds
    assert {"name": VARIABLE, "value": str(seconds)} in manifest()["spec"]["trainer"]["env"]


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "is_saved"), [(600, True), (1, False)])
def test_a_pod_keeps_that_time_also_where_torchrun_has_its_own(
    configure,
    start_pods,  # noqa: F811
    tmp_path,
    seconds,
    is_saved,
):
    """Here torchrun ignores the variable, as an older one does, and would wait for no save."""
    Path("mine.py").write_text(SLOW_SAVE.format(seconds=4))
    site = f"launcher=kubeflow image=a mounts=runs:{tmp_path}/runs"
    configure(f"{JOB} {site} entrypoint=mine.py env.{VARIABLE}={seconds}")
    file = Path("job/trainjob.yaml")
    text, count = re.subn("exec torchrun", "exec torchrun --shutdown-timeout 0", file.read_text())
    file.write_text(text)
    [pod] = start_pods()
    wait_until(Path("image/started").exists, 60, pause=0.1)
    pod.terminate()
    assert (count, pod.wait(60), Path("image/saved").exists()) == (1, 143, is_saved)
    wait_until(Path("image/saved").exists, 60, pause=0.1)  # no container ends the rank here
