"""Plans of models whose layers differ: the split, the bounds of the search, and what is said."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from configurator import InputError, modify_cfg, plan
from configurator.cost.calibration import shipped_calibration
from configurator.cost.estimate import estimate
from configurator.files.recipe_file import read_recipe
from configurator.measurements.prediction import Predictor
from configurator.measurements.runs import cells_of, run_of
from configurator.measurements.table import Row
from configurator.planning.ranking import candidate_of
from configurator.report.pages.schedule import chunk_seconds, simulate
from tests.planning.test_search import (
    assert_bounded_equals_exhaustive,
    assert_single_estimates_agree,
    newest,
)
from tests.support.jobs import estimate_of, recipe_for

# Each is short of memory, so that recomputation decides.
JOBS = {
    "deepseek": newest(
        "deepseek_v2_lite", 8, model={"layers": 13, "mtp_layers": 1}, seq=32768, gbs=16
    ),
    "gpt_oss": newest("gpt_oss_20b", 8, model={"layers": 10}, seq=32768, gbs=16, precision="fp8"),
    "delta_net": newest("qwen35_9b", 8, "a100-40gb", model={"layers": 12}, seq=16384, gbs=16),
    "hybrid": newest("nemotron3_nano", 8, "a100-40gb", model={"layers": 15}, seq=32768, gbs=8),
}
PINS = {"cp": [1, 2], "mbs": [1, 2], "etp": 1}


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_the_search_is_that_of_costing_every_layout(name):
    assert_single_estimates_agree(JOBS[name], PINS, 8)
    assert_bounded_equals_exhaustive(JOBS[name], PINS)


def every_split(recipe, pp):
    layers = recipe.model.layers
    for cuts in itertools.combinations_with_replacement(range(1, layers + 1), pp - 1):
        chunks = [[end - start] for start, end in itertools.pairwise([0, *cuts, layers])]
        for before in (False, True):
            if other := modify_cfg(recipe, chunk_layers=chunks, mtp_before_loss=before):
                yield other


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "model", "axes"),
    [
        ("deepseek_v3", {"layers": 9, "experts": 16}, {"tp": 1, "ep": 2}),
        ("deepseek_v3", {"layers": 9, "experts": 16}, {"tp": 4, "ep": 16}),
        ("nemotron3_nano", {"layers": 11}, {"tp": 1, "ep": 1}),
        ("nemotron3_nano", {"layers": 11}, {"tp": 2, "ep": 16}),
    ],
)
def test_no_split_is_faster_than_the_planners(preset, model, axes):
    base = newest(preset, 64, "b300", model=model, gbs=1024)
    best = plan(base, pp=4, vpp=1, cp=1, etp=1, mbs=1, zero=1, recompute="none", **axes).best
    others = estimate(list(every_split(best.recipe, 4)), shipped_calibration())
    assert best.step_seconds <= 1.005 * min(x.step_seconds for x in others)


def test_the_split_follows_what_experts_cost_under_the_layout():
    base = newest("deepseek_v3", 128, "b300", model={"layers": 24, "dense_layers": 12}, gbs=1024)
    base = replace(base, cluster=replace(base.cluster, internode_gbps_per_gpu=100))
    pins = {"tp": 1, "pp": 4, "vpp": 1, "cp": 1, "etp": 1, "mbs": 1}
    within_node, across = (plan(base, ep=ep, **pins).best.layout.chunk_layers for ep in (8, 32))
    assert across[0] > within_node[0]


def test_the_layers_that_come_first_are_the_ones_recomputed():
    base = newest("deepseek_v3", 256, model={"layers": 8})
    layout = {"pp": 2, "ep": 64, "chunk_layers": [[5], [3]]}  # three dense layers, then experts
    kept = [estimate_of(base, **layout).stage_gib[0]["activations"]]
    kept += [
        estimate_of(base, recompute_layers=n, **layout).stage_gib[0]["activations"]
        for n in range(1, 6)
    ]
    dense, *others = -np.diff(kept)
    assert others[:2] == pytest.approx([dense, dense])
    assert others[2] == pytest.approx(others[3]) and others[2] > 1.1 * dense


def test_the_smaller_chunk_of_heavier_layers_recomputes_the_larger_share():
    base = newest("deepseek_v3", 64, model={"layers": 5, "mtp_layers": 0, "vocab": 1024})
    layout = {"pp": 2, "ep": 32, "chunk_layers": [[3], [2]]}  # traffic makes the second slower
    one, both = (estimate_of(base, recompute_layers=n, **layout).seconds for n in (1, 2))
    assert one["ep"] > 0 and both["recompute"] == pytest.approx(2 * one["recompute"])
    assert both["recompute"] == pytest.approx(
        estimate_of(base, recompute="full", **layout).seconds["recompute"]
    )


def test_prediction_layers_are_recomputed_only_with_all_the_rest():
    base = newest("deepseek_v3", 256, model={"layers": 8})
    layout = {"pp": 2, "ep": 64, "chunk_layers": [[8], [0]]}
    none, some, every = (
        estimate_of(base, **layout, **recompute).stage_gib[1]["activations"]
        for recompute in ({}, {"recompute_layers": 8}, {"recompute": "full"})
    )
    assert none == some > 4 * every


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize(("pp", "vpp"), [(4, 1), (2, 2), (4, 2)])
def test_the_step_of_a_balanced_split_is_that_of_the_simulation(name, pp, vpp, request):
    if (name, pp) == ("gpt_oss", 2):
        reason = "two ranks take turns at being the slower, and the formula is 11% too slow there"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    recipe = modify_cfg(
        replace(JOBS[name], training=replace(JOBS[name].training, gbs=64)), pp=pp, vpp=vpp
    )
    candidate = candidate_of(recipe, shipped_calibration())
    simulated = simulate(chunk_seconds(candidate), recipe.microbatches)[0][-1].end
    seconds = candidate._estimate.seconds
    left_out = sum(seconds[item] for item in ("pp", "dp", "optimizer", "stragglers"))
    assert 0.96 < (candidate.step_seconds - left_out) / simulated < 1.1


@pytest.mark.parametrize("name", JOBS)
def test_a_row_of_a_run_table_is_the_same_job(name):
    recipe = modify_cfg(JOBS[name], pp=4, tp=2, ep=2 if JOBS[name].model.experts else 1)
    cells = {key: x for key, x in cells_of(recipe).items() if x is not None}
    seconds = Predictor([run_of(Row("", cells, None))]).step_seconds(
        shipped_calibration().constants
    )
    assert seconds.item() == pytest.approx(estimate_of(recipe).step_seconds)


@pytest.mark.slow
def test_deepseek_v3_gets_an_uneven_pipeline(configure):
    document = json.loads(configure("model=deepseek_v3 gpus=2048 top=1 out=job format=json").out)
    model, (best,) = document["model"], document["candidates"]
    # Megatron's modules have 682,636,472,320 with the prediction layer.
    assert (model["parameters"], model["mtp_parameters"]) == (671_026_404_352, 11_610_067_968)
    stages = best["layout"]["stage_layers"]
    assert sum(stages) == 61 and stages[-1] < max(stages) - 1
    flags = best["megatron_args"]
    assert flags[flags.index("--pipeline-model-parallel-layout") + 1].count("m") == 1
    assert "--pipeline-model-parallel-layout" in Path("job/launch.sh").read_text()
    assert list(map(sum, read_recipe(Path("job")).layout.chunk_layers)) == stages


def test_the_plan_tells_of_the_layers_and_their_places(configure):
    out = configure("model=deepseek_tiny gpu=cpu gpus=4 pp=4 vpp=1 top=1 explain=true").out
    assert "Layers: 1 x latent attention + dense FFN, 3 x latent attention + experts, 1 x" in out
    assert "also runs multi-token prediction" in out and " + MTP" in out


def test_the_python_api_finds_the_release_and_gives_the_caveats():
    assert (
        plan(recipe_for("nemotron3_super", 512), top=1, pp=1).best.recipe.launch.megatron
        == "0.17.1"
    )
    base = recipe_for("gpt_oss_20b", 16)
    kept, moved = plan(base, top=1), plan(base, top=1, megatron="auto")
    assert [x.best.recipe.launch.megatron for x in (kept, moved)] == ["0.16.1", "0.19.2"]
    assert any("plain RoPE" in note for note in kept.notes)
    assert not any("RoPE" in note for note in moved.notes)
    with pytest.raises(InputError, match=r"Megatron 0\.17 or later"):
        plan(recipe_for("nemotron3_super", 512), megatron="0.16")
