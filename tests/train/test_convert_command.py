"""`configure convert`: where it finds things, what it refuses, and what a kill leaves."""

import errno
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

from configurator.files.checkpoint_folders import Progress, describe, find_checkpoint
from configurator.files.recipe_file import recipe_text
from configurator.huggingface.weight_map import OUTPUT_KEY, weight_map
from configurator.huggingface.weight_names import Naming
from configurator.train.model_origin import kept_files, write_files
from tests.support.jobs import cpu_recipe, recipe_for
from tests.support.warm_python import warm_python
from tests.train.test_convert import assert_same_tensors, loss_in_transformers, tensors_in
from tests.train.test_data import VOCABULARY, write_tokenizer
from tests.train.test_huggingface import TINY_LLAMA, model_in, write_zeros

pytestmark = pytest.mark.slow

CONVERT = "convert checkpoint=run out=model"
GENERATION = {"eos_token_id": [7, 9], "temperature": 0.6, "do_sample": True}


def stacked_weights(model, std):
    """Random weights as Megatron stores them, with all layers and experts under one key."""
    import torch

    tensors = {}
    for key, weight in weight_map(model, Naming(), ()).items():
        shape = (sum(part.shape[0] for part in weight.parts), *weight.parts[0].shape[1:])
        key, is_expert = re.subn(r"experts\.\d+", "experts.experts", key)
        key, is_layer = re.subn(r"layers\.\d+", "layers", key)
        if key not in tensors and not (model.tied and key == OUTPUT_KEY):
            leading = [model.layers] * is_layer + [model.experts] * is_expert
            tensors[key] = torch.randn(*leading, *shape) * std
    return tensors


def save_checkpoint(run, recipe, *, keeps_origin=True, std=0.1):
    """Write what the trainer would, without starting one. Earlier versions kept no origin."""
    from configurator.train.stored_tensors import Box, write_boxes

    folder, init = Path(run, "checkpoints/step-0000003"), recipe.training.init
    folder.mkdir(parents=True)
    tensors = stacked_weights(recipe.model, std)
    tensors |= {f"optimizer.state.exp_avg.{key}": x for key, x in tensors.items()}
    boxes = [Box(key, tuple(x.shape), (0,) * x.ndim, x) for key, x in tensors.items()]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is no process group
        write_boxes(folder, boxes, None)
    if keeps_origin:
        write_files(
            folder, kept_files(recipe, init and (find_checkpoint(Path(init)) or Path(init)))
        )
    describe(folder, recipe, Progress(step=3))
    return folder


def tiny(preset="llama_tiny", model=(), **training):
    return cpu_recipe(preset, 1, model, training)


def from_source(init="source", **training):
    """A Mistral without a window, which a config made from the recipe would call a Llama."""
    if not (source := Path("source")).exists():
        write_tokenizer(source, eos_token="</s>", chat_template="{{ messages[0].content }}")
        config = TINY_LLAMA | {"model_type": "mistral", "sliding_window": None, "eos_token_id": 7}
        (source / "config.json").write_text(json.dumps(config))
        (source / "generation_config.json").write_text(json.dumps(GENERATION))
        write_zeros(source)
    return replace(tiny(init=init, **training), model=model_in(source))


def change_tokenizer(**keys):
    file = Path("source/tokenizer_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def read(name):
    return json.loads(Path("model", name).read_text())


def assert_like_source(source):
    assert (read("config.json")["model_type"], read("config.json")["eos_token_id"]) == (
        "mistral",
        7,
    )
    assert read("generation_config.json") == GENERATION
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert Path("model", name).read_bytes() == Path(source, name).read_bytes()


@pytest.mark.parametrize("path", ["run", "run/checkpoints", "run/checkpoints/step-0000003/"])
def test_any_of_a_runs_folders_names_its_checkpoint(configure, path):
    save_checkpoint("run", tiny())
    code, out, _ = configure(f"convert checkpoint={path} out=a/new/model")
    assert code == 0 and "step-0000003" in out
    assert "names no tokenizer" in out and "without a tokenizer" in out
    assert loss_in_transformers("a/new/model") > 0


def test_shards_load_as_one_file_does_and_nothing_large_is_read(configure, monkeypatch):
    from configurator.train import safetensors_writer
    from configurator.train.stored_tensors import StoredTensors

    recipe = tiny("mixtral_tiny", {"vocab": 301, "ffn": 256})
    save_checkpoint("run", recipe)
    assert configure("convert checkpoint=run out=whole").code == 0
    reads, real = [], StoredTensors.values

    def values(self, chunk, start, stop):
        reads.append((chunk.key, stop - start))
        return real(self, chunk, start, stop)

    monkeypatch.setattr(StoredTensors, "values", values)
    monkeypatch.setattr(safetensors_writer, "SHARD_BYTES", limit := 500_000)
    assert configure(CONVERT).code == 0
    shards = {file.name: file.stat().st_size for file in Path("model").glob("*.safetensors")}
    assert len(shards) > 2 and max(shards.values()) < 1.02 * limit  # with its header
    assert {*read("model.safetensors.index.json")["weight_map"].values()} == {*shards}
    assert_same_tensors("model", "whole")
    assert loss_in_transformers("model") == loss_in_transformers("whole")
    model = recipe.model
    assert not [key for key, _ in reads if "optimizer" in key]
    assert max(count for _, count in reads) == 2 * model.active_ffn * model.hidden  # one expert's


def test_a_chain_of_runs_keeps_its_origin_after_that_has_moved(configure):
    save_checkpoint("first", from_source(tokenizer="source"))
    second = from_source("first")
    Path("source").rename("moved")
    longer = replace(second.model, rope_theta=5e5, max_positions=512)
    save_checkpoint("run", replace(second, model=longer))
    shutil.rmtree("first")
    code, out, _ = configure(CONVERT)
    assert code == 0 and "Warning" not in out
    assert_like_source("moved")
    assert model_in(Path("model")) == replace(longer, name="model")


def test_an_earlier_versions_checkpoint_finds_its_origin_through_init(configure):
    save_checkpoint("first", from_source(tokenizer="source"), keeps_origin=False)
    save_checkpoint("run", from_source("first", tokenizer="source"), keeps_origin=False)
    assert configure(CONVERT).code == 0
    assert_like_source("source")

    Path("source").rename("moved")
    again = f"{CONVERT} overwrite=true"
    code, out, _ = configure(f"{again} tokenizer=moved")
    assert code == 0 and "began from source, which leads to no" in out
    assert (read("config.json")["model_type"], read("config.json")["eos_token_id"]) == ("llama", 1)
    assert configure(f"{again} init=moved").code == 0
    assert_like_source("moved")
    write_zeros(Path("moved"), {"lm_head": None})
    assert "lacks the tensor lm_head" in configure(f"{again} init=moved").err
    Path("moved/model.safetensors").unlink()  # its configs are enough
    assert configure(f"{again} init=moved").code == 0
    assert_like_source("moved")


def test_a_tokenizer_that_has_gone_is_asked_for(configure):
    save_checkpoint("run", tiny(tokenizer=str(Path("gone").absolute())))
    code, _, error = configure(CONVERT)
    assert code == 2 and "gone" in error and "tokenizer=null" in error
    code, out, _ = configure(f"{CONVERT} tokenizer=null")
    assert code == 0 and "Warning" not in out and "without a tokenizer" in out


def test_another_tokenizer_brings_its_own_token_ids(configure):
    """As when a base model learns to chat with its instruct model's template."""
    write_tokenizer(Path("chat"), eos_token="[SEP]")
    Path("chat/chat_template.jinja").write_text("{{ messages }}")
    save_checkpoint("run", from_source(tokenizer="chat"))
    shutil.rmtree("chat")
    assert configure(CONVERT).code == 0
    assert read("generation_config.json")["temperature"] == 0.6
    for name in ("config.json", "generation_config.json"):
        assert read(name)["eos_token_id"] == VOCABULARY.index("[SEP]")
    assert Path("model/chat_template.jinja").read_text() == "{{ messages }}"
    write_tokenizer(Path("edited"), eos_token=VOCABULARY[9])  # one of the origin's end tokens
    assert configure(f"{CONVERT} tokenizer=edited overwrite=true").code == 0
    assert read("generation_config.json")["eos_token_id"] == [7, 9]


@pytest.mark.parametrize(("mode", "ends"), [("finetune", [7, 9]), ("sft", [4, 7, 9])])
def test_a_model_that_learnt_to_chat_stops_at_the_end_of_its_turn(configure, mode, ends):
    """As with Qwen's base models, whose template ends a turn with another token than eos."""
    recipe = from_source(mode=mode)
    template = "{% for x in messages %}[CLS] {{ x.content }} [SEP] {% endfor %}"
    change_tokenizer(sep_token="[SEP]", chat_template=template)
    save_checkpoint("run", recipe)
    assert configure(CONVERT).code == 0
    assert read("generation_config.json")["eos_token_id"] == ends


def test_a_longer_context_raises_the_tokenizers_limit(configure):
    recipe = from_source()
    change_tokenizer(model_max_length=recipe.model.max_positions)
    save_checkpoint("run", replace(recipe, model=replace(recipe.model, max_positions=512)))
    assert configure(CONVERT).code == 0
    assert read("tokenizer_config.json")["model_max_length"] == 512


def test_only_a_precision_that_is_asked_for_rounds(configure):
    import torch
    from safetensors.torch import load_file

    save_checkpoint("run", from_source())
    assert configure("convert checkpoint=run out=exact").code == 0
    assert configure(f"{CONVERT} precision=bf16").code == 0
    exact, rounded = (load_file(f"{x}/model.safetensors") for x in ("exact", "model"))
    assert read("config.json")["dtype"] == "bfloat16"
    assert {(exact[x].dtype, rounded[x].dtype) for x in exact} == {(torch.float32, torch.bfloat16)}
    assert all(torch.equal(exact[x].bfloat16(), rounded[x]) for x in exact)
    save_checkpoint("large", tiny(), std=1e5)
    assert "too large" in configure("convert checkpoint=large out=half precision=fp16").err
    assert not [*Path().glob("*half*")]


def test_overwrite_replaces_the_model_and_keeps_other_files(configure):
    save_checkpoint("run", tiny())
    old = ("model-00001-of-00002.safetensors", "pytorch_model.bin", "tokenizer.json")
    write_files(Path("elsewhere"), dict.fromkeys((*old, "README.md", ".git/HEAD"), b"old"))
    Path("model").symlink_to("elsewhere")
    code, _, error = configure(CONVERT)
    assert code == 2 and "overwrite=true" in error and Path("model", old[0]).exists()
    assert configure(f"{CONVERT} overwrite=true").code == 0
    assert Path("model").is_symlink() and tensors_in("elsewhere")
    assert not any(Path("model", name).exists() for name in old)
    assert Path("model/README.md").read_bytes() == Path("model/.git/HEAD").read_bytes() == b"old"


# Runs the command, which signals itself when it has written five tensors.
SIGNALLED = """
import itertools, os, sys
from configurator.cli.main import main
from configurator.train.safetensors_writer import ShardWriter
real, calls = ShardWriter.write, itertools.count()
def write(*arguments):
    if next(calls) == 5:
        os.kill(os.getpid(), int(sys.argv[1]))
    real(*arguments)
ShardWriter.write = write
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_in_the_middle_leaves_the_old_model(configure, number):
    save_checkpoint("earlier", tiny())
    save_checkpoint("run", tiny())
    assert configure("convert checkpoint=earlier out=model").code == 0
    before, words = tensors_in("model"), f"{CONVERT} overwrite=true"
    reader, terminal = pty.openpty()
    command = [warm_python(), "-c", SIGNALLED, str(int(number)), *words.split()]
    done = subprocess.run(command, stdout=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    assert b"Writing" in os.read(reader, 2**16)  # the bar
    os.close(reader)
    assert done.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert tensors_in("model") == before
    assert len([*Path().glob(".model.*")]) == (number == signal.SIGKILL)
    assert configure(words).code == 0
    assert tensors_in("model") != before and not [*Path().glob(".*")]


def test_a_full_disk_is_refused_early_or_else_loses_nothing(configure, monkeypatch):
    from configurator.train.safetensors_writer import ShardWriter

    save_checkpoint("run", tiny())
    assert configure(CONVERT).code == 0
    before, disk = tensors_in("model"), shutil.disk_usage(".")

    def write(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(ShardWriter, "write", write)
    assert "No space left" in configure(f"{CONVERT} overwrite=true").err
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk._replace(free=100_000))
    assert "its disk has 0.1 MB free" in configure(f"{CONVERT} overwrite=true").err
    assert tensors_in("model") == before and not [*Path().glob(".*")]


def with_recipe(recipe):
    return lambda folder: (folder / "recipe.yaml").write_text(recipe_text(recipe))


def instead(*names, engine=None):
    def replace_run(_):
        shutil.rmtree("run")
        Path("run").mkdir()
        write_files(Path("run"), dict.fromkeys(names, b"3"))
        if engine:
            with_recipe(recipe_for("llama_tiny", 1, engine=engine))(Path("run"))

    return replace_run


ITERATION = ("checkpoints/latest_checkpointed_iteration.txt", "checkpoints/iter_0000003/.metadata")
FOLDERS = {
    "no such folder": lambda _: shutil.rmtree("run"),
    "holds no checkpoint. Name": instead("notes.txt"),
    "no checkpoint yet": instead(engine="megatron-core"),
    "a Hugging Face folder already": instead("config.json"),
    "zero_to_fp32.py": instead(
        "checkpoints/latest.json", "checkpoints/step-3/a", engine="deepspeed"
    ),
    "convert.sh export": instead(*ITERATION, engine="bridge"),
    "Add recipe=": instead(*ITERATION),
    "--ckpt-format torch_dist": instead(
        ITERATION[0], "checkpoints/iter_0000003/mp_rank_00/model_optim_rng.pt", engine="megatron-lm"
    ),
    "iter_0000003 is missing": instead(ITERATION[0], engine="megatron-lm"),
    "may be damaged": lambda folder: os.truncate(folder / ".metadata", 100),
    "ends too early": lambda folder: os.truncate(folder / "__0_0.distcp", 100),
    "a disk of its own": lambda folder: (folder / "__0_0.distcp").unlink(),
    "it lacks decoder.layers.4": with_recipe(tiny(model={"layers": 9})),
    "it also has decoder.layers.1": with_recipe(tiny(model={"layers": 1})),
    "has the shape": with_recipe(tiny(model={"ffn": 32})),
    "an encoder": with_recipe(tiny("bert_tiny")),
    "an encoder-decoder": with_recipe(tiny("t5_tiny")),
}
WORDS = {
    "Name both folders": "convert checkpoint=run",
    "has no meaning for configure convert": f"{CONVERT} tp=2",
    "precision=fp8 cannot be written": f"{CONVERT} precision=fp8",
    "holds a job or its checkpoints": "convert checkpoint=run out=run overwrite=true",
    "holds the working folder": "convert checkpoint=run out=. overwrite=true",
    "is a file": "convert checkpoint=run out=run/checkpoints/step-0000003/recipe.yaml",
    "taken for a checkpoint": "convert checkpoint=run out=run/checkpoints/step-0000004",
    "has a recipe of its own": f"{CONVERT} recipe=run",
    "init=nowhere: there is no such folder": f"{CONVERT} init=nowhere",
    "The tokenizer run": f"{CONVERT} tokenizer=run",
}


@pytest.mark.parametrize("message", [*FOLDERS, *WORDS])
def test_a_refusal_names_its_cause_and_writes_nothing(configure, message):
    FOLDERS.get(message, Path)(save_checkpoint("run", tiny()))
    before = sorted(Path().rglob("*"))
    code, _, error = configure(WORDS.get(message, CONVERT))
    assert code == 2 and message in error, error
    assert sorted(Path().rglob("*")) == before
