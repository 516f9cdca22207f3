"""Megatron-Bridge accepts our SFT and LoRA jobs, and its LoRA trains what we count.

MEGATRON_BRIDGE=<checkout> runs these tests on a checkout and its runner, in place of the wheel.
"""

import json
import os
import random
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from configurator import modify_cfg
from configurator.cost.job import job_of
from configurator.cost.shard import Shard
from configurator.cost.stages import stage_parameters, stages_in
from configurator.engines import bridge
from configurator.huggingface.reading import model_of
from configurator.layouts.columns import Layouts
from configurator.planning.modify import reasons_against
from configurator.recipes.layout import LOSSES
from configurator.sizing.counts import adapter_parameters
from tests.support.real_bridge.client import ask_bridge, request_for
from tests.support.real_bridge.sample import ARCHITECTURES, base_job
from tests.support.real_megatron.jobs import legal_layouts, on, with_kernels

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("bridge_finetuning")]

ON_CHECKOUT = "MEGATRON_BRIDGE" in os.environ  # of 0.7.0, as a rule
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA = {"mode": "lora", "lora_rank": 32}
KINDS = {
    "dense": ("llama3_8b", {}),
    "tied": ("llama32_3b", {"precision": "fp8"}),
    "experts": ("qwen3_30b_a3b", {}),
    "few-experts": ("mixtral_8x7b", {"gpu": "a100-80gb", "precision": "fp16"}),
    **{
        name: ARCHITECTURES[name]
        for name in (
            *("gemma3", "whole-qk-norm", "latent", "latent-direct-queries", "sinks"),
            *("gated-delta", "mamba", "mamba-and-experts"),
        )
    },
}
PINS = (
    {"recompute": "none"},
    {"pp": [2, 4], "recompute": "selective", "loss": list(LOSSES)},
    {"recompute": "full", "zero": [0, 1, 2, 3], "offload": ["none", "optimizer"]},
)
STAGE_ADAPTERS = "tests.support.real_bridge.adapters:stage_adapters"
STORED = "tests.support.real_bridge.adapters:stored_settings"
UNREACHED = "tests.support.real_bridge.adapters:unreached_adapters"


def lora_job(kind, *targets, layers=8, **layout):
    preset, changes = KINDS[kind]
    base = base_job(preset, changes | LORA | {"lora_targets": targets}, layers=layers)
    return modify_cfg(base, **layout)


def with_words(recipe, *words):
    return replace(recipe, launch=replace(recipe.launch, extra_args=words))


@pytest.fixture(scope="module")
def sample():
    """A job of each kind and mode under each of PINS, with a legal layout drawn at random."""
    jobs = {}
    for kind, (preset, changes) in KINDS.items():
        for mode in (LORA, {"mode": "sft"}):
            base = base_job(preset, changes | mode, layers=8)
            for number, pins in enumerate(PINS):
                name, layouts = f"{kind}-{mode['mode']}{number}", legal_layouts(base, **pins)
                if len(layouts):
                    drawn = layouts.values(random.Random(name).randrange(len(layouts)))
                    jobs[name] = modify_cfg(base, **drawn)
    return jobs


@pytest.fixture(scope="module")
def counted():
    """Jobs on which Bridge's LoRA is built. Those whose name starts with `whole` split nothing."""
    config = json.loads(Path(hf_hub_download(SMOLLM2, "config.json")).read_text())
    split = {"tp": 2, "sequence_parallel": True, "ep": 4, "etp": 1}
    ungrouped = with_kernels(lora_job("few-experts", layers=2), grouped_gemm=False)
    jobs = {
        "whole-smollm2": modify_cfg(replace(lora_job("dense"), model=model_of(config))),
        "whole-llama3-70b": modify_cfg(base_job("llama3_70b", LORA)),
        **{f"whole-{kind}": lora_job(kind) for kind in KINDS},
        "whole-sparse": modify_cfg(base_job("deepseek_v32", LORA | {"gpu": "b200"}, layers=4)),
        "whole-ungrouped": ungrouped,
        "whole-dense-ffn": lora_job("latent", "mlp.linear_fc1"),
        "whole-routed": lora_job("latent", "experts.linear_fc2"),
        "whole-shared": lora_job("latent", "shared_experts.linear_fc1", "linear_kv_up_proj"),
        "whole-expert-latent": lora_job("mamba-and-experts", "fc1_latent_proj", "fc2_latent_proj"),
        "dense": lora_job("dense", tp=4, pp=2, vpp=2),
        "experts": lora_job("experts", **split, pp=2),
        "ungrouped": modify_cfg(ungrouped, **split),
        "etp": lora_job("few-experts", "linear_qkv", **split | {"etp": 2}),
        "latent-up": lora_job("latent", "linear_q_up_proj", "linear_fc2", **split),
        "gated-delta": lora_job("gated-delta", **split, pp=2),
        "mamba": lora_job("mamba", tp=2),
    }
    if not ON_CHECKOUT:
        jobs["latent"] = modify_cfg(on("0.21.0", lora_job("latent")), **split)
    return jobs


@pytest.fixture(scope="module")
def replies(sample, counted):
    requests = {name: request_for(recipe) for name, recipe in sample.items()}
    requests |= {name: request_for(x, probe=STAGE_ADAPTERS) for name, x in counted.items()}
    tiny = base_job("llama3_8b", LORA | {"seq": 16, "lora_targets": ["linear_fc1"]}, layers=2)
    shape = {"hidden": 64, "heads": 2, "kv_heads": 2, "head_dim": 32, "ffn": 64, "vocab": 128}
    tiny = replace(tiny, model=replace(tiny.model, **shape))
    tiny = modify_cfg(tiny, recompute="selective", recompute_modules=["mlp"])
    after_norm = with_words(lora_job("gemma3"), "peft.target_modules=[linear_proj,linear_fc2]")
    own = with_words(lora_job("dense", "linear_qkv"), "peft.alpha=64", "peft.dropout=0.05")
    requests |= {
        "recomputed": request_for(tiny, probe=UNREACHED),
        "after-norm": request_for(after_norm, probe=STAGE_ADAPTERS),
        "own": request_for(own, probe=STORED),
        "odd-rank": request_for(with_words(counted["dense"], "peft.dim=6"), probe=STAGE_ADAPTERS),
        "no-weights": request_for(with_words(tiny, "checkpoint.pretrained_checkpoint=null")),
    }
    return dict(zip(requests, ask_bridge(requests.values()), strict=True))


def test_the_sample_is_legal_and_covers_every_axis(sample):
    assert not any(bridge.refusals(x) or bridge.support(x).obstacles for x in sample.values())
    assert not any(map(reasons_against, sample.values()))
    for mode, stages in (("lora", {0, 1}), ("sft", {0, 1, 2, 3})):
        layouts = [x.layout for x in sample.values() if x.training.mode == mode]
        assert {x.zero for x in layouts} == stages
        assert {x.recompute for x in layouts} == {"none", "selective", "full"}
        for axis in ("tp", "pp", "vpp", "cp", "ep", "dp"):
            assert {getattr(x, axis) > 1 for x in layouts} == {True, False}, axis


def test_bridge_accepts_every_job(sample, counted, replies):
    assert {
        name: replies[name]["error"] for name in sample | counted if replies[name]["error"]
    } == {}
    assert "PEFT requires a pretrained checkpoint" in replies["no-weights"]["error"]


def test_bridge_reads_the_adapters_and_the_loss_as_planned(sample, replies):
    for name, recipe in sample.items():
        config, training = replies[name]["config"], recipe.training
        expected = {
            "model.calculate_per_token_loss": True,
            "ddp.average_in_collective": False,
            "model.seq_length": training.seq,
            "optimizer.lr": training.lr,
            "train.global_batch_size": training.gbs,
        }
        if training.mode == "lora":
            expected |= {"peft.dim": 32, "peft.alpha": 32, "peft.dropout": 0}
            expected |= {"model.fp8_param": training.precision == "fp8"}
        else:
            expected |= {"peft": None}
        assert {key: config[key] for key in expected} == expected, name


def test_a_checkpoint_tells_the_export_our_settings_and_those_of_extra_args(replies):
    expected = {"dim": 32, "target_modules": ["linear_qkv"], "alpha": 64, "dropout": 0.05}
    assert {key: replies["own"]["probe"][key] for key in expected} == expected


def test_bridge_trains_as_many_parameters_as_we_count(counted, replies):
    names = [name for name in counted if name.startswith("whole")]
    real = {name: replies[name]["probe"][0]["trained"] for name in names}
    assert real == {name: adapter_parameters(counted[name]) for name in names}
    # 30 layers, each with these inputs and outputs of its four GEMMs.
    assert real["whole-smollm2"] == 30 * 32 * (576 + 960 + 2 * 576 + 576 + 3072 + 1536 + 576)


def test_each_stage_holds_the_planned_adapters(counted, replies):
    for name, recipe in counted.items():
        shard = Shard(job_of(recipe), Layouts.of([recipe.layout])).trained
        dense, experts = stage_parameters(shard, stages_in(shard.job.stack, recipe.layout))
        real = [stage["trained"] for stage in replies[name]["probe"]]
        planned = (dense + experts)[:, 0].tolist()
        if recipe.model.mtp_shared:  # memory allows for that layer's adapters at each of its uses
            planned[-1] -= (recipe.model.mtp_layers - 1) * shard.layer_parameters[-1].total[0]
        assert real == planned, name


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("whole-dense-ffn", {"mlp.linear_fc1"}),
        ("whole-routed", {"experts.linear_fc2"}),
        ("whole-shared", {"shared_experts.linear_fc1", "self_attention.linear_kv_up_proj"}),
    ],
)
def test_a_target_can_name_one_kind_of_ffn(replies, name, modules):
    adapted = replies[name]["probe"][0]["adapted"]
    assert {".".join(module.split(".")[-2:]) for module in adapted} == modules


def test_bridge_has_the_limits_that_the_rules_give(counted, replies):
    assert "6 is not divisible by 4" in replies["odd-rank"]["error"]
    (stage,) = replies["after-norm"]["probe"]
    assert stage["before_norm"] == stage["adapted"] != []
    stages = [stage for name in counted for stage in replies[name]["probe"]]
    assert not any(stage["before_norm"] or stage["can_delay_gradients"] for stage in stages)


def test_recomputed_adapters_get_gradients_only_with_our_fix(replies):
    unreached = replies["recomputed"]["probe"]
    assert (len(unreached["stock"]), unreached["fixed"]) == (4, [])
