"""Plans with Muon: what is refused, what is said, and that the search's bounds hold."""

from dataclasses import replace
from pathlib import Path

import pytest

from configurator.recipes.training import Optimizer
from tests.planning.test_search import (
    JOBS,
    assert_bounded_equals_exhaustive,
    assert_single_estimates_agree,
)
from tests.support.jobs import estimate_of, recipe_for

MUON = "training.optimizer.name=muon"
LLAMA = f"model=llama3_8b gpus=16 mbs=1 cp=1 pp=1 out=job {MUON}"


def with_muon(recipe):
    return replace(recipe, training=replace(recipe.training, optimizer=Optimizer(name="muon")))


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "pins"), [JOBS[0], JOBS[4], JOBS[6]])
def test_the_bounds_change_nothing(recipe, pins):
    assert_single_estimates_agree(with_muon(recipe), pins, 6)
    assert_bounded_equals_exhaustive(with_muon(recipe), pins)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ("engine=megatron-lm zero=3", "Muon needs zero=0 or 1"),
        ("engine=bridge offload=optimizer", "only Adam on the host"),
        ("tp=16", "at most the 8 KV heads"),
        ("precision=fp16", "no loss scaling"),
        ("engine=megatron-lm optimizer_state_precision=bf16", "only for AdamW"),
        ("engine=megatron-lm precision=fp32 zero=1", "needs engine=megatron-core"),
        ("mode=lora", "not for the adapters"),
    ],
)
def test_what_cannot_run_is_refused_with_its_reason(configure, keys, reason):
    result = configure(f"{LLAMA} {keys}")
    assert result.code and reason in result.err
    assert not Path("job").exists()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["megatron-core", "megatron-lm", "bridge"])
def test_nvidias_engines_name_the_package_and_carry_the_fixes(configure, engine):
    result = configure(f"{LLAMA} engine={engine}")
    is_nvidias = engine != "megatron-core"
    assert result.code == 0
    assert ("pip install emerging-optimizers" in result.out) == is_nvidias
    assert Path("job/megatron_fixes/muon_fixes.py").exists() == is_nvidias
    assert configure("check job").code == 0


def test_gradients_overlap_only_where_the_release_takes_that(configure):
    for release, overlaps in (("auto", False), ("0.18", True)):
        result = configure(f"{LLAMA} engine=megatron-lm megatron={release} overwrite=true")
        script = Path("job/launch.sh").read_text()
        assert ("--overlap-grad-reduce" in script) == overlaps
        assert ("With megatron=0.18, Muon" in result.out) != overlaps
        assert "--overlap-param-gather" not in script


def test_no_number_of_replicas_shrinks_the_state_below_the_embeddings():
    base = recipe_for("llama3_8b", 1024, gbs=1024)
    adamw, muon = (estimate_of(x, zero=1).stage_gib[0] for x in (base, with_muon(base)))
    embeddings_gib = 12 * 128256 * 4096 / 2**30
    assert adamw["optimizer"] < 0.1
    assert embeddings_gib < muon["optimizer"] < embeddings_gib + 0.1


def test_fp8_keeps_its_weights_in_16_bits_too():
    base = recipe_for("llama3_8b", 64, precision="fp8")
    unsharded = estimate_of(base, zero=0).stage_gib[0]["weights"]
    assert estimate_of(base, zero=1).stage_gib[0]["weights"] < unsharded
    assert estimate_of(with_muon(base), zero=1).stage_gib[0]["weights"] == unsharded


def test_tp_does_not_shorten_the_iterations_and_replicas_do():
    def seconds(gpus, **layout):
        base = recipe_for("llama3_8b", gpus)
        muon, adamw = (estimate_of(x, **layout).seconds for x in (with_muon(base), base))
        return muon["optimizer"] - adamw["optimizer"]

    alone = seconds(8, zero=0)
    assert alone < seconds(8, tp=8, zero=0) < 1.2 * alone
    assert alone / 8 < seconds(8, zero=1) < alone / 6
