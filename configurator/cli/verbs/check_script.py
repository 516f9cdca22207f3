"""`configure check pretrain.sh`: the verdict on a script, and the flags to change."""

from collections.abc import Sequence
from typing import Any

from configurator.cli.arguments import Setting
from configurator.cost.calibration import Calibration
from configurator.errors import InputError, listed, shown
from configurator.launchers.shell import quoted
from configurator.planning.check import judge_script
from configurator.planning.fit import MAY_FIT, MAY_NOT_FIT, TOO_LARGE, Fit, fit_of, fit_text
from configurator.planning.launch_estimate import memory_problems
from configurator.planning.ranking import Candidate
from configurator.planning.smallest_change import Change, smallest_change
from configurator.report.plan_data import estimate_data, hardware_notes, layout_data
from configurator.report.plan_text import describe_model
from configurator.report.tables import figure
from configurator.review.flags import Values
from configurator.review.forms.form import in_own_keys, spelling_of
from configurator.review.imported import Imported
from configurator.review.layout import gpus_of_one_replica
from configurator.shell.launch_line import text_of

MUCH_SLOWER = 2  # times
_FIGURES_HOLD = {TOO_LARGE: "If it fitted", MAY_FIT: "If it fits"}
_CANNOT_TELL = (
    "cannot tell whether it fits: the estimate is too large, but it may fit through settings that "
    "we do not know"
)


def _spelled(name: str, values: Values) -> str:
    words = [quoted(text_of(word)) for word in values]
    return " ".join([name, *words]) if name.startswith("--") else f"export {name}={words[0]}"


def _steps(job: Imported, change: Change) -> list[str]:
    old = {name: (value,) for name, value in job.script.launched.env.items()} | dict(job.written)
    if spelling := spelling_of(job.script.launched):
        return [spelling.step(name, x, old.get(name)) for name, x in change.edits.items()]
    removed, changed, added = [], [], []
    for name, values in change.edits.items():
        if values is None:
            removed.append(f"remove {_spelled(name, old[name])}")
        elif name in old:
            changed.append(
                f"change {_spelled(name, values)}  (now {' '.join(map(text_of, old[name]))})"
            )
        else:
            added.append(f"add    {_spelled(name, values)}")
    return [*changed, *added, *removed]


def _change_data(job: Imported, change: Change, goal: str) -> dict[str, Any]:
    edits = change.edits.items()
    return {
        "goal": goal,
        "steps": [" ".join(step.split(maxsplit=1)) for step in _steps(job, change)],
        "flags": {
            name: None if x is None else list(map(text_of, x)) for name, x in edits
        },  # null removes one
        "name": change.candidate.name,
        **estimate_data(change.candidate),
        "warnings": list(change.job.bug_warnings),
    }


def _figures(candidate: Candidate) -> str:
    low, high = map(figure, candidate.step_seconds_range)
    return (
        f"{figure(candidate.step_seconds)} s a step ({low}-{high}), MFU {candidate.mfu:.0%}, "
        f"{candidate.peak_memory_gib:.1f} of {candidate.recipe.cluster.rank_memory_gib:.1f} GiB"
    )


def _job_line(job: Imported) -> str:
    training, cluster, software = job.recipe.training, job.recipe.cluster, job.software
    attention = "fused" if software.fused_attention else "unfused"
    overlaps = [axis for axis in ("dp", "tp") if getattr(software, f"{axis}_overlap")]
    return (
        f"{cluster.gpus} x {cluster.gpu.name}, seq {training.seq}, gbs {training.gbs}, "
        f"{training.precision}, {attention} attention, {' and '.join(overlaps) or 'no'} overlap"
    )


def _without_change(job: Imported, works: bool, tie_share: float) -> str:
    if works:
        margin = f"by more than {tie_share:.0%}, and by more still for a tight fit"
        return f"No change of layout or overlap is clearly faster ({margin})."
    unit, gpus = gpus_of_one_replica(job.recipe.layout), job.recipe.cluster.gpus
    hint = f"Its layout takes a multiple of {unit}: try gpus={unit}." if gpus % unit else ""
    return f"No change of flags was found that works on {gpus} GPUs. {hint or 'Try more of them.'}"


def _misses_narrowly(candidate: Candidate) -> bool:
    excess_gib = candidate.peak_memory_gib - candidate.recipe.cluster.rank_memory_gib
    return 0 < excess_gib <= candidate._estimate.error_gib


def _advice(
    job: Imported, candidate: Candidate | None, fits: bool, calibration: Calibration
) -> tuple[list[str], dict[str, Any] | None]:
    """Return the smallest change as lines and as data. `fits` is by the estimate."""
    try:
        change = smallest_change(job, calibration)
    except InputError as error:  # too many layouts to search
        return [f"No change was looked for. {error}"], None
    if change is None:
        return [_without_change(job, fits, calibration.tie_share)], None
    needs_fix = not fits or any(problem.fix for problem in job.flag_problems)
    what = "fixes the rest" if change.job.problems else "works"
    if candidate and not needs_fix:
        speed_up = candidate.step_seconds / change.candidate.step_seconds
        what = f"is clearly faster{' once it starts' if job.problems else ''}, {speed_up:.2f}x"
    doubt = ", a tight fit" if change.candidate.tight else ""
    if fit_of(change.candidate, change.job.memory_effects).verdict == MAY_NOT_FIT:
        doubt = f", which {MAY_NOT_FIT}"
    lines = [
        f"The smallest change that {what}:",
        *(f"  {step}" for step in _steps(job, change)),
        f"Then: {_figures(change.candidate)}{doubt}",
        *(x for x in change.job.bug_warnings if x not in job.bug_warnings),
    ]
    if candidate and change.candidate.step_seconds > MUCH_SLOWER * candidate.step_seconds:
        lines.append("That is much slower than if it fitted, so consider more GPUs instead.")
    return lines, _change_data(job, change, "works" if needs_fix else "faster")


def _notes(job: Imported, candidate: Candidate | None, fit: Fit | None) -> list[str]:
    notes = [*job.bug_warnings, *job.notes, *job.check_notes]
    if job.uncovered:
        notes.append(f"The verdict does not cover {listed(job.uncovered)}: we lack their rules.")
    if candidate and fit:
        if fit.verdict == MAY_FIT and job.problems:
            notes.append("The estimate is too large for the GPU.")
        notes += [*fit.notes, *hardware_notes(candidate)]
        if fit.verdict == TOO_LARGE and _misses_narrowly(candidate):
            notes.append("It misses by less than the memory model's error, so it may just fit.")
    if any(not x.is_known and x.cause.startswith("--") for x in job.memory_effects):
        notes.append("If a fork adds flags, declare them in a file and give it as fork=FILE.")
    return notes


def _without_figures(file: str, job: Imported) -> tuple[dict[str, Any], str]:
    """Return the result for a job whose model we may have misread: only its flags are judged."""
    doubt = (
        f"cannot tell which model it trains, because of {listed(job.unknown_layers)}. If the "
        "other flags describe it, declare these in a file and give it as fork=FILE"
    )
    problems = [*(problem.text for problem in job.flag_problems), doubt]
    status = "failed" if job.flag_problems else "unreadable"
    text = "\n".join(f"{shown(file, 200)}: {problem}." for problem in problems)
    return {"file": file, "status": status, "problems": problems}, text


def check_script(
    file: str, job: Imported, settings: Sequence[Setting], calibration: Calibration
) -> tuple[dict[str, Any], str]:
    """Check a script, and return the result as data and as text."""
    if job.unknown_layers:
        return _without_figures(file, job)
    problems, candidate = judge_script(job, calibration)
    fits = candidate is not None and len(problems) == len(job.flag_problems)
    fit = fit_of(candidate, job.memory_effects) if candidate else None
    if fit and fit.verdict == MAY_FIT:
        problems = job.problems
    elif candidate and _misses_narrowly(candidate):
        peak_gib, cluster = candidate.peak_memory_gib, job.recipe.cluster
        problems = [*job.problems, *memory_problems(peak_gib, cluster, is_narrow=True)]
    status = "failed" if problems else "ok"
    if fit and fit.needs_unknown_flags and not problems:
        status, problems = "unreadable", [_CANNOT_TELL]
    name, notes = shown(file, 200), _notes(job, candidate, fit)
    problems, notes = (in_own_keys(job.script.launched, x) for x in (problems, notes))
    lines = [f"{name}: {problem}." for problem in problems]
    details = [describe_model(job.recipe), _job_line(job)]
    if candidate and fit:
        if not problems:
            verdict = fit_text(fit.verdict, tight=candidate.tight)
            lines.append(f"{name}: ok. {candidate.name} is legal and {verdict}.")
        details.append(f"{_FIGURES_HOLD.get(fit.verdict, 'As it is')}: {_figures(candidate)}")
    advice, change = _advice(job, candidate, fits, calibration)
    if change:
        keys = [str(setting) for setting in settings if setting.path != "format"]
        command = " ".join(map(quoted, [f"recipe={file}", *keys]))
        advice.append(f"For the fastest layout: configure {command}")
    result = {
        "file": file,
        "status": status,
        "problems": problems,
        **({"name": candidate.name, **estimate_data(candidate)} if candidate else {}),
        "fit": fit and fit.verdict,
        "not_covered": list(job.uncovered),
        "notes": notes,
        "gpus": job.recipe.cluster.gpus,
        "gpu": job.recipe.cluster.gpu.name,
        "layout": layout_data(job.recipe) if candidate else None,
        "change": change,
    }
    return result, "\n".join([*lines, *(f"  {line}" for line in (*details, *notes, *advice))])
