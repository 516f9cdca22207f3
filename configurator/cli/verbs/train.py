"""`configure train recipe=FILE`: start the recipe's ranks here, or be one of them."""

import os
import sys
from dataclasses import replace
from typing import Any

from configurator.cli.arguments import Arguments, only_these_keys
from configurator.cli.compose import typed_values
from configurator.cli.folders import default_folder
from configurator.cli.keys import TRAIN_OPTIONS
from configurator.cli.values import read_training
from configurator.cost.calibration import shipped_calibration
from configurator.engines import command_of, engine_for
from configurator.engines.command import substitution_lines
from configurator.errors import InputError, NoPlanError
from configurator.fields import checked_as, patched
from configurator.files.checkpoint_folders import Checkpoint
from configurator.files.reading import user_path
from configurator.files.recipe_file import read_recipe
from configurator.files.writing import require_writable_folder
from configurator.huggingface.weight_files import check_weights
from configurator.planning.check import judge
from configurator.planning.ranking import Candidate
from configurator.recipes import machine as this_machine
from configurator.recipes.limits import StepsOrZero
from configurator.recipes.schema import Recipe
from configurator.sizing.overrides import with_overrides
from configurator.train import machine, rank, supervisor
from configurator.train.data_files import check_data
from configurator.train.session import Options, Session, session_of

_KEYS = ("recipe", "out", "overwrite", *TRAIN_OPTIONS, "training.", "model.dropout")


def run(arguments: Arguments) -> int:
    recipe, options = _read(arguments)
    if machine.started_as_rank(recipe.cluster.gpus):
        with supervisor.as_rank():
            _require_runnable(recipe)
            os.environ.update(command_of(recipe).env)  # before CUDA starts
            machine.require_train_extra(recipe)
            machine.require_devices(recipe, 1)
            if _has_work(session := _checked_session(recipe, options)):
                rank.run(session)
        return 0

    candidate = _require_runnable(recipe)
    machine.require_room_for_all_ranks(recipe, candidate.peak_memory_gib, this_machine.memory_gib())
    session = _checked_session(recipe, options)
    if not _has_work(session):
        print(f"{session.notes[0]} That is as far as step {session.last_step}: nothing to do.")
        return 0
    machine.require_train_extra(recipe)
    machine.require_devices(recipe, recipe.cluster.gpus)
    for folder in (session.out, session.checkpoints, session.data_cache):
        require_writable_folder(folder)
    for line in substitution_lines(engine_for(recipe).support(recipe)):
        print(line)
    print(f"Training {recipe.model.name} with {recipe.layout.name}, into {session.out}", flush=True)
    command = [sys.executable, "-m", "configurator", "train", *map(str, arguments.settings)]
    return supervisor.run_ranks(command, recipe.cluster.gpus)


def _has_work(session: Session) -> bool:
    return session.steps_left > 0 or session.saves_start


def _read(arguments: Arguments) -> tuple[Recipe, Options]:
    only_these_keys("train", arguments.settings, _KEYS)
    file = next((setting.text for setting in arguments.settings if setting.path == "recipe"), None)
    if file is None:
        raise InputError("Name the recipe, as in: configure train recipe=recipe.yaml out=run")
    stored = read_recipe(user_path(file))
    config = typed_values([setting for setting in arguments.settings if setting.path != "recipe"])
    recipe = replace(
        stored,
        model=with_overrides(stored.model, config.get("model", {})),
        training=patched(stored.training, read_training(config), "training"),
        launch=replace(stored.launch, engine="megatron-core", launcher="torchrun"),
    )
    given: dict[str, Any] = {key: config[key] for key in TRAIN_OPTIONS if key in config}
    checked_as("steps", given.get("steps"), StepsOrZero | None)
    out = user_path(config["out"]) if "out" in config else default_folder(recipe)
    requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    return recipe, Options(out=out, overwrite=config["overwrite"], requeued=requeued, **given)


def _require_runnable(recipe: Recipe) -> Candidate:
    """Return the recipe with its estimate, or raise if it is illegal. It need not fit."""
    problems, candidate = judge(recipe, shipped_calibration())
    obstacles = engine_for(recipe).support(recipe).obstacles
    if candidate is None or obstacles:
        reasons = [f"it is plan only: {x}" for x in obstacles] or problems
        raise NoPlanError("\n".join(f"The recipe cannot be trained: {x}." for x in reasons))
    return candidate


def _checked_session(recipe: Recipe, options: Options) -> Session:
    session = session_of(recipe, options)
    check_data(recipe)
    if not isinstance(session.weights, Checkpoint | None):
        warnings = check_weights(session.weights, recipe.model).warnings
        for warning in () if machine.started_as_rank(recipe.cluster.gpus) else warnings:
            print(f"Warning: {warning}")
    return session
