"""Our trainer follows WSD and a growing batch, across a resume and into a branch."""

import json
import statistics
from dataclasses import replace

import pytest

from configurator import modify_cfg
from configurator.errors import InputError
from configurator.fields import patched
from configurator.train.session import Options, session_of
from tests.support.jobs import cpu_recipe
from tests.support.many_runs import Runs, figures
from tests.support.schedules import expected_steps, flat, idle_optimizer, random_trainings

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("schedules")]

SEQ = 16
GROWING = {
    "seq": SEQ,
    "gbs": 12,
    "batch_schedule": [[0, 4], [11 * SEQ, 8], [36 * SEQ, 12]],  # 3 steps, 3 steps, and the rest
    "tokens": 108 * SEQ,  # 12 steps
    "schedule": {"decay": "wsd", "warmup_steps": 4, "decay_steps": 3},
    "checkpoints": {"every_steps": 1},
    "validation": {"every_steps": 5, "batches": 1},
}


def changed(recipe, **fields):
    return replace(recipe, training=patched(recipe.training, fields, "training"))


def job(**layout):
    base = cpu_recipe("llama_tiny", 2, {"dropout": 0.1 * (not layout)}, GROWING)
    return modify_cfg(base, **{"mbs": 2, "zero": 1, **layout})


TRUNK = job()


def saved(runs, step, name="trunk"):
    return runs.folder / name / f"checkpoints/step-{step:07}"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("schedules"), "with_loader_workers")
    quiet = "checkpoints.every_steps=100"
    runs.add("trunk", TRUNK)
    runs.add("resumed", TRUNK, f"resume={saved(runs, 2)}", "steps=10", quiet)
    runs.add("resumed", TRUNK, quiet)
    shorter = f"tokens={60 * SEQ / 1000}k", "schedule.decay_steps=3", quiet
    runs.add("shorter", TRUNK, *shorter)
    runs.add("by-resume", TRUNK, *shorter, f"resume={saved(runs, 5)}")
    for stop in (["steps=6"], []):
        runs.add("branch", TRUNK, f"branch={saved(runs, 5)}", quiet, *stop)
    # At a rate of almost 0, a step's loss tells which samples it had.
    frozen = changed(job(pp=2, vpp=2), lr=1e-12, checkpoints={"save": False})
    runs.add("frozen", frozen, "steps=8")
    runs.add("in-fours", changed(frozen, gbs=4, batch_schedule=[]), "steps=15")
    runs.start()
    return runs


def test_each_step_has_the_batch_and_the_rate_of_the_recipe(runs):
    steps = [[x["gbs"], x["lr"]] for x in runs.metrics("trunk")]
    assert [gbs for gbs, _ in steps] == [4] * 3 + [8] * 3 + [12] * 6
    assert flat(steps) == pytest.approx(flat(expected_steps(TRUNK.training)))
    assert json.loads((saved(runs, 12) / "checkpoint.json").read_text())["samples"] == 108


def test_no_sample_is_skipped_or_repeated(runs):
    fours = iter([x["loss"] for x in runs.metrics("in-fours")])
    steps = runs.metrics("frozen")
    expected = [statistics.fmean(next(fours) for _ in range(x["gbs"] // 4)) for x in steps]
    assert [x["loss"] for x in steps] == pytest.approx(expected, abs=2e-6)
    assert statistics.stdev(expected) > 1e-3 and next(fours, None) is None


def test_a_resume_changes_nothing(runs):
    assert figures(runs.metrics("resumed")) == figures(runs.metrics("trunk")[2:])


@pytest.mark.parametrize("name", ["branch", "by-resume"])
def test_a_branch_equals_the_shorter_run_and_leaves_its_trunk(runs, name):
    assert [x["step"] for x in runs.metrics(name)] == [6, 7, 8]
    assert figures(runs.metrics(name)) == figures(runs.metrics("shorter")[5:])
    assert runs.metrics(name)[-1]["lr"] < runs.metrics("trunk")[7]["lr"]
    assert len(list(saved(runs, 1).parent.iterdir())) == 12


@pytest.mark.parametrize(
    ("fields", "out", "resume", "message"),
    [
        ({"branch": 10}, "new", None, "stable from step 4 to 9"),
        ({"branch": 6, "lr": 1e-5}, "new", None, "keep its trunk's lr"),
        ({"branch": 6}, "trunk", None, "holds a run with another branch"),
        ({"branch": 6}, "branch", None, "holds a run with another branch"),
        ({"tokens": 200 * SEQ}, "trunk", None, "not at the peak rate"),
        ({"tokens": 72 * SEQ}, "new", 8, r"set tokens=1\.536k schedule.decay_steps=3"),
        ({"mode": "finetune"}, "trunk", None, "holds a run with another mode"),
        ({"optimizer": {"name": "muon"}}, "trunk", None, "load_optimizer=false"),
        ({"optimizer": {"name": "muon"}}, "new", 5, "load_optimizer=false"),
    ],
)
def test_a_start_that_would_not_go_on_smoothly_is_refused(runs, fields, out, resume, message):
    if "branch" in fields:
        fields = {**fields, "branch": str(saved(runs, fields["branch"]))}
    options = Options(out=runs.folder / out, resume=resume and str(saved(runs, resume)))
    with pytest.raises(InputError, match=message):
        session_of(changed(TRUNK, **fields), options)


def test_overwrite_never_lets_a_branch_replace_its_trunk(runs):
    options = Options(out=runs.folder / "trunk", overwrite=True)
    with pytest.raises(InputError, match="would save into its trunk"):
        session_of(changed(TRUNK, branch=str(saved(runs, 6))), options)


def test_a_stable_run_can_be_made_longer(runs):
    options = Options(out=runs.folder / "new", resume=str(saved(runs, 9)))
    assert session_of(changed(TRUNK, tokens=200 * SEQ), options).start.samples == 72
    earlier = changed(TRUNK, tokens=200 * SEQ, branch=str(saved(runs, 6)))
    assert session_of(earlier, Options(out=runs.folder / "new")).start.samples == 36


def test_the_scheduler_follows_any_recipe_from_any_step():
    from configurator.train.schedule import scheduler_for, training_batches

    for fields in (*random_trainings(60, 3), *random_trainings(20, 4, grows=False)):
        recipe = changed(cpu_recipe("llama_tiny", 1, {}, {}), **fields)
        training, expected = recipe.training, expected_steps(recipe.training)
        done = len(expected) // 3
        scheduler, steps = scheduler_for(recipe, idle_optimizer(), done), []
        for batch in training_batches(training, done, 0, training.steps - done):
            assert batch.start == sum(gbs for gbs, _ in steps)
            steps.append([len(batch), scheduler.get_lr({})])
            scheduler.step(1)
        assert flat(steps) == pytest.approx(flat(expected[done:]), rel=1e-9)
