"""Converted and unconverted weights give transformers' loss in Megatron's and Bridge's loaders."""

import functools
import subprocess
from pathlib import Path

import pytest

from configurator.cli.main import main
from configurator.engines.convert_weights import READ_BY_BRIDGE
from configurator.files.recipe_file import read_recipe
from configurator.megatron.releases import NEWEST, OLDEST
from tests.support import many_runs
from tests.support.real_bridge import client
from tests.support.real_bridge.own_layers import CONFIGS
from tests.support.warm_python import warm_python
from tests.train.test_data import write_indexed
from tests.train.test_huggingface import SEQ
from tests.train.test_huggingface_architectures import EXPERTS, KINDS, TOKENS, of_type

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("init")]

# Between them: tp, pp and ep; stacked and unlike layers; tied embeddings; prediction layers.
ON_RELEASE = {
    OLDEST: ["deepseek_v3", "ernie4_5", "gpt_oss", "mixtral", "nemotron_h", "qwen3_5"],
    NEWEST: ["nemotron_3_super", "qwen3_next"],
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Returns the folder of a random model with a config, and transformers' loss."""
    from tests.support import tiny_transformers as tiny

    def save(config, prediction=None):
        folder, model = tmp_path_factory.mktemp("model"), tiny.random_model(config)
        model.save_pretrained(folder)
        model.set_attn_implementation("eager")  # the others leave out soft caps
        if prediction:
            changes, names = prediction
            return folder, tiny.add_prediction_layer(model, folder, config | changes, names, TOKENS)
        return folder, tiny.first_step(model, TOKENS)

    return save


@pytest.mark.parametrize("release", ON_RELEASE)
def test_megatron_loads_a_conversion_in_any_layout(saved, tmp_path, monkeypatch, release):
    script = Path(many_runs.RANK_SCRIPT).with_name("init_rank.py")
    monkeypatch.setattr(many_runs, "RANK_SCRIPT", str(script))
    runs, expected = many_runs.Runs(tmp_path, release=release), {}
    job = f"mode=finetune gpu=cpu gpus=2 seq={SEQ} gbs=2 top=1 training.expert_balance_loss=0"
    job += f" training.mtp_loss=1 data={write_indexed(tmp_path / 'data', [TOKENS])}"
    for name in ON_RELEASE[release]:
        kind, out = KINDS[name], tmp_path / f"job-{name}"
        folder, expected[name] = saved(kind.config, kind.prediction)
        keys = f"model.mtp_layers={int(bool(kind.prediction))} {kind.layout}"
        assert main(f"model={folder} {job} {keys} out={out}".split()) == 0
        runs.add_file(name, out / "recipe.yaml", 2, "steps=1")
    runs.start()
    for name, step in expected.items():
        ours = runs.metrics(name)[0]
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx(step, rel=2e-5), name
        assert len(list((tmp_path / name / "converted").glob("*.distcp"))) > 1


FOR_BRIDGE = {
    **{name: of_type(name) for name in ("llama", "mistral", "qwen2")},
    "qwen3": of_type("qwen3", head_dim=16, tie_word_embeddings=True),
    "qwen3_moe": of_type("qwen3_moe", EXPERTS, num_experts=8),
    **{x: CONFIGS[x] | {"vocab_size": 301} for x in ("gemma2", "gemma3", "olmoe", "minimax")},
    **{x: KINDS[x].config for x in ("smollm3", "mixtral")},  # these are converted
}


@pytest.fixture(scope="module")
def bridge_errors(saved, tmp_path_factory):
    """By how much Bridge misses transformers' loss, from the folder that the job's step gives."""
    requests, losses = {}, {}
    for name, config in FOR_BRIDGE.items():
        (folder, (losses[name], _)), out = saved(config), tmp_path_factory.mktemp("job")
        job = f"engine=bridge gpus=1 seq={SEQ} gbs=2 top=1 model.mtp_layers=0 out={out}"
        assert main(f"model={folder} init={folder} {job}".split()) == 0
        step = subprocess.check_output([warm_python(), out / "convert_weights.py"], text=True)
        assert (step.strip() == str(folder)) == (config["model_type"] in READ_BY_BRIDGE)
        probe = "tests.support.real_bridge.initial_weights:first_loss"
        requests[name] = client.request_for(read_recipe(out), probe=probe, tokens=TOKENS)
        requests[name]["env"] |= {"JOB_DIR": str(out), "JOB_WEIGHTS": step.strip()}
    older = {x: requests.pop(x) for x in ["gemma2"]}
    ask = functools.partial(client.ask_bridge, wheels=client.LAST_WITH_GEMMA2)
    replies = [*client.ask_bridge(requests.values()), *ask(older.values())]
    return {
        name: reply.get("trace") or reply["probe"] - losses[name]
        for name, reply in zip([*requests, *older], replies, strict=True)
    }


@pytest.mark.parametrize("name", FOR_BRIDGE)
def test_bridge_starts_from_the_loss_of_the_weights(bridge_errors, name):
    assert bridge_errors[name] == pytest.approx(0, abs=1e-4)


def test_bridge_is_trusted_only_with_types_that_were_tried():
    assert set(READ_BY_BRIDGE) <= {config["model_type"] for config in FOR_BRIDGE.values()}
