"""The trainer across releases of megatron-core: the same numbers, and the same checkpoints."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from configurator import modify_cfg
from configurator.errors import ConfiguratorError
from configurator.huggingface.reading import read_huggingface
from configurator.megatron.releases import NEWEST, OLDEST
from configurator.recipes.schema import MEGATRON_RELEASES, RopeScaling
from configurator.train import machine
from tests.support.jobs import cpu_recipe
from tests.support.many_runs import Runs, figures
from tests.support.tiny_architectures import tiny_job
from tests.train.test_data import write_indexed
from tests.train.test_huggingface import SEQ, transformers_loss, write_random

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("releases")]


def job(preset, ranks=2, precision="fp32", model=(), release=OLDEST, **layout):
    training = {"schedule": {"warmup_steps": 0}, "precision": precision, "gbs": 4, "seq": SEQ}
    base = cpu_recipe(preset, ranks, {"dropout": 0, **dict(model)}, training)
    base = replace(base, launch=replace(base.launch, megatron=release))
    return modify_cfg(base, **{"mbs": 2, "zero": 1, **layout})


BIASED_EXPERTS = {"experts": 4, "top_k": 2}
# The layout on the oldest release, and another for the newest.
JOBS = {
    "llama": (job("llama_tiny", precision="bf16"), job("llama_tiny", precision="bf16", tp=2)),
    "experts": (
        job("gpt3_tiny", model=BIASED_EXPERTS, ep=2),
        job("gpt3_tiny", model=BIASED_EXPERTS, pp=2, vpp=2, zero=0),
    ),
    "deepseek": (tiny_job("deepseek", 2, ep=2, mbs=2), tiny_job("deepseek", 2, pp=2)),
    "bert": (job("bert_tiny", pp=2), job("bert_tiny")),
    "t5": (job("t5_tiny", zero=0), job("t5_tiny", tp=2, recompute="full")),
}


def resume_from(runs, name, step):
    return f"resume={runs.folder / name / f'checkpoints/step-{step:07}'}"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Train on the oldest release; go on from step 2 on the newest, and from 3 on the oldest."""
    runs = Runs(tmp_path_factory.mktemp("releases"), release=OLDEST)
    for name, (first, _) in JOBS.items():
        runs.add(name, first, "steps=5", "checkpoints.every_steps=2")
    runs.start()
    runs.release = NEWEST
    for name, (first, second) in JOBS.items():
        resume = resume_from(runs, name, 2)
        runs.add(f"{name}-same", first, "steps=5", resume)
        runs.add(f"{name}-other", second, "steps=5", resume, "checkpoints.every_steps=3")
    runs.start()
    runs.release = OLDEST
    for name, (first, _) in JOBS.items():
        runs.add(f"{name}-back", first, "steps=5", resume_from(runs, f"{name}-other", 3))
    runs.start()
    return runs


@pytest.mark.parametrize(("run", "saved_step"), [("same", 2), ("other", 2), ("back", 3)])
@pytest.mark.parametrize("name", JOBS)
def test_a_checkpoint_passes_between_the_oldest_and_the_newest(runs, name, run, saved_step):
    # Under tp, bf16 rounds other partial sums.
    tolerance = 5e-3 if JOBS[name][0].training.precision == "bf16" and run != "same" else 1e-5
    expected, found = (
        figures(runs.metrics(name)[saved_step:]),
        figures(runs.metrics(f"{name}-{run}")),
    )
    print(f"largest difference {max(abs(a - b) for a, b in zip(found, expected, strict=True)):.1e}")
    assert found == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("release", MEGATRON_RELEASES[1:-1])
def test_each_release_in_between_goes_on_alike(runs, release, tmp_path):
    between = Runs(tmp_path, release=release)
    recipes = {
        "experts": job("gpt3_tiny", 1, model=BIASED_EXPERTS),
        "deepseek": tiny_job("deepseek", 1, mbs=4, recompute="full"),
        "t5": job("t5_tiny", 1, recompute="full"),
    }
    for name, recipe in recipes.items():
        between.add(name, recipe, "steps=4", resume_from(runs, name, 2))
    between.start()
    for name in recipes:
        expected = pytest.approx(figures(runs.metrics(name)[2:4]), abs=1e-5)
        assert figures(between.metrics(name)) == expected


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
ROPES = {
    "defaults": YARN | {"original_max_position_embeddings": 16},
    "tuned": YARN
    | {"original_max_position_embeddings": 48, "beta_fast": 4.0, "beta_slow": 0.1}
    | {"truncate": False, "attention_factor": 1.3},
}
TOKENS = [number * 37 % 301 for number in range(SEQ + 1)]


@pytest.fixture(scope="module")
def yarn_runs(tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("yarn"), release=NEWEST)
    data = write_indexed(runs.folder / "data", [TOKENS])
    for name, rope in ROPES.items():
        weights = write_random(runs.folder / f"{name}-weights", rope_parameters=dict(rope))
        model = read_huggingface(str(weights))[0].model
        recipe = replace(job("llama_tiny", release=NEWEST, cp=2), model=model)
        runs.add(name, recipe, "steps=1", f"data={data}", f"init={weights}")
    for name, scaling in (("plain", None), ("stored", RopeScaling(kind="yarn", factor=8))):
        model = {"rope_scaling": scaling, "init_std": 0.2}
        runs.add(name, job("llama_tiny", model=model, release=OLDEST), "steps=1")
    runs.start()
    return runs


@pytest.mark.parametrize("name", ROPES)
def test_yarn_gives_the_loss_of_transformers(yarn_runs, name, tmp_path):
    expected = transformers_loss(yarn_runs.folder / f"{name}-weights", TOKENS)
    print(f"{yarn_runs.metrics(name)[0]['loss']:.7f} against transformers' {expected:.7f}")
    assert yarn_runs.metrics(name)[0]["loss"] == pytest.approx(expected, abs=1e-5)
    assert abs(transformers_loss(write_random(tmp_path), TOKENS) - expected) > 1e-3  # plain RoPE


def test_a_job_that_was_written_without_yarn_keeps_plain_rope_on_the_newest(yarn_runs):
    assert figures(yarn_runs.metrics("stored")) == figures(yarn_runs.metrics("plain"))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put first on the path a checkout of megatron-core that only states its release."""

    def put(minor):
        core = tmp_path / "megatron/core"
        core.mkdir(parents=True)
        (core / "__init__.py").touch()
        Path(core, "package_info.py").write_text(f"MAJOR = 0\nMINOR = {minor}\nPATCH = 1\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "megatron.core", raising=False)

    return put


@pytest.mark.parametrize(
    ("minor", "release", "python", "message"),
    [
        (15, OLDEST, 11, "0.16 to 0.21, and 0.15 is installed. Run: pip install .*==0.16.1"),
        (22, OLDEST, 12, "0.16 to 0.21, and 0.22 is installed. Run: pip install .*==0.21.0"),
        (18, "0.19", 12, "0.19 to 0.21, and 0.18 is installed. Run: pip install .*==0.21.0"),
        (16, NEWEST, 11, "core 0.21, and 0.16 is installed. Plan again .* or use Python 3.12"),
    ],
)
def test_a_release_that_cannot_run_the_recipe_is_refused_with_the_fix(
    install, monkeypatch, minor, release, python, message
):
    recipe = job("llama_tiny", release=release)
    install(minor)
    with monkeypatch.context() as patch, pytest.raises(ConfiguratorError, match=message):
        patch.setattr(sys, "version_info", (3, python))
        machine.require_train_extra(recipe)


def test_the_command_refuses_it_before_any_rank_starts(configure, install):
    assert configure("model=llama_tiny gpu=cpu gpus=1 megatron=0.20 out=job").code == 0
    install(19)
    result = configure("train recipe=job/recipe.yaml out=run")
    assert result.code == 1 and "0.19 is installed" in result.err and not Path("run").exists()
