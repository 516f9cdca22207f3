"""Puts back optimizer state that Megatron-LM or Megatron-Bridge saved shifted. It needs no GPU.

python -m configurator.train.repair CHECKPOINTS/iter_0001000
"""

import argparse
import os
import pickle
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import torch

from configurator.errors import ConfiguratorError, InputError
from configurator.train import shifted_state
from configurator.train.shifted_state import RepairedTensors, weight_of
from configurator.train.stored_tensors import StoredTensors

INDEX_FILE = ".metadata"
OLD_INDEX_FILE = ".metadata.shifted"
REPAIRED_FILE = "repaired.distcp"
LATEST_FILE = "latest_checkpointed_iteration.txt"


def repair(folder: Path) -> str:
    """Repair a checkpoint if it needs it, and return what to tell the user."""
    stored = StoredTensors(folder)
    if not any(key.startswith(shifted_state.MASTER_PREFIX) for key in stored.tensors):
        return f"{folder} has no optimizer state of the form that can be shifted."
    found = shifted_state.find_repair(stored)
    if found is None:
        return f"The optimizer state in {folder} is in place. Nothing was changed."
    if 2 * sum(span.size for span in found.lost()) > found.total_values:
        raise InputError(
            f"Most master weights in {folder} match no weight, so a shift can be neither found "
            "nor ruled out. Nothing was changed. To keep only the weights, resume with "
            "--no-load-optim."
        )
    summary = found.report(folder, folder / shifted_state.RESTARTED_FILE)
    _rewrite(RepairedTensors(folder, found))
    return f"{summary}\nTo undo this, rename {OLD_INDEX_FILE} to {INDEX_FILE}."


def _rewrite(tensors: RepairedTensors) -> None:
    """Add a file with the repaired chunks. The checkpoint changes only when its index does."""
    folder, places = tensors.folder, dict(tensors.index.storage_data)
    keys = [key for key in tensors.tensors if key.startswith(shifted_state.STATE_PREFIX)]
    chunks = [
        x for key in keys for x in tensors.chunks(key) if weight_of(x) in tensors.repair.moves
    ]
    gib = sum(chunk.size for chunk in chunks) * 4 / 2**30
    print(f"Writing {gib:.2f} GiB of repaired state to {folder / REPAIRED_FILE}.", flush=True)
    with (folder / REPAIRED_FILE).open("wb") as file:
        for chunk in chunks:
            start = file.tell()
            torch.save(tensors.values(chunk, 0, chunk.size).view(chunk.shape), file)
            places[chunk.entry] = replace(
                places[chunk.entry],
                relative_path=REPAIRED_FILE,
                offset=start,
                length=file.tell() - start,
            )
        file.flush()
        os.fsync(file.fileno())
    shutil.copy(folder / INDEX_FILE, folder / OLD_INDEX_FILE)
    tensors.index.storage_data = places
    draft = folder / f"{INDEX_FILE}.tmp"
    with draft.open("wb") as file:
        pickle.dump(tensors.index, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / INDEX_FILE)


def _checkpoint_in(path: Path) -> Path:
    """Return `path`, or the checkpoint in it that Megatron would resume."""
    if (path / LATEST_FILE).is_file():
        path /= f"iter_{(path / LATEST_FILE).read_text(encoding='utf-8').strip():0>7}"
    if not (path / INDEX_FILE).is_file():
        raise InputError(
            f"{path} holds no distributed checkpoint. Name a job's checkpoint folder, or an "
            "iter_N or step-N in it."
        )
    return path


def main() -> int:
    parser = argparse.ArgumentParser("python -m configurator.train.repair", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="one checkpoint, or a job's folder of them")
    path = parser.parse_args().checkpoint
    try:
        print(repair(_checkpoint_in(path)))
    except ConfiguratorError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except (OSError, RuntimeError, ValueError, EOFError, pickle.UnpicklingError) as error:
        advice = "It is unchanged. Check the free space and the permissions, or use an earlier one."
        print(f"{path} cannot be repaired ({error}). {advice}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
