"""A script, a list of flags, a log or a YAML file of settings, as the words that reach Megatron."""

import re
from collections.abc import Mapping
from pathlib import Path

from configurator.errors import InputError, named_in, shown
from configurator.files.reading import MAX_FILE_BYTES, read_text
from configurator.launchers.release_check import VERSION_VARIABLE
from configurator.recipes.family import Preset
from configurator.review.forms.files import form_of, read_form
from configurator.review.log_arguments import MAX_SEARCHED_BYTES, head_of, read_log
from configurator.shell.launch_line import SWIFT, Launched, NoLaunchFound, text_of

_SCRIPT_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
_FLAG = re.compile(r"--[A-Za-z]")
_DATA = re.compile(r"---|%YAML|\{\s*(?:\"|$)|[\"']?[a-z_]+[\"']? *:(?:\s|$)")
_SHELL = re.compile(
    r"^#!.*sh\b|^#SBATCH|^(?:export +)?[A-Za-z_]\w*=|\s--num-layers\b|^megatron (?:sft|pt|rlhf) ",
    re.M,
)
_LOG_LINE = re.compile(r"iteration +\d+/ *\d+ \||using world size: \d")


def _first_statement(text: str) -> str:
    found = re.search(r"^[ \t]*([^#\s].*)", text, re.MULTILINE)
    return found[1] if found else ""


def looks_like_launched(path: Path) -> bool:
    try:
        head = head_of(path)
        first = _first_statement(head)
        if _DATA.match(first):  # a log's first line can look like YAML, and its block cannot
            return read_log(path) is not None
        is_shell = path.suffix in _SCRIPT_SUFFIXES or _FLAG.match(first) or _SHELL.search(head)
        is_log = _LOG_LINE.search(head) or path.stat().st_size > MAX_FILE_BYTES
        return bool(head and (is_shell or is_log)) or read_log(path) is not None
    except InputError:
        return False


def read_launched(
    path: Path, given: Mapping[str, str], release: str | None = None, model: Preset | None = None
) -> Launched:
    """Return what a file launches.

    `given` holds the user's values for variables, and for arguments as "1", "2" and so on. Where a
    launch.sh of ours looks for Megatron, it finds `release`, or else its own. `model` is the shape
    for an ms-swift command, which has none.
    """
    launched = _read(path, given, release)
    if text_of(launched.entry_point or "").rpartition("/")[2] == SWIFT:
        from configurator.review.forms.swift_command import read_swift_command  # slow to import

        with named_in(shown(path, 200)):
            return read_swift_command(launched, path.parent, given, release, model)
    if model:
        raise InputError("recipe= and model= contradict each other: the file has its own model.")
    return launched


def _read(path: Path, given: Mapping[str, str], release: str | None) -> Launched:
    if form := form_of(path):
        return read_form(path, form, given, release)
    head = head_of(path)
    if not head.startswith("#!") and (log := read_log(path)):
        return log
    if not head.startswith("#") and _LOG_LINE.search(head):
        raise NoLaunchFound(
            f"{path}: is a log without Megatron's block of arguments. "
            "Give the start of the log of rank 0."
        )
    if not head.startswith("#") and path.stat().st_size > MAX_FILE_BYTES:
        raise NoLaunchFound(
            f"{path}: is past the limit of {MAX_FILE_BYTES // 2**20} MiB for a script, and has no "
            f"block of arguments in its first {MAX_SEARCHED_BYTES // 2**20} MiB."
        )
    text = read_text(path)
    from configurator.shell.reading import read_flags, read_script  # needs tree-sitter

    try:
        read = read_flags if _FLAG.match(_first_statement(text)) else read_script
        return read(path, text, {VERSION_VARIABLE: release or "", **given})
    except NoLaunchFound:
        raise
    except InputError as error:
        raise InputError(f"{shown(path, 200)}: {error}") from None
    except RecursionError:
        raise InputError(f"{shown(path, 200)}: is nested too deeply to be read.") from None
