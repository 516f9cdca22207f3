"""Megatron-LM's and Bridge's own calculator and scheduler follow the recipe, step by step."""

from dataclasses import replace

import pytest

from configurator.engines import engine_for
from configurator.fields import patched
from configurator.megatron.releases import at_least
from tests.support.real_bridge.client import ask_bridge, request_for
from tests.support.real_megatron import client
from tests.support.real_megatron.jobs import job, on
from tests.support.real_megatron.launches import launched_request
from tests.support.schedules import expected_steps, flat, random_trainings

pytestmark = pytest.mark.slow


def jobs(engine, *, grows):
    base = job("llama_tiny", 4, engine=engine)
    for fields in random_trainings(16, seed=grows, grows=grows):
        yield replace(base, training=patched(base.training, fields, "training"))


def assert_follows(reply, recipe):
    training = recipe.training
    assert flat(reply["steps"]) == pytest.approx(flat(expected_steps(training)), rel=1e-9)
    # A branch has its trunk's length, and so its order of data.
    assert reply["train_iters"] == max(len(reply["steps"]), trunk_of(training).steps)


def trunk_of(training):
    schedule = replace(training.schedule, decay="wsd")
    return replace(training, branch=None, schedule=schedule)


@pytest.mark.parametrize("release", client.releases_at_hand())
def test_megatron_lm_follows_the_recipe(release, tmp_path):
    recipes = [*jobs("megatron-lm", grows=False)][:8]
    if at_least(release, "0.18"):
        recipes += [on("0.18", x) for x in jobs("megatron-lm", grows=True)]
    requests = [launched_request(x, tmp_path, release, until="container") for x in recipes]
    worker = client.WORKER.with_name("schedule_worker.py")
    replies = client.ask_megatron(requests, release, script=worker)
    for recipe, reply in zip(recipes, replies, strict=True):
        assert reply["ok"], reply["error"]
        assert_follows(reply, recipe)


@pytest.fixture(scope="module")
def bridge(tmp_path_factory):
    """Return the recipes and the replies by name. The first requests go without our fixes."""
    folder = tmp_path_factory.mktemp("bridge")
    for name, steps in {"trunk": range(5, 15), "own": [6]}.items():
        for step in steps:
            (folder / name / f"iter_{step:07}").mkdir(parents=True)
        (folder / name / "latest_checkpointed_iteration.txt").write_text(str(step))

    def changed(recipe, **fields):
        return replace(recipe, training=patched(recipe.training, fields, "training"))

    drawn = [
        changed(x, branch=x.training.branch and f"{folder}{x.training.branch}")
        for x in (*jobs("bridge", grows=False), *jobs("bridge", grows=True))
    ]
    fields = {"seq": 64, "gbs": 16, "batch_schedule": [[0, 8], [2048, 16]], "tokens": 16384}
    base = changed(job("llama_tiny", 4, engine="bridge"), **fields, schedule={"warmup_steps": 2})
    branch = {"branch": f"{folder}/trunk/iter_0000005", "checkpoints": {"folder": f"{folder}/own"}}
    requeued = changed(base, **branch, schedule={"decay": "wsd", "decay_steps": 3})
    recipes = {"stock": base, "install": base, "requeued": requeued, **dict(enumerate(drawn))}
    probes = {
        name: "install_in_bridge" if name == "install" else "bridge_steps" for name in recipes
    }
    requests = (
        request_for(x, probe=f"tests.support.schedules:{probes[name]}")
        for name, x in recipes.items()
    )
    return recipes, dict(zip(recipes, ask_bridge(requests), strict=True))


@pytest.mark.xdist_group("bridge-schedules")
def test_bridge_follows_the_recipe_with_the_fixes_that_the_job_carries(bridge):
    recipes, replies = bridge
    for number in (x for x in recipes if isinstance(x, int)):
        training, reply = recipes[number].training, replies[number]
        assert reply["error"] is None, reply["trace"]
        assert_follows(reply["probe"], recipes[number])
        batches = [gbs for gbs, _ in expected_steps(trunk_of(training))]
        assert reply["probe"]["samples"] >= sum(batches)
        files = engine_for(recipes[number]).command(recipes[number]).files
        assert ("megatron_fixes/batch_fixes.py" in files) == training.batch_grows
        assert ("megatron_fixes/branch_fixes.py" in files) == bool(training.branch)
        if training.branch:
            folder, step = reply["probe"]["loads"]
            assert f"{folder}/iter_{step:07}" == training.branch


@pytest.mark.xdist_group("bridge-schedules")
def test_stock_bridge_ignores_its_own_key_for_the_schedule(bridge):
    recipes, replies = bridge
    assert {gbs for gbs, _ in replies["stock"]["probe"]["steps"]} == {16}
    assert replies["stock"]["probe"]["train_iters"] < recipes["stock"].training.steps


@pytest.mark.xdist_group("bridge-schedules")
def test_a_requeued_branch_of_bridge_loads_its_own_checkpoint(bridge):
    recipes, replies = bridge
    own = recipes["requeued"].training.checkpoints.folder
    assert replies["requeued"]["probe"]["loads"] == [own, None]
