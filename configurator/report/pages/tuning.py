"""The page of a tuning run: predicted against measured, each trial's result, and the failures."""

import itertools
import statistics
from typing import TYPE_CHECKING

from configurator.report.pages import drawing
from configurator.report.pages.drawing import BLUE, GREY, INK, ORANGE, RED, SKY, Tips
from configurator.report.pages.page import (
    Chart,
    Headline,
    Key,
    Log,
    Page,
    PageRow,
    Section,
    counted,
    html_of,
    number,
    whole,
)
from configurator.report.plan_text import describe_model
from configurator.report.tables import figure, percent
from configurator.report.tuning import NO_LOG, Tuning, outcome_text, rates
from configurator.tune.loop import Tried
from configurator.tune.records import OK

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WINNER = Key("winner", ORANGE, "★")


def tuning_page(tuning: Tuning, next_step: str | None) -> str:
    ranked, recipe = tuning.ranked, tuning.tried[0].option.recipe if tuning.tried else None
    trials = _numbered(tuning)
    title, headlines, charts = "no trial succeeded", [], []
    if ranked:
        title = f"{ranked[0].option.name} measured best"
        headlines = [
            Headline(outcome_text(ranked[0].result, tuning.metric), "the winner, measured")
        ]
        charts = [_progress_chart(tuning)]
    if timed := [trial for trial in ranked if trial.result.step_seconds]:
        charts.append(_prediction_chart(timed, ranked[0]))
    headlines.append(Headline(f"{len(ranked):,} of {len(trials):,}", "trials succeeded"))
    where, _, command = (next_step or "").partition(": ")
    steps = []
    if command:
        steps.append(Log(f"{where}:", command))
    elif where:
        steps.append(Log("Next:", where))
    if tuning.recipe_file:
        steps.append(Log("The winner's recipe:", str(tuning.recipe_file)))
    page = Page(
        title=f"Tuning {recipe.model.name}: {title}" if recipe else "No trial was run",
        intro=[describe_model(recipe), _setting(tuning.tried[0])] if recipe else [],
        headlines=headlines,
        charts=charts,
        sections=[
            Section("Measured, and predicted before the first trial", _rows(tuning), 0),
            Section(counted(len(tuning.failures), "failure"), logs=_failures(tuning)),
            Section("Notes", sentences=tuning.notes),
            Section(
                "What to do now",
                logs=[*steps, Log("The history of all trials:", str(tuning.history))],
            ),
        ],
    )
    return html_of(page)


def _numbered(tuning: Tuning) -> dict[int, Tried]:
    """Return the trials by number, leaving out candidates that were never launched."""
    return dict(enumerate((x for x in tuning.tried if x.result.status != NO_LOG), start=1))


def _setting(trial: Tried) -> str:
    cluster, training = trial.option.recipe.cluster, trial.option.recipe.training
    return f"On {cluster.gpus:,} x {cluster.gpu.name}, seq {training.seq}, gbs {training.gbs}"


def _rows(tuning: Tuning) -> list[PageRow]:
    numbers = {trial.option.name: n for n, trial in _numbered(tuning).items()}
    rows: list[PageRow] = []
    for rank, trial in enumerate(tuning.ranked, start=1):
        result = trial.result
        seconds, measured = result.step_seconds, rates(trial, result.step_seconds) or {}
        error = trial.predicted_seconds / seconds - 1 if seconds else None
        metric = {f"{tuning.metric.name} ": number(result.value, "{:.4g}".format)}
        rows.append(
            {
                "#": number(rank, whole),
                "trial": number(numbers[trial.option.name], whole),
                "layout": trial.option.name,
                **(metric if tuning.metric.name else {}),
                "step s": number(seconds, figure),
                "predicted s": number(trial.predicted_seconds),
                "prediction off by": number(error, "{:+.0%}".format),
                "samples/s": number(measured.get("samples_per_second"), figure),
                "TFLOP/s a GPU": number(measured.get("tflops_per_gpu")),
                "memory GiB": number(result.peak_memory_gib),
                "predicted GiB": number(trial.predicted_gib),
            }
        )
    return rows


def _failures(tuning: Tuning) -> list[Log]:
    logs = []
    for option, result, _, _ in tuning.failures:
        file = tuning.log_of(option)
        label = f"{option.name} {outcome_text(result, tuning.metric)}."
        logs.append(Log(f"{label} See {file}" if file else label, result.detail))
    return logs


def _progress_chart(tuning: Tuning) -> Chart:
    trials, metric = _numbered(tuning), tuning.metric
    values = {n: x.result.value or 0 for n, x in trials.items() if x.result.status == OK}
    failed = [n for n in trials if n not in values]
    so_far = list(itertools.accumulate(values.values(), max if metric.maximize else min))
    winner = next(n for n, trial in trials.items() if trial is tuning.ranked[0])

    def tips(numbers: list[int]) -> list[str]:
        return [
            f"{trials[n].option.name}: {outcome_text(trials[n].result, metric)}" for n in numbers
        ]

    def draw(axes: "Axes") -> Tips:
        axes.step([*values, len(trials)], [*so_far, so_far[-1]], where="post", color=BLUE)
        axes.plot(list(values), list(values.values()), "o", color=SKY, gid="ran")
        axes.plot(winner, values[winner], "*", ms=17, color=ORANGE, mec=INK, gid="winner")
        floor = axes.get_xaxis_transform()  # failures have no value, and lie along the axis
        axes.plot(failed, [0.04] * len(failed), "x", color=RED, transform=floor, gid="failed")
        axes.margins(y=0.15)
        axes.set_xticks(range(1, len(trials) + 1, -(-len(trials) // 10)))
        axes.set(xlim=(0.4, len(trials) + 0.6), xlabel="trial")
        axes.set_ylabel(drawing.fitted(metric.name, 200) if metric.name else "step, seconds")
        axes.yaxis.set_major_formatter(drawing.tick_text)
        axes.grid(axis="y")
        return {"ran": tips(list(values)), "winner": tips([winner]), "failed": tips(failed)}

    title = f"Trial {winner} of {len(trials)} was the best"
    first = next(iter(values))
    if winner != first and values[first] > 0 and values[winner] > 0:
        gain = percent(abs(values[winner] / values[first] - 1))
        title += f", {gain} {'above' if metric.maximize else 'below'} trial {first}"
    legend = [_WINNER, Key("measured", SKY, "●"), Key("best so far", BLUE, "━")]
    if failed:
        legend.append(Key("failed", RED, "✕"))
    caption = f"{'Higher' if metric.maximize else 'Lower'} is better."
    return Chart(title, drawing.svg_of(draw), caption, legend)


def _prediction_chart(timed: list[Tried], winner: Tried) -> Chart:
    predicted = [trial.predicted_seconds for trial in timed]
    measured = [trial.result.step_seconds or 0 for trial in timed]
    ratio = statistics.median(y / x for x, y in zip(predicted, measured, strict=True))
    has_winner = timed[0] is winner

    def draw(axes: "Axes") -> Tips:
        axes.plot(predicted, measured, "o", color=SKY, gid="trials")
        if has_winner:
            axes.plot(predicted[0], measured[0], "*", ms=17, color=ORANGE, mec=INK, gid="winner")
        axes.set(xlim=(0, 1.15 * max(predicted)), ylim=(0, 1.15 * max(*measured, *predicted)))
        axes.axline((0, 0), slope=1, color=GREY, ls=":", zorder=1)
        axes.set(xlabel="predicted step, seconds", ylabel="measured step, seconds")
        axes.locator_params(nbins=5)
        axes.grid()
        names = [trial.option.name for trial in timed]
        return {"trials": names, "winner": names[:has_winner]}

    gap = f"{percent(abs(ratio - 1))} {'more' if ratio > 1 else 'less'} time than"
    title = (
        f"The median step took {f'{ratio:.1f} times as long as' if ratio >= 2 else gap} predicted"
    )
    legend = [_WINNER] if has_winner else []
    legend += [Key("trial", SKY, "●"), Key("as predicted", GREY, "┅")]
    caption = "The predictions are from before any trial; configure calibrate fits them to runs."
    return Chart(title, drawing.svg_of(draw), caption, legend)
