"""What each mode changes about a request, and which engines take it."""

import json
from pathlib import Path

import pytest

from configurator.files.recipe_file import read_recipe

CHAT = json.dumps({"prompt": "Who?", "completion": "I."}) + "\n"


def planned(configure, keys, out="job"):
    code, _, err = configure(f"{keys} top=1 out={out}")
    assert code == 0, err
    return read_recipe(Path(out))


@pytest.mark.parametrize(
    ("mode", "lr", "engine"), [("sft", 5e-6, "megatron-core"), ("lora", 1e-4, "bridge")]
)
def test_the_chat_modes_have_bridges_defaults(configure, mode, lr, engine):
    recipe = planned(configure, f"model=llama3_8b gpus=8 mode={mode}")
    training = recipe.training
    assert (training.lr, training.seq, training.gbs, training.steps) == (lr, 2048, 128, 1000)
    assert (training.schedule.warmup_steps, training.schedule.min_lr_fraction) == (50, 0)
    assert recipe.launch.engine == engine


@pytest.mark.slow
def test_a_stored_recipe_keeps_its_settings_until_the_mode_changes(configure):
    planned(configure, "model=llama32_1b gpus=8 mode=lora lr=3e-4 lora_rank=8", "lora")
    same = planned(configure, "recipe=lora mode=lora", "same").training
    assert (same.lr, same.lora_rank) == (3e-4, 8)
    full = planned(configure, "recipe=lora mode=sft", "full").training
    assert (full.lr, full.lora_rank) == (5e-6, None)
    assert planned(configure, "recipe=lora mode=pretrain", "plain").training.lora_rank is None


def test_what_our_trainer_lacks_sends_sft_to_bridge(configure):
    assert planned(configure, "model=llama32_1b mode=sft precision=fp8").launch.engine == "bridge"


def test_init_gives_the_tokenizer_of_conversations(configure):
    recipe = planned(configure, "model=llama32_1b mode=sft init=/elsewhere data=/chats.jsonl")
    assert recipe.training.tokenizer == "/elsewhere"


@pytest.mark.slow
def test_conversations_under_another_mode_are_pointed_to_sft(configure):
    job = "model=llama32_1b mode=finetune data=chats.jsonl tokenizer=gpt2"
    planned(configure, job)  # the file may come later
    Path("chats.jsonl").write_text(CHAT)
    assert "mode=sft" in configure(job).err and "mode=sft" in configure("check job").err
    planned(configure, f"{job} engine=deepspeed entrypoint=own.py", "own")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("model=bert_110m mode=sft", "needs a decoder-only model"),
        ("model=llama32_1b lora_rank=8", "lora_rank is for mode=lora"),
        *(
            (f"model=llama32_1b engine={engine} {key}", f"is not a setting of engine={engine}")
            for engine in ("deepspeed", "lightning")
            for key in (
                *("mode=sft", "mode=lora", "optimizer.name=muon", "schedule.decay=wsd"),
                "batch_schedule=[[0,64],[1B,128]]",
            )
        ),
    ],
)
def test_what_cannot_run_is_refused_by_name(configure, keys, cause):
    code, _, err = configure(f"{keys} out=job")
    assert code and cause in err and not Path("job").exists(), err
