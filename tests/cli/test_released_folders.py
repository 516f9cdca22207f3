"""Job folders as release 0.1.0 wrote them. Users have such folders, so never refresh the sample."""

import os
import subprocess
import tarfile
from pathlib import Path

import pytest

from configurator.files.recipe_file import read_recipe

SAMPLE = Path(__file__).parents[1] / "data" / "job-folders-0.1.0.tar.xz"
with tarfile.open(SAMPLE) as sample:
    FOLDERS = [member.name for member in sample if member.isdir()]
WITH_FLAGS = [name for name in FOLDERS if "megatron-lm" in name and "kubeflow" not in name]
# Changed on purpose after that release.
DROPPED = "--dist-ckpt-optim-fully-reshardable"  # it gathers a whole stage on every GPU
ADDED = "--distributed-timeout-minutes"  # the ranks wait while rank 0 indexes the data


@pytest.fixture(autouse=True)
def unpacked(tmp_path):
    with tarfile.open(SAMPLE) as archive:
        archive.extractall(tmp_path, filter="data")


@pytest.mark.slow
@pytest.mark.parametrize("folder", FOLDERS)
def test_a_released_folder_passes_and_is_exported_in_place(configure, folder):
    stored = read_recipe(Path(folder))
    for line in (f"check {folder}", f"export recipe={folder} out={folder}", f"check {folder}"):
        code, out, err = configure(line)
        assert code == 0, err
    assert "by an older" not in out and read_recipe(Path(folder)) == stored


def started_flags(folder):
    """Run launch.sh under Megatron 0.16, with a torchrun that prints its arguments."""
    Path("torchrun").write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
    Path("torchrun").chmod(0o755)
    env = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "MEGATRON_RELEASE": "0.16"}
    env |= {"MASTER_ADDR": "localhost", "NODE_RANK": "0"}
    printed = subprocess.check_output(["bash", f"{folder}/launch.sh"], env=env, text=True)
    return sorted(f"--{flag}".strip() for flag in f"\n{printed}".split("\n--"))


@pytest.mark.slow
@pytest.mark.parametrize("folder", WITH_FLAGS)
def test_a_recipe_without_kernels_gives_the_flags_that_it_gave(configure, folder):
    assert "kernels" not in Path(folder, "recipe.yaml").read_text()
    released = [flag for flag in started_flags(folder) if flag != DROPPED]
    assert configure(f"export recipe={folder} out={folder}").code == 0
    assert len(released) > 50
    assert [flag for flag in started_flags(folder) if not flag.startswith(ADDED)] == released
