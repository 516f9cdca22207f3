"""The keys of `configure tune` that the planner does not have."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from configurator.cli.arguments import ConfigPlaces, Setting
from configurator.cli.compose import compose
from configurator.cli.config_values import read_values
from configurator.cli.keys import VERB_OPTIONS, path_of, path_types
from configurator.cli.values import read_words
from configurator.errors import InputError, shown
from configurator.fields import Range, checked_as
from configurator.files.reading import user_path
from configurator.layouts.columns import AXES
from configurator.recipes.durations import duration_seconds
from configurator.recipes.limits import Name
from configurator.tune.loop import Limits
from configurator.tune.paddle import PaddleJob, read_paddle_job
from configurator.tune.records import Metric
from configurator.tune.template import require_plain_command

DEFAULT_LIMITS = Limits(trials=10, trial_seconds=1800)
DEFAULT_STEPS = 12
_DIRECTIONS = {"min": False, "minimize": False, "max": True, "maximize": True}
_RATE = re.compile(r"/ ?s(ec(ond)?)?\b|per[_ ]sec|throughput|flops|\bmfu\b|\bips\b|speed", re.I)
# It decides where a name has both, as "speed (ms/step)" does.
_TIME_EACH = re.compile(
    r"(?<![a-z/])(ms|s|secs?|seconds?)( ?/ ?|[_ ]per[_ ])(step|it|batch|sa)", re.I
)
_COST = re.compile(r"\bm?s ?/|sec|tim(e|ing)|latency|cost|loss|(\b|_)ms\b", re.I)
_ONLY_FOR_TRIALS = ("trials", "trial_time", "total_time", "steps", "command", "auto_tuner_json")


@dataclass(frozen=True, kw_only=True)
class TuneSettings:
    planning: tuple[Setting, ...]  # the rest, with what Paddle's file says of the job
    limits: Limits
    steps: int
    metric: Metric
    command: Sequence[str]
    paddle: PaddleJob | None
    logs: str | None
    run_best: bool


def read_tune_settings(
    settings: Sequence[Setting], places: ConfigPlaces | None = None
) -> TuneSettings:
    own = VERB_OPTIONS["tune"]
    others = path_types().keys() - own  # they may refer to values that planning decides
    config = read_values(compose(settings, places or ConfigPlaces()), left_out=others).sections
    planning = [setting for setting in settings if setting.path not in own]
    if "logs" in config and (key := next((x for x in _ONLY_FOR_TRIALS if x in config), None)):
        raise InputError(f"{key} has no meaning with logs=, which runs no trial. Leave it out.")
    command = read_words("command", config["command"]) if "command" in config else []
    if "command" in config:
        require_plain_command(command)
    paddle, limits = None, DEFAULT_LIMITS
    if "auto_tuner_json" in config:
        paddle = read_paddle_job(user_path(config["auto_tuner_json"]))
        if not command:
            raise InputError('auto_tuner_json needs the command too: command="python train.py"')
        if "steps" in config:
            raise InputError(
                "steps cannot reach the script under auto_tuner_json. Give a trial's length in "
                'that file\'s run_cmd.search_stage, as in ["--max_steps", "30"].'
            )
        planning += _job_of(paddle, planning)
        total_seconds = paddle.total_seconds or math.inf
        limits = Limits(
            paddle.trials, paddle.trial_seconds, total_seconds, paddle.first_trial_seconds
        )
    return TuneSettings(
        planning=tuple(planning),
        limits=_limits(config, limits),
        steps=checked_as(
            "steps", config.get("steps", DEFAULT_STEPS), Annotated[int, Range(2, 10**5)]
        ),
        metric=_metric(config, paddle.metric if paddle else Metric()),
        command=command,
        paddle=paddle,
        logs=config.get("logs"),
        run_best=config.get("run_best", bool(paddle and paddle.run_best)),
    )


def _limits(config: dict[str, Any], limits: Limits) -> Limits:
    if "trials" in config:
        trials = checked_as("trials", config["trials"], Annotated[int, Range(1, 1000)])
        limits = limits._replace(trials=trials)
    if "trial_time" in config:
        seconds = duration_seconds("trial_time", config["trial_time"])
        limits = limits._replace(trial_seconds=seconds, first_trial_seconds=None)
    if "total_time" in config:
        limits = limits._replace(total_seconds=duration_seconds("total_time", config["total_time"]))
    return limits


def _metric(config: dict[str, Any], default: Metric) -> Metric:
    name = checked_as("metric", config.get("metric", default.name), Name | None)
    if "direction" in config:
        if config["direction"] not in _DIRECTIONS:
            raise InputError(f"direction={shown(config['direction'])} must be min or max.")
        if name is None and _DIRECTIONS[config["direction"]]:
            raise InputError("direction=max would look for the slowest step. Name a metric= too.")
        return Metric(name, _DIRECTIONS[config["direction"]])
    if name == default.name:
        return default
    if _TIME_EACH.search(name):
        return Metric(name, maximize=False)
    if not (_RATE.search(name) or _COST.search(name)):
        raise InputError(f"metric={shown(name)} needs direction=min or direction=max.")
    return Metric(name, maximize=bool(_RATE.search(name)))


def _job_of(paddle: PaddleJob, typed: Sequence[Setting]) -> list[Setting]:
    values = {f"model.{name}": value for name, value in paddle.model.items()} | dict(
        paddle.training
    )
    settings = [Setting(key, path_of(key), str(value)) for key, value in values.items()]
    theirs = {setting.path: setting for setting in settings}
    for setting in typed:
        if setting.path in AXES:
            raise InputError(f"{shown(setting)}: with auto_tuner_json, that file sets the search.")
        if (other := theirs.pop(setting.path, setting)).value != setting.value:
            raise InputError(f"{shown(setting)} contradicts model_cfg, which gives {other.value}.")
    if any(setting.path in ("model", "recipe") or setting.is_foreign for setting in typed):
        return list(theirs.values())
    return [Setting("model", "model", "gpt3"), *theirs.values()]
