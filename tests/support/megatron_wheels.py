"""Processes that import another release of megatron-core than the installed one."""

import os
from importlib.metadata import version
from pathlib import Path

import pytest

from configurator.megatron.releases import NEWEST, OLDEST, series
from tests.support.any_megatron import wheel_tree

SHIM = Path(__file__).with_name("unpacked_megatron")


def python_path(release):
    """Return the PYTHONPATH under which `release` is the one imported."""
    if series(version("megatron-core")) == series(release):
        return ""
    if (tree := wheel_tree(release)) is None:
        pytest.skip(f"megatron-core {release} is neither installed nor unpacked by scripts/test")
    return os.pathsep.join([str(SHIM), str(tree)])


def both_ends(name):
    """Return the oldest and newest release as a fixture's parameters, each for one xdist worker."""
    return [pytest.param(x, marks=pytest.mark.xdist_group(f"{name}-{x}")) for x in (OLDEST, NEWEST)]
