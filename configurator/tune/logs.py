"""A trial's result, from its logs and its ending. docs/tuning.md states the rules."""

import math
import re
import signal
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from configurator.errors import shown
from configurator.tune import log_errors
from configurator.tune.log_errors import cleaned, first_error, is_secondary, last_lines
from configurator.tune.log_lines import lines_of, split_rank
from configurator.tune.log_numbers import Sample, samples_in
from configurator.tune.records import CRASH, NO_METRIC, OK, OUT_OF_MEMORY, TIMEOUT, Metric, Result
from configurator.tune.trial_outcome import Ending

# The names that a step's time goes by, and their units in seconds.
STEP_TIMES = {
    "step_seconds": 1.0,  # ours
    "elapsed time per iteration (ms)": 1e-3,  # Megatron-LM and Megatron-Bridge
    "train_step_timing in s": 1.0,  # NeMo
    "train_step_timing": 1.0,
}
_PEAK_MEMORY = re.compile(r"Peak memory: (\d+(?:\.\d+)?) GiB measured")
_STEP, _SECOND = r"(?:step|it|iter|iteration)s?", r"(?:s|secs?|seconds?)"

Logs = Mapping[Path, Sequence[str]]


class _LogLine(NamedTuple):
    """A line of a log."""

    lines: Sequence[str]
    number: int

    @property
    def text(self) -> str:
        return cleaned(split_rank(self.lines[self.number])[1].strip())


class _Trouble(NamedTuple):
    memory: _LogLine | None
    error: _LogLine | None
    was_stopped: bool  # from outside, before any error


def samples(files: Sequence[Path], metric: Metric) -> list[float]:
    """Return the metric's values in the logs, in order, including the warm-up."""
    return _series({file: lines_of(file) for file in files}, metric.name, is_whole=False)


def result_of(
    files: Sequence[Path],
    metric: Metric,
    gbs: int,
    seq: int,
    *,
    ending: Ending | None,
    enough_samples: int,
) -> Result:
    """Return a trial's result from its logs. `ending` is None for a run launched by hand."""
    logs = {file: lines for file in files if (lines := lines_of(file))}
    is_whole = ending is not None and ending.exit_code == 0
    values = _series(logs, metric.name, is_whole)
    if failure := _failure(logs, metric, ending, len(values), max(enough_samples, 1)):
        status, cause, said = failure
        longest = max(_printed(logs), key=len, default=[])
        tail = last_lines(said.lines, said.number) if said else last_lines(longest, None)
        return Result(status, detail="\n".join([cause, *tail]))
    value = _average(values)
    times = values if metric.name is None else _series(logs, None, is_whole)
    seconds = _average(times) if times else _seconds_by_unit(metric.name or "", value, gbs, seq)
    peaks = [
        float(found[1])
        for lines in logs.values()
        for line in lines
        if "Peak memory" in line and (found := _PEAK_MEMORY.search(line))
    ]
    return Result(OK, value, seconds, max(peaks, default=None))


def _average(values: Sequence[float]) -> float:
    """Return the median after the first third of the values, which is warm-up."""
    return statistics.median(values[math.ceil(len(values) / 3) :] or values)


def _samples_of(lines: Sequence[str], name: str | None) -> list[Sample]:
    if name == "it/s":  # tqdm turns its rate over when it falls below 1
        slow = {x.line_number: x for x in samples_in(lines, "s/it") if x.value >= 1}
        rates = {number: x._replace(value=1 / x.value) for number, x in slow.items()}
        rates |= {x.line_number: x for x in samples_in(lines, name)}
        return [rates[number] for number in sorted(rates)]
    if name is not None:
        return samples_in(lines, name) if name.strip() else []
    return step_samples(lines)


def step_samples(lines: Sequence[str]) -> list[Sample]:
    """Return the step times in seconds, under the first of their names that the log has."""
    for known, unit in STEP_TIMES.items():
        if found := [sample for sample in samples_in(lines, known) if sample.value > 0]:
            return [sample._replace(value=sample.value * unit) for sample in found]
    return []


def _series(logs: Logs, name: str | None, is_whole: bool) -> list[float]:
    """Return a metric's values from one of the logs: a .jsonl, or else the fullest."""
    found = [(file.suffix == ".jsonl", _samples_of(lines, name)) for file, lines in logs.items()]
    _, best = max(found, key=lambda x: (x[0] and bool(x[1]), len(x[1])), default=(False, []))
    if len(best) > 1 and best[-1].may_be_cut and not is_whole:
        best.pop()
    return [sample.value for sample in best]


def _seconds_by_unit(name: str, value: float, gbs: int, seq: int) -> float | None:
    """Return the step time that a metric implies, or None if its name leaves any doubt.

    For example, tokens/s may be those of one GPU or of all.
    """
    unit = re.sub(r"[\s_-]+", " ", name.lower()).strip()
    unit = re.sub(r" per | ?/ ?", "/", unit)
    # PaddleNLP's interval_samples_per_second counts the whole global batch.
    unit = re.sub(r"^(?:(?:train|training|interval|avg|mean)[ /])+", "", unit)
    unit = re.sub(r"^(?:speed|throughput|time) ?[(\[](.*)[)\]]$", r"\1", unit)
    if value <= 0:
        return None
    meanings = {
        rf"(?:global )?{_STEP}/{_SECOND}": 1 / value,
        rf"{_SECOND}/{_STEP}|{_STEP} time ?[( ]{_SECOND}\)?": value,
        rf"ms/{_STEP}|{_STEP} time ?[( ]ms\)?": value / 1000,
        rf"(?:global |total )?(?:sample|sequence|seq)s?/{_SECOND}": gbs / value,
        rf"(?:global|total) tokens/{_SECOND}": gbs * seq / value,
    }
    seconds = next((s for form, s in meanings.items() if re.fullmatch(form, unit)), math.inf)
    return seconds if 0 < seconds < math.inf else None


def _printed(logs: Logs) -> list[Sequence[str]]:
    return [lines for file, lines in logs.items() if file.suffix != ".jsonl"]


def _trouble_in(lines: Sequence[str], metric: Metric, has_failed: bool) -> _Trouble:
    """Return the out-of-memory line, the error and any outside stop that ended a run.

    Errors before the last logged step are ignored, since the run got over them. If it is known to
    have failed they count, because that step may only have come late out of a buffer.
    """
    found = _samples_of(lines, metric.name)
    last = found[-1].line_number if found else -1
    error = first_error(lines, last)
    if has_failed and (error is None or is_secondary(lines[error])):
        error, last = first_error(lines, -1), -1
    memory = (
        _LogLine(lines, n)
        for n in log_errors.MEMORY.line_numbers(lines)
        if n > last or (has_failed and log_errors.ERROR.is_in(lines[n]))
    )
    until = len(lines) if error is None else error
    was_stopped = any(last < n <= until for n in log_errors.STOPPED.line_numbers(lines))
    return _Trouble(
        next(memory, None), None if error is None else _LogLine(lines, error), was_stopped
    )


def ends_out_of_memory(lines: Sequence[str]) -> bool:
    return _trouble_in(lines, Metric(), has_failed=False).memory is not None


def _failure(
    logs: Logs, metric: Metric, ending: Ending | None, count: int, enough: int
) -> tuple[str, str, _LogLine | None] | None:
    """Return a failed trial's status, cause and telling line, or None if it succeeded."""
    has_succeeded = ending is not None and ending.exit_code == 0 and not ending.slurm_state
    if has_succeeded and count:
        return None
    has_failed = ending is not None and not ending.timed_out and not has_succeeded
    troubles = [_trouble_in(lines, metric, has_failed) for lines in _printed(logs)]
    memory = next((trouble.memory for trouble in troubles if trouble.memory), None)
    error = next((trouble.error for trouble in troubles if trouble.error), None)
    was_stopped = ending.timed_out if ending else any(x.was_stopped for x in troubles)
    if memory:
        return OUT_OF_MEMORY, memory.text, memory
    if ending and ending.slurm_state == "OUT_OF_MEMORY":
        return OUT_OF_MEMORY, "Slurm ended the job for using too much of a node's memory.", None
    what = "step time" if metric.name is None else shown(metric.name)
    if was_stopped:
        when = f" after {ending.seconds:.0f} s" if ending else ""
        cause = f"Stopped{when}, with {count} of the {enough} values of {what} that it needs."
        return None if count >= enough else (TIMEOUT, cause, None)
    if has_failed or (ending is None and error):
        return CRASH, _crash_cause(logs, ending, error), error
    if count:
        return None
    if not logs:
        return NO_METRIC, "There is no log.", None
    return NO_METRIC, f"The log has no {what}.", None


def _crash_cause(logs: Logs, ending: Ending | None, error: _LogLine | None) -> str:
    code = ending.exit_code if ending else None
    parts = []
    if ending and ending.slurm_state == "FORGOTTEN":
        parts.append("Slurm no longer knows the job, which left no exit code")
    elif ending and ending.slurm_state:
        parts.append(f"Slurm ended the job as {ending.slurm_state}")
    elif code is not None and code < 0:
        names = {number.value: number.name for number in signal.Signals}
        parts.append(f"Killed by {names.get(-code, f'signal {-code}')}")
    elif ending:
        parts.append("Failed" if code is None else f"Exit code {code}")
    cause = ": ".join([*parts, error.text]) if error else f"{parts[0]}."
    was_killed = code in (-9, 128 + 9) or (
        (error is None or "ChildFailedError" in error.text or "Killed" in error.text)
        and any(log_errors.KILLED.line_numbers(lines) for lines in _printed(logs))
    )
    if was_killed:
        cause += " SIGKILL often means that the machine ran out of memory."
    return cause
