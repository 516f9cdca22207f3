"""Ask Megatron-Bridge's own code what it makes of a recipe's command. No GPU is needed."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from configurator.engines import engine_for
from configurator.recipes.schema import Recipe
from tests.support.real_megatron.jobs import CAPABILITIES

JOB_FOLDER, LAUNCH_FOLDER = "/my job", "/my home"
# The wheels that scripts/test unpacks: of megatron-core, and of Bridge.
NEWEST, LAST_WITH_GEMMA2 = ("0.21.0", "bridge"), ("0.19.2", "bridge-0.6.2")
_REPOSITORY = Path(__file__).parents[3]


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
    folders = _source_folders(wheels)
    for folder in folders:
        if not folder.is_dir():
            raise RuntimeError(f"{folder} is missing. Run scripts/test, or check MEGATRON_BRIDGE.")
    # A subprocess, because the worker fakes packages and imports its own megatron.
    worker = subprocess.run(
        [sys.executable, "-m", "tests.support.real_bridge.worker", *folders],
        input=json.dumps(list(requests)),
        cwd=_REPOSITORY,
        capture_output=True,
        text=True,
        check=False,
    )
    if worker.returncode:
        raise RuntimeError(f"the worker exited with {worker.returncode}:\n{worker.stderr[-4000:]}")
    return json.loads(worker.stdout)
