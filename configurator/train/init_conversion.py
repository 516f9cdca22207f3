"""Hugging Face weights as a torch_dist checkpoint for a job of Megatron-LM or Megatron-Bridge.

    python -m configurator.train.init_conversion SOURCE FOLDER < model.json

A job's convert_weights.py runs it. It builds no model, so it needs neither a GPU nor Megatron. The
tensors have the keys of `huggingface/weight_map.py`, which `init_fixes.py` finds on any release.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.distributed.checkpoint import default_planner, filesystem

from configurator.errors import ConfiguratorError
from configurator.fields import from_mapping
from configurator.huggingface.weight_files import check_weights
from configurator.recipes.schema import Model
from configurator.train.huggingface_weights import open_weights

FILE_BYTES = 2**30  # a file's tensors are in memory together
_FORMAT = {"sharded_backend": "torch_dist", "common_backend": "torch"}


def _files(source: Path, model: Model) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the tensors of one file after another."""
    _, weights, warnings = check_weights(source, model)
    for warning in warnings:
        print(warning)
    keys = [key for key in weights if not (model.tied and key == "output_layer.weight")]
    read, tensors, size = open_weights(source, model, lambda *_: torch.empty(0)), {}, 0
    for number, key in enumerate(keys, start=1):
        tensors[key] = read(key, (), ())
        size += tensors[key].nbytes
        if size >= FILE_BYTES or number == len(keys):
            yield tensors
            print(f"{number} of {len(keys)} tensors", flush=True)
            tensors.clear()
            size = 0


def convert(source: Path, model: Model, folder: Path) -> None:
    """Write each file as if another rank did: torch's own save holds all tensors until its end."""
    writer, plans, results = filesystem.FileSystemWriter(folder, per_thread_copy_ahead=0), [], []
    for tensors in _files(source, model):
        planner = default_planner.DefaultSavePlanner(
            flatten_state_dict=False, flatten_sharded_tensors=False
        )
        planner.set_up_planner(tensors)
        plans.append(writer.prepare_local_plan(planner.create_local_plan()))
        results.append(writer.write_data(writer.prepare_global_plan(plans)[-1], planner).wait())
    writer.finish(default_planner.create_default_global_save_plan(plans)[1], results)
    torch.save({}, folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps(_FORMAT), encoding="utf-8")


if __name__ == "__main__":
    try:
        convert(Path(sys.argv[1]), from_mapping(Model, json.load(sys.stdin)), Path(sys.argv[2]))
    except (ConfiguratorError, OSError) as error:
        sys.exit(str(error))
