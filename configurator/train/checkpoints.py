"""Saving and loading checkpoints that every layout can read.

Each rank writes and reads only its share, straight from and into the tensors that it trains with.
The optimizer's counters go into checkpoint.json.
"""

import contextlib
import logging
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from torch.distributed.checkpoint.api import CheckpointException

from configurator.errors import ConfiguratorError, InputError, shown
from configurator.files.checkpoint_folders import (
    Checkpoint,
    LossScale,
    Progress,
    describe,
    folder_of_step,
    may_be_shifted,
)
from configurator.recipes.schema import Recipe
from configurator.train import shifted_state
from configurator.train.disks import host_group, writes_for_others
from configurator.train.model_origin import Files, write_files
from configurator.train.muon import Muon
from configurator.train.shards import (
    MOMENTS,
    OptimizerShard,
    WeightShard,
    adams_of,
    local_states,
    local_weights,
    optimizer_parts,
)
from configurator.train.shifted_state import MASTER_PREFIX, STATE_PREFIX
from configurator.train.stored_tensors import Box, StoredTensors, write_boxes

log = logging.getLogger("configurator")


def _make_state(optimizer: Any, steps: int) -> None:
    """Create the optimizer's state now. Adam would wait for its first step."""
    if isinstance(optimizer, Muon):
        optimizer.set_steps(steps)
        return
    for adam in (x for part in optimizer_parts(optimizer) for x in adams_of(part)):
        for group in adam.param_groups:
            is_torchs = isinstance(adam, torch.optim.Adam | torch.optim.AdamW)
            if not is_torchs:
                group["step"] = steps  # the fused ones count by group
            for parameter in group["params"]:
                state = adam.state[parameter]
                for moment in MOMENTS:
                    if moment not in state:
                        state[moment] = torch.zeros_like(parameter)
                if is_torchs:
                    state["step"] = torch.tensor(float(steps))


def _states(optimizer: Any, weights: Sequence[WeightShard]) -> Iterator[OptimizerShard]:
    if isinstance(optimizer, Muon):
        return optimizer.local_states()
    return local_states(optimizer, weights)


def _loss_scalers(optimizer: Any) -> list[Any]:
    parts = [] if isinstance(optimizer, Muon) else optimizer_parts(optimizer)
    return [scaler for part in parts if (scaler := getattr(part, "grad_scaler", None))]


def loss_scale_of(optimizer: Any) -> LossScale | None:
    if not (scalers := _loss_scalers(optimizer)):
        return None
    state = scalers[0].state_dict()
    return LossScale(**state | {"scale": float(state["scale"])})


def _boxes_to_write(chunks: Sequence[Any], optimizer: Any) -> Iterator[Box]:
    weights = [weight for weight in local_weights(chunks) if not weight.is_copy]
    yield from (box for weight in weights if weight.is_mine for box in weight.boxes)
    for weight, start, master, moments, is_replicated in _states(optimizer, weights):
        if not weight.is_copy and (weight.is_mine or not is_replicated):
            if master.dtype != weight.tensor.dtype:
                yield from weight.cut(MASTER_PREFIX, master, start)
            for name, values in moments.items():
                yield from weight.cut(f"{STATE_PREFIX}{name}.", values, start)


def _contents(
    progress: Progress, chunks: Sequence[Any], optimizer: Any
) -> tuple[Progress, list[Box]]:
    """Return what this rank saves. The boxes are views of the tensors that it trains with."""
    _make_state(optimizer, progress.optimizer_steps)
    boxes = list(_boxes_to_write(chunks, optimizer))
    return replace(progress, loss_scale=loss_scale_of(optimizer)), boxes


def save(
    parent: Path,
    recipe: Recipe,
    progress: Progress,
    chunks: Sequence[Any],
    optimizer: Any,
    kept: Files | None = None,
) -> Path:
    """Save a checkpoint, on all ranks, and return its folder. Rank 0 adds the `kept` files."""
    return _write(parent, recipe, *_contents(progress, chunks, optimizer), kept or {})


class BackgroundSaves(ThreadPoolExecutor):
    """Writes one checkpoint at a time while training goes on.

    Leaving its `with` block waits for that, so a step that fails does not take a save with it.
    """

    def __init__(self) -> None:
        super().__init__(max_workers=1)
        self._writing: Future[Path] | None = None

    def start(
        self,
        parent: Path,
        recipe: Recipe,
        progress: Progress,
        chunks: Sequence[Any],
        optimizer: Any,
        kept: Files | None = None,
    ) -> None:
        """Copy this rank's share to host memory, and begin to write it. Call it on all ranks."""
        self.finish()
        progress, boxes = _contents(progress, chunks, optimizer)
        copies = [replace(box, data=box.data.to("cpu", copy=True)) for box in boxes]
        self._writing = self.submit(_write, parent, recipe, progress, copies, kept or {})

    def finish(self, *, wait: bool = True) -> None:
        """Raise if the last save failed. Without `wait`, one that still runs is left alone."""
        if self._writing and (wait or self._writing.done()):
            self._writing.result()


def _write(
    parent: Path, recipe: Recipe, progress: Progress, boxes: Sequence[Box], kept: Files
) -> Path:
    """Write a checkpoint under a draft name and rename it, so that a kill leaves no part of one.

    It talks only through the host group, which the steps do not use.
    """
    folder, draft = folder_of_step(parent, progress.step), parent / "unfinished"
    try:
        if writes_for_others():
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
        dist.barrier(host_group())
        write_boxes(draft, boxes, host_group())
        if dist.get_rank() == 0:
            # With these two, Megatron's own tools can read the tensors.
            torch.save({}, draft / "common.pt")
            save_config(CheckpointingConfig("torch_dist"), str(draft))
            write_files(draft, kept)
            describe(draft, recipe, progress)
        if writes_for_others():
            draft.rename(folder)
    except (OSError, CheckpointException) as error:
        raise ConfiguratorError(
            f"Step {progress.step} cannot be saved in {parent} ({_cause(error)}). Earlier "
            "checkpoints are intact. Check the free space and the permissions, and start again."
        ) from error
    return folder


def _cause(error: BaseException) -> str:
    return shown((str(error).strip() or repr(error)).splitlines()[-1], 200)


@contextlib.contextmanager
def _reading(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            f"{checkpoint.folder} cannot be loaded; it may be damaged ({_cause(error)}). "
            "Name an earlier one with resume=."
        ) from error


def _share_with_replicas(weight: WeightShard, tensor: torch.Tensor) -> None:
    dist.broadcast(tensor.detach(), group=weight.replicas, group_src=weight.owner)


def load_weights(checkpoint: Checkpoint, chunks: Sequence[Any]) -> None:
    weights = local_weights(chunks)
    with _reading(checkpoint):
        stored = StoredTensors(checkpoint.folder)
        for box in (box for weight in weights if weight.is_mine for box in weight.boxes):
            stored.read_into(box)
    for weight in weights:
        _share_with_replicas(weight, weight.tensor)


def load_optimizer(
    checkpoint: Checkpoint, chunks: Sequence[Any], optimizer: Any, out: Path = Path()
) -> None:
    """Load the optimizer's state. If it was saved shifted, a list in `out` says what was lost."""
    progress = checkpoint.progress
    _make_state(optimizer, progress.optimizer_steps)
    stored = _open_state(checkpoint, out)
    # After fp32 training there are no masters, and the weights stand in.
    has_masters = any(key.startswith(MASTER_PREFIX) for key in stored.tensors)
    replicated = []
    for state in _states(optimizer, local_weights(chunks)):
        tensors = {f"{STATE_PREFIX}{name}.": values for name, values in state.moments.items()}
        tensors[MASTER_PREFIX if has_masters else ""] = state.master
        for prefix, values in tensors.items():
            if state.is_replicated:
                replicated.append((state.weight, values))
            if state.weight.is_mine or not state.is_replicated:
                with _reading(checkpoint):
                    for box in state.weight.cut(prefix, values, state.start):
                        stored.read_into(box)
    for weight, values in replicated:
        _share_with_replicas(weight, values)
    for scaler in _loss_scalers(optimizer):
        if progress.loss_scale:
            scale = torch.tensor([progress.loss_scale.scale])
            scaler.load_state_dict(vars(progress.loss_scale) | {"scale": scale})


def _open_state(checkpoint: Checkpoint, out: Path) -> StoredTensors:
    """Open a checkpoint so that its optimizer state reads correctly, even if it was shifted."""
    found: list[shifted_state.Repair | None] = [None]
    with _reading(checkpoint):
        stored = StoredTensors(checkpoint.folder)
        if dist.get_rank() == 0 and may_be_shifted(checkpoint):
            found[0] = shifted_state.find_repair(stored)
    dist.broadcast_object_list(found, src=0, group=host_group())
    if (repair := found[0]) is None:
        return stored
    if dist.get_rank() == 0:
        out.mkdir(parents=True, exist_ok=True)
        log.warning(repair.report(checkpoint.folder, out / shifted_state.RESTARTED_FILE))
    return shifted_state.RepairedTensors(checkpoint.folder, repair)
