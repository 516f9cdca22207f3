"""The loss and gradient of a pack are those of transformers on its conversations, one by one."""

import json
from unittest import mock

import pytest

from configurator.cli.main import main
from tests.support.many_runs import Runs
from tests.support.processes import metrics
from tests.support.warm_python import warm_python
from tests.train.test_huggingface_architectures import KINDS
from tests.train.test_packs import ASSISTANT, END, USER, four_chats, write_chats

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("packs-huggingface")]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IGNORED = -100
BALANCE = 0.5
PLAIN = ("gpt_oss", "ministral", "smollm3", "deepseek_v2", "qwen3_5", "nemotron_h")
NO_BALANCE = "training.expert_balance_loss=0"
JOBS = {
    **dict.fromkeys(PLAIN, NO_BALANCE),
    "mixtral": f"training.expert_balance_loss={BALANCE}",
    "deepseek_v3": f"{NO_BALANCE} model.mtp_layers=1 training.mtp_loss=1",
}


def tokens_and_labels(turns):
    tokens, labels = [], []
    for number, words in enumerate(turns):
        tokens += [ASSISTANT if number % 2 else USER, *words, END]
        labels += [IGNORED, *words, END] if number % 2 else [IGNORED] * (len(words) + 2)
    return tokens, labels


def one_by_one(model, examples, balance=0):
    """Return the loss as transformers' Trainer takes it, and the norm of the gradient."""
    import torch

    from tests.support.tiny_transformers import gradient_norm

    answers = sum(label != IGNORED for _, labels in examples for label in labels)
    loss, routers = 0, []
    for tokens, labels in examples:
        ids = {"input_ids": torch.tensor([tokens]), "use_cache": False}
        loss += model(**ids, labels=torch.tensor([labels]), num_items_in_batch=answers).loss
        if balance:
            routers.append(model(**ids, output_router_logits=True).router_logits)
    penalty = 0
    for layer in zip(*routers, strict=True):
        scores, top_k = torch.cat(layer).softmax(1), model.config.num_experts_per_tok
        chosen = scores.topk(top_k).indices.flatten().bincount(minlength=scores.shape[1])
        penalty += scores.shape[1] * (chosen / chosen.sum() * scores.mean(0)).sum()
    (loss + balance * penalty).backward()
    return loss.item(), gradient_norm(model)


def with_prediction(model, folder, kind, turns):
    """Return that for one question and answer, with a prediction layer that learns the answer."""
    from tests.support import tiny_transformers as tiny

    count, whole_loss, (changes, names) = len(turns[1]) + 1, tiny.loss_of, kind.prediction
    with mock.patch.object(tiny, "loss_of", lambda *x: whole_loss(*(y[:, -count:] for y in x))):
        tokens = tokens_and_labels(turns)[0]
        return tiny.add_prediction_layer(model, folder, kind.config | changes, names, tokens)


@pytest.fixture(scope="module")
def first_steps(tmp_path_factory):
    """Ours and transformers' for each kind. One pack holds all the conversations."""
    from tests.support import tiny_transformers as tiny

    runs, expected = Runs(tmp_path_factory.mktemp("packs")), {}
    for name, keys in JOBS.items():
        kind, folder, chats = KINDS[name], runs.folder / f"{name}-weights", four_chats()
        model = tiny.random_model(kind.config)
        model.save_pretrained(folder, save_original_format=kind.original_format)
        if kind.prediction:
            chats = chats[:1]
            expected[name] = with_prediction(model, folder, kind, chats[0])
        else:
            examples = list(map(tokens_and_labels, chats))
            expected[name] = one_by_one(model, examples, BALANCE if name == "mixtral" else 0)
        out = runs.folder / f"{name}-job"
        words = f"model={folder} mode=sft gpu=cpu gpus=1 seq=64 gbs=2 top=1 {keys} out={out}"
        data = write_chats(runs.folder / f"{name}-chats", chats)
        assert main([*words.split(), *data, "validation.share=0"]) == 0
        runs.add_file(name, out / "recipe.yaml", 1, "steps=1", "checkpoints.save=false")
    runs.start()
    return {name: (runs.metrics(name)[0], expected[name]) for name in JOBS}


def assert_same_step(ours, expected):
    errors = ours["loss"] - expected[0], ours["grad_norm"] / expected[1] - 1
    print("loss {:.1e}, norm {:.1e}".format(*errors))
    assert errors == pytest.approx((0, 0), abs=1e-4)


@pytest.mark.parametrize("name", JOBS)
def test_tiny_models(first_steps, name):
    assert_same_step(*first_steps[name])


def test_a_published_model_through_the_command(tmp_path, monkeypatch):
    import torch
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    pairs = [("Capital of Peru?", "Lima."), ("2 + 2?", "That makes four."), ("Hi", "Hello there!")]
    chats = [
        [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]
        for question, answer in pairs
    ]
    data, out = tmp_path / "chats.jsonl", tmp_path / "job"
    data.write_text("".join(json.dumps({"messages": x}) + "\n" for x in chats))
    words = f"model={folder} mode=sft gpu=cpu gpus=1 seq=96 gbs=1 validation.share=0 data={data}"
    assert main([*words.split(), f"out={out}"]) == 0
    train = f"train recipe={out / 'recipe.yaml'} out={out} steps=1 checkpoints.save=false"
    monkeypatch.setattr("sys.executable", warm_python())
    assert main(train.split()) == 0

    tokenizer, examples = AutoTokenizer.from_pretrained(folder), []
    for messages in chats:
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
        answer = tokenizer.encode(messages[-1]["content"] + tokenizer.eos_token)
        examples.append((prompt.input_ids + answer, [IGNORED] * len(prompt.input_ids) + answer))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # Its padding token also ends each turn, and transformers gives that embedding no gradient.
    model.get_input_embeddings().padding_idx = None
    assert_same_step(metrics(out)[0], one_by_one(model, examples))
