"""What the job would refuse about `init` is refused when it is planned and checked."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from configurator import InputError, plan
from configurator.files.checkpoint_folders import Progress, describe
from configurator.files.recipe_file import read_recipe
from tests.train.test_huggingface import DAMAGE, TINY_LLAMA, write_zeros

JOB = "model=weights mode=finetune gpu=cpu seq=16 top=1 out=job"


@pytest.fixture
def weights(configure):
    folder = Path("weights")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(TINY_LLAMA))
    write_zeros(folder)
    return folder


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("model.rope_theta=5e5", "model.rope_theta=500000.0 differs"),
        ("model.experts=4 model.top_k=2", "model.experts=4 differs"),
        ("model.layers=7", "model.layers=7 differs"),
        ("model.norm_placement=after", "this engine trains with norms before"),
        ("engine=deepspeed model.ffn=256", "model.ffn=256 differs"),
    ],
)
def test_another_model_than_the_weights_is_refused(configure, weights, keys, cause):
    code, _, err = configure(f"{JOB} {keys}")
    assert code == 2 and cause in err and not Path("job").exists(), err
    assert configure(f"{JOB} {keys} init=null").code == 0


@pytest.mark.parametrize("keys", ["init=elsewhere", "engine=deepspeed", "engine=megatron-lm"])
def test_what_would_load_or_cannot_be_known_here_is_planned(configure, weights, keys):
    assert configure(f"{JOB} model.rope_theta=5e5 {keys}").code == 0
    assert configure("check job").code == 0


@pytest.mark.parametrize("message", [x for x in DAMAGE if x != "does not exist"])
def test_weights_that_cannot_be_read_fail_every_verb(configure, weights, message):
    assert configure(JOB).code == 0
    DAMAGE[message](weights)
    for line in ("check job", "check job/launch.sh", "export recipe=job out=other"):
        code, _, err = configure(line)
        assert code == 1 and message in err and "For a layout" not in err, err
    with pytest.raises(InputError, match=message):
        plan(read_recipe(Path("job")))


def test_a_checkpoint_of_ours_must_be_of_the_same_model(configure):
    configure("model=llama_tiny gpu=cpu top=1 out=first")
    first, step = read_recipe(Path("first")), Path("first/checkpoints/step-0000001")
    step.mkdir(parents=True)
    describe(step, first, Progress(step=1))
    assert configure("recipe=first init=first out=second").code == 0
    describe(step, replace(first, model=replace(first.model, rope_theta=7.0)), Progress(step=1))
    assert "checkpoint of another model" in configure("check second").err


def test_weights_that_may_come_later_are_planned_with_a_warning(configure):
    configure("model=llama_tiny gpu=cpu top=1 out=first")
    for init, warning in (("first", "no checkpoint yet"), ("elsewhere", "was not checked")):
        for line in (f"recipe=first init={init} top=1 out=second", "check second"):
            code, out, _ = configure(line)
            assert code == 0 and warning in out, line
    assert "another model" in configure("recipe=first init=first model.layers=7").err


def test_the_weights_are_checked_without_torch(configure, weights):
    code = "import sys; from configurator.cli.main import main; "
    code += f"assert main({JOB.split()}) == 0; assert 'torch' not in sys.modules"
    code += "; assert 'configurator.huggingface.weight_files' in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
