"""The paths of data, tokenizer and checkpoints on Megatron-LM's command line."""

from pathlib import Path

from configurator.engines import synthetic_corpus
from configurator.engines.command import JOB_FOLDER, Under, Word
from configurator.megatron.releases import at_least, null_tokenizer_extra_ids
from configurator.megatron.run_length import steps_to_run
from configurator.megatron.setting import FlagValues
from configurator.recipes.schema import Recipe

CORPUS_SCRIPT = "synthetic_corpus.py"
TOKENIZER_SUFFIXES = (".txt", ".model")  # a WordPiece vocabulary, and a SentencePiece model
_CORPUS_FOLDER = "synthetic"


def corpus_prefix(path: str) -> str:
    """Return the name by which Megatron knows a .bin/.idx pair, given either file."""
    return path.removesuffix(".bin").removesuffix(".idx")


def cannot_be_hub_name(tokenizer: str) -> bool:
    """Return whether it has a file's suffix, a leading dot or several slashes."""
    is_file = tokenizer.endswith(TOKENIZER_SUFFIXES)
    return is_file or tokenizer.startswith(".") or tokenizer.count("/") > 1


def needs_corpus(recipe: Recipe) -> bool:
    """Return whether the job must write synthetic data: only pretrain_gpt.py has mock data."""
    return not recipe.training.data and recipe.model.architecture != "decoder"


def corpus_files() -> dict[str, str]:
    return {CORPUS_SCRIPT: Path(synthetic_corpus.__file__).read_text(encoding="utf-8")}


def corpus_command(recipe: Recipe) -> list[Word]:
    script, folder = Under(JOB_FOLDER, CORPUS_SCRIPT), Under(JOB_FOLDER, _CORPUS_FOLDER)
    return ["python3", script, folder, str(recipe.model.vocab)]


def data_obstacles(recipe: Recipe) -> list[str]:
    if recipe.training.mode == "sft":
        # See `tokenize_conversation` in its sft_tokenizer.py, and its sft_dataset.py.
        return [
            "Megatron-LM's --sft keeps questions out of the loss only in Nemotron's chat formats, "
            "and cuts long conversations short; mode=sft needs engine=megatron-core or bridge"
        ]
    if needs_corpus(recipe) and recipe.model.vocab < synthetic_corpus.TOKENS:
        return [f"synthetic data needs model.vocab of {synthetic_corpus.TOKENS} or more; set data="]
    return tokenizer_obstacles(recipe)


def release_obstacles(recipe: Recipe, release: str) -> list[str]:
    training = recipe.training
    is_masked = training.data and recipe.model.architecture != "decoder"
    if is_masked and (training.tokenizer or "").endswith(".model") and at_least(release, "0.17"):
        return [
            "from 0.17 on, Megatron-LM has no masking tokens for a SentencePiece file; give a "
            "Hugging Face folder as tokenizer="
        ]
    return []


def tokenizer_obstacles(recipe: Recipe) -> list[str]:
    model, training = recipe.model, recipe.training
    if training.data and model.architecture != "decoder" and not training.tokenizer:
        return ["masking real data needs its tokenizer; set tokenizer="]
    return []


def names_text(recipe: Recipe) -> bool:
    """Return whether any data is raw text, by its name: the files may be on another machine."""
    if recipe.training.is_on_chats:
        return False  # every engine that trains on conversations tokenises them
    return any(data.path.endswith((".txt", ".json", ".jsonl")) for data in recipe.training.data)


def data_warnings(recipe: Recipe) -> list[str]:
    training, warnings = recipe.training, []
    paths = [source.path for source in training.data if not training.is_on_chats]
    if steps_to_run(recipe) < training.steps:
        warnings.append(
            f"On synthetic data the job stops after {steps_to_run(recipe)} steps, since Megatron "
            "could not index the whole run. Set data= for a real run."
        )
    if names_text(recipe):
        warnings.append(
            "Megatron-LM reads indexed .bin/.idx data, not text. Its tools/preprocess_data.py "
            "makes those."
        )
    if paths and recipe.model.architecture == "encoder_decoder":
        warnings.append(
            "Megatron's T5 data needs a tokenizer with start and end tokens. Google's T5 "
            "tokenizers have no start token until bos_token is set in tokenizer_config.json."
        )
    if paths and (training.tokenizer or "").endswith(".txt"):
        warnings.append(
            "For a WordPiece file, Megatron from 0.17 on also loads bert-large-uncased from the "
            "Hugging Face hub or its cache. A Hugging Face folder as tokenizer= needs neither."
        )
    others = (training.tokenizer, training.checkpoints.folder, recipe.launch.megatron_path)
    if any(path and path.startswith("~/") for path in (*paths, *others)):
        warnings.append("A path that starts with ~/ is passed on as it is: ~ will not be expanded.")
    return warnings


def _as_value(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def _tokenizer_flags(recipe: Recipe, release: str) -> FlagValues:
    model, training = recipe.model, recipe.training
    name, is_masked = training.tokenizer if training.data else None, model.architecture != "decoder"
    if not name and not is_masked:
        size = model.vocab - null_tokenizer_extra_ids(release)
        return {"--tokenizer-type": "NullTokenizer", "--vocab-size": size}
    # Corrupting 15% of a text makes about one span for every 25 tokens.
    sentinels = max(training.seq // 10, 16) if model.architecture == "encoder_decoder" else None
    special = sentinels and [f"<extra_id_{n}>" for n in range(sentinels)]
    is_first_release = not at_least(release, "0.17")
    if name and name.endswith(TOKENIZER_SUFFIXES):
        wordpiece = name.endswith(".txt")
        # The newer loaders need the Hugging Face hub for the one, and cannot mask with the other.
        is_legacy = is_first_release and (wordpiece or is_masked)
        return {
            "--legacy-tokenizer": is_legacy,
            "--tokenizer-type": "BertWordPieceLowerCase" if wordpiece else "SentencePieceTokenizer",
            "--vocab-file" if wordpiece else "--tokenizer-model": _as_value(name),
            "--vocab-extra-ids": sentinels if is_legacy else None,
            "--tokenizer-special-tokens": None if is_legacy else special,
        }
    return {
        "--tokenizer-type": "HuggingFaceTokenizer",
        "--tokenizer-model": _as_value(name) if name else Under(JOB_FOLDER, _CORPUS_FOLDER),
        "--tokenizer-hf-use-fast": is_first_release,  # the default of the later ones
        "--tokenizer-special-tokens": special,
    }


def _data_path(recipe: Recipe) -> list[Word] | None:
    sources = recipe.training.data
    if needs_corpus(recipe):
        return [Under(JOB_FOLDER, f"{_CORPUS_FOLDER}/corpus")]
    words: list[Word] = []
    for source in sources:
        prefix = corpus_prefix(source.path)
        if len(sources) > 1:
            words.append(str(source.weight))
        words.append(_as_value(prefix))
    return words or None


def checkpoint_folder(recipe: Recipe) -> Word:
    """Return where the job saves. A real run must never resume from what a synthetic one left."""
    training = recipe.training
    if training.checkpoints.folder:
        return _as_value(training.checkpoints.folder)
    return Under(JOB_FOLDER, "checkpoints" if training.data else "checkpoints-synthetic")


def data_flags(recipe: Recipe, release: str) -> FlagValues:
    training = recipe.training
    return {
        "--mock-data": not training.data and not needs_corpus(recipe),
        "--data-path": _data_path(recipe),
        "--data-cache-path": training.data_cache and _as_value(training.data_cache),
        **_tokenizer_flags(recipe, release),
        "--save": training.checkpoints.save and checkpoint_folder(recipe),
        "--load": checkpoint_folder(recipe),
    }
