"""The trainer's data. Start-up dominates, so one pair of ranks builds every case; see `_rank`."""

import json
import logging.handlers
import os
import pickle
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from configurator.errors import InputError
from configurator.recipes.schema import DataSource, Validation
from configurator.train.data_files import check_data
from configurator.train.text_files import PIECE_CHARACTERS, read_pieces
from tests.support.jobs import recipe_for
from tests.support.warm_python import warm_python

SAMPLES = 300
FAR = 10**13
WORDS = [f"w{number}" for number in range(200)]
VOCABULARY = ["<pad>", "</s>", "<unk>", "[CLS]", "[SEP]", "[MASK]", "."]
VOCABULARY += [f"<extra_id_{number}>" for number in range(3)] + WORDS
EOS, CLS, SEP, MASK, SENTINELS, FIRST_WORD = 1, 3, 4, 5, (7, 8, 9), 10
SENTENCE = " ".join(WORDS[:9]) + " . "


def recipe(*data, preset="llama_tiny", model=(), **training):
    sources = [x if isinstance(x, DataSource) else DataSource(path=str(x)) for x in data]
    return recipe_for(preset, 1, model=model, data=tuple(sources), **training)


def write_indexed(prefix, documents):
    lengths = np.array([len(document) for document in documents], "<i4")
    offsets = (2 * (lengths.cumsum() - lengths)).astype("<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(lengths), len(lengths) + 1)
    boundaries = np.arange(len(lengths) + 1, dtype="<i8")
    Path(f"{prefix}.idx").write_bytes(header + b"".join(map(bytes, (lengths, offsets, boundaries))))
    np.concatenate(documents).astype("<u2").tofile(f"{prefix}.bin")
    return prefix


def write_tokenizer(folder, **special):
    folder.mkdir()
    words = {word: number for number, word in enumerate(VOCABULARY)}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "<unk>"}
    rules = {"added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", **special}
    (folder / "tokenizer.json").write_text(json.dumps(rules))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_read_alike_however_they_were_saved(tmp_path, encoding, newline):
    text, lines = tmp_path / "a.txt", tmp_path / "a.jsonl"
    text.write_text("café\nau lait\n", encoding, newline=newline)
    lines.write_text('{"text": "café\u2028"}\n\n{"text": "b"}', encoding, newline=newline)
    assert list(read_pieces(text)) == [("café\nau lait\n", True)]
    assert list(read_pieces(lines)) == [("café\u2028", True), ("b", True)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_corpus_with_hardly_any_ascii_needs_no_byte_order_mark(tmp_path, encoding):
    text = "1 " + "模型的训练数据" * 500
    (tmp_path / "a.txt").write_text(text, encoding)
    (tmp_path / "a.jsonl").write_text(f'{{"text": "{text}"}}', encoding)
    for name in ("a.txt", "a.jsonl"):
        assert list(read_pieces(tmp_path / name)) == [(text, True)]


@pytest.mark.parametrize("unit", ["a line\n", "word ", "x"])
def test_a_long_text_comes_in_pieces_and_loses_nothing(tmp_path, unit):
    (path := tmp_path / "long.txt").write_text(unit * 50_000)
    texts, ends = zip(*read_pieces(path), strict=True)
    assert "".join(texts) == unit * 50_000
    assert max(map(len, texts)) <= PIECE_CHARACTERS + 1
    assert ends == (False,) * (len(ends) - 1) + (True,)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3 is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', 'line 2 has no string under "text"'),
        ("a.jsonl", b"[1]", "line 1 has no string"),
        ("a.txt", b"a\n" * 20_000 + b"caf\xe9", "line 20001 is not UTF-8"),
        ("a.txt", "abc".encode("utf-16")[:-1], "breaks off"),
    ],
    ids=["cut", "key", "list", "ansi", "half"],
)
def test_broken_text_is_refused_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(read_pieces(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.txt", "missing.txt: No such file"),
        ("empty.txt", "is empty"),
        (".", "not a plain file"),
        ("text.txt", "needs a tokenizer"),
        ("short_bin", "short_bin.bin is truncated: it has 10 of 200 bytes"),
        ("short_idx.bin", "short_idx.idx is truncated"),
        ("alone.idx", "alone.bin: No such file"),
        ("other", "not a Megatron index"),
    ],
)
def test_bad_files_are_refused_before_any_rank_starts(tmp_path, name, message):
    for prefix in ("short_bin", "short_idx", "alone", "other"):
        write_indexed(tmp_path / prefix, [range(100)])
    os.truncate(tmp_path / "short_bin.bin", 10)
    os.truncate(tmp_path / "short_idx.idx", 40)
    (tmp_path / "alone.bin").unlink()
    (tmp_path / "other.idx").write_text("something else")
    (tmp_path / "empty.txt").touch()
    (tmp_path / "text.txt").write_text("words")
    with pytest.raises(InputError, match=message):
        check_data(recipe(tmp_path / name, tokenizer=None))


@pytest.mark.slow
def test_the_quick_checks_import_no_torch():
    modules = "configurator.train.data_files, configurator.huggingface.weight_files"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def cases_in(folder):
    google = write_tokenizer(folder / "google", eos_token="</s>")
    bert = write_tokenizer(folder / "b", cls_token="[CLS]", sep_token="[SEP]", mask_token="[MASK]")
    files = {
        "a.jsonl": (json.dumps({"text": SENTENCE * 12}) + "\n") * 200,
        "broken.jsonl": '{"text": "w1"}\n{"text": w2}',
        "one.txt": SENTENCE * 20,
        "word.txt": "w1",
        "blank.txt": " \n\n",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "windows.txt").write_text(files["one.txt"] + "\n", "utf-16", newline="\r\n")
    lines, one = folder / "a.jsonl", folder / "one.txt"
    numbered = write_indexed(folder / "numbered", [[n] * 64 for n in range(100)])
    high = write_indexed(folder / "high", [[500] * 100] * 100)
    llama, t5 = recipe(), {"preset": "t5_tiny", "tokenizer": google}
    return {
        "llama_tiny": llama,
        "bert_tiny": recipe(preset="bert_tiny"),
        "t5_tiny": recipe(preset="t5_tiny"),
        "long run": recipe(tokens=15 * 10**12, gbs=3),
        "other seed": replace(llama, training=replace(llama.training, seed=2**31 - 1)),
        "numbered": recipe(numbered, validation=Validation(share=0.1)),
        "suffix": recipe(f"{numbered}.bin", validation=Validation(share=0.1)),
        "no share": recipe(numbered, validation=Validation(share=0)),
        "blend": recipe(DataSource(path=str(high), weight=3), numbered),
        "jsonl": recipe(lines, tokenizer=google),
        "again": recipe(lines, tokenizer=google),
        "one": recipe(one, tokenizer=google),
        "windows": recipe(folder / "windows.txt", tokenizer=google),
        "bert text": recipe(lines, preset="bert_tiny", tokenizer=bert),
        "bert one": recipe(one, preset="bert_tiny", tokenizer=bert, mask_probability=0.01),
        "t5 text": recipe(lines, **t5),
        "t5 crowded": recipe(one, **t5, mask_probability=0.9, decoder_seq=6, seed=2**31 - 1),
        "line 2 is not JSON": recipe(folder / "broken.jsonl", tokenizer=google),
        "has 2 tokens": recipe(folder / "word.txt", tokenizer=google),
        "empty but for white space": recipe(folder / "blank.txt", tokenizer=google),
        "token id 500": recipe(high, model={"vocab": 500}),
        "has 210 tokens": recipe(one, tokenizer=google, model={"vocab": 128}),
        "cannot be loaded": recipe(one, tokenizer=str(folder / "nowhere")),
        "no mask token": recipe(one, preset="bert_tiny", tokenizer=google),
        "no document that": recipe(folder / "word.txt", preset="bert_tiny", tokenizer=bert),
    }


def _rank(folder, rank):
    import torch.distributed as dist

    from configurator.train.data import build_corpus

    def stacked(dataset):
        dataset = pickle.loads(pickle.dumps(dataset))
        samples = [dataset[index] for index in (*range(SAMPLES), FAR)]
        return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}

    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    log, handler = logging.getLogger("configurator"), logging.handlers.BufferingHandler(100)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    results = {}
    for name, case in pickle.loads((folder / "cases").read_bytes()).items():
        try:
            train, validation = build_corpus(case, folder / "cache")
            result = {"train": stacked(train), "validation": validation and stacked(validation)}
        except InputError as error:
            result = {"error": str(error)}
        results[name] = result | {"log": " ".join(line.getMessage() for line in handler.buffer)}
        handler.flush()
    (folder / f"rank{rank}").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


def built_by_two_ranks(folder, cases):
    (folder / "cases").write_bytes(pickle.dumps(cases))
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    started = [
        subprocess.Popen(
            [warm_python(), "-m", __name__, folder, n], env=env, cwd=Path(__file__).parents[2]
        )
        for n in "01"
    ]
    try:
        assert [process.wait(timeout=170) for process in started] == [0, 0]
    finally:
        for process in started:
            process.kill()
    assert not list((folder / "cache").glob(".*")), "a draft was left behind"
    return [pickle.loads((folder / f"rank{n}").read_bytes()) for n in "01"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return built_by_two_ranks(folder, cases_in(folder))


@pytest.fixture
def built(ranks):
    return ranks[0]


@pytest.mark.slow
def test_ranks_agree_and_every_sample_can_be_trained_on(ranks):
    for name, result in ranks[0].items():
        np.testing.assert_equal({**result, "log": ""}, ranks[1][name])
        for samples in filter(None, (result.get("train"), result.get("validation"))):
            assert all(0 <= array.min() <= array.max() < 1024 for array in samples.values()), name
            assert samples["loss_mask"].any(axis=1).all(), name


@pytest.mark.slow
def test_bad_data_is_refused_with_its_cause(built):
    errors = {name: result["error"] for name, result in built.items() if "error" in result}
    assert len(errors) == 8, errors
    assert all(cause in message for cause, message in errors.items()), errors


@pytest.mark.slow
def test_samples_depend_on_the_seed_and_not_on_the_run(built):
    for name, same in (("llama_tiny", "long run"), ("numbered", "suffix"), ("one", "windows")):
        np.testing.assert_equal(built[name]["train"], built[same]["train"])
    assert (built["llama_tiny"]["train"]["tokens"] != built["other seed"]["train"]["tokens"]).any()


@pytest.mark.slow
def test_each_epoch_has_every_sample_once_in_a_fresh_order(built):
    first, second, third = built["numbered"]["train"]["tokens"][: 3 * 89, 0].reshape(3, 89).tolist()
    assert len(set(first)) == 89
    assert sorted(first) == sorted(second) == sorted(third)
    assert first != second != third


@pytest.mark.slow
def test_validation_is_held_out(built):
    assert built["numbered"]["train"]["labels"].max() == 89
    assert set(built["numbered"]["validation"]["labels"].flat) == set(range(90, 100))
    assert (built["no share"]["validation"], built["no share"]["log"]) == (None, "")
    for name in ("one", "bert one"):
        assert built[name]["validation"] is None
        assert "too small to hold out" in built[name]["log"]


@pytest.mark.slow
def test_a_blend_follows_its_weights(built):
    assert (built["blend"]["train"]["tokens"][:SAMPLES, 0] == 500).sum() == SAMPLES * 3 // 4


@pytest.mark.slow
def test_text_is_indexed_once_with_an_end_to_each_document(built):
    assert built["jsonl"]["log"].startswith("indexed")
    assert f"{200 * 121:,} tokens" in built["jsonl"]["log"]
    assert built["again"]["log"].startswith("reusing")
    tokens, labels = (built["jsonl"]["train"][key] for key in ("tokens", "labels"))
    assert (tokens[:, 1:] == labels[:, :-1]).all()
    assert set(labels[tokens == EOS]) == {FIRST_WORD}


@pytest.mark.slow
def test_bert_predicts_masked_tokens(built):
    samples = built["bert text"]["train"]
    tokens, chosen = samples["tokens"], samples["loss_mask"] == 1
    assert (tokens[:, 0] == CLS).all()
    assert (np.where(chosen, 0, tokens) == SEP).sum(axis=1).tolist() == [2] * (SAMPLES + 1)
    assert chosen.sum() / samples["padding_mask"].sum() == pytest.approx(0.15, abs=0.015)
    assert (tokens[chosen] == MASK).mean() == pytest.approx(0.8, abs=0.05)
    assert {VOCABULARY[label] for label in samples["labels"][chosen]} == set(SENTENCE.split())
    assert samples["is_random"].mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
def test_masks_change_with_the_epoch(built):
    assert len(np.unique(built["bert one"]["train"]["loss_mask"], axis=0)) > 30


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5 text", "t5 crowded"])
def test_t5_spans_restore_the_text(built, name):
    samples = built[name]["train"]
    assert (samples["decoder_tokens"][:, 0] == 0).all()
    assert samples["decoder_padding_mask"][:, 0].all()
    for row, tokens in enumerate(samples["tokens"]):
        *labels, last = samples["labels"][row][samples["loss_mask"][row] == 1]
        assert (labels[0], last) == (SENTINELS[0], EOS)
        assert samples["decoder_tokens"][row][1 : len(labels) + 1].tolist() == labels
        parts = np.split(labels, np.flatnonzero(np.isin(labels, SENTINELS)))[1:]
        spans = {part[0]: part[1:] for part in parts}
        real = tokens[samples["padding_mask"][row] == 1]
        text = " ".join(VOCABULARY[x] for token in real for x in spans.get(token, [token]))
        assert (SENTENCE * 12).startswith(text)


if __name__ == "__main__":
    _rank(Path(sys.argv[1]), int(sys.argv[2]))
