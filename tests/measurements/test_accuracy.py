"""The shipped model against the published runs. These limits may tighten, and never loosen."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from accuracy import fitted_cells, markdown, ranges
from published import TABLES, Fitter, grouped, published_runs, source_of
from scoring import (
    answers,
    by_row,
    by_source,
    calibrated_answers,
    left_out_answers,
    left_out_calibrations,
    overall,
    percent,
    timed_main_sources,
)
from tuned import tuned_cases

from configurator.cost.calibration import shipped_calibration
from configurator.cost.constants import prior_of
from configurator.measurements.prediction import Predictor

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.xdist_group("accuracy")


@pytest.fixture(scope="module")
def tables():
    return {name: published_runs(name) for name in TABLES}


@pytest.fixture(scope="module")
def runs(tables):
    return [run for own in tables.values() for run in own]


@pytest.fixture(scope="module")
def fitted(tables):
    return {name: answers(own, shipped_calibration()) for name, own in tables.items()}


def above(figures, limits):
    return {name: figures[name] for name, limit in limits.items() if figures[name] > limit}


def row_figures(found):
    return {name: percent(values) for name, values in by_row(found).items()}


def test_accuracy_on_older_runs_does_not_fall_back(fitted):
    limits = {"time": 6.5, "memory": 2.1, "first_pick": 2.5, "three_picks": 0.3, "ran_refused": 0.5}
    assert above(overall(fitted["runs.csv"]), limits) == {}
    assert sum(by_row(fitted["runs.csv"])["oom_fits"]) <= 1


def test_accuracy_on_current_runs_does_not_fall_back(fitted):
    found = fitted["more_runs.csv"]
    assert above(overall(found), {"time": 6.5, "memory": 3, "first_pick": 1.5}) == {}
    limits = {"oom_fits": 20, "oom_safe": 10, "ran_refused": 2, "ran_tight": 10}
    assert above(row_figures(found), limits) == {}


def test_the_fitted_figures_that_we_quote_are_those_of_the_data(fitted):
    page = (ROOT / "docs/cost-model.md").read_text(encoding="utf-8")
    assert ranges() in page
    for found in fitted.values():
        lines = markdown([], fitted_cells(found).values()).splitlines()[2:]
        assert [line for line in lines if line not in page] == []
    rows = by_row(fitted["more_runs.csv"])
    cards = by_source(fitted["more_runs.csv"])["bridge-cards"]["time"]
    claims = [
        f"on {len(rows['time'])} timed runs",
        f"{percent(rows['time']):.0f}% with it",
        f"{len(cards)} untuned runs on real data are off by {percent(cards):.0f}%",
        f"{sum(rows['oom_fits'])} of the {len(rows['oom_fits'])} that ran out",
        f"{sum(rows['oom_safe'])} of those",
        f"{sum(rows['ran_refused'])} of the {len(rows['ran_refused'])} that worked",
    ]
    assert [claim for claim in claims if claim not in readme()] == []


def readme():
    return " ".join((ROOT / "README.md").read_text(encoding="utf-8").split())


def test_constants_lie_in_their_ranges_and_those_on_a_bound_are_explained():
    page = (ROOT / "docs/cost-model.md").read_text(encoding="utf-8")
    for key, value in shipped_calibration().constants.items():
        prior = prior_of(key)
        assert prior.low <= value <= prior.high, key
        assert prior.low < value < prior.high or f"`{key}`" in page, key


@pytest.mark.slow
def test_the_shipped_constants_are_what_a_refit_gives(runs):
    predictor = Predictor(runs)
    shipped = predictor.step_seconds(shipped_calibration().constants)
    assert np.mean(np.abs(predictor.step_seconds(Fitter(runs).constants()) / shipped - 1)) < 0.005


@pytest.mark.slow
def test_sources_left_out_of_the_fit_are_predicted_too(runs, tables, configure):
    current = tables["more_runs.csv"]
    calibrations = left_out_calibrations(runs, timed_main_sources(current))
    found = left_out_answers(current, calibrations)
    assert above(overall(found), {"time": 10.5, "first_pick": 3}) == {}
    figures = row_figures(found)
    assert 75 <= figures["in_range"] <= 88
    assert f"off by {figures['time']:.0f}% on average" in readme()
    assert "cover about 80% of the published runs" in configure("model=gpt3_7b gpus=8 top=1").out
    assert percent(by_row(calibrated_answers(current, calibrations))["time"]) < figures["time"] - 1


@pytest.mark.slow
def test_models_left_out_of_the_fit_are_predicted_too(runs, tables):
    def model_of(run):
        return run.recipe.model.hidden, run.recipe.model.active_ffn, run.recipe.model.experts > 0

    fold_of = {model: 1 + n % 3 for n, model in enumerate(grouped(runs, model_of))}
    fitter, older, found = Fitter(runs), tables["runs.csv"], []
    shipped = shipped_calibration()
    for fold, members in grouped(older, lambda run: fold_of[model_of(run)]).items():
        constants = fitter.constants(lambda x, n=fold: fold_of[model_of(x)] == n, shipped.constants)
        found += answers([older[n] for n in members], replace(shipped, constants=constants))
    assert overall(found)["time"] <= 12


@pytest.mark.slow
def test_the_search_stays_near_nvidias_tuned_layouts(runs):
    cases = tuned_cases(runs)
    gaps = np.array([case.gap for case in cases])
    is_older = np.isin([source_of(case.run) for case in cases], ["dgxc", "bridge", "nemo-24.07"])
    assert np.isinf(gaps[is_older]).sum() <= 1 and np.isinf(gaps).sum() <= 2
    assert np.mean(gaps[is_older] <= 0.1) >= 0.85 and np.mean(gaps <= 0.1) >= 0.82
    assert np.median(gaps) <= 0.04


@pytest.mark.slow
def test_the_gpu_check_finds_a_real_layers_activations():
    import gpu_check

    case = gpu_check.Case(hidden=256, seq=64, mbs=2)
    real, model = gpu_check.measured(case, "cpu", 0.01), gpu_check.predicted(case, "h100")
    assert model.activation_bytes == pytest.approx(real.activation_bytes, rel=0.01)
    assert min(*real, *model) > 0
