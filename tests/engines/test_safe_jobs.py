"""What the Megatron engines emit, or refuse, so that a job starts and can save."""

from pathlib import Path

import pytest

from configurator import modify_cfg
from configurator.engines import engine_for
from configurator.engines.megatron_saving import save_host_gib
from configurator.files.recipe_file import read_recipe
from configurator.layouts.columns import Layouts
from configurator.sizing.counts import parameters
from tests.support.jobs import recipe_for

ENGINES = ("megatron-core", "megatron-lm", "bridge")


def words(recipe):
    return " ".join(map(str, engine_for(recipe).command(recipe).arguments))


def test_no_job_gathers_its_optimizer_state_or_gives_up_on_a_slow_rank_0():
    flags, overrides = (
        words(modify_cfg(recipe_for("llama3_8b", 24, engine=engine, gbs=96), zero=1))
        for engine in ENGINES[1:]
    )
    assert "reshardable" not in flags and "--distributed-timeout-minutes 120" in flags
    assert "fully_reshardable=false" in overrides and "timeout_minutes=120" in overrides


@pytest.mark.parametrize("engine", ENGINES[1:])
def test_experts_with_biases_get_none_of_the_fusions_that_refuse_them(engine):
    recipe = recipe_for("gpt3_126m", 8, engine=engine, model={"experts": 4, "top_k": 2})
    expected = {
        "megatron-lm": ("--no-bias-gelu-fusion", "--no-bias-dropout-fusion"),
        "bridge": ("bias_activation_fusion=false", "bias_dropout_fusion=false"),
    }
    assert all(word in words(modify_cfg(recipe)) for word in expected[engine])


@pytest.mark.slow
def test_t5_is_recomputed_in_our_job_but_not_in_a_script_without_our_fixes(configure):
    job = "model=t5_3b gpus=8 engine=megatron-lm recompute=full out=job"
    assert configure(job).code == 0 and configure("check job/launch.sh").code == 0
    lines = Path("job/launch.sh").read_text().splitlines()
    Path("own.sh").write_text("\n".join(x for x in lines if not x.startswith("#")))
    result = configure("check own.sh")
    assert (
        result.code == 1 and "cannot recompute with Transformer Engine" in result.out + result.err
    )


@pytest.mark.parametrize(("engine", "copies"), [*zip(ENGINES, (1, 2, 2), strict=True)])
def test_a_save_takes_each_nodes_share_of_the_checkpoint(engine, copies):
    base = recipe_for("llama3_70b", 256, "gb200", engine=engine)
    share_gib = 14 * parameters(base.model) / base.cluster.nodes / 2**30
    for layout in ({"tp": 4}, {"tp": 2, "pp": 4}):
        layouts = Layouts.of([modify_cfg(base, **layout).layout])
        assert save_host_gib(base, layouts)[0] == pytest.approx(copies * share_gib, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_a_host_that_cannot_hold_a_save_is_refused_with_a_way_out(configure, engine):
    job = f"model=llama3_8b gpus=8 engine={engine} cluster.host_memory_gib=64 out=job"
    refused = configure(job)
    assert refused.code == 1 and "saving a checkpoint" in refused.err
    assert "cluster.host_memory_gib=" in refused.err
    assert configure(f"{job} checkpoints.save=false").code == 0


@pytest.mark.slow
def test_only_a_plan_for_gpus_with_our_trainer_says_that_it_has_not_run_on_one(configure):
    for keys, says in (("", True), ("gpu=cpu", False), ("engine=megatron-lm", False)):
        assert ("not run on a GPU" in configure(f"model=llama_tiny gpus=2 {keys}").out) == says


@pytest.mark.slow
def test_a_launch_script_alone_reads_back_without_the_launchers_own_variables(configure):
    assert configure("model=llama3_8b gpus=16 engine=megatron-lm out=job").code == 0
    Path("alone.sh").write_text(Path("job/launch.sh").read_text())
    assert "PYTHONPATH" not in configure("export recipe=alone.sh out=again").out
    assert read_recipe(Path("again")).launch.env == {}


@pytest.mark.slow
def test_an_interleaved_job_of_megatron_lm_warns_of_the_fault_that_it_fixes(configure):
    job = "model=llama_tiny gpus=2 engine=megatron-lm pp=2"
    assert "NaN gradients" in configure(f"{job} vpp=2").out
    assert "NaN gradients" not in configure(f"{job} vpp=1").out
