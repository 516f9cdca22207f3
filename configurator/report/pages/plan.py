"""The page of one plan."""

from collections.abc import Sequence

from configurator.launchers import launch_hint
from configurator.launchers.shell import quoted
from configurator.planning.explaining import Census, Explanation
from configurator.planning.ranking import Candidate
from configurator.planning.scaling import ScalingPoint
from configurator.report.architecture import layer_lines
from configurator.report.explanation import (
    census_title,
    count_text,
    free_choice_sentence,
    rival_sentences,
    ruled_out,
)
from configurator.report.features import extra_lines
from configurator.report.pages.layers_chart import layers_chart
from configurator.report.pages.page import (
    Headline,
    Log,
    Number,
    Page,
    PageRow,
    Section,
    duration,
    duration_headline,
    duration_range,
    html_of,
    number,
    whole,
)
from configurator.report.pages.plan_charts import (
    layouts_chart,
    memory_chart,
    time_chart,
)
from configurator.report.pages.scaling import days_chart, estimate_cells, scaling_section
from configurator.report.pages.schedule_chart import schedule_chart
from configurator.report.plan_data import WrittenPlan
from configurator.report.plan_text import (
    adapter_lines,
    assumptions,
    describe_model,
    ranking_notes,
    stated_rate_notes,
)
from configurator.report.tables import approximate, figure, percent, short_count

MOST_ROWS = 500


def plan_page(
    written: WrittenPlan,
    explanation: Explanation,
    leaders: Sequence[Candidate],
    scaling: Sequence[ScalingPoint],
    made_by: str,
) -> str:
    """Return a plan's HTML. `leaders` are the fastest layouts that fit, listed or not."""
    best, recipe = written.plan.best, written.recipe
    cluster, candidates = recipe.cluster, written.plan.candidates[:MOST_ROWS]
    charts = [
        layouts_chart(candidates, leaders, explanation.census),
        memory_chart(best),
        time_chart(best),
        layers_chart(recipe),
    ]
    if any(point.best for point in scaling):
        charts.append(days_chart(scaling, chosen_gpus=cluster.gpus))
    charts.append(schedule_chart(best))
    rivals = [*rival_sentences(explanation, best), free_choice_sentence(explanation, best)]
    page = Page(
        title=_title(written),
        intro=[
            describe_model(recipe),
            *layer_lines(recipe.model),
            *adapter_lines(recipe),
            assumptions(recipe),
        ],
        layout=best.name,
        headlines=_headlines(written),
        alerts=[*extra_lines(written.extras or ()), *written.notes, *stated_rate_notes(written)],
        charts=charts,
        sections=[
            Section("Launch it", logs=[_launch(written), Log("This plan was made by:", made_by)]),
            _ranking(written, candidates),
            Section("How the runners-up compare", sentences=list(filter(None, rivals))),
            scaling_section("The same job and batch on more and fewer GPUs", scaling, cluster),
            _removals(explanation.census),
        ],
    )
    return html_of(page)


def _title(written: WrittenPlan) -> str:
    best, recipe, cluster = written.plan.best, written.recipe, written.recipe.cluster
    days = written.days(best)
    basis = duration_range(best, days) or f"at {written.stated_tflops:g} TFLOP/s a GPU"
    return (
        f"{recipe.model.name} on {cluster.gpus:,} x {cluster.gpu.name}: "
        f"{short_count(recipe.training.own_tokens)} tokens in about {duration(days)} ({basis})"
    )


def _headlines(written: WrittenPlan) -> list[Headline]:
    best = written.plan.best
    cost = written.costs(best).get("cost")
    low, high = map(figure, best.step_seconds_range)
    room = f"peak memory, of {best.recipe.cluster.rank_memory_gib:.1f} GiB"
    return [
        duration_headline(best, best.days, "predicted, without restarts"),
        Headline(f"{figure(best.step_seconds)} s", f"a step; range {low} to {high}"),
        Headline(f"{best.peak_memory_gib:.1f} GiB", f"{room}; a tight fit" if best.tight else room),
        Headline(short_count(best.tokens_per_second), "tokens a second"),
        Headline(percent(best.mfu), "MFU (share of peak FLOP/s)"),
        *([Headline(approximate(cost), f"cost, at {written.price:g} a GPU-hour")] if cost else []),
    ]


def _launch(written: WrittenPlan) -> Log:
    recipe_file = quoted(str(written.folder / written.recipe_files[0]))
    if written.support.obstacles:
        return Log("There is no launch script. Next:", f"configure check {recipe_file}")
    where, _, command = launch_hint(written.recipe, str(written.folder)).partition(": ")
    return Log(f"The recipe is {recipe_file}. {where}:", command)


def _ranking(written: WrittenPlan, candidates: Sequence[Candidate]) -> Section:
    best = written.plan.best

    def row(rank: int, candidate: Candidate) -> PageRow:
        remarks = {"tie": rank > 1 and written.ties_with_best(candidate), "tight": candidate.tight}
        return {
            "#": number(rank, whole),
            **estimate_cells(candidate),
            "step vs #1": number(candidate.step_seconds / best.step_seconds - 1, "{:+.1%}".format),
            "days": number(written.days(candidate)),
            "cost": number(written.costs(candidate).get("cost")),
            "remarks": ", ".join(remark for remark, applies in remarks.items() if applies),
        }

    notes = ranking_notes(written, '"tie"', '"tight"')
    caption = " ".join(["Every figure is a prediction.", *notes])
    if more := len(written.plan.candidates) - len(candidates):
        caption += f" The folder holds {more:,} more."
    title = f"The best {len(candidates)} layouts" if len(candidates) > 1 else "The best layout"
    rows = [row(rank, candidate) for rank, candidate in enumerate(candidates, start=1)]
    return Section(title, rows, marked_row=0, caption=caption)


def _removals(census: Census) -> Section:
    rows: list[PageRow] = [
        {"ruled out": Number(count_text(census, count), count), "example of the reason": reason}
        for count, reason in ruled_out(census)
    ]
    return Section(census_title(census), rows)
