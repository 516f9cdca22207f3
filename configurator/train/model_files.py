"""The files of a Hugging Face folder other than its weights: configs and the tokenizer."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from configurator.errors import InputError
from configurator.files.checkpoint_folders import Checkpoint
from configurator.files.reading import path_exists, user_path
from configurator.huggingface.model_types import text_model_in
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

_NAME_ONE = (
    "Add tokenizer= with its folder or a Hugging Face repository that can be reached, or "
    "tokenizer=null to write none."
)


class Tokenizer(NamedTuple):
    files: Files
    token_ids: dict[str, int]  # of bos, eos and pad; none where the origin's configs have them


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
    if files and origin and digest_of(files) == origin.tokenizer_digest:
        return Tokenizer(files, {})
    vocab = checkpoint.recipe.model.vocab
    if isinstance(found, str):
        token_ids = _token_ids(found, f"The tokenizer {found}", vocab)  # this may download it
        return Tokenizer(local_tokenizer(found), token_ids)
    with tempfile.TemporaryDirectory() as folder:
        # A tokenizer that names no class of its own takes that of the model beside it.
        config = {CONFIG_FILE: json_bytes(origin.config)} if origin else {}
        write_files(Path(folder), files | config)
        return Tokenizer(files, _token_ids(folder, "The run's tokenizer", vocab))


def _token_ids(name: str, title: str, vocab: int) -> dict[str, int]:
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
            "one that it was trained with."
        )
    ids = {x: getattr(tokenizer, x) for x in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return {key: number for key, number in ids.items() if number is not None}


def model_files(
    config: Mapping[str, Any], dtype: str, origin: Origin | None, tokenizer: Tokenizer | None
) -> Files:
    """Return the folder's small files, by name. `dtype` is torch's name for the weights' type."""
    files, token_ids = tokenizer or ({}, {})
    config = _with_values(config, dtype, token_ids)
    text_config = text_model_in(config).config
    generation = {
        k: x for k, x in text_config.items() if k.endswith("s_token_id") and x is not None
    }
    if origin and origin.generation is not None:
        generation = origin.generation
    generation = _with_ids(generation, token_ids)
    return {
        **(
            origin.other_files
            if origin and origin.config["model_type"] == config["model_type"]
            else {}
        ),
        **files,
        **({GENERATION_FILE: json_bytes(generation)} if generation else {}),
        CONFIG_FILE: json_bytes(config),
    }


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
