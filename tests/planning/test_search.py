import random

import numpy as np
import pytest

from configurator import InputError, NoPlanError, modify_cfg, plan
from configurator.cost.calibration import shipped_calibration
from configurator.cost.memory import memory_floor_bytes
from configurator.cost.shard import Shard
from configurator.cost.step_time import time_floor_seconds
from configurator.layouts.space import read_pins
from configurator.planning import search as search_module
from configurator.planning.ranking import SAFETY_PRICE, SIMPLICITY_PRICE, recipe_of
from configurator.planning.search import Search
from tests.support.jobs import estimate_of, recipe_for
from tests.support.mixed_stacks import mixed_layers

JOBS = [
    (recipe_for("llama3_70b", 64, gbs=64), {}),
    (recipe_for("gpt3_20b", 24, "a100-40gb", gbs=48), {"zero": [0, 1, 2, 3]}),
    (recipe_for("mixtral_8x7b", 32, gbs=32, precision="fp8"), {"cp": [1, 2]}),
    (recipe_for("t5_11b", 16, "v100-32gb", gbs=64), {"zero": [1, 3]}),
    (recipe_for("gemma2_9b", 16, "a100-40gb", gbs=16), {"cp": 1}),
    (recipe_for("bert_340m", 12, "rtx4090", gbs=96), {}),
]


def search_for(recipe, pins):
    return Search(recipe, read_pins(pins), shipped_calibration().constants)


def assert_bounded_equals_exhaustive(recipe, pins, monkeypatch):
    monkeypatch.setattr(search_module, "BATCH_ROWS", 10**9)
    everything = search_for(recipe, pins)
    expected = everything.fastest(20, 0).seconds[:20], everything.lightest().peak_bytes
    monkeypatch.setattr(search_module, "BATCH_ROWS", 40)
    bounded = search_for(recipe, pins)
    assert bounded.fastest(20, 0).seconds[:20] == pytest.approx(expected[0])
    assert bounded.considered < everything.considered
    assert bounded.lightest().peak_bytes == pytest.approx(expected[1])


def assert_floors_hold(recipe, pins):
    search = search_for(recipe, pins)
    # Only the first has layouts that do not fit, and only the second partial recomputation.
    for table in (search.costed_sample(10**9)[0], search.fastest(10**9, 0)):
        shard = Shard(search.job, table)
        assert (time_floor_seconds(shard, search.constants) <= table.seconds).all()
        assert (memory_floor_bytes(shard) <= table.peak_bytes).all()


def assert_single_estimates_agree(recipe, pins, count):
    search = search_for(recipe, pins)
    table = search.fastest(10**6, 0)
    for row in np.random.default_rng(0).choice(len(table), count):
        alone = estimate_of(recipe_of(search, table, row))
        assert alone.step_seconds == pytest.approx(table.seconds[row])
        assert alone.peak_memory_gib * 2**30 == pytest.approx(table.peak_bytes[row])


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "pins"), JOBS)
def test_the_bounds_change_nothing(recipe, pins, monkeypatch):
    assert_bounded_equals_exhaustive(recipe, pins, monkeypatch)


@pytest.mark.parametrize(("recipe", "pins"), JOBS)
def test_no_layout_is_below_its_floors(recipe, pins):
    assert_floors_hold(recipe, pins)


@pytest.mark.parametrize(("recipe", "pins"), JOBS)
def test_the_search_and_a_single_estimate_agree(recipe, pins):
    assert_single_estimates_agree(recipe, pins, 40)


@pytest.mark.parametrize("seed", range(8))
def test_the_bounds_hold_for_mixed_stacks(seed, monkeypatch):
    draw = random.Random(seed)
    order = [0, 1, 2, *draw.choices(range(3), k=draw.randint(5, 11))]
    order = tuple(sorted(order, reverse=seed < 2) if seed < 4 else draw.sample(order, len(order)))
    gpu, seq = draw.choice([("a100-40gb", 8192), ("v100-32gb", 4096), ("h100", 32768)])
    recipe = recipe_for("mixtral_8x7b", 8, gpu, model={"layers": len(order)}, seq=seq, gbs=16)
    pins = {"cp": 1, "zero": [1, 3], "mbs": [1, 2]}
    with mixed_layers(order):
        assert_floors_hold(recipe, pins)
        assert_single_estimates_agree(recipe, pins, 10)
        assert_bounded_equals_exhaustive(recipe, pins, monkeypatch)


@pytest.mark.parametrize(("recipe", "pins"), JOBS)
def test_candidates_are_distinct_fit_and_follow_the_winner_by_speed(recipe, pins):
    candidates = plan(recipe, top=50, **pins).candidates
    assert len({candidate.name for candidate in candidates}) == len(candidates)
    assert max(c.peak_memory_gib for c in candidates) <= recipe.cluster.gpu.memory_gib
    winner, *rest = (round(candidate.step_seconds, 7) for candidate in candidates)
    assert rest == sorted(rest)
    assert winner <= rest[0] * (1 + SAFETY_PRICE) * (1 + SIMPLICITY_PRICE)
    assert plan(recipe, top=1, **pins).best.name == candidates[0].name


def test_as_few_layers_are_recomputed_as_will_fit():
    base, pins = recipe_for("llama3_8b", 8), {"tp": 1, "pp": 1, "cp": 1, "mbs": 1, "zero": 1}
    roomy, tight = (x for x in plan(base, **pins).candidates if x.layout.recompute_layers)
    assert tight.tight and not roomy.tight
    assert plan(base, recompute_layers=roomy.layout.recompute_layers - 1, **pins).best.tight
    layers = tight.layout.recompute_layers
    assert 1 < layers < roomy.layout.recompute_layers < 32
    with pytest.raises(NoPlanError, match="GiB short"):
        plan(base, recompute_layers=layers - 1, **pins)


def test_fsdp_is_searched_only_when_asked_for():
    base = recipe_for("llama32_1b", 4, gbs=8)
    assert {c.layout.zero for c in plan(base, top=10**4, cp=1, pp=1).candidates} == {0, 1}
    assert {c.layout.zero for c in plan(base, top=10**4, cp=1, zero=[2, 3]).candidates} == {2, 3}


@pytest.mark.parametrize(
    "recipe",
    [
        recipe_for("gpt3_175b", 96),
        recipe_for("llama3_70b", 256),
        recipe_for("llama3_8b", 64, seq=131072, gbs=32),
        recipe_for("llama3_8b", 8, "h200"),
        recipe_for("llama3_8b", 32, "rtx4090"),
    ],
)
def test_plans_use_exactly_the_cluster_and_fit_it(recipe):
    for candidate in plan(recipe).candidates:
        layout = candidate.layout
        assert layout.tp * layout.pp * layout.cp * layout.dp == recipe.cluster.gpus
        assert candidate.peak_memory_gib <= recipe.cluster.gpu.memory_gib
        assert 0 < candidate.mfu < 0.75
        assert modify_cfg(candidate.recipe) == candidate.recipe


def test_plan_names_an_unknown_axis():
    with pytest.raises(InputError, match="Did you mean mbs"):
        plan(recipe_for("bert_110m", 8), mbss=2)
