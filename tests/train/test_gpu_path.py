"""The trainer's branches for GPUs, run on a CPU against the CPU's own."""

from dataclasses import replace

import pytest

from configurator import modify_cfg
from configurator.recipes.hardware import cluster_of
from tests.support.jobs import cpu_recipe
from tests.support.many_runs import Runs, figures

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gpu-path")]

TANH = {"activation": "gelu_tanh"}  # what the fused GELU computes
JOBS = {
    "interleaved": ("gpt3_tiny", TANH, {"pp": 2, "vpp": 2}),
    "sharded": ("llama_tiny", {}, {}),
    "experts": ("gpt3_tiny", {"experts": 4, "top_k": 2}, {"ep": 2, "tp": 2, "etp": 1}),
    "bert": ("bert_tiny", TANH, {"tp": 2, "zero": 0}),
    "t5-full": ("t5_tiny", TANH, {"recompute": "full"}),
    "t5-selective": ("t5_tiny", TANH, {"recompute": "selective"}),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu-path")
    on_cpu, on_gpu = Runs(folder), Runs(folder, "as_on_a_gpu")
    for name, (preset, model, layout) in JOBS.items():
        base = cpu_recipe(preset, 2, {"dropout": 0, **model}, {"schedule": {"warmup_steps": 0}})
        recipe = modify_cfg(base, **{"mbs": 2, "zero": 1, **layout})
        on_cpu.add(f"{name}-cpu", recipe, "steps=4")
        recipe = replace(recipe, cluster=cluster_of("h100", gpus=2))
        on_gpu.add(name, recipe, "steps=4", "checkpoints.every_steps=2")
        resume = f"resume={folder / name / 'checkpoints/step-0000002'}"
        on_gpu.add(f"{name}-resumed", recipe, "steps=4", resume)
    on_cpu.start()
    on_gpu.start()
    return on_gpu


@pytest.mark.parametrize("name", JOBS)
def test_it_trains_alike_and_resumes_exactly(runs, name):
    lines = runs.metrics(name)
    assert figures(lines) == pytest.approx(figures(runs.metrics(f"{name}-cpu")), abs=1e-4)
    assert figures(runs.metrics(f"{name}-resumed")) == figures(lines[2:])
