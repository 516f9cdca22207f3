"""Jobs on NVL72 racks ask for the placement that their estimate assumes."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from configurator.launchers import racks
from configurator.layouts.software import within_link_domain
from configurator.recipes.schema import Layout
from tests.launchers.test_slurm import directives
from tests.support.jobs import recipe_for

JOB = "model=gpt3_126m pp=1 cp=1 mbs=1 top=1 out=job"


def on_racks(gpus, **degrees):
    layout = Layout(**degrees)
    layout = replace(layout, dp=gpus // (layout.tp * layout.cp * layout.pp))
    return replace(recipe_for("llama_tiny", gpus, "gb200"), layout=layout)


@pytest.mark.parametrize(
    ("gpus", "degrees", "nodes"),
    [
        (4, {}, None),
        (40, {}, 10),
        (256, {"ep": 64}, 16),
        (288, {"tp": 4}, 18),
        (288, {"ep": 32}, 8),  # the largest divisor, 18, would cut a group in every other rack
        (288, {"tp": 2, "pp": 6}, 12),  # a stage to a rack
        (76, {"tp": 4}, 1),
    ],
)
def test_the_segment_is_the_largest_that_cuts_no_group(gpus, degrees, nodes):
    assert racks.segment_nodes(on_racks(gpus, **degrees)) == nodes


@pytest.mark.slow
@given(*[st.sampled_from([1, 2, 3, 4, 6, 8])] * 3, st.integers(2, 40), st.data())
def test_groups_that_were_costed_inside_a_rack_stay_there_or_are_named(tp, cp, pp, dp, data):
    stage = tp * cp * dp
    ep = data.draw(st.sampled_from([x for x in range(1, stage + 1) if stage % x == 0]))
    recipe = on_racks(gpus := stage * pp, tp=tp, cp=cp, pp=pp, ep=ep)
    nodes = racks.segment_nodes(recipe) or 1
    assert nodes <= 18 and recipe.cluster.nodes % nodes == 0
    is_cut = any(
        first // (4 * nodes) != (first + span - 1) // (4 * nodes)
        for span in (tp, ep, tp * cp, stage, gpus)
        if within_link_domain(span, gpus, 4, 72)
        for first in range(0, gpus, span)
    )
    assert bool(racks.split_warnings(recipe, nodes)) == is_cut
    if gpus % 4 == 0 and ep == 1 and cp == 1 and pp == 1:
        assert not is_cut


@pytest.mark.parametrize(
    ("settings", "segments", "warns"),
    [
        ("gpu=gb200 gpus=128", ["--segment=16"], False),
        ("gpu=gb200 gpus=76", [], False),
        ("gpu=h100 gpus=128", [], False),
        ("gpu=gb200 gpus=128 sbatch_args=--segment=4", ["--segment=4"], False),
        ("gpu=gb200 gpus=32 sbatch_args=[--segment,4]", ["--segment 4"], True),
        ("gpu=gb200 gpus=32 sbatch_args=--segment=0", [], True),
    ],
)
def test_slurm_is_asked_for_segments_and_the_users_win(configure, settings, segments, warns):
    result = configure(f"{JOB} tp=1 launcher=slurm {settings}")
    assert [line for line in directives() if "segment" in line] == segments
    assert ("may straddle racks" in result.out) == warns


@pytest.mark.slow
@pytest.mark.parametrize("site", ["", "launcher=kubeflow image=a mounts=a:/a"])
def test_other_launchers_say_how_to_place_the_nodes(configure, site):
    assert "one rack for each 16 nodes" in configure(f"{JOB} gpu=gb200 gpus=128 {site}").out
    assert "rack" not in configure(f"{JOB} gpu=h100 gpus=128 {site}").out
