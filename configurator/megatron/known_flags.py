"""The flags that each release of Megatron-LM takes, and those that earlier ones took.

tests/support/real_megatron/flag_table.py writes known_flags.txt from each release's own parser.
"""

import csv
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from configurator.megatron.releases import NEWEST, OLDEST, at_least
from configurator.recipes.schema import MEGATRON_RELEASES

TABLE_FILE = Path(__file__).with_name("known_flags.txt")
# Flags that still parse and no longer do what they say, with the first such release.
IGNORED_FROM = {"--rampup-batch-size": "0.18"}
# Choices that some releases parse, and then refuse or fail to build.
REFUSED_IN = {
    ("--cross-entropy-fusion-impl", "te"): ("0.18.2", "0.19.2"),
    ("--position-embedding-type", "yarn"): ("0.18.2",),
}
# Flags from before the oldest release, with their successors.
RENAMED = {
    "--batch-size": "--micro-batch-size",
    "--warmup": "--lr-warmup-fraction",
    "--model-parallel-size": "--tensor-model-parallel-size",
    "--layernorm-epsilon": "--norm-epsilon",
    "--expert-parallel-size": "--expert-model-parallel-size",
    "--activations-checkpoint-method": "--recompute-method",
    "--activations-checkpoint-num-layers": "--recompute-num-layers",
    "--checkpoint-num-layers": "--recompute-num-layers",
    "--distribute-checkpointed-activations": "--distribute-saved-activations",
    "--standalone-embedding-stage": "--account-for-embedding-in-pipeline-split",
    "--use-custom-fsdp": "--use-megatron-fsdp",
    "--local_rank": "--local-rank",
    # These have no successor: what they asked for is now the default, or is gone.
    **dict.fromkeys(
        (
            "--data-impl",
            "--DDP-impl",
            "--mmap-warmup",
            "--no-contiguous-buffers-in-local-ddp",
            "--use-contiguous-buffers-in-ddp",
            "--no-query-key-layer-scaling",
            "--overlap-p2p-communication",
            "--no-delay-grad-reduce",
            "--delay-param-gather",
            "--log-batch-size-to-tensorboard",
            "--no-log-learnig-rate-to-tensorboard",
            "--pipeline-model-parallel-split-rank",
            "--checkpoint-activations",
            "--fp8-hybrid",
            "--fp8-e4m3",
        ),
        "",
    ),
}
# Of those, the ones that Megatron's parser still has, so as to refuse them by name.
PARSED_TO_REFUSE = ("--batch-size", "--warmup", "--model-parallel-size", "--checkpoint-activations")
# Switches that became flags with values.
BECAME = {
    "--checkpoint-activations": {
        "--recompute-granularity": "full",
        "--recompute-method": "uniform",
        "--recompute-num-layers": "1",
    },
    "--fp8-hybrid": {"--fp8-format": "hybrid"},
    "--fp8-e4m3": {"--fp8-format": "e4m3"},
}


class Known(NamedTuple):
    flag: str  # its first spelling
    takes: str  # how many values: a number, + or *
    kind: str  # int, float, or empty for text
    default: str  # of its argument, which another flag may also set
    choices: tuple[str, ...]
    dest: str  # its name in a log
    stores: bool  # of a switch: whether it turns its argument on

    @property
    def most_values(self) -> float:
        return int(self.takes) if self.takes.isdigit() else float("inf")

    @property
    def fewest_values(self) -> int:
        return int(self.takes) if self.takes.isdigit() else int(self.takes == "+")


@functools.cache
def _stored_rows() -> list[list[str]]:
    return list(csv.reader(TABLE_FILE.read_text(encoding="utf-8").splitlines()[1:]))


def rows_of(release: str) -> Iterator[tuple[str, ...]]:
    """Yield the rows of the table that hold for a release, without their first and last release."""
    holds = functools.cache(
        lambda first, last: at_least(release, first or OLDEST) and at_least(last or NEWEST, release)
    )
    return (tuple(row) for *row, first, last in _stored_rows() if holds(first, last))


@functools.cache
def known_flags(release: str) -> dict[str, Known]:
    """Return a release's flags by every spelling, without those that it parses only to refuse."""
    table: dict[str, Known] = {}
    for spellings, takes, kind, default, choices, dest, turns in rows_of(release):
        flag = spellings.split()[0]
        if flag not in RENAMED:
            details = (takes, kind, default, tuple(choices.split()), dest or dest_of(flag))
            table |= dict.fromkeys(spellings.split(), Known(flag, *details, turns != "off"))
    return table


@functools.cache
def flags_of_any_release() -> dict[str, Known]:
    """Return every flag as the newest release that has it knows it."""
    return {x: known for release in MEGATRON_RELEASES for x, known in known_flags(release).items()}


def is_ignored(flag: str, release: str) -> bool:
    return flag in IGNORED_FROM and at_least(release, IGNORED_FROM[flag])


def _takes(release: str, flag: str, value: str | None) -> bool:
    known = known_flags(release).get(flag)
    if not known or is_ignored(flag, release) or release in REFUSED_IN.get((flag, value or ""), ()):
        return False
    return value is None or not known.choices or value in known.choices


def releases_with(flag: str, value: str | None = None) -> list[str]:
    """Return the releases that act on a flag, and that take this value of it if one is given."""
    return [release for release in MEGATRON_RELEASES if _takes(release, flag, value)]


def gone_flags(words: Iterable[str], release: str) -> list[str]:
    """Return the flags among the words that another release acts on, and this one does not.

    Where only the choice of a value is lacking, it follows its flag: "--optimizer lion".
    """
    gone, flag = [], ""
    for word in words:
        value: str | None = word
        if word.startswith("--"):
            flag, equals, rest = word.partition("=")
            value = rest if equals else None
        if not _takes(release, flag, value) and releases_with(flag, value):
            gone.append(f"{flag} {value}" if _takes(release, flag, None) else flag)
    return list(dict.fromkeys(gone))


def oldest_release(words: Iterable[str]) -> str:
    """Return the oldest release that takes these flags, or else the one that lacks the fewest."""
    words = list(words)
    if not gone_flags(words, OLDEST):
        return OLDEST
    return min(MEGATRON_RELEASES, key=lambda release: len(gone_flags(words, release)))


def dest_of(flag: str) -> str:
    return flag[2:].replace("-", "_")
