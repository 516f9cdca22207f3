"""A file of conversations, tokenised once into a cache."""

import bisect
import json
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .cache import digest_of, published
from .records import (
    MALFORMED,
    REFUSED,
    ChatError,
    Conversation,
    Unusable,
    called_name,
    conversation_of,
    numbered_lines,
)
from .template import ChatTemplate, Rendered

log = logging.getLogger("configurator")

_FORMAT = 1  # raise it when the same file would be indexed differently
_BATCH_CHARACTERS = 2**20  # that the tokenizer works on in parallel
_SECONDS_BETWEEN_NOTES = 30
_ARRAYS = {"tokens": np.uint32, "counted": np.bool_, "lengths": np.int64, "lines": np.int64}
_LEFT_OUT, _FACTS = "left-out.jsonl", "facts.json"

TEMPLATE_ADVICE = (
    "Set tokenizer= to the model's instruction-tuned version, or put a chat_template.jinja into "
    "a copy of the tokenizer's folder."
)


class Chats(NamedTuple):
    """Tokenised conversations, end to end."""

    tokens: NDArray[np.uint32]
    counted: NDArray[np.bool_]  # whether predicting that token counts in the loss
    lengths: NDArray[np.int64]
    lines: NDArray[np.int64]  # of the file


class LeftOut(NamedTuple):
    line: int
    kind: str
    reason: str


def index_chats(path: Path, tokenizer: Any, cache_folder: Path) -> Path:
    """Return the folder of the file's tokens, which is written unless it is there."""
    template = _template_of(tokenizer)
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()  # a call resets these, which would change the key of the next file
    backend.no_padding()
    rules = (backend.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map)
    digest = digest_of(path, (_FORMAT, rules, _sanitizes(tokenizer)))
    folder = cache_folder / f"chats-{digest}"
    if folder.is_dir():
        log.info("reusing the index of %s in %s", path, folder)
    else:
        with published(folder) as draft:
            _write(path, tokenizer, template, draft)
        log.info("indexed %s in %s", path, folder)
    return folder


def open_chats(folder: Path) -> Chats:
    def array(name: str) -> NDArray[Any]:
        path, dtype = folder / f"{name}.bin", _ARRAYS[name]
        return np.memmap(path, dtype, "r") if path.stat().st_size else np.zeros(0, dtype)

    return Chats(*map(array, Chats._fields))


def left_out_of(folder: Path) -> Iterator[LeftOut]:
    with (folder / _LEFT_OUT).open(encoding="ascii") as file:
        yield from (LeftOut(*json.loads(line)) for line in file)


def lines_without_their_tools(folder: Path) -> tuple[int, int]:
    """Return how many conversations have tools that the template ignores, and the first line."""
    facts = json.loads((folder / _FACTS).read_text(encoding="ascii"))
    return facts["tools_ignored"], facts["first_line"]


def _sanitizes(tokenizer: Any) -> bool:
    """Whether `apply_chat_template` spells out the special tokens that a message quotes."""
    return bool(getattr(tokenizer, "sanitize_control_tokens", False))


def _template_of(tokenizer: Any) -> ChatTemplate:
    name = f"The tokenizer {tokenizer.name_or_path}"
    if not getattr(tokenizer, "chat_template", None):
        raise ChatError(f"{name} has no chat template. {TEMPLATE_ADVICE}")
    if not getattr(tokenizer, "is_fast", False):
        raise ChatError(
            f"{name} cannot tell where its tokens lie in the text, which finding the answers "
            "needs. Set tokenizer= to a folder with tokenizer.json."
        )
    try:
        return ChatTemplate(tokenizer)
    except Unusable as error:
        raise ChatError(
            f"{name} cannot write a question and its answer, since {error.reason}. "
            f"{TEMPLATE_ADVICE}"
        ) from None
    except ImportError as error:
        raise ChatError(f"{error} Run: pip install jinja2") from None


class _Line(NamedTuple):
    number: int
    conversation: Conversation
    rendered: Rendered


def _batches(path: Path, template: ChatTemplate) -> Iterator[list[_Line | LeftOut]]:
    batch: list[_Line | LeftOut] = []
    characters = 0
    for number, line in numbered_lines(path):
        try:
            conversation = conversation_of(line)
            rendered = template.render(conversation)
            rendered.text.encode()
            batch.append(_Line(number, conversation, rendered))
        except Unusable as error:
            batch.append(LeftOut(number, error.kind, error.reason))
        except UnicodeEncodeError:
            batch.append(LeftOut(number, MALFORMED, "it has half of a surrogate pair"))
        characters += len(line)
        if characters > _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _counted(encoding: Any, rendered: Rendered, added: set[int]) -> NDArray[np.bool_]:
    """Return which tokens overlap an answer. One that straddles its edge counts."""
    places, chars = range(len(encoding)), encoding.token_to_chars
    counted = np.zeros(len(places), np.bool_)
    for start, stop in rendered.answers:
        first = bisect.bisect_right(places, start, key=lambda place: chars(place)[1])
        end = bisect.bisect_left(places, stop, key=lambda place: chars(place)[0])
        if first < end and chars(first)[0] < start and encoding.ids[first] in added:
            first += 1  # the prompt's last token, which has swallowed white space
        counted[first:end] = True
    counted[:1] = False  # nothing predicts it
    return counted


def _write(path: Path, tokenizer: Any, template: ChatTemplate, folder: Path) -> None:
    added, sanitizes = set(tokenizer.get_added_vocab().values()), _sanitizes(tokenizer)
    facts, noted = {"tools_ignored": 0, "first_line": 0}, time.monotonic()

    def arrays(line: _Line, encoding: Any) -> dict[str, Any]:
        tokens, counted = encoding.ids, _counted(encoding, line.rendered, added)
        if not counted.any():
            raise Unusable(REFUSED, "its answers make no token")
        if sanitizes:
            messages, options = template.arguments(line.conversation)
            if tokens != tokenizer.apply_chat_template(messages, return_dict=False, **options):
                raise Unusable(REFUSED, "a message quotes a special token")
        if any(called_name(x) not in line.rendered.text for x in line.conversation.tools or ()):
            facts["tools_ignored"] += 1
            facts["first_line"] = facts["first_line"] or line.number
        return {"tokens": tokens, "counted": counted, "lengths": len(tokens), "lines": line.number}

    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in _ARRAYS}
        left_out = stack.enter_context((folder / _LEFT_OUT).open("w", encoding="ascii"))
        for batch in _batches(path, template):
            texts = [line.rendered.text for line in batch if isinstance(line, _Line)]
            encodings = iter(_encoded(tokenizer, texts))
            for line in batch:
                if isinstance(line, _Line):
                    try:
                        for name, values in arrays(line, next(encodings)).items():
                            files[name].write(np.asarray(values, _ARRAYS[name]).tobytes())
                        continue
                    except Unusable as error:
                        line = LeftOut(line.number, error.kind, error.reason)
                left_out.write(json.dumps(line) + "\n")
            if time.monotonic() - noted > _SECONDS_BETWEEN_NOTES:
                log.info("indexing %s: at line %s", path, f"{batch[-1][0]:,}")
                noted = time.monotonic()
    (folder / _FACTS).write_text(json.dumps(facts), encoding="ascii")


def _encoded(tokenizer: Any, texts: list[str]) -> list[Any]:
    if not texts:
        return []
    options = {"sanitize_control_tokens": False} if _sanitizes(tokenizer) else {}
    encoded = tokenizer(
        texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **options
    )
    return list(encoded.encodings)
