"""Write a job's conversations as the packed Parquet files that Megatron-Bridge reads.

    python3 -m PACKAGE.for_bridge SETTINGS.json

The files go into a folder beside the settings. Every node may run it at once.
"""

import contextlib
import itertools
import json
import logging
import math
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .index import index_chats, open_chats
from .packing import Packing, Packs, split, synthetic_chats
from .records import ChatError
from .report import report_left_out, report_passes
from .tokenizer import load_tokenizer

log = logging.getLogger("configurator")

FOLDER, TRAINING_FILE, VALIDATION_FILE = "packed-chats", "training.parquet", "validation.parquet"
TOKENIZER_FOLDER = "tokenizer"
_FORMAT = 1  # raise it when the same settings would give other rows
_KEY = b"made_from"  # in a file's metadata
_FEWEST_BLENDED_ROWS = 1000  # shares are rounded to whole rows
_GROUP_TOKENS = 2**16  # Bridge reads a whole row group for each sample


class Settings(NamedTuple):
    sources: Sequence[tuple[str, float]]  # paths and weights; none for synthetic data
    tokenizer: str | None
    vocab: int
    seq: int
    seed: int
    validation_share: float
    alignment: int
    gbs: int
    samples: int  # that the run draws
    trunk_samples: int  # a branch needs the very file of its trunk
    cache: str | None


Blend = list[tuple[Packs, float]]


def row_counts(blend: Blend, gbs: int, most: int) -> list[int]:
    """Return the rows that each source gives to a file, which Bridge shuffles and repeats.

    A file holds a batch at least. A blend goes on until every source is through, or the run.
    """
    sizes = [len(packs) for packs, _ in blend]
    if len(blend) == 1:
        return [sizes[0] * math.ceil(gbs / sizes[0])]
    shares = [weight / sum(weight for _, weight in blend) for _, weight in blend]
    whole = max(size / share for size, share in zip(sizes, shares, strict=True))
    rows = max(min(whole, max(most, sum(sizes))), gbs, _FEWEST_BLENDED_ROWS)
    return [math.ceil(round(rows * share, 6)) for share in shares]


def bridge_row(sample: dict[str, NDArray[Any]], padding: int, eos: int | None) -> dict[str, Any]:
    """Return a sample as Bridge stores it: each sequence with one token more, for its last label.

    Bridge takes an end-of-text token without loss at the end of a sequence for a gap, and
    FlashAttention runs no pack with gaps. So such tokens give their places to the final padding.
    """
    tokens, loss_mask = sample["tokens"], sample["loss_mask"]
    bounds = [*np.flatnonzero(sample["positions"] == 0).tolist(), len(tokens)]
    ids, masks = [], []
    for start, stop in itertools.pairwise(bounds):
        if not loss_mask[start:stop].any():  # the final padding
            break
        while tokens[stop - 1] == eos and not loss_mask[stop - 1]:
            stop -= 1
        ids.append(np.append(tokens[start:stop], sample["labels"][stop - 1]))
        masks.append(np.append(loss_mask[start:stop], 0))
    if rest := len(tokens) - sum(len(sequence) - 1 for sequence in ids):
        ids.append(np.full(rest + 1, padding))
        masks.append(np.zeros(rest + 1))
    return {
        "input_ids": np.concatenate(ids).astype(np.int32),
        "loss_mask": np.concatenate(masks).astype(np.int8),
        "seq_start_id": np.cumsum([0, *map(len, ids[:-1])], dtype=np.int32),
    }


def _write(path: Path, rows: Iterator[dict[str, Any]], seq: int, key: bytes) -> None:
    """Write the rows unless they are there. A rename shows readers only whole files."""
    import pyarrow as pa  # comes with Bridge
    import pyarrow.parquet as pq

    with contextlib.suppress(OSError, ValueError):  # missing or damaged
        if (pq.read_schema(path).metadata or {}).get(_KEY) == key:
            return
    types = {"input_ids": pa.int32(), "loss_mask": pa.int8(), "seq_start_id": pa.int32()}
    schema = pa.schema({name: pa.list_(kind) for name, kind in types.items()}, {_KEY: key})
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
            while group := list(itertools.islice(rows, max(_GROUP_TOKENS // seq, 1))):
                writer.write_table(pa.Table.from_pylist(group, schema))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _stand_in_tokenizer() -> Any:
    """Return a tokenizer for synthetic packs: NullTokenizer lacks the `eos_id` Bridge needs."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"<eos>": 0, "<unk>": 1}, "<unk>"))
    options = {"tokenizer_object": words, "eos_token": "<eos>"}
    return PreTrainedTokenizerFast(**options)  # type: ignore[no-untyped-call]


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Leave a copy for Bridge, whose runner starts in another folder than the job does."""
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as draft:
        for file in map(Path, tokenizer.save_pretrained(draft)):
            own = folder / file.relative_to(draft)
            if file.is_file() and not (own.is_file() and own.read_bytes() == file.read_bytes()):
                own.parent.mkdir(parents=True, exist_ok=True)
                file.replace(own)


def _blends(settings: Settings, packing: Packing, indexes: list[Path]) -> tuple[Blend, Blend]:
    """Return the packs for training and for validation, and report on each source."""
    if not settings.sources:
        chats = synthetic_chats(settings.vocab, packing.longest)
        packs = split(chats, packing)
        return [(packs.train, 1)], [(packs.validation or packs.train, 1)]
    train, validation = [], []
    weights = sum(weight for _, weight in settings.sources)
    for (name, weight), folder in zip(settings.sources, indexes, strict=True):
        report_left_out(name, folder, packing)
        packs = split(open_chats(folder), packing)
        report_passes(name, packs, settings.samples * weight / weights)
        train.append((packs.train, weight))
        if packs.validation:
            validation.append((packs.validation, weight))
    if packing.validation_share and not validation:
        log.warning(
            "The data is too small to hold out a share for validation. Bridge validates on the "
            "conversations that it trains on."
        )
    return train, validation or train


def prepare(settings: Settings, job_folder: Path) -> None:
    def expanded(path: str) -> Path:
        return Path(os.path.expanduser(path))  # noqa: PTH111  (Path's raises on an unknown ~name)

    cache = expanded(settings.cache) if settings.cache else job_folder / "data-cache"
    if settings.sources:
        tokenizer = load_tokenizer(settings.tokenizer or "", settings.vocab)
    else:
        tokenizer = _stand_in_tokenizer()
    indexes = [index_chats(expanded(name), tokenizer, cache) for name, _ in settings.sources]
    eos = tokenizer.eos_token_id
    packing = Packing(
        settings.seq,
        settings.seed,
        settings.validation_share,
        settings.alignment,
        padding=int(eos == 0),
        # An aligned conversation cannot give up a place, so it ends with padding: see `bridge_row`.
        spare=int(settings.alignment > 1),
    )
    train, validation = _blends(settings, packing, indexes)
    _save_tokenizer(tokenizer, job_folder / FOLDER / TOKENIZER_FOLDER)
    files = {TRAINING_FILE: train}
    if settings.validation_share:
        files[VALIDATION_FILE] = validation
    for name, blend in files.items():
        counts = row_counts(blend, settings.gbs, settings.trunk_samples if blend is train else 0)
        rows = (
            bridge_row(packs[number % len(packs)], packing.padding, eos)
            for (packs, _), count in zip(blend, counts, strict=True)
            for number in range(count)
        )
        key = repr((_FORMAT, [x.name for x in indexes], settings.vocab, packing, counts))
        _write(job_folder / FOLDER / name, rows, settings.seq, key.encode())


def main() -> None:
    import fcntl  # only where jobs run; planning reads this module on any system

    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    path = Path(sys.argv[1])
    try:
        settings = Settings(**json.loads(path.read_text(encoding="utf-8")))
        (path.parent / FOLDER).mkdir(exist_ok=True)
        (path.parent / FOLDER / ".gitignore").write_text("*\n", encoding="ascii")
        with (path.parent / FOLDER / ".lock").open("a") as lock:
            # Without locks, as on some network disks, every node writes the same files.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            prepare(settings, path.parent)
    except ChatError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(
            f"Cannot pack the conversations: {error}. Check that this node can read the data, "
            "and can write to the job's folder and to data_cache."
        )
    except ImportError as error:
        sys.exit(f"Cannot pack the conversations: {error}. Run this where Megatron-Bridge runs.")


if __name__ == "__main__":
    main()
