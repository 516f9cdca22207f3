"""The flags, variables and notes that the speed and memory features give a job of Megatron-LM."""

from pathlib import Path

import pytest

from configurator import modify_cfg
from configurator.engines import command_of, engine_for, on_oldest_release, release_refusals
from tests.support.real_megatron.jobs import arguments_of, job, on, with_kernels
from tests.support.real_megatron.launches import run_launch_script

QWEN, DEEPSEEK = job("qwen3_30b_a3b", 32), job("deepseek_v2_lite", 32)
GRAPHS = {"cuda_graphs": True}
OVERLAP = {"ep": 8, "ep_overlap": True}
ROUTER = ["moe_router", "moe_preprocess"]


def values_of(flag, recipe):
    """Return the words after a flag, or None if the job does not have it."""
    words = [*arguments_of(recipe), "--"]
    if flag not in words:
        return None
    rest = words[words.index(flag) + 1 :]
    return rest[: next(n for n, word in enumerate(rest) if word.startswith("--"))]


@pytest.mark.parametrize(
    ("base", "layout", "modules"),
    [
        (job("llama3_8b"), {}, None),
        (QWEN, {}, ["attn", *ROUTER]),
        (DEEPSEEK, {}, ["attn", "mlp", *ROUTER]),
        (DEEPSEEK, OVERLAP, ["attn", *ROUTER]),
        (QWEN, {"recompute": "selective", "recompute_modules": ("moe",)}, ["attn"]),
        (job("gpt_oss_20b"), {}, ROUTER),  # with YaRN
        (job("nemotron_h_8b"), {}, ["attn", "mlp", "mamba"]),
        (job("nemotron3_nano"), {}, ["attn", *ROUTER, "mamba"]),
    ],
)
def test_graphs_hold_what_the_model_and_the_layout_allow(base, layout, modules):
    recipe = modify_cfg(on("0.19", base), **GRAPHS, **layout)
    assert values_of("--cuda-graph-impl", recipe) == ["transformer_engine"]
    assert values_of("--cuda-graph-modules", recipe) == modules
    is_narrowed = modules in (["attn"], ROUTER)
    assert any("gain less" in x for x in engine_for(recipe).plan_notes(recipe)) == is_narrowed


@pytest.mark.parametrize(
    ("base", "layout", "expected"),
    [
        (QWEN, {"ep": 8}, {}),
        (QWEN, {"tp": 2, **OVERLAP}, {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}),
        (QWEN, {"activation_offload": ("moe_act",)}, {"NVTE_CPU_OFFLOAD_V1": "1"}),
        (
            with_kernels(QWEN, expandable_segments=True),
            GRAPHS,
            {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "NCCL_GRAPH_REGISTER": "0"},
        ),
        (
            job("llama3_8b", 4, "gh200"),
            {"tp": 2, "sequence_parallel": True},
            {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "UB_SKIPMC": "1"},
        ),
    ],
)
def test_a_job_has_only_the_variables_of_its_features(base, layout, expected):
    assert command_of(modify_cfg(base, **layout)).env == expected


@pytest.mark.parametrize(
    ("gpu", "ep", "ranks", "domain", "between_nodes"),
    [("h100", 4, "4", "8", "0"), ("h100", 32, "8", "8", "0"), ("gb200", 32, "32", "72", "1")],
)
def test_hybridep_is_told_of_its_nvlink_domain(gpu, ep, ranks, domain, between_nodes):
    recipe = modify_cfg(job("qwen3_30b_a3b", 32, gpu), ep=ep, dispatcher="hybridep")
    assert command_of(recipe).env == {
        "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN": ranks,
        "NVLINK_DOMAIN_SIZE": domain,
        "USE_MNNVL": between_nodes,
    }
    (note,) = (x for x in engine_for(recipe).plan_notes(recipe) if "hybrid-ep" in x)
    assert ("MULTINODE" in note) == (int(ranks) < ep)


@pytest.mark.parametrize(
    ("base", "layout", "is_delayed"),
    [
        (QWEN, GRAPHS, True),
        (QWEN, {"zero": 3}, False),
        (job("gpt_oss_20b"), {}, True),
        (job("gpt_oss_20b"), GRAPHS, False),  # with biases
    ],
)
def test_weight_gradients_are_delayed_where_megatron_can(base, layout, is_delayed):
    recipe = modify_cfg(on("0.19", base), **OVERLAP, **layout)
    assert ("--delay-wgrad-compute" in arguments_of(recipe)) == is_delayed


@pytest.mark.parametrize(
    ("fp8_recipe", "release", "layout", "gathers", "reuses"),
    [
        ("tensorwise", "0.16", {}, True, False),
        ("tensorwise", "0.16", {"zero": 0}, False, False),
        ("tensorwise", "0.16", {"offload": "optimizer"}, False, False),
        ("delayed", "0.16", {"offload": "optimizer"}, True, False),
        ("mxfp8", "0.18", {}, False, False),
        ("mxfp8", "0.18", {"zero": 3}, True, False),
        ("mxfp8", "0.19", {}, True, True),
        ("mxfp8", "0.21", {}, True, False),  # which derives it
    ],
)
def test_weights_are_gathered_in_fp8_where_that_is_safe(
    fp8_recipe, release, layout, gathers, reuses
):
    base = with_kernels(job("llama3_8b", 8, "b200", precision="fp8"), fp8_recipe=fp8_recipe)
    words = arguments_of(modify_cfg(on(release, base), **layout))
    assert ("--fp8-param-gather" in words) == gathers
    assert ("--reuse-grad-buf-for-mxfp8-param-ag" in words) == reuses


def test_a_loss_that_later_releases_withdrew_is_refused_there_and_not_chosen_by_auto(tmp_path):
    recipe = modify_cfg(job("llama3_8b"), loss="te")
    refused = [x for x in ("0.17.1", "0.18.2", "0.19.2", "0.20.1") if release_refusals(recipe, x)]
    assert refused == ["0.18.2", "0.19.2"]
    run = run_launch_script(recipe, tmp_path, "0.18.2")
    assert run.returncode == 1 and "loss=te is refused" in run.stderr
    assert on_oldest_release(recipe).launch.megatron == "0.20.1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pins", "release"),
    [
        ("ep_overlap=true ep=2", "0.16.1"),
        ("ep_overlap=true ep=4 dispatcher=alltoall", "0.17.1"),
        ("ep_overlap=true recompute=full", "0.21.0"),
        ("loss=te", "0.20.1"),
    ],
)
def test_an_open_release_moves_on_to_the_first_that_keeps_the_pins(configure, pins, release):
    line = f"model=mixtral_tiny gpus=8 engine=megatron-lm tp=1 pp=1 cp=1 etp=1 out=job {pins}"
    assert configure(line).code == 0
    assert f"megatron: {release}\n" in Path("job/recipe.yaml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["deepspeed", "lightning"])
@pytest.mark.parametrize(
    "setting",
    [
        *("cuda_graphs=true", "loss=native", "activation_offload=2", "precision=fp4"),
        "optimizer_state_precision=bf16",
    ],
)
def test_the_engines_without_megatron_refuse_each_feature_by_name(configure, engine, setting):
    run = configure(f"model=llama_tiny gpus=8 gpu=b200 engine={engine} {setting}")
    assert run.code != 0 and setting.removesuffix("=2") in run.out + run.err
