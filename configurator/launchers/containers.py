"""What a job in a container needs from its image and its mounts, under any launcher."""

import posixpath
import re
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from configurator.engines import engine_for
from configurator.engines.megatron_data import cannot_be_hub_name
from configurator.errors import shown
from configurator.files.reading import path_exists
from configurator.recipes.schema import Recipe

_THIS_PACKAGE = "llm-configurator with its train extra"
_NAMED_PATHS = 3  # in one warning


class Mount(NamedTuple):
    source: str  # a path of the host, or a volume's name
    path: PurePosixPath
    read_only: bool


def normal_path(path: str) -> PurePosixPath:
    return PurePosixPath(posixpath.normpath(re.sub("^/+", "/", path)))


def mount_under(path: str, mounts: Sequence[Mount]) -> Mount | None:
    around = [mount for mount in mounts if normal_path(path).is_relative_to(mount.path)]
    return max(around, key=lambda mount: len(mount.path.parts), default=None)


def is_path(tokenizer: str) -> bool:
    """Return whether a tokenizer is a file or a folder, and not a name on the Hugging Face hub."""
    is_absolute = tokenizer.startswith(("/", "~"))
    return is_absolute or cannot_be_hub_name(tokenizer) or path_exists(tokenizer)


def written_folders(recipe: Recipe) -> dict[str, str]:
    """Return the folders that the job writes to, by the keys that name them."""
    training = recipe.training
    folders = {"checkpoints": training.checkpoints.folder, "data_cache": training.data_cache}
    return {key: folder for key, folder in folders.items() if folder}


def read_only_folders(recipe: Recipe, mounts: Sequence[Mount]) -> list[str]:
    return [
        f"{key}={shown(folder)} lies on {shown(under.source)}, which is mounted read-only"
        for key, folder in written_folders(recipe).items()
        if (under := mount_under(folder, mounts)) and under.read_only
    ]


def index_warnings(recipe: Recipe, mounts: Sequence[Mount]) -> list[str]:
    if recipe.launch.engine not in ("megatron-lm", "bridge") or recipe.training.data_cache:
        return []
    for source in recipe.training.data:
        if (under := mount_under(source.path, mounts)) and under.read_only:
            return [
                f"Megatron writes its indexes beside data={shown(source.path)}, which is mounted "
                "read-only. Set data_cache= to a folder that all nodes can write."
            ]
    return []


def passed_paths(recipe: Recipe) -> list[tuple[str, str]]:
    """Return the absolute paths in `extra_args` and `env`, each with its key."""
    launch = recipe.launch
    texts = [("extra_args", word.rpartition("=")[2]) for word in launch.extra_args]
    texts += [(f"env.{name}", value) for name, value in launch.env.items()]
    return [(key, text) for key, text in texts if text.startswith("/")]


def unmounted_warnings(
    lead: str, paths: Sequence[tuple[str, str]], mounts: Sequence[Mount] = ()
) -> list[str]:
    """Return a warning that starts with `lead` and lists the paths on none of `mounts`."""
    unseen = [f"{key}={shown(path)}" for key, path in paths if not mount_under(path, mounts)]
    if not unseen:
        return []
    more = f" and {len(unseen) - _NAMED_PATHS} more" if len(unseen) > _NAMED_PATHS else ""
    return [f"{lead}: {', '.join(unseen[:_NAMED_PATHS])}{more}."]


def image_warnings(
    recipe: Recipe,
    *,
    is_outside: Callable[[str], bool],
    for_launcher: Sequence[str] = (),
    is_installed_at_start: bool = False,
) -> list[str]:
    """Return a warning that lists what the container image must hold.

    `is_outside` tells whether a checkout or a script at a path comes from elsewhere. With
    `is_installed_at_start`, the launcher brings this package and what pip can add to torch.
    """
    launch, engine = recipe.launch, engine_for(recipe)
    if not launch.image or engine.support(recipe).obstacles:
        return []
    needs = ["torch"] if is_installed_at_start else _packages(recipe)
    if not recipe.cluster.gpu.is_cpu and launch.engine not in ("deepspeed", "lightning"):
        needs.append("Transformer Engine")
    if launch.entrypoint and launch.engine != "megatron-core":
        if not is_outside(launch.entrypoint):
            needs.append(shown(launch.entrypoint, 200))
        needs.append("what your script imports")
    elif engine.command(recipe).folders:
        if launch.megatron_path and not is_outside(launch.megatron_path):
            needs.append(f"the checkout at {shown(launch.megatron_path, 200)}")
        needs.append("what the checkout imports")
    *first, last = [*for_launcher, *needs]
    listed = f"{', '.join(first)} and {last}" if first else last
    return [f"For engine={launch.engine} the image must hold {listed}."]


def _packages(recipe: Recipe) -> list[str]:
    launch = recipe.launch
    if launch.engine == "megatron-core":
        return [_THIS_PACKAGE]
    if launch.engine in ("megatron-lm", "bridge"):
        return [_THIS_PACKAGE if recipe.cluster.gpu.is_cpu else "torch"]
    packages = ["torch"]
    if launch.engine == "lightning":
        packages += ["lightning", "jsonargparse[signatures]"]
    if launch.engine == "deepspeed" or recipe.layout.zero:
        packages.append("deepspeed")
    if not launch.entrypoint:
        packages.append("transformers")
    return packages
