"""A stand-in for Pyxis and enroot, around the real srun.

A task sees the image in place of the test's folder, and of that folder only what was mounted.
What it writes elsewhere in there is lost when it ends. An image is a folder, laid out like the
test's; its `environment.json` holds its variables.
"""

import ctypes
import json
import os
import shlex
import shutil
import sys
from pathlib import Path

MS_BIND, MS_REC = 0x1000, 0x4000
PREFIX = "--container-"


def with_pyxis(root):
    """Return the words that give a command an srun which takes Pyxis's flags."""
    srun = root / "pyxis/srun"
    srun.parent.mkdir()
    command = shlex.join([sys.executable, __file__, "srun", shutil.which("srun"), str(root)])
    srun.write_text(f'#!/bin/bash\nexec {command} "$@"\n')
    srun.chmod(0o755)
    return ["bash", "-c", 'PATH=$0:$PATH exec "$@"', srun.parent]


def srun(real, root, *words):
    count = next(n for n, word in enumerate(words) if not word.startswith("-"))
    flags = [word for word in words[:count] if not word.startswith(PREFIX)]
    options = dict(x.removeprefix(PREFIX).split("=", 1) for x in words[:count] if x not in flags)
    task = ["unshare", "--mount", sys.executable, __file__, "task", root, json.dumps(options)]
    os.execv(real, [real, *flags, *task, *words[count:]])


def mount(source, target, kind, flags):
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None):
        raise OSError(ctypes.get_errno(), f"cannot mount {target}")


def task(root, options, *command):
    options = json.loads(options)
    os.chdir(options["image"])  # which keeps it in reach
    pairs = [text.split(":")[:2] for text in options["mounts"].split(",")]
    sources = [Path(f"/proc/self/fd/{os.open(source, os.O_PATH)}") for source, _ in pairs]
    mount("image", root, b"tmpfs", 0)
    shutil.copytree(".", root, dirs_exist_ok=True)
    for source, (_, target) in zip(sources, pairs, strict=True):
        place = Path(target).resolve()  # as enroot does, among the mounts so far
        assert place.is_relative_to(root), place
        place.parent.mkdir(parents=True, exist_ok=True)
        if not place.exists():
            place.mkdir() if source.is_dir() else place.touch()
        mount(source, place, None, MS_BIND | MS_REC)
    env = os.environ | json.loads(Path("environment.json").read_text())
    env |= {"RANK": env["SLURM_PROCID"], "LOCAL_RANK": env["SLURM_LOCALID"]}
    env |= {"WORLD_SIZE": env["SLURM_NTASKS"]}  # enroot's 50-slurm-pytorch.sh
    os.chdir(options["workdir"])
    os.execvpe(command[0], command, env)


if __name__ == "__main__":
    {"srun": srun, "task": task}[sys.argv[1]](*sys.argv[2:])
