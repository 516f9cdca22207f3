"""`configure tune`: try the best layouts briefly, and keep the measured winner."""

import sys
from dataclasses import replace
from pathlib import Path

from configurator.cli.arguments import Arguments, only_these_keys
from configurator.cli.compose import compose
from configurator.cli.config_values import read_values
from configurator.cli.file_headers import command_line, typed_command
from configurator.cli.job_settings import JobSettings, calibration_of, read_job
from configurator.cli.output import OUTPUT_KEYS, output_of
from configurator.cli.verbs.log_keys import LOG_KEYS, given_for_logs
from configurator.cli.verbs.tune_candidates import SearchSpace, caveats, search_space
from configurator.cli.verbs.tune_finish import finish, writable_folder
from configurator.cli.verbs.tune_settings import TuneSettings, read_tune_settings
from configurator.engines.command import RECIPE_NAME
from configurator.errors import InputError, shown
from configurator.files.reading import user_path
from configurator.planning.planner import within_budget
from configurator.planning.resolving import resolve
from configurator.report.tuning import (
    NO_LOG,
    Tuning,
    outcome_text,
)
from configurator.tune import logs, manual_runs
from configurator.tune.history import History, has_history, job_digest, only_tuner_in
from configurator.tune.logged_runs import recipe_in
from configurator.tune.loop import Tuner, with_predictions
from configurator.tune.records import LOG_NAME, Option, Result
from configurator.tune.trial_folder import Trials

_UNUSED_KEYS = ("explain", "price", "top", "objective")


def run(arguments: Arguments) -> int:
    if unused := next((x for x in arguments.settings if x.path in _UNUSED_KEYS), None):
        raise InputError(f"{shown(unused)} has no meaning for configure tune. Leave it out.")
    settings = read_tune_settings(arguments.settings, arguments.places)
    if settings.logs:
        return _read_logs(settings, arguments)
    job = read_job(settings.planning, arguments.places)
    job = replace(job, request=within_budget(job.request))
    base, notes = resolve(job.request)
    space = search_space(job, base, settings)
    first = space.options[0]
    out = writable_folder(job.output, first, space.starter)
    if older := _as_in_older_history(job, out, settings, space):
        job = older
        space = search_space(job, resolve(job.request)[0], settings)
        first = space.options[0]
    for line in (*notes, *caveats(first.recipe, settings)):
        print(line, file=sys.stderr)
    with only_tuner_in(out):
        digest = job_digest(first.recipe, settings.metric, space.identity)
        history = History(out, first.recipe, digest, overwrite=job.output.overwrite)
        trials = Trials(
            out=out,
            digest=digest,
            metric=settings.metric,
            steps=settings.steps,
            starter=space.starter,
            runs_to_its_end=settings.paddle is not None,
        )
        tuning = _tuned(job, settings, space, trials, history)
        return finish(
            tuning, job.output, settings, space.starter, lambda x: command_line(job, x), job
        )


def _as_in_older_history(
    job: JobSettings, out: Path, settings: TuneSettings, space: SearchSpace
) -> JobSettings | None:
    """Return the job in the form that an older release tuned, if `out` has that history.

    That release left a script's features in `extra_args`, which gives the job another digest.
    """
    if job.script is None:
        return None
    from configurator.cli.scripts import with_features_passed  # slow to import

    request = with_features_passed(job.request, job.script)
    own, older = (
        job_digest(recipe, settings.metric, space.identity)
        for recipe in (space.options[0].recipe, resolve(request)[0])
    )
    return job.with_request(request) if older != own and has_history(out, older) else None


def _tuned(
    job: JobSettings, settings: TuneSettings, space: SearchSpace, trials: Trials, history: History
) -> Tuning:
    def on_start(number: int, option: Option) -> None:
        print(f"Trial {number}: {option.name}", file=sys.stderr, flush=True)

    def on_result(result: Result) -> None:
        print(f"  {outcome_text(result, settings.metric)}", file=sys.stderr, flush=True)

    def log_of(option: Option) -> Path | None:
        log = trials.folder(option) / LOG_NAME
        return log if log.exists() else None

    if history.results:
        print(f"Resuming from trial {len(history.results)} of {history.path}.", file=sys.stderr)
    calibration, paddle = job.request.calibration, settings.paddle
    tuner = Tuner(
        space.with_earlier(history.results),
        trials,
        history,
        settings.limits,
        calibration,
        space.lighter_than,
        on_start,
        on_result,
    )
    try:
        notes = [tuner.run()]
    except KeyboardInterrupt:
        print("Stopped. Run the same command to resume.", file=sys.stderr)
        raise
    tried = tuner.tried
    if outside := len(history.results) - len(tried):
        notes.append(
            f"{outside} of the history's trials lie outside this search, and are not ranked."
        )
    tuning = Tuning(tried, settings.metric, history.path, None, notes, log_of)
    if tuning.failures and not tuning.ranked:
        notes.append("Once the cause is fixed, delete the history to try these layouts again.")
    elif tuning.failures:
        notes.append("To try a failed layout again, delete its row from the history.")
    return replace(tuning, extras=lambda x: {"paddle": paddle.settings(x)}) if paddle else tuning


def _read_logs(settings: TuneSettings, arguments: Arguments) -> int:
    assert settings.logs is not None
    base = None
    if arguments.places.primary or any(
        x.path in ("model", "recipe") or x.is_foreign for x in settings.planning
    ):
        job = read_job(settings.planning, arguments.places)
        base = resolve(within_budget(job.request))[0]
        output, calibration, values = job.output, job.request.calibration, job.values
    else:
        only_these_keys("tune logs=", settings.planning, [*OUTPUT_KEYS, "calibration", *LOG_KEYS])
        values = read_values(compose(settings.planning, arguments.places))
        output, calibration = output_of(values.sections), calibration_of(values.sections)
    given = given_for_logs(values)
    found = manual_runs.find_runs(user_path(settings.logs), base, lambda x: recipe_in(x, given))
    if not found.logs:
        raise InputError(
            f"logs={shown(settings.logs, 200)} holds no log of a known layout. Put each beside its "
            f"{RECIPE_NAME}, or name it after its layout, as in tp2-sp-pp1-dp4-mbs1-zero1.log."
        )
    if base is None and not found.is_from_arguments:  # the recipes have their own cluster
        only_these_keys("tune logs= on recipes", settings.planning, [*OUTPUT_KEYS, "calibration"])
    recipe, metric = found.options[0].recipe, settings.metric
    out, results = writable_folder(output, found.options[0], None), []
    with only_tuner_in(out):
        history = History(out, recipe, job_digest(recipe, metric), overwrite=output.overwrite)
        for option in found.options:
            result = Result(NO_LOG)
            if files := found.logs.get(option.name):
                gbs, seq = recipe.training.gbs, recipe.training.seq
                result = logs.result_of(files, metric, gbs, seq, ending=None, enough_samples=1)
                history.record(option, metric, result)
            results.append((option, result))
    strays = shown(", ".join(map(str, found.strays)), 300)
    tuning = Tuning(
        tried=with_predictions(results, calibration),
        metric=metric,
        history=history.path,
        recipe_file=None,
        notes=[f"These belong to no known layout: {strays}"] if found.strays else [],
        log_of=lambda option: next(iter(found.logs.get(option.name, ())), None),
    )
    made_by = typed_command(arguments, "tune", left_out=(*OUTPUT_KEYS, "run_best"))
    return finish(tuning, output, settings, None, lambda _: made_by)
