"""Mamba hybrids and gated delta nets learn alike in every layout, and lose nothing in a resume."""

from dataclasses import replace

import pytest

from configurator import modify_cfg, why_illegal
from configurator.megatron.releases import NEWEST, OLDEST
from configurator.recipes.sections import Mamba, Router
from tests.support.jobs import cpu_recipe
from tests.support.many_runs import Runs, figures

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("recurrent"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),  # as it reads checkpoints
]

STEPS = 3
TOLERANCE = 2e-5  # summing the gradient norm in another order moves it by up to 6e-6
TRAINING = {
    "gbs": 4,
    # With its usual eps, Adam makes whole steps of the rounding errors in tiny gradients.
    "optimizer": {"eps": 1e-6},
    "schedule": {"warmup_steps": 0},
    "validation": {"every_steps": STEPS, "batches": 1},
    "expert_balance_loss": 0,  # it depends on which tokens share a micro-batch
}
DENSE = {"experts": 0, "top_k": 0, "expert_ffn": None, "shared_expert_ffn": 0, "tied": True}
FEW_GROUPS = Mamba(heads=8, head_dim=8, state_dim=8, groups=2, chunk=24, conv_taps=3)
MODELS = {
    "delta": ("qwen3_next_tiny", {"mtp_layers": 1, "experts": 4}),
    "delta-dense": ("qwen3_next_tiny", DENSE | {"shared_expert_gate": False, "kv_heads": 2}),
    "mamba": ("nemotron_h_tiny", {"hybrid_pattern": "ME*-", "layers": 4, "experts": 4}),
    "mamba-dense": (
        "nemotron_h_tiny",
        DENSE
        | {"hybrid_pattern": "M*M-", "layers": 4, "mamba": FEW_GROUPS, "position": "rope"}
        | {"expert_latent": None, "router": Router()},
    ),
    "mamba-mtp": (
        "nemotron_h_tiny",
        {"hybrid_pattern": "MEM*", "layers": 5, "experts": 4}
        | {"mtp_layers": 2, "mtp_shared": True, "mtp_pattern": "*E"},
    ),
}
NO_SP = {"tp": 2, "sequence_parallel": False}
RANKS = {OLDEST: 2, NEWEST: 4}
LAYOUTS = {
    "delta.tp": (OLDEST, {"tp": 2, "ep": 2, "etp": 1, "recompute": "full"}),
    "delta.vpp": (OLDEST, {"pp": 2, "vpp": 2}),
    "delta.cp": (NEWEST, {"tp": 2, "cp": 2, "ep": 4, "etp": 1}),
    "delta.uneven": (NEWEST, {"pp": 2, "chunk_layers": ((3,), (1,)), "recompute_layers": 1}),
    "delta-dense.dp": (OLDEST, {"zero": 0, "recompute": "selective"}),
    "delta-dense.no-sp": (NEWEST, NO_SP | {"tp": 4}),
    "mamba.cp": (OLDEST, {"cp": 2, "ep": 2}),
    "mamba.pp": (OLDEST, {"pp": 2, "recompute": "selective"}),
    "mamba.tp": (NEWEST, {"tp": 2, "ep": 2, "recompute": "full"}),
    "mamba-dense.no-sp": (OLDEST, NO_SP),
    "mamba-dense.cp": (NEWEST, {"tp": 2, "cp": 2, "zero": 0}),
    "mamba-mtp.tp": (NEWEST, {"tp": 2, "ep": 4, "etp": 1, "recompute_layers": 2}),
    "mamba-mtp.vpp": (NEWEST, {"pp": 2, "vpp": 2, "cp": 2}),
}
# Where the first two steps are taken, and where the last.
SAME_LAYOUT = [(x, x) for x in ("delta.tp", "mamba.cp", "mamba-mtp.tp")]
NEW_LAYOUT = [
    ("delta.vpp", "delta.cp"),
    ("mamba.pp", "mamba.tp"),
    ("mamba-mtp.tp", "mamba-mtp.vpp"),
]
FIRST_MOMENTS = "optimizer.state.exp_avg."


def job(model, ranks, release, layout=(), **training):
    preset, changes = MODELS[model]
    base = cpu_recipe(preset, ranks, {"dropout": 0, **changes}, TRAINING | training)
    base = replace(base, launch=replace(base.launch, megatron=release))
    layout = {"mbs": 4 if ranks == 1 else 1 if "pp" in layout else 2, "zero": 1, **dict(layout)}
    assert why_illegal(base, **layout) == []
    return modify_cfg(base, **layout)


def checkpoint(runs, name, step):
    return runs.folder / name / f"checkpoints/step-{step:07}"


def model_of(case):
    return case.partition(".")[0]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("recurrent"))
    saved = {first for first, _ in SAME_LAYOUT + NEW_LAYOUT} | {"delta.bf16", "mamba.bf16"}

    def add(name, recipe, *settings):
        every = 2 if name in saved else STEPS
        runs.add(name, recipe, f"steps={STEPS}", f"checkpoints.every_steps={every}", *settings)

    def resume(first, second, recipe):
        add(f"{first}-{second}", recipe, f"resume={checkpoint(runs, first, 2)}")

    for model in ("delta", "delta-dense", "mamba", "mamba-dense"):
        add(model, job(model, 1, OLDEST))
    for model in ("delta", "mamba"):
        name, recipe = f"{model}.bf16", job(model, 1, OLDEST, precision="bf16")
        add(name, recipe)
        resume(name, name, recipe)
        for decay in (0, 0.1):
            recipe = job(f"{model}-dense", 1, OLDEST, optimizer={"weight_decay": decay})
            runs.add(f"{model}-decay-{decay}", recipe, "steps=1")
    add("against-the-rule", job("delta-dense", 2, NEWEST, NO_SP))
    for release, ranks in RANKS.items():
        own = {x: layout for x, (where, layout) in LAYOUTS.items() if where == release}
        jobs = {x: job(model_of(x), ranks, release, layout) for x, layout in own.items()}
        for name, recipe in jobs.items():
            add(name, recipe)
        for first, second in SAME_LAYOUT + NEW_LAYOUT:
            if second in jobs:
                resume(first, second, jobs[second])
        if release == NEWEST:
            add("mamba-mtp", job("mamba-mtp", 1, NEWEST))
        runs.release = release
        runs.start()
    return runs


def difference(lines, expected_lines):
    largest = max(
        abs(line[key] - expected[key])
        for line, expected in zip(lines, expected_lines, strict=True)
        for key in expected.keys() - {"step_seconds"}
    )
    print(f"largest difference {largest:.1e}")
    return largest


def stored_tensors(folder, prefix):
    import torch
    from torch.distributed import checkpoint as stored

    entries = stored.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {key: torch.empty(x.size) for key, x in entries.items() if key.startswith(prefix)}
    stored.load(tensors, checkpoint_id=folder, no_dist=True)
    return {key.removeprefix(prefix): values for key, values in tensors.items()}


def with_other_gradients(runs, name, model):
    """Return the weights whose mean gradient is off. A small one would not show in the norm."""
    found, expected = (
        stored_tensors(checkpoint(runs, x, STEPS), FIRST_MOMENTS) for x in (name, model)
    )
    assert found.keys() == expected.keys() and all(x.any() for x in expected.values())
    errors = {key: (found[key] - x).norm() / x.norm() for key, x in expected.items()}
    print(f"largest relative error of a gradient {max(errors.values()):.1e}")
    return {key for key, error in errors.items() if error > 1e-3}


@pytest.mark.parametrize("case", LAYOUTS)
def test_a_layout_matches_one_process(runs, case):
    alone = runs.metrics(model_of(case))
    assert len(alone) == STEPS and alone[-1]["validation_loss"] < alone[0]["loss"]
    assert difference(runs.metrics(case), alone) < TOLERANCE
    assert with_other_gradients(runs, case, model_of(case)) == set()


def test_the_layout_that_a_rule_forbids_for_the_delta_net_has_wrong_gradients(runs):
    assert "norm over tp" in why_illegal(job("delta-dense", 2, OLDEST), **NO_SP)[0]
    wrong = with_other_gradients(runs, "against-the-rule", "delta-dense")
    assert wrong >= {f"decoder.layers.{n}.self_attention.out_norm.weight" for n in (0, 2)}


@pytest.mark.parametrize("name", [*dict(SAME_LAYOUT), "delta.bf16", "mamba.bf16"])
def test_a_resume_is_exact(runs, name):
    assert figures(runs.metrics(f"{name}-{name}")) == figures(runs.metrics(name)[2:])
    resumed, whole = (
        stored_tensors(checkpoint(runs, x, STEPS), "") for x in (f"{name}-{name}", name)
    )
    assert [key for key, values in whole.items() if not values.equal(resumed[key])] == []


@pytest.mark.parametrize(("first", "second"), NEW_LAYOUT)
def test_a_run_goes_on_alike_in_another_layout_and_release(runs, first, second):
    assert difference(runs.metrics(f"{first}-{second}"), runs.metrics(first)[2:]) < TOLERANCE
    assert with_other_gradients(runs, f"{first}-{second}", model_of(first)) == set()


@pytest.mark.parametrize("model", ["delta", "mamba"])
def test_weight_decay_spares_vectors_such_as_the_rates_of_decay(runs, model):
    weights, without = (
        stored_tensors(checkpoint(runs, f"{model}-decay-{x}", 1), "decoder.") for x in (0.1, 0)
    )
    decayed = {key for key, values in weights.items() if not values.equal(without[key])}
    assert decayed == {key for key, values in weights.items() if values.dim() > 1}
    rates = [values.exp() for key, values in weights.items() if key.endswith("A_log")]
    assert len(rates) == 2 and all(0.99 < x.min() < x.max() - 1 < 15.1 for x in rates)
