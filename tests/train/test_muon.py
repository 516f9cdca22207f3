"""Muon learns as Megatron's own does, alike in every layout, and loses nothing in a resume."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from configurator import modify_cfg, why_illegal
from configurator.megatron.releases import NEWEST, OLDEST
from tests.support import many_runs
from tests.support.jobs import cpu_recipe, estimate_of
from tests.support.many_runs import Runs, figures
from tests.support.tiny_architectures import ARCHITECTURES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("muon"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),  # as it reads checkpoints
]

STEPS = 3
TRAINING = {
    "gbs": 4,
    "seq": 32,
    "lr": 0.01,
    # With its usual eps, Adam makes whole steps of the rounding errors in tiny gradients.
    "optimizer": {"name": "muon", "eps": 1e-5, "clip_grad": 0.5},
    "schedule": {"warmup_steps": 0},
    "validation": {"share": 0},
    "expert_balance_loss": 0,
}
MODELS = {
    "llama": ("llama_tiny", {"layers": 2}),
    "gpt": ("gpt3_tiny", {"layers": 2}),  # tied, with biases and learned positions
    "t5": ("t5_tiny", {"position": "relative", "norm": "rmsnorm", "decoder_layers": 2}),
    "deepseek": ARCHITECTURES["deepseek"],  # latent attention, shared experts, a prediction layer
    "gated": ("qwen3_next_tiny", {"experts": 4}),  # a delta net, and a gate on attention
    "mamba": ("nemotron_h_tiny", {"hybrid_pattern": "ME*-", "layers": 4, "experts": 4}),
}
LAYOUTS = {
    "llama.dp-zero0": {"zero": 0},
    "llama.dp-zero1": {},
    "llama.tp": {"tp": 2},
    "llama.cp": {"cp": 2},
    "gpt.pp": {"pp": 2},
    "gpt.tp": {"tp": 2, "sequence_parallel": False},
    "t5.tp": {"tp": 2},
    "deepseek.ep": {"ep": 2},
    "deepseek.etp": {"tp": 2, "etp": 2},
    "deepseek.tp-ep": {"tp": 2, "ep": 2, "etp": 1},
    "deepseek.vpp": {"pp": 2, "vpp": 2},
    "gated.tp": {"tp": 2, "etp": 2},
    "mamba.tp": {"tp": 2, "etp": 2},
}
# The layout that saves after step 1, and the one that goes on from there.
RESUMES = {
    "llama.same": ({}, {}),
    "gpt.pp-to-dp": ({"pp": 2}, {}),
    "deepseek.ep-to-tp": ({"ep": 2}, {"tp": 2, "etp": 2, "zero": 0}),
    "deepseek.dp-to-pp": ({"zero": 0}, {"pp": 2}),
}
ON_NEWEST = ("llama.dp-zero1", "llama.tp", "deepseek.tp-ep", "deepseek.vpp")


def model_of(name):
    return name.split(".")[0]


def job(name, ranks=1, precision="fp32", *, save=True, **layout):
    preset, changes = MODELS[model_of(name)]
    training = TRAINING | {"precision": precision, "checkpoints": {"save": save}}
    base = cpu_recipe(preset, ranks, {"dropout": 0, **changes}, training)
    layout = {"mbs": 1, "zero": 1, **layout}
    recipe = modify_cfg(base, **layout)
    assert recipe is not None, why_illegal(base, **layout)
    return recipe


def with_adamw(recipe):
    optimizer = replace(recipe.training.optimizer, name="adamw")
    return replace(recipe, training=replace(recipe.training, optimizer=optimizer))


def start(runs):
    script = Path(many_runs.__file__).with_name("muon_rank.py")
    with mock.patch.object(many_runs, "RANK_SCRIPT", str(script)):
        runs.start()
    return runs


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    runs, steps = Runs(tmp_path_factory.mktemp("muon"), release=OLDEST), f"steps={STEPS}"
    for name in MODELS:
        runs.add(name, job(name), steps)
    runs.add("dealt", job("llama", precision="bf16"), steps)
    for name, layout in LAYOUTS.items():
        runs.add(name, job(name, 2, **layout), steps)
    for name, (saving, resuming) in RESUMES.items():
        runs.add(f"{name}-1", job(name, 2, **saving), "steps=1")
        runs.add(name, job(name, 2, **resuming), steps, f"resume={runs.folder / name}-1")
    runs.add("adamw-1", with_adamw(job("llama", 2)), "steps=1")
    afresh = f"resume={runs.folder}/adamw-1", "load_optimizer=false"
    runs.add("switched", job("llama", 2), steps, *afresh)
    runs.add("bf16", job("llama", 2, "bf16"), steps)
    runs.add("bf16-1", job("llama", 2, "bf16"), "steps=1")
    runs.add("bf16-on", job("llama", 2, "bf16", zero=0), steps, f"resume={runs.folder}/bf16-1")
    return start(runs)


@pytest.fixture(scope="module")
def newest(tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("muon"), "with_megatrons", release=NEWEST)
    steps = f"steps={STEPS}"
    for name in MODELS:
        runs.add(name, job(name, save=False, zero=0), steps)
        runs.add(f"theirs-{name}", job(name, save=False, zero=0), steps)
    for name in ("bf16", "theirs-bf16"):
        runs.add(name, job("llama", 1, "bf16", save=False, zero=0), steps)
    for name in ON_NEWEST:
        runs.add(name, job(name, 2, save=False, **LAYOUTS[name]), steps)
    return start(runs)


def stored(run):
    """Return every tensor of a run's last checkpoint, with the optimizer's state."""
    import torch

    from configurator.files.checkpoint_folders import find_checkpoint
    from configurator.train.stored_tensors import Box, StoredTensors

    checkpoint, tensors = StoredTensors(find_checkpoint(run).folder), {}
    for key, entry in checkpoint.tensors.items():
        tensors[key] = torch.empty(tuple(entry.size))
        checkpoint.read_into(Box(key, tuple(entry.size), (0,) * len(entry.size), tensors[key]))
    return tensors


def assert_same_state(run, expected_run, tolerance):
    found, expected = stored(run), stored(expected_run)
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        own = found[key][: len(tensor)]  # tp pads the vocabulary
        assert (own - tensor).norm() <= tolerance * tensor.norm() + 1e-7, key


def state_of(runs, name, rank=0):
    return json.loads((runs.folder / name / f"state-{rank}.json").read_text())


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_matches_one_process(oldest, name):
    one = model_of(name)
    assert figures(oldest.metrics(name)) == pytest.approx(figures(oldest.metrics(one)), rel=1e-4)
    assert_same_state(oldest.folder / name, oldest.folder / one, 1e-3)


@pytest.mark.parametrize("name", ON_NEWEST)
def test_a_layout_matches_one_process_on_the_newest_release(newest, name):
    expected = figures(newest.metrics(model_of(name)))
    assert figures(newest.metrics(name)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", [*MODELS, "bf16"])
def test_it_learns_as_megatrons_muon_does_with_our_settings(newest, name):
    ours, theirs = newest.metrics(name), newest.metrics(f"theirs-{name}")
    assert ours[0]["grad_norm"] > TRAINING["optimizer"]["clip_grad"]
    assert figures(ours) == pytest.approx(figures(theirs), rel=1e-3 if name == "bf16" else 1e-4)
    assert state_of(newest, name) == state_of(newest, f"theirs-{name}")


@pytest.mark.parametrize("name", RESUMES)
def test_a_resume_under_any_layout_loses_nothing(oldest, name):
    one = model_of(name)
    expected = figures(oldest.metrics(one)[1:])
    assert figures(oldest.metrics(name)) == pytest.approx(expected, rel=1e-4)
    assert_same_state(oldest.folder / name, oldest.folder / one, 1e-3)


@pytest.mark.parametrize(
    ("resumed", "whole"), [("llama.same", "llama.dp-zero1"), ("bf16-on", "bf16")]
)
def test_a_resume_on_the_same_ranks_is_bit_for_bit(oldest, resumed, whole):
    found, expected = stored(oldest.folder / resumed), stored(oldest.folder / whole)
    assert found.keys() == expected.keys()
    assert [key for key in expected if not found[key].equal(expected[key])] == []


def test_another_optimizer_goes_on_only_without_the_state(oldest, configure):
    folder = oldest.folder
    for saved, resumed in (("adamw-1", "llama"), ("llama", "adamw-1")):
        result = configure(f"train recipe={folder / resumed}.yaml resume={folder / saved} out=new")
        assert result.code and "load_optimizer=false" in result.err
    assert [line["step"] for line in oldest.metrics("switched")] == [2, 3]
    assert stored(folder / "switched").keys() == stored(folder / "llama").keys()


def test_only_the_layers_matrices_have_a_momentum(oldest):
    keys = stored(oldest.folder / "gpt")
    prefix = "optimizer.state.momentum_buffer.decoder.layers."
    assert {key.removeprefix(prefix) for key in keys if "momentum" in key} == {
        *("self_attention.linear_qkv.weight", "self_attention.linear_proj.weight"),
        *("mlp.linear_fc1.weight", "mlp.linear_fc2.weight"),
    }


def estimated_bytes(name, ranks, **layout):
    """In bf16, where a master takes memory of its own."""
    base = job(name, 1, "bf16")
    cluster = replace(base.cluster, gpus=ranks, gpus_per_node=ranks)
    base = replace(base, cluster=cluster, training=replace(base.training, gbs=64))
    return estimate_of(base, **layout).stage_gib[0]["optimizer"] * 2**30


@pytest.mark.parametrize("name", MODELS)
def test_the_estimate_is_the_state_of_megatrons_muon(newest, name):
    held = state_of(newest, f"theirs-{name}")["bytes"]
    assert estimated_bytes(name, 1, zero=0) == pytest.approx(held, rel=2e-3)


def test_the_estimate_covers_the_fullest_replica(oldest):
    for replicas, fullest in state_of(oldest, "dealt")["fullest"].items():
        assert fullest <= estimated_bytes("llama", int(replicas), zero=1) <= 1.3 * fullest
    ours = [state_of(oldest, "bf16", rank)["bytes"] for rank in (0, 1)]
    assert sum(ours) == state_of(oldest, "dealt")["bytes"]
    assert max(ours) <= estimated_bytes("llama", 2, zero=1)
