"""The shipped model against the published runs. These limits may tighten, and never loosen."""

from pathlib import Path

import numpy as np
import pytest
from accuracy import unweighted_tables
from published import (
    answers,
    cross_validated,
    expert_cases,
    fit_published,
    grouped,
    held_out_runs,
    model_of,
    published_runs,
    run_scores,
    scores,
)

from configurator.cost.calibration import shipped_calibration
from configurator.cost.constants import prior_of

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def runs():
    return published_runs()


def test_accuracy_does_not_fall_back(runs):
    overall = scores(runs, answers(runs, shipped_calibration().constants))["overall"]
    limits = {"time": 7.0, "memory": 2.1, "first_pick": 2.5, "three_picks": 0.3, "refused": 0.5}
    assert {name: overall[name] for name in limits if overall[name] > limits[name]} == {}
    assert round(overall["missed_oom"] / 100 * 6) <= 1


def scores_of_all(runs):
    return run_scores(runs, answers(runs, shipped_calibration().constants), range(len(runs)))


def test_accuracy_on_held_out_runs_does_not_fall_back():
    found = scores_of_all(held_out_runs())
    assert found.mean_time_error <= 18.5 and found.in_range >= 55
    assert found.refused <= 24 and found.missed_oom <= 10


def test_no_held_out_run_is_fitted(runs):
    def outcomes(table):
        return {(x.recipe.cluster, x.layouts, x.step_seconds) for x in table if x.step_seconds}

    assert not outcomes(runs) & outcomes(held_out_runs())


def test_the_figures_that_we_quote_are_those_of_the_data(runs, configure):
    page = (ROOT / "docs/accuracy.md").read_text(encoding="utf-8")
    for table in unweighted_tables(runs, answers(runs, shipped_calibration().constants)).values():
        assert table in page
    fitted, held_out = scores_of_all(runs), scores_of_all(held_out_runs())
    covered = f"{held_out.in_range:.0f}%"
    assert f"covers only {covered} of the held-out" in page
    assert f"the range covered {covered} of" in configure("model=gpt3_7b gpus=8 top=1").out
    readme = " ".join((ROOT / "README.md").read_text(encoding="utf-8").split())
    claims = [
        f"off by {held_out.mean_time_error:.0f}% on average on {held_out.timed} timed",
        f"{covered} of them fall within",
        f"On the {fitted.timed:,} timed runs",
        f"it is {fitted.mean_time_error:.0f}%",
        f"{held_out.missed_oom} of the {held_out.out_of_memory} that ran out",
        f"{held_out.refused} of the {held_out.worked} that worked",
    ]
    assert [claim for claim in claims if claim not in readme] == []


def test_constants_lie_in_their_physical_ranges():
    for key, value in shipped_calibration().constants.items():
        assert prior_of(key).low <= value <= prior_of(key).high, key


@pytest.mark.slow
def test_the_shipped_constants_are_what_a_refit_gives(runs):
    shipped = answers(runs, shipped_calibration().constants).seconds
    assert np.mean(np.abs(answers(runs, fit_published(runs)).seconds / shipped - 1)) < 0.005


@pytest.mark.slow
def test_models_left_out_of_the_fit_are_predicted_too(runs):
    fold_of = {model: 1 + n % 6 for n, model in enumerate(grouped(runs, model_of))}
    left_out = cross_validated(runs, lambda run: fold_of[model_of(run)])
    assert scores(runs, left_out)["overall"]["time"] <= 12


@pytest.mark.slow
def test_the_search_stays_near_nvidias_tuned_layouts(runs):
    gaps = np.array([case.gap for case in expert_cases(runs)])
    assert np.isinf(gaps).sum() <= 1
    assert np.mean(gaps <= 0.1) >= 0.82
    assert np.median(gaps) <= 0.06


@pytest.mark.slow
def test_the_gpu_check_finds_a_real_layers_activations():
    import gpu_check

    case = gpu_check.Case(hidden=256, seq=64, mbs=2)
    real, model = gpu_check.measured(case, "cpu", 0.01), gpu_check.predicted(case, "h100")
    assert model.activation_bytes == pytest.approx(real.activation_bytes, rel=0.01)
    assert min(*real, *model) > 0
