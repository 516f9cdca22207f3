"""Planning with mode=lora: its targets, rules and costs, and what the plan shows."""

import os
import subprocess
from dataclasses import replace

import pytest

from configurator import InputError, modify_cfg, why_illegal
from configurator.cost.job import job_of
from configurator.cost.layer_bytes import bytes_by_kind
from configurator.cost.shard import Shard
from configurator.engines.megatron_saving import save_host_gib_of
from configurator.layouts.columns import Layouts
from configurator.measurements.runs import cells_of, run_of
from configurator.measurements.table import Row
from configurator.recipes.lora import USUAL_LORA_TARGETS
from configurator.sizing.counts import adapter_parameters, flops_per_sequence, parameters
from tests.planning.test_search import (
    assert_bounded_equals_exhaustive,
    assert_single_estimates_agree,
)
from tests.support.jobs import recipe_for
from tests.support.real_megatron.jobs import on


def lora(preset, gpus=8, gpu="h100", lora_rank=32, **changes):
    changes = {"seq": 2048, "gbs": 16} | changes
    return recipe_for(
        preset, gpus, gpu, engine="bridge", mode="lora", lora_rank=lora_rank, **changes
    )


@pytest.mark.slow
def test_llama3_70b_fits_one_node(configure):
    found = configure("model=llama3_70b mode=lora gpus=8 out=job format=json").json
    # 80 layers, each with these inputs and outputs of its four GEMMs.
    widths = 8192 + 10240 + 2 * 8192 + 8192 + 2 * 28672 + 28672 + 8192
    assert found["model"]["trainable_parameters"] == 80 * 32 * widths
    assert found["training"]["lora_targets"] == list(USUAL_LORA_TARGETS)
    best = found["candidates"][0]
    assert 70e9 * 2 / 8 / 2**30 < best["peak_memory_gib"] < 79
    assert not best["tight"]
    assert best["megatron_args"] is None  # Megatron-LM's flags would train every weight
    assert configure("check job").code == 0


@pytest.mark.slow
def test_only_lora_plans_show_adapters(configure):
    line = "model=llama3_8b gpus=8 top=1"
    text = configure(f"{line} mode=lora lora_rank=8 lora_targets=linear_qkv out=a").out
    assert "LoRA of rank 8 on linear_qkv: 2.62M trainable parameters (0.03%)" in text
    assert "trainable" not in configure(f"{line} out=b").out
    plain = configure(f"{line} out=c format=json").out
    assert "trainable" not in plain
    assert "lora_" not in plain


def test_a_job_without_init_asks_for_its_weights(configure):
    assert "PRETRAINED_CHECKPOINT" in configure("model=llama3_8b mode=lora gpus=8 out=job").out
    env = {"PATH": os.environ["PATH"]}
    launch = subprocess.run(["job/launch.sh"], env=env, capture_output=True, text=True, check=False)
    assert launch.returncode
    assert "PRETRAINED_CHECKPOINT" in launch.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("model=llama3_8b lora_targets=q_proj", "Hugging Face's name for what is in linear_qkv"),
        ("model=llama3_8b lora_targets=[linear_qkv,fc1]", "has fc1, which is not a GEMM"),
        ("model=llama3_8b lora_targets=linear_qvk", "Did you mean linear_qkv?"),
        ("model=llama3_8b lora_targets=all-linear", "Without lora_targets"),
        ("model=llama3_8b lora_targets=in_proj", "Choose from linear_qkv, linear_proj"),
        ("model=deepseek_v2_lite lora_targets=linear_qkv", "linear_kv_down_proj"),
        ("model=deepseek_v2_lite lora_targets=q_proj", "what is in linear_q_proj"),
        ("model=mixtral_8x7b lora_targets=shared_experts.linear_fc1", ", experts.linear_fc1"),
        ("model=gemma2_9b lora_targets=linear_proj", "a norm after it"),
        ("model=deepseek_v2_lite precision=fp8 lora_rank=8", "multiple of 32"),
        ("model=llama3_8b lora_rank=6 tp=4", "must divide lora_rank=6"),
        ("model=llama3_8b zero=3", "must be 0 or 1 under mode=lora"),
        ("model=llama3_8b engine=megatron-lm", "engine=bridge"),
    ],
)
def test_what_bridge_cannot_adapt_is_refused_with_a_way_out(configure, tmp_path, words, expected):
    result = configure(f"{words} mode=lora gpus=8 out=job")
    assert result.code
    assert expected in " ".join(result.err.split())
    assert not (tmp_path / "job").exists()


def test_a_cpu_is_pointed_to_sft(configure):
    assert "mode=sft" in configure("model=llama_tiny mode=lora gpu=cpu").err


def test_soft_caps_are_plan_only_since_their_attention_takes_no_packs(configure, tmp_path):
    assert "no packed conversations" in configure("model=gemma2_2b mode=lora gpus=1 out=job").out
    assert not (tmp_path / "job/launch.sh").exists()


SPLIT = {"tp": 2, "sequence_parallel": True, "ep": 2, "etp": 1}


@pytest.mark.parametrize(
    ("recipe", "layout", "reason", "way_out"),
    [
        (lora("llama3_8b", lora_rank=6), {"tp": 4}, "lora_rank=6", ("linear_proj",)),
        (lora("mixtral_8x7b"), SPLIT | {"etp": 2}, "etp=2 must be 1", ("linear_qkv",)),
        (lora("deepseek_v2_lite"), SPLIT, "megatron=0.21", ("linear_kv_up_proj",)),
    ],
)
def test_a_rule_holds_only_for_the_targets_that_it_is_about(recipe, layout, reason, way_out):
    assert reason in str(why_illegal(recipe, **layout))
    training = replace(recipe.training, lora_targets=way_out)
    assert modify_cfg(replace(recipe, training=training), **layout)


def test_the_newer_bridge_splits_latent_attention():
    assert modify_cfg(on("0.21.0", lora("deepseek_v2_lite")), **SPLIT)


def test_a_save_holds_only_the_adapters():
    recipe = lora("llama3_70b")
    # A weight, its master and two moments, in pinned memory that is rounded up.
    assert save_host_gib_of(recipe) == pytest.approx(adapter_parameters(recipe) * 14 * 2 / 2**30)


def test_frozen_weights_have_no_flops_for_their_gradients():
    recipe = lora("llama3_8b")
    model, training = recipe.model, recipe.training
    full = replace(training, mode="sft", lora_rank=None)
    in_gemms = parameters(model) - model.vocab * model.hidden - 65 * model.hidden  # nor the norms
    fewer = training.seq * (2 * in_gemms - 6 * adapter_parameters(recipe))
    expected = flops_per_sequence(model, full) - fewer
    assert flops_per_sequence(model, training) == pytest.approx(expected)


def test_an_adapter_keeps_the_input_that_sequence_parallelism_gathers():
    def saved(*targets):
        recipe = modify_cfg(lora("llama3_8b", lora_targets=targets), tp=4, sequence_parallel=True)
        return bytes_by_kind(Shard(job_of(recipe), Layouts.of([recipe.layout])))[0].saved[0]

    more = saved("linear_proj", "linear_qkv") - saved("linear_proj")
    assert more == 2 * 2048 * (4096 + 32)


def test_a_trial_in_a_run_table_is_costed_with_its_own_adapters():
    recipe = modify_cfg(lora("nemotron_h_8b", lora_targets=("in_proj",)), tp=2)
    cells = {name: x for name, x in cells_of(recipe).items() if x not in (None, "")}
    assert run_of(Row("trial", cells, None)).job.stack == job_of(recipe).stack
    with pytest.raises(InputError, match="Hugging Face's name"):
        run_of(Row("typed", cells | {"lora_targets": "q_proj"}, None))
    assert "lora_targets" not in cells_of(recipe_for("llama3_8b", 8))


# Each is short of memory.
JOBS = [
    (lora("llama3_70b", 8, "a100-40gb", model={"layers": 24}, seq=8192, gbs=8), {}),
    (lora("mixtral_8x7b", model={"layers": 6}, seq=65536, gbs=8, precision="fp8"), {"cp": 1}),
    (lora("nemotron_h_8b", 4, "a100-40gb", model={"layers": 12}, seq=32768, gbs=8), {}),
    (lora("deepseek_v3", model={"layers": 5}, seq=16384, gbs=8, lora_rank=512), {"cp": 1}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "pins"), JOBS)
def test_the_bounds_change_nothing(recipe, pins):
    assert_bounded_equals_exhaustive(recipe, pins)
    assert_single_estimates_agree(recipe, pins, 4)
