"""Megatron-Bridge's own setup and training loop run the jobs that `configure` writes, on a CPU.

MEGATRON_BRIDGE=<checkout> runs these tests on a checkout and its runner, in place of the wheel.
"""

import contextlib

import pytest

from configurator.cli.main import main
from tests.support.chats import VOCAB, chat, expected_tokens, tokenizer_with, write_lines
from tests.support.real_bridge.client import start_of, train_in_bridge
from tests.train.test_data import write_indexed

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("bridge_training")]

SEQ, LR, STOP = 128, 0.01, 3
CHATS = [chat(f"What is {n} plus {n}?", f"It is {2 * n}." + " Yes." * (n % 4)) for n in range(9)]
DOCUMENT = [number * 37 % 300 for number in range(SEQ)]  # fills a sample, so all are alike
COMMON = (
    f"model=tiny engine=bridge gpus=1 seq={SEQ} gbs=2 lr={LR} schedule.warmup_steps=0 "
    "validation.every_steps=4 validation.batches=1 cuda_graphs=false"
)
ON_CHATS = "data=chats.jsonl tokens=1.28k schedule.decay=wsd"  # five steps, in two passes
JOBS = {
    "lora": f"{COMMON} {ON_CHATS} mode=lora recompute=selective",
    "sft": f"{COMMON} {ON_CHATS} mode=sft batch_schedule=[[0,1],[256,2]] schedule.decay_steps=2",
    "text": f"{COMMON} mode=finetune data=corpus tokens=1.28k optimizer.name=muon",
    "branch": "recipe=lora/recipe.yaml branch=lora/checkpoints/iter_0000003 schedule.decay_steps=2",
}
RESUMED = ("lora", "sft", "text")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("bridge")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.3,  # so that other weights give another loss
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "tiny")
    tokenizer_with().save_pretrained(folder / "tiny")
    write_lines(folder / "chats.jsonl", CHATS)
    write_indexed(folder / "corpus", [DOCUMENT] * 500)
    return folder


def elsewhere(start, folder):
    """Return the start with checkpoints of its own."""
    keys = [f"checkpoint.{key}={folder}" for key in ("save", "load")]
    return start | {"argv": [*start["argv"], *keys]}


@pytest.fixture(scope="module")
def steps(folder):
    """The steps of each job: `whole` in one start, or `stopped` by SIGTERM and then `resumed`."""
    starts = {}
    for name, keys in JOBS.items():
        with contextlib.chdir(folder):
            assert main([*keys.split(), f"out={name}"]) == 0
        start = start_of(folder / name)
        if name in RESUMED:
            starts[name, "whole"] = elsewhere(start, folder / f"whole-{name}")
            starts[name, "stopped"] = start | {"stop_at": STOP}
        starts[name, "resumed"] = start
    return dict(zip(starts, train_in_bridge(starts.values()), strict=True))


def transformers_loss(folder, sequences):
    """Return the mean loss of the tokens that the masks count, each sequence on its own."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "tiny", dtype=torch.float32)
    losses = []
    for tokens, mask in (map(torch.tensor, sequence) for sequence in sequences):
        logits = model(tokens[None, :-1]).logits[0].detach()
        each = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")
        losses.append(each[mask[1:].bool()])
    return pytest.approx(torch.cat(losses).mean().item(), abs=0.01)  # Bridge computes in bf16


def conversations_in(step):
    """Return the tokens and the mask of each conversation that the step's packs hold."""
    packs = ["".join(map(chr, pack)) for pack in step["samples"]]
    # A pack need not hold the last label, nor the line end after it.
    return [
        (tokens, mask)
        for tokens, mask in map(expected_tokens, CHATS)
        if any("".join(map(chr, tokens[:-2])) in pack for pack in packs)
    ]


@pytest.mark.parametrize("name", ["lora", "sft"])
def test_the_first_loss_is_transformers_on_the_same_conversations(folder, steps, name):
    first = steps[name, "whole"][0]
    conversations = conversations_in(first)
    assert len(conversations) > len(first["samples"])  # some share a pack
    assert first["loss"] == transformers_loss(folder, conversations)


def test_a_job_on_text_finds_the_weights_and_the_tokenizer_from_another_folder(folder, steps):
    sample = (DOCUMENT + DOCUMENT[:1], [1] * (SEQ + 1))
    assert steps["text", "whole"][0]["loss"] == transformers_loss(folder, [sample])


@pytest.mark.parametrize("name", RESUMED)
def test_a_job_learns_and_goes_on_after_sigterm_as_if_it_had_not_stopped(steps, name):
    whole = steps[name, "whole"]
    assert whole[-1]["loss"] < whole[0]["loss"] - 1
    assert steps[name, "stopped"] == whole[:STOP]
    assert steps[name, "resumed"] == whole[STOP:]


def test_the_batch_grows_and_the_rate_decays_at_the_end(steps):
    whole = steps["sft", "whole"]
    assert [len(step["samples"]) for step in whole] == [1, 1, 2, 2, 2, 2]
    assert [step["lr"] for step in whole] == pytest.approx([LR] * 5 + [LR / 2])


def test_a_branch_goes_on_from_its_trunk_and_decays(steps):
    first, last = steps["branch", "resumed"]
    assert first == steps["lora", "whole"][STOP]
    assert last["lr"] == pytest.approx(LR / 2)
