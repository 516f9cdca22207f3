"""A recipe's data as endless datasets, in which sample i is the same under every layout."""

import hashlib
import logging
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch.distributed as dist
from megatron.core.datasets import helpers
from megatron.core.datasets.indexed_dataset import IndexedDataset
from numpy.typing import NDArray
from torch.utils.data import Dataset

from configurator.chats import packing
from configurator.chats.cache import published
from configurator.chats.index import index_chats, open_chats
from configurator.chats.records import ChatError
from configurator.chats.report import report_left_out, report_passes
from configurator.errors import InputError
from configurator.files.reading import user_path
from configurator.recipes.schema import DataSource, Recipe
from configurator.train import corpora, text_index
from configurator.train.corpora import Sample, Vocabulary
from configurator.train.data_files import check_data, indexed_prefix
from configurator.train.disks import writes_for_others

log = logging.getLogger("configurator")

_BLEND_PERIOD = 2**20  # samples after which a blend's pattern of sources repeats
_TOKENS_CHECKED_AT_START = 2**24  # of a .bin; the rest are checked as they are read
_INDEXING_TIME = timedelta(days=2)
_SYNTHETIC = "The synthetic data"


class Corpus(NamedTuple):
    train: Dataset[Sample]
    validation: Dataset[Sample] | None


class _Source(NamedTuple):
    name: str
    weight: float
    tokens: Any  # an IndexedDataset, or a stand-in for one
    documents: int


class _Passes(NamedTuple):
    """The training and validation datasets of one source, each a single pass."""

    name: str
    weight: float
    train: Any
    validation: Any | None


class _Epochs(Dataset[Sample]):
    """One indexed pass, repeated in fresh orders, so that start-up ignores the run's length."""

    def __init__(self, one_pass: Any, name: str, recipe: Recipe) -> None:
        self.one_pass, self.name = one_pass, name
        self.model, self.seed = recipe.model, recipe.training.seed
        self._orders: dict[int, NDArray[np.int64]] = {}

    def __getitem__(self, index: int) -> Sample:
        epoch, place = divmod(int(index), len(self.one_pass))
        if epoch:  # the first is shuffled already
            if epoch not in self._orders:
                rng = np.random.default_rng([self.seed, epoch])
                self._orders = {epoch: rng.permutation(len(self.one_pass))}
            place = int(self._orders[epoch][place])
        if isinstance(self.one_pass, packing.Packs):
            sample = self.one_pass[place]
        else:
            sample = corpora.read_sample(self.one_pass, self.model.architecture, place, epoch)
        for key in ("tokens", "labels"):
            _check_ids(sample[key], self.name, self.model.vocab)
        return sample


class _Blend(Dataset[Sample]):
    """Megatron's blending order, repeated: its BlendedDataset would index the whole run."""

    def __init__(self, parts: list[tuple[_Epochs, float]]) -> None:
        self.datasets = [dataset for dataset, _ in parts]
        weights = np.array([weight for _, weight in parts], np.float64)
        self.sources = np.zeros(_BLEND_PERIOD, np.int16)
        self.places = np.zeros(_BLEND_PERIOD, np.int64)
        helpers.build_blending_indices(
            self.sources, self.places, weights / weights.sum(), len(parts), _BLEND_PERIOD, False
        )
        self.counts = np.bincount(self.sources, minlength=len(parts))

    def __getitem__(self, index: int) -> Sample:
        period, place = divmod(int(index), _BLEND_PERIOD)
        source = int(self.sources[place])
        return self.datasets[source][period * int(self.counts[source]) + int(self.places[place])]


def build_corpus(recipe: Recipe, cache_folder: Path) -> Corpus:
    """Return the training and validation data. All ranks call it; one writes the cache."""
    check_data(recipe)
    # A group of its own, because tokenising can outlast the time limit of the training's group.
    group = dist.new_group(backend="gloo", timeout=_INDEXING_TIME)
    try:
        read = _passes_over_chats if recipe.training.is_on_chats else _passes_over_text
        sources = read(recipe, cache_folder, group)
    finally:
        dist.destroy_process_group(group)

    train, validation = [], []
    for name, weight, kept, held_out in sources:
        train.append((_Epochs(kept, name, recipe), weight))
        if held_out is not None:
            validation.append((_Epochs(held_out, name, recipe), weight))
        elif recipe.training.validation.share and dist.get_rank() == 0:
            log.warning(
                "%s is too small to hold out a share of %g for validation; all is trained on.",
                name,
                recipe.training.validation.share,
            )
    return Corpus(_blended(train), _blended(validation) if validation else None)


def _passes_over_chats(recipe: Recipe, cache_folder: Path, group: Any) -> list[_Passes]:
    training = recipe.training
    rules = packing.Packing(training.seq, training.seed, training.validation.share)
    if not training.data:
        chats = packing.synthetic_chats(recipe.model.vocab, training.seq)
        return [_Passes(_SYNTHETIC, 1.0, *packing.split(chats, rules))]
    folders = _written_for_all(
        group, cache_folder, lambda: _index_chats(recipe, rules, cache_folder)
    )
    samples = training.samples_after(training.steps)
    weights, passes = sum(source.weight for source in training.data), []
    for source, folder in zip(training.data, folders, strict=True):
        _wait_for(folder)
        packs = packing.split(open_chats(folder), rules)
        if dist.get_rank() == 0:
            report_passes(source.path, packs, samples * source.weight / weights)
        passes.append(_Passes(source.path, source.weight, *packs))
    return passes


def _index_chats(recipe: Recipe, rules: packing.Packing, cache_folder: Path) -> list[Path]:
    tokenizer, folders = text_index.load_tokenizer(recipe), []
    try:
        for source in recipe.training.data:
            folders.append(index_chats(user_path(source.path), tokenizer, cache_folder))
            report_left_out(source.path, folders[-1], rules)
    except ChatError as error:
        raise InputError(str(error)) from None
    return folders


def _passes_over_text(recipe: Recipe, cache_folder: Path, group: Any) -> list[_Passes]:
    if recipe.training.data:
        prefixes, vocabulary = _written_for_all(
            group, cache_folder, lambda: _prepare(recipe, cache_folder)
        )
        sources = [
            _open(recipe, *pair) for pair in zip(recipe.training.data, prefixes, strict=True)
        ]
    else:
        tokens, vocabulary, documents = corpora.synthetic_tokens(recipe)
        sources = [_Source(_SYNTHETIC, 1.0, tokens, documents)]
    folders = [cache_folder / _index_name(recipe, source, vocabulary) for source in sources]

    def index_samples() -> None:
        for source, folder in zip(sources, folders, strict=True):
            if not folder.is_dir():
                with published(folder) as draft:
                    _split(recipe, source, vocabulary, draft)

    _written_for_all(group, cache_folder, index_samples)
    passes = []
    for source, folder in zip(sources, folders, strict=True):
        _wait_for(folder)
        parts = _split(recipe, source, vocabulary, folder)
        passes.append(_Passes(source.name, source.weight, *parts))
    return passes


def _prepare(recipe: Recipe, cache_folder: Path) -> tuple[list[str], Vocabulary]:
    """Tokenize any text, and return each source's .bin/.idx prefix and the special tokens."""
    is_decoder = recipe.model.architecture == "decoder"
    given = [(source.path, indexed_prefix(source.path)) for source in recipe.training.data]
    for path, prefix in given:
        if prefix:
            _check_ids(_first_tokens(prefix), path, recipe.model.vocab)
    if is_decoder and all(prefix for _, prefix in given):
        return [str(prefix) for _, prefix in given], Vocabulary(recipe.model.vocab)
    tokenizer = text_index.load_tokenizer(recipe)
    vocabulary = text_index.special_tokens(recipe, tokenizer)
    return [
        prefix or text_index.index_text(user_path(path), recipe, tokenizer, cache_folder)
        for path, prefix in given
    ], vocabulary


def _first_tokens(prefix: str) -> NDArray[Any]:
    dtype = IndexedDataset(prefix).index.dtype
    return np.fromfile(f"{prefix}.bin", dtype, count=_TOKENS_CHECKED_AT_START)


def _check_ids(ids: NDArray[Any], name: str, vocab: int) -> None:
    if len(wrong := ids[(ids < 0) | (ids >= np.int64(vocab))]):
        raise InputError(
            f"{name} holds the token id {wrong.max()}, outside model.vocab={vocab}. "
            "Raise model.vocab, or tokenise the data with this model's tokenizer."
        )


def _open(recipe: Recipe, source: DataSource, prefix: str) -> _Source:
    _wait_for(Path(prefix).parent)
    tokens = IndexedDataset(prefix)
    return _Source(source.path, source.weight, tokens, corpora.count_documents(recipe, tokens))


def _blended(parts: list[tuple[_Epochs, float]]) -> Dataset[Sample]:
    return parts[0][0] if len(parts) == 1 else _Blend(parts)


def _written_for_all(group: Any, cache_folder: Path, work: Callable[[], Any]) -> Any:
    """Run `work` once for each disk; every rank gets rank 0's result, or its refusal."""
    own = None
    if writes_for_others():
        try:
            # Megatron's datasets write a missing index only on what they take for rank 0.
            with mock.patch.object(dist, "get_rank", lambda *_, **__: 0):
                own = work()
        except InputError as error:
            own = error
        except OSError as error:
            advice = "Check the permissions and the free space."
            own = InputError(f"Cannot index the data into {cache_folder}: {error}. {advice}")
    first = [own]
    dist.broadcast_object_list(first, src=0, group=group)
    for outcome in (first[0], own):
        if isinstance(outcome, InputError):
            raise outcome
    dist.barrier(group)  # for the writers of other disks
    return first[0]


def _wait_for(folder: Path) -> None:
    """Wait until a folder is visible. NFS can take a minute to show another node's writes."""
    deadline = time.monotonic() + 70
    while not folder.is_dir():
        if time.monotonic() > deadline:
            raise InputError(
                f"Rank {dist.get_rank()} cannot see {folder}, which rank 0 wrote. "
                "Put the run in a folder that all nodes share."
            )
        time.sleep(1)


def _index_name(recipe: Recipe, source: _Source, vocabulary: Vocabulary) -> str:
    """Return a sample index's cache name. It depends on document lengths, not on tokens."""
    model, training = recipe.model, recipe.training
    objective = (model.architecture, model.sentence_head, training.mask_probability, vocabulary)
    cut = (training.seq, training.decoder_seq, training.seed, training.validation.share)
    digest = hashlib.sha256(repr((objective, cut, source.documents)).encode())
    digest.update(source.tokens.sequence_lengths)
    digest.update(getattr(source.tokens, "document_indices", b""))
    return f"samples-{digest.hexdigest()[:24]}"


def _split(
    recipe: Recipe, source: _Source, vocabulary: Vocabulary, folder: Path
) -> tuple[Any, Any | None]:
    """Return the training and validation datasets. The last documents are held out.

    There is no validation set if a single document is already far above the share.
    """
    share, count = recipe.training.validation.share, source.documents

    def over(documents: range) -> Any | None:
        return corpora.one_pass(recipe, source.tokens, vocabulary, documents, folder)

    if (cut := count - packing.held_out_count(count, share)) < count:
        held_out = over(range(cut, count))
        if held_out is not None and (kept := over(range(cut))) is not None:
            return kept, held_out
    if (whole := over(range(count))) is not None:
        return whole, None
    if recipe.model.architecture == "decoder":
        raise InputError(
            f"{source.name} has {source.tokens.sequence_lengths.sum():,} tokens, and one sample "
            f"takes seq + 1 = {recipe.training.seq + 1:,}. Add data, or lower seq."
        )
    raise InputError(
        f"{source.name} has no document that makes a sample: that takes sentences of at most 512 "
        "tokens, and two of them for a sentence head. Add longer documents; make .bin files "
        "with Megatron's --split-sentences."
    )
