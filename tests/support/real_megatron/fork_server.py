"""Import one Megatron once, and run each worker in a fork of that: fork_server.py TREE.

The import takes seconds and a fork milliseconds. Whatever a worker patches or leaves in Megatron's
globals ends with its fork.

An order is a JSON line with the worker's script, its cwd and env, and a folder with the files
stdin, stdout and stderr. The answer is a line with the worker's exit code.
"""

import json
import os
import runpy
import sys
import traceback
from pathlib import Path

import stand_ins


def work(order):
    """Run a worker as if it had been started with this server's arguments."""
    for number, (name, mode) in enumerate([("stdin", "r"), ("stdout", "w"), ("stderr", "w")]):
        with Path(order["folder"], name).open(mode) as file:
            os.dup2(file.fileno(), number)
    os.chdir(order["cwd"])
    os.environ.clear()
    os.environ.update(order["env"])
    try:
        runpy.run_path(order["script"], run_name="__main__")
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.__stdout__.flush()
        sys.__stderr__.flush()
    return 0


def main():
    orders, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what Megatron prints on import is no answer
    parser = stand_ins.load_megatron(Path(sys.argv[1]).resolve())
    stand_ins.load_megatron = lambda tree: parser
    sys.stdout.flush()
    for line in orders:
        if not (child := os.fork()):
            os._exit(work(json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers, flush=True)


if __name__ == "__main__":
    main()
