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
from configurator.huggingface.reading import read_huggingface
from tests.train.test_huggingface import DAMAGE, TINY_LLAMA, write_zeros
from tests.train.test_huggingface_map import KINDS, folder_of, write_zeros_for

JOB = "model=weights mode=finetune gpu=cpu seq=16 top=1 out=job"
YARN = "model.rope_scaling.kind=yarn model.rope_scaling.factor=4"


@pytest.fixture
def weights(configure):
    folder = Path("weights")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(TINY_LLAMA))
    write_zeros(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("model.zero_centered_norm=true", "model.zero_centered_norm=true differs"),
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "change"),
    [
        ("model.rope_theta=5e5", "model.rope_theta from 10000 to 500000"),
        ("model.norm_eps=1e-3", "model.norm_eps from 1e-06 to 0.001"),
        ("model.sliding_window=8", "model.sliding_window from null to 8"),
        (YARN, "model.rope_scaling from null to yarn by 4"),
    ],
)
def test_what_changes_no_shape_is_planned_and_named(configure, weights, keys, change):
    for line in (f"{JOB} {keys}", "check job"):
        code, out, err = configure(line)
        assert code == 0 and change in out and "Substitution" not in out, (out, err)


def test_other_routing_is_planned_and_named(configure, tmp_path):
    write_zeros_for(folder_of(tmp_path, KINDS["deepseek_v3"].config))
    code, out, _ = configure(f"{JOB} model.normalize_top_k=false model.router.scale=1.5")
    assert code == 0 and "model.normalize_top_k from true" in out and "router.scale from" in out


def test_a_change_that_cannot_be_converted_is_named_before_the_training(configure, weights):
    warning = "configure convert will refuse"
    assert warning in configure(f"{JOB} model.attention_scale=0.5 model.sliding_window=8").out
    assert warning not in configure(f"{JOB} model.rope_theta=5e5").out


@pytest.mark.parametrize("length", ["seq=8192", "seq=4096 model.max_positions=8192"])
def test_yarn_stretches_the_length_that_the_weights_know(configure, weights, length):
    known = read_huggingface("weights")[0].model.max_positions
    assert configure(f"{JOB.replace('seq=16', length)} {YARN}").code == 0
    model = read_recipe(Path("job")).model
    assert (model.rope_scaling.original_positions, model.max_positions) == (known, 8192)


def test_a_longer_seq_alone_is_told_of_rope(configure, weights):
    longer = JOB.replace("seq=16", "seq=8192")
    assert "have not seen such positions" in configure(longer).out
    assert "have not seen" not in configure(f"{longer} model.rope_theta=1e6").out


def test_a_scaling_that_the_release_would_drop_is_refused(configure, weights):
    code, _, err = configure(f"{JOB} {YARN} megatron=0.16")
    assert code == 2 and "plain RoPE for yarn" in err and "megatron=0.19" in err


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["init=elsewhere", "engine=deepspeed", "engine=megatron-lm"])
def test_what_would_load_or_cannot_be_known_here_is_planned(configure, weights, keys):
    assert configure(f"{JOB} model.rope_theta=5e5 {keys}").code == 0
    assert configure("check job").code == 0


@pytest.mark.slow
@pytest.mark.parametrize("message", [x for x in DAMAGE if x != "does not exist"])
def test_weights_that_cannot_be_read_fail_every_verb(configure, weights, message):
    assert configure(JOB).code == 0
    DAMAGE[message](weights)
    for line in ("check job", "check job/launch.sh", "export recipe=job out=other"):
        code, _, err = configure(line)
        assert code == 1 and message in err and "For a layout" not in err, err
    with pytest.raises(InputError, match=message):
        plan(read_recipe(Path("job")))


@pytest.mark.slow
def test_a_checkpoint_of_ours_must_be_of_the_same_model(configure):
    configure("model=llama_tiny gpu=cpu top=1 out=first")
    first, step = read_recipe(Path("first")), Path("first/checkpoints/step-0000001")
    step.mkdir(parents=True)
    describe(step, first, Progress(step=1))
    assert configure("recipe=first init=first out=second").code == 0
    describe(step, replace(first, model=replace(first.model, rope_theta=7.0)), Progress(step=1))
    code, out, _ = configure("check second")
    assert code == 0 and "model.rope_theta from 7 to" in out
    describe(step, replace(first, model=replace(first.model, ffn=48)), Progress(step=1))
    assert "checkpoint of another model" in configure("check second").err


@pytest.mark.slow
def test_weights_that_may_come_later_are_planned_with_a_warning(configure):
    configure("model=llama_tiny gpu=cpu top=1 out=first")
    for init, warning in (("first", "no checkpoint yet"), ("elsewhere", "was not checked")):
        for line in (f"recipe=first init={init} top=1 out=second", "check second"):
            code, out, _ = configure(line)
            assert code == 0 and warning in out, line
    assert "another model" in configure("recipe=first init=first model.layers=7").err


@pytest.mark.slow
def test_the_weights_are_checked_without_torch(configure, weights):
    code = "import sys; from configurator.cli.main import main; "
    code += f"assert main({JOB.split()}) == 0; assert 'torch' not in sys.modules"
    code += "; assert 'configurator.huggingface.weight_files' in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
