"""Names and volumes of a TrainJob: what a cluster would refuse, and what a pod would not find."""

import posixpath
import re

from configurator.engines import command_of
from configurator.errors import shown
from configurator.launchers import containers, racks
from configurator.launchers.containers import Mount, mount_under, normal_path
from configurator.launchers.launcher import job_name, missing_settings
from configurator.recipes.schema import Recipe

DEFAULT_RUNTIME = "torch-distributed"
NODE = "node"  # what Kubeflow's runtimes call both the trainer's job and its container
SHARED_MEMORY = "/dev/shm"

_LABEL = "[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_MAX_LABEL_LENGTH = 63
_SUBDOMAIN = rf"(?=[^:]{{1,253}}(?::|$)){_LABEL}(?:\.{_LABEL})*"
_LABEL_RULE = "lower-case letters, digits and inner hyphens"
_MOUNT = re.compile(f"({_SUBDOMAIN}):(/[^:]+)(:ro)?")
_RACK_ADVICE = "Your runtime must place them so, as Kueue does with podset-slice-size {nodes}."
# The operator's torch plugin sets the first five, and the pod makes the others of them.
_RESERVED_VARIABLES = (
    *("PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT"),
    *("NODE_RANK", "MASTER_ADDR", "MASTER_PORT"),
)


def mounts_of(recipe: Recipe) -> list[Mount]:
    """Return the well-formed mounts. `refusals` reports the others."""
    matches = filter(None, map(_MOUNT.fullmatch, recipe.launch.mounts))
    return [Mount(match[1], normal_path(match[2]), bool(match[3])) for match in matches]


def _lasting_folder(recipe: Recipe) -> str | None:
    """Return a folder that outlives the pod: the first writable mount, or else `checkpoints`."""
    writable = (str(mount.path) for mount in mounts_of(recipe) if not mount.read_only)
    return next(writable, recipe.training.checkpoints.folder)


def pod_folder(recipe: Recipe) -> str:
    """Return the job's folder as the pods see it."""
    return posixpath.join(_lasting_folder(recipe) or "/tmp", job_name(recipe))


def refusals(recipe: Recipe) -> list[str]:
    needed = {"image": "container image"}
    needs_volume = recipe.cluster.nodes > 1 and not _lasting_folder(recipe)
    if needs_volume:  # each rank writes its own part of a checkpoint
        needed["mounts"] = "claim:/path, a volume that all nodes share"
    reasons = [*missing_settings(recipe, needed), *_name_refusals(recipe), *_path_refusals(recipe)]
    if (
        needs_volume
        and recipe.launch.mounts
        and all(x.endswith(":ro") for x in recipe.launch.mounts)
    ):
        reasons.append(
            "mounts are all read-only, and several nodes need one to save checkpoints to"
        )
    if reserved := [f"env.{name}" for name in recipe.launch.env if name in _RESERVED_VARIABLES]:
        reasons.append(f"Kubeflow sets {', '.join(reserved)} for each pod. Leave that out")
    return reasons


def _name_refusals(recipe: Recipe) -> list[str]:
    launch, name, reasons = recipe.launch, job_name(recipe), []
    # JobSet makes this of the name for its last pod, and refuses it beyond one label's length.
    longest = _MAX_LABEL_LENGTH - len(f"-{NODE}-0-{recipe.cluster.nodes - 1}-abcde")
    if not re.fullmatch(f"(?=[a-z]){_LABEL}", name):
        reasons.append(f"job_name={shown(name)} must be {_LABEL_RULE}, and start with a letter")
    if len(name) > longest:
        reasons.append(
            f"job_name={shown(name)} has {len(name)} characters, and the names of its pods leave "
            f"room for {longest}. Shorten it"
        )
    namespace = launch.namespace
    if namespace and not (re.fullmatch(_LABEL, namespace) and len(namespace) <= _MAX_LABEL_LENGTH):
        reasons.append(
            f"namespace={shown(namespace)} must be up to {_MAX_LABEL_LENGTH} {_LABEL_RULE}"
        )
    if launch.runtime and not re.fullmatch(_SUBDOMAIN, launch.runtime):
        reasons.append(
            f"runtime={shown(launch.runtime)} must name a ClusterTrainingRuntime, in {_LABEL_RULE}"
        )
    if launch.image and not re.fullmatch(r"(?!.*://)[\w\[][-\w.:/@+\[\]]*", launch.image, re.ASCII):
        reasons.append(f"image={shown(launch.image)} must be a name such as registry/trainer:1.0")
    return reasons


def _path_refusals(recipe: Recipe) -> list[str]:
    reasons = [
        f"mounts has {shown(text)}, but launcher=kubeflow takes claim:/path or claim:/path:ro, "
        "with the name of a PersistentVolumeClaim"
        for text in recipe.launch.mounts
        if not _MOUNT.fullmatch(text)
    ]
    taken = {"/", SHARED_MEMORY}
    for mount in mounts_of(recipe):
        if str(mount.path) in taken:
            reasons.append(f"mounts has {shown(mount.path)}, which is taken. Choose another path")
        taken.add(str(mount.path))
    reasons += [
        f"{key}={shown(folder)} would be lost with its pod. Give an absolute path on a volume, or "
        "leave it out"
        for key, folder in containers.written_folders(recipe).items()
        if not folder.startswith("/")
    ]
    return reasons + containers.read_only_folders(recipe, mounts_of(recipe))


def warnings(recipe: Recipe) -> list[str]:
    launch, cluster, mounts = recipe.launch, recipe.cluster, mounts_of(recipe)

    def is_outside(path: str) -> bool:
        is_carried = path == launch.entrypoint and not path.startswith("/")
        return is_carried or bool(mount_under(path, mounts))

    found = containers.image_warnings(recipe, is_outside=is_outside) + _path_warnings(recipe)
    checkouts = command_of(recipe).folders
    if not launch.megatron_path and checkouts.keys() - launch.env.keys():
        found.append("The image must hold the engine's checkout. Name it with megatron_path=.")
    if (idle := -cluster.gpus % cluster.ranks_per_node) and not cluster.gpu.is_cpu:
        found.append(f"All pods are alike, so {idle} of the last one's GPUs will be idle.")
    if cluster.nodes > 1 and not cluster.gpu.is_cpu and launch.runtime in (None, DEFAULT_RUNTIME):
        found.append(
            f"The plan counts on {cluster.internode_gbps_per_gpu:g} Gb/s a GPU between nodes, but "
            f"{DEFAULT_RUNTIME} asks for no RDMA device. Name your site's runtime=, if it has one."
        )
    return found + racks.placement_warnings(recipe, _RACK_ADVICE)


def _path_warnings(recipe: Recipe) -> list[str]:
    training, mounts, found = recipe.training, mounts_of(recipe), []
    folder, tokenizer = training.checkpoints.folder, training.tokenizer
    if not _lasting_folder(recipe):
        found.append(
            "Checkpoints will be lost with the pod. Add mounts=<claim>:/path to keep them."
        )
    elif folder and not mount_under(folder, mounts):
        found.append(
            f"checkpoints={shown(folder)} is on none of mounts. Unless the runtime mounts a shared "
            "volume there, they will be lost with the pods."
        )
    paths = [("data", source.path) for source in training.data]
    paths += [
        (key, path) for key in ("init", "branch", "data_cache") if (path := getattr(training, key))
    ]
    if tokenizer and containers.is_path(tokenizer):
        paths.append(("tokenizer", tokenizer))
    lead = "Not on any of mounts, so the image or the runtime must provide it"
    found += containers.unmounted_warnings(lead, paths + containers.passed_paths(recipe), mounts)
    return found + containers.index_warnings(recipe, mounts)
