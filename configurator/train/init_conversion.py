"""Hugging Face weights as a torch_dist checkpoint for a job of Megatron-LM or Megatron-Bridge.

A job's convert_weights.py calls it. It builds no model, so it needs neither a GPU nor Megatron. The
tensors have the keys of `huggingface/weight_map.py`, which `init_fixes.py` finds on any release.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import default_planner, filesystem

from configurator.errors import ConfiguratorError
from configurator.fields import from_mapping
from configurator.huggingface.weight_files import check_weights
from configurator.huggingface.weight_map import OUTPUT_KEY
from configurator.recipes.schema import Model
from configurator.train.huggingface_weights import open_weights

__all__ = ["ConfiguratorError", "convert"]  # what the scripts of stored jobs use
Say = Callable[[str], None]

FILE_BYTES = 2**30  # a file's tensors are in memory together
_FORMAT = {"sharded_backend": "torch_dist", "common_backend": "torch"}


def _files(source: Path, model: Model, say: Say) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the tensors of one file after another."""
    _, weights, warnings = check_weights(source, model)
    for warning in warnings:
        say(warning)
    keys = [key for key in weights if not (model.tied and key == OUTPUT_KEY)]
    read, tensors, size = open_weights(source, model, lambda *_: torch.empty(0)), {}, 0
    for number, key in enumerate(keys, start=1):
        tensors[key] = read(key, (), ())
        size += tensors[key].nbytes
        if size >= FILE_BYTES or number == len(keys):
            yield tensors
            say(f"Converted {number} of {len(keys)} tensors.")
            tensors.clear()
            size = 0


def convert(source: Path, model_fields: Mapping[str, Any], folder: Path, say: Say) -> None:
    """Write each file as if another rank did: torch's own save holds all tensors until its end."""
    writer, plans, results = filesystem.FileSystemWriter(folder, per_thread_copy_ahead=0), [], []
    for tensors in _files(source, from_mapping(Model, model_fields), say):
        planner = default_planner.DefaultSavePlanner(
            flatten_state_dict=False, flatten_sharded_tensors=False
        )
        planner.set_up_planner(tensors)
        plans.append(writer.prepare_local_plan(planner.create_local_plan()))
        results.append(writer.write_data(writer.prepare_global_plan(plans)[-1], planner).wait())
    writer.finish(default_planner.create_default_global_save_plan(plans)[1], results)
    torch.save({}, folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps(_FORMAT), encoding="utf-8")
