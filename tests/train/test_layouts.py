"""No layout changes what is learnt: each matches one process, step by step."""

import functools
import math
import random

import pytest

from configurator import modify_cfg, plan
from configurator.megatron.releases import NEWEST
from tests.support.jobs import cpu_recipe
from tests.support.many_runs import Runs
from tests.support.megatron_wheels import both_ends
from tests.support.tiny_architectures import selection_biases, tiny_job
from tests.train.test_recurrent_layouts import with_other_gradients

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
BEFORE_LOSS = {"pp": 4, "mtp_before_loss": True}
INTERLEAVED = {"pp": 2, "vpp": 2, "ep": 2, "chunk_layers": [[1, 1], [2, 0]]}
# Chosen by hand, since a sample of each would take minutes: the ranks, and the layout.
CHOSEN = {
    "deepseek": [
        (2, {"tp": 2, "etp": 2, "recompute": "selective"}),
        (2, {"pp": 2, "chunk_layers": [[4], [0]], "zero": 0}),
        (4, {"tp": 2, "pp": 2, "vpp": 2, "ep": 2, "etp": 1, "recompute": "full"}),
        (4, {"cp": 2, "ep": 4, "mbs": 2}),
        (4, {**BEFORE_LOSS, "chunk_layers": [[1], [2], [1], [0]]}),
    ],
    "gpt_oss": [
        (2, {"pp": 2, "chunk_layers": [[1], [3]], "recompute": "full", "recompute_layers": 1}),
        (4, {"tp": 2, "cp": 2, "ep": 4, "etp": 1, "recompute": "selective"}),
        (4, {"tp": 2, "ep": 2, "etp": 1, "mbs": 2}),
    ],
    "direct_queries": [(4, {"tp": 2, "ep": 2, "etp": 2})],
    "tied_predictions": [
        (2, {"tp": 2, "etp": 2, "mbs": 2}),
        (4, {"pp": 2, "vpp": 2, "cp": 2}),
        (4, {**BEFORE_LOSS, "vpp": 2, "chunk_layers": [[0, 1], [1, 1], [1, 1], [1, 0]]}),
    ],
    "dense_predictions": [(2, {"tp": 2, "sequence_parallel": False})],
    "without_rope": [(4, {"tp": 2, "pp": 2, "ep": 2, "etp": 1, "chunk_layers": [[1], [3]]})],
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
    found |= {"mtp before loss"} if layout.mtp_before_loss else set()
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


@functools.cache
def sampled_jobs():
    return [
        (name, recipe)
        for name, (_, changes) in MODELS.items()
        for ranks in ((2,) if changes else (2, 4))
        for recipe in sample(name, ranks)
    ]


def share_of(release):
    """Return every second sampled job, and any other that brings a trait which these lack."""
    jobs = sampled_jobs()[release == NEWEST :: 2]
    for name, recipe in sampled_jobs():
        if traits(recipe.layout).difference(*(traits(x.layout) for _, x in jobs)):
            jobs.append((name, recipe))
    return jobs


@pytest.fixture(scope="module", params=both_ends("layouts"))
def trained(tmp_path_factory, request):
    """The releases share the sampled layouts between them. Both run all the chosen ones."""
    runs = Runs(tmp_path_factory.mktemp("layouts"), release=request.param)
    layouts = {name: {} for name in (*MODELS, *CHOSEN)}
    for name in MODELS:
        runs.add(name, modify_cfg(base_of(name, 1), mbs=8, zero=0), f"steps={STEPS}")
    for name, recipe in share_of(request.param):
        layouts[name][f"{name}-{recipe.layout.name}"] = recipe.layout
        runs.add(f"{name}-{recipe.layout.name}", recipe, f"steps={STEPS}")
    for name, chosen in CHOSEN.items():
        runs.add(name, tiny_job(name, 1, mbs=4, zero=0), f"steps={STEPS}")
        for ranks, layout in chosen:
            recipe = tiny_job(name, ranks, **layout)
            layouts[name][f"{name}-{recipe.layout.name}"] = recipe.layout
            runs.add(f"{name}-{recipe.layout.name}", recipe, f"steps={STEPS}")
    for name, overlaps in (("interleaved", False), ("overlapped", True)):
        recipe = tiny_job("deepseek", 4, precision="bf16", ep_overlap=overlaps, **INTERLEAVED)
        runs.add(name, recipe, f"steps={STEPS}")
    runs.add("unweighed", tiny_job("dense_predictions", 1, mbs=4, zero=0), "steps=1", "mtp_loss=0")
    runs.start()
    return runs, layouts


@pytest.mark.parametrize("name", [*MODELS, *CHOSEN])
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


@pytest.mark.parametrize("name", CHOSEN)
def test_each_weight_has_the_gradient_of_one_process(trained, name):
    runs, layouts = trained
    for run in layouts[name]:
        assert with_other_gradients(runs, run, name) == set(), run


@pytest.mark.parametrize(("name", "routers"), [("deepseek", 4), ("tied_predictions", 3)])
def test_the_selection_bias_moves_alike_in_every_layout(trained, name, routers):
    runs, layouts = trained
    alone = selection_biases(runs.folder / name)
    assert len(alone) == routers and all(map(any, alone.values()))
    for run in layouts[name]:
        assert selection_biases(runs.folder / run) == alone, run


def test_the_loss_of_the_prediction_layers_is_reported_apart_and_adds_to_the_gradient(trained):
    weighed, unweighed = (trained[0].metrics(x)[0] for x in ("dense_predictions", "unweighed"))
    assert weighed["mtp_loss"] == pytest.approx(math.log(1024), abs=0.1)
    assert all(weighed[key] == unweighed[key] for key in ("loss", "mtp_loss"))
    assert abs(weighed["grad_norm"] - unweighed["grad_norm"]) > 1e-3


def test_expert_overlap_in_a_pipeline_with_a_prediction_layer_learns_the_same(trained):
    found, expected = (trained[0].metrics(x) for x in ("overlapped", "interleaved"))
    for line, other in zip(found, expected, strict=True):
        assert line | {"step_seconds": 0} == pytest.approx(other | {"step_seconds": 0}, abs=5e-3)


def test_the_sample_covers_every_axis(trained):
    covered = set().union(*(traits(x) for own in trained[1].values() for x in own.values()))
    assert covered >= {f"{axis}>1" for axis in ("tp", "pp", "vpp", "cp", "ep", "etp", "dp", "mbs")}
    assert covered >= {"uneven", "empty chunk", "sp=True", "sp=False", "zero=0", "zero=1"}
    assert covered >= {"etp < tp", "etp = tp", "etp > tp", "ep in a pipeline"}
    assert covered >= {"none", "selective", "full", "some layers", "mtp before loss"}
