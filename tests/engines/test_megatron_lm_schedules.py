"""Megatron-LM's unmodified script follows WSD, a growing batch and a branch, on a CPU."""

import re
from pathlib import Path

import pytest

from configurator.files.recipe_file import read_recipe
from configurator.megatron.releases import at_least
from tests.engines.test_megatron_lm_training import CHECKOUT, launch
from tests.support.any_megatron import wheel_tree
from tests.support.real_megatron.client import WORKER, release_of
from tests.support.schedules import expected_steps, flat

pytestmark = pytest.mark.slow

GROWTH = "batch_schedule=[[0,4],[176,8],[576,12]]"
JOB = (
    "model=llama_tiny engine=megatron-lm gpu=cpu gpus=1 seq=16 mbs=2 zero=1 out=job overwrite=true "
    "schedule.decay=wsd schedule.warmup_steps=4 schedule.decay_steps=3 checkpoints.every_steps=5 "
    "validation.batches=1"
)
_STEP = re.compile(
    r"iteration +(\d+)/.*?consumed samples: +(\d+).*?learning rate: (\S+).*?"
    r"global batch size: +(\d+).*?grad norm: (\S+)"
)


def steps_of(log):
    """Return the samples so far, the next rate, the batch and the gradient norm, by step."""
    return {int(step): [*map(float, rest)] for step, *rest in _STEP.findall(log)}


def data_size(log):
    return int(re.search(r"train: +(\d+)", log)[1])


def assert_follows_recipe(steps):
    """A step's line shows the rate of the next."""
    logged = [[steps[n][2], steps[n - 1][1] if n > 1 else 0] for n in steps]
    assert flat(logged) == pytest.approx(flat(expected_steps(read_recipe(Path("job")).training)))


@pytest.mark.parametrize("release", ["0.20.1", "0.21.0"])
def test_the_releases_that_would_exit_at_a_larger_batch_go_on(configure, tmp_path, release):
    (tmp_path / "megatron").symlink_to(wheel_tree(release) / "megatron")
    (tmp_path / "pretrain_gpt.py").write_text(WORKER.with_name("plain_pretrain.py").read_text())
    job = f"{JOB} {GROWTH} tokens={60 * 16 / 1000}k"
    assert configure(f"{job} checkpoints=trunk").code == 0
    trunk = steps_of(launch(checkout=str(tmp_path)))
    assert_follows_recipe(trunk)
    if release == "0.21.0":  # it reads the flags of a checkpoint in another way
        assert configure(f"{job} branch=trunk/iter_0000005").code == 0
        assert steps_of(launch(checkout=str(tmp_path))) == {n: trunk[n] for n in (6, 7, 8)}


@pytest.mark.skipif(not CHECKOUT, reason="MEGATRON_LM does not name a Megatron-LM checkout")
def test_it_follows_the_schedule_across_a_resume_and_into_a_branch(configure):
    grows = at_least(release_of(Path(CHECKOUT)), "0.18")
    job = f"{JOB} {GROWTH}" if grows else f"{JOB} gbs=12"
    short, long = (60, 108) if grows else (96, 144)  # the samples of 8 steps, and of 12

    assert configure(f"{job} tokens={long * 16 / 1000}k checkpoints=trunk").code == 0
    first, second = launch("--exit-interval", "5"), launch()
    trunk = steps_of(first) | steps_of(second)
    assert (len(steps_of(first)), list(trunk)) == (5, [*range(1, 13)])
    assert_follows_recipe(trunk)
    assert trunk[12][0] == long
    files = {x: x.stat().st_mtime_ns for x in Path("trunk").rglob("*")}

    def branch_from(step, folder):
        keys = f"{job} tokens={long * 16 / 1000}k branch=trunk/iter_{step:07} checkpoints={folder}"
        assert configure(keys).code == 0

    branch_from(10, "late")
    assert "would jump" in launch(fails=True)
    branch_from(5, "branch")
    first = launch("--save-interval", "1")
    Path("branch/latest_checkpointed_iteration.txt").write_text("6")  # as if it were killed there
    again = launch()
    assert list(steps_of(first)) == [6, 7, 8] and data_size(first) == long
    assert steps_of(again) == {n: steps_of(first)[n] for n in (7, 8)}
    assert "The branch has ended" in launch()
    assert files == {x: x.stat().st_mtime_ns for x in Path("trunk").rglob("*")}

    assert configure(f"{job} tokens={short * 16 / 1000}k checkpoints=shorter").code == 0
    assert steps_of(launch()) == {n: trunk[n] for n in range(1, 6)} | steps_of(first)
