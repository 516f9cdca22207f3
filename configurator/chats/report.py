"""What a start says about its conversations: those left out, and how often the rest are seen."""

import contextlib
import heapq
import itertools
import logging
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .index import LeftOut, left_out_of, lines_without_their_tools, open_chats
from .packing import Packing, Split
from .records import FORMS, REFUSED, TOO_LONG, ChatError

log = logging.getLogger("configurator")

_SHOWN = 10  # lines on the screen
_MANY_PASSES = 10


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _left_out(folder: Path, longest: int) -> Iterator[LeftOut]:
    chats = open_chats(folder)
    too_long = (
        LeftOut(
            int(chats.lines[n]),
            TOO_LONG,
            f"it has {chats.lengths[n]:,} tokens, and {longest:,} fit",
        )
        for n in np.flatnonzero(chats.lengths > longest)
    )
    return heapq.merge(left_out_of(folder), too_long)


def _listed(lines: Iterator[str], path: Path) -> str:
    """Write the lines to a file, and return the sentence that says so."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(f"{line}\n" for line in lines)
        draft.replace(path)
    except OSError as error:  # a cache that others wrote may be read-only
        with contextlib.suppress(OSError):
            draft.unlink()
        return f"They cannot all be listed in {path}: {error.strerror}. Set data_cache= elsewhere."
    return f"All are listed in {path}"


def report_left_out(name: str, folder: Path, packing: Packing) -> None:
    """Warn of the lines of the file `name` that are not trained on; refuse it if that is all."""
    lengths, longest = open_chats(folder).lengths, packing.longest
    usable = int((lengths <= longest).sum())
    kinds = Counter(left_out.kind for left_out in _left_out(folder, longest))
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())

    def lines() -> Iterator[str]:
        return (f"{name}: line {n}: {kind}: {why}" for n, kind, why in _left_out(folder, longest))

    details = [f"  {line}" for line in itertools.islice(lines(), _SHOWN)]
    if kinds:
        listing = folder.with_name(f"{folder.name}-left-out-at-{longest}.txt")
        details.append(f"  {_listed(lines(), listing)}")
    if len(lengths) > usable:
        details.append(f"  The longest has {lengths.max():,} tokens. A larger seq keeps more.")
    if not usable:
        advice = "Raise seq." if len(lengths) else FORMS
        if kinds and kinds.most_common(1)[0][0] == REFUSED:
            advice = "Change the conversations, or use a tokenizer whose template takes them."
        head = f"{name} has no conversation to train on ({counts or 'it is blank'}). {advice}"
        raise ChatError("\n".join([head, *details]))
    if kinds:
        total = _counted(usable + kinds.total(), "conversation")
        log.warning(
            "\n".join([f"{name}: left out {kinds.total():,} of {total}: {counts}.", *details])
        )
    ignored, first_line = lines_without_their_tools(folder)
    if ignored:
        log.warning(
            f"{name}: the chat template ignores the tools of {_counted(ignored, 'conversation')}, "
            f"first on line {first_line}. The model is trained without seeing them."
        )


def report_passes(name: str, packs: Split, samples: float) -> None:
    """Say what the file `name` comes to, in a run that draws `samples` sequences from it."""
    train, validation = packs
    tokens = int(train.chats.lengths[train.members].sum())
    held_out = f", and {len(validation.members):,} held out for validation" if validation else ""
    passes = samples / len(train)
    log.info(
        f"{name}: {_counted(len(train.members), 'conversation')} in "
        f"{_counted(len(train), 'sequence')}, {tokens / (len(train) * train.seq):.1%} full"
        f"{held_out}. The run makes {passes:,.{2 if passes >= 0.1 else 4}f} passes over them; "
        f"one pass takes {len(train) * train.seq:,} tokens."
    )
    if passes > _MANY_PASSES:
        log.warning(f"{name}: the model may learn so many passes by heart. Lower tokens for fewer.")
