"""A job's folder when its writer is killed, stalls or has rivals, and when it holds links."""

import contextlib
import errno
import fcntl
import itertools
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import pytest

from configurator.errors import ConfiguratorError, InputError
from configurator.files import staging
from configurator.files.manifest import LOCAL_MANIFEST_NAME, MANIFEST_NAME
from configurator.files.writing import write_atomically, write_folder
from configurator.tune.history import only_tuner_in

FORK = multiprocessing.get_context("fork")
CHANGES = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}  # Python's audit events
SLURM = ("recipe.yaml", "training.json", "launch.sh", "job.sbatch")
KUBEFLOW = ("recipe.yaml", "trainjob.yaml")
USERS = {"notes.txt": "mine", "checkpoints/step-1": "mine"}
TINY = "model=gpt3_tiny gpus=4 top=2 out=job"


def job(label, names=SLURM):
    return dict.fromkeys(names, label)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def visible(folder):
    return {name: text for name, text in contents(folder).items() if not name.startswith(".")}


def with_old_job(folder):
    write_folder(folder, job("old"), overwrite=False)
    (folder / "checkpoints").mkdir()
    for name, text in USERS.items():
        (folder / name).write_text(text)
    return folder


def writer_that_gets(number, step, folder, files, **options):
    """Start a writer that gets a signal just before its `step`th call to the file system."""

    def write():
        steps = itertools.count()

        def count(event, _):
            if event in CHANGES and next(steps) == step:
                os.kill(os.getpid(), number)

        sys.addaudithook(count)
        with contextlib.suppress(InputError):
            write_folder(folder, files, overwrite=False, **options)

    process = FORK.Process(target=write)
    process.start()
    return process


@pytest.mark.slow
@pytest.mark.parametrize("keep_others", [False, True])
@pytest.mark.parametrize("names", [SLURM, KUBEFLOW], ids=["same files", "other files"])
def test_a_kill_at_any_step_leaves_one_job_and_the_next_write_tidies_up(
    tmp_path, names, keep_others
):
    new, seen = job("new", names), set()
    for step in itertools.count():
        folder = with_old_job(tmp_path / str(step))
        writer = writer_that_gets(signal.SIGKILL, step, folder, new, keep_others=keep_others)
        writer.join()
        left = visible(folder)
        label = left["recipe.yaml"]
        seen.add(label)
        whole = {**(new if label == "new" else job("old")), **USERS}
        assert USERS.items() <= left.items() <= whole.items()
        for needed, script in itertools.pairwise(SLURM):
            assert needed in left or script not in left

        write_folder(folder, job("next"), overwrite=False)
        assert visible(folder) == job("next") | USERS
        assert [path.name for path in folder.glob(".*")] == [MANIFEST_NAME]
        if writer.exitcode != -signal.SIGKILL:
            break
    assert writer.exitcode == 0 and left == new | USERS and seen == {"old", "new"}


@pytest.mark.slow
def test_a_writer_that_was_taken_for_dead_spoils_nothing_when_it_wakes(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "ABANDONED_SECONDS", 0)
    for step in itertools.count():
        folder = with_old_job(tmp_path / str(step))
        writer = writer_that_gets(signal.SIGSTOP, step, folder, job("slow"))
        ended = os.waitid(os.P_PID, writer.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        write_folder(folder, job("next", KUBEFLOW), overwrite=False)
        os.kill(writer.pid, signal.SIGCONT)
        writer.join()
        assert writer.exitcode == 0
        assert visible(folder) in (job("next", KUBEFLOW) | USERS, job("slow") | USERS)
        if ended.si_code == os.CLD_EXITED:
            break
    assert step > len(SLURM)


def test_a_writer_that_was_taken_for_dead_says_so(tmp_path, monkeypatch):
    def overtake(_):
        write_folder(tmp_path, job("next"), overwrite=False)

    monkeypatch.setattr(staging, "ABANDONED_SECONDS", 0)
    with pytest.raises(InputError, match="another writer took it over"):
        write_folder(tmp_path, job("slow"), overwrite=True, keep_recipe=overtake)
    assert visible(tmp_path) == job("next")


def no_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [1, 4])
def test_racing_writers_all_succeed_and_leave_one_whole_job(tmp_path, monkeypatch, hosts):
    monkeypatch.setattr(fcntl, "flock", no_flock)
    jobs = [
        job(str(n), (*names, f"candidates/{n}")) for n, names in enumerate([SLURM, KUBEFLOW] * 2)
    ]
    folders, together = [tmp_path / f"{n}/job" for n in range(15)], FORK.Barrier(len(jobs))

    def write(number):
        staging.platform.node = lambda: f"host{number % hosts}"
        for folder in folders:
            together.wait(60)
            write_folder(folder, jobs[number], overwrite=False)

    writers = [FORK.Process(target=write, args=[number]) for number in range(len(jobs))]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0] * len(jobs)
    for folder in folders:
        assert visible(folder) in jobs
        assert {path.name for path in folder.glob(".*")} == {MANIFEST_NAME, LOCAL_MANIFEST_NAME}


def test_what_other_hosts_and_earlier_versions_left_is_cleared_away(tmp_path):
    abandoned = tmp_path / f".configure-1-{os.getpid()}-ab.tmp"
    abandoned.mkdir()
    os.utime(abandoned, (0, 0))
    for name in (".launch.sh.77.tmp", ".history.csv.77.tmp", ".notes.txt.77.tmp"):
        (tmp_path / name).touch()
    write_folder(tmp_path, job("new"), overwrite=False)
    write_atomically(tmp_path / "history.csv", "")
    assert {path.name for path in tmp_path.glob(".*")} == {MANIFEST_NAME, ".notes.txt.77.tmp"}


def test_a_recipe_that_is_to_be_kept_is_judged_while_nobody_else_writes(tmp_path):
    folder = with_old_job(tmp_path / "job")
    options = {"overwrite": False, "keep_others": True}
    written = write_folder(
        folder, job("new"), keep_recipe=lambda _: any(folder.glob(".configure-*")), **options
    )
    assert written == list(SLURM[1:])
    assert visible(folder) == job("new") | {"recipe.yaml": "old"} | USERS


@pytest.mark.slow
def test_an_export_takes_the_launch_files_of_the_job_that_it_replaces(configure):
    assert configure(f"{TINY} engine=lightning launcher=slurm").code == 0
    assert configure("export recipe=job launcher=torchrun out=job").code == 0
    assert not Path("job/job.sbatch").exists()  # it would start torchrun once for each GPU
    [candidate] = Path("job/candidates").iterdir()
    assert configure(f"export recipe={candidate} launcher=kubeflow image=a out=job").code == 0
    beside = {MANIFEST_NAME, LOCAL_MANIFEST_NAME, ".gitignore", "candidates", "request.yaml"}
    assert {x.name for x in Path("job").iterdir()} == {*beside, *KUBEFLOW}


@pytest.mark.parametrize("name", [".tuner.lock", "trials", "trials/tp1", "trials/.running.lock"])
def test_the_tuner_writes_through_no_link(tmp_path, name):
    outside, link = tmp_path / "outside", tmp_path / "out" / name
    outside.write_text("mine")
    link.parent.mkdir(parents=True)
    link.symlink_to(outside)
    with pytest.raises(InputError, match=f"{name} is a link"), only_tuner_in(tmp_path / "out"):
        pass
    assert outside.read_text() == "mine"


def test_no_file_is_written_through_a_link_at_any_depth(tmp_path):
    (tmp_path / "outside/b").mkdir(parents=True)
    (folder := tmp_path / "out").mkdir()
    (folder / "a").symlink_to("../outside")
    with pytest.raises(InputError, match="a is a link"):
        write_folder(folder, {"a/b/c": "new"}, overwrite=True)
    assert not contents(tmp_path / "outside")


def test_the_tuners_lock_keeps_a_second_out_and_needs_no_flock(tmp_path, monkeypatch):
    with only_tuner_in(tmp_path):
        for _ in range(2):  # one that was refused leaves the lock as it is
            with pytest.raises(ConfiguratorError, match="Another"), only_tuner_in(tmp_path):
                pass
    monkeypatch.setattr(fcntl, "flock", no_flock)
    with only_tuner_in(tmp_path):
        assert {path.name for path in tmp_path.iterdir()} == {MANIFEST_NAME, ".tuner.lock"}
