"""One trial's processes, on this machine and under a real Slurm."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from configurator.errors import ConfiguratorError
from configurator.tune import slurm_job, slurm_trial, trial_runner, trial_supervisor
from configurator.tune.trial_runner import earlier_ending, is_submitted, run_locally, run_on_slurm
from tests.support.processes import are_gone, wait_until

FOLDER = Path("trials/a")
# A child with a session of its own that ignores SIGTERM, and whose parent has gone.
DAEMON = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork():
    time.sleep({parent_seconds})
    while not os.path.exists("pid"): time.sleep(0.01)
    os._exit(0)
os.setsid()
open("draft", "w").write(str(os.getpid())); os.rename("draft", "pid")
time.sleep(300)
"""
TUNER = """
import os, sys
from pathlib import Path
from configurator.tune.trial_runner import *
folder = Path("trials/a")
def has_enough():
    return os.path.exists("enough") and not Path("asked").touch()
try:
    {call}
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def start():
    started = []

    def start(*words):
        started.append(subprocess.Popen(words, start_new_session=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def with_daemon(then, parent_seconds=0):
    script = DAEMON.format(parent_seconds=parent_seconds)
    return ["bash", "-c", f'"$0" -S -c "$1"; {then}', sys.executable, script]


def daemon_is_gone():
    pid = int(Path("pid").read_text())
    return not psutil.pid_exists(pid) or are_gone([psutil.Process(pid)])


def local_tuner(start, words, patience_seconds=0.3):
    options = f"limit_seconds=600, has_enough=has_enough, patience_seconds={patience_seconds}"
    tuner = start(
        sys.executable, "-c", TUNER.format(call=f"run_locally({words}, folder, {options})")
    )
    wait_until(Path("pid").exists)
    return tuner


def log(folder=FOLDER):
    return (folder / "log.txt").read_text()


def test_a_command_gets_its_words_and_no_input_and_all_it_prints_is_kept():
    script = 'cat; echo "$1|$A|$PYTHONUNBUFFERED"; pwd -P >&2; exit 3'
    words = ["bash", "-c", script, "-", "$HOME 'é' *\n"]
    ending = run_locally(words, FOLDER, limit_seconds=600, env={"A": "b c"})
    assert ending[:2] == (3, False) and earlier_ending(FOLDER) == ending
    assert log() == f"$HOME 'é' *\n|b c|1\n{Path.cwd()}\n"


def test_a_command_that_cannot_start_is_an_error_and_no_result():
    with pytest.raises(ConfiguratorError, match="pyhton cannot be started: No such file"):
        run_locally(["pyhton"], FOLDER, limit_seconds=600)
    assert earlier_ending(FOLDER) is None and earlier_ending(Path("no/such")) is None


@pytest.mark.slow
def test_what_outlives_a_success_is_ended_and_nothing_else(start):
    bystander = start("sleep", "300")
    ending = run_locally(with_daemon("true"), FOLDER, limit_seconds=600, patience_seconds=0.2)
    assert ending[:2] == (0, False) and daemon_is_gone() and bystander.poll() is None


@pytest.mark.slow
def test_the_limit_asks_before_it_kills():
    words = ["bash", "-c", "trap 'echo asked' TERM; while :; do sleep 1 & wait; done"]
    ending = run_locally(words, FOLDER, limit_seconds=0.5, patience_seconds=0.5)
    assert ending[:2] == (None, True) and "asked" in log()


@pytest.mark.slow
@pytest.mark.parametrize("has_subreaper", [True, False])
def test_a_trial_that_has_enough_is_stopped_with_its_daemons(monkeypatch, has_subreaper):
    monkeypatch.setattr(trial_runner, "GRACE_SECONDS", 0.1)
    if not has_subreaper:  # as on macOS
        Path("trial_supervisor.py").write_text(
            Path(trial_supervisor.__file__).read_text().replace('"prctl", None', '"no_prctl", None')
        )
        monkeypatch.setattr(trial_runner, "SUPERVISOR", (sys.executable, "trial_supervisor.py"))
    words = with_daemon("touch enough; sleep 300", parent_seconds=0 if has_subreaper else 1.5)
    options = {"has_enough": Path("enough").exists, "patience_seconds": 0.2}
    assert run_locally(words, FOLDER, limit_seconds=600, **options).timed_out
    assert daemon_is_gone()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_tuner_that_is_ended_leaves_no_process_and_no_ending(start, number):
    tuner = local_tuner(start, with_daemon("sleep 300"))
    family = psutil.Process(tuner.pid).children(recursive=True)
    os.killpg(tuner.pid, number)
    assert tuner.wait() == (-9 if number == signal.SIGKILL else 130)
    assert number == signal.SIGKILL or daemon_is_gone()
    assert earlier_ending(FOLDER) is None and daemon_is_gone()
    wait_until(lambda: are_gone(family), 10)


@pytest.mark.slow
def test_a_killed_tuners_result_is_kept_and_the_next_trial_waits(start):
    tuner = local_tuner(start, with_daemon("true"), patience_seconds=1)
    wait_until((FOLDER / "ending.json").exists)
    tuner.kill()
    probe = ["bash", "-c", "kill -0 $(cat pid)"]
    assert run_locally(probe, Path("trials/b"), limit_seconds=600).exit_code == 1
    assert earlier_ending(FOLDER)[:2] == (0, False)


@pytest.mark.slow
def test_a_trial_that_had_enough_counts_though_its_tuner_is_killed(start):
    tuner = local_tuner(start, with_daemon("touch enough; sleep 300"))
    wait_until(Path("asked").exists)
    wait_until(lambda: psutil.Process(tuner.pid).status() == psutil.STATUS_SLEEPING)
    tuner.kill()
    assert earlier_ending(FOLDER).timed_out and daemon_is_gone()


@pytest.mark.slow
def test_a_supervisor_that_is_killed_is_an_error_and_stops_its_command():
    words = ["bash", "-c", "echo $$ >pid; kill -KILL $PPID; exec sleep 300"]
    with pytest.raises(ConfiguratorError, match="watched the trial"):
        run_locally(words, FOLDER, limit_seconds=600)
    if sys.platform == "linux":
        wait_until(daemon_is_gone, 10)


def test_a_machine_without_slurm_is_told_so(monkeypatch):
    monkeypatch.setenv("PATH", str(Path.cwd()))
    with pytest.raises(ConfiguratorError, match="sbatch cannot be started"):
        run_on_slurm(job("true"), FOLDER, limit_seconds=600)
    assert not is_submitted(FOLDER)


def job(body, *directives):
    lines = ["#!/bin/bash", *(f"#SBATCH {x}" for x in ("--mem=10", *directives)), body, ""]
    Path("job.sbatch").write_text("\n".join(lines))
    return Path("job.sbatch")


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
class TestOnSlurm:
    @pytest.fixture(autouse=True)
    def commands(self, slurm, empty_folder, monkeypatch):
        """Slurm's own, run in its namespace. With a file `down`, squeue finds no controller."""
        Path("bin").mkdir()
        for name in ("sbatch", "squeue", "scancel"):
            away = "rm down 2>&- && exit 1\n" * (name == "squeue")
            real = shlex.join([*slurm.enter, shutil.which(name)])
            Path("bin", name).write_text(f'#!/bin/bash\n{away}exec {real} "$@"\n')
            Path("bin", name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{slurm.env['PATH']}")
        monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])

    def tuner(self, start):
        call = "run_on_slurm(Path('job.sbatch'), folder, limit_seconds=600)"
        tuner = start(sys.executable, "-c", TUNER.format(call=call))
        wait_until(Path("runs").exists)
        return tuner, slurm_job.job_id(FOLDER)[0]

    @pytest.mark.parametrize("name", ["100%j 'é' $x", "a\\b%j"])
    def test_our_job_runs_in_any_folder_and_is_not_requeued(self, configure, slurm, name):
        configure("model=llama_tiny gpu=cpu gpus=1 launcher=slurm time_limit=4h out=job")
        Path("job/launch.sh").write_text("sleep 1; pwd -P; exit 3\n")
        folder = Path("trials", name)
        ending = run_on_slurm(Path("job/job.sbatch"), folder, limit_seconds=90)
        assert ending[:2] == (3, False) and earlier_ending(folder) == ending
        assert str(Path.cwd()) in log(folder) and not is_submitted(folder)
        (number,) = slurm_job.job_id(folder)
        assert (slurm.field(number, "TimeLimit"), slurm.field(number, "Requeue")) == (
            "00:03:00",
            "0",
        )

    def test_the_limit_counts_no_waiting_and_cancels_only_this_job(self, slurm):
        other = slurm.submit("--hold", "--wrap=true")
        script = job("echo began; sleep 300", "--begin=now+3")
        Path("down").touch()
        ending = run_on_slurm(script, FOLDER, limit_seconds=2)
        assert ending[:2] == (None, True) and "began" in log() and not Path("down").exists()
        assert slurm.field(*slurm_job.job_id(FOLDER), "JobState") == "CANCELLED"
        assert slurm.field(other, "JobState") == "PENDING"
        slurm.run("scancel", other)

    def test_a_job_that_has_enough_is_stopped(self, monkeypatch):
        monkeypatch.setattr(slurm_trial, "GRACE_SECONDS", 0.1)
        options = {"limit_seconds": 600, "has_enough": Path("enough").exists}
        assert run_on_slurm(job("touch enough; sleep 300"), FOLDER, **options).timed_out

    def test_a_job_that_is_refused_or_would_never_start_is_an_error(self, slurm, monkeypatch):
        with pytest.raises(ConfiguratorError, match=r"did not take .*[Ii]nvalid partition"):
            run_on_slurm(job("true", "--partition=none"), FOLDER, limit_seconds=600)
        assert not is_submitted(FOLDER)
        monkeypatch.setattr(slurm_trial, "HOPELESS_SECONDS", 0)
        with pytest.raises(ConfiguratorError, match="would never start"):
            run_on_slurm(job("true", "--nodes=3"), FOLDER, limit_seconds=600)
        assert not is_submitted(FOLDER)

    def test_a_job_whose_id_never_came_back_is_not_submitted_twice(self):
        lost = Path("bin/sbatch").read_text().replace("exec ", "").rstrip()
        Path("bin/sbatch").write_text(f"{lost} >>ids; echo Socket timed out >&2; exit 1\n")
        ending = run_on_slurm(job("true"), FOLDER, limit_seconds=600)
        assert ending.exit_code == 0 and Path("ids").read_text().split() == slurm_job.job_id(FOLDER)

    def test_ctrl_c_cancels_the_job_and_records_nothing(self, slurm, start):
        job("touch runs; sleep 300")
        tuner, number = self.tuner(start)
        os.killpg(tuner.pid, signal.SIGINT)
        assert tuner.wait() == 130 and slurm.field(number, "JobState") == "CANCELLED"
        assert not is_submitted(FOLDER) and earlier_ending(FOLDER) is None

    def test_a_job_cancelled_while_no_tuner_ran_is_run_again(self, slurm, start):
        script = job("[[ -e runs ]] && exit 5; touch runs; sleep 300")
        tuner, number = self.tuner(start)
        tuner.kill()
        slurm.run("scancel", number)
        assert run_on_slurm(script, FOLDER, limit_seconds=600)[:2] == (5, False)

    def test_the_next_tuner_takes_up_a_killed_tuners_job(self, slurm, start):
        script = job("echo once >>runs; until [[ -e go ]]; do sleep 0.1; done; exit 4")
        tuner, _ = self.tuner(start)
        tuner.kill()
        assert is_submitted(FOLDER) and earlier_ending(FOLDER) is None
        Path("go").touch()
        assert run_on_slurm(script, FOLDER, limit_seconds=600)[:2] == (4, False)

        # The controller has forgotten the job, or has given its id to another.
        stranger = slurm.submit("--hold", "--wrap=true")
        for number in ("99999", stranger):
            (FOLDER / "ending.json").unlink()
            (FOLDER / slurm_job.JOB_ID_NAME).write_text(f"{number}\n")
            assert run_on_slurm(script, FOLDER, limit_seconds=0)[:2] == (4, False)
        assert slurm.field(stranger, "JobState") == "PENDING"
        assert Path("runs").read_text() == "once\n"
        slurm.run("scancel", stranger)
