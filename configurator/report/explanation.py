"""`explain=true`: where memory and time go, what was ruled out, and why the runners-up lose."""

from typing import Any

from configurator.engines.megatron_saving import save_host_gib_of
from configurator.planning.explaining import Census, Explanation
from configurator.planning.ranking import Candidate
from configurator.report.architecture import mtp_stage
from configurator.report.tables import approximate, figure, percent, rounded, table_text

TIME_ITEMS = {
    "matmul": "GEMMs",
    "attention": "attention",
    "memory_bound": "memory-bound kernels",
    "recompute": "recomputation",
    "launch": "kernel launches",
    "tp": "tensor-parallel traffic",
    "cp": "context-parallel traffic",
    "ep": "expert traffic",
    "pp": "pipeline traffic",
    "bubble": "the pipeline bubble",
    "dp": "data-parallel traffic",
    "optimizer": "the optimizer",
    "offload": "offloading",
    "stragglers": "stragglers",
}
NOTICEABLE_SHARE = 0.001  # of the step


def compared(rival: Candidate, best: Candidate) -> str:
    """Return how `rival` compares with `best`, as a sentence that lacks its subject."""
    theirs, ours = rival._estimate.seconds, best._estimate.seconds
    # Stragglers are a share of all the rest, and so never a cause.
    changes = sorted((theirs[x] - ours[x], TIME_ITEMS[x]) for x in ours if x != "stragglers")
    least = NOTICEABLE_SHARE * best.step_seconds
    paid = [f"{figure(x)} s more on {what}" for x, what in changes[:-3:-1] if x > least]
    saved = [f"{figure(-x)} s less on {what}" for x, what in changes[:2] if -x > least]
    trades = [" and ".join(x) for x in (paid, saved) if x]
    gap = rival.step_seconds / best.step_seconds - 1
    verdict = f"is {percent(abs(gap))} {'slower' if gap > 0 else 'faster'}"
    if abs(gap) < NOTICEABLE_SHARE:
        verdict = "is as fast"
    fill = rival.peak_memory_gib / rival.recipe.cluster.rank_memory_gib
    memory = f"It needs {rival.peak_memory_gib:.1f} GiB instead of {best.peak_memory_gib:.1f}"
    if rival.tight:
        memory += f", a tight fit at {fill:.0%} of the limit"
    if not trades:
        return f"{verdict}. {memory}."
    # With several kinds of layer, the slowest stages of two layouts do different work.
    has_pipeline = max(rival.layout.pp, best.layout.pp) > 1
    who = "its slowest stage" if has_pipeline and best.recipe.model.has_extensions else "it"
    return f"{verdict}: {who} spends {', but '.join(trades)}. {memory}."


def rival_sentences(explanation: Explanation, best: Candidate) -> list[str]:
    numbered = explanation.runners_up.items()
    return [f"#{rank} {rival.name} {compared(rival, best)}" for rank, rival in numbered]


def free_choice_sentence(explanation: Explanation, best: Candidate) -> str | None:
    free = explanation.free_choice
    if free is None:
        return None
    if free.name == best.name:
        return "With every layout key on auto, the same layout wins."
    return f"With every layout key on auto, {free.name} wins. It {compared(free, best)}"


def count_text(census: Census, count: int) -> str:
    """Return a count of layouts, rounded where the census is made from a sample."""
    return f"{count:,}" if census.is_exact or count < 1000 else approximate(count)


def census_title(census: Census) -> str:
    about = "" if census.is_exact else "about "
    total, left = (about + count_text(census, x) for x in (census.combinations, census.fitting))
    return f"Of {total} combinations of the layout keys, {left} are legal and fit"


def ruled_out(census: Census) -> list[tuple[int, str]]:
    """Return how many combinations each rule removed, with an example of it. Memory comes last."""
    by_rule = [(x.layouts, x.example) for x in census.removals]
    return [x for x in (*by_rule, (census.too_large, "legal, but does not fit in memory")) if x[0]]


def census_text(census: Census) -> str:
    rows = [
        {"ruled out": count_text(census, count), "example of the reason": reason}
        for count, reason in ruled_out(census)
    ]
    table = [table_text(rows, left=["example of the reason"])] if rows else []
    return "\n".join([f"{census_title(census)}.", *table])


def _memory_text(best: Candidate) -> str:
    stages = zip(best._estimate.stage_gib, best.recipe.chunk_layers, strict=True)
    with_mtp = mtp_stage(best.recipe)
    rows = [
        {"stage": number, "layers": f"{sum(chunks)}{' + MTP' if number == with_mtp else ''}"}
        | {item: f"{gib:.1f}" for item, gib in (stage | {"total": sum(stage.values())}).items()}
        for number, (stage, chunks) in enumerate(stages)
    ]
    room = best.recipe.cluster.rank_memory_gib
    text = f"Memory of {best.name}, in GiB per rank (limit {room:.1f}):\n{table_text(rows)}"
    if save_gib := save_host_gib_of(best.recipe):
        node_gib = best.recipe.cluster.node_memory_gib
        text += (
            f"\nSaving a checkpoint takes up to {save_gib:.1f} of a node's {node_gib:.0f} GiB of "
            "host memory."
        )
    return text


def _time_text(best: Candidate) -> str:
    longest_first = sorted(best._estimate.seconds.items(), key=lambda item: -item[1])
    rows = [
        {
            "spent on": TIME_ITEMS[item],
            "seconds": figure(seconds),
            "share": f"{seconds / best.step_seconds:.1%}",
        }
        for item, seconds in longest_first
        if seconds >= NOTICEABLE_SHARE / 2 * best.step_seconds
    ]
    title = (
        f"Its step takes {figure(best.step_seconds)} s. Traffic counts only where it does not "
        "overlap with compute."
    )
    return f"{title}\n{table_text(rows, left=['spent on'])}"


def explanation_text(explanation: Explanation, best: Candidate) -> str:
    parts = [_memory_text(best), _time_text(best), census_text(explanation.census)]
    parts += [
        "\n".join(rival_sentences(explanation, best)),
        free_choice_sentence(explanation, best) or "",
    ]
    return "\n\n".join(filter(None, parts))


def explanation_data(explanation: Explanation, best: Candidate) -> dict[str, Any]:
    def rival(candidate: Candidate) -> dict[str, Any]:
        return {
            "name": candidate.name,
            "step_seconds": rounded(candidate.step_seconds),
            "peak_memory_gib": rounded(candidate.peak_memory_gib),
            "why": f"It {compared(candidate, best)}",
        }

    census, free = explanation.census, explanation.free_choice
    return {
        "combinations": census.combinations,
        "removed_by_rule": [removal._asdict() for removal in census.removals],
        "removed_by_memory": census.too_large,
        "fitting": census.fitting,
        "exact": census.is_exact,
        "runners_up": list(map(rival, explanation.runners_up.values())),
        "free_choice": free and rival(free),
    }
