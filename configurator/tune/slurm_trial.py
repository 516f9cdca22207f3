"""A trial as a Slurm job. The job outlives a killed tuner, and the next one takes it up."""

import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from configurator.errors import ConfiguratorError, shown
from configurator.files.writing import write_atomically
from configurator.tune import slurm_job
from configurator.tune.records import LOG_NAME
from configurator.tune.slurm_job import FINAL_STATES, FORGOTTEN, JobState
from configurator.tune.trial_outcome import (
    ENDING_NAME,
    GRACE_SECONDS,
    Ending,
    interruptions,
    naming_file_errors,
    recorded_ending,
    run_lock,
    throttled,
)

POLL_SECONDS = 0.2
LONGEST_PAUSE_SECONDS = 15.0  # between questions to the controller, which everyone shares
LONGEST_SILENCE_SECONDS = 1800.0
SUBMIT_SECONDS = 120.0  # of trying a controller that does not answer
LEAVING_SECONDS = 120.0  # for a job to leave its nodes
HOPELESS_SECONDS = 60.0  # a job with several partitions shows such a reason in passing
_HOPELESS_REASONS = {
    *("PartitionTimeLimit", "PartitionNodeLimit", "PartitionConfig", "BadConstraints"),
    *("QOSMaxWallDurationPerJobLimit", "AssocMaxWallDurationPerJobLimit"),
    *("InvalidAccount", "InvalidQOS", "DependencyNeverSatisfied"),
}
_NO_ANSWER = ("Unable to contact slurm controller", "Socket timed out")


def is_submitted(folder: Path) -> bool:
    """Return whether this trial has a Slurm job whose ending is not yet recorded."""
    if not folder.is_dir():
        return False
    with naming_file_errors(folder), run_lock(folder):
        return bool(slurm_job.job_id(folder)) and recorded_ending(folder) is None


def run_on_slurm(
    script: Path,
    folder: Path,
    *,
    limit_seconds: float,
    cancel_at: float = math.inf,
    has_enough: Callable[[], bool] = lambda: False,
) -> Ending:
    """Run a trial as a Slurm job, or attach to one already submitted, and return its ending.

    `limit_seconds` count from the job's start, not from its submission. At `cancel_at`, on the
    monotonic clock, it is cancelled even if it still waits in the queue.
    """
    folder, attach = folder.resolve(), is_submitted(folder)
    with naming_file_errors(folder), interruptions() as received:
        ending = _watch(folder, limit_seconds, cancel_at, has_enough, received) if attach else None
        # A job that was cancelled or lost while nobody watched says nothing of its layout.
        if not attach or (ending and ending.slurm_state not in ("", "OUT_OF_MEMORY")):
            _submit(script.resolve(), folder, limit_seconds, received)
            ending = _watch(folder, limit_seconds, cancel_at, has_enough, received)
        if ending is None:
            _withdraw(folder, received)
        else:
            write_atomically(folder / ENDING_NAME, json.dumps(ending._asdict()))
            if ending.timed_out:
                _wait_until_gone(folder, lambda: bool(received))
    if received or ending is None:
        raise KeyboardInterrupt
    return ending


def _submit(script: Path, folder: Path, limit: float, received: Sequence[int]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with run_lock(folder) as lock:
        for name in (slurm_job.JOB_ID_NAME, slurm_job.EXIT_NAME, ENDING_NAME, LOG_NAME):
            (folder / name).unlink(missing_ok=True)
        deadline, may_submit = time.monotonic() + SUBMIT_SECONDS, True
        while not slurm_job.job_id(folder) and not received:
            if may_submit and not (complaint := slurm_job.submit(script, folder, limit, lock)):
                return
            if not any(text in complaint for text in _NO_ANSWER) or time.monotonic() > deadline:
                raise ConfiguratorError(f"sbatch did not take {script}: {shown(complaint, 500)}")
            time.sleep(5 * POLL_SECONDS)
            may_submit = slurm_job.find_again(folder)


def _watch(
    folder: Path,
    limit: float,
    cancel_at: float,
    has_enough: Callable[[], bool],
    received: Sequence[int],
) -> Ending | None:
    """Poll the job until it ends, and return its ending, or None if the user interrupts."""
    began = answered = last_startable = working = time.monotonic()
    seen, due, deadline, is_enough = JobState("PENDING"), began, math.inf, throttled(has_enough)
    while not received:
        now, noted = time.monotonic(), slurm_job.noted_exit(folder)
        if seen.state == "RUNNING" and deadline == math.inf and is_enough():
            deadline = now + GRACE_SECONDS
        if now < due and not (noted and now > answered + 1):
            time.sleep(POLL_SECONDS)
            continue
        news = slurm_job.look(folder)
        now = time.monotonic()
        due = now + min(max((now - began) / 10, 2 * POLL_SECONDS), LONGEST_PAUSE_SECONDS)
        if news is None:
            if noted:
                return _ending(JobState(FORGOTTEN), folder, limit, has_enough)
            if now - answered > LONGEST_SILENCE_SECONDS:
                raise ConfiguratorError(
                    f"Slurm has stopped answering about job {slurm_job.job_id(folder)[0]}. "
                    "When it is back, run the same command again: it resumes watching the job."
                )
            continue
        seen, answered = news, now
        if seen.state in FINAL_STATES:
            return _ending(seen, folder, limit, has_enough)
        if seen.state != "COMPLETING":
            working = now
        elif now - working > LEAVING_SECONDS:  # a node that hangs keeps it so for ever
            return _ending(JobState(FORGOTTEN, seen.seconds), folder, limit, has_enough)
        if seen.state != "COMPLETING" and not slurm_job.noted_exit(folder):
            left_seconds = cancel_at - now
            if seen.state == "RUNNING":
                left_seconds = min(left_seconds, limit - seen.seconds, deadline - now)
            if left_seconds > 0:
                due = min(due, now + left_seconds)
            elif slurm_job.cancel(folder):
                return Ending(None, True, seen.seconds)
        if seen.reason not in _HOPELESS_REASONS:
            last_startable = now
        elif now - last_startable >= HOPELESS_SECONDS:
            _withdraw(folder, received)
            raise ConfiguratorError(
                f"Slurm would never start the trial in {folder} ({seen.reason}). "
                "Choose another partition or account, or a shorter time limit for a trial."
            )
    noted = slurm_job.noted_exit(folder)
    return Ending(0, False, noted.seconds) if noted and noted.code == 0 else None


def _ending(seen: JobState, folder: Path, limit: float, has_enough: Callable[[], bool]) -> Ending:
    noted = slurm_job.noted_exit(folder)
    seconds = noted.seconds if noted else seen.seconds
    code = noted.code if noted else None
    if seen.state == "COMPLETED":
        return Ending(0, False, seconds)
    if seen.state == "FAILED" or (seen.state == FORGOTTEN and code is not None):
        return Ending(code, False, seconds)
    state = "CANCELLED" if seen.state == FORGOTTEN and noted else seen.state
    # A tuner may have been killed between cancelling the job and recording that.
    if state == "TIMEOUT" or (state == "CANCELLED" and (seconds >= limit or has_enough())):
        return Ending(None, True, seconds)
    return Ending(code, False, seconds, state)


def _withdraw(folder: Path, received: Sequence[int]) -> None:
    """Cancel the job and forget it. If that fails, it stays recorded for the next tuner."""
    if slurm_job.cancel(folder):
        try:
            _wait_until_gone(folder, lambda: len(received) > 1)
        finally:
            (folder / slurm_job.JOB_ID_NAME).unlink(missing_ok=True)


def _wait_until_gone(folder: Path, is_impatient: Callable[[], bool]) -> None:
    began = time.monotonic()
    while not is_impatient() and (waited := time.monotonic() - began) < LEAVING_SECONDS:
        seen = slurm_job.look(folder)
        if seen is None or seen.state in FINAL_STATES:
            return
        time.sleep(min(POLL_SECONDS + waited / 5, 2))
