"""Finds the cause of a failure in a log."""

import re
from collections.abc import Sequence

from configurator.tune.log_lines import split_rank

LAST_LINES = 8
LINE_CHARACTERS = 300
SEARCHED_CHARACTERS = 2000  # of a line
MOST_ERRORS = 1000  # that are weighed as the cause


class Sign:
    """A kind of log line, as regular expressions. Cheap substring `hints` are tried first."""

    def __init__(self, hints: Sequence[str], *forms: str) -> None:
        self._hints, self._form = hints, re.compile("|".join(forms))

    def line_numbers(self, lines: Sequence[str]) -> list[int]:
        hinted = {n for hint in self._hints for n, line in enumerate(lines) if hint in line}
        return [n for n in sorted(hinted) if self.is_in(lines[n])]

    def is_in(self, line: str) -> bool:
        text = split_rank(line[:SEARCHED_CHARACTERS])[1]
        found = self._form.search(text)
        if found is None or _QUOTED_CODE.match(text):
            return False
        return "Error: " in text or not _ADVICE.search(text, 0, found.start())


_QUOTED_CODE = re.compile(r"\s*(?:except|raise|if|#) ")
_ADVICE = re.compile(r"\bINFO\b|^\s*\[W\d* |(?i:warning\b|\b(?:if you|avoid|in case of)\b)")
MEMORY = Sign(
    ("emory", "ALLOC", "alloc", "oom", "MEMORY"),
    r"\b(?:OutOf|_Array)?MemoryError(?::|\s*$)",
    r"(?i:\b(?:CUDA|HIP|XPU|NPU|MPS backend)(?: error:| failure(?: \d+)?)? '?out of memory)",
    r"(?:CUDA_ERROR|hipError)_?(?i:out_?of_?memory)|cudaErrorMemoryAllocation",
    r"(?:CU|HIP)[A-Z]+_STATUS_ALLOC_FAILED|Failed to CUDA (?:host |c)alloc",  # the last is NCCL's
    r"Out of memory error on|RESOURCE_EXHAUSTED: Out of memory",  # Paddle; XLA
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|std::bad_alloc",
    r"Cannot allocate memory",
    r"Detected \d+ oom[-_]kill|task \d+: Out Of Memory|Exceeded (?:job|step) memory limit",
)
ERROR = Sign(
    ("rror", "Exception", "fault", "ailed", "Rank ", "Killed", "Abort", "not found"),
    r"^\s*(?:[\w.]+\.)?\w*(?:Error|Exception)(?::|$)",
    r"^Rank \d+ (?:failed:|was killed by|exited with)",  # our trainer
    r"^\S+: error: |ChildFailedError|Segmentation fault|: command not found$",
    r"(?:^|\d )(?:Killed|Aborted)\b",
)
STOPPED = Sign(
    ("CANCELLED", "KeyboardInterrupt", "SignalException"),
    r"\*\*\* (?:JOB|STEP) .* CANCELLED AT (?!.*DUE TO NODE FAILURE)",
    r"^\s*KeyboardInterrupt|SignalException: Process",
)
KILLED = Sign(("SIGKILL", "Killed"), r"SIGKILL(?!\w)", r"(?:^|\d |: )Killed\b")

# What launchers print once the error itself has passed.
_AFTERMATH = re.compile(
    r"torch[./]distributed[./]elastic|elastic/multiprocessing|ChildFailedError|^srun: "
)
# What the other ranks say when one has died.
_ECHO = re.compile(r"Connection (?:closed|reset) by peer|Broken pipe|remote process exited")


def first_error(lines: Sequence[str], after: int) -> int | None:
    """Return the number of the line after `after` that best says why a run failed."""
    later = [n for n in ERROR.line_numbers(lines) if n > after][:MOST_ERRORS]
    found = [n for n in later if not _is_ignored(lines, n)]
    own = [n for n in found if not is_secondary(lines[n])]
    return next(iter([n for n in own if not _is_handled(lines, n)] or own or found), None)


def is_secondary(line: str) -> bool:
    return _is_aftermath(line) or bool(_ECHO.search(line))


def _is_aftermath(line: str) -> bool:
    return bool(_AFTERMATH.search(split_rank(line)[1]))


def _is_ignored(lines: Sequence[str], number: int) -> bool:
    """Return whether Python carried on after this error, as in destructors and logging."""
    for line in reversed(lines[max(number - 60, 0) : number]):
        text = split_rank(line)[1]
        if not text.startswith("  ") and "Traceback" not in text:
            return "Exception ignored" in text or "--- Logging error ---" in text
    return False


def _is_handled(lines: Sequence[str], number: int) -> bool:
    following = "".join(lines[number + 1 : number + 3])
    return "During handling of the above" in following or "was the direct cause" in following


def cleaned(line: str) -> str:
    text = "".join(c if c.isprintable() else " " for c in line[: LINE_CHARACTERS + 1]).rstrip()
    return text if len(line) <= LINE_CHARACTERS else f"{text[: LINE_CHARACTERS - 3]}..."


def last_lines(lines: Sequence[str], cause: int | None) -> list[str]:
    """Return the log's last lines, without any launcher's report that follows the cause."""
    end = len(lines)
    if cause is not None and not _is_aftermath(lines[cause]):
        end = next((n for n in range(cause + 1, end) if _is_aftermath(lines[n])), end)
    kept: list[str] = []
    for number in reversed(range(end)):
        if lines[number] and (text := cleaned(lines[number])):
            kept.append(text)
            if len(kept) == LAST_LINES:
                break
    return kept[::-1]
