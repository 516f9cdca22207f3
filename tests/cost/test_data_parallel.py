"""The search and the estimates of the deepspeed and lightning engines."""

import json
import subprocess
from pathlib import Path

import pytest

from configurator import modify_cfg, plan, why_illegal
from configurator.cost import deepspeed, memory
from configurator.cost.job import GIB
from configurator.engines.data_parallel import host_memory_gib
from configurator.engines.deepspeed import deepspeed_config
from configurator.huggingface.writing import config_text
from configurator.layouts.columns import Layouts
from configurator.sizing.counts import parameters
from tests.support.jobs import estimate_of, recipe_for
from tests.support.processes import ENV
from tests.support.warm_python import warm_python

LLAMA = recipe_for("llama2_7b", 8, engine="deepspeed")
SMALL = {"layers": 2, "hidden": 64, "heads": 4, "kv_heads": 4, "head_dim": 16, "ffn": 192}
SMALL |= {"vocab": 256, "padded_vocab": None, "dropout": 0.0, "attention_dropout": 0.0}
WIDE = SMALL | {"layers": 6, "hidden": 256, "head_dim": 64, "ffn": 768}
EXPERTS = SMALL | {"experts": 4, "top_k": 2, "expert_ffn": 96}


def case(preset, model, engine="deepspeed", seq=128, precision="bf16", grads="fp32", **layout):
    layout = {"zero": 0, "mbs": 4} | layout
    training = {"seq": seq, "gbs": 16 * layout["mbs"], "precision": precision}
    base = recipe_for(preset, 8, model=model, engine=engine, grad_precision=grads, **training)
    return modify_cfg(base, **layout)


def state_case(**settings):
    return case("llama2_7b", WIDE, seq=8, mbs=1, **settings)


MEASURED = {
    **{f"state of stage {zero}": state_case(zero=zero) for zero in range(4)},
    "state with bf16 gradients": state_case(zero=1, grads="bf16"),
    "state in fp32": state_case(zero=2, precision="fp32"),
    "state under DDP": state_case(engine="lightning"),
    "llama": case("llama2_7b", SMALL | {"kv_heads": 2}),
    "llama under autocast": case("llama2_7b", SMALL, "lightning"),
    "recomputed": case("llama2_7b", SMALL | {"layers": 6}, recompute="full"),
    "logits": case("gpt3_7b", SMALL | {"vocab": 4096}),
    "bert": case("bert_110m", SMALL | {"vocab": 1024}),
    "experts": case("qwen3_30b_a3b", EXPERTS),
    "experts under autocast": case("mixtral_8x7b", EXPERTS, "lightning"),
}


def described(recipe):
    shape = [recipe.layout.mbs, recipe.training.seq]
    return {
        "config": json.loads(config_text(recipe.model)),
        "recompute": recipe.layout.recompute == "full",
        "deepspeed": recipe.launch.engine == "deepspeed" and deepspeed_config(recipe),
        "batch": {"input_ids": shape, "labels": shape},
    }


@pytest.mark.slow
def test_the_estimate_counts_the_tensors_that_really_exist(tmp_path, monkeypatch):
    cases, peaks = tmp_path / "cases.json", tmp_path / "peaks.json"
    cases.write_text(json.dumps(list(map(described, MEASURED.values()))))
    command = [warm_python(), Path(__file__).parents[1] / "support/real_memory.py", cases, peaks]
    subprocess.run(
        command, env=ENV | {"DS_ACCELERATOR": "cpu", "PYTHONWARNINGS": "ignore"}, check=True
    )
    monkeypatch.setattr(memory, "WORKSPACE_BYTES", 0)
    for name in ("REDUCE_BUCKET", "MAX_LIVE", "SUB_GROUP"):  # as real_memory.py shrinks them
        name += "_PARAMETERS"
        monkeypatch.setattr(deepspeed, name, getattr(deepspeed, name) // 1000)
    ratios = {}
    for (name, recipe), peak in zip(MEASURED.items(), json.loads(peaks.read_text()), strict=True):
        gib = estimate_of(recipe).stage_gib[0]
        ratios[name] = (sum(gib.values()) - gib["cuda"] - gib["allocator"]) * GIB / peak
    print(ratios)
    assert {name: ratio for name, ratio in ratios.items() if not 0.97 < ratio < 1.25} == {}


@pytest.mark.slow
@pytest.mark.parametrize("offload", ["optimizer", "parameters"])
def test_host_memory_is_what_deepspeed_itself_reckons(offload):
    from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs as reckon

    recipe = modify_cfg(recipe_for("llama2_7b", 16, engine="deepspeed"), zero=3, offload=offload)
    theirs = reckon(parameters(recipe.model), 1, 8, 2, True, offload == "parameters")[0]
    ours = host_memory_gib(recipe, Layouts.of([recipe.layout]))[0]
    assert ours * GIB == pytest.approx(theirs, rel=1e-3)


def test_the_search_covers_stage_offload_micro_batch_and_recomputation():
    layouts = [x.layout for x in plan(LLAMA, top=1000).candidates]
    assert {(x.zero, x.offload) for x in layouts} >= {
        *((zero, offload) for zero in (2, 3) for offload in ("none", "optimizer")),
        (3, "parameters"),
    }
    assert {x.recompute for x in layouts} == {"none", "full"} and len({x.mbs for x in layouts}) > 2
    assert {(x.tp, x.pp, x.cp, x.dp, x.recompute_layers) for x in layouts} == {(1, 1, 1, 8, None)}
    assert layouts[0].offload == "none"


def test_offload_trades_the_cards_memory_for_time_on_pcie():
    none, optimizer, both = (
        estimate_of(LLAMA, zero=3, offload=x) for x in ("none", "optimizer", "parameters")
    )
    assert none.peak_memory_gib > optimizer.peak_memory_gib > both.peak_memory_gib
    assert 0 == none.seconds["offload"] < optimizer.seconds["offload"] < both.seconds["offload"]


@pytest.mark.slow
def test_one_small_card_trains_by_offloading_if_its_host_is_large_enough(configure):
    job = "model=llama32_3b gpu=rtx4090 gpus=1 seq=2048 engine=deepspeed format=json"
    best = configure(job, "cluster.host_memory_gib=128").json["candidates"][0]
    assert best["layout"]["offload"] != "none" and best["megatron_args"] is None
    slower = configure(job, "cluster.host_memory_gib=128", "gpu.pcie_gb_per_s=4").json
    assert slower["candidates"][0]["step_seconds"] > best["step_seconds"]
    refused = configure(job, "cluster.host_memory_gib=32")
    assert refused.code == 1 and "cluster.host_memory_gib=" in refused.err
    pinned = configure(job, "cluster.host_memory_gib=32", "offload=optimizer")
    assert pinned.code == 1 and "32 GiB of host memory" in pinned.err


def test_the_planner_does_not_choose_a_stage_that_changes_the_gradients_precision():
    def stages(**training):
        base = recipe_for("gpt3_126m", 8, engine="deepspeed", **training)
        return {x.layout.zero for x in plan(base, top=1000).candidates}

    assert stages() == {1, 2, 3} and stages(grad_precision="bf16") == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("layout", "named"),
    [
        ({"tp": 2}, "tp=2 needs a Megatron engine"),
        ({"pp": 2}, "pp=2 needs a Megatron engine"),
        ({"recompute": "selective"}, "recompute=selective"),
        ({"recompute_layers": 2}, "recompute_layers=2"),
        ({"zero": 0, "offload": "optimizer"}, "needs zero=1, 2 or 3"),
        ({"zero": 2, "offload": "parameters"}, "needs zero=3"),
    ],
)
def test_what_deepspeed_cannot_express_is_named(layout, named):
    assert named in why_illegal(LLAMA, **layout)[0]
