"""A script or a list of flags as a `Launched`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from configurator.errors import InputError, shown
from configurator.shell import launch_line
from configurator.shell.allocation import pbs_as_sbatch_words, sbatch_words
from configurator.shell.commands import Shell
from configurator.shell.launch_line import (
    Launched,
    NoLaunchFound,
    Start,
    Unresolved,
    Word,
    variable_key,
)
from configurator.shell.state import GAP, Budget
from configurator.shell.syntax import Unclosed
from configurator.shell.variables import Variables

MAX_ARGUMENTS = 999

# In a list, only spaces end a word: nobody quotes the | of a pipeline layout there.
_LISTED_WORD = re.compile(
    r"""\#.*|((?:\\.|"(?:\\[\s\S]|[^"\\])*"|'[^']*'|\$\(\(.{0,200}?\)\)|[^\s\\])+)"""
)


def _shell(path: Path, given: Mapping[str, str]) -> Shell:
    for name, value in given.items():
        is_position = re.fullmatch(r"[1-9][0-9]{0,2}", name)
        if not (is_position or re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
            raise InputError(
                f"{shown(name)}={shown(value)} names neither a variable "
                f"nor an argument from 1 to {MAX_ARGUMENTS}."
            )
    return Shell(path, Variables({name: GAP.sub("?", v) for name, v in given.items()}, Budget()))


def read_flags(path: Path, text: str, given: Mapping[str, str]) -> Launched:
    shell = _shell(path, given)
    shell.read("")
    words: list[Word] = []
    for written in filter(None, _LISTED_WORD.findall(GAP.sub("?", text))):
        try:
            words += map(shell.gaps.word, shell.words.fields(written))
        except Unclosed:
            raise InputError(f"a quote or bracket is never closed in {shown(written)}.") from None
    return Launched("flags", words=tuple(words))


def _read(path: Path, text: str, given: Mapping[str, str]) -> tuple[Launched, Word | None]:
    """Return what a script launches, and the launcher's --node-rank."""
    shell, sbatch = _shell(path, given), sbatch_words(text)
    nodes = launch_line.count_of(sbatch, "--nodes")
    tasks_per_node = launch_line.count_of(sbatch, "--ntasks-per-node")
    all_tasks = nodes * tasks_per_node if type(nodes) is type(tasks_per_node) is int else None
    set_by_slurm = {
        "SLURM_JOB_ID": sbatch and shell.gaps.unknown("${SLURM_JOB_ID}"),
        "SLURM_NNODES": nodes,
        "SLURM_JOB_NUM_NODES": nodes,
        "SLURM_GPUS_ON_NODE": launch_line.gpus_of_slurm(sbatch),
        "SLURM_GPUS_PER_NODE": launch_line.flag_value(sbatch, "--gpus-per-node"),
        "SLURM_NTASKS_PER_NODE": tasks_per_node,
        "SLURM_NTASKS": launch_line.count_of(sbatch, "--ntasks") or all_tasks,
    }
    for name, value in set_by_slurm.items():
        if value:
            shell.variables.set(name, str(value))
            shell.variables.state.exported[name] = None
    shell.read(text)

    commands: dict[tuple[Word, ...], Start] = {}
    for start in shell.starts:
        commands.setdefault(tuple(map(shell.gaps.word, start.words)), start)
    if not commands:
        hints = "".join(f" {note}" for note in list(shell.notes)[:3])
        if names := shell.gaps.names("".join(shell.unknown_commands))[:5]:
            keys = " ".join(f"{variable_key(name)}=" for name in names)
            hints = f" Some of its commands are unknown without {keys}.{hints}"
        raise NoLaunchFound(
            f"{path}: starts no command with Megatron's flags, such as --num-layers.{hints}"
        )
    command = max(commands, key=launch_line.megatron_score)
    start = commands[command]
    env = {name: value for name, value in start.env.items() if name not in set_by_slurm}
    launched = launch_line.launched_by(command, env, sbatch or pbs_as_sbatch_words(text))

    notes = [*shell.notes, *launched.notes]
    used = start.words[len(command) - len(launched.words) :]
    others = any(words[-len(used) :] != command[-len(used) :] for words in commands)
    told = "".join(used) + start.doubts * others
    notes += [note for gap in shell.gaps.within(told) for note in gap.notes]
    if others:
        notes.append(
            f"The script has {len(commands)} different launches, "
            f"and the first at {start.place} was read."
        )
    launched = replace(launched, notes=tuple(dict.fromkeys(notes))[:20])
    launched = replace(launched, unread_sources=tuple(shell.unread_sources)[:3])
    return launched, launch_line.flag_value(command[: -len(used) or None], "--node-rank")


def read_script(path: Path, text: str, given: Mapping[str, str]) -> Launched:
    text = GAP.sub("?", text)
    launched, rank = _read(path, text, given)
    nodes, per_node = launched.nodes, launched.gpus_per_node
    if not (isinstance(rank, Unresolved) and isinstance(per_node, Unresolved)):
        return launched
    if not isinstance(nodes, int) or len(rank.names) != 1 or per_node.names != rank.names:
        return launched
    # The nodes differ by their rank, as where the last is not full.
    first, inner, last = (
        _read(path, text, {**given, rank.names[0]: str(node)})[0].gpus_per_node
        for node in (0, max(nodes - 2, 0), nodes - 1)
    )
    if not (isinstance(first, int) and isinstance(last, int) and first == inner):
        return launched
    return replace(launched, gpus_per_node=first, gpus=first * (nodes - 1) + last)
