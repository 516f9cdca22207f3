"""Scripts with WSD, a batch schedule, a branch or Muon read back as the recipe that they mean."""

from dataclasses import replace
from pathlib import Path

import pytest

from configurator.fields import patched
from configurator.files.recipe_file import read_recipe
from configurator.review.extra_args import _import_with
from tests.support.launch_scripts import GPT, imported, write_script
from tests.support.real_megatron.jobs import job, on
from tests.support.schedules import expected_steps, flat, random_trainings

WSD = "--lr-decay-style WSD"
GROWING = GPT.replace("--global-batch-size 256", "--step-batch-size-schedule '0:32 2M:128'")
IN_SAMPLES = GROWING.replace("--train-iters 5000", "--train-samples 64000")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("grows", [False, True])
def test_our_own_flags_read_back_as_the_same_steps(grows):
    base = on("0.18", job("llama_tiny", 4))
    for fields in random_trainings(25, seed=7, grows=grows):
        recipe = replace(base, training=patched(base.training, fields, "training"))
        read = _import_with(recipe, ())
        own, theirs = recipe.training, read.recipe.training
        assert (read.problems, read.recipe.launch.extra_args) == ([], ())
        assert (theirs.branch, theirs.batch_schedule) == (own.branch, own.batch_schedule)
        assert flat(expected_steps(theirs)) == pytest.approx(flat(expected_steps(own)))


@pytest.mark.parametrize(
    ("flags", "decay_steps", "shape", "passed"),
    [
        (f"{GPT} {WSD} --lr-wsd-decay-iters 700", 700, "exponential", ""),
        (f"{GPT} {WSD} --lr-wsd-decay-iters 70 --lr-wsd-decay-style cosine", 70, "cosine", ""),
        (
            f"{GPT} {WSD} --lr-wsd-decay-iters 9000",
            None,
            "exponential",
            "--lr-wsd-decay-iters 9000",
        ),
        (
            f"{GPT} {WSD} --lr-wsd-decay-iters 700 --lr-decay-iters 4000",
            *(700, "exponential", "--lr-decay-iters 4000"),
        ),
        (f"{IN_SAMPLES} {WSD} --lr-wsd-decay-samples 6400", 50, "exponential", ""),
    ],
)
def test_a_script_keeps_its_own_decay(flags, decay_steps, shape, passed):
    read = imported(write_script(flags))
    schedule = read.recipe.training.schedule
    assert (schedule.decay, schedule.decay_steps, schedule.decay_shape) == (
        "wsd",
        decay_steps,
        shape,
    )
    assert (read.problems, " ".join(read.recipe.launch.extra_args)) == ([], passed)


def test_a_script_keeps_its_batch_schedule_unless_a_key_replaces_it():
    script = write_script(IN_SAMPLES)
    assert imported(script).recipe.training.phases == ((32, 31), (128, 493))
    fixed = imported(script, "gbs=64")
    assert fixed.recipe.training.phases == ((64, 1000),)
    assert any("Left out: --step-batch" in note for note in fixed.recipe_notes)
    other = imported(script, "batch_schedule=[[0,64],[1M,256]]").recipe
    assert (other.training.batches, other.launch.extra_args) == ((64, 256), ())


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (f"{GPT} {WSD}", "WSD needs --lr-wsd-decay-iters"),
        (IN_SAMPLES.replace("0:32", "0:256"), "may only grow"),
        (f"{GPT} --optimizer muon --overlap-grad-reduce", "muon cannot go with"),
    ],
)
def test_what_megatron_would_stop_at_is_a_problem(flags, problem):
    assert problem in " ".join(imported(write_script(flags)).problems)


def test_iterations_beside_a_batch_schedule_are_warned_of_where_megatron_miscounts_them():
    script = write_script(GROWING)
    assert "Use --train-samples" in " ".join(imported(script).warnings)
    assert not imported(script, "megatron=0.21").warnings


def test_a_script_keeps_the_values_of_its_muon():
    read = imported(write_script(f"{GPT} --optimizer dist_muon --muon-num-ns-steps 6"))
    recipe, passed = read.recipe, " ".join(read.recipe.launch.extra_args)
    assert (recipe.training.optimizer.name, recipe.layout.zero, read.problems) == ("muon", 1, [])
    for kept in ("momentum 0.9", "extra-scale-factor 1.0", "tp-mode blockwise", "num-ns-steps 6"):
        assert f"--muon-{kept}" in passed
    assert "--optimizer" not in passed and "nesterov" in " ".join(read.recipe_notes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        "schedule.decay=wsd schedule.decay_steps=400 batch_schedule=[[0,64],[2B,512]]",
        "schedule.decay=wsd schedule.decay_steps=400 branch=trunk/iter_0003000",
        "optimizer.name=muon",
        "optimizer.name=muon megatron=0.21",
        "init=weights",
    ],
)
def test_a_launch_file_exports_as_its_recipe_when_only_its_flags_are_read(configure, keys):
    common = "model=llama3_8b gpus=16 top=1 data=web tokens=20B gbs=512 engine=megatron-lm"
    assert configure(f"{common} {keys} out=job").code == 0
    result = configure("export recipe=job/launch.sh seed=7 out=again")  # a key forces that
    assert result.code == 0, result.err
    recipe, again = read_recipe(Path("job")), read_recipe(Path("again"))
    assert (again.layout, again.launch.extra_args) == (recipe.layout, ())
    for name in ("phases", "schedule", "optimizer", "branch", "init"):
        assert getattr(again.training, name) == getattr(recipe.training, name)
