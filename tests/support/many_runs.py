"""Many training runs in one start of the ranks, since start-up takes longer than a tiny run."""

import pickle
from pathlib import Path

from configurator.cli.arguments import parse_arguments
from configurator.cli.verbs import train
from configurator.files.recipe_file import recipe_text
from configurator.train import supervisor
from tests.support.megatron_wheels import python_path
from tests.support.processes import metrics
from tests.support.warm_python import warm_python

RANK_SCRIPT = str(Path(__file__).with_name("many_runs_rank.py"))


class Runs:
    def __init__(self, folder, *setups, release=None):
        """Collect runs for `release` of megatron-core, or else for the installed one.

        `setups` name functions of rank_setups.py, which each rank calls first.
        """
        self.release = release
        self.folder, self.setups, self.waiting = folder, setups, {}

    def add(self, name, recipe, *settings):
        file = self.folder / f"{name}.yaml"
        file.write_text(recipe_text(recipe))
        self.add_file(name, file, recipe.cluster.gpus, *settings)

    def add_file(self, name, file, ranks, *settings):
        words = ["train", f"recipe={file}", f"out={self.folder / name}", *settings]
        self.waiting.setdefault(ranks, []).append(words)

    def start(self):
        """In order of their number of ranks; within that, in the order in which they were added."""
        for ranks, commands in sorted(self.waiting.items()):
            file = self.folder / "jobs.pickle"
            file.write_bytes(pickle.dumps([train._read(parse_arguments(x)) for x in commands]))
            command = [warm_python(), RANK_SCRIPT, str(file), *self.setups]
            if self.release:
                command = ["env", f"PYTHONPATH={python_path(self.release)}", *command]
            assert supervisor.run_ranks(command, ranks) == 0
        self.waiting = {}

    def metrics(self, name):
        return metrics(self.folder / name)


def figures(lines):
    return [line[key] for line in lines for key in ("step", "loss", "lr", "grad_norm")]
