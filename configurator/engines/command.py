"""The interface between engines and launchers: `Engine`, and the `Command` that it makes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from configurator.layouts.rules import Rule
from configurator.layouts.space import Pins
from configurator.recipes.schema import Recipe

JOB_FOLDER = "JOB_DIR"  # every launcher sets it to the folder of the launch files
RECIPE_NAME = "recipe.yaml"
SCRIPT_NAME = "launch.sh"

_NUMBER = r"([0-9.]+(?:[eE][-+]?[0-9]+)?)"
TRAINER_METRICS = {x: f" {x}={_NUMBER}" for x in ("loss", "lr", "step_seconds", "validation_loss")}
MEGATRON_METRICS = {
    "loss": f" lm loss: {_NUMBER}",
    "lr": f" learning rate: {_NUMBER}",
    "step_milliseconds": rf" elapsed time per iteration \(ms\): {_NUMBER}",
    "validation_loss": f" lm loss value: {_NUMBER}",
}


class Under(NamedTuple):
    """A path below a folder that is known only when the job starts."""

    variable: str
    name: str  # empty for the folder itself
    prefix: str = ""  # text before the path, in the same word


Word = str | Under
Message = tuple[tuple[Word, ...], ...]  # lines of words


class Folder(NamedTuple):
    """A checkout that a job needs, which the user names by a variable."""

    default: str
    if_missing: str  # what to tell someone whose entry point is not there


class Program(NamedTuple):
    name: str
    if_missing: str  # what to tell someone who does not have it on PATH


class ReleaseCase(NamedTuple):
    """What is particular to a command on some releases of Megatron."""

    series: tuple[str, ...]  # such as 0.18. The last case also takes all later ones.
    entry_point: Word
    arguments: tuple[Word, ...]  # they go before those that all releases share
    refusal: Message = ()  # why the job cannot run there, and the way out


@dataclass(frozen=True)
class Command:
    """What a job runs, independent of the launcher.

    On SIGTERM its ranks save a checkpoint and exit with 0. Started again, they resume from it.
    """

    entry_point: Word
    arguments: Sequence[Word]
    env: Mapping[str, str]
    processes_per_node: int
    folders: Mapping[str, Folder] = field(default_factory=dict)  # variables that users may set
    files: Mapping[str, str] = field(default_factory=dict)  # by their paths in the job's folder
    preparations: Sequence[Sequence[Word]] = ()  # commands that each node runs first, in order
    # Variables for the arguments, each with the command that prints its value on every node.
    lookups: Mapping[str, Sequence[Word]] = field(default_factory=dict)
    module: str | None = None  # a Python module that is run, and is given the entry point
    on_one_node: Program | None = None  # takes the module's place, and starts the ranks itself
    reads_recipe: bool = False  # from RECIPE_NAME in the job's folder
    task_per_gpu: bool = False  # it reads Slurm's variables, so there srun starts every rank
    log_metrics: Mapping[str, str] = field(default_factory=dict)  # patterns with one group each
    python_path: tuple[str, ...] = ()  # folders in the job's folder that lead PYTHONPATH
    # The first is the recipe's own release, which `entry_point` and `arguments` are for.
    release_cases: tuple[ReleaseCase, ...] = ()
    first_version: str = ""  # the series of the first case, or a patch release in it
    if_too_old: Message = ()  # the refusal of earlier versions

    @property
    def shared_arguments(self) -> Sequence[Word]:
        return self.arguments[len(self.release_cases[0].arguments) if self.release_cases else 0 :]


class Support(NamedTuple):
    """How faithfully an engine runs a recipe: exactly, with substitutions, or not at all."""

    substitutions: tuple[str, ...]  # differences that keep the shape of every weight
    obstacles: tuple[str, ...]  # any of these makes it plan only
    warnings: tuple[str, ...]  # about settings that are passed on as given


def substitution_lines(support: Support) -> list[str]:
    return [f"Substitution: this engine trains with {change}." for change in support.substitutions]


def support_notes(support: Support) -> list[str]:
    obstacles = [f"Plan only: {reason}." for reason in support.obstacles]
    return [*substitution_lines(support), *obstacles, *support.warnings]


class Engine(NamedTuple):
    rules: tuple[Rule, ...]  # the layouts that it can run
    support: Callable[[Recipe], Support]
    command: Callable[[Recipe], Command]  # only for a recipe without obstacles
    refusals: Callable[[Recipe], Sequence[str]] = lambda _: ()  # what no layout can fix
    search_values: Callable[[Recipe], Pins] = lambda _: {}  # where they differ from Megatron's
    plan_notes: Callable[[Recipe], Sequence[str]] = lambda _: ()  # to know before launching
    suits_release: Callable[[Recipe], bool] = lambda _: True  # the recipe's release of Megatron
    later_release_obstacles: Callable[[Recipe, str], Sequence[str]] = lambda recipe, release: ()
