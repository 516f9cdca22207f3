"""The files of a Hugging Face folder other than its weights: configs and the tokenizer."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from configurator.errors import InputError
from configurator.files.checkpoint_folders import Checkpoint
from configurator.files.reading import path_exists, user_path
from configurator.huggingface.model_types import text_model_in
from configurator.huggingface.writing import TOKEN_IDS, ids_in
from configurator.train.model_origin import (
    CONFIG_FILE,
    GENERATION_FILE,
    Files,
    Origin,
    digest_of,
    json_bytes,
    local_tokenizer,
    lost_init,
    tokenizer_of,
    write_files,
)

_TOKENIZER_CONFIG = "tokenizer_config.json"
_NAME_ONE = (
    "Add tokenizer= with its folder or a Hugging Face repository that can be reached, or "
    "tokenizer=null to write none."
)


class Tokenizer(NamedTuple):
    files: Files
    token_ids: dict[str, int]  # empty for the origin's tokenizer, whose configs have them
    end_of_turn: int | None = None  # the token that ended each answer in training


def tokenizer_for(
    checkpoint: Checkpoint, origin: Origin | None, given: str | None, init: Path | None
) -> Tokenizer | None:
    """Return the tokenizer that was given, or else the run's. An empty name asks for none."""
    found = tokenizer_of(checkpoint) if given is None else given
    has_moved = found is None or found == lost_init(checkpoint)  # with the folder that held it
    if init and has_moved and given is None:
        found = tokenizer_of(init)
    if not found:
        return None
    files = found if isinstance(found, dict) else local_tokenizer(found)
    is_origins = files and origin and digest_of(files) == origin.tokenizer_digest
    has_chatted = checkpoint.recipe.training.is_on_chats and checkpoint.progress.step > 0
    if is_origins and not has_chatted:
        return Tokenizer(files, {})
    vocab = checkpoint.recipe.model.vocab
    if isinstance(found, str):
        tokenizer = _load_for_export(found, f"The tokenizer {found}", vocab)
        files = local_tokenizer(found)  # that may have downloaded it
    else:
        with tempfile.TemporaryDirectory() as folder:
            # A tokenizer that names no class of its own takes that of the model beside it.
            config = {CONFIG_FILE: json_bytes(origin.config)} if origin else {}
            write_files(Path(folder), files | config)
            tokenizer = _load_for_export(folder, "The run's tokenizer", vocab)
    token_ids = {} if is_origins else ids_in({x: getattr(tokenizer, x) for x in TOKEN_IDS})
    return Tokenizer(files, token_ids, _end_of_turn(tokenizer) if has_chatted else None)


def _load_for_export(name: str, title: str, vocab: int) -> Any:
    from transformers import AutoTokenizer  # takes seconds

    source = str(user_path(name)) if path_exists(name) else name
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # each of its back ends has errors of its own
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        raise InputError(f"{title} cannot be loaded ({cause}). {_NAME_ONE}") from None
    if not local_tokenizer(name):  # from a config.json alone, transformers builds an empty one
        raise InputError(f"{title} has no files, such as tokenizer.json. {_NAME_ONE}")
    if (size := max(tokenizer.get_vocab().values()) + 1) > vocab:
        raise InputError(
            f"{title} has {size:,} tokens, and the model only {vocab:,}. Set tokenizer= to the "
            "one that it was trained with, or tokenizer=null to write none."
        )
    return tokenizer


def _end_of_turn(tokenizer: Any) -> int | None:
    """Return the first special token that the chat template writes after an answer."""
    answer = "Paris"
    chat = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": answer}]
    try:
        after = tokenizer.apply_chat_template(chat, tokenize=False).partition(answer)[2]
    except Exception:  # there may be no template, and one may raise anything
        return None
    added = tokenizer.get_added_vocab()
    return next((added[x] for x in tokenizer.tokenize(after) if x in added and x.strip()), None)


def model_files(
    config: Mapping[str, Any], dtype: str, origin: Origin | None, tokenizer: Tokenizer | None
) -> Files:
    """Return the folder's small files, by name. `dtype` is torch's name for the weights' type."""
    tokenizer = tokenizer or Tokenizer({}, {})
    config = _with_values(config, dtype, tokenizer.token_ids)
    files = {**tokenizer.files, CONFIG_FILE: json_bytes(config)}
    if generation := _generation_config(config, origin, tokenizer):
        files[GENERATION_FILE] = json_bytes(generation)
    if origin is None:
        return files
    files |= _with_new_length(tokenizer.files, _positions_of(origin.config), _positions_of(config))
    is_same_type = origin.config["model_type"] == config["model_type"]
    return origin.other_files | files if is_same_type else files


def _generation_config(
    config: Mapping[str, Any], origin: Origin | None, tokenizer: Tokenizer
) -> dict[str, Any]:
    own = origin.generation if origin else None
    values = _with_ids(own or ids_in(text_model_in(config).config), tokenizer.token_ids)
    ends = values.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
    # A base model's config stops at the end of a text only, so it would talk past its turn.
    if tokenizer.end_of_turn not in (None, *ends):
        values["eos_token_id"] = [tokenizer.end_of_turn, *ends]
    return values


def _positions_of(config: Mapping[str, Any]) -> Any:
    return text_model_in(config).config.get("max_position_embeddings")


def _with_new_length(tokenizer: Files, before: Any, now: Any) -> Files:
    """Return the tokenizer's config, if it would truncate at the length that the model had."""
    if not (before and now and now > before):
        return {}
    config = json.loads(tokenizer.get(_TOKENIZER_CONFIG, b"{}"))
    if config.get("model_max_length") != before:
        return {}
    return {_TOKENIZER_CONFIG: json_bytes(config | {"model_max_length": now})}


def _with_ids(config: Mapping[str, Any], ids: dict[str, int]) -> dict[str, Any]:
    """Return the config with these token ids. A list of end tokens that has the id stays whole."""
    listed = {key for key in ids if isinstance(config.get(key), list) and ids[key] in config[key]}
    return {**config, **{key: number for key, number in ids.items() if key not in listed}}


def _with_values(config: Mapping[str, Any], dtype: str, ids: dict[str, int]) -> dict[str, Any]:
    # transformers 5 renamed torch_dtype, and the servers that load such folders read either.
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype", "torch_dtype"]
    changed = _with_ids(config, ids) | dict.fromkeys(keys, dtype)
    if isinstance(text := config.get("text_config"), dict):
        changed["text_config"] = _with_values(text, dtype, ids)
    return changed
