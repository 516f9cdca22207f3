"""server.py LISTENER_FD PROGRAM: import the slow libraries once, and fork for each client."""

import atexit
import contextlib
import gc
import importlib
import io
import marshal
import os
import runpy
import select
import signal
import site
import socket
import sys
import threading
import traceback
import types
from pathlib import Path

PRELOADED = (
    "einops",
    "hydra",
    "multiprocessing.spawn",  # it then keeps the real interpreter, which can pass on descriptors
    "torch._dynamo",
    "torch._inductor.compile_fx",  # Megatron's decorators call torch.compile
    "torch.distributed.checkpoint",
    "torch.distributed.nn",
    "torch.distributed.run",
    "torch.utils.cpp_extension",
    "torch.utils.tensorboard",
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)


def serve(listener):
    """Return, in a forked process, what its client asks for. The server itself exits."""
    clients = {}  # by the descriptor that tells when the process ends: (process id, connection)
    while True:
        waiting = [client for _, client in clients.values() if client.fileno() >= 0]
        ready = select.select([0, listener, *clients, *waiting], [], [])[0]
        for ended, (pid, client) in list(clients.items()):
            if ended in ready or 0 in ready:
                _kill_group(pid)
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                with client, contextlib.suppress(OSError):
                    client.sendall(b"%d\n" % code)
                os.close(ended)
                del clients[ended]
            elif client in ready:
                _pass_signal(client, pid)
        if 0 in ready:
            os._exit(0)
        if listener in ready and (request := _accept(listener)):
            client, *start = request
            if (pid := os.fork()) == 0:
                for connection in (listener, client, *waiting):
                    connection.close()
                for ended in clients:
                    os.close(ended)
                return start
            clients[os.pidfd_open(pid)] = pid, client
            for stream in start[0]:
                os.close(stream)


def _accept(listener):
    client, _ = listener.accept()
    try:
        _, streams, _, _ = socket.recv_fds(client, 1, 3)
        size = int.from_bytes(client.recv(4, socket.MSG_WAITALL))
        return client, streams, *marshal.loads(client.recv(size, socket.MSG_WAITALL))
    except (OSError, EOFError):  # it was killed while it waited
        return None


def _pass_signal(client, pid):
    """Send the process the signal that its client got. One that is gone got SIGKILL."""
    if not (number := client.recv(1)):
        client.close()
    os.kill(pid, number[0] if number else signal.SIGKILL)


def _kill_group(pid):
    os.kill(pid, signal.SIGKILL)  # it may not lead a group yet
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def take_over(streams, env, folder):
    """Make this process what a new one of the client's would be."""
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin = io.TextIOWrapper(io.BufferedReader(io.FileIO(0, closefd=False)))
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.FileIO(number, "w", closefd=False), errors=errors, write_through=True)
        for number, errors in ((1, "strict"), (2, "backslashreplace"))
    )
    sys.__stdin__, sys.__stdout__, sys.__stderr__ = sys.stdin, sys.stdout, sys.stderr
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.executable = sys.argv[2]
    sys.modules["tempfile"].tempdir = None
    # Ranks that shared a random state would hide a missing seed.
    sys.modules["torch"].seed()
    importlib.import_module("numpy.random").seed()
    sys.path[:0] = [os.path.abspath(x) for x in env.get("PYTHONPATH", "").split(os.pathsep) if x]  # noqa: PTH100
    sys.modules.pop("sitecustomize", None)
    site.execsitecustomize()


def run(words):
    """Run what follows `python` on a command line."""
    while words[0] == "-u":
        words = words[1:]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if words[0] == "-c":
        sys.argv, sys.path[:0] = ["-c", *words[2:]], [""]
        exec(words[1], vars(main))
    elif words[0] == "-m":
        sys.argv, sys.path[:0] = ["-m", *words[2:]], [str(Path.cwd())]
        runpy._run_module_as_main(words[1])
    else:
        script = Path(words[0]).absolute()
        sys.argv, sys.path[:0], main.__file__ = words, [str(script.resolve().parent)], str(script)
        exec(compile(script.read_bytes(), script, "exec"), vars(main))


def exit_code_of(words):
    try:
        run(words)
    except SystemExit as error:
        if isinstance(error.code, int | None):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # a collection would write to every object, and so copy every page
    gc.set_threshold(50_000)
    gc.enable()
    streams, words, env, folder = serve(socket.socket(fileno=int(sys.argv[1])))
    take_over(streams, env, folder)
    code = exit_code_of(words)
    # All of Python's exit but the freeing of modules, which takes a second.
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
