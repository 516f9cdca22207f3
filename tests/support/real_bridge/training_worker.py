"""Start jobs in Megatron-Bridge's training loop, one after another and each in its own process.

    python -m tests.support.real_bridge.training_worker MEGATRON BRIDGE [RUNNER_FOLDER] < starts

client.py writes the starts and describes the replies.
"""

import importlib
import json
import os
import sys
import tempfile
import traceback
from types import SimpleNamespace

from configurator.train import feature_fixes, megatron_fixes, muon_fixes
from tests.support.any_megatron import MUON_PACKAGE
from tests.support.real_bridge.stand_ins import load_bridge
from tests.support.real_bridge.worker import config_reader


def _in_child(function, *arguments):
    """Return what the function returns in a fork, which need not import Bridge again."""
    with tempfile.TemporaryFile("w+") as file:
        if not (child := os.fork()):
            try:
                json.dump(function(*arguments), file)
                file.flush()
                os._exit(0)
            except BaseException:  # a child must never return into its parent's loop
                traceback.print_exc()
                os._exit(1)
        if os.waitpid(child, 0)[1]:
            sys.exit(f"This start failed: {arguments[0]['env']['JOB_DIR']}")
        file.seek(0)
        return json.load(file)


def _supply_muon():
    """Add its package, with the one fix of a job's that comes too late in a fork."""
    sys.path.append(str(MUON_PACKAGE))
    name = "emerging_optimizers.orthogonalized_optimizers"
    feature_fixes.install(megatron_fixes, SimpleNamespace(FIXES={name: muon_fixes.FIXES[name]}))


def main(megatron, bridge, runner_folder=None):
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # Bridge and its loaders print
        _supply_muon()
        load_bridge(megatron, bridge)
        loop = importlib.import_module("tests.support.real_bridge.training_loop")
        read_config = config_reader(runner_folder)
        json.dump([_in_child(loop.steps_of, x, read_config) for x in json.load(sys.stdin)], replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
