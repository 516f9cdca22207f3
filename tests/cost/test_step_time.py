import functools

import pytest

from configurator.layouts.splits import splits
from tests.support.jobs import estimate_of, recipe_for


def seconds(base, **layout):
    return estimate_of(base, **layout).seconds


def test_traffic_appears_only_on_the_axes_in_use():
    alone = seconds(recipe_for("mixtral_8x7b", 1))
    assert [alone[item] for item in ("tp", "cp", "ep", "pp", "bubble", "dp", "recompute")] == [
        0
    ] * 7
    spread = seconds(recipe_for("mixtral_8x7b", 64), tp=2, cp=2, pp=2, ep=4, recompute="full")
    assert [item for item, value in spread.items() if not value > 0] == ["offload"]


@pytest.mark.parametrize("axis", ["tp", "cp", "ep"])
def test_a_group_pays_for_the_network_only_when_it_leaves_the_node(axis):
    fast, slow = (
        recipe_for("qwen3_30b_a3b", 64, cluster={"internode_gbps_per_gpu": rate})
        for rate in (400, 25)
    )
    assert seconds(slow, **{axis: 8})[axis] == seconds(fast, **{axis: 8})[axis]
    assert seconds(slow, **{axis: 16})[axis] > 2 * seconds(fast, **{axis: 16})[axis]


def test_a_group_of_three_straddles_nodes_of_eight_but_not_of_six():
    def tp_seconds(gpus_per_node):
        cluster = {"gpus_per_node": gpus_per_node, "internode_gbps_per_gpu": 50}
        return seconds(recipe_for("gpt3_20b", 24, cluster=cluster, gbs=96), tp=3)["tp"]

    assert tp_seconds(8) > 5 * tp_seconds(6)


def test_a_rack_keeps_large_groups_off_the_network():
    fast, slow = (
        recipe_for("qwen3_30b_a3b", 256, "gb200", {"internode_gbps_per_gpu": rate})
        for rate in (400, 25)
    )
    assert seconds(slow, ep=64)["ep"] == seconds(fast, ep=64)["ep"]
    assert seconds(slow, ep=128)["ep"] > seconds(fast, ep=128)["ep"]


def test_small_matrices_run_less_efficiently():
    base = recipe_for("gpt3_7b", 8)
    assert seconds(base, tp=8)["matmul"] > 1.05 * seconds(base, tp=1)["matmul"]
    assert seconds(base, mbs=1)["matmul"] > 1.02 * seconds(base, mbs=8)["matmul"]


def test_recomputing_some_layers_costs_their_share_of_a_forward_pass():
    base = recipe_for("llama3_8b", 8)
    full, quarter = seconds(base, recompute="full"), seconds(base, recompute_layers=8)
    assert quarter["recompute"] == pytest.approx(full["recompute"] / 4)
    assert 0.2 < full["recompute"] / sum(full.values()) < 0.27


def test_a_sliding_window_caps_the_cost_of_attention():
    windowed = recipe_for("mistral_7b", 8, seq=32768)
    plain = recipe_for("mistral_7b", 8, seq=32768, model={"sliding_window": None})
    assert seconds(windowed)["attention"] < 0.35 * seconds(plain)["attention"]


def simulated_layer_times(chunks, microbatches):
    """Megatron's 1F1B schedules, event by event; a layer takes 1/3 forward and 2/3 backward."""
    pp, vpp = len(chunks), len(chunks[0])
    group = pp if vpp > 1 else microbatches
    order = [
        (start + n, chunk)
        for start in range(0, microbatches, group)
        for chunk in range(vpp)
        for n in range(group)
    ]
    before = {}
    for rank in range(pp):
        warmup = min((pp - rank - 1) * 2 + (vpp - 1) * pp if vpp > 1 else pp - rank - 1, len(order))
        forward = [(True, batch, chunk * pp + rank) for batch, chunk in order]
        backward = [(False, batch, (vpp - 1 - chunk) * pp + rank) for batch, chunk in order]
        steady = [task for pair in zip(forward[warmup:], backward, strict=False) for task in pair]
        tasks = forward[:warmup] + steady + backward[len(order) - warmup :]
        before |= dict(zip(tasks[1:], tasks, strict=False))

    @functools.cache
    def finished(task):
        is_forward, batch, place = task
        source = place - 1 if is_forward else place + 1
        needs = [before.get(task), (is_forward, batch, source) if 0 <= source < pp * vpp else None]
        start = max((finished(need) for need in needs if need), default=0)
        return start + chunks[place % pp][place // pp] * (1 if is_forward else 2) / 3

    return [finished((False, batch, 0)) for batch in range(microbatches)][-1]


@pytest.mark.parametrize(
    ("layers", "pp", "vpp"),
    [
        (32, 4, 1),
        (30, 4, 1),
        (32, 4, 4),
        (32, 4, 3),
        (30, 4, 2),
        (62, 8, 4),
        (37, 8, 2),
        (33, 2, 5),
        (32, 8, 3),
        (80, 16, 2),
        (96, 16, 5),
    ],
)
def test_the_pipeline_formula_agrees_with_a_simulation(layers, pp, vpp):
    chunks, microbatches = splits(layers, pp, vpp, 0)[0], 4 * pp
    model = {"layers": layers, "vocab": 128}  # so that the loss takes next to no time
    items = seconds(
        recipe_for("llama2_7b", pp, model=model, gbs=microbatches),
        pp=pp,
        vpp=vpp,
        chunk_layers=chunks,
    )
    alone = seconds(recipe_for("llama2_7b", 1, model=model, gbs=1))
    busy = ("matmul", "attention", "memory_bound")
    layer_seconds = sum(alone[item] for item in busy) / layers
    predicted = (sum(items[item] for item in busy) + items["bubble"]) / layer_seconds
    assert predicted == pytest.approx(simulated_layer_times(chunks, microbatches), rel=0.04)
