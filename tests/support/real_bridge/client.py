"""Ask Megatron-Bridge's own code what it makes of a recipe's command. No GPU is needed."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from configurator.engines import engine_for
from configurator.recipes.schema import Recipe

JOB_FOLDER, LAUNCH_FOLDER = "/my job", "/my home"
_REPOSITORY = Path(__file__).parents[3]


def _source_folders() -> list[Path]:
    """Return the wheels that scripts/test unpacks, or the parts of the MEGATRON_BRIDGE checkout."""
    if checkout := os.environ.get("MEGATRON_BRIDGE"):
        parts = ("3rdparty/Megatron-LM", "src", "scripts/training")
        return [Path(checkout).resolve() / part for part in parts]
    return [Path(sys.prefix) / name for name in ("megatron-0.21.0", "megatron-bridge")]


def _request(recipe: Recipe) -> dict:
    command = engine_for(recipe).command(recipe)
    launch = {"WORLD_SIZE": str(recipe.cluster.gpus), "JOB_DIR": JOB_FOLDER, "PWD": LAUNCH_FOLDER}
    return {"argv": list(command.arguments), "env": {**launch, **command.env}}


def ask_bridge(recipes: Sequence[Recipe]) -> list[dict]:
    """Return one reply per recipe. Batch them: importing Bridge takes over ten seconds.

    A reply has `error`, which is None if Bridge accepts the job. It then also has:
        config        the validated configuration by dotted key, with objects given by name
        chunk_layers  per pipeline rank, the layers that Megatron gives each virtual chunk
        attention     the kernels that the model may use, or the error that building it raises
    """
    folders = _source_folders()
    for folder in folders:
        if not folder.is_dir():
            raise RuntimeError(f"{folder} is missing. Run scripts/test, or check MEGATRON_BRIDGE.")
    # A subprocess, because the worker fakes packages and imports its own megatron.
    worker = subprocess.run(
        [sys.executable, "-m", "tests.support.real_bridge.worker", *folders],
        input=json.dumps([_request(recipe) for recipe in recipes]),
        cwd=_REPOSITORY,
        capture_output=True,
        text=True,
        check=False,
    )
    if worker.returncode:
        raise RuntimeError(f"the worker exited with {worker.returncode}:\n{worker.stderr[-4000:]}")
    return json.loads(worker.stdout)
