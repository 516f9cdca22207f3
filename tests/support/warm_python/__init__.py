"""A `python` that starts with torch and transformers imported, which saves 5 to 9 s a process.

Use `warm_python()` in place of `sys.executable`, with `-c`, `-m` or a script. A server forks the
process, with the caller's streams, folder and environment. Megatron and our own package are not
preloaded, so PYTHONPATH chooses the release and the trainer's import hooks run as they always do.

Start a cold process to test what is imported, what happens while Python shuts down, the tree of
processes, or anything in another namespace. Forked processes also share their seed for `hash`.
"""

import atexit
import functools
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

_SERVER_ENV = {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    # Keep freed memory: tensors would otherwise be mapped, faulted in and unmapped at every step.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "THP_MEM_ALLOC_ENABLE": "1",  # torch then asks for huge pages for large tensors
}
_PROGRAMS = {"python": "", "configure": "-m configurator", "torchrun": "-m torch.distributed.run"}


def warm_python() -> str:
    """Return the program's path. It is also `sys.executable` in the processes that it starts."""
    return str(_programs() / "python") if sys.platform == "linux" else sys.executable


def with_warm_path(env: dict[str, str]) -> dict[str, str]:
    """Return `env` with a PATH on which torchrun, configure, and so their ranks, start warm."""
    return {**env, "PATH": f"{Path(warm_python()).parent}{os.pathsep}{env['PATH']}"}


@functools.cache
def _programs() -> Path:
    """Start this process's server, and return the folder of the programs that call it."""
    here, folder = Path(__file__).parent, Path(tempfile.mkdtemp(prefix="warm-python-"))
    for name, words in _PROGRAMS.items():
        client = shlex.join([sys.executable, "-IS", f"{here}/client.py", f"{folder}/socket"])
        (folder / name).write_text(f'#!/bin/bash\nexec {client} {words} "$@"\n')
        (folder / name).chmod(0o755)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen()  # callers wait here while the server imports
        server = subprocess.Popen(
            [sys.executable, "-P", here / "server.py", str(listener.fileno()), folder / "python"],
            env=_SERVER_ENV | {x: os.environ[x] for x in os.environ.keys() & {"HOME", "PATH"}},
            cwd=folder,
            stdin=subprocess.PIPE,  # it ends when this closes
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.communicate)
    return folder
