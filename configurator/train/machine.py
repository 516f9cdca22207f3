"""Whether this machine can run a recipe, found out before any rank starts."""

import importlib.util
import os
import re
import sys
from pathlib import Path

from configurator.errors import ConfiguratorError, InputError
from configurator.megatron.pairs import YARN_SINCE
from configurator.megatron.releases import NEWEST, OLDEST, at_least, series
from configurator.recipes.layout import LIBRARIES
from configurator.recipes.schema import Recipe
from configurator.train.recurrent_packages import require_kernels
from configurator.train.supervisor import ERROR_FOLDER

_MODULES = ("torch", "megatron", "psutil")
_OF_A_RANK = {"RANK", "WORLD_SIZE"}


def require_train_extra(recipe: Recipe) -> None:
    """Raise unless torch is installed, and a megatron-core that can run the recipe."""
    if missing := [name for name in _MODULES if importlib.util.find_spec(name) is None]:
        raise ConfiguratorError(
            f"Training needs the train extra, and {', '.join(missing)} cannot be imported. "
            'In a clone of llm-configurator, run: pip install ".[train]"'
        )
    require_kernels(recipe)
    if recipe.layout.dispatcher in LIBRARIES and importlib.util.find_spec("deep_ep") is None:
        raise ConfiguratorError(
            f"dispatcher={recipe.layout.dispatcher} needs DeepEP, and deep_ep cannot be imported. "
            "Install it, or plan again with dispatcher=alltoall."
        )
    found, needed = installed_release(), _needed_release(recipe)
    if found and at_least(found, needed) and at_least(NEWEST, found):
        return
    # The wheels after the oldest are for Python 3.12 and later.
    wheel = NEWEST if sys.version_info >= (3, 12) else OLDEST
    if at_least(wheel, needed):
        advice = f"Run: pip install megatron-core=={wheel}"
    else:
        advice = (
            f"Plan again with megatron={series(OLDEST)}, or use Python 3.12 or later, and there "
            'run in a clone of llm-configurator: pip install ".[train]"'
        )
    releases = " to ".join(dict.fromkeys(map(series, (needed, NEWEST))))
    raise ConfiguratorError(
        f"The recipe trains on megatron-core {releases}, and {found or 'none'} is installed. "
        f"{advice}"
    )


def _needed_release(recipe: Recipe) -> str:
    """Return the oldest megatron-core that runs the recipe as it is written.

    A plain model's recipe names a later release only to ask for YaRN, which the oldest has too.
    On GPUs, the layout's features may depend on that release as well.
    """
    model, release = recipe.model, recipe.launch.megatron
    has_yarn = model.rope_scaling is not None and model.rope_scaling.kind == "yarn"
    is_for_yarn = has_yarn and not model.has_extensions and series(release) == YARN_SINCE
    return OLDEST if is_for_yarn and recipe.cluster.gpu.is_cpu else release


def installed_release() -> str | None:
    """Return the series of the megatron-core that Python would import, without importing it.

    The package's metadata would miss a checkout on PYTHONPATH, as NVIDIA's images have.
    """
    core = importlib.util.find_spec("megatron.core")
    file = Path(core.origin).with_name("package_info.py") if core and core.origin else None
    text = file.read_text(encoding="utf-8") if file and file.is_file() else ""
    numbers = re.search(r"^MAJOR = (\d+)\nMINOR = (\d+)", text, re.MULTILINE)
    return ".".join(numbers.groups()) if numbers else None


def started_as_rank(gpus: int) -> bool:
    """Return whether torchrun or srun started this process as a rank.

    Under srun, it also sets torchrun's variables from Slurm's.
    """
    env = os.environ
    # In an image with PyTorch, Pyxis gives every task of Slurm a RANK, and enroot's hook, where a
    # site has it, a WORLD_SIZE. So a task that is alone may have both, and is to start the ranks.
    has_launcher = "TORCHELASTIC_RUN_ID" in env or ERROR_FOLDER in env
    if env.get("WORLD_SIZE") == "1" and not has_launcher:
        return False
    if not env.keys() >= _OF_A_RANK and int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        env["RANK"], env["WORLD_SIZE"] = env["SLURM_PROCID"], env["SLURM_STEP_NUM_TASKS"]
        env["LOCAL_RANK"] = env["SLURM_LOCALID"]
        env.setdefault("MASTER_PORT", str(20000 + int(env["SLURM_JOB_ID"]) % 10000))
        if "MASTER_ADDR" not in env:  # the first host: r[1-2]n[01-02],x gives r1n01
            hosts = re.sub(r"\[([0-9]+)[^]]*\]", r"\1", env["SLURM_STEP_NODELIST"])
            env["MASTER_ADDR"] = hosts.partition(",")[0]
    if not env.keys() >= _OF_A_RANK:
        return False
    if env["WORLD_SIZE"] != str(gpus):
        raise InputError(
            f"{env['WORLD_SIZE']} ranks were started, and the recipe is for gpus={gpus}. "
            f"Start that many, or plan again with gpus={env['WORLD_SIZE']}."
        )
    return True


def require_room_for_all_ranks(recipe: Recipe, needed_gib: float, machine_gib: float) -> None:
    """Raise unless this machine alone can run the job, at `needed_gib` for each rank."""
    cluster = recipe.cluster
    if cluster.nodes > 1:
        raise InputError(
            f"The recipe is for {cluster.gpus} GPUs on {cluster.nodes} nodes, and this is one "
            "machine. Run its launch.sh on every node, or plan a small model with gpu=cpu."
        )
    if cluster.gpu.is_cpu and cluster.gpus * needed_gib > machine_gib:
        raise InputError(
            f"The recipe's {cluster.gpus} ranks need {cluster.gpus * needed_gib:.1f} GiB of "
            f"memory, and this machine has {machine_gib:.1f}. Plan it again here, with gpu=cpu."
        )


def require_devices(recipe: Recipe, count: int) -> None:
    gpu, precision = recipe.cluster.gpu, recipe.training.precision
    if gpu.is_cpu:
        return
    import torch

    found = torch.cuda.device_count()
    if found < count:
        raise InputError(
            f"The recipe needs {count} x {gpu.name} on this machine, and torch finds {found} GPUs. "
            f"Plan it again with {f'gpus={found}' if found else 'gpu=cpu'}."
        )
    if precision == "bf16" and torch.cuda.get_device_capability(0)[0] < 8:
        raise InputError(
            f"precision=bf16 is not available on {torch.cuda.get_device_name(0)}. "
            "Plan again with precision=fp16 or fp32."
        )
