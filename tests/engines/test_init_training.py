"""Megatron-LM's unmodified scripts start from `init` through launch.sh, on two CPU ranks."""

import re
import shutil
from pathlib import Path

import pytest

from tests.engines import test_megatron_lm_training as megatron_lm
from tests.train.test_data import write_indexed
from tests.train.test_huggingface import SEQ, transformers_loss, write_random

pytestmark = megatron_lm.pytestmark

TOKENS = [number * 37 % 300 for number in range(SEQ)]  # a whole document, so all samples are alike
# The rate is too small to move the loss, so transformers knows every step's.
JOB = f"model=./llama gpu=cpu gpus=2 seq={SEQ} gbs=2 mbs=1 tokens=10k lr=1e-12 data=data top=1"


@pytest.fixture
def start(configure):
    """Plans job/ with some keys, and returns a function that runs it up to a step."""
    write_random(Path("llama"), tie_word_embeddings=True)
    write_indexed("data", [TOKENS] * 2000)

    def plan(keys):
        result = configure(f"{JOB} engine=megatron-lm {keys} out=job overwrite=true")
        assert result.code == 0, result.err

    return plan


def losses_until(step):
    log = megatron_lm.launch("--exit-interval", str(step))
    return {int(n): float(x) for n, x in re.findall(r"iteration +(\d+)/.*? lm loss: (\S+)", log)}


def loss_of(folder):
    return pytest.approx(transformers_loss(folder, TOKENS + TOKENS[:1]), abs=1e-4)


def test_from_hugging_face_then_a_resume_then_another_layout_and_rope(start):
    loss = loss_of("llama")
    start("init=llama tp=2 zero=1 checkpoints=first")
    assert losses_until(2) == {1: loss, 2: loss}
    Path("llama").rename("moved")
    shutil.rmtree(next(Path("first").glob("initial-weights-*")))
    assert losses_until(3) == {3: loss}

    Path("moved").rename("llama")
    start("init=first/iter_0000002 pp=2 model.rope_theta=50 checkpoints=second")
    other = loss_of(write_random(Path("other"), tie_word_embeddings=True, rope_theta=50))
    assert other.expected != loss
    assert losses_until(1) == {1: other}


def test_from_our_trainer_unless_it_is_another_model(start, configure):
    assert configure(f"{JOB} init=llama pp=2 out=ours").code == 0
    assert configure("train recipe=ours/recipe.yaml out=ours steps=1").code == 0
    Path("ours").rename("elsewhere")  # or planning would refuse it
    start("init=ours model.layers=1 tp=2")
    Path("elsewhere").rename("ours")
    log = megatron_lm.launch(fails=True)
    assert "The model has no place for decoder.layers.1." in log
    start("init=ours tp=2")
    assert losses_until(1) == {1: loss_of("llama")}
