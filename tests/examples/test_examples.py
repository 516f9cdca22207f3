"""The data, schedule and bookkeeping that the example scripts share."""

import json
import shlex
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.support.example_jobs import TINY, megatron_rates, plan
from tests.support.processes import LATE_STOP

pytestmark = pytest.mark.slow  # they import torch
WORDS = [f"w{n}" for n in range(200)]
SPECIAL = {f"{name}_token": f"[{name}]" for name in ("unk", "eos", "cls", "mask")}


def job(tmp_path, settings):
    folder = plan(tmp_path / "job", f"engine=deepspeed model=llama_tiny {TINY} zero=0", settings)
    return folder, json.loads((folder / "training.json").read_text())


def corpus(tmp_path, settings):
    from configurator.examples.example_data import Corpus

    return Corpus(job(tmp_path, settings)[1])


def token_file(prefix, tokens):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
    builder.add_document(torch.tensor(tokens), [len(tokens)])
    builder.finalize(f"{prefix}.idx")
    return prefix


@pytest.fixture
def tokenizer(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    names = [*WORDS, *SPECIAL.values(), "<extra_id_0>", "<extra_id_1>"]
    words = Tokenizer(models.WordLevel({name: n for n, name in enumerate(names)}, "[unk]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, **SPECIAL).save_pretrained(tmp_path / "words")
    (tmp_path / "text.txt").write_text(" ".join(WORDS))
    return f"tokenizer={tmp_path}/words"


@pytest.mark.parametrize("decay", ["cosine", "linear", "constant", "inverse-square-root"])
@pytest.mark.parametrize("warmup", [0, 1, 7])
def test_the_schedule_is_megatrons(tmp_path, decay, warmup):
    from configurator.examples.example_run import learning_rate

    schedule = f"training.schedule.decay={decay} training.schedule.warmup_steps={warmup}"
    folder, settings = job(tmp_path, f"tokens=20k {schedule}")
    rates = [learning_rate(settings, n) for n in range(settings["steps"])]
    assert rates == pytest.approx(megatron_rates(folder), rel=1e-12)


def test_a_blend_gives_each_source_its_share_and_each_window_once_an_epoch(tmp_path):
    first, second = (
        token_file(tmp_path / "a", range(160)),
        token_file(tmp_path / "b", range(512, 832)),
    )
    data = corpus(tmp_path, f"data=[1,{first},2,{second}.bin] training.validation.share=0.1")
    starts = [int(data.sample(n)["input_ids"][0]) for n in range(54)]
    once = [*range(0, 144, 16), *range(512, 800, 16)]
    assert sorted(starts[:27]) == sorted(starts[27:]) == once
    assert starts[:27] != starts[27:]
    assert {data.sample(n, held_out=True)["input_ids"][0] for n in range(9)} == {144, 800, 816}


def test_documents_are_joined_by_the_end_token(tmp_path, tokenizer):
    texts = " ".join(WORDS[:6]), " ".join(WORDS[6:20])
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in texts))
    sample = corpus(tmp_path, f"data={tmp_path}/a.jsonl {tokenizer}").sample(0)
    assert sample["input_ids"].tolist() == [*range(6), 201, *range(6, 15)]


def test_masks_hide_the_recipes_share_of_tokens(tmp_path, tokenizer):
    settings = f"model=bert_tiny data={tmp_path}/text.txt {tokenizer} training.mask_probability=0.4"
    data = corpus(tmp_path, settings)
    samples = [data.sample(n) for n in range(100)]
    assert {(x["labels"] >= 0).sum() for x in samples} == {6}
    assert np.mean([(x["input_ids"] == 203).sum() for x in samples]) == pytest.approx(4.8, abs=0.3)
    assert {x["next_sentence_label"] for x in samples} == {0, 1}


def test_labels_spell_out_the_spans_that_sentinels_replace(tmp_path, tokenizer):
    settings = f"model=t5_tiny data={tmp_path}/text.txt {tokenizer} training.mask_probability=0.4"
    data = corpus(tmp_path, settings)
    for sample in map(data.sample, range(50)):
        inputs, labels = sample["input_ids"], sample["labels"]
        assert (len(inputs), len(labels)) == (16, data.settings["decoder_seq"])
        spans = {labels[0]: labels[1:4], labels[4]: labels[5:8]}
        assert list(spans) == [204, 205]
        text = [token for x in inputs for token in spans.get(x, [x])]
        assert text == list(range(text[0], text[0] + 20))


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.txt", b"w1 w2", "a sample takes 16"),
        ("a.txt", b"\xff\xfe", "UnicodeDecodeError"),
        ("a.jsonl", b'{"words": 1}', "'text'"),
        ("a.idx", b"something else", "not Megatron's"),
        ("no such.txt", None, "No such file"),
    ],
)
def test_unusable_data_is_named(tmp_path, tokenizer, name, content, problem):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=f"{name} cannot be used.*{problem}"):
        corpus(tmp_path, f"data={shlex.quote(str(tmp_path / name))} {tokenizer}")


def test_ids_outside_the_vocabulary_end_the_run(tmp_path):
    with pytest.raises(SystemExit, match="vocab=1024"):
        corpus(tmp_path, f"data={token_file(tmp_path / 'a', [1024] * 16)}").sample(0)


def test_a_checkpoint_of_another_run_is_not_resumed(tmp_path, monkeypatch):
    from configurator.examples.example_run import Run

    folder, settings = job(tmp_path, "")
    monkeypatch.setenv("JOB_DIR", str(folder))
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # pytest keeps its own handlers
    (folder / "checkpoints").mkdir()
    (folder / "checkpoints/latest.json").write_text(json.dumps(settings | {"seed": 7}))
    with pytest.raises(SystemExit, match="seed=7, not 1234"):
        Run().latest_checkpoint()
    (folder / "checkpoints/step-0000003").mkdir()
    (folder / "checkpoints/step-0000003/checkpoint.json").write_text("{}")
    with pytest.raises(SystemExit, match="engine=megatron-core, not deepspeed"):
        Run().latest_checkpoint()


def test_a_stop_does_not_kill_a_rank_that_is_exiting(tmp_path, monkeypatch):
    monkeypatch.setenv("JOB_DIR", str(job(tmp_path, "")[0]))
    rank = "from configurator.examples.example_run import Run; Run()" + LATE_STOP
    assert subprocess.run([sys.executable, "-c", rank]).returncode == 0
