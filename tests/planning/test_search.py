import random
from dataclasses import replace

import numpy as np
import pytest

from configurator import InputError, NoPlanError, modify_cfg, plan
from configurator.cost.calibration import shipped_calibration
from configurator.layouts.columns import AXES
from configurator.layouts.pins import read_pins
from configurator.layouts.space import FEATURE_AXES, SAVING_AXES
from configurator.planning import shown_layouts
from configurator.planning.frontier import Frontier, Stage
from configurator.planning.ranking import MOST_CHOICES, ranked, recipe_of
from configurator.planning.search import Search
from configurator.planning.shown_layouts import by_speed
from configurator.recipes.schema import Layout
from tests.support.jobs import estimate_of, recipe_for
from tests.support.mixed_stacks import mixed_layers

PLAIN = {"activation_offload": "none", "offload": "none"}
PLAIN |= {"cuda_graphs": False, "loss": "plain"}


def newest(preset, gpus, gpu="h100", **changes):
    recipe = recipe_for(preset, gpus, gpu, **changes)
    return replace(recipe, launch=replace(recipe.launch, megatron="0.21"))


LIBRARIES = {"libraries": ("deepep", "hybridep")}
# Each is short of memory, and small enough to cost every layout with every feature.
JOBS = [
    (recipe_for("llama3_70b", 32, model={"layers": 24}, seq=32768, gbs=8), {}),
    (recipe_for("gpt3_20b", 12, "a100-40gb", model={"layers": 20}, gbs=24), {"zero": [0, 1, 2, 3]}),
    (
        newest(
            "mixtral_8x7b",
            16,
            cluster=LIBRARIES,
            model={"layers": 6},
            seq=32768,
            gbs=8,
            precision="fp8",
        ),
        {"cp": 1, "mbs": [1, 2]},
    ),
    (recipe_for("t5_11b", 16, "v100-32gb", gbs=64), {"zero": [1, 3]}),
    (recipe_for("gemma2_9b", 8, "a100-40gb", gbs=16), {"cp": 1, "loss": ["native", "te"]}),
    (recipe_for("bert_340m", 12, "rtx4090", gbs=96), {}),
    (
        newest("ernie45_21b_a3b", 12, model={"layers": 12}, seq=16384, gbs=16),
        {"cp": 2, "recompute_modules": ["mlp"]},
    ),
    (newest("qwen3_30b_a3b", 8, "b200", model={"layers": 4}, seq=256, gbs=8), {"etp": [1, 4]}),
]


def search_for(recipe, pins):
    return Search(recipe, read_pins(pins), shipped_calibration().constants)


def rows_of(search, table):
    return [(table.values(row), search.splits[table.split[row]]) for row in range(len(table))]


def assert_bounded_equals_exhaustive(recipe, pins):
    everything = search_for(recipe, pins)
    fitting = everything.every_fitting()
    expected = by_speed(everything.choices.best_of_each(everything.choices.labelled(fitting)))
    winner = rows_of(everything, expected)[shown_layouts.winner(expected)]
    for count in (1, 8):
        search = search_for(recipe, pins)
        # Small batches, so that each stage runs many times under a limit that keeps falling.
        stages = [Stage(stage.refine, 4) for stage in search._refining.stages(())]
        found = Frontier(search._refining.first, stages, search.choices).leaders(count)
        assert rows_of(search, found)[:count] == rows_of(everything, expected)[:count]
        assert rows_of(search, found)[shown_layouts.winner(found)] == winner
        assert count > 1 or search.considered < len(everything.space.sample(10**9)[0]) / 2
    assert search.fastest(1).seconds[0] == pytest.approx(fitting.seconds.min())
    assert search.lightest().peak_bytes[0] == pytest.approx(fitting.peak_bytes.min())
    assert_floors_hold(everything, fitting)


def assert_floors_hold(search, fitting):
    """At each stage, no layout that fits is faster than the row that it comes of."""
    # Counts of layers are narrowed down last.
    rows, axes = (
        search._refining.first,
        {*AXES, "split"} - {"recompute_layers", "recompute_modules"},
    )
    whole = fitting.select(
        np.isin(fitting.activation_offload, search.space.values["activation_offload"])
    )
    for stage in search._refining.stages(AXES):
        own = shown_layouts.Choices(sorted(axes & rows.columns.keys())).labelled
        if "recompute" in rows.columns and "split" in rows.columns:  # plain ones are done by now
            whole = whole.select(np.any([whole.columns[axis] for axis in SAVING_AXES], axis=0))
        partial, whole = own(rows), own(whole)
        order = np.argsort(partial.choice)
        place = order[np.searchsorted(partial.choice[order], whole.choice) % len(order)]
        assert (partial.choice[place] == whole.choice).all(), "a layout that fits was dropped"
        assert (partial.lower_bound[place] <= whole.seconds * (1 + 1e-9)).all()
        if "headroom_lower_bound" in partial.columns:
            with_headroom = partial.headroom_lower_bound[place]
            assert (whole.tight | (with_headroom <= whole.seconds * (1 + 1e-9))).all()
        rows = stage.refine(rows).partial


def assert_single_estimates_agree(recipe, pins, count):
    search = search_for(recipe, pins)
    table = search.fastest(2000)
    for row in np.random.default_rng(0).choice(len(table), count):
        candidate = recipe_of(search, table, row)
        alone = estimate_of(candidate)
        assert alone.step_seconds == pytest.approx(table.seconds[row])
        assert alone.peak_memory_gib * 2**30 == pytest.approx(table.peak_bytes[row])
        assert alone.tight == table.tight[row]


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "pins"), JOBS)
def test_the_bounds_change_nothing(recipe, pins):
    assert_bounded_equals_exhaustive(recipe, pins)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "pins"), JOBS)
def test_the_search_and_a_single_estimate_agree(recipe, pins):
    assert_single_estimates_agree(recipe, pins, 12)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_the_bounds_hold_for_mixed_stacks(seed):
    draw = random.Random(seed)
    order = [0, 1, 2, *draw.choices(range(3), k=draw.randint(5, 11))]
    order = tuple(sorted(order, reverse=seed < 2) if seed < 4 else draw.sample(order, len(order)))
    gpu, seq = draw.choice([("a100-40gb", 8192), ("v100-32gb", 4096), ("h100", 32768)])
    recipe = recipe_for("mixtral_8x7b", 8, gpu, model={"layers": len(order)}, seq=seq, gbs=16)
    pins = {"cp": 1, "zero": [1, 3], "mbs": [1, 2], "etp": 1}
    with mixed_layers(order):
        assert_single_estimates_agree(recipe, pins, 10)
        assert_bounded_equals_exhaustive(recipe, pins)


@pytest.mark.slow
@pytest.mark.parametrize("top", [12, 150])
@pytest.mark.parametrize(("recipe", "pins"), JOBS[:4])
def test_candidates_are_distinct_fit_and_follow_the_winner_by_speed(recipe, pins, top):
    candidates = plan(recipe, top=top, **pins).candidates
    assert len({candidate.name for candidate in candidates}) == len(candidates)
    assert max(c.peak_memory_gib for c in candidates) <= recipe.cluster.gpu.memory_gib
    winner, *rest = (round(candidate.step_seconds, 7) for candidate in candidates)
    assert rest == sorted(rest)
    if top <= MOST_CHOICES:
        assert winner <= rest[0] * (1 + shown_layouts.SAFETY_PRICE) * (
            1 + shown_layouts.SIMPLICITY_PRICE
        )
    assert plan(recipe, top=1, **pins).best.name == candidates[0].name


def parallelism(candidate):
    return tuple(getattr(candidate.layout, axis) for axis in shown_layouts.PARALLEL_AXES)


def test_ten_rows_are_ten_choices_and_a_long_list_has_their_variants():
    base = recipe_for("llama3_70b", 256)
    rows = plan(base).candidates
    assert len(set(map(parallelism, rows))) == 10
    assert plan(base, top=4).candidates == rows[:4]
    listed = plan(base, top=101).candidates
    assert len(listed) == 101 and len(set(map(parallelism, listed))) < 50


def test_micro_batches_are_choices_where_there_are_few_others():
    rows = plan(recipe_for("llama32_1b", 1, gbs=8, seq=1024)).candidates
    assert sorted(x.layout.mbs for x in rows) == [1, 2, 4, 8]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis", "values"),
    [
        ("vpp", [1, 2, 5]),
        ("tp", [4, 8, 32]),  # the last is far behind
        ("recompute", ["none", "selective", "full"]),
        ("recompute_modules", [("mlp",), ("core_attn", "mlp")]),
        ("activation_offload", [None, ("core_attn",)]),
        ("offload", ["none", "optimizer"]),
        ("cuda_graphs", [False, True]),
        ("loss", ["plain", "native", "te"]),
    ],
)
def test_a_pinned_list_shows_each_of_its_values(axis, values):
    rows = plan(recipe_for("llama3_70b", 256), top=5, **{axis: values}).candidates
    assert len(rows) == 5 and {getattr(x.layout, axis) for x in rows} == set(values)


def test_a_pinned_detail_holds_beside_other_modes():
    base, pins = recipe_for("llama3_8b", 8), {"tp": 4, "pp": 1, "cp": 1, "mbs": 1, "top": 1000}
    rows = plan(base, recompute=["none", "selective"], recompute_modules=["mlp"], **pins).candidates
    found = {(x.layout.recompute, x.layout.recompute_modules) for x in rows}
    assert found == {("none", None), ("selective", ("mlp",))}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama3_8b", "qwen3_30b_a3b"])
def test_each_feature_of_a_row_gains_a_percent_or_makes_it_fit(name):
    rows = plan(newest(name, 32, "b200", cluster=LIBRARIES, seq=1024, gbs=64)).candidates
    used = [(x, axis) for x in rows for axis in ("dispatcher", "ep_overlap", "cuda_graphs", "loss")]
    used = [(x, axis) for x, axis in used if getattr(x.layout, axis) != getattr(Layout, axis)]
    assert used
    for row, axis in used:
        without = estimate_of(row.recipe, **{axis: getattr(Layout, axis)})
        assert without.tight or without.step_seconds >= 1.01 * row.step_seconds


def test_auto_takes_only_the_libraries_that_the_cluster_has():
    def dispatchers(**cluster):
        base = newest("qwen3_30b_a3b", 16, cluster=cluster)
        return {x.layout.dispatcher for x in plan(base, top=200, ep=16, pp=1, mbs=1).candidates}

    assert dispatchers() == {"alltoall"}
    assert dispatchers(libraries=("deepep",)) - {"alltoall"} == {"deepep"}


def test_a_cpu_gets_no_feature_unasked():
    base = recipe_for("mixtral_8x7b", 4, "cpu", {"gpus_per_node": 4}, engine="megatron-core")
    values = search_for(base, {}).space.values
    assert all(list(values[axis]) == [0] for axis in (*FEATURE_AXES, "offload"))


def test_offloading_is_for_what_fits_no_faster_without():
    roomy = plan(recipe_for("llama32_1b", 8), top=1000, cp=1, pp=1, mbs=1).candidates
    assert not any(x.layout.offload != "none" or x.layout.activation_offload for x in roomy)
    base = recipe_for("llama3_8b", 1, gbs=8, seq=2048)
    assert plan(base).best.layout.offload == "optimizer"
    with pytest.raises(NoPlanError, match="GiB short"):
        plan(base, offload="none")


def test_a_bound_on_the_step_time_changes_no_winner():
    recipe, pins = JOBS[2]
    calibration, best = shipped_calibration(), plan(recipe, **pins).best
    search = search_for(best.recipe, pins)
    assert ranked(search, 1, calibration, best.step_seconds * 0.999) is None
    assert ranked(search, 1, calibration, best.step_seconds * 1.001).best.name == best.name


def test_as_few_layers_are_recomputed_as_will_fit():
    base = recipe_for("llama3_8b", 8)
    pins = {"tp": 1, "pp": 1, "cp": 1, "mbs": 1, "zero": 1, **PLAIN}
    partial = [x for x in plan(base, top=1000, **pins).candidates if x.layout.recompute_layers]
    tight, roomy = sorted(partial, key=lambda x: x.layout.recompute_layers)
    assert tight.tight and not roomy.tight
    assert plan(base, recompute_layers=roomy.layout.recompute_layers - 1, **pins).best.tight
    layers = tight.layout.recompute_layers
    assert 1 < layers < roomy.layout.recompute_layers < 32
    with pytest.raises(NoPlanError, match="GiB short"):
        plan(base, recompute_layers=layers - 1, **pins)


def test_fsdp_is_searched_where_the_engine_has_it():
    def stages(engine, **pins):
        base = recipe_for("llama32_1b", 4, gbs=8, engine=engine)
        return {c.layout.zero for c in plan(base, top=10**4, cp=1, pp=1, mbs=1, **pins).candidates}

    assert stages("megatron-core") == {0, 1}
    assert stages("megatron-lm") == {0, 1, 3}
    assert stages("megatron-lm", zero=[2, 3]) == {2, 3}


@pytest.mark.slow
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
