"""The keys that name logs, and those that supply what a log lacks, such as its GPU."""

import functools
import glob
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from configurator.cli.arguments import unquoted
from configurator.cli.config_values import ConfigValues
from configurator.cli.groups import cluster_changes
from configurator.cli.keys import HARDWARE_KEYS
from configurator.errors import InputError, shown
from configurator.files.reading import path_exists, user_path
from configurator.recipes.hardware import DEFAULT_GPU, cluster_with
from configurator.recipes.schema import Cluster

if TYPE_CHECKING:
    from configurator.tune.logged_runs import Given

LOG_KEYS = (*HARDWARE_KEYS, "model.vocab")


def paths_in(key: str, text: str) -> list[Path]:
    """Return the files and folders that a path, a glob, or a list of those names."""
    if path_exists(text):
        return [user_path(text)]
    items = (text[1:-1] if text.startswith("[") and text.endswith("]") else text).split(",")
    paths: list[Path] = []
    for item in (unquoted(x.strip()) for x in items):
        path = str(user_path(item))  # Path.glob takes no absolute pattern
        found = [path] if path_exists(item) else glob.glob(path, recursive=True)  # noqa: PTH207
        if not (item and found):
            raise InputError(f"{key}={shown(item, 200)} cannot be read: no file or folder matches.")
        paths += map(Path, sorted(found))
    return paths


def given_for_logs(values: ConfigValues) -> "Given":
    from configurator.tune.logged_runs import Given  # slow to import

    section = values.sections.get("cluster", {})
    cluster_with(cluster_changes(values.names, section, None))  # a bad key is no fault of a log

    @functools.cache
    def changes(stored: Cluster | None) -> Mapping[str, Any]:
        if not (stored or values.names.keys() & HARDWARE_KEYS):
            print(
                f"A log does not name its GPU, which is taken to be {DEFAULT_GPU}; gpu= or "
                "cluster= sets it.",
                file=sys.stderr,
            )
        return cluster_changes(values.names, section, stored)

    return Given(changes, values.by_path.get("model.vocab"))
