"""The instance type that a cluster means, and whether the plan suits it."""

import functools
import re
from typing import NamedTuple

from configurator.errors import shown
from configurator.files.reading import read_yaml
from configurator.recipes.hardware import CONF_FOLDER, shipped_gpu, shipped_names
from configurator.recipes.schema import Cluster

_TYPE = re.compile(r"ml\.([a-z][a-z0-9-]{1,20})\.(medium|large|[0-9]{0,3}xlarge)")
# Presets have CUDA's total. A stored recipe may have nvidia-smi's, which is up to this much more.
_DRIVER_SHARE = 0.025


class Instance(NamedTuple):
    gpus: int  # first, so that the smallest sorts first
    host_memory_gib: float
    name: str
    gpu_name: str
    gbps: float


@functools.cache
def _presets() -> dict[str, Instance]:
    presets = {}
    for name in filter(_TYPE.fullmatch, shipped_names("cluster")):
        values = read_yaml(CONF_FOLDER / "cluster" / f"{name}.yaml")
        gpus, gpu_name = values["gpus_per_node"], values["gpu"]["base"]
        gbps = gpus * values["internode_gbps_per_gpu"]
        presets[name] = Instance(gpus, values["host_memory_gib"], name, gpu_name, gbps)
    return presets


def instance_type(cluster: Cluster) -> str | None:
    """Return `instance_type`, or else the smallest preset that has the plan's node."""
    if cluster.instance_type:
        return cluster.instance_type
    gpu = cluster.gpu
    suitable = sorted(
        x
        for x in _presets().values()
        if x.gpu_name == gpu.name and (gpu.is_cpu or x.gpus >= cluster.ranks_per_node)
    )
    memory_gib = cluster.host_memory_gib or 2 * cluster.ranks_per_node * gpu.memory_gib
    large_enough = [x for x in suitable if x.host_memory_gib >= memory_gib] or suitable[-1:]
    return large_enough[0].name if large_enough else None


def instance_refusals(cluster: Cluster) -> list[str]:
    name, gpu = cluster.instance_type, cluster.gpu
    if name is None:
        return []
    key = f"cluster.instance_type={shown(name)}"
    if not (match := _TYPE.fullmatch(name)):
        return [f"{key} is not the name of a SageMaker instance, such as ml.p5.48xlarge"]
    preset = _presets().get(name)
    if preset is None:
        if match[1].startswith(("p", "g")) != gpu.is_cpu:
            return []
        has = "GPUs" if gpu.is_cpu else "no GPU"
        return [f"{key} has {has}, and the plan is for gpu={shown(gpu.name)}. Change one of them"]
    way_out = f"Plan with cluster={name} and no other GPU or node"
    if preset.gpu_name != gpu.name:
        return [
            f"{key} has gpu={preset.gpu_name}, and the plan is for {shown(gpu.name)}. {way_out}"
        ]
    if gpu.is_cpu:
        return []
    if cluster.ranks_per_node > preset.gpus:
        return [f"gpus_per_node={cluster.gpus_per_node}: {name} has {preset.gpus}. {way_out}"]
    real_gib = shipped_gpu(preset.gpu_name)["gpu"]["memory_gib"]
    if gpu.memory_gib > real_gib * (1 + _DRIVER_SHARE):
        return [f"gpu.memory_gib={gpu.memory_gib:g}: {name} has {real_gib:g} GiB a GPU. {way_out}"]
    return []


def instance_warnings(cluster: Cluster) -> list[str]:
    name = instance_type(cluster) or ""
    preset = _presets().get(name)
    if preset is None:
        return [f"{name} has no preset: neither its name nor its GPUs have been checked."]
    warnings = [] if cluster.instance_type else [f"No instance type was set, so it is {name}."]
    again = f"Plan again with cluster={name}."
    planned_gbps = cluster.internode_gbps_per_gpu * cluster.ranks_per_node
    if cluster.nodes > 1 and planned_gbps > preset.gbps:
        warnings.append(
            f"The plan assumes {planned_gbps:g} Gb/s a node, and there are {preset.gbps:g}. {again}"
        )
    planned_gib = cluster.gpu.memory_gib if cluster.gpu.is_cpu else cluster.host_memory_gib or 0
    if planned_gib > preset.host_memory_gib:
        warnings.append(
            f"The plan assumes {planned_gib:g} GiB of memory a node, and there are "
            f"{preset.host_memory_gib:g}. {again}"
        )
    if not cluster.gpu.is_cpu and (idle := cluster.nodes * preset.gpus - cluster.gpus):
        warnings.append(f"{cluster.nodes} x {name} leaves {idle} of its GPUs idle.")
    return warnings
