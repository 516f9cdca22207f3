"""Weights go in and come out bit for bit, and after training give our loss in transformers."""

import functools
import json
import shutil
import tarfile
from pathlib import Path

import pytest

from configurator.cli.main import main
from configurator.files.checkpoint_folders import find_checkpoint, folder_of_step
from configurator.megatron.releases import NEWEST, OLDEST
from tests.engines import test_megatron_lm_training as megatron_lm
from tests.support.many_runs import Runs
from tests.train.test_data import write_indexed
from tests.train.test_huggingface import SEQ, TEXT
from tests.train.test_huggingface_architectures import (
    EP,
    KINDS,
    ON_RELEASE,
    PP,
    TOKENS,
    TP,
    Kind,
    of_type,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("convert")]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 301}
GPT2 |= {"bos_token_id": 1, "eos_token_id": 2}
DEEP = of_type("llama", num_hidden_layers=5, tie_word_embeddings=True)
DENSE = {
    "llama": Kind(of_type("llama"), "tp=2 sequence_parallel=true"),
    "tied_and_uneven": Kind(DEEP, PP),
    "interleaved": Kind(DEEP | {"num_hidden_layers": 4}, "pp=2 vpp=2 mbs=1"),
    "zero_0": Kind(of_type("llama"), "tp=1 pp=1 cp=1 zero=0"),
    "zero_1": Kind(of_type("mistral"), "tp=1 pp=1 cp=1 zero=1"),
    "split_experts": Kind(of_type("mixtral", num_local_experts=4), "tp=2 ep=1 etp=2"),
    "gpt2": Kind(GPT2, TP),
    "qwen2": Kind(of_type("qwen2"), PP),
    "qwen3": Kind(of_type("qwen3", head_dim=16), TP),
}
IN_16_BITS = {
    "bf16": Kind(KINDS["qwen3_next"].config, f"{EP} precision=bf16"),
    "fp16": Kind(of_type("llama"), f"{TP} precision=fp16"),
}
ALL_KINDS = KINDS | DENSE | IN_16_BITS
NAMES = {OLDEST: [*ON_RELEASE[OLDEST], *DENSE, *IN_16_BITS], NEWEST: ON_RELEASE[NEWEST]}
CASES = [(release, name) for release, names in NAMES.items() for name in names]
# fp16 skips its first steps, while its loss scale comes down.
TRAINED = [x for x in CASES if x[1] != "fp16"] + [(OLDEST, "from_scratch"), (OLDEST, "longer")]
FORMATS, FEW_TOKENS = ("format-1", "format-2"), [token % 128 for token in TOKENS]
JOB = f"gpu=cpu gpus=2 seq={SEQ} gbs=2 top=1 model.dropout=0"
JOB += " model.attention_dropout=0 training.schedule.warmup_steps=0"


def tensors_in(folder):
    """Each tensor's type, shape and bytes."""
    import torch
    from safetensors.torch import load_file

    files = [load_file(file) for file in Path(folder).glob("*.safetensors")]
    assert files
    return {
        name: (x.dtype, x.shape, x.flatten().view(torch.uint8).numpy().tobytes())
        for tensors in files
        for name, x in tensors.items()
    }


def assert_same_tensors(folder, other):
    ours, theirs = tensors_in(folder), tensors_in(other)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if ours[name] != theirs[name]] == []


def loss_in_transformers(folder, tokens=TOKENS, unread=()):
    """`unread` are the beginnings of the names of prediction layers, which it does not build."""
    import torch

    from tests.support.tiny_transformers import auto_class

    auto = auto_class(json.loads(Path(folder, "config.json").read_text()))
    model, report = auto.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    unexpected = [name for name in report["unexpected_keys"] if not name.startswith(unread)]
    assert not (report["missing_keys"] or report["mismatched_keys"] or unexpected), report
    ids = torch.tensor([tokens[: SEQ + 1]])
    with torch.no_grad():
        logits = model.eval()(input_ids=ids[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits[0], ids[0, 1:]).item()


def converted(run, step, *words):
    out = run.parent / f"{run.name}-model-{step}"
    checkpoint = folder_of_step(run / "checkpoints", step)
    assert main(["convert", f"checkpoint={checkpoint}", f"out={out}", *words]) == 0
    return out


def add_run(runs, name, keys, mode="finetune"):
    """It saves its initial weights and those after step 1, whose loss is that of step 2."""
    job = runs.folder / f"job-{name}"
    assert main(f"{JOB} mode={mode} {keys} out={job}".split()) == 0, name
    for steps in (0, 2):
        runs.add_file(name, job / "recipe.yaml", 2, f"steps={steps}", "checkpoints.every_steps=1")


def add_run_from_archive(runs, name):
    with tarfile.open(Path(__file__).parents[1] / f"data/checkpoint-{name}.tar.xz") as archive:
        archive.extractall(runs.folder, filter="data")
    model = vars(find_checkpoint(runs.folder / name).recipe.model)
    sizes = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab", "max_positions")
    keys = " ".join(f"model.{size}={model[size]}" for size in sizes)
    data = write_indexed(runs.folder / "few", [FEW_TOKENS])
    add_run(runs, f"from-{name}", f"model=gpt3_tiny {keys} init={runs.folder / name} data={data}")


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    """Kinds take turns to be stored in fp32 and in bf16, while a CPU trains in fp32."""
    import torch

    from tests.support import tiny_transformers as tiny

    @functools.cache
    def write(name):
        kind, folder = ALL_KINDS[name], tmp_path_factory.mktemp(name)
        in_turn = torch.bfloat16 if list(ALL_KINDS).index(name) % 2 else torch.float32
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(name, in_turn)
        model = tiny.random_model(kind.config).to(torch.float32 if kind.prediction else dtype)
        model.save_pretrained(folder, save_original_format=kind.original_format)
        if kind.prediction:
            changes, names = kind.prediction
            tiny.add_prediction_layer(model, folder, kind.config | changes, names, TOKENS)
        return folder

    return write


@pytest.fixture(scope="module")
def runs_on(source_of, tmp_path_factory):
    @functools.cache
    def start(release):
        runs = Runs(tmp_path_factory.mktemp("runs"), release=release)
        data = f"data={write_indexed(runs.folder / 'data', [TOKENS])} lr=0.003"
        for name in NAMES[release]:
            kind = ALL_KINDS[name]
            depth = f"model.mtp_layers={1 if kind.prediction else 0}"
            add_run(runs, name, f"model={source_of(name)} {data} {depth} {kind.layout or TP}")
        if release == OLDEST:
            add_run(runs, "from_scratch", f"model=mixtral_tiny {data} {EP}", "pretrain")
            longer = "model.rope_theta=50000 model.max_positions=256"
            add_run(runs, "longer", f"model={source_of('llama')} {data} {PP} {longer}")
            for name in FORMATS:
                add_run_from_archive(runs, name)
        runs.start()
        return runs

    return start


@pytest.mark.parametrize(("release", "name"), CASES)
def test_in_and_out_without_a_step_is_bit_for_bit_the_same(source_of, runs_on, release, name):
    assert_same_tensors(converted(runs_on(release).folder / name, 0), source_of(name))


@pytest.mark.parametrize(("release", "name"), TRAINED)
def test_after_a_step_transformers_gives_our_loss(runs_on, release, name):
    runs, kind = runs_on(release), ALL_KINDS.get(name)
    before, after = (line["loss"] for line in runs.metrics(name))
    unread = tuple(kind.prediction[1].values()) if kind and kind.prediction else ()
    error = loss_in_transformers(converted(runs.folder / name, 1), unread=unread) - after
    print(f"{name} on {release}: {error:.1e}")
    # transformers computes in fp32 here, so a bf16 run differs by its own rounding.
    tolerance = 0.02 if name == "bf16" else 1e-4
    assert abs(error) < tolerance < abs(after - before) / 3


@pytest.mark.parametrize("name", IN_16_BITS)
def test_a_run_in_16_bits_is_written_in_them(runs_on, name):
    out = converted(runs_on(OLDEST).folder / name, 2)
    dtype = {"bf16": "bfloat16", "fp16": "float16"}[name]
    assert json.loads((out / "config.json").read_text())["dtype"] == dtype
    assert str(tensors_in(out)["lm_head.weight"][0]) == f"torch.{dtype}"


def test_the_vision_tower_is_kept_while_its_folder_is_known(source_of, runs_on, tmp_path, capsys):
    source, run = source_of("qwen3_5_moe"), runs_on(OLDEST).folder / "qwen3_5_moe"
    tower = {name: x for name, x in tensors_in(source).items() if "visual" in name}
    moved = source.rename(tmp_path / "moved")
    try:
        text_only = converted(run, 2)
        assert "no longer holds the weights" in capsys.readouterr().out
        assert tower and tower.keys().isdisjoint(tensors_in(text_only))
        loss = loss_in_transformers(text_only)
        whole = converted(run, 2, f"init={moved}", "overwrite=true")
    finally:
        moved.rename(source)
    assert tower.items() < tensors_in(whole).items()
    assert loss_in_transformers(whole) == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize("name", FORMATS)
def test_checkpoints_of_earlier_versions_convert(runs_on, name):
    """A run that begins from one has its loss, and saves the same weights in today's format."""
    runs = runs_on(OLDEST)
    out = converted(runs.folder / name, 2)
    assert_same_tensors(out, converted(runs.folder / f"from-{name}", 0))
    loss = runs.metrics(f"from-{name}")[0]["loss"]
    assert loss_in_transformers(out, FEW_TOKENS) == pytest.approx(loss, abs=1e-5)


def test_a_published_model_goes_in_and_out(tmp_path):
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    source = Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    tokens = AutoTokenizer.from_pretrained(source)(TEXT, add_special_tokens=False).input_ids
    runs, data = Runs(tmp_path), write_indexed(tmp_path / "data", [tokens])
    add_run(runs, "run", f"model={source} data={data} {PP} lr=1e-5")
    try:
        runs.start()
        untrained, trained = (converted(tmp_path / "run", step) for step in (0, 1))
        assert_same_tensors(untrained, source)
        for name in ("config.json", "generation_config.json"):
            assert json.loads((untrained / name).read_text()) == json.loads(
                (source / name).read_text()
            )
        for name in ("tokenizer.json", "tokenizer_config.json"):
            assert (trained / name).read_bytes() == (source / name).read_bytes()
        before, after = (line["loss"] for line in runs.metrics("run"))
        error = loss_in_transformers(trained, tokens) - after
        print(f"{SMOLLM}: {error:.1e}")
        assert abs(error) < 1e-4 and before - after > 0.01
    finally:
        shutil.rmtree(tmp_path)  # 6 GB


@pytest.mark.skipif(not megatron_lm.CHECKOUT, reason="MEGATRON_LM names no checkout")
def test_a_checkpoint_of_megatron_lm_converts_beside_its_recipe(configure):
    data = write_indexed(Path("data").absolute(), [TOKENS[:SEQ]] * 200)  # all samples are alike
    job = "model=mixtral_tiny engine=megatron-lm gpu=cpu gpus=2 tp=2 ep=2 model.init_std=0.1"
    job += f" seq={SEQ} gbs=2 data={data} checkpoints.every_steps=2 training.validation.share=0"
    assert configure(f"{job} training.schedule.warmup_steps=0 out=job").code == 0
    losses = megatron_lm.losses_of(megatron_lm.launch("--exit-interval", "3"))
    assert "iter_0000003" in configure("convert checkpoint=job out=latest").out
    assert configure("convert checkpoint=job/checkpoints/iter_0000002 out=model").code == 0
    loss = loss_in_transformers("model", [*TOKENS[:SEQ], TOKENS[0]])
    assert loss == pytest.approx(losses[3], abs=1e-4) and losses[1] - loss > 0.01
