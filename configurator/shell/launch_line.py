"""The command that starts the job: its entry point, its words, and where it runs."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from configurator.errors import InputError

_MEGATRON_FLAG = re.compile(
    r"--(?:(?:encoder-)?num-layers|hidden-size|num-attention-heads|(?:encoder-)?seq-length"
    r"|max-position-embeddings|(?:micro|global)-batch-size|train-(?:iters|samples)|yaml-cfg"
    r"|(?:tensor|pipeline)-model-parallel-size)(?==|$)"
)
_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
_LAUNCHERS = (*_TORCHRUN, "deepspeed")
# What may stand between a launcher and the entry point; the switches take no value.
_LAUNCHER_FLAG = re.compile(
    r"--?(?:n(?:nodes|proc-per-node|um-nodes|um-gpus)|node-rank|master-\w+|rdzv-\w+|max-restarts"
    r"|tee|role|log-dir|redirects|hostfile|include|exclude|launcher|local-ranks-filter|u|m|)"
)
_SWITCHES = ("--", "--standalone", "--use-env", "--no-python", "--module", "-m", "-u")
SWIFT = "megatron"  # ms-swift's program, whose first word is one of these
_SWIFT_COMMANDS = ("sft", "pt", "rlhf")
_SWIFT_SIZES = {"NNODES": "--nnodes", "NPROC_PER_NODE": "--nproc-per-node"}
_SHORT_FLAGS = {"-N": "--nodes", "-n": "--ntasks", "-G": "--gpus"}
_COUNT = re.compile(r"(?:[A-Za-z][\w.-]*:)*([1-9][0-9]{0,8})(?:[-:]\1)?")  # also a100:8, and 4:4


class Unresolved(NamedTuple):
    text: str  # the word as written, as far as it could be expanded
    names: tuple[str, ...]  # the variables that would settle it; "1" stands for $1


Word = str | Unresolved


class NoLaunchFound(InputError):
    """The file could be read, and starts nothing with Megatron's flags."""


@dataclass(frozen=True)
class Launched:
    kind: str  # "script", "flags" or "log"
    entry_point: Word | None = None
    words: tuple[Word, ...] = ()  # the entry point's arguments; a log has none
    logged: Mapping[str, Any] = field(default_factory=dict)  # a log's, by argparse's names
    nodes: int | Unresolved | None = None
    gpus_per_node: int | Unresolved | None = None
    gpus: int | None = None  # the total, where it is not known as nodes times gpus_per_node
    gpus_are_assumed: bool = False  # neither the file nor a key gives their number
    env: Mapping[str, str] = field(default_factory=dict)  # what the script passes to the job
    notes: tuple[str, ...] = ()  # what was assumed, in whole sentences
    unread_sources: tuple[str, ...] = ()  # the notes on sourced files that were not found
    unread: tuple[str, ...] = ()  # settings that have no flag, and may change memory or legality


class Start(NamedTuple):
    """A command with Megatron's flags, as the shell reader meets it. Texts may hold gaps."""

    words: tuple[str, ...]
    env: Mapping[str, str]
    place: str
    doubts: str


def text_of(word: Word) -> str:
    return word if isinstance(word, str) else word.text


def variable_key(name: str) -> str:
    """Return how a script's variable is spelled on our command line."""
    return name if re.fullmatch(r"[A-Z_][A-Z0-9_]*|[0-9]+", name) else f"var.{name}"


def _flag(word: Word) -> str:
    name = text_of(word).partition("=")[0].replace("_", "-")
    return _SHORT_FLAGS.get(name, name)


def _program(word: Word) -> str:
    return text_of(word).rpartition("/")[2]


def _swift_index(words: Sequence[Word]) -> int | None:
    """Return where ms-swift's `megatron sft` or the like starts, and None for other commands."""
    for index, (program, command) in enumerate(itertools.pairwise(words)):
        if _program(program) == SWIFT and command in _SWIFT_COMMANDS:
            return index
    return None


def swift_size_words(words: Sequence[str], env: Mapping[str, object]) -> list[str]:
    """Return the flags of torchrun that an ms-swift command makes of its variables."""
    sizes = _SWIFT_SIZES if _swift_index(words) is not None else {}
    return [f"{flag}={env[name]}" for name, flag in sizes.items() if env.get(name)]


def megatron_score(words: Sequence[Word]) -> int:
    """Return how much a command looks like Megatron's training, and 0 if it is something else."""
    if _swift_index(words) is not None:
        return 1
    flags = {found[0] for word in words if (found := _MEGATRON_FLAG.match(text_of(word)))}
    is_named = any(re.fullmatch(r"pretrain_\w+\.py", _program(word)) for word in words)
    is_started = any(re.search(r"python|torchrun|deepspeed", text_of(word)) for word in words)
    # Its flags may all be in variables that could not be resolved.
    is_hidden = is_named and is_started and isinstance(words[-1], Unresolved)
    if len(flags) > 2 or "--num-layers" in flags or (is_named and flags) or is_hidden:
        return len(flags) + is_named
    return 0


def _entry_index(words: Sequence[Word]) -> int:
    """Return the index of the word before the job's first argument."""
    if (swift := _swift_index(words)) is not None:
        return swift
    texts = [*map(text_of, words), ""]
    end = next((n for n, text in enumerate(texts) if _MEGATRON_FLAG.match(text)), len(words))
    scripts = [n for n in range(end) if texts[n].endswith(".py") and not texts[n].startswith("-")]
    for index in scripts:
        # A wrapper is followed by the real script, or by the flags of a launcher.
        wraps = texts[index + 1].endswith(".py") or _LAUNCHER_FLAG.fullmatch(
            _flag(texts[index + 1])
        )
        if index == scripts[-1] or not wraps:
            return index
    started = [n for n in range(end) if _program(words[n]) in _LAUNCHERS or "python" in texts[n]]
    for index in range(max(started, default=-1) + 1, end):
        before, following = texts[index - 1], _flag(texts[index + 1])
        is_value = before.startswith("-") and "=" not in before and _flag(before) not in _SWITCHES
        ends_launcher = following.startswith("--") and not _LAUNCHER_FLAG.fullmatch(following)
        if ends_launcher and not is_value and not texts[index].startswith("-"):
            return index
    return end - 1


def flag_value(words: Sequence[Word], *flags: str) -> Word | None:
    """Return the last value of any of the flags, after a space or an equals sign."""
    for index in reversed(range(len(words))):
        word = words[index]
        if _flag(word) in flags:
            _, joined, value = text_of(word).partition("=")
            if joined:
                return value if isinstance(word, str) else word._replace(text=value)
            return words[index + 1] if index + 1 < len(words) else None
        if isinstance(word, str) and _SHORT_FLAGS.get(word[:2]) in flags and word[2:].isdigit():
            return word[2:]
    return None


def count_of(words: Sequence[Word], *flags: str) -> int | Unresolved | None:
    value = flag_value(words, *flags)
    if not isinstance(value, str):
        return value
    count = _COUNT.fullmatch(value[:100])
    return int(count[1]) if count else None


def gpus_of_slurm(words: Sequence[Word]) -> int | Unresolved | None:
    """Return the GPUs that Slurm's flags ask for on each node."""
    resources = text_of(flag_value(words, "--gres") or "")
    gres = count_of(words, "--gres") if resources.startswith("gpu") else None
    return count_of(words, "--gpus-per-node") or gres


class Size(NamedTuple):
    nodes: int | Unresolved | None
    gpus_per_node: int | Unresolved | None
    gpus: int | None


def _size(before: Sequence[Word], sbatch: Sequence[Word], notes: list[str]) -> Size:
    """Return the job's size. The innermost launcher decides, and outer ones fill in the rest."""

    def after(*programs: str) -> Sequence[Word]:
        starts = [n for n, word in enumerate(before) if _program(word) in programs]
        return before[starts[-1] :] if starts else ()

    own, mpi, srun = after(*_LAUNCHERS), after("mpirun", "mpiexec"), after("srun", "sbatch")
    mpi, srun = mpi[: len(mpi) - len(own)], srun[: len(srun) - len(own)]
    slurm = [*sbatch, *srun]
    nodes = [count_of(own or before, "--nnodes", "--num-nodes")]
    per_node = [count_of(own or before, "--nproc-per-node", "--num-gpus")]
    totals = [count_of(slurm, "--gpus")]
    if own and _program(own[0]) in _TORCHRUN and all(isinstance(word, str) for word in own):
        nodes.append(None if flag_value(own, "--nnodes") else 1)  # torchrun's defaults
        per_node.append(None if flag_value(own, "--nproc-per-node") else 1)
    if not own and not per_node[0]:  # each task is a rank
        mapping = re.match(
            r"ppr:(\d{1,4}):node", text_of(flag_value(mpi, "--map-by", "-map-by") or "")
        )
        per_node.append(count_of(mpi, "-npernode", "--npernode", "-ppn", "--ppn", "--nodes"))
        per_node += [int(mapping[1]) if mapping else None, count_of(slurm, "--ntasks-per-node")]
        totals[:0] = [count_of(mpi, "-np", "--np", "--ntasks"), count_of(slurm, "--ntasks")]

    def first(
        counts: list[int | Unresolved | None], allocated: int | Unresolved | None, what: str
    ) -> int | Unresolved | None:
        count = next(filter(None, counts), None)
        if isinstance(count, Unresolved) and isinstance(allocated, int):
            if isinstance(rank := flag_value(own, "--node-rank"), Unresolved) and (
                rank.names == count.names
            ):
                return count  # the nodes differ, so the allocation says too little
            notes.append(f"{count.text} is not known, so the header's {allocated} {what} are used.")
            return allocated
        return count or allocated

    node_count = first(nodes, count_of(slurm, "--nodes"), "nodes")
    gpus_per_node = first(per_node, gpus_of_slurm(slurm), "GPUs a node")
    total = next(filter(None, totals), None)
    if isinstance(node_count, int) and isinstance(gpus_per_node, int):
        if own or not isinstance(total, int) or total == node_count * gpus_per_node:
            return Size(node_count, gpus_per_node, None)
        return Size(None, None, total)
    if isinstance(total, Unresolved):
        return Size(node_count or total, gpus_per_node, None)
    return Size(node_count, gpus_per_node, total)


def launched_by(command: Sequence[Word], env: Mapping[str, str], sbatch: Sequence[str]) -> Launched:
    """`sbatch` holds the words of the #SBATCH lines."""
    entry = _entry_index(command)
    before, words, notes = command[: max(entry, 0)], command[entry + 1 :], list[str]()
    if any(_program(word) in _TORCHRUN for word in before):  # it fills in a string.Template
        words = [word.replace("$$", "$") if isinstance(word, str) else word for word in words]
    texts = (word for word in before if isinstance(word, str))
    prefixed = (re.fullmatch(r"([A-Z_][A-Z0-9_]*)=(.*)", text, re.DOTALL) for text in texts)
    nodes, gpus_per_node, gpus = _size(before, sbatch, notes)
    return Launched(
        "script",
        entry_point=command[entry] if entry >= 0 else None,
        words=tuple(words),
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        gpus=gpus,
        env={**env, **{found[1]: found[2] for found in prefixed if found}},
        notes=tuple(notes),
    )
