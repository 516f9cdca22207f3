"""What a job's launch.sh really passes to a release, as a request for the real Megatron."""

import os
import subprocess
import sys
from pathlib import Path

from configurator.launchers import launch_files
from tests.support.real_megatron.client import megatron_tree
from tests.support.real_megatron.jobs import CAPABILITIES

_SEPARATOR = "--end-of-arguments"
_TORCHRUN = f'#!/bin/bash\nprintf "%s\\0" "$@" {_SEPARATOR}\nenv -0\n'


def run_launch_script(recipe, folder: Path, release: str) -> subprocess.CompletedProcess:
    """Write a job and start it on the release's tree, with a torchrun that prints what it gets."""
    for name, text in {**launch_files(recipe, ()), "bin/torchrun": _TORCHRUN}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "bin/torchrun").chmod(0o755)
    env = {
        "PATH": os.pathsep.join([f"{folder}/bin", str(Path(sys.executable).parent), os.defpath]),
        "MEGATRON_PATH": str(megatron_tree(release)),
        "NODE_RANK": str(recipe.cluster.nodes - 1),  # the last node may have fewer ranks
        "MASTER_ADDR": "127.0.0.1",
    }
    return subprocess.run(
        ["bash", folder / "launch.sh"], env=env, capture_output=True, text=True, check=False
    )


def launched_request(recipe, folder: Path, release: str, **more) -> dict:
    """Return the request with the words, the environment and the ranks that torchrun is given."""
    run = run_launch_script(recipe, folder, release)
    assert run.returncode == 0, run.stderr
    words = run.stdout.split("\0")[:-1]
    end = words.index(_SEPARATOR)
    script, *argv = words[words.index("--") + 1 : end]
    if (megatron_tree(release) / "pretrain_gpt.py").exists():  # a wheel has no entry scripts
        assert Path(script).is_file(), script
    nodes, on_last = (int(words[words.index(x) + 1]) for x in ("--nnodes", "--nproc-per-node"))
    return {
        "world_size": (nodes - 1) * recipe.cluster.ranks_per_node + on_last,
        "argv": argv,
        "entry": Path(script).stem.removeprefix("pretrain_"),
        "env": dict(variable.split("=", 1) for variable in words[end + 1 :]),
        "capability": CAPABILITIES[recipe.cluster.gpu.generation],
        **more,
    }
