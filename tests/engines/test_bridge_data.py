"""A job for Bridge packs its conversations by itself, and Bridge's own loaders read them."""

import itertools
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest

from configurator.chats import for_bridge
from configurator.engines import engine_for
from configurator.engines.bridge_data import SETTINGS_FILE
from configurator.engines.command import Under
from configurator.recipes.schema import DataSource, Validation
from tests.support.chats import (
    TEMPLATES,
    VOCAB,
    chat,
    counted_labels,
    counted_labels_in,
    random_chats,
    tokenizer_with,
    write_lines,
)
from tests.support.real_bridge.client import ask_bridge, request_for
from tests.support.real_megatron.jobs import job

SEQ, SAMPLES = 256, 200
MANY, FEW = random_chats(60), random_chats(3, seed=1)
# As Llama's does, it ends with the end-of-text token, which Bridge takes for padding.
ENDS_WITH_EOS = TEMPLATES["marked"].replace("{{ '\n' }}", "{{ '' if loop.last else '\n' }}")


def sft(*data, layout=None, **training):
    sources = tuple(x if isinstance(x, DataSource) else DataSource(path=x) for x in data)
    training = {"seq": SEQ, "gbs": 4, "tokens": 400 * SEQ, "data": sources} | training
    recipe = job("llama_tiny", 1, model={"vocab": VOCAB}, engine="bridge", mode="sft", **training)
    layout = replace(recipe.layout, mbs=1, **layout or {})
    gpus = layout.tp * layout.cp
    return replace(recipe, layout=layout, cluster=replace(recipe.cluster, gpus=gpus))


def write_job(recipe, folder):
    command = engine_for(recipe).command(recipe)
    for name, text in command.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return command


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("it's home")
    tokenizer_with().save_pretrained(folder / "tuned")
    tokenizer_with(ENDS_WITH_EOS).save_pretrained(folder / "eos")
    write_lines(folder / "many $x.jsonl", [*MANY, "{", chat("a " * SEQ, "b")])
    write_lines(folder / "few.jsonl", FEW)
    return folder


def prepare_here(folder, home):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setattr(sys, "argv", ["for_bridge", str(folder / SETTINGS_FILE)])
        patch.setattr(for_bridge, "log", mock.Mock())  # or its level would outlast the test
        patch.setattr("logging.basicConfig", mock.Mock())
        for_bridge.main()


@pytest.fixture(scope="module")
def read(home):
    many = {"tokenizer": "tuned", "validation": Validation(share=0.1)}
    eos = many | {"tokenizer": "./eos"}
    recipes = {
        "plain": sft("many $x.jsonl", **many),
        "tp": sft("many $x.jsonl", layout={"tp": 2, "sequence_parallel": True}, **eos),
        "cp": sft("many $x.jsonl", layout={"cp": 2}, **eos),
        "growing": sft("many $x.jsonl", batch_schedule=((0, 2), (20 * SEQ, 4)), **many),
        "few": sft("few.jsonl", tokenizer="tuned", gbs=8),
        "blend": sft(DataSource(path="few.jsonl", weight=3), "many $x.jsonl", **many),
        "synthetic": sft(validation=Validation(share=0)),
    }
    requests = []
    for name, recipe in recipes.items():
        write_job(recipe, home / name)
        prepare_here(home / name, home)
        samples = 1000 if name == "blend" else SAMPLES
        request = request_for(
            recipe, probe="tests.support.real_bridge_chats:batches", samples=samples
        )
        request["env"] |= {"JOB_DIR": str(home / name), "PWD": str(home)}
        requests.append(request)
    replies = dict(zip(recipes, ask_bridge(requests), strict=True))
    for reply in replies.values():
        assert reply["error"] is None, reply["trace"]
    return {name: reply["probe"] for name, reply in replies.items()}


def packs_in(samples):
    return [
        counted_labels_in(x["tokens"], x["labels"], x["loss_mask"], x["cu_seqlens_q"])
        for x in samples
    ]


def conversations_in(samples):
    return set(itertools.chain(*packs_in(samples)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "tp", "cp", "growing"])
def test_bridge_reads_the_tokens_masks_and_boundaries_of_transformers(read, name):
    train, validation, test = read[name]
    assert conversations_in(train) == set(map(counted_labels, MANY[:54]))
    assert conversations_in(validation) == set(map(counted_labels, MANY[54:]))
    assert test is None


@pytest.mark.slow
def test_packs_have_one_length_and_no_gaps(read):
    for name, (train, validation, _) in read.items():
        for sample in (*train, *(validation or ())):
            bounds = sample["cu_seqlens_q"]
            assert len(sample["tokens"]) == bounds[-1] == SEQ, name
            assert sample.get("cu_seqlens_q_padded", bounds) == bounds, name
            sequences = (range(stop - start) for start, stop in itertools.pairwise(bounds))
            assert sample["position_ids"] == list(itertools.chain(*sequences)), name
    assert {bound % 4 for sample in read["cp"][0] for bound in sample["cu_seqlens_q"]} == {0}


@pytest.mark.slow
def test_small_blended_and_synthetic_data(read):
    few = set(map(counted_labels, FEW))
    assert conversations_in(read["few"][0]) == few
    assert Counter(pack[0] in few for pack in packs_in(read["blend"][0])) == {True: 750, False: 250}
    assert all(packs_in(read["synthetic"][0])) and read["synthetic"][1] is None


@pytest.mark.slow
def test_changed_data_is_packed_again_and_bad_data_stops_the_job(home, tmp_path):
    data, packs = tmp_path / "own.jsonl", tmp_path / for_bridge.FOLDER / for_bridge.TRAINING_FILE
    write_job(sft(str(data), tokenizer="tuned"), tmp_path)
    with pytest.raises(SystemExit, match=r"own\.jsonl.*can read the data"):
        prepare_here(tmp_path, home)
    versions = []
    for records in (FEW, FEW, MANY):
        write_lines(data, records)
        prepare_here(tmp_path, home)
        versions.append((packs.stat().st_ino, packs.read_bytes()))
    assert versions[0] == versions[1] and versions[1][1] != versions[2][1]
    write_lines(data, [chat("a")])
    with pytest.raises(SystemExit, match="no conversation to train on"):
        prepare_here(tmp_path, home)


@pytest.mark.slow
def test_two_nodes_pack_at_once_without_our_package(home, tmp_path):
    command = write_job(sft("many $x.jsonl", tokenizer="tuned"), tmp_path)
    (tmp_path / command.python_path[0] / "configurator.py").write_text("raise ImportError")
    [words] = command.preparations
    words = [str(tmp_path / x.name) if isinstance(x, Under) else x for x in words]
    env = os.environ | {"PYTHONPATH": str(tmp_path / command.python_path[0])}
    nodes = [
        subprocess.Popen(
            [sys.executable, *words[1:]], cwd=home, env=env, stderr=subprocess.PIPE, text=True
        )
        for _ in range(2)
    ]
    logs = [node.communicate()[1] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], logs
    assert sorted("reusing the index" in log for log in logs) == [False, True]
    for log in logs:
        assert "many $x.jsonl: line 61: malformed" in log and "passes over them" in log
    assert (tmp_path / for_bridge.FOLDER / for_bridge.VALIDATION_FILE).is_file()


def test_megatron_lm_is_plan_only_and_names_the_engines():
    recipe = job("llama_tiny", mode="sft")
    assert any("engine=megatron-core or bridge" in x for x in engine_for(recipe).support(recipe)[1])
