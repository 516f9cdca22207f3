"""What the names and first lines of a recipe's data show to be wrong with its mode."""

import contextlib
import itertools
from collections.abc import Callable
from pathlib import Path

from configurator.chats.index import TEMPLATE_ADVICE
from configurator.chats.records import (
    FORMS,
    Record,
    Unusable,
    is_chat,
    is_jsonl,
    numbered_lines,
    record_of,
)
from configurator.errors import InputError, shown
from configurator.files.reading import path_exists, user_path
from configurator.recipes.schema import Recipe

_MOST_LINES, _MOST_CHARACTERS = 10_000, 2**22  # read in search of one record of the right kind
_TOKEN_SUFFIXES = (".bin", ".idx")
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates")


def check_chat_data(recipe: Recipe) -> None:
    """Refuse data of the wrong kind for the mode. Files on another machine go by their names."""
    training = recipe.training
    for source in training.data:
        path = user_path(source.path)
        if training.is_on_chats:
            _check_holds_chats(source.path, training.mode)
        elif is_jsonl(path) and any(map(is_chat, _instead_of(_is_text, path) or ())):
            raise InputError(
                f"{source.path} holds conversations, and mode={training.mode} trains on plain "
                "text. Set mode=sft or mode=lora, which train on the answers."
            )
    if training.is_on_chats and training.data:
        _check_tokenizer(training.tokenizer, training.mode)


def _is_text(record: Record) -> bool:
    return "text" in record


def _instead_of(is_wanted: Callable[[Record], bool], path: Path) -> list[Record] | None:
    """Return the objects on a file's first lines; None if one is wanted, or nothing is known."""
    records, characters = [], 0
    try:
        if not path.is_file():
            return None
        for _, line in itertools.islice(numbered_lines(path), _MOST_LINES):
            with contextlib.suppress(Unusable):
                records.append(record_of(line))
                if is_wanted(records[-1]):
                    return None
            if (characters := characters + len(line)) > _MOST_CHARACTERS:
                # One huge line is for the start to report.
                return None if is_jsonl(path) and line.startswith("{") and not records else records
    except OSError:
        return None
    return records


def _check_holds_chats(name: str, mode: str) -> None:
    path, needs = user_path(name), f"mode={mode} trains on conversations"
    suffix, for_text = path.suffix.lower(), "Set mode=finetune to train on every token of it"
    if suffix in _TOKEN_SUFFIXES or (path_exists(f"{name}.idx") and not path_exists(name)):
        raise InputError(f"{name} is Megatron's token files, and {needs}. {for_text}.")
    records = _instead_of(is_chat, path)
    if records is None and (suffix != ".txt" or path_exists(name)):
        return
    if any(map(_is_text, records or ())) or (suffix == ".txt" and not records):
        raise InputError(f"{name} is plain text, and {needs}. {for_text}.")
    if records:
        found = f"Its first object has the keys {shown(', '.join(records[0]) or 'none')}."
    elif is_jsonl(path):
        found = "No line is a JSON object. If it is one list, jq -c '.[]' makes lines of that."
    else:
        found = "Unpack it if it is compressed, or set mode=finetune if it is plain text."
    raise InputError(f"{name} has no conversation on its first lines, and {needs}. {found} {FORMS}")


def _check_tokenizer(name: str | None, mode: str) -> None:
    if not name:
        raise InputError(
            f"mode={mode} writes conversations with the tokenizer's chat template. "
            "Set tokenizer= to a Hugging Face name or folder that has one."
        )
    if name.endswith((".txt", ".model")) or (
        path_exists(name) and _lacks_template(user_path(name))
    ):
        raise InputError(f"tokenizer={name} has no chat template. {TEMPLATE_ADVICE}")


def _lacks_template(folder: Path) -> bool:
    try:
        if any((folder / name).exists() for name in _TEMPLATE_FILES):
            return False
        return b'"chat_template"' not in (folder / "tokenizer_config.json").read_bytes()
    except OSError:  # loading it will say what is wrong
        return False
