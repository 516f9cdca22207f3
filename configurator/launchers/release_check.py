"""The lines of launch.sh that detect Megatron's release, and choose the flags for it."""

from configurator.engines.command import Command, Message, ReleaseCase, Under, Word
from configurator.launchers.shell import one_flag_a_line, quoted
from configurator.megatron.releases import RELEASE_VARIABLE

ENTRY_VARIABLE = "job_script"
VERSION_VARIABLE = "job_megatron_version"  # as Megatron states it; empty if it cannot be read
_VERSION_IN_FILE = """awk '/^(MAJOR|MINOR|PATCH) = / { printf "%s%s", dot, $3; dot = "." }'"""
_CORE_FOLDER = (
    "import importlib.util, os, sys; sys.path[0] = os.path.dirname(sys.argv[1]); "
    'print(*importlib.util.find_spec("megatron.core").submodule_search_locations)'
)


def _core_folder(command: Command) -> str:
    """Return a word for megatron/core: in the checkout, or where a user's script would find it."""
    if command.folders:
        return quoted(Under(next(iter(command.folders)), "megatron/core"))
    return f"$(python3 -c {quoted(_CORE_FOLDER)} {quoted(command.entry_point)} 2>/dev/null || true)"


def _printed(word: Word) -> str:
    """Return a word for echo. A path is printed with its quoting, so that it can be pasted."""
    return f'"$(printf %q {quoted(word)})"' if isinstance(word, Under) else quoted(word)


def _refusal_lines(reason: Message) -> list[str]:
    lines = ['"Megatron $job_release cannot run this job."']
    lines += [" ".join(map(_printed, words)) for words in reason]
    return [*(f"echo {line} >&2" for line in lines), "exit 1"]


def _case_lines(case: ReleaseCase) -> list[str]:
    if case.refusal:
        return _refusal_lines(case.refusal)
    lines = [f"{ENTRY_VARIABLE}={quoted(case.entry_point)}"]
    if isinstance(script := case.entry_point, Under) and "/" in script.name:
        # Python looks for megatron only beside the script.
        lines.append(f'export PYTHONPATH=$PYTHONPATH:"${script.variable}"')
    return [*lines, f"job_arguments=({' '.join(one_flag_a_line(case.arguments))})"]


def _older_patterns(version: str) -> str:
    _, minor, patch, *_ = map(int, f"{version}.0".split("."))
    tens = [f"0.1[0-{min(minor - 11, 9)}]*", *(f"0.{n}*" for n in range(20, minor))]
    return " | ".join(["0.[0-9]", "0.[0-9].*", *tens, *(f"0.{minor}.{n}" for n in range(patch))])


def release_lines(command: Command) -> list[str]:
    """Return lines that set the script and begin `job_arguments`, or stop before any rank starts.

    A Megatron whose version cannot be read is taken for the recipe's own.
    """
    *earlier, last = command.release_cases
    own = command.release_cases[0].series[0]
    branches = [
        ("[!0-9]*", _refusal_lines(((f"Give {RELEASE_VARIABLE} as a number, such as {own}.",),))),
        (_older_patterns(command.first_version), _refusal_lines(command.if_too_old)),
        *((" | ".join(f"{x}*" for x in case.series), _case_lines(case)) for case in earlier),
        ("*", _case_lines(last)),
    ]
    version = f'{_VERSION_IN_FILE} "$job_core/package_info.py" 2>/dev/null || true'
    lines = [
        "",
        f"# Releases of Megatron differ. Set {RELEASE_VARIABLE} if yours misstates its version.",
        f"job_core={_core_folder(command)}",
        f"{VERSION_VARIABLE}=$({version})",
        f"job_release=${{{RELEASE_VARIABLE}:-${{{VERSION_VARIABLE}:-{own}}}}}",
        "case $job_release in",
    ]
    for pattern, body in branches:
        lines += [f"  {pattern})", *(f"    {line}" for line in body), "    ;;"]
    return [*lines, "esac"]
