"""What a checkpoint keeps of the Hugging Face folder that its run began from, and its tokenizer.

With these few files, a checkpoint converts after that folder has moved, and on another machine.
"""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from configurator.errors import InputError
from configurator.files.checkpoint_folders import Checkpoint, find_checkpoint
from configurator.files.reading import path_exists, read_json, user_path
from configurator.huggingface.weight_headers import Stored, stored_tensors
from configurator.recipes.schema import Recipe

Files = dict[str, bytes]  # by relative path

CONFIG_FILE, GENERATION_FILE = "config.json", "generation_config.json"
TOKENIZER_FILES = (
    *("tokenizer.*", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "tokenization_*.py"),
    *("spiece.model", "sentencepiece*.model", "tiktoken.model", "*.tiktoken"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)
PROCESSOR_FILES = "*processor_config.json"  # of a multimodal model
# What a new model replaces in a folder.
MODEL_FILES = (
    *(CONFIG_FILE, GENERATION_FILE, PROCESSOR_FILES, *TOKENIZER_FILES),
    *("model*.safetensors", "pytorch_model*.bin", "*model.*.index.json"),
)
# In a checkpoint.
_ORIGIN_FOLDER, _TOKENIZER_FOLDER, _CONTENTS_FILE = "origin", "tokenizer", "contents.json"


class Origin(NamedTuple):
    """A Hugging Face folder's configs and tensor shapes, without its weights or tokenizer."""

    folder: Path  # where it was
    config: dict[str, Any]
    generation: dict[str, Any] | None
    other_files: Files  # its processors, and its own code
    tensors: list[Stored]
    tokenizer_digest: str


def files_in(folder: Path, *patterns: str) -> Files:
    paths = sorted({path for x in patterns for path in folder.glob(x) if path.is_file()})
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def digest_of(files: Files) -> str:
    return hashlib.sha256(b"".join(files[name] for name in sorted(files))).hexdigest()


def json_bytes(document: Mapping[str, Any]) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


def read_origin(path: Path) -> Origin:
    """Read a Hugging Face folder, named by itself or by a file of weights in it."""
    folder = _folder_of(path)
    digest = digest_of(files_in(folder, *TOKENIZER_FILES))
    tensors = []
    with contextlib.suppress(InputError):  # they may have been deleted to make room
        tensors = stored_tensors(path.absolute(), folder.absolute())
    return _origin(folder, folder.absolute(), tensors, digest)


def _folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _origin(files: Path, folder: Path, tensors: list[Stored], tokenizer_digest: str) -> Origin:
    generation = None
    with contextlib.suppress(InputError):  # transformers also does without a damaged one
        generation = read_json(files / GENERATION_FILE)
    config = read_json(files / CONFIG_FILE)
    other_files = files_in(files, PROCESSOR_FILES, *(["*.py"] if "auto_map" in config else []))
    return Origin(folder, config, generation, other_files, tensors, tokenizer_digest)


def _kept_origin(kept: Path) -> Origin:
    try:
        contents = json.loads((kept / _CONTENTS_FILE).read_bytes())
        folder, digest = Path(contents["folder"]), contents["tokenizer_digest"]
        tensors = [
            Stored(folder / file, name, tuple(shape), dtype)
            for name, (file, shape, dtype) in contents["tensors"].items()
        ]
    except (ValueError, LookupError, TypeError):
        raise InputError(
            f"{kept / _CONTENTS_FILE} is damaged. Add init= with the run's Hugging Face folder."
        ) from None
    return _origin(kept, folder, tensors, digest)


def _origin_files(origin: Origin) -> Files:
    contents = {
        "folder": str(origin.folder),
        "tokenizer_digest": origin.tokenizer_digest,
        "tensors": {x.name: (x.file.name, x.shape, x.dtype) for x in origin.tensors},
    }
    files = {CONFIG_FILE: json_bytes(origin.config), _CONTENTS_FILE: json.dumps(contents).encode()}
    if origin.generation is not None:
        files[GENERATION_FILE] = json_bytes(origin.generation)
    return files | origin.other_files


def _lineage(start: Checkpoint | Path | None) -> list[Checkpoint | Path]:
    """List `start` and what its `init` names in turn, as far as they are still there.

    It ends at a checkpoint that keeps its origin: only older ones need the folders before them.
    """
    found: list[Checkpoint | Path] = []
    while start is not None and start not in found:
        found.append(start)
        if isinstance(start, Path) or (start.folder / _ORIGIN_FOLDER).is_dir():
            break
        init = start.recipe.training.init
        if init is None or not path_exists(init):
            break
        path = user_path(init)
        is_model = (_folder_of(path) / CONFIG_FILE).is_file()
        start = find_checkpoint(path) or (path if is_model else None)
    return found


def origin_of(start: Checkpoint | Path | None) -> Origin | None:
    """Return the Hugging Face folder that these weights descend from, if one is known."""
    match _lineage(start):
        case [*_, Path() as path]:
            return read_origin(path)
        case [*_, Checkpoint(folder=folder)] if (folder / _ORIGIN_FOLDER).is_dir():
            return _kept_origin(folder / _ORIGIN_FOLDER)
    return None


def lost_init(checkpoint: Checkpoint) -> str | None:
    """Return the `init` at which the search for an origin ended because it has gone."""
    last = _lineage(checkpoint)[-1]
    if isinstance(last, Path) or (last.folder / _ORIGIN_FOLDER).is_dir():
        return None
    return last.recipe.training.init


def local_tokenizer(name: str) -> Files:
    """Return the files of a tokenizer in a folder or in the hub's cache. None are downloaded."""
    if path_exists(name):
        return files_in(user_path(name), *TOKENIZER_FILES)
    with contextlib.suppress(ImportError, ValueError):  # the latter if it is no repository's name
        from huggingface_hub import try_to_load_from_cache

        for file in ("tokenizer_config.json", "tokenizer.json"):
            if isinstance(cached := try_to_load_from_cache(name, file), str):
                return files_in(Path(cached).parent, *TOKENIZER_FILES)
    return {}


def tokenizer_of(start: Checkpoint | Path | None, name: str | None = None) -> Files | str | None:
    """Return the tokenizer that these weights last trained with, or its name if it is not here.

    With `name`, a tokenizer of another name does not stand in for it.
    """
    for link in _lineage(start):
        if isinstance(link, Path):
            is_meant = name is None or user_path(name) == _folder_of(link)
            return (files_in(_folder_of(link), *TOKENIZER_FILES) if is_meant else {}) or name
        own = link.recipe.training.tokenizer
        if name and own and own != name:
            break
        name = name or own
        kept = files_in(link.folder / _TOKENIZER_FOLDER, "**/*")
        if files := kept or (local_tokenizer(name) if name else {}):
            return files
    return name


def kept_files(recipe: Recipe, start: Checkpoint | Path | None) -> Files:
    """Return the files that each checkpoint of a run keeps. `start` is where its weights are from.

    Training needs none of them, so what cannot be read is left out.
    """
    parts, name = {}, recipe.training.tokenizer
    with contextlib.suppress(InputError, OSError):
        if origin := origin_of(start):
            parts[_ORIGIN_FOLDER] = _origin_files(origin)
    with contextlib.suppress(InputError, OSError):
        tokenizer = (name and local_tokenizer(name)) or tokenizer_of(start, name)
        if isinstance(tokenizer, dict):
            parts[_TOKENIZER_FOLDER] = tokenizer
    return {f"{part}/{file}": x for part, files in parts.items() for file, x in files.items()}
