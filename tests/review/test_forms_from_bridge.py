"""The run_config.yaml that Megatron-Bridge saves for a job of ours is read back as that job."""

import pytest

from configurator import modify_cfg
from configurator.cost.calibration import shipped_calibration
from configurator.planning.check import judge, judge_script
from configurator.review.imported import Script, import_job
from configurator.review.source import read_launched
from configurator.sizing.counts import parameters
from tests.support.real_bridge.client import ask_bridge, request_for
from tests.support.real_megatron.jobs import job

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("bridge")]

LAYOUTS = {
    "llama3_8b": {"tp": 2, "pp": 2, "vpp": 2, "zero": 1, "sequence_parallel": True},
    "qwen3_30b_a3b": {"ep": 8, "zero": 1, "cuda_graphs": True},
    "deepseek_v2_lite": {"ep": 4, "pp": 2, "zero": 1, "recompute": "full"},
    "gpt_oss_20b": {"ep": 8, "zero": 1},
    "nemotron_h_8b": {"zero": 3},
}


def test_a_saved_config_gives_the_same_job(tmp_path):
    recipes = {x: modify_cfg(job(x, engine="bridge"), **layout) for x, layout in LAYOUTS.items()}
    probe = "tests.support.real_bridge.saved_config:save"
    replies = ask_bridge(
        request_for(recipe, probe=probe, run_config=str(tmp_path / f"{name}.yaml"))
        for name, recipe in recipes.items()
    )
    assert [reply["error"] for reply in replies] == [None] * len(recipes)
    for name, recipe in recipes.items():
        form = read_launched(tmp_path / f"{name}.yaml", {})
        read = import_job(Script(name, form, recipe.cluster, release=form.release))
        assert (read.problems, read.uncovered) == ([], ()), name
        assert parameters(read.recipe.model) == parameters(recipe.model), name
        ours = judge(recipe, shipped_calibration()).candidate
        theirs = judge_script(read, shipped_calibration()).candidate
        assert (theirs.name, theirs.recipe.chunk_layers) == (ours.name, recipe.chunk_layers)
        assert theirs.peak_memory_gib == pytest.approx(ours.peak_memory_gib), name
        assert theirs.step_seconds == pytest.approx(ours.step_seconds, rel=1e-3), name
