"""Megatron-LM's unmodified script follows WSD, a growing batch and a branch, on a CPU."""

import re
from pathlib import Path

import pytest

from configurator.files.recipe_file import read_recipe
from configurator.megatron.releases import at_least
from tests.engines.test_megatron_lm_training import CHECKOUT, launch, pytestmark  # noqa: F401
from tests.support.real_megatron.client import release_of
from tests.support.schedules import expected_steps, flat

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


def test_it_follows_the_schedule_across_a_resume_and_into_a_branch(configure):
    grows = at_least(release_of(Path(CHECKOUT)), "0.18")
    job = f"{JOB} batch_schedule=[[0,4],[176,8],[576,12]]" if grows else f"{JOB} gbs=12"
    short, long = (60, 108) if grows else (96, 144)  # the samples of 8 steps, and of 12

    assert configure(f"{job} tokens={long * 16 / 1000}k checkpoints=trunk").code == 0
    expected = expected_steps(read_recipe(Path("job")).training)
    first, second = launch("--exit-interval", "5"), launch()
    trunk = steps_of(first) | steps_of(second)
    assert (len(steps_of(first)), list(trunk)) == (5, [*range(1, 13)])
    # A step's line shows the rate of the next.
    logged = [[trunk[n][2], trunk[n - 1][1] if n > 1 else 0] for n in trunk]
    assert flat(logged) == pytest.approx(flat(expected), rel=1e-6)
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
