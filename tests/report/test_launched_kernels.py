"""What a plan says and draws of a job whose `extra_args` choose other kernels."""

from dataclasses import replace

import pytest

from configurator import plan
from configurator.report.pages.schedule import chunk_seconds, simulate
from configurator.report.plan_text import assumptions
from tests.support.jobs import recipe_for


def with_args(line):
    base = recipe_for("llama3_8b", 8, seq=4096, gbs=16)
    return replace(base, launch=replace(base.launch, extra_args=tuple(line.split())))


@pytest.mark.parametrize(
    ("line", "ending"),
    [
        ("--manual-gc", "Transformer Engine, fused attention"),
        ("--attention-backend unfused", "Transformer Engine, unfused attention"),
        ("--transformer-impl local", "torch's own layers, unfused attention"),
    ],
)
def test_the_assumptions_name_the_kernels_that_were_costed(line, ending):
    assert assumptions(with_args(line)).endswith(ending)


def test_the_schedule_is_simulated_with_the_kernels_that_were_costed():
    best = plan(with_args("--attention-backend unfused"), tp=2, pp=4, vpp=1, mbs=1, top=1).best
    left_out = sum(best._estimate.seconds[x] for x in ("pp", "dp", "optimizer", "stragglers"))
    simulated = simulate(chunk_seconds(best), 16)[0][-1].end
    assert simulated == pytest.approx(best.step_seconds - left_out, rel=0.04)
