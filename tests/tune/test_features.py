"""The tuner on the axes of Megatron's features: names, commands, histories and choices."""

import itertools
import random
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from configurator import modify_cfg
from configurator.cli.arguments import ConfigPlaces, parse_arguments
from configurator.cli.job_settings import read_job
from configurator.cost.calibration import shipped_calibration
from configurator.layouts.space import FEATURE_AXES
from configurator.measurements.runs import cells_of, planned_run, run_of
from configurator.measurements.table import read_table
from configurator.recipes import layout as axes
from configurator.recipes.schema import Kernels, Layout
from configurator.tune.history import History, difference, job_digest
from configurator.tune.layout_names import LAYOUT_NAME, with_named_layout
from configurator.tune.next_trial import Chooser
from configurator.tune.records import OK, Metric, Option, Result
from configurator.tune.template import Template
from configurator.tune.trial_candidates import PLAIN_FEATURES, shortlist
from tests.support.jobs import recipe_for
from tests.tune.test_tune import DATA, JOB, history

EXPERTS = recipe_for("qwen3_30b_a3b", 16, engine="megatron-lm")
PLAIN = modify_cfg(EXPERTS, tp=1, pp=1, ep=8, etp=1, mbs=1)
FEATURES = [
    {"recompute_modules": ("moe",)},
    {"recompute_modules": ("layernorm", "moe_act")},
    {"activation_offload": ("mlp_norm", "expert_fc1")},
    {"activation_offload": 4},
    {"offload": "optimizer", "activation_offload": ("moe_act",)},
    {"dispatcher": "deepep", "ep_overlap": True},
    {"dispatcher": "allgather"},
    {"cuda_graphs": True, "loss": "native"},
]


def option(**features):
    recipe = modify_cfg(PLAIN, **features)
    return Option(recipe.layout.name, recipe)


def test_names_differ_fit_a_folder_and_are_found_whole():
    draw, layouts = random.Random(0), set()

    def some(modules):
        return tuple(x for x in modules if draw.random() < 0.5) or None

    for _ in range(500):
        modules = some(axes.RECOMPUTABLE_MODULES)
        layout = Layout(
            recompute="selective" if modules else draw.choice(axes.RECOMPUTE_MODES),
            recompute_modules=modules,
            offload=draw.choice(axes.OFFLOAD_MODES),
            activation_offload=draw.choice([None, 3, some(axes.OFFLOADABLE_MODULES)]),
            dispatcher=draw.choice(axes.DISPATCHERS),
            ep_overlap=draw.random() < 0.5,
            cuda_graphs=draw.random() < 0.5,
            loss=draw.choice(axes.LOSSES),
        )
        layouts.add(layout)
        assert len(layout.name) < 240
        assert LAYOUT_NAME.search(f"job/02-{layout.name}-again.log")[0] == layout.name
    assert len({x.name for x in layouts}) == len(layouts) > 450


@pytest.mark.parametrize("features", FEATURES, ids=str)
def test_a_name_and_a_historys_row_give_the_layout_back(features, tmp_path):
    tried = option(**features)
    assert with_named_layout(EXPERTS, tried.name).layout == tried.recipe.layout
    stored = History(tmp_path, PLAIN, "job", overwrite=False)
    stored.record(tried, Metric(), Result(OK, 1.0, 1.0))
    [row] = read_table(stored.path).rows
    assert run_of(row).layouts == planned_run("", tried.recipe).layouts


def test_the_allocator_makes_no_other_job_and_number_formats_do():
    fp8 = replace(PLAIN, training=replace(PLAIN.training, precision="fp8"), kernels=Kernels())
    expanding = replace(fp8, kernels=Kernels(expandable_segments=True))
    assert job_digest(expanding, Metric()) == job_digest(fp8, Metric())
    others = {
        "fp8_recipe is tensorwise there": replace(fp8, kernels=Kernels(fp8_recipe="blockwise")),
        "optimizer_state_precision is fp32 there": replace(
            fp8, training=replace(fp8.training, optimizer_state_precision="bf16")
        ),
    }
    released_row = cells_of(fp8) | {"fp8_recipe": None, "optimizer_state_precision": None}
    for words, other in others.items():
        assert job_digest(other, Metric()) != job_digest(fp8, Metric())
        assert words in difference(other, released_row)


@pytest.mark.slow
@pytest.mark.parametrize(("pin", "ranked"), [("", 2), ("mbs=2", 1)])
def test_an_earlier_trial_is_ranked_unless_a_pin_excludes_it(configure, monkeypatch, pin, ranked):
    monkeypatch.setattr("configurator.tune.trial_candidates.SHORTLIST", 8)
    Path("job").mkdir()
    shutil.copy(DATA / "history-format-1.csv", "job/history.csv")
    Path("job/history.csv").write_text(
        Path("job/history.csv").read_text().replace("tp1-pp1-dp8-mbs2", "tp8-pp1-dp1-mbs2")
    )
    result = configure(
        f"tune {JOB} trials=2 {pin} format=json", "command=sh act.sh {tp} {pp} {mbs}"
    )
    assert len(result.json["trials"]) == ranked and len(history()) == 2


@pytest.mark.slow
def test_the_shortlist_has_variants_different_layouts_and_plain_ones():
    request = read_job(parse_arguments(JOB.split()).settings, ConfigPlaces()).request
    layouts = [x.recipe.layout for x in shortlist(request)]
    grids = Counter((x.tp, x.pp, x.cp) for x in layouts)
    best = layouts[0]
    assert len({x.name for x in layouts}) == len(layouts)
    assert grids[best.tp, best.pp, best.cp] > 3 and (8, 1, 1) in grids
    plain = {(x.tp, x.pp, x.cp) for x in layouts if x == replace(x, **PLAIN_FEATURES)}
    assert plain == grids.keys() and any(x.loss == "native" for x in layouts)


def words_of(command, **features):
    return " ".join(Template(command.split()).start(option(**features), Path(), False).words)


def test_a_command_gets_each_feature_in_its_own_words():
    command = "{recompute_modules} {activation_offload} {dispatcher} {cuda_graphs} {loss}"
    assert words_of(command) == "none none alltoall false plain"
    assert words_of(command, recompute="selective").startswith("core_attn,layernorm,moe_act ")
    assert words_of(command, **FEATURES[2]).split()[1] == "mlp_norm,expert_fc1"
    switches = " ".join(f"{{{axis}:{axis}}}" for axis in FEATURE_AXES)
    assert words_of(f"run {switches}") == "run"
    for features in FEATURES:
        assert set(words_of(switches, **features).split()) == features.keys() - {"offload"}


def test_megatrons_flags_tell_every_feature_apart():
    flags = [words_of("{megatron_flags}", **x) for x in ({}, *FEATURES)]
    assert len(set(flags)) == len(flags) and "--cross-entropy" not in flags[0]
    assert "--moe-token-dispatcher-type flex" in flags[6]


@pytest.mark.parametrize("command", ["{tp} {ep}", "{megatron_flags}", "{recipe}"])
def test_a_command_is_given_only_the_features_that_it_names_or_that_are_pinned(command):
    pins = Template([*command.split(), "{cuda_graphs}"]).pins(EXPERTS, {"loss": ("native",)})
    assert pins.pop("loss") == ("native",) and "cuda_graphs" not in pins
    for axis in {*FEATURE_AXES, "offload"} - {"loss", "cuda_graphs"}:
        assert pins[axis] == (getattr(Layout(), axis),)
    assert max(pins["zero"]) == 1


def test_a_feature_that_keeps_crashing_gives_way_to_plain_layouts():
    grid = list(itertools.product(("deepep", "alltoall"), (1, 2), (8, 16), (1, 2)))
    options = [
        option(dispatcher=x, tp=tp, etp=1, ep=ep, mbs=mbs, recompute="full")
        for x, tp, ep, mbs in grid
    ]
    chooser = Chooser([planned_run(x.name, x.recipe) for x in options], shipped_calibration())
    outcomes = {}
    while grid[(index := chooser.next(outcomes).index)][0] == "deepep":
        outcomes[index] = "crash"
    assert 1 <= len(outcomes) <= 2
