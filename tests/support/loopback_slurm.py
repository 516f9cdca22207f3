"""A real Slurm with two nodes of eight stand-in GPUs, in a network namespace of its own."""

import contextlib
import os
import re
import shutil
import socket
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.processes import ENV, wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "unshare", "nsenter", "ip", "pkill")
NODES = ("127.0.0.1", "127.0.0.2")
# The daemons resolve no name unless the namespace has a second address.
HOLD_NAMESPACE = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && echo up && exec cat"


def settings(folder):
    host = socket.gethostname().partition(".")[0]
    return {
        "ClusterName": "loopback",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=10",  # also a requeue's wait
        "StateSaveLocation": folder,
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
        "SlurmdSpoolDir": folder / "spool-%n",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "SelectType": "select/cons_tres",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "GresTypes": "gpu",
        "NodeName": f"127.0.0.[1-2] NodeHostname={host} NodeAddr=127.0.0.1 Port=[7001-7002] "
        "CPUs=32 RealMemory=64000 Gres=gpu:h100:8",
        "PartitionName": "batch Nodes=ALL Default=YES State=UP",
    }


class Slurm:
    def __init__(self, folder, namespace_pid):
        self.enter = ["nsenter", "--target", str(namespace_pid), "--net"]
        self.env = ENV | {"SLURM_CONF": str(folder / "slurm.conf")}
        self.env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

    def run(self, *words, check=True):
        command = [*self.enter, *map(str, words)]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=600)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def submit(self, *words):
        return self.run("sbatch", "--parsable", *words).stdout.strip()

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S*)", self.run("scontrol", "show", "job", job).stdout)[1]

    def wait_for(self, job, *states):
        wait_until(lambda: self.field(job, "JobState") in states, 300, pause=0.3)

    def outcome(self, job):
        self.wait_for(job, "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
        return self.field(job, "JobState"), Path(f"slurm-{job}.out").read_text()


@contextlib.contextmanager
def loopback_slurm():
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        pytest.skip(f"{', '.join(missing)} not installed; .ci/run installs Slurm")
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("a private Slurm needs root, and a network namespace")
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)  # munged insists
        log = cleanup.enter_context((folder / "daemons.log").open("w"))

        def start(*words, **options):
            process = cleanup.enter_context(subprocess.Popen(list(map(str, words)), **options))
            cleanup.callback(process.terminate)
            return process

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = start("unshare", "--net", "bash", "-c", HOLD_NAMESPACE, **pipes)
        assert holder.stdout.readline() == b"up\n"
        slurm = Slurm(folder, holder.pid)
        for number in range(8):
            os.mknod(folder / f"gpu{number}", stat.S_IFCHR, Path(os.devnull).stat().st_rdev)
        (folder / "gres.conf").write_text(f"Name=gpu Type=h100 File={folder}/gpu[0-7]\n")
        (folder / "slurm.conf").write_text(
            "".join(f"{k}={v}\n" for k, v in settings(folder).items())
        )

        def daemon(*words):
            start(*slurm.enter, *words, env=slurm.env, stdout=log, stderr=log, cwd=folder)

        slurm.run("mungekey", "--create", "--keyfile", folder / "munge.key")
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        daemon("munged", "-F", "-f", *(f"--{k}={folder}/munge.{v}" for k, v in files.items()))
        wait_until((folder / "munge.socket").exists, 30)
        daemon("slurmctld", "-D")
        for node in NODES:
            daemon("slurmd", "-D", "-N", node)
        idle = ("sinfo", "--noheader", "--states", "idle", "--format", "%D")
        wait_until(lambda: slurm.run(*idle, check=False).stdout.strip() == "2", 60, pause=0.2)
        try:
            yield slurm
        finally:
            slurm.run("scancel", "--signal=KILL", "--partition=batch")
            wait_until(lambda: not slurm.run("squeue", "--noheader").stdout, 90, pause=0.2)
