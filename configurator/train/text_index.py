"""Text, tokenised once into Megatron's .bin and .idx files."""

import itertools
import logging
import re
from pathlib import Path
from typing import Any

from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

from configurator.chats.cache import digest_of, published
from configurator.chats.records import ChatError, is_jsonl
from configurator.chats.tokenizer import load_tokenizer as load_checked
from configurator.errors import InputError
from configurator.recipes.schema import Recipe
from configurator.train.corpora import Vocabulary
from configurator.train.text_files import read_pieces

log = logging.getLogger("configurator")

_FORMAT = 1  # raise it when the same text would be indexed differently
_BATCH = 256  # documents that the tokenizer works on in parallel
_SENTENCE_END = re.compile(r"(?<=[.!?])(?=\s)|(?<=[\u3002\uff01\uff1f])|(?=\n\n)")


def load_tokenizer(recipe: Recipe) -> Any:
    try:
        return load_checked(recipe.training.tokenizer or "", recipe.model.vocab)
    except ChatError as error:
        raise InputError(str(error)) from None


def special_tokens(recipe: Recipe, tokenizer: Any) -> Vocabulary:
    """Return the token ids that the model's objective needs, under Megatron's names."""
    ids = tokenizer.get_vocab()
    size = max(ids.values()) + 1

    def refusal(what: str) -> InputError:
        return InputError(
            f"training.tokenizer={recipe.training.tokenizer} has no {what}, which the objective of "
            f"this {recipe.model.architecture} needs. Use a tokenizer made for such a model."
        )

    def first(*roles: str) -> int:
        for role in roles:
            if (token := getattr(tokenizer, f"{role}_token_id")) is not None:
                return int(token)
        raise refusal(f"{roles[0]} token")

    if recipe.model.architecture == "decoder":
        return Vocabulary(size, eod=first("eos", "sep"))
    if recipe.model.architecture == "encoder":
        return Vocabulary(size, mask=first("mask"), cls=first("cls"), sep=first("sep"))
    # Megatron's T5 uses BERT's tokenizer, whose spare ids serve as sentinels.
    for pattern in (r"\u2581?<extra_id_(\d+)>", r"\[unused(\d+)\]"):
        found = [(int(m[1]), ids[word]) for word in ids if (m := re.fullmatch(pattern, word))]
        if sentinels := tuple(token for _, token in sorted(found)):
            break
    sentinels = sentinels or tuple(range(size, recipe.model.vocab)[:100])
    if not sentinels:
        raise refusal("sentinels such as <extra_id_0>")
    return Vocabulary(
        size,
        bos=first("bos", "cls", "pad"),  # Google's T5 starts its decoder with padding
        eos=first("eos", "sep"),
        additional_special_tokens_ids=sentinels,
    )


def index_text(path: Path, recipe: Recipe, tokenizer: Any, cache_folder: Path) -> str:
    """Tokenize a text unless it is cached, and return the prefix of its .bin and .idx."""
    eod = longest = None
    if recipe.model.architecture == "decoder":
        eod = special_tokens(recipe, tokenizer).eod
    else:
        # Two sentences fit a sample, and Megatron skips documents with one above 512 tokens.
        longest = min((recipe.training.seq - 3) // 2, 512)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend:  # a call resets these, which would change the key of the next file
        backend.no_truncation()
        backend.no_padding()
    rules = (
        backend.to_str() if backend else (type(tokenizer), sorted(tokenizer.get_vocab().items()))
    )
    digest = digest_of(path, (_FORMAT, is_jsonl(path), eod, longest, rules))
    folder = cache_folder / f"text-{digest}"
    if folder.is_dir():
        log.info("reusing the index of %s in %s", path, folder)
    else:
        with published(folder) as draft:
            tokens = _write(path, tokenizer, eod, longest, draft / "tokens")
        log.info("indexed %s: %s tokens, in %s", path, f"{tokens:,}", folder)
    return str(folder / "tokens")


def _write(path: Path, tokenizer: Any, eod: int | None, longest: int | None, prefix: Path) -> int:
    def encode(texts: list[str]) -> list[list[int]]:
        return list(tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])

    dtype = DType.optimal_dtype(max(tokenizer.get_vocab().values()) + 1)
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    pieces, total = read_pieces(path), 0
    with builder.data_file:
        while batch := list(itertools.islice(pieces, _BATCH)):
            texts = [_SENTENCE_END.split(text) if longest else [text] for text, _ in batch]
            encoded = iter(encode([text for parts in texts for text in parts]))
            for piece, parts in zip(batch, texts, strict=True):
                rows = list(itertools.islice(encoded, len(parts)))
                if longest:
                    rows = [r[at : at + longest] for r in rows for at in range(0, len(r), longest)]
                elif piece.ends_document and eod is not None:
                    rows[0].append(eod)
                if tokens := [token for row in rows for token in row]:
                    builder.add_document(tokens, [len(row) for row in rows])
                    total += len(tokens)
    if not total:
        raise InputError(f"The data {path} is empty but for white space. Name a file with text.")
    builder.finalize(f"{prefix}.idx")
    return total
