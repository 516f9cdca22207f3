"""A run that starts from trained weights with other positions computes what transformers does."""

import json
import shutil

import pytest

from tests.support.many_runs import Runs
from tests.train.test_data import write_indexed
from tests.train.test_huggingface import transformers_loss, write_random

pytestmark = pytest.mark.slow

SEQ = 128  # twice what the weights know
TOKENS = [number * 37 % 301 for number in range(SEQ + 1)]
# Our keys, and the same in config.json.
STRETCHES = {
    "base": ("model.rope_theta=5e5", {"rope_type": "default", "rope_theta": 5e5}),
    "linear": (
        "model.rope_scaling.kind=linear model.rope_scaling.factor=2",
        {"rope_type": "linear", "factor": 2.0},
    ),
    "yarn": (
        "model.rope_scaling.kind=yarn model.rope_scaling.factor=2",
        {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64},
    ),
}


def loss_with(folder, rope, copy):
    shutil.copytree(folder, copy)
    config = json.loads((copy / "config.json").read_text())
    config |= {"rope_parameters": config["rope_parameters"] | rope, "max_position_embeddings": SEQ}
    (copy / "config.json").write_text(json.dumps(config))
    return transformers_loss(copy, TOKENS)


def test_each_stretch_gives_transformers_loss_from_either_kind_of_init(configure, tmp_path):
    folder, data = write_random(tmp_path / "llama"), write_indexed(tmp_path / "data", [TOKENS])
    job = f"model={folder} mode=finetune gpu=cpu gbs=1 top=1 data={data}"
    runs = Runs(tmp_path)
    assert configure(f"{job} seq=64 out=short").code == 0
    runs.add_file("saved", tmp_path / "short/recipe.yaml", 1, "steps=0")
    origins = {"weights": folder, "checkpoint": tmp_path / "saved"}
    for name, (keys, _) in STRETCHES.items():
        for kind, origin in origins.items():
            plan = tmp_path / f"plan-{name}-{kind}"
            code, _, err = configure(f"{job} seq={SEQ} {keys} init={origin} out={plan}")
            assert code == 0, err
            runs.add_file(f"{name}-{kind}", plan / "recipe.yaml", 1, "steps=1")
    runs.start()

    unstretched = loss_with(folder, {}, tmp_path / "unstretched")
    for name, (_, rope) in STRETCHES.items():
        expected = loss_with(folder, rope, tmp_path / name)
        assert abs(expected - unstretched) > 1e-3
        for kind in origins:
            assert runs.metrics(f"{name}-{kind}")[0]["loss"] == pytest.approx(expected, abs=1e-4)

    code, _, err = configure("train recipe=plan-base-weights resume=saved out=resumed")
    assert code == 2 and "name it as init=" in err
