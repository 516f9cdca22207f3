"""Find the weights that a Megatron job starts from, convert them if need be, and print their path.

    python3 convert_weights.py [INIT]

launch.sh runs this on every node. Run it yourself beforehand, from the folder that you launch from,
and no GPU waits for a conversion. The settings are in convert_weights.json.
A job carries this file, so it imports only the standard library, until it has to convert.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import json
import os
import re
import shlex
import shutil
import socket
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"  # Megatron's name for a checkpoint that has no iteration
HUGGING_FACE = "huggingface"
INIT_VARIABLE = "PRETRAINED_CHECKPOINT"  # for a job that was planned without `init`
CONVERTER = "configurator.train.init_conversion"
# The values of `model_type` that Megatron-Bridge reads by itself into the layers of our jobs.
READ_BY_BRIDGE = (
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe"),
    *("gemma2", "gemma3_text", "olmoe", "minimax_m2"),
)
# With one of these keys, such a model has tensors that Bridge has no names for.
_BEYOND_BRIDGE = ("quantization_config", "mlp_only_layers", "attention_bias", "mlp_bias")
_SAMPLE_BYTES = 2**20


class UnusableError(Exception):
    """The job cannot start from these weights. The message has the cause and a way out."""


class Found(NamedTuple):
    path: Path  # a Hugging Face model, or the checkpoint of one iteration
    writer: str  # HUGGING_FACE, or the name of an engine
    is_converted: bool = False  # the job needs a converted copy


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _yaml(file: Path, *keys: str) -> Any:
    """Return a value of a YAML file, or None. Megatron-LM and Bridge both bring the parser."""
    yaml = importlib.import_module("yaml")
    try:
        value = yaml.safe_load(file.read_bytes())
        for key in keys:
            value = value[key]
    except (FileNotFoundError, yaml.YAMLError, LookupError, TypeError):
        return None
    return value


def _iteration_folder(parent: Path) -> Path:
    text = (parent / TRACKER).read_bytes().decode("ascii", "ignore").replace("\0", "").strip()
    if text != RELEASE and not text.isdigit():
        raise UnusableError(f"{parent / TRACKER} holds no iteration. Name an iter_ folder instead.")
    folder = parent / (text if text == RELEASE else f"iter_{int(text):07}")
    if not folder.is_dir():
        raise UnusableError(f"{folder} is missing, though {TRACKER} names it. Name another.")
    return folder


def _latest_in(parent: Path) -> Path | None:
    if (parent / TRACKER).is_file():
        return _iteration_folder(parent)
    steps = [x for x in parent.glob("step-*") if re.fullmatch(r"step-\d+", x.name)]
    return max(steps, key=lambda x: int(x.name.removeprefix("step-")), default=None)


def _checkpoint_folders(out: Path) -> Iterator[Path]:
    """Yield the places where a run may have saved, if `out` is its folder."""
    yield out
    if (pointer := out / "checkpoints.txt").is_file():
        yield Path(pointer.read_text(encoding="utf-8").rstrip("\n"))
    recipe = out / "recipe.yaml"
    training = (recipe.is_file() and _yaml(recipe, "training")) or {}
    if named := (training.get("checkpoints") or {}).get("folder"):
        yield Path(named).expanduser()
    yield out / "checkpoints"
    if training and not training.get("data"):
        yield out / "checkpoints-synthetic"


def _writer_of(checkpoint: Path) -> str:
    marks = {"checkpoint.json": "megatron-core", "run_config.yaml": "bridge"}
    return next((x for name, x in marks.items() if (checkpoint / name).is_file()), "megatron-lm")


def find_weights(path: Path) -> Found | None:
    """Return what `path` holds: weights themselves, or the latest checkpoint of a run."""
    if (path / ".metadata").is_file() or any(path.glob("mp_rank_*")):
        return Found(path, _writer_of(path))
    if (path / "config.json").is_file() or path.suffix == ".safetensors":
        return Found(path, HUGGING_FACE)
    latest = next(filter(None, map(_latest_in, _checkpoint_folders(path))), None)
    return Found(latest, _writer_of(latest)) if latest else None


def _format_of(found: Found) -> str:
    if found.writer == HUGGING_FACE or (found.path / "metadata.json").is_file():
        return "torch_dist"
    return "torch" if any(found.path.glob("mp_rank_*")) else "fsdp_dtensor"


def _is_read_directly(found: Found, settings: dict[str, Any]) -> bool:
    if settings["engine"] != "bridge" or found.writer != HUGGING_FACE or not found.path.is_dir():
        return False
    try:  # as transformers reads it; the conversion takes more, and explains what it cannot
        config = dict(json.loads((found.path / "config.json").read_text(encoding="utf-8")))
    except (ValueError, TypeError):
        return False
    if config.get("model_type") not in READ_BY_BRIDGE:
        return False
    model = settings["model"]
    if model["mtp_layers"]:
        raise UnusableError(
            f"Megatron-Bridge cannot read {found.path} into a model with prediction layers. Set "
            "model.mtp_layers=0."
        )
    if any(map(config.get, _BEYOND_BRIDGE)) or config.get("decoder_sparse_step", 1) != 1:
        return False
    sizes = config.get("num_hidden_layers"), config.get("vocab_size")  # Bridge compares the others
    return sizes == (model["layers"], model["vocab"]) and any(found.path.glob("*.safetensors"))


def usable_weights(init: str, settings: dict[str, Any]) -> Found:
    """Find the weights. Raise if the job could not load them, or would compute something else."""
    path = Path(init).expanduser() if init.startswith("~/") else Path(init)
    if not path.exists():
        raise UnusableError(
            f"init={init}: there is no such folder on {socket.gethostname()}. Name a checkpoint, "
            "an earlier out, or a Hugging Face model that you have downloaded."
        )
    if (found := find_weights(path)) is None:
        unseen = [x for x in _checkpoint_folders(path) if not x.is_relative_to(path)]
        where = f", and let this one see {unseen[0]}" if unseen else ""
        raise UnusableError(
            f"init={init} holds neither a checkpoint nor a Hugging Face model's config.json. If it "
            f"is another job's folder, run that job first{where}."
        )
    if reason := settings["inexact"].get(found.writer):
        raise UnusableError(f"{found.path} cannot be loaded: {reason}")
    stored, own = _format_of(found), settings["format"]
    if stored == "torch":
        raise UnusableError(
            f"{found.path} has Megatron's old format, which suits only one layout. Convert it in "
            "the job that saved it, with --ckpt-convert-format torch_dist."
        )
    if found.writer != HUGGING_FACE and not (found.path / ".metadata").is_file():
        raise UnusableError(f"{found.path} is not whole: it lacks .metadata. Name an earlier one.")
    is_direct = _is_read_directly(found, settings)
    if stored != own and not is_direct:
        zero = "zero=0 or 1" if stored == "torch_dist" else "zero=2 or 3, with which it was saved"
        raise UnusableError(f"{found.path} cannot be loaded as {own}. Plan with {zero}.")
    return found._replace(is_converted=found.writer == HUGGING_FACE and not is_direct)


@contextlib.contextmanager
def _one_at_a_time(folder: Path) -> Iterator[bool]:
    """Wait for other nodes. Yield False where the file system has no locks."""
    fcntl = importlib.import_module("fcntl")  # planning imports this file on Windows too
    with (folder / ".initial-weights.lock").open("a") as lock:
        is_held = False
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            is_held = True
        yield is_held


def _publish(folder: Path, write: Callable[[Path], None]) -> Path:
    """Make `folder` once. It gets its name only when it is whole.

    Where locks do not reach other nodes, each writes a draft, and the first to finish wins.
    """
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{folder.name}.draft-"
    mine = f"{prefix}{socket.gethostname()}-"

    def remove(start: str) -> None:
        for draft in [x for x in folder.parent.iterdir() if x.name.startswith(start)]:
            shutil.rmtree(draft, ignore_errors=True)

    with _one_at_a_time(folder.parent) as is_alone_here:
        if not folder.is_dir():
            if is_alone_here:
                remove(mine)  # left by a kill
            draft = folder.with_name(mine + uuid.uuid4().hex)
            try:
                draft.mkdir()
                write(draft)
                draft.rename(folder)
            except Exception:
                if not folder.is_dir():  # or another host was first, and has removed this draft
                    raise
            finally:
                remove(draft.name)
        remove(prefix)
    return folder


def _name_for(*identity: object) -> str:
    return f"initial-weights-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}"


def _fingerprint(file: Path) -> tuple[object, ...]:
    """Tell one version of a file from another without reading all of it."""
    status = file.stat()
    with file.open("rb") as stream:
        stream.seek(max(status.st_size - _SAMPLE_BYTES, 0) // 2)
        sample = hashlib.sha256(stream.read(_SAMPLE_BYTES)).hexdigest()
    return file.name, status.st_size, int(status.st_mtime), sample


def _convert(source: Path, model: dict[str, Any], draft: Path) -> None:
    try:
        converter = importlib.import_module(CONVERTER)
    except ImportError as error:
        again = f"cd {shlex.quote(str(Path.cwd()))} && python3 {shlex.join(sys.argv)}"
        raise UnusableError(
            f"{source} has to be converted. That takes no GPU, but llm-configurator with its train "
            f"extra ({error}). Install it here. Or run this once on a machine that has it and sees "
            f"these folders, and start the job again: {again}"
        ) from None
    _say(f"Converting {source}. The result is kept in {draft.parent}.")
    try:
        converter.convert(source, model, draft / RELEASE, _say)
    except converter.ConfiguratorError as error:
        raise UnusableError(str(error)) from None
    except (OSError, RuntimeError) as error:  # torch reports a full disk as the latter
        raise UnusableError(
            f"{source} cannot be converted into {draft.parent} ({error}). Check the free space and "
            "the permissions, or set data_cache= to another folder."
        ) from None
    (draft / TRACKER).write_text(RELEASE, encoding="utf-8")


def _converted(source: Path, cache: Path, model: dict[str, Any]) -> Path:
    folder = source if source.is_dir() else source.parent
    files = sorted([*folder.glob("config.json"), *folder.glob("*.safetensors")])
    chosen = source.name if source.is_file() else ""
    name = _name_for([_fingerprint(x) for x in files], chosen, model)
    return _publish(cache / name, lambda draft: _convert(source, model, draft))


def _with_tracker(checkpoint: Path, cache: Path) -> Path:
    """Return a folder whose latest checkpoint is this one. Megatron-LM takes no other kind."""
    iteration = re.fullmatch(r"iter_(\d+)", checkpoint.name)

    def link(draft: Path) -> None:
        (draft / (checkpoint.name if iteration else RELEASE)).symlink_to(checkpoint.absolute())
        (draft / TRACKER).write_text(str(int(iteration[1])) if iteration else RELEASE, "utf-8")

    with contextlib.suppress(UnusableError, OSError):
        is_plain = (checkpoint.parent / TRACKER).read_bytes().strip().isalnum()  # has no BOM
        if is_plain and _iteration_folder(checkpoint.parent) == checkpoint:
            return checkpoint.parent
    return _publish(cache / _name_for(str(checkpoint.absolute())), link)


def _loadable(init: str, cache: Path, settings: dict[str, Any]) -> Path:
    if not init:
        raise UnusableError(
            f"This job has no weights to start from. Set {INIT_VARIABLE} to a Hugging Face "
            "model's folder or a Megatron checkpoint, or plan again with init=."
        )
    found = usable_weights(init, settings)
    _say(f"Starting from {found.path}.")
    if found.is_converted:
        return _converted(found.path, cache, settings["model"])
    return found.path if settings["engine"] == "bridge" else _with_tracker(found.path, cache)


def _base_of_adapters(adapters: Path, find: Callable[[], Path]) -> Path:
    """Return the weights that saved adapters were trained on, though `init` may have moved on."""
    recorded = _yaml(adapters / "run_config.yaml", "checkpoint", "pretrained_checkpoint")
    if recorded and Path(recorded).is_dir():
        return Path(recorded)
    now = find()
    if recorded and now.name.startswith(("iter_", "step-")) and now.name != Path(recorded).name:
        raise UnusableError(
            f"The adapters in {adapters} were trained on {recorded}, which is gone, and not on "
            f"{now}. Restore it, or set checkpoints= to another folder to start again."
        )
    return now


def path_to_load(settings: dict[str, Any], job_folder: Path) -> Path:
    """Return the folder to give to Megatron. A job that has saved needs only its own."""
    own = Path(settings["checkpoints"] or job_folder / settings["checkpoints_beside"])
    cache = Path(settings["cache"] or own)

    def find() -> Path:
        return _loadable(settings["init"], cache, settings)

    if not (own / TRACKER).is_file():
        return _base_of_adapters(Path(settings["branch"]), find) if settings["branch"] else find()
    if settings["adapters"]:
        return _base_of_adapters(_iteration_folder(own), find)
    _say(f"Resuming from {own}, so the initial weights are not read.")
    return own


def main() -> None:
    script = Path(__file__).absolute()
    settings = json.loads(script.with_suffix(".json").read_bytes())
    given = sys.argv[1] if len(sys.argv) > 1 else None
    settings["init"] = given or settings["init"] or os.environ.get(INIT_VARIABLE, "")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # launch.sh reads the path from it
            path = path_to_load(settings, script.parent)
    except UnusableError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"The weights of init={settings['init']} cannot be prepared: {error}.")
    sys.stdout.buffer.write(os.fsencode(path.absolute()) + b"\n")


if __name__ == "__main__":
    main()
