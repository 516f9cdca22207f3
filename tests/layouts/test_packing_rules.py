"""What planning allows, refuses and says for packed conversations."""

from dataclasses import replace
from pathlib import Path

import pytest

from configurator import why_illegal
from configurator.files.recipe_file import read_recipe
from configurator.recipes.kernels import kernels_of
from tests.layouts.packing_cases import PACKING_CASES


@pytest.mark.parametrize("name", [x for x in PACKING_CASES if x != "packs_zero"])
def test_the_rules_leave_plain_text_alone(name):
    base, _, illegal = PACKING_CASES[name]
    on_text = replace(base, training=replace(base.training, mode="finetune"))
    assert "with mode=sft" in why_illegal(base, **illegal)[0]
    assert why_illegal(on_text, **illegal) == []


def test_our_trainer_refuses_lora_and_names_the_way(configure):
    job = "model=llama_tiny mode=lora gpus=1 top=1"
    planned = configure(f"{job} engine=megatron-core out=ours")
    assert configure(f"{job} engine=bridge out=job").code == 0
    trained = configure("train recipe=job/recipe.yaml out=run")
    for result in (planned, trained):
        assert result.code and "mode=lora needs engine=bridge" in result.err
    assert not Path("ours").exists() and not Path("run").exists()


def test_an_a100_gets_the_only_kernel_that_takes_packs_there(configure):
    assert configure("model=llama_tiny mode=sft gpu=a100 gpus=1 top=1 out=job").code == 0
    assert kernels_of(read_recipe(Path("job/recipe.yaml"))).attention == "flash"


def test_bridge_is_refused_without_fused_attention_and_our_trainer_is_not(configure):
    job = "model=llama_tiny mode=sft gpus=1 precision=fp32 top=1"
    refused = configure(f"{job} engine=bridge")
    assert refused.code and "needs fused attention" in refused.err
    assert configure(f"{job} engine=megatron-core").code == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "note"),
    [
        ("model=gpt_oss_tiny gpus=1", "cuDNN 9.18"),
        ("model=nemotron_h_tiny gpus=1", "mamba-ssm 2.2.6.post3"),
        ("model=llama_tiny gpus=4 tp=2 cp=2 sequence_parallel=true", "cannot overlap"),
    ],
)
def test_a_plan_says_what_packs_need(configure, keys, note):
    assert note in configure(f"{keys} mode=sft top=1 out=chats").out
    assert note not in configure(f"{keys} top=1 out=text").out
