"""Checkpoints of models with many padded gradient buckets, as every real model has at dp 3."""

import csv
import json
import shutil
import subprocess

import numpy as np
import pytest

from configurator import modify_cfg
from configurator.megatron.releases import NEWEST, OLDEST
from tests.support.jobs import cpu_recipe
from tests.support.many_runs import Runs, figures
from tests.support.warm_python import warm_python

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("checkpoints")]

STEP = "step-0000002"
STATES = ("param", "exp_avg", "exp_avg_sq")


def job(preset, ranks, precision="bf16", model=(), **layout):
    training = {"schedule": {"warmup_steps": 0}, "precision": precision, "gbs": 6, "seq": 16}
    base = cpu_recipe(preset, ranks, {"dropout": 0, "vocab": 1100, **dict(model)}, training)
    return modify_cfg(base, **{"mbs": 1, "zero": 1, **layout})


# Where the first steps are taken, and another layout for the rest.
JOBS = {
    "llama": (job("llama_tiny", 3), job("llama_tiny", 2, tp=2)),
    "tied": (job("gpt3_tiny", 3, "fp32"), job("gpt3_tiny", 2, "fp32", pp=2, vpp=2, zero=0)),
    "split": (job("llama_tiny", 6, "fp32", tp=2), job("llama_tiny", 3, "fp32", zero=0)),
    "experts": (job("mixtral_tiny", 6, "fp32", ep=2), job("mixtral_tiny", 2, "fp32", pp=2)),
    "stages": (job("bert_tiny", 6, "fp32", pp=2), job("bert_tiny", 3, "fp32")),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    setups = "small_buckets", "also_save_through_megatron"
    runs = Runs(tmp_path_factory.mktemp("buckets"), *setups, release=OLDEST)  # it has the fault
    for name, (first, _) in JOBS.items():
        runs.add(name, first, "steps=4", "checkpoints.every_steps=2")
    runs.start()
    runs.setups = ("small_buckets",)
    for name, (first, second) in JOBS.items():
        resume = f"resume={runs.folder / name / 'checkpoints' / STEP}"
        runs.add(f"{name}-same", first, "steps=4", resume)
        runs.add(f"{name}-other", second, "steps=4", resume)
        resume = f"resume={runs.folder / name / 'format-1' / STEP}"
        runs.add(f"{name}-shifted", second, "steps=4", resume)
    runs.start()
    return runs


@pytest.mark.parametrize("name", JOBS)
def test_a_resumed_run_equals_the_uninterrupted_one(runs, name):
    expected = figures(runs.metrics(name)[2:])
    assert figures(runs.metrics(f"{name}-same")) == expected
    tolerance = 1e-5 if JOBS[name][0].training.precision == "fp32" else 5e-3
    assert figures(runs.metrics(f"{name}-other")) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("name", ["llama", "split", "split-other"])
def test_every_rank_writes_a_like_share(runs, name):
    folder = runs.folder / name / "checkpoints/step-0000004"
    sizes = [file.stat().st_size for file in folder.glob("*.distcp")]
    assert len(sizes) == (6 if name == "split" else 3)
    assert max(sizes) < 1.5 * min(sizes)


def whole_tensors(folder):
    """As torch's own reader sees them."""
    import torch
    from torch.distributed import checkpoint

    index = checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {key: torch.empty(x.size, dtype=x.properties.dtype) for key, x in index.items()}
    with pytest.warns(UserWarning, match="single process"):
        checkpoint.load(tensors, checkpoint_id=folder)
    return {key: tensor.float().numpy() for key, tensor in tensors.items()}


@pytest.mark.parametrize("name", JOBS)
def test_megatrons_own_save_agrees_with_ours_once_it_is_fixed(runs, name):
    ours, fixed, shifted = (
        whole_tensors(runs.folder / name / kind / STEP)
        for kind in ("checkpoints", "fixed", "format-1")
    )
    assert all(np.array_equal(fixed[key], values) for key, values in ours.items())
    assert not all(np.array_equal(shifted[key], values) for key, values in ours.items())


def repair(folder):
    command = [warm_python(), "-m", "configurator.train.repair", folder]
    return subprocess.run(command, capture_output=True, text=True)


def lost_places(listing, tensors):
    lost = {key: np.zeros(values.shape, bool) for key, values in tensors.items()}
    for row in csv.DictReader(listing.read_text().splitlines()):
        offset, shape = (np.array(row[x].split(), int) for x in ("chunk_offset", "chunk_shape"))
        chunk = lost[row["weight"]][tuple(map(slice, offset, offset + shape))]
        chunk.flat[int(row["flat_start"]) : int(row["flat_stop"])] = True
    return {key: places for key, places in lost.items() if not key.startswith("optimizer.")}


@pytest.mark.parametrize("name", JOBS)
def test_a_repair_restores_every_value_but_those_that_it_lists(runs, name, tmp_path):
    folder = shutil.copytree(runs.folder / name / "format-1" / STEP, tmp_path / "saved")
    done = repair(folder)
    assert done.returncode == 0, done.stderr
    right, repaired = whole_tensors(runs.folder / name / "fixed" / STEP), whole_tensors(folder)
    lost = lost_places(folder / "restarted-values.csv", right)
    for key, places in lost.items():
        for state in STATES:
            afresh = right[key] if state == "param" else 0
            expected = np.where(places, afresh, right[f"optimizer.state.{state}.{key}"])
            assert np.array_equal(repaired[f"optimizer.state.{state}.{key}"], expected), key
    count, total = (sum(map(f, lost.values())) for f in (np.count_nonzero, np.size))
    print(f"{count} of {total} values are lost")
    assert f"The other {count:,} start afresh" in done.stdout and 0 < count < 0.05 * total
    assert "is in place" in repair(folder).stdout


@pytest.mark.parametrize("name", JOBS)
def test_the_trainer_undoes_a_shift_and_lists_what_was_lost(runs, name):
    losses = [[x["loss"] for x in runs.metrics(run)[-2:]] for run in (name, f"{name}-shifted")]
    assert losses[1] == pytest.approx(losses[0], abs=2e-3)
    assert (runs.folder / f"{name}-shifted/restarted-values.csv").read_text().count("\n") > 1
    assert not (runs.folder / f"{name}-same/restarted-values.csv").exists()


def test_the_newest_release_resumes_padded_buckets_and_undoes_a_shift(runs, tmp_path):
    newest = Runs(tmp_path, "small_buckets", release=NEWEST)
    recipe, saved = JOBS["tied"][0], runs.folder / "tied"
    every_step = "checkpoints.every_steps=1"
    newest.add("same", recipe, "steps=5", f"resume={saved / 'checkpoints' / STEP}", every_step)
    newest.add("again", recipe, "steps=5", f"resume={tmp_path / 'same/checkpoints/step-0000003'}")
    newest.add("shifted", recipe, "steps=4", f"resume={saved / 'format-1' / STEP}")
    newest.start()
    for name, oldest in (("same", "tied-same"), ("shifted", "tied-shifted")):
        expected = pytest.approx(figures(runs.metrics(oldest)), abs=1e-5)
        assert figures(newest.metrics(name)[:2]) == expected
    assert figures(newest.metrics("again")) == figures(newest.metrics("same")[1:])


def test_a_repair_finds_the_shift_of_weights_that_were_kept_in_fp8(runs, tmp_path):
    import torch

    from configurator.train.shifted_state import MASTER_PREFIX, find_repair
    from configurator.train.stored_tensors import StoredTensors

    class InFp8(StoredTensors):
        def values(self, chunk, start, stop):
            values = super().values(chunk, 0, chunk.size)
            if chunk.key.startswith("decoder.") and len(chunk.shape) == 3:
                scale = 448 / values.float().abs().max()
                values = ((values * scale).to(torch.float8_e4m3fn).float() / scale).bfloat16()
            return values[start:stop]

    folder = runs.folder / "llama"
    assert find_repair(InFp8(folder / "fixed" / STEP)) is None
    stored = InFp8(folder / "format-1" / STEP)
    exact, rounded = find_repair(StoredTensors(stored.folder)), find_repair(stored)
    own_moves = [x for moves in exact.moves.values() for x in moves if x.source.size > 4096]
    assert len(own_moves) > 8 and any(key.startswith(MASTER_PREFIX) for key in stored.tensors)
    assert set(own_moves) <= {move for moves in rounded.moves.values() for move in moves}


def test_a_repair_refuses_what_it_cannot_read(runs, tmp_path):
    assert "holds no distributed checkpoint" in repair(tmp_path).stderr
    folder = shutil.copytree(runs.folder / "llama/format-1" / STEP, tmp_path / "saved")
    index = (folder / ".metadata").read_bytes()
    (folder / "__0_1.distcp").write_bytes(b"cut")
    done = repair(folder)
    assert done.returncode == 1 and "cannot be repaired" in done.stderr
    assert (folder / ".metadata").read_bytes() == index


def test_a_model_of_realistic_proportions_resumes_exactly(tmp_path):
    """Megatron's own bucket size: two tables of 41M values, at dp 3, with a padded vocabulary."""
    shape = {"hidden": 256, "vocab": 160_001}
    runs = Runs(tmp_path)
    # One micro-batch a step, since each adds a whole gradient of both tables.
    first = job("llama_tiny", 3, "fp32", shape, mbs=2)
    second = job("llama_tiny", 2, "fp32", shape, tp=2, mbs=6)
    runs.add("whole", first, "steps=4", "checkpoints.every_steps=2")
    resume = f"resume={tmp_path / 'whole/checkpoints' / STEP}"
    runs.add("same", first, "steps=4", resume, "checkpoints.save=false")
    runs.start()
    runs.add("other", second, "steps=4", resume, "checkpoints.save=false")
    runs.start()
    saved = json.loads((tmp_path / "whole/checkpoints" / STEP / "checkpoint.json").read_text())
    shutil.rmtree(tmp_path / "whole/checkpoints")  # 2 GB
    expected = figures(runs.metrics("whole")[saved["step"] :])
    assert figures(runs.metrics("same")) == expected
    assert figures(runs.metrics("other")) == pytest.approx(expected, abs=1e-4)
