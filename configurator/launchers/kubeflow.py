"""trainjob.yaml: a TrainJob of Kubeflow Trainer 2.3, with one pod for each node."""

import re
from collections.abc import Sequence
from typing import Any

import yaml

from configurator.engines import command_of
from configurator.engines.command import Command
from configurator.files.manifest import Content
from configurator.files.recipe_file import comment_lines
from configurator.launchers import kubeflow_site as site
from configurator.launchers import torchrun
from configurator.launchers.kubeflow_pod import SCRIPT, literal, pod_files
from configurator.launchers.launcher import Launcher, job_name
from configurator.launchers.shell import quoted
from configurator.recipes.schema import Cluster, Recipe

MANIFEST_NAME = "trainjob.yaml"
_PATCH_OWNER = "llm-configurator/launcher"


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = None
        if "\n" in data and data.replace("\n", "").isprintable():
            style = "|"
        elif not (data.isprintable() and re.match("[A-Za-z/].", data)):
            style = '"'  # kubectl would read y, n, 0o7 and 1e3 as other types
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=style)


_Dumper.add_representer(str, _Dumper.represent_str)


def _resources(cluster: Cluster) -> dict[str, Any]:
    """Return a pod's resources. It requests CPUs, or it would be the first to be evicted."""
    count, gpu = str(cluster.ranks_per_node), cluster.gpu
    is_amd = gpu.link == "xgmi" or re.match(r"amd|mi\d", gpu.name, re.IGNORECASE)
    gpus = {"limits": {"amd.com/gpu" if is_amd else "nvidia.com/gpu": count}}
    return {"requests": {"cpu": count}, **({} if gpu.is_cpu else gpus)}


def _pod_patch(recipe: Recipe) -> dict[str, Any]:
    """Return the patch that adds the volumes, and a /dev/shm large enough for NCCL."""
    mounts = site.mounts_of(recipe)
    claims = dict.fromkeys(mount.source for mount in mounts)  # one volume each, or the pod hangs
    names = {claim: f"claim-{number}" for number, claim in enumerate(claims)}
    volumes = [{"name": x, "persistentVolumeClaim": {"claimName": c}} for c, x in names.items()]
    places = [
        {"name": names[claim], "mountPath": str(path), **({"readOnly": True} if read_only else {})}
        for claim, path, read_only in mounts
    ]
    volumes.append({"name": "shared-memory", "emptyDir": {"medium": "Memory"}})
    places.append({"name": "shared-memory", "mountPath": site.SHARED_MEMORY})
    pod = {
        "terminationGracePeriodSeconds": torchrun.save_seconds(recipe),
        "volumes": volumes,
        "containers": [{"name": site.NODE, "volumeMounts": places}],
    }
    job = {"name": site.NODE, "template": {"spec": {"template": {"spec": pod}}}}
    runtime = {"template": {"spec": {"replicatedJobs": [job]}}}
    return {"manager": _PATCH_OWNER, "trainingRuntimeSpec": runtime}


def _manifest(recipe: Recipe, command: Command) -> dict[str, Any]:
    launch, cluster = recipe.launch, recipe.cluster
    files = pod_files(recipe, command)
    arguments = [site.pod_folder(recipe), *(word for file in files.items() for word in file)]
    trainer = {
        "image": launch.image,
        "numNodes": cluster.nodes,
        "numProcPerNode": command.processes_per_node,
        "resourcesPerNode": _resources(cluster),
        "env": [
            {"name": torchrun.SAVE_VARIABLE, "value": str(torchrun.save_seconds(recipe))},
            {"name": "PYTHONUNBUFFERED", "value": "1"},  # or kubectl logs shows steps late
        ],
        "command": ["bash", "-c", literal(SCRIPT), "trainjob"],
        "args": [literal(word) for word in arguments],
    }
    metadata = {"name": job_name(recipe), "namespace": launch.namespace}
    spec = {
        "runtimeRef": {"name": launch.runtime or site.DEFAULT_RUNTIME},
        "activeDeadlineSeconds": launch.time_limit_seconds,
        "runtimePatches": [_pod_patch(recipe)],
        "trainer": trainer,
    }
    return {
        "apiVersion": "trainer.kubeflow.org/v1alpha1",
        "kind": "TrainJob",
        "metadata": {key: value for key, value in metadata.items() if value},
        "spec": {key: value for key, value in spec.items() if value},
    }


def _files(recipe: Recipe, comments: Sequence[str]) -> dict[str, Content]:
    manifest = _manifest(recipe, command_of(recipe))
    text = yaml.dump(manifest, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)
    return {MANIFEST_NAME: comment_lines(comments) + text}


def _hint(recipe: Recipe, folder_text: str) -> str:
    """Return the command that starts the job: `create`, as `apply` skips a finished namesake."""
    return f"Next: kubectl create -f {quoted(f'{folder_text}/{MANIFEST_NAME}')}"


LAUNCHER = Launcher(
    refusals=site.refusals,
    files=_files,
    hint=_hint,
    settings=("job_name", "image", "namespace", "runtime", "mounts", "time_limit"),
    warnings=site.warnings,
)
