"""No layout changes what is learnt: each matches one process, step by step."""

import random

import pytest

from configurator import modify_cfg, plan
from tests.support.jobs import cpu_recipe
from tests.support.many_runs import Runs
from tests.support.megatron_wheels import both_ends

pytestmark = pytest.mark.slow

STEPS = 3
# Without a warm-up the first step already changes the weights, so that the second shows it.
TRAINING = {"schedule": {"warmup_steps": 0}, "validation": {"every_steps": STEPS, "batches": 1}}
GOOGLE_T5 = {"position": "relative", "norm": "rmsnorm", "attention_scale": 1.0, "decoder_layers": 2}
MODELS = {
    **{
        name: (name, {})
        for name in ("gpt3_tiny", "llama_tiny", "mixtral_tiny", "bert_tiny", "t5_tiny")
    },
    # What the tiny presets lack: padding, windows, other norms, a shared expert, T5 positions.
    "padded": (
        "gpt3_tiny",
        {
            "vocab": 1100,
            "zero_centered_norm": True,
            "scaled_embeddings": True,
            "activation": "relu2",
        },
    ),
    "windowed": ("llama_tiny", {"sliding_window": 24, "full_attention_every": 2, "qk_norm": True}),
    "shared": ("mixtral_tiny", {"shared_expert_ffn": 64, "shared_expert_gate": True}),
    "biased": ("gpt3_tiny", {"experts": 4, "top_k": 2}),
    "relative": ("t5_tiny", GOOGLE_T5),
}


def base_of(name, ranks):
    preset, changes = MODELS[name]
    return cpu_recipe(preset, ranks, {"dropout": 0, **changes}, TRAINING)


def traits(layout):
    degrees = ("tp", "pp", "vpp", "cp", "ep", "etp", "dp", "mbs")
    found = {f"{axis}>1" for axis in degrees if getattr(layout, axis) > 1}
    found |= {f"{axis}=4" for axis in degrees[:-1] if getattr(layout, axis) == 4}
    chunks = {layers for rank in layout.chunk_layers or [[1]] for layers in rank}
    found |= {"uneven"} if len(chunks) > 1 else set()
    found |= {"empty chunk"} if 0 in chunks else set()
    found |= {"some layers"} if layout.recompute_layers else set()
    found |= {f"sp={layout.sequence_parallel}"} if layout.tp > 1 else set()
    if layout.ep > 1:  # the experts then have a grid of their own, beside the dense one
        found |= {f"etp {'<=>'[1 + (layout.etp > layout.tp) - (layout.etp < layout.tp)]} tp"}
        found |= {"ep in a pipeline"} if layout.pp > 1 else set()
    return found | {f"zero={layout.zero}", layout.recompute}


def sample(name, ranks):
    """Offered layouts, drawn until they have every trait that any offered one has."""
    base = base_of(name, ranks)
    offered = plan(base, top=10**4).candidates
    if base.model.position != "relative":
        offered += plan(base, top=20, recompute_layers=1).candidates
    recipes = sorted((candidate.recipe for candidate in offered), key=lambda x: x.layout.name)
    random.Random(f"{name}{ranks}").shuffle(recipes)
    missing = set().union(*(traits(recipe.layout) for recipe in recipes))
    while missing:
        best = max(recipes, key=lambda recipe: len(traits(recipe.layout) & missing))
        missing -= traits(best.layout)
        yield best


@pytest.fixture(scope="module", params=both_ends("layouts"))
def trained(tmp_path_factory, request):
    runs = Runs(tmp_path_factory.mktemp("layouts"), release=request.param)
    layouts = {name: {} for name in MODELS}
    for name, (_, changes) in MODELS.items():
        runs.add(name, modify_cfg(base_of(name, 1), mbs=8, zero=0), f"steps={STEPS}")
        for ranks in (2,) if changes else (2, 4):
            for recipe in sample(name, ranks):
                layouts[name][f"{name}-{recipe.layout.name}"] = recipe.layout
                runs.add(f"{name}-{recipe.layout.name}", recipe, f"steps={STEPS}")
    runs.start()
    return runs, layouts


@pytest.mark.parametrize("name", MODELS)
def test_each_layout_matches_one_process(trained, name):
    runs, layouts = trained
    alone, worst = runs.metrics(name), {}
    assert [line["step"] for line in alone] == [1, 2, 3] and "validation_loss" in alone[-1]
    for run in layouts[name]:
        worst[run] = max(
            abs(line[key] - expected[key])
            for line, expected in zip(runs.metrics(run), alone, strict=True)
            for key in expected.keys() - {"step_seconds"}
        )
    print(f"{len(worst)} layouts, largest difference {max(worst.values()):.1e}")
    assert {run: error for run, error in worst.items() if error > 1e-5} == {}


def test_the_sample_covers_every_axis(trained):
    covered = set().union(*(traits(x) for own in trained[1].values() for x in own.values()))
    assert covered >= {f"{axis}>1" for axis in ("tp", "pp", "vpp", "cp", "ep", "etp", "dp", "mbs")}
    assert covered >= {"uneven", "empty chunk", "sp=True", "sp=False", "zero=0", "zero=1"}
    assert covered >= {"etp < tp", "etp = tp", "etp > tp", "ep in a pipeline"}
    assert covered >= {"none", "selective", "full", "some layers"}
