"""What the names and first lines of a recipe's data show to be wrong with its mode."""

import itertools
from pathlib import Path
from typing import Any

from configurator.chats.index import TEMPLATE_ADVICE
from configurator.chats.records import FORMS, Unusable, is_chat, numbered_lines, record_of
from configurator.errors import InputError
from configurator.files.reading import path_exists, user_path
from configurator.recipes.schema import Recipe

_LINES_READ = 100
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates")


def check_chat_data(recipe: Recipe) -> None:
    """Refuse data of the wrong kind for the mode. Files on another machine go by their names."""
    training = recipe.training
    for source in training.data:
        path = user_path(source.path)
        records = _first_records(path)
        if training.is_on_chats:
            _check_holds_chats(source.path, records, training.mode)
        elif records and any(map(is_chat, records)) and not any("text" in x for x in records):
            raise InputError(
                f"{source.path} holds conversations, and mode={training.mode} trains on plain "
                "text. Set mode=sft or mode=lora, which train on the answers."
            )
    if training.is_on_chats and training.data:
        _check_tokenizer(training.tokenizer, training.mode)


def _first_records(path: Path) -> list[dict[str, Any]] | None:
    """Return the JSON objects among the first lines; None if the file cannot be read here."""
    try:
        if not path.is_file():
            return None
        records = []
        for _, line in itertools.islice(numbered_lines(path), _LINES_READ):
            try:
                records.append(record_of(line))
            except Unusable:
                if len(line) > 2**20:  # no JSONL, and reading on could take long
                    break
        return records
    except OSError:
        return None


def _check_holds_chats(name: str, records: list[dict[str, Any]] | None, mode: str) -> None:
    if records and any(map(is_chat, records)):
        return
    suffix = Path(name).suffix.lower()
    if suffix in (".bin", ".idx") or (records is None and path_exists(f"{name}.idx")):
        kind = "Megatron's token files"
    elif any("text" in x for x in records or ()) or (suffix in (".txt", ".md") and not records):
        kind = "plain text"
    elif records is None or suffix in (".jsonl", ".ndjson"):
        return  # a start reads all lines, and says what is wrong with each
    elif suffix == ".json":
        raise InputError(
            f"{name} does not have one conversation a line. {FORMS} "
            "If it is one JSON list, jq -c '.[]' makes lines of it."
        )
    else:
        raise InputError(
            f"{name} does not begin with conversations, which mode={mode} trains on. Unpack it if "
            f"it is compressed, or set mode=finetune if it is plain text. {FORMS}"
        )
    raise InputError(
        f"{name} is {kind}, and mode={mode} trains on conversations. "
        f"Set mode=finetune to train on every token of it. For mode={mode}: {FORMS}"
    )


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
