"""`configure convert checkpoint=DIR out=DIR`: a checkpoint as a Hugging Face folder."""

import contextlib
import importlib.util
import os
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from configurator.cli.arguments import Arguments, only_these_keys
from configurator.cli.compose import typed_values
from configurator.cli.verbs.convert_source import checkpoint_to_convert
from configurator.errors import ConfiguratorError, InputError, shown
from configurator.files.atomic_folders import recover
from configurator.files.checkpoint_folders import Checkpoint
from configurator.files.manifest import RECIPE_NAME
from configurator.files.reading import path_exists, user_path
from configurator.files.writing import require_writable_folder
from configurator.train.model_origin import MODEL_FILES

_KEYS = (
    *("checkpoint", "out", "overwrite", "recipe"),
    *("training.tokenizer", "training.precision", "training.init"),
)
_PRECISIONS = ("bf16", "fp16", "fp32")
_STEP = re.compile(r"step-\d+|iter_\d+")
_MODULES = ("torch", "safetensors", "transformers")


def run(arguments: Arguments) -> int:
    only_these_keys("convert", arguments.settings, _KEYS)
    file = next((x.text for x in arguments.settings if x.path == "recipe"), None)
    config = typed_values([x for x in arguments.settings if x.path != "recipe"])
    if not (config.get("checkpoint") and config.get("out")):
        raise InputError("Name both folders, as in: configure convert checkpoint=run out=model")
    given = config.get("training", {})
    init, precision = given.get("init"), given.get("precision")
    tokenizer = (given["tokenizer"] or "") if "tokenizer" in given else None
    if precision not in (None, *_PRECISIONS):
        raise InputError(f"precision={shown(precision)} cannot be written. Use bf16, fp16 or fp32.")
    if init and not path_exists(init):
        raise InputError(
            f"init={shown(init, 200)}: there is no such folder. Name the Hugging Face folder "
            "that the run began from."
        )
    checkpoint = checkpoint_to_convert(config["checkpoint"], user_path(file) if file else None)
    if (architecture := checkpoint.recipe.model.architecture) != "decoder":
        raise InputError(
            f"{checkpoint.folder} holds an {architecture.replace('_', '-')}, and only decoders are "
            "converted: Megatron's BERT and T5 have other layers than transformers'. "
            "engine=deepspeed and engine=lightning train transformers' own."
        )
    out = user_path(config["out"])
    _require_place(out, checkpoint, overwrite=config["overwrite"])
    if missing := [name for name in _MODULES if importlib.util.find_spec(name) is None]:
        raise ConfiguratorError(
            f"Converting needs the train extra, and {', '.join(missing)} cannot be imported. "
            'In a clone of llm-configurator, run: pip install ".[train]"'
        )
    from configurator.train.conversion import Conversion

    try:
        conversion = Conversion(checkpoint, user_path(init) if init else None, tokenizer, precision)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
    print(f"Converting {checkpoint.folder} to model type {conversion.model_type}.", flush=True)
    for warning in conversion.warnings:
        print(f"Warning: {warning}", flush=True)
    with _unwinding_on_sigterm():
        summary = conversion.write(out, overwrite=config["overwrite"])
    print(f"Wrote {out}: {summary}.")
    return 0


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Make SIGTERM unwind as Ctrl-C does, so that the half-written folder is removed."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _require_place(out: Path, checkpoint: Checkpoint, *, overwrite: bool) -> None:
    """Raise unless a whole folder can be renamed to `out`."""
    folder, name = Path(os.path.realpath(out)), f"out={shown(out, 200)}"
    if os.path.ismount(folder) or Path.cwd().is_relative_to(folder):
        raise InputError(
            f"{name} is a mount point or holds the working folder, so it cannot be replaced "
            f"whole. Name a folder in it, such as out={out / 'model'}."
        )
    if folder.parent == checkpoint.folder.resolve().parent and _STEP.fullmatch(folder.name):
        raise InputError(f"{name} would be taken for a checkpoint of the run. Choose another out.")
    require_writable_folder(folder.parent)
    recover(folder, MODEL_FILES)
    if not path_exists(str(folder)):
        return
    if not folder.is_dir():
        raise InputError(f"{name} is a file. Name a folder.")
    if checkpoint.folder.resolve().is_relative_to(folder) or (folder / RECIPE_NAME).exists():
        raise InputError(
            f"{name} holds a job or its checkpoints. Name a folder for the model alone, such as "
            f"out={out / 'model'}."
        )
    if not overwrite and any(folder.iterdir()):
        raise InputError(
            f"{name} is not empty, so nothing was written. Choose another out, or add "
            "overwrite=true to replace the model in it."
        )
