"""What `configure tune` can try for a job, and whether a trial could start at all."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from configurator.cli.job_settings import JobSettings
from configurator.cli.verbs.tune_settings import TuneSettings
from configurator.engines.command import support_notes
from configurator.errors import InputError, NoPlanError, shown
from configurator.launchers import launcher_warnings, support_of
from configurator.planning.launch_estimate import start_warnings
from configurator.recipes.schema import Recipe
from configurator.secrets import secret_refusals
from configurator.train import machine
from configurator.train.data_files import check_data
from configurator.tune import trial_candidates
from configurator.tune.records import Option, Starter
from configurator.tune.template import Template

_SAVING = re.compile(r"(--save|\+*checkpoint\.save)(=|$)")  # Megatron-LM's, and Bridge's
_OF_THE_ENGINE = ("entrypoint", "extra_args", "megatron_path")


class SearchSpace(NamedTuple):
    """The layouts that the tuner may try, and how a trial is started."""

    options: list[Option]
    lighter_than: Callable[[Option, float], Sequence[Option]]
    starter: Starter | None = None
    identity: Any = None
    named: Callable[[str], Sequence[Option]] = lambda _: ()

    def with_earlier(self, tried: Iterable[str]) -> list[Option]:
        """Return the options, and the layouts tried before that the request still allows."""
        listed = {option.name for option in self.options}
        return [
            *self.options,
            *(x for name in tried if name not in listed for x in self.named(name)),
        ]


def search_space(job: JobSettings, base: Recipe, settings: TuneSettings) -> SearchSpace:
    _require_startable(job, base, settings.command)
    request, words, paddle = job.request, settings.command, settings.paddle
    if paddle:
        listed = paddle.options(base, request.calibration)
        return SearchSpace(listed, lambda *_: (), paddle.starter(words), [words, paddle.identity])
    template = Template(words) if words else None
    if template:
        request = replace(request, pins=template.pins(base, request.pins))
    expressible: Callable[[list[Option]], list[Option]] = template.expressible if template else list
    if not (listed := expressible(trial_candidates.shortlist(request))):
        raise NoPlanError(
            f"No layout splits the {base.model.layers} layers evenly. Give command a place for "
            "{stage_layers}, or choose another pp."
        )

    def lighter_than(failed: Option, peak_gib: float) -> list[Option]:
        return expressible(trial_candidates.lighter_than(request, failed, peak_gib))

    def named(name: str) -> list[Option]:
        return expressible(trial_candidates.named(name, listed[0].recipe, request.pins))

    starter = template.start if template else None
    return SearchSpace(listed, lighter_than, starter, words or None, named)


def caveats(recipe: Recipe, settings: TuneSettings) -> list[str]:
    """Return warnings about settings that the trials will not follow."""
    if not settings.command:
        return [*start_warnings(recipe), *support_notes(support_of(recipe))]
    unused = (key for key in _OF_THE_ENGINE if getattr(recipe.launch, key))
    return [
        *(settings.paddle.warnings if settings.paddle else ()),
        *(f"{key} is not used: command is all that is started." for key in unused),
        *launcher_warnings(recipe),
    ]


def _require_startable(job: JobSettings, recipe: Recipe, command: Sequence[str]) -> None:
    launcher = recipe.launch.launcher
    if launcher not in ("torchrun", "slurm"):
        raise InputError(
            f"launcher={launcher} cannot run trials. Tune with torchrun or slurm, or launch "
            "the candidates yourself and then use configure tune logs=DIR."
        )
    is_written = launcher == "slurm" or job.output.report
    if is_written and (secrets := secret_refusals({"command": command})):
        raise InputError(f"{secrets[0]}.")
    if not command:
        _require_startable_engine(recipe)


def _require_startable_engine(recipe: Recipe) -> None:
    launch, cluster = recipe.launch, recipe.cluster
    if obstacles := support_of(recipe).obstacles:
        raise NoPlanError(f"No trial can run, since the job is plan only: {obstacles[0]}.")
    if saving := next(filter(_SAVING.match, launch.extra_args), None):
        raise InputError(
            f"extra_args has {shown(saving)}, so every trial would save over the run's "
            "checkpoints. Name that folder with checkpoints= instead."
        )
    if launch.launcher == "torchrun" and cluster.nodes > 1:
        raise InputError(
            f"gpus={cluster.gpus} takes {cluster.nodes} nodes, and this is one machine. "
            "Add launcher=slurm, or give a command= that starts them all."
        )
    if launch.launcher == "torchrun" and launch.engine == "megatron-core":
        check_data(recipe)
        machine.require_train_extra(recipe)
        machine.require_devices(recipe, cluster.gpus)
