"""The GPUs that ship in conf/gpu, and a cluster's defaults."""

import dataclasses
import functools
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from configurator.errors import match_name
from configurator.fields import from_mapping, merged
from configurator.recipes import machine
from configurator.recipes.schema import MAX_GPUS_PER_NODE, Cluster, Gpu

# Found without importing it, which would import Hydra.
CONF_FOLDER = Path(getattr(importlib.util.find_spec("configurator.conf"), "origin", "")).parent
DEFAULT_GPU = "h100"
# A GPU's file also gives the node and the network that it usually comes with.
NODE_KEYS = ("gpus_per_node", "internode_gbps_per_gpu")
_GPU_ALIASES = {
    "a100": "a100-80gb",
    "v100": "v100-32gb",
    "h100-80gb": "h100",
    "h100-sxm": "h100",
    "a800-80gb": "a800",
    "h800-sxm": "h800",
    "h20-96gb": "h20",
    "gh200-96gb": "gh200",
    "4090": "rtx4090",
}
# Every default is spelled out, so that a shipped GPU inherits nothing from the one it replaces.
_GPU_DEFAULTS = {
    f.name: f.default for f in dataclasses.fields(Gpu) if f.default is not dataclasses.MISSING
}


def shipped_names(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF_FOLDER / group).glob("*.yaml"))


def gpu_name(spelling: str) -> str:
    name = match_name("gpu", spelling, [*shipped_names("gpu"), *_GPU_ALIASES])
    return _GPU_ALIASES.get(name, name)


def as_cluster_fields(gpu_file: dict[str, Any]) -> dict[str, Any]:
    """Arrange the contents of a GPU's file as the fields of a `Cluster`."""
    cluster = {key: gpu_file[key] for key in NODE_KEYS if key in gpu_file}
    return {**cluster, "gpu": {k: v for k, v in gpu_file.items() if k not in (*cluster, "base")}}


@functools.cache
def _gpu_file(gpu: str) -> dict[str, Any]:
    name = gpu_name(gpu)
    text = (CONF_FOLDER / "gpu" / f"{name}.yaml").read_text(encoding="utf-8")
    return {"name": name, **_GPU_DEFAULTS, **yaml.safe_load(text)}


def shipped_gpu(gpu: str) -> dict[str, Any]:
    fields = as_cluster_fields(_gpu_file(gpu))
    if fields["gpu"]["generation"] == "cpu":
        fields["gpu"]["memory_gib"] = machine.memory_gib()
    return fields


def cluster_with(changes: Mapping[str, Any], base: Cluster | None = None) -> Cluster:
    """Return `base` with `changes` applied, and defaults for the remaining fields.

    The default is one node of the default GPU. A CPU has no usual node: it gets one rank, and its
    ranks share one machine unless they were spread over several before.
    """
    start = {**vars(base), "gpu": vars(base.gpu)} if base else shipped_gpu(DEFAULT_GPU)
    values = merged(start, changes)
    if values["gpu"]["generation"] == "cpu":
        on_cpu = base if base and base.gpu.is_cpu else None
        ranks = values["gpus"] = changes.get("gpus", on_cpu.gpus if on_cpu else 1)
        if "gpus_per_node" not in changes and not (on_cpu and on_cpu.nodes > 1):
            values["gpus_per_node"] = min(max(ranks, 1), MAX_GPUS_PER_NODE)
    return from_mapping(Cluster, {"gpus": values["gpus_per_node"], **values}, "cluster")


def cluster_of(gpu: str, **changes: Any) -> Cluster:
    """Return a cluster of a shipped GPU: one usual node, unless `changes` say otherwise."""
    return cluster_with(shipped_gpu(gpu) | changes)
