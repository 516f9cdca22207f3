"""How today's architectures choose their engine, their release and their kernels."""

from dataclasses import replace
from pathlib import Path

import pytest

from configurator.engines.megatron_models import on_release
from configurator.files.recipe_file import read_recipe
from configurator.launchers import support_of
from configurator.planning.request import Request
from configurator.planning.resolving import resolve
from configurator.recipes.catalog import PRESET_FAMILIES
from configurator.recipes.hardware import cluster_of
from configurator.recipes.kernels import kernels_of
from configurator.recipes.schema import Kernels, RopeScaling
from configurator.recipes.sections import Mamba, Router
from tests.support.real_megatron.jobs import arguments_of, job
from tests.support.real_megatron.launches import run_launch_script

YARN = RopeScaling(kind="yarn", factor=4, original_positions=4096)


def resolved(preset, gpu="h100", **settings):
    base, training = PRESET_FAMILIES[preset].preset(preset), settings.pop("training", {})
    cluster = cluster_of(gpu, gpus=8)
    return resolve(Request(base, cluster, training={"gbs": 64, **training}, launch=settings))


@pytest.mark.parametrize(
    ("preset", "settings", "engine", "release"),
    [
        ("llama3_8b", {}, "megatron-core", "0.16.1"),
        ("deepseek_v3", {}, "megatron-lm", "0.16.1"),
        ("qwen3_next_80b_a3b", {}, "megatron-lm", "0.16.1"),
        ("nemotron_h_8b", {}, "megatron-lm", "0.16.1"),
        ("nemotron3_super", {}, "megatron-lm", "0.17.1"),
        ("gpt_oss_20b", {}, "megatron-lm", "0.19.2"),
        ("deepseek_v32", {}, "megatron-lm", "0.19.2"),
        ("gpt_oss_tiny", {"gpu": "cpu"}, "megatron-core", "0.16.1"),
        ("deepseek_v3", {"engine": "megatron-core"}, "megatron-core", "0.16.1"),
        ("gemma2_9b", {}, "bridge", "0.16.1"),
        ("gemma2_9b", {"training": {"precision": "fp8"}}, "bridge", "0.16.1"),
    ],
)
def test_what_is_left_open_goes_to_what_runs_the_model_exactly(preset, settings, engine, release):
    recipe, notes = resolved(preset, **settings)
    assert (recipe.launch.engine, recipe.launch.megatron) == (engine, release)
    assert support_of(recipe)[:2] == ((), ())
    assert any(f"has engine={engine}" in x for x in notes) == (engine != "megatron-core")


def test_an_open_release_is_the_first_that_comes_nearest_where_none_is_exact():
    assert resolved("llama4_scout")[0].launch.megatron == "0.20.1"


def test_a_release_that_cannot_build_the_model_is_refused_with_the_way_out(configure):
    result = configure("model=nemotron3_super gpus=128 megatron=0.16")
    assert result.code and "Use megatron=0.17, or auto" in result.err


@pytest.mark.slow
def test_an_open_release_moves_on_for_a_layout_and_export_keeps_it(configure):
    line = "model=nemotron_h_tiny gpus=2 recompute=full top=1"
    assert "megatron=0.18" in configure(f"{line} megatron=0.16").err
    assert configure(f"{line} out=job").code == 0
    assert configure("export recipe=job/recipe.yaml megatron=auto out=again").code == 0
    assert {read_recipe(Path(x)).launch.megatron for x in ("job", "again")} == {"0.18.2"}


@pytest.mark.parametrize(
    ("release", "script", "spec"),
    [
        ("0.17.1", "pretrain_mamba.py", "mamba_stack_spec"),
        ("0.21.0", "pretrain_hybrid.py", "hybrid_stack_spec"),
    ],
)
def test_a_hybrid_starts_the_script_of_the_checkouts_release(tmp_path, release, script, spec):
    words = run_launch_script(job("nemotron_h_8b"), tmp_path, release).stdout.split("\0")
    assert Path(words[words.index("--") + 1]).name == script
    assert words[words.index("--spec") + 2] == spec


def test_an_older_checkout_is_not_told_to_export_what_it_could_not_run(tmp_path):
    run = run_launch_script(on_release(job("gpt_oss_20b"), "0.19"), tmp_path, "0.18.2")
    assert run.returncode and "core_v0.19" in run.stderr and "megatron=auto" not in run.stderr


@pytest.mark.parametrize(
    ("preset", "model", "words", "ours_too"),
    [
        ("deepseek_v2", {}, "best 2 experts, for 1", False),
        ("ernie45_21b_a3b", {}, "without its selection bias", False),
        ("kimi_k2", {}, "beta_fast=32", False),
        ("gpt_oss_20b", {}, "plain RoPE for yarn", False),
        ("glm45_air", {"normalize_top_k": False}, "weights that are normalised", False),
        ("nemotron_h_8b", {"norm_eps": 1e-6}, "gated norm", False),
        ("moonlight_16b_a3b", {"attention_scale": 0.5}, "1 / sqrt(head_dim)", True),
        ("llama4_scout", {}, "L2 norm also in layers without RoPE", True),
        ("nemotron_h_8b", {"position": "rope", "rope_scaling": YARN}, "plain RoPE", True),
    ],
)
def test_a_small_difference_is_named_for_each_engine_that_makes_it(preset, model, words, ours_too):
    for engine, is_named in (("megatron-lm", True), ("megatron-core", ours_too)):
        support = support_of(job(preset, model=model, engine=engine))
        assert not support.obstacles
        assert any(words in x for x in support.substitutions) == is_named


def test_prediction_layers_go_without_yarn_which_megatron_lm_refuses_beside_them():
    recipe = on_release(
        job("glm45_air", model={"rope_scaling": YARN, "rope_fraction": 1.0}), "0.21"
    )
    assert support_of(recipe).substitutions == ("plain RoPE for yarn scaling",)
    assert "yarn" not in arguments_of(recipe)


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        (job("llama4_maverick", seq=16384), "attention in chunks"),
        (job("ministral3_8b", seq=32768), "queries that grow"),
        (job("olmo2_7b"), "norms on the output"),
        (job("granite33_8b"), "factors on the embeddings"),
        (job("deepseek_v32", gpu="a100-80gb"), "needs Hopper or Blackwell"),
        (job("glm52"), "an indexer that layers share"),
        (job("nemotron3_nano", gpu="v100-32gb"), "grouped GEMMs"),
        (
            job("nemotron_h_8b", model={"mamba": Mamba(heads=8, head_dim=8, conv_taps=3)}),
            "4 tokens",
        ),
        (job("qwen35_9b", model={"layers": 6, "mtp_layers": 1}), "after a gated delta net"),
        (job("gpt_oss_20b", model={"mtp_layers": 1}), "only some layers have a window"),
        (job("glm45_air", model={"router": Router(weighs_input=True)}), "more than one expert"),
    ],
)
def test_a_real_difference_makes_it_plan_only(recipe, words):
    assert any(words in x for x in support_of(recipe).obstacles)


@pytest.mark.parametrize(
    ("preset", "gpu", "attention", "exchange"),
    [
        ("deepseek_v3", "h100", "fused", "ring"),
        ("deepseek_v3", "b200", "fused", "ring"),
        ("deepseek_v3", "a100-80gb", "unfused", "ring"),
        ("gpt_oss_20b", "a100-80gb", "fused", "all_to_all"),
        ("qwen3_next_80b_a3b", "h100", "fused", "ring"),
        ("qwen3_next_80b_a3b", "b200", "flash", "ring"),
        ("qwen3_next_80b_a3b", "l40s", "unfused", "ring"),
    ],
)
def test_attention_takes_a_kernel_that_transformer_engine_has(preset, gpu, attention, exchange):
    kernels = kernels_of(job(preset, gpu=gpu))
    assert (kernels.attention, kernels.context_exchange) == (attention, exchange)


@pytest.mark.parametrize(
    ("preset", "choice"),
    [
        ("gpt_oss_20b", {"attention": "flash"}),
        ("deepseek_v3", {"attention": "flash"}),
        ("deepseek_v3", {"context_exchange": "all_to_all"}),
        ("moonlight_16b_a3b", {"fused_rope": True}),
        ("nemotron3_nano", {"grouped_gemm": False}),
        ("nemotron_h_8b", {"tp_overlap": True}),
    ],
)
def test_a_kernel_that_the_layers_cannot_run_is_set_aside_with_a_warning(preset, choice):
    recipe = replace(job(preset), kernels=Kernels(**choice))
    assert kernels_of(recipe) == kernels_of(job(preset))
    assert any("cannot run" in x for x in support_of(recipe).warnings)


def test_a_plan_names_the_packages_that_its_layers_need(configure):
    assert "mamba-ssm" in configure("model=nemotron_h_tiny gpus=1 top=1").out
    assert "mamba-ssm" not in configure("model=nemotron_h_tiny gpu=cpu gpus=1 top=1 out=cpu").out
