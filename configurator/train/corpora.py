"""Builds Megatron's dataset for one pass over a corpus, for each training objective."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from megatron.core.datasets import bert_dataset, gpt_dataset, t5_dataset
from megatron.core.datasets.utils import Split
from numpy.typing import NDArray

from configurator.recipes.schema import Recipe
from configurator.train import masking

Sample = dict[str, NDArray[Any]]

_COMMON = {"labels": "labels", "loss_mask": "loss_mask"}
_MEGATRON_KEYS = {
    "decoder": {"tokens": "tokens"},
    "encoder": {"tokens": "text", **{key: key for key in ("types", "padding_mask", "is_random")}},
    "encoder_decoder": {
        "tokens": "text_enc",
        "padding_mask": "enc_mask",
        "decoder_tokens": "text_dec",
        "decoder_padding_mask": "dec_mask",
    },
}


@dataclass(frozen=True)
class Vocabulary:
    """What Megatron's datasets ask of a tokenizer, under their names.

    It has no `pad`: they then pad with -1, and never take a real token for padding.
    """

    vocab_size: int
    eod: int | None = None
    cls: int | None = None
    sep: int | None = None
    mask: int | None = None
    bos: int | None = None
    eos: int | None = None
    additional_special_tokens_ids: tuple[int, ...] = ()  # T5's sentinels

    @property
    def inv_vocab(self) -> dict[int, str]:
        """Empty: only Megatron's own masking needs spellings, and masking.py replaces it."""
        return {}

    @property
    def unique_identifiers(self) -> str:
        return repr(self)


def _spans_to_mask(config: Any, tokens: list[int], span_lengths: Any, rng: Any) -> list[list[int]]:
    """Choose spans to mask: never a separator, and at least one token, or the loss is 0/0."""
    ids, special = np.array(tokens), config.tokenizer
    candidates = np.flatnonzero((ids != special.cls) & (ids != special.sep))
    budget = max(round(len(tokens) * config.masking_probability), 1)
    return masking.choose_spans(candidates, span_lengths(len(candidates), rng), budget, rng)


class _MaskedTokens(bert_dataset.BERTMaskedWordPieceDataset):  # type: ignore[misc]
    def _create_masked_lm_predictions(self, tokens: list[int], _: int, rng: Any) -> Any:
        spans = _spans_to_mask(self.config, tokens, masking.bert_span_lengths, rng)
        positions = [position for span in spans for position in span]
        ids, special = np.array(tokens, np.int64), self.config.tokenizer
        labels = ids[positions]
        ids[positions] = masking.hidden_for_bert(labels, special.mask, special.vocab_size, rng)
        return ids, positions, labels, None, None


class _CorruptedSpans(t5_dataset.T5MaskedWordPieceDataset):  # type: ignore[misc]
    def _create_masked_lm_predictions(self, tokens: list[int], _: int, rng: Any) -> Any:
        """Keep the spans that fit the decoder and have a sentinel; Megatron crashes on more."""
        spans = _spans_to_mask(self.config, tokens, masking.t5_span_lengths, rng)
        sentinels = len(self.config.tokenizer.additional_special_tokens_ids)
        room, kept = self.config.sequence_length_decoder - 1, []
        for span in spans[:sentinels]:  # they come in a random order
            if room < 2:
                break
            positions = span[: room - 1]
            kept.append((positions, [tokens[position] for position in positions]))
            room -= 1 + len(positions)
        return tokens, None, None, None, sorted(kept)


class _CountingSentences:
    """Stands in for an IndexedDataset. Each document counts through a few ids of its own."""

    documents, sentences, cycle = 512, 32, 8

    def __init__(self, words: range, seq: int) -> None:
        self.words = words
        self.length = min(max(seq // 8, 1), 512)  # Megatron skips longer sentences
        per_document = max(self.sentences, 4 * seq // self.length)
        count = self.documents * per_document
        self.sequence_lengths = np.full(count, self.length, np.int32)
        self.document_indices = np.arange(0, count + 1, per_document, dtype=np.int64)

    def __getitem__(self, number: int) -> NDArray[np.int64]:
        document, sentence = divmod(number, int(self.document_indices[1]))
        steps = (sentence * self.length + np.arange(self.length)) % self.cycle
        return self.words.start + (document % 16 * self.cycle + steps) % len(self.words)


def synthetic_tokens(recipe: Recipe) -> tuple[Any, Vocabulary, int]:
    """Return a learnable synthetic corpus, its vocabulary, and its number of documents."""
    vocab, seq = recipe.model.vocab, recipe.training.seq
    if recipe.model.architecture == "decoder":
        vocabulary = Vocabulary(vocab, eod=0)
        mock = gpt_dataset.MockGPTLowLevelDataset(vocabulary)
        return mock, vocabulary, min(len(mock), max(512, seq))  # 2,000 samples or more
    sentinels = range(4, 4 + min(100, vocab // 4))
    vocabulary = Vocabulary(
        vocab, cls=1, sep=2, mask=3, bos=1, eos=2, additional_special_tokens_ids=tuple(sentinels)
    )
    sentences = _CountingSentences(range(sentinels.stop, vocab), seq)
    return sentences, vocabulary, sentences.documents


def count_documents(recipe: Recipe, tokens: Any) -> int:
    if recipe.model.architecture == "decoder":
        return len(tokens.sequence_lengths)
    return len(tokens.document_indices) - 1


def one_pass(
    recipe: Recipe, tokens: Any, vocabulary: Vocabulary, documents: range, folder: Path
) -> Any | None:
    """Return Megatron's dataset over these documents, or None if they make no sample.

    Rank 0 writes the sample index into `folder` unless it is there; the others only read it.
    """
    model, training = recipe.model, recipe.training
    if not documents:
        return None
    settings = {
        "random_seed": training.seed,
        "sequence_length": training.seq,
        "tokenizer": vocabulary,
        "path_to_cache": str(folder),
    }
    masked = {
        "masking_probability": training.mask_probability,
        "short_sequence_probability": 0.1,  # as in Megatron's scripts
        "masking_do_full_word": False,
        "masking_do_permutation": False,
        "masking_use_longer_ngrams": False,
    }
    if model.architecture == "decoder":
        if tokens.sequence_lengths[documents.start : documents.stop].sum() <= training.seq:
            return None
        kind = gpt_dataset.GPTDataset if training.data else gpt_dataset.MockGPTDataset
        config = gpt_dataset.GPTDatasetConfig(
            **settings,
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,
        )
    elif model.architecture == "encoder":
        kind = _MaskedTokens
        config = bert_dataset.BERTMaskedWordPieceDatasetConfig(
            **settings,
            **masked,
            masking_max_ngram=masking.LONGEST_BERT_SPAN,
            masking_use_geometric_distribution=False,
            classification_head=model.sentence_head,
        )
    else:
        kind = _CorruptedSpans
        config = t5_dataset.T5MaskedWordPieceDatasetConfig(
            **settings,
            **masked,
            masking_max_ngram=masking.LONGEST_T5_SPAN,
            masking_use_geometric_distribution=True,
            sequence_length_decoder=training.decoder_seq,
        )
    indices = np.arange(documents.start, documents.stop, dtype=np.int32)
    # The masked datasets repeat until they have the samples asked for: for ever, if none is usable.
    samples = None
    if model.architecture != "decoder":
        if not _has_usable_document(recipe, tokens, documents):
            return None
        samples = 1  # met by the first pass, which is always finished
    # Megatron names its index files after the path, and not after the documents.
    return kind(tokens, str(documents), indices, samples, Split.train, config)


def _has_usable_document(recipe: Recipe, tokens: Any, documents: range) -> bool:
    """Return whether any document gives a sample, by `build_mapping` in helpers.cpp."""
    fewest = 2 if recipe.model.architecture == "encoder" and recipe.model.sentence_head else 1
    for number in documents:
        first, stop = tokens.document_indices[number : number + 2]
        lengths = tokens.sequence_lengths[first:stop]
        if len(lengths) >= fewest and (len(lengths) == 1 or lengths.max() <= 512):
            return True
    return False


def read_sample(dataset: Any, architecture: str, index: int, epoch: int) -> Sample:
    if epoch and architecture != "decoder":
        # Masks are drawn from seed + index, so this gives each epoch its own.
        dataset = copy.copy(dataset)
        dataset.config = copy.copy(dataset.config)
        dataset.config.random_seed += epoch * len(dataset)
    theirs = dataset[index]
    keys = _MEGATRON_KEYS[architecture] | _COMMON
    # Padding is -1 in some of Megatron's arrays.
    sample = {ours: np.array(theirs[key], np.int64) for ours, key in keys.items()}
    for array in sample.values():
        array[array == -1] = 0
    if not sample["loss_mask"].any():  # nothing but separators; a loss over no tokens is 0/0
        sample["loss_mask"][0], sample["labels"][0] = 1, sample["tokens"][0]
    sample["loss_mask"] = sample["loss_mask"].astype(np.float32)
    return sample
