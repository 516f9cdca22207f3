"""Stopping and resuming, against the run that was never interrupted."""

import json
import math
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from configurator import modify_cfg
from configurator.recipes.schema import Kernels
from tests.support.jobs import cpu_recipe
from tests.support.many_runs import Runs, figures
from tests.support.megatron_wheels import both_ends
from tests.support.tiny_architectures import BIAS_RATE, selection_biases, tiny_job

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).parents[1] / "data"
FORMATS = {"format-1": 1, "format-2": 3}  # each sample's ranks


def job(preset, ranks=1, dropout=0, training=(), **layout):
    changes = {"schedule": {"warmup_steps": 3}, **dict(training)}
    base = cpu_recipe(preset, ranks, {"dropout": dropout}, changes)
    return modify_cfg(base, **{"mbs": 2, **layout})


FP16, BF16 = {"precision": "fp16"}, {"precision": "bf16"}
SAME_LAYOUT = {
    "plain": job("gpt3_tiny", 2, dropout=0.1, zero=0),
    "sharded": job("gpt3_tiny", 2, dropout=0.1, zero=1),
    "recomputed": job("bert_tiny", 2, dropout=0.1, tp=2, recompute="full"),
    "fp16": job("llama_tiny", 1, training=FP16, zero=0, mbs=8),
    "bf16": job("t5_tiny", 2, training=BF16, zero=1, mbs=4),
    "selection-bias": tiny_job("deepseek", 2, precision="bf16", ep=2, mbs=2),
    "tied-predictions": tiny_job("tied_predictions", 2, pp=2),
}
# Where the first steps are taken, and where the rest.
NEW_LAYOUT = {
    "to-tp": (job("gpt3_tiny", 1, zero=0), job("gpt3_tiny", 2, tp=2, zero=1)),
    "to-interleaved": (job("llama_tiny", 2, zero=1), job("llama_tiny", 2, pp=2, vpp=2, zero=0)),
    "pp-to-ep": (job("mixtral_tiny", 4, pp=4), job("mixtral_tiny", 4, ep=4)),
    "latent-to-tp": (tiny_job("deepseek", 2, pp=2), tiny_job("deepseek", 2, tp=2, ep=2, etp=1)),
    "sinks-to-dp": (tiny_job("gpt_oss", 2, tp=2, ep=2, etp=1), tiny_job("gpt_oss", 2, mbs=2)),
    "to-no-overlap": (
        job("llama_tiny", 4, tp=2, zero=1),
        replace(job("llama_tiny", 4, pp=2, vpp=2, zero=1), kernels=Kernels(dp_overlap=False)),
    ),
    "bf16-to-sharded": (
        job("llama_tiny", 1, training=BF16, zero=0, mbs=4),
        job("llama_tiny", 2, training=BF16, zero=1, mbs=4),
    ),
}
COSINE = {"tokens": 10 * 8 * 64, "schedule": {"warmup_steps": 0, "min_lr_fraction": 0}}


@pytest.fixture(scope="module", params=both_ends("resume"))
def runs(tmp_path_factory, request):
    runs = Runs(tmp_path_factory.mktemp("resume"), release=request.param)
    pairs = {name: (recipe, recipe) for name, recipe in SAME_LAYOUT.items()} | NEW_LAYOUT
    for name, (first, second) in pairs.items():
        # The uninterrupted run saves on its way, and the other goes on from there.
        runs.add(name, first, "steps=5", "checkpoints.every_steps=2")
        saved = runs.folder / name / "checkpoints/step-0000002"
        runs.add(f"{name}-resumed", second, "steps=5", f"resume={saved}")
    small = job("gpt3_tiny", 1, zero=0)
    saved = runs.folder / "to-tp/checkpoints/step-0000002"
    runs.add("new-schedule", small, "steps=5", f"resume={saved}", "load_scheduler=false")
    runs.add("new-optimizer", small, "steps=5", f"resume={saved}", "load_optimizer=false")
    runs.add("new-lr", small, "steps=5", f"resume={saved}", "lr=1e-4")
    elsewhere = f"checkpoints={runs.folder / 'elsewhere'}", f"data_cache={runs.folder / 'cache'}"
    runs.add("saved-elsewhere", small, "steps=2", *elsewhere)
    runs.add("tuned", small, "steps=1", f"init={runs.folder / 'to-tp'}")
    for steps in (5, 6):
        runs.add("cosine", job("gpt3_tiny", 1, training=COSINE, mbs=8), f"steps={steps}")

    # A loss scale that must overflow, in a copy of a checkpoint.
    runs.add("overflow", SAME_LAYOUT["fp16"], "steps=1")
    runs.start()
    progress = runs.folder / "overflow/checkpoints/step-0000001/checkpoint.json"
    progress.write_text(progress.read_text().replace("65536.0", str(2.0**26)))
    runs.add("overflow", SAME_LAYOUT["fp16"], "steps=16")
    runs.add("found-elsewhere", small, "steps=5", f"resume={runs.folder / 'saved-elsewhere'}")

    for name, ranks in FORMATS.items():
        with tarfile.open(SAMPLES / f"checkpoint-{name}.tar.xz") as archive:
            archive.extractall(runs.folder, filter="data")
        stored, recipe = runs.folder / name, runs.folder / f"stored-{name}.yaml"
        shutil.copy(stored / "checkpoints/step-0000002/recipe.yaml", recipe)
        runs.add_file(f"from-{name}", recipe, ranks, "steps=4", f"resume={stored}")
    runs.start()
    return runs


@pytest.mark.parametrize("name", SAME_LAYOUT)
def test_a_resumed_run_equals_the_uninterrupted_one(runs, name):
    assert figures(runs.metrics(f"{name}-resumed")) == figures(runs.metrics(name)[2:])


def test_in_16_bits_the_selection_bias_moves_in_whole_steps(runs):
    biases = selection_biases(runs.folder / "selection-bias-resumed")
    steps = [bias / BIAS_RATE for router in biases.values() for bias in router]
    assert steps == pytest.approx(list(map(round, steps)), abs=1e-5) and max(steps) > 2


@pytest.mark.parametrize("name", NEW_LAYOUT)
def test_a_run_goes_on_alike_under_another_layout(runs, name):
    # bf16 rounds the sums of other micro-batches differently.
    tolerance = 1e-3 if "bf16" in name else 1e-5
    expected = pytest.approx(figures(runs.metrics(name)[2:]), abs=tolerance)
    assert figures(runs.metrics(f"{name}-resumed")) == expected


def test_without_the_schedulers_state_warm_up_starts_again(runs):
    whole, fresh = runs.metrics("to-tp"), runs.metrics("new-schedule")
    assert [line["step"] for line in fresh] == [3, 4, 5]
    assert [line["lr"] for line in fresh] == [line["lr"] for line in whole[:3]]
    assert fresh[0]["loss"] == whole[2]["loss"]


def test_without_the_optimizers_state_only_the_updates_change(runs):
    whole, fresh = runs.metrics("to-tp")[2:], runs.metrics("new-optimizer")
    assert figures(fresh[:1]) == figures(whole[:1])
    assert abs(fresh[1]["loss"] - whole[1]["loss"]) > 1e-4


def test_the_recipes_schedule_wins(runs):
    rates = [[line["lr"] for line in runs.metrics(name)[-3:]] for name in ("new-lr", "to-tp")]
    assert rates[0] == pytest.approx([rate / 10 for rate in rates[1]])


def test_a_run_goes_on_in_its_own_folder_and_the_schedule_advances_once(runs):
    lines = runs.metrics("cosine")
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert lines[-1]["lr"] == pytest.approx(1e-3 / 2)


def test_resume_finds_checkpoints_that_went_to_another_folder(runs):
    assert figures(runs.metrics("found-elsewhere")) == figures(runs.metrics("to-tp")[2:])
    assert {path.name for path in (runs.folder / "saved-elsewhere").iterdir()}.isdisjoint(
        {"checkpoints", "data-cache"}
    )


def test_init_takes_the_weights_and_nothing_else(runs):
    (tuned,), scratch = runs.metrics("tuned"), runs.metrics("to-tp")[0]
    assert (tuned["step"], tuned["lr"]) == (1, 0) and tuned["loss"] < scratch["loss"] - 0.01


def test_fp16_skips_steps_that_overflow_and_lowers_its_scale(runs):
    _, skipped, *_, last = runs.metrics("overflow")
    assert skipped["loss_scale"] == 2**26 and skipped["grad_norm"] is None
    assert last["loss_scale"] < 2**26 and math.isfinite(last["grad_norm"])


def test_16_bit_training_stays_near_fp32(runs):
    exact = [line["loss"] for line in runs.metrics("to-interleaved")]
    for name, tolerance in (("fp16", 1e-3), ("bf16-to-sharded", 1e-2)):
        assert [line["loss"] for line in runs.metrics(name)] == pytest.approx(exact, abs=tolerance)


@pytest.mark.parametrize("name", FORMATS)
def test_a_checkpoint_of_each_format_resumes_as_its_run_went_on(runs, name):
    recorded = (runs.folder / name / "metrics.jsonl").read_text().splitlines()
    expected = pytest.approx(figures(map(json.loads, recorded[2:])), abs=1e-5)
    assert figures(runs.metrics(f"from-{name}")) == expected
