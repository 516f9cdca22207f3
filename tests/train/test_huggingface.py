"""Hugging Face weights give transformers' loss in our trainer, or are refused with a reason."""

import json
import math
import os
import shutil
import subprocess
from dataclasses import replace

import pytest

from configurator.errors import InputError
from configurator.huggingface.reading import read_huggingface
from configurator.huggingface.weight_files import check_weights
from configurator.huggingface.weight_map import weight_map
from configurator.huggingface.weight_names import naming_of
from tests.support.warm_python import warm_python
from tests.train.test_data import write_indexed

SEQ = 32
# Between one and two sequences, so that every sample is its first SEQ + 1 tokens.
TEXT = (
    "The river rises in the hills above the town and runs south for forty miles. In spring it "
    "floods the low fields, and the farmers move their cattle to higher ground until the water "
    "has gone down again."
)
TINY_LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "intermediate_size": 96,
    "vocab_size": 301,  # so that every tp pads it
    "max_position_embeddings": 64,
}
LLAMA_SHAPES = {
    "input_layernorm": [64],
    "post_attention_layernorm": [64],
    "self_attn.q_proj": [64, 64],
    "self_attn.k_proj": [32, 64],
    "self_attn.v_proj": [32, 64],
    "self_attn.o_proj": [64, 64],
    "mlp.gate_proj": [96, 64],
    "mlp.up_proj": [96, 64],
    "mlp.down_proj": [64, 96],
}


def model_in(folder):
    return read_huggingface(str(folder))[0].model


def write_zeros(folder, changes=()):
    shapes = {f"model.layers.{n}.{k}": shape for n in (0, 1) for k, shape in LLAMA_SHAPES.items()}
    shapes |= {"model.embed_tokens": [301, 64], "model.norm": [64], "lm_head": [301, 64]}
    write_shapes(folder, {f"{k}.weight": x for k, x in (shapes | dict(changes)).items() if x})


def write_shapes(folder, shapes, dtype="F32"):
    header, size = {}, 0
    for name, shape in shapes.items():
        offsets = [size, size := size + 4 * math.prod(shape)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(size))


def mapped_shapes(folder):
    """The tensors that we expect of the makers' files, without prediction layers."""
    naming = naming_of(json.loads((folder / "config.json").read_text()))
    weights = weight_map(model_in(folder), naming, {})
    return {part.name: part.shape for weight in weights.values() for part in weight.parts}


def write_zeros_for(folder):
    write_shapes(folder, mapped_shapes(folder))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA))
    write_zeros(tmp_path)
    return tmp_path


def test_what_leaves_the_function_alone_may_differ(folder):
    changes = {"dropout": 0.1, "init_std": 0.1, "padded_vocab": 512, "max_positions": 4096}
    model = replace(model_in(folder), name="mine", **changes)
    stored = check_weights(folder, model).stored
    assert len(stored) == 21
    assert check_weights(folder / "model.safetensors", model).stored == stored


@pytest.mark.parametrize(
    ("field", "value"),
    [("layers", 3), ("tied", True), ("vocab", 384)],
)
def test_another_model_is_refused_by_field(folder, field, value):
    with pytest.raises(InputError, match=f"model.{field}=.* differs"):
        check_weights(folder, replace(model_in(folder), **{field: value}))


def lose_a_shard(folder):
    (folder / "model.safetensors").rename(folder / "one.safetensors")
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


DAMAGE = {
    "config.json is missing": lambda f: (f / "config.json").unlink(),
    "model_type bert": lambda f: (f / "config.json").write_text('{"model_type": "bert"}'),
    "has no weights": lambda f: (f / "model.safetensors").unlink(),
    "only pickled": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
    "is truncated: it has 9,000": lambda f: os.truncate(f / "model.safetensors", 9000),
    "Git LFS pointer": lambda f: (f / "model.safetensors").write_text("version https://git-lfs"),
    "two.safetensors cannot be read": lose_a_shard,
    "lacks the tensor lm_head": lambda f: write_zeros(f, {"lm_head": None}),
    "norm.weight has the shape": lambda f: write_zeros(f, {"model.norm": [32]}),
    "does not exist": shutil.rmtree,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_unusable_weights_are_refused(folder, message):
    model = model_in(folder)
    DAMAGE[message](folder)
    with pytest.raises(InputError, match=message):
        check_weights(folder, model)


def transformers_loss(folder, tokens):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    ids = torch.tensor([tokens])
    with torch.no_grad():
        return model(ids, labels=ids).loss.item()


def first_loss(work, folder, data, tp):
    """The loss of step 1, which is that of the initial weights."""

    def configure(*words):
        command = [warm_python(), "-m", "configurator", *words]
        done = subprocess.run(command, cwd=work, capture_output=True, text=True, timeout=170)
        assert done.returncode == 0, done.stdout + done.stderr

    job = f"gpu=cpu gpus={tp} tp={tp} seq={SEQ} gbs=1 model.dropout=0 model.attention_dropout=0"
    configure(f"model={folder}", *job.split(), "out=job")
    train = ("train", "recipe=job/recipe.yaml", "out=run", "steps=1", "checkpoints.save=false")
    configure(*train, f"data={data}", f"init={folder}")
    return json.loads((work / "run/metrics.jsonl").read_text().splitlines()[0])["loss"]


def write_random(folder, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY_LLAMA | changes))
    for weight in model.parameters():  # large, so that one in the wrong place moves the loss
        torch.nn.init.normal_(weight, mean=float(weight.ndim == 1), std=0.2)
    model.save_pretrained(folder, max_shard_size="100KB")
    return folder


@pytest.mark.slow
def test_a_sharded_llama_with_grouped_heads_gives_the_same_loss_at_tp_2(tmp_path):
    folder = write_random(tmp_path / "llama")
    assert len(list(folder.glob("*.safetensors"))) > 1
    tokens = [number * 37 % 301 for number in range(SEQ + 1)]
    loss = first_loss(tmp_path, folder, write_indexed(tmp_path / "data", [tokens]), tp=2)
    assert loss == pytest.approx(transformers_loss(folder, tokens), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tp"),
    [
        ("openai-community/gpt2", 1),
        ("openai-community/gpt2", 2),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 1),
    ],
)
def test_published_weights_give_the_same_loss(tmp_path, name, tp):
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    try:
        folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except Exception as error:  # its HTTP library has errors of its own
        pytest.skip(f"{name} cannot be fetched from the Hugging Face hub: {error}")
    tokens = AutoTokenizer.from_pretrained(folder)(TEXT, add_special_tokens=False).input_ids
    assert SEQ < len(tokens) < 2 * SEQ
    (tmp_path / "text.txt").write_text(TEXT)
    ours = first_loss(tmp_path, folder, "text.txt", tp)
    theirs = transformers_loss(folder, tokens[: SEQ + 1])
    print(f"{name} at tp={tp}: {ours:.7f} against transformers' {theirs:.7f}")
    assert ours == pytest.approx(theirs, abs=1e-3)
