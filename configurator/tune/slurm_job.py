"""Submits, queries and cancels one trial's Slurm job."""

import math
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from configurator.errors import ConfiguratorError
from configurator.files.writing import write_atomically
from configurator.launchers.shell import quoted
from configurator.tune.records import LOG_NAME
from configurator.tune.trial_outcome import UNBUFFERED

# In a trial's folder.
JOB_ID_NAME = "slurm-job.txt"
EXIT_NAME = "slurm-exit.txt"
WRAPPER_NAME = "trial.sbatch"

SPARE_MINUTES = 1  # Slurm's own limit only ends a job that no tuner watches
ANSWER_SECONDS = 120
FORGOTTEN = "FORGOTTEN"  # our word: the controller drops a job some minutes after its end
FINAL_STATES = {
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL"),
    *("PREEMPTED", "BOOT_FAIL", "DEADLINE", "REVOKED", "SPECIAL_EXIT", FORGOTTEN),
}

_STOPPED = "143"  # the shell's exit code for SIGTERM
# The job writes down its own end, since the controller forgets it and sacct may be missing.
_WRAPPER = """\
# Runs one trial for configure tune.
note() {{ echo "$1 $SECONDS" >{exit}.tmp && mv -f {exit}.tmp {exit}; }}
trap 'note {stopped}; wait; exit {stopped}' TERM
bash {script} &
wait $!
code=$?
note $code
exit $code
"""


class JobState(NamedTuple):
    state: str
    seconds: float = 0.0  # of running
    reason: str = ""  # for waiting


class Exit(NamedTuple):
    code: int | None  # None: Slurm stopped it
    seconds: float


def job_id(folder: Path) -> list[str]:
    """Return a trial's job number, then its cluster if any; empty if nothing was submitted."""
    try:
        text = (folder / JOB_ID_NAME).read_text(errors="replace")
    except OSError:
        return []
    found = re.search(r"^\d+(;\S+)?$", text, re.M)  # a site's sbatch may print more
    return found[0].split(";") if found else []


def noted_exit(folder: Path) -> Exit | None:
    try:
        code, seconds = (folder / EXIT_NAME).read_text().split()
        return Exit(None if code == _STOPPED else int(code), float(seconds))
    except (OSError, ValueError):
        return None


def submit(script: Path, folder: Path, limit_seconds: float, lock: int) -> str:
    """Submit a trial's script, and return sbatch's error message, or "" on success."""
    head = re.match(r"(?:[ \t]*(?:#.*)?\n)*", script.read_text(encoding="utf-8"))
    directives = re.findall(r"^#SBATCH.*\n", head[0] if head else "", re.M)
    exit_file = quoted(str(folder / EXIT_NAME))
    body = _WRAPPER.format(exit=exit_file, script=quoted(str(script)), stopped=_STOPPED)
    write_atomically(folder / WRAPPER_NAME, "".join(["#!/usr/bin/env bash\n", *directives, body]))
    log = _literal_pattern(str(folder / LOG_NAME))
    words = ["sbatch", "--parsable", "--no-requeue", f"--output={log}", f"--error={log}"]
    words.append("--signal=B:URG@1")  # a #SBATCH line can only be replaced, and URG does nothing
    words.append(f"--time={math.ceil(limit_seconds / 60) + SPARE_MINUTES}")
    # sbatch writes the id down itself and holds the lock, so a killed tuner loses no job.
    with (folder / JOB_ID_NAME).open("wb") as id_file:
        try:
            done = subprocess.run(
                [*words, str(folder / WRAPPER_NAME)],
                env=UNBUFFERED | _environment(),
                stdin=subprocess.DEVNULL,
                stdout=id_file,
                stderr=subprocess.PIPE,
                pass_fds=[lock],
                start_new_session=True,
            )
        except OSError as error:
            raise _missing("sbatch", error) from None
    if job_id(folder):
        return ""
    return " ".join(done.stderr.decode(errors="replace").split()) or "it printed no job id"


def find_again(folder: Path) -> bool:
    """Look for a job that got through although sbatch failed, and record its id.

    Return False if the controller does not answer.
    """
    options = ["--noheader", "--states=all", "--format=%i %T %o"]
    done = _ask("squeue", *options, f"--user={os.getuid()}")
    ours = re.escape(str(folder / WRAPPER_NAME))
    jobs = re.findall(rf"^(\d+) (\w+) {ours}$", os.fsdecode(done.stdout), re.M)
    # One that has ended without a note is an earlier try at this trial.
    new = [int(number) for number, state in jobs if state not in FINAL_STATES or noted_exit(folder)]
    if new:
        write_atomically(folder / JOB_ID_NAME, f"{max(new)}\n")
    return done.returncode == 0


def look(folder: Path) -> JobState | None:
    """Return the job's state, or None if the controller does not answer."""
    number, *cluster = job_id(folder) or [""]
    if not number:
        return JobState(FORGOTTEN)
    options = ["--noheader", "--states=all", "--format=%T|%M|%r|%o", *_on(cluster)]
    done = _ask("squeue", *options, f"--jobs={number}")
    if done.returncode and b"Invalid job id" not in done.stderr:
        return None
    # Ids are used again, so a job is ours only if it runs our file.
    ours = re.escape(str(folder / WRAPPER_NAME))
    found = re.search(rf"^(\w+)\|(.*?)\|(.*?)\|{ours}$", os.fsdecode(done.stdout), re.M)
    return JobState(found[1], _seconds(found[2]), found[3]) if found else JobState(FORGOTTEN)


def cancel(folder: Path) -> bool:
    """Cancel the job, and return whether it is now sure to end."""
    seen = look(folder)
    if seen is None or seen.state in FINAL_STATES:
        return seen is not None
    number, *cluster = job_id(folder)
    return _ask("scancel", *_on(cluster), number).returncode == 0


def _on(cluster: list[str]) -> list[str]:
    return [f"--clusters={name}" for name in cluster]


def _literal_pattern(path: str) -> str:
    """Escape a path for --output. Slurm expands % in it, unless it has a backslash."""
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")


def _seconds(clock: str) -> float:
    """Parse [[days-]hours:]minutes:seconds. Slurm's INVALID gives 0."""
    parts = reversed(re.findall(r"\d+", clock))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


def _environment() -> dict[str, str]:
    """Return the environment without Slurm defaults that would hide the job or make us wait."""
    unwanted = ("SQUEUE_", "SCANCEL_", "SBATCH_WAIT=")
    return {k: v for k, v in os.environ.items() if not f"{k}=".startswith(unwanted)}


def _ask(*words: str) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(
            words,
            env=_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=ANSWER_SECONDS,
            start_new_session=True,  # out of Ctrl-C's reach
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(words, 1, b"", b"")
    except OSError as error:
        raise _missing(words[0], error) from None


def _missing(program: str, error: OSError) -> ConfiguratorError:
    return ConfiguratorError(
        f"{program} cannot be started: {error.strerror}. Tune from a machine that submits to Slurm."
    )
