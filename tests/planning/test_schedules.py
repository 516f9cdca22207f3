"""Planning for WSD, a branch and a batch that grows, as typed on the command line."""

import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from configurator import why_illegal
from configurator.cli.values import read_count
from configurator.cost.calibration import shipped_calibration
from configurator.fields import patched
from configurator.files.recipe_file import read_recipe
from configurator.planning.ranking import candidate_of, recipe_of
from configurator.planning.resuming import resumption
from configurator.planning.search import Search
from configurator.recipes.batch_schedule import tokens_text
from configurator.tune.history import job_digest
from configurator.tune.records import Metric
from configurator.tune.trial_folder import shortened
from tests.support.jobs import recipe_for

TINY = "model=llama_tiny gpu=cpu gpus=2 top=1"
LLAMA = "model=llama3_8b gpus=16 top=1 data=web tokens=20B"
GROWS = "batch_schedule=[[0,64],[2B,128],[8B,512]]"
SCHEDULE = ((0, 64), (2 * 10**9, 128), (8 * 10**9, 512))


def planned(configure, keys, out="job"):
    result = configure(f"{keys} out={out}")
    assert result.code == 0, result.err
    return read_recipe(Path(out))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("batch_schedule=[[0,4],[1.5B,8]]", ((0, 4), (1_500_000_000, 8))),
        ("batch_schedule=[[0,4],[2e6,8]] gbs=8", ((0, 4), (2_000_000, 8))),
        ("batch_schedule=[[0,4],[2M,8]] gbs=4", ((0, 4), (2_000_000, 8))),
        ("batch_schedule=[[2M,8]] gbs=4", ((0, 4), (2_000_000, 8))),
        ("batch_schedule=[[0,4],[640,8]] tokens=9k", ((0, 4), (640, 8))),
        ("batch_schedule=[[0,4],[100,8]] tokens=300", ((0, 4), (100 * 10**9, 8))),
        ("batch_schedule='0:4,2K:8'", ((0, 4), (2000, 8))),
        ("batch_schedule=null gbs=8", ()),
    ],
)
def test_a_schedule_is_read_as_people_write_it(configure, keys, expected):
    training = planned(configure, f"{TINY} {keys}").training
    assert (training.batch_schedule, training.gbs) == (expected, 8)


@given(
    st.one_of(
        st.integers(1, 10**6), st.integers(1, 10**15), st.integers(1, 999).map(int(1e8).__mul__)
    )
)
def test_a_suggested_count_reads_back_exactly(tokens):
    assert read_count("tokens", tokens_text(tokens)) == tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("batch_schedule=[0,4]", "must be a list of [tokens,gbs]"),
        ("batch_schedule=[[0,4.5]]", "must be a list of [tokens,gbs]"),
        ("batch_schedule=[[0,4],[soon,8]]", "batch_schedule=soon must be a number"),
        ("batch_schedule=[[1M,8]]", "must start at 0 tokens"),
        ("batch_schedule=[[0,4],[10,8]]", "Billions are written as in 10B"),
        ("batch_schedule=[[0,8],[1M,4]]", "may only grow"),
        ("batch_schedule=[[0,4],[1M,8]] gbs=16", "must be the last batch"),
        ("batch_schedule=[[0,4],[1M,8]] engine=megatron-lm megatron=0.17", "needs megatron=0.18"),
        ("batch_schedule=[[0,4],[1M,8]] engine=deepspeed", "batch_schedule"),
        ("schedule.decay_steps=5", "is for schedule.decay=wsd"),
        ("schedule.decay=wsd schedule.decay_steps=30 tokens=10k", "must fit into the run's"),
        ("schedule.decay=wsd branch=run/checkpoints", "must name the checkpoint of one step"),
        ("branch=run/checkpoints/step-0000050", "held its peak rate"),
        ("schedule.decay=wsd branch=run/step-0000050 checkpoints=run", "mix with its trunk"),
        ("schedule.decay=wsd branch=run/step-0000050 tokens=10k", "the end of its trunk"),
    ],
)
def test_what_could_not_run_is_refused(configure, keys, message):
    result = configure(f"{TINY} {keys}")
    assert result.code and message in result.err


@pytest.mark.slow
def test_a_schedule_works_in_an_experiment_a_sweep_and_a_stored_request(configure):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/grow.yaml").write_text(
        "# @package _global_\nbatch_schedule:\n  - [0, 4]\n  - [2M, 8]\nschedule: {decay: wsd}\n"
    )
    recipe = planned(configure, f"--config-dir conf +experiment=grow {TINY}")
    assert recipe.training.batch_schedule == ((0, 4), (2_000_000, 8))
    typed = planned(configure, f"{TINY} schedule.decay=wsd gbs=4 batch_schedule=[[2M,8]]", "typed")
    assert typed == recipe
    assert configure("check job typed").code == 0
    before = Path("typed/recipe.yaml").read_text()
    assert configure("update typed").code == 0 and Path("typed/recipe.yaml").read_text() == before
    assert (
        configure(f"-m {TINY} out=all batch_schedule=null,[[0,4],[2M,8]],[[0,2],[1M,4]]").code == 0
    )
    swept = {read_recipe(x).training.batches for x in Path("all").glob("*/recipe.yaml")}
    assert swept == {(8,), (4, 8), (2, 4)}


def test_the_layout_suits_every_batch():
    recipe = recipe_for("llama3_8b", 16, gbs=96, batch_schedule=((0, 40), (10**9, 96)))
    plain = replace(recipe, training=replace(recipe.training, batch_schedule=()))
    for layout in ({"tp": 1}, {"tp": 4, "mbs": 3}, {"tp": 1, "pp": 4, "vpp": 2}):
        assert not why_illegal(plain, **layout)
        assert "each batch of batch_schedule (40, 96)" in str(why_illegal(recipe, **layout))
    assert not why_illegal(plain, tp=2, cuda_graphs=True)
    assert "batch_schedule" in str(why_illegal(recipe, tp=2, cuda_graphs=True))


@pytest.mark.slow
def test_the_suggested_schedules_give_a_plan(configure):
    keys = f"{LLAMA} tp=1 pp=2 cp=1"
    lines = configure(f"{keys} batch_schedule=[[0,20],[2B,64]]").err.splitlines()
    fixes = [shlex.split(line)[0] for line in lines if line.startswith("  batch_schedule=")]
    assert fixes == ["batch_schedule=[[0,24],[2B,64]]", "batch_schedule=[[0,16],[2B,64]]"]
    assert planned(configure, f"{keys} {fixes[0]}").training.batches == (24, 64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "pins"),
    [("llama3_8b", {"zero": (1, 3)}), ("mixtral_8x7b", {"ep_overlap": (False, True), "tp": (1,)})],
)
def test_the_search_ranks_by_the_days_of_the_whole_run(preset, pins):
    growth = {"gbs": 1024, "batch_schedule": ((0, 64), (18 * 10**9, 1024)), "tokens": 20 * 10**9}
    recipe, calibration = recipe_for(preset, 64, **growth), shipped_calibration()
    search = Search(recipe, {"cp": (1,), "recompute": ("none",), **pins}, calibration.constants)
    every = search.every_fitting()
    assert search.fastest(1).seconds.min() == pytest.approx(every.seconds.min())
    for row in np.linspace(0, len(every) - 1, 12, dtype=int):
        own, days = recipe_of(search, every, row), 0
        for gbs, steps in own.training.phases:
            alone = replace(own, training=replace(own.training, batch_schedule=(), gbs=gbs))
            days += steps * candidate_of(alone, calibration).step_seconds / 86400
        assert candidate_of(own, calibration).days == pytest.approx(days)
        # What ep_overlap hides is not quite linear in the micro-batches.
        error = 1e-3 if own.layout.ep_overlap else 1e-9
        assert every.seconds[row] * own.training.steps / 86400 == pytest.approx(days, rel=error)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "step"),
    [("megatron-core", "step-"), ("megatron-lm", "iter_"), ("bridge", "iter_")],
)
def test_one_key_branches_a_decay_that_resumes_from_its_trunk(configure, engine, step):
    trunk = planned(configure, f"{LLAMA} {GROWS} schedule.decay=wsd engine={engine}", "trunk")
    assert trunk.launch.megatron == ("0.18.2" if engine == "megatron-lm" else "0.16.1")
    keys = f"recipe=trunk/recipe.yaml branch=trunk/checkpoints/{step}"
    branch = planned(configure, f"{keys}0004500")
    assert branch.training.phases == ((128, 500),) and branch.training.steps == 5000
    assert resumption(trunk, branch).verdict == "yes"
    other = configure(f"{keys}0004500 tp=8 pp=1").out
    assert ("may not load its trunk" in other) == (engine != "megatron-core")
    assert configure("check job").code == 0
    assert "stable from step 1,239 to 11,159" in configure(f"{keys}0012000").err
    assert "schedule.decay_steps sets" in configure(f"{keys}0004500 tokens=9B").err


def test_by_default_a_branch_is_written_beside_its_trunk(configure):
    assert configure(f"{TINY} schedule.decay=wsd schedule.warmup_steps=2").code == 0
    trunk = Path("generated/llama_tiny-2xcpu")
    assert (
        configure(f"recipe={trunk}/recipe.yaml branch={trunk}/checkpoints/step-0000018").code == 0
    )
    assert read_recipe(Path(f"{trunk}-from-18")).training.steps == 20
    assert read_recipe(trunk).training.branch is None


def test_a_trial_has_one_batch_and_no_branch():
    growth = {"gbs": 512, "batch_schedule": SCHEDULE, "branch": "trunk/iter_0009000"}
    recipe = recipe_for("llama3_8b", 16)
    fields = {**growth, "schedule": {"decay": "wsd", "decay_steps": 900}}
    recipe = replace(recipe, training=patched(recipe.training, fields, "training"))
    trial = shortened(recipe, 12, Path("cache")).training
    assert (trial.phases, trial.branch) == (((512, 12),), None)


WSD = {"schedule": {"decay": "wsd"}}
LORA = {"mode": "lora", "lora_rank": 8}


def test_trials_of_another_mode_or_optimizer_have_another_history():
    base = recipe_for("llama3_8b", 16, engine="bridge")
    others = [{"mode": "sft"}, LORA, {**LORA, "lora_rank": 16}, {"optimizer": {"name": "muon"}}]
    trainings = (patched(base.training, x, "training") for x in ({}, WSD, *others))
    plain, wsd, *rest = (job_digest(replace(base, training=x), Metric()) for x in trainings)
    assert plain == wsd and len({plain, *rest}) == 1 + len(others)


@pytest.mark.parametrize(
    ("engine", "first", "second", "verdict", "reason"),
    [
        ("megatron-core", {}, {"mode": "sft"}, "with_steps", "training.mode"),
        ("megatron-lm", {}, {"mode": "sft"}, "no", "use init="),
        ("bridge", LORA, {**LORA, "lora_rank": 16}, "no", "only the adapters"),
        ("bridge", {"mode": "sft"}, LORA, "no", "only the adapters"),
        ("megatron-core", {}, {"optimizer": {"name": "muon"}}, "with_steps", "load_optimizer"),
        ("megatron-lm", {}, {"optimizer": {"name": "muon"}}, "no", "another optimizer"),
        ("megatron-core", WSD, {**WSD, "tokens": 2 * 10**11}, "with_steps", "up to step 21,458"),
        ("megatron-lm", WSD, {**WSD, "tokens": 2 * 10**11}, "with_steps", "--override-opt"),
        ("megatron-core", {}, WSD, "with_steps", "up to step 2,000"),
        ("megatron-core", {}, {**WSD, "branch": "a/step-0005000"}, "no", "peak rate"),
        ("megatron-core", {}, {"batch_schedule": SCHEDULE}, "yes", ""),
        ("megatron-lm", {}, {"batch_schedule": SCHEDULE}, "with_steps", "number of samples"),
    ],
)
def test_diff_knows_the_new_keys(engine, first, second, verdict, reason):
    base = recipe_for("llama3_8b", 16, engine=engine, tokens=10**11, gbs=512)
    pair = (replace(base, training=patched(base.training, x, "training")) for x in (first, second))
    found = resumption(*pair)
    assert found.verdict == verdict and reason in " ".join(found.reasons)
