"""A model of each family that is trained from random weights gives our loss in transformers."""

import pytest

from configurator.cli.main import main
from configurator.recipes.catalog import FAMILIES
from tests.support.many_runs import Runs
from tests.train.test_convert import converted, loss_in_transformers
from tests.train.test_data import write_indexed
from tests.train.test_huggingface import SEQ
from tests.train.test_huggingface_architectures import TOKENS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("convert_presets")]

TINY = {
    name: f"model={name}"
    for family in FAMILIES.values()
    for name in family.rows
    if name.endswith("_tiny") and family.preset(name).model.architecture == "decoder"
}
YARN = "model.rope_scaling.kind=yarn model.rope_scaling.factor=4"
JOBS = TINY | {
    "latent_yarn": f"model=deepseek_tiny {YARN} model.attention_scale=0.3",
    # The engine changes these two, and the config must follow it.
    "yarn_on_the_oldest": f"model=llama_tiny {YARN} megatron=0.16",
    "top_1": "model=qwen3_next_tiny model.top_k=1",
    "predicting_llama": "model=llama_tiny model.mtp_layers=1",
}
# Large weights make positions and routing matter, and a large rate moves the selection biases.
JOB = f"gpu=cpu gpus=1 seq={SEQ} gbs=1 top=1 model.dropout=0 model.init_std=0.1"
JOB += " training.schedule.warmup_steps=0 training.selection_bias_rate=0.05"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("runs"))
    data = write_indexed(runs.folder / "data", [TOKENS])
    for name, keys in JOBS.items():
        job = runs.folder / f"job-{name}"
        assert main(f"{keys} {JOB} data={data} out={job}".split()) == 0, name
        runs.add_file(name, job / "recipe.yaml", 1, "steps=2", "checkpoints.every_steps=1")
    runs.start()
    return runs


@pytest.mark.parametrize("name", JOBS)
def test_after_a_step_transformers_gives_our_loss(runs, name):
    folder = converted(runs.folder / name, 1)
    theirs = loss_in_transformers(folder, unread=("model.layers.4.",))  # the prediction layer
    ours = runs.metrics(name)[1]["loss"]
    print(f"{name}: {ours - theirs:.1e}")
    assert ours == pytest.approx(theirs, abs=1e-4)
