"""Megatron-LM starts from `init` through launch.sh, on CPU ranks."""

import re
import shutil
from pathlib import Path

import pytest

from configurator.megatron.releases import NEWEST
from tests.engines.test_megatron_lm_training import CHECKOUT, launch
from tests.support.any_megatron import wheel_tree
from tests.support.real_megatron.client import WORKER
from tests.train.test_data import write_indexed
from tests.train.test_huggingface import SEQ, transformers_loss, write_random

pytestmark = pytest.mark.slow
needs_checkout = pytest.mark.skipif(not CHECKOUT, reason="MEGATRON_LM does not name a checkout")

TOKENS = [number * 37 % 300 for number in range(SEQ)]  # a whole document, so all samples are alike
# The rate is too small to move the loss, so transformers knows every step's.
JOB = f"model=./llama gpu=cpu seq={SEQ} gbs=2 mbs=1 tokens=10k lr=1e-12 data=data top=1"


@pytest.fixture
def plan(configure):
    """Returns a function that plans job/ with some keys, beside a model and its data."""
    write_random(Path("llama"), tie_word_embeddings=True)
    write_indexed("data", [TOKENS] * 2000)

    def run(keys):
        result = configure(f"{JOB} engine=megatron-lm {keys} out=job overwrite=true")
        assert result.code == 0, result.err

    return run


def losses_until(step, **where):
    log = launch("--exit-interval", str(step), **where)
    return {int(n): float(x) for n, x in re.findall(r"iteration +(\d+)/.*? lm loss: (\S+)", log)}


def loss_of(folder):
    return pytest.approx(transformers_loss(folder, TOKENS + TOKENS[:1]), abs=1e-4)


@needs_checkout
def test_from_hugging_face_then_a_resume_then_another_layout_and_rope(plan):
    loss = loss_of("llama")
    plan("init=llama gpus=2 tp=2 zero=1 checkpoints=first")
    assert losses_until(2) == {1: loss, 2: loss}
    Path("llama").rename("moved")
    shutil.rmtree(next(Path("first").glob("initial-weights-*")))
    assert losses_until(3) == {3: loss}

    Path("moved").rename("llama")
    plan("init=first/iter_0000002 gpus=2 pp=2 model.rope_theta=50 checkpoints=second")
    other = loss_of(write_random(Path("other"), tie_word_embeddings=True, rope_theta=50))
    assert other.expected != loss
    assert losses_until(1) == {1: other}


@needs_checkout
def test_from_our_trainer_unless_it_is_another_model(plan, configure):
    assert configure(f"{JOB} init=llama gpus=2 pp=2 out=ours").code == 0
    assert configure("train recipe=ours/recipe.yaml out=ours steps=1").code == 0
    Path("ours").rename("elsewhere")  # or planning would refuse it
    plan("init=ours model.layers=1 gpus=2 tp=2")
    Path("elsewhere").rename("ours")
    log = launch(fails=True)
    assert "The model has no place for decoder.layers.1." in log
    plan("init=ours gpus=2 tp=2")
    assert losses_until(1) == {1: loss_of("llama")}


def test_the_newest_release_starts_from_the_weights_and_then_resumes(plan, tmp_path):
    """Its wheel has no entry script, so one of ours starts its training loop."""
    (tmp_path / "megatron").symlink_to(wheel_tree(NEWEST) / "megatron")
    script = WORKER.with_name("plain_pretrain.py").read_text()
    sample = f"Tokens.__getitem__ = lambda *_: torch.tensor({TOKENS + TOKENS[:1]})\n"
    Path("pretrain_gpt.py").write_text(script.replace("if __name__", f"{sample}if __name__"))
    loss = loss_of("llama")
    plan("init=llama gpus=1")
    assert losses_until(1, checkout=str(tmp_path)) == {1: loss}
    shutil.rmtree("llama")
    assert losses_until(2, checkout=str(tmp_path)) == {2: loss}
