"""Ask Megatron-Bridge's own code what it makes of a recipe's command. No GPU is needed."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from configurator.engines import engine_for
from configurator.recipes.schema import Recipe
from tests.support.real_megatron.jobs import CAPABILITIES
from tests.support.warm_python import warm_python

JOB_FOLDER, LAUNCH_FOLDER = "/my job", "/my home"
# The wheels that scripts/test unpacks: of megatron-core, and of Bridge.
NEWEST, LAST_WITH_GEMMA2 = ("0.21.0", "bridge"), ("0.19.2", "bridge-0.6.2")
_REPOSITORY = Path(__file__).parents[3]
_TORCHRUN = """#!/usr/bin/env python3
import json, os, sys
print(json.dumps({"argv": sys.argv[sys.argv.index("--recipe") :], "env": dict(os.environ)}))
"""


def _source_folders(wheels: tuple[str, str]) -> list[Path]:
    """Return the folders of the wheels, or the parts of the MEGATRON_BRIDGE checkout."""
    if checkout := os.environ.get("MEGATRON_BRIDGE"):
        parts = ("3rdparty/Megatron-LM", "src", "scripts/training")
        return [Path(checkout).resolve() / part for part in parts]
    return [Path(sys.prefix) / f"megatron-{name}" for name in wheels]


def request_for(recipe: Recipe, **more) -> dict:
    """`build=True` asks for the stages to be built, and `transformers=CONFIG` for a comparison."""
    command = engine_for(recipe).command(recipe)
    launch = {"WORLD_SIZE": str(recipe.cluster.gpus), "JOB_DIR": JOB_FOLDER, "PWD": LAUNCH_FOLDER}
    # Validation asks only that these folders exist.
    launch |= dict.fromkeys(command.lookups, str(_REPOSITORY))
    gpu = recipe.cluster.gpu
    device = {"name": f"NVIDIA {gpu.name.upper()}", "major": CAPABILITIES[gpu.generation][0]}
    return {"argv": list(command.arguments), "env": launch | command.env, "gpu": device, **more}


def ask_bridge(requests: Iterable[dict], wheels: tuple[str, str] = NEWEST) -> list[dict]:
    """Return one reply per request. Batch them: importing Bridge takes over ten seconds.

    A reply has `error`, which is None if Bridge accepts the job. It then also has:
        config        the validated configuration by dotted key, with objects given by name
        chunk_layers  per pipeline rank, the layers that Megatron gives each virtual chunk
        env           the variables of the job, with those that the base recipe adds
        attention     the kernels that the model may use, or the error that building it raises
        blocks_stops  with asynchronous saves: whether their workers start with SIGTERM blocked
        stage_parameters, logit_error    where they were asked for; see built_models.py
        probe         with `probe="module:function"`, what function(config, request) returned
    """
    return _replies("worker", requests, wheels)


def start_of(job: Path) -> dict:
    """Run a job's launch.sh from its parent folder, and return what torchrun would have started."""
    with tempfile.TemporaryDirectory() as folder:
        torchrun = Path(folder) / "torchrun"
        torchrun.write_text(_TORCHRUN)
        torchrun.chmod(0o755)
        path = os.pathsep.join([folder, str(Path(sys.executable).parent), os.environ["PATH"]])
        launch = subprocess.run(
            [job / "launch.sh"],
            cwd=job.parent,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
            check=False,
        )
    assert not launch.returncode, launch.stderr
    return json.loads(launch.stdout.splitlines()[-1])


def train_in_bridge(starts: Iterable[dict]) -> list[list[dict]]:
    """Return the steps of each start, with their number, loss, grad_norm, lr and samples.

    A start with `stop_at` gets SIGTERM during that step.
    """
    return _replies("training_worker", starts, NEWEST)


def _replies(module: str, requests: Iterable[dict], wheels: tuple[str, str]) -> list:
    folders = _source_folders(wheels)
    for folder in folders:
        if not folder.is_dir():
            raise RuntimeError(f"{folder} is missing. Run scripts/test, or check MEGATRON_BRIDGE.")
    # A subprocess, because the worker fakes packages and imports its own megatron.
    worker = subprocess.run(
        [warm_python(), "-m", f"tests.support.real_bridge.{module}", *folders],
        input=json.dumps(list(requests)),
        cwd=_REPOSITORY,
        capture_output=True,
        text=True,
        check=False,
    )
    if worker.returncode:
        raise RuntimeError(f"the worker exited with {worker.returncode}:\n{worker.stderr[-4000:]}")
    return json.loads(worker.stdout)
