"""Reading the tuner's JSON."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from configurator.cost.calibration import Calibration
from configurator.errors import InputError, match_name, named_in, shown
from configurator.fields import Range, checked_as
from configurator.files.reading import read_json
from configurator.recipes import limits, schema
from configurator.recipes.schema import Recipe
from configurator.tune.paddle.run_cmd import PASSED_KEYS, STAGES, RunCmd, UserCommand
from configurator.tune.paddle.shortlist import shortlist
from configurator.tune.paddle.space import (
    GPU_DEGREES,
    GRANULARITIES,
    SHORT_NAMES,
    Choice,
    PaddleSpace,
    pattern_of,
)
from configurator.tune.records import Metric, Option, Start, Starter

DEFAULT_TRIALS, DEFAULT_TRIAL_SECONDS = 100, 1800  # Paddle's
MAX_PATTERNS = 100

_Count = Annotated[int, Range(1, 10**18)]
_Stage = Annotated[int, Range(0, 3)]
_Seconds = Annotated[float, Range(0.001, 10**9)]
_MODEL_KEYS = {
    "num_layers": ("layers", limits.Depth),
    "hidden_size": ("hidden", limits.Width),
    "num_attention_heads": ("heads", limits.Heads),
    "vocab_size": ("vocab", limits.Vocabulary),
    "intermediate_size": ("ffn", limits.Width),
    "num_key_value_heads": ("kv_heads", limits.Heads),
}
_SEQ_KEYS = ("seq_length", "max_seq_length", "max_sequence_length")  # Paddle reads all three
_SECTIONS = {
    "model_cfg": (*_MODEL_KEYS, *_SEQ_KEYS, "global_batch_size"),
    "metric_cfg": ("name", "OptimizationDirection"),
    "run_cmd": (*PASSED_KEYS, *STAGES),
    "search_algo": ("name",),
}
_HONOURED = (
    *Choice._fields,
    *_SECTIONS,
    *("task_limit", "max_time_per_task", "warmup_time", "max_search_time", "run_best"),
    *("invalid_strategy", "enable_mp_prune", "enable_pp_prune", "use_sequence_parallel"),
)
_INSTEAD = {
    **dict.fromkeys(
        ("schedule_mode", "schedule_prior", "need_baseline"), "predictions set the order of trials"
    ),
    **dict.fromkeys(
        ("memory_estimation_tool", "max_mem_usage", "buffer"), "our cost model judges what fits"
    ),
    **dict.fromkeys(
        ("custom_search_dim", "refined_recompute"), "the script keeps its own settings for these"
    ),
    **dict.fromkeys(("nodes", "gpus_per_node", "num_gpus"), "gpus= and gpus_per_node= say this"),
    "resume_csv_file_path": "running again goes on from our own history",
    "best_cfg_dir": "the full run's log lies with those of the trials",
}


@dataclass(frozen=True)
class PaddleJob:
    model: Mapping[str, Any]  # fields of Model, where model_cfg gives them
    training: Mapping[str, Any]  # and of Training
    metric: Metric
    trials: int
    trial_seconds: int
    first_trial_seconds: int | None
    total_seconds: int | None
    run_best: bool
    warnings: tuple[str, ...]
    identity: Any  # what, if changed, makes old trials those of another job
    space: PaddleSpace
    run_cmd: RunCmd
    sequence_parallel: bool

    def options(self, base: Recipe, calibration: Calibration) -> list[Option]:
        """Return the candidates, fastest first, without those that the script cannot tell apart."""
        distinct: dict[tuple[Any, ...], Choice] = {}
        for choice in self.space.choices(base):
            values = choice.values(base.training.gbs)
            distinct.setdefault(tuple(values[key] for key in self.run_cmd.passed), choice)
        return shortlist(list(distinct.values()), base, calibration, self.sequence_parallel)

    def starter(self, command: Sequence[str]) -> Starter:
        checked = UserCommand(command, self.run_cmd)

        def start(option: Option, folder: Path, is_full_run: bool) -> Start:
            values = self.space.named(option.name).values(option.recipe.training.gbs)
            return checked.start(values, folder, is_full_run)

        return start

    def settings(self, option: Option) -> dict[str, Any]:
        return self.space.named(option.name)._asdict()


def read_paddle_job(path: Path) -> PaddleJob:
    values = read_json(path)
    with named_in(path):
        return _job(_without_nulls(values))


def _without_nulls(section: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value is not None}


def _job(values: dict[str, Any]) -> PaddleJob:
    for key in _SECTIONS:
        if not isinstance(section := values.get(key, {}), dict):
            raise InputError(f"{key}={shown(section)} must be a section of keys and values.")
        values[key] = _without_nulls(section)
    for key in ("model_cfg", "run_cmd"):
        if not values[key]:
            raise InputError(f"{key} is missing or empty. Is this the JSON of Paddle's tuner?")
    model_cfg = values["model_cfg"]
    model = {
        name: checked_as(f"model_cfg.{key}", model_cfg[key], kind)
        for key, (name, kind) in _MODEL_KEYS.items()
        if key in model_cfg
    }
    training = _training(model_cfg)
    run_cmd = RunCmd.of(values["run_cmd"])
    splits_sequence = _flag(values, "use_sequence_parallel", default=False)
    space = _space(values, splits_sequence)
    return PaddleJob(
        model=model,
        training=training,
        metric=_metric(values["metric_cfg"]),
        trials=checked_as("task_limit", values.get("task_limit", DEFAULT_TRIALS), _Count),
        trial_seconds=_seconds(values, "max_time_per_task") or DEFAULT_TRIAL_SECONDS,
        first_trial_seconds=_seconds(values, "warmup_time"),
        total_seconds=_seconds(values, "max_search_time"),
        run_best=_flag(values, "run_best", default=False),
        warnings=(*_not_honoured(values), *_not_passed(space, run_cmd)),
        identity={
            "model_cfg": model_cfg,
            "run_cmd": {key: x for key, x in values["run_cmd"].items() if key != "run_best_stage"},
        },
        space=space,
        run_cmd=run_cmd,
        sequence_parallel=splits_sequence or "sequence_parallel" in run_cmd.passed,
    )


def _flag(values: Mapping[str, Any], key: str, *, default: bool) -> bool:
    return _truth(key, values.get(key, default))


def _truth(key: str, value: Any) -> bool:
    return bool(value if value in (0, 1) else checked_as(key, value, bool))


def _seconds(values: Mapping[str, Any], key: str) -> int | None:
    if key == "max_search_time" and values.get(key) == 0:  # no limit, to Paddle
        return None
    return math.ceil(checked_as(key, values[key], _Seconds)) if key in values else None


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def _training(model_cfg: Mapping[str, Any]) -> dict[str, Any]:
    training = {}
    if not _is_auto(gbs := model_cfg.get("global_batch_size", "auto")):
        training["gbs"] = checked_as("model_cfg.global_batch_size", gbs, limits.Batch)
    for key in (key for key in _SEQ_KEYS if key in model_cfg):
        seq = checked_as(f"model_cfg.{key}", model_cfg[key], limits.Length)
        if training.setdefault("seq", seq) != seq:
            raise InputError(
                f"model_cfg.{key}={seq} differs from the sequence length {training['seq']} "
                "beside it. Keep one of them."
            )
    return training


def _metric(section: Mapping[str, Any]) -> Metric:
    if not section:
        return Metric()
    for key in _SECTIONS["metric_cfg"]:
        if key not in section:
            raise InputError(
                f'metric_cfg.{key} is missing. Write it like {{"name": "step/s", '
                '"OptimizationDirection": "Maximize"}.'
            )
    key = "metric_cfg.OptimizationDirection"
    direction = checked_as(key, section["OptimizationDirection"], str)
    return Metric(
        name=checked_as("metric_cfg.name", section["name"], limits.Name),
        maximize=match_name(key, direction, ("Maximize", "Minimize")) == "Maximize",
    )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _allowed(key: str, value: Any) -> Collection[int]:
    """Return the values that a search key allows, as a range or a set."""
    is_stage = key == "sharding_stage"
    kind = _Stage if is_stage else _Count
    if _is_auto(value):
        return range(1, 4 if is_stage else schema.MAX_GPUS + 1)
    if isinstance(value, dict) and {"min", "max"} <= value.keys():
        low, high = (checked_as(f"{key}.{end}", value[end], kind) for end in ("min", "max"))
        if low > high:
            raise InputError(f"{key}.min={low} is above {key}.max={high}. Swap them.")
        return range(low, high + 1)
    if isinstance(value, str | dict) or value == []:
        raise InputError(
            f'{key}={shown(value)} must be "auto", a number without quotes, a list of numbers, '
            'or like {"min": 1, "max": 3}.'
        )
    return frozenset(checked_as(key, number, kind) for number in _listed(value))


def _granularities(value: Any) -> tuple[str, ...]:
    key = "recompute_granularity"
    if _is_auto(value):
        return GRANULARITIES
    names = {match_name(key, checked_as(key, x, str), GRANULARITIES) for x in _listed(value)}
    return tuple(name for name in GRANULARITIES if name in names) or GRANULARITIES[:1]


def _use_recompute(values: Mapping[str, Any]) -> tuple[bool, ...]:
    # A file that speaks only of the granularity has a script that recomputes by itself.
    implied = "recompute_granularity" in values and "use_recompute" not in values["run_cmd"]
    value = values.get("use_recompute", implied)
    if _is_auto(value):
        return (False, True)
    return tuple(sorted({_truth("use_recompute", x) for x in _listed(value)})) or (False,)


def _patterns(values: Mapping[str, Any]) -> tuple[str, ...]:
    key = "invalid_strategy"
    texts: tuple[str, ...] = checked_as(key, values.get(key, []), tuple[str, ...])
    if len(texts) > MAX_PATTERNS:
        raise InputError(f"{key} has more than the limit of {MAX_PATTERNS} patterns.")
    return texts


def _space(values: Mapping[str, Any], splits_sequence: bool) -> PaddleSpace:
    model_cfg = values["model_cfg"]
    split_keys = ("hidden_size", "num_attention_heads", "vocab_size", *_SEQ_KEYS * splits_sequence)
    return PaddleSpace(
        allowed={key: _allowed(key, values.get(key, 1)) for key in SHORT_NAMES.values()},
        use_recompute=_use_recompute(values),
        granularities=_granularities(values.get("recompute_granularity", [])),
        layers=model_cfg.get("num_layers"),
        split_by_mp={key: model_cfg[key] for key in split_keys if key in model_cfg},
        mp_within_node=_flag(values, "enable_mp_prune", default=True),
        pp_by_nodes=_flag(values, "enable_pp_prune", default=True),
        invalid=tuple(filter(None, map(pattern_of, _patterns(values)))),
    )


def _not_honoured(values: Mapping[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        if key not in _HONOURED:
            reason = f": {_INSTEAD[key]}" if key in _INSTEAD else ""
            yield f"{shown(key)} is not honoured{reason}."
        elif isinstance(value, dict):
            known = _SECTIONS.get(key, ("min", "max"))
            yield from (f"{key}.{shown(x)} is not honoured." for x in value if x not in known)
    if (algorithm := values["search_algo"].get("name", "grid")) != "grid":
        yield f"search_algo.name={shown(algorithm)} is not honoured: candidates are those of grid."
    if _is_auto(values["model_cfg"].get("global_batch_size", "auto")):
        yield "model_cfg.global_batch_size is not searched. Give a number there, or gbs=."
    for text in _patterns(values):
        if not pattern_of(text):
            yield f"invalid_strategy {shown(text)} is not honoured: patterns are like stage3_mp*."


def _not_passed(space: PaddleSpace, run_cmd: RunCmd) -> Iterator[str]:
    searched: dict[str, Collection[Any]] = {
        **space.allowed,
        "use_recompute": space.use_recompute,
        "recompute_granularity": space.granularities,
    }
    untold = [key for key, x in searched.items() if len(x) > 1 and key not in run_cmd.passed]
    # A script can work out one degree from the number of GPUs, and the batch from its parts.
    derivable = [key for key in untold if key in GPU_DEGREES][:1]
    if "gradient_accumulation_steps" in run_cmd.passed:
        derivable.append("micro_batch_size")
    for key in untold:
        if key not in derivable:
            yield f"{key} is not searched, since run_cmd does not pass it to the script."
