"""The choice of trials: on made-up clusters, and replayed on the published sweeps."""

import math
from dataclasses import replace

import numpy as np
import pytest
import replay
from published import grouped, published_runs

from configurator import modify_cfg, plan
from configurator.cost.calibration import shipped_calibration
from configurator.cost.constants import prior_of
from configurator.measurements.prediction import Predictor
from configurator.measurements.runs import planned_run
from configurator.tune.next_trial import LIKELY, Chooser
from configurator.tune.posterior import chance_to_fit
from tests.support.jobs import recipe_for

CALIBRATION = shipped_calibration()
FAILURES = ("crash", "timeout", "no_metric")


@pytest.fixture(scope="module")
def runs():
    base = recipe_for("llama3_8b", 16)
    candidates = plan(base, top=101).candidates[:100]  # a list, with its minor variants
    return [planned_run(candidate.name, candidate.recipe) for candidate in candidates]


@pytest.fixture(scope="module")
def chooser(runs):
    return Chooser(runs, CALIBRATION)


@pytest.fixture(scope="module")
def predicted(runs):
    return Predictor(runs).step_seconds(CALIBRATION.constants)


def hidden_cluster(runs, seed):
    """True step times, from constants anywhere in their ranges."""
    random, predictor = np.random.default_rng(seed), Predictor(runs)
    ranges = {key: np.log([prior_of(key).low, prior_of(key).high]) for key in predictor.keys}
    return predictor.step_seconds({k: math.exp(random.uniform(*x)) for k, x in ranges.items()})


def tune(chooser, results, *, stop_below=LIKELY, trials=math.inf):
    outcomes = {}
    while len(outcomes) < trials and (choice := chooser.next(outcomes)):
        if choice.chance < stop_below:
            break
        assert choice.index not in outcomes
        assert 0 <= choice.chance <= 1
        assert 0 < choice.expected_seconds < math.inf
        outcomes[choice.index] = results[choice.index]
    return outcomes


def groups_of(run):
    x = run.layouts[0]
    return x.tp, x.pp, x.cp, x.mbs, x.recompute == "full", max(x.zero, 1)


def test_the_first_choice_is_fast_and_has_room(chooser, predicted):
    first = chooser.next({})
    assert first.chance == 1
    assert first.expected_seconds == pytest.approx(predicted[first.index])
    assert first.expected_seconds < 1.05 * predicted.min()
    assert chooser.peak_gib[first.index] < 0.9 * 80


def test_a_tight_fit_yields_to_a_roomy_one_that_is_a_little_slower(runs, chooser, predicted):
    tight = int(chooser.peak_gib.argmax())
    roomy = min(np.flatnonzero(predicted > predicted[tight]), key=lambda n: chooser.peak_gib[n])
    assert Chooser([runs[tight], runs[roomy]], CALIBRATION).next({}).index == 1


def test_the_choice_depends_only_on_the_outcomes(runs, chooser, predicted):
    random = np.random.default_rng(0)
    measured = [
        replace(run, status="oom", step_seconds=1.0, peak_memory_gib=1.0, memory_kind="allocated")
        for run in runs
    ]
    other = Chooser(measured, CALIBRATION)
    for _ in range(5):
        tried = random.permutation(len(runs))[:8].tolist()
        outcomes = {n: predicted[n] * random.uniform(0.8, 1.2) for n in tried}
        outcomes |= dict(zip(tried, ("oom", *FAILURES), strict=False))
        assert chooser.next(outcomes) == other.next(dict(reversed(outcomes.items())))


@pytest.mark.parametrize("unit", [1e-9, 1e12])
def test_the_unit_of_a_metric_changes_nothing(runs, unit):
    chooser, seconds = Chooser(runs, CALIBRATION, costs_are_seconds=False), hidden_cluster(runs, 0)
    plain, scaled = (tune(chooser, seconds * x, trials=4) for x in (1, unit))
    assert list(plain) == list(scaled)
    expected = chooser.next(plain).expected_seconds * unit
    assert chooser.next(scaled).expected_seconds == pytest.approx(expected)


@pytest.mark.parametrize("pace", [0.1, 1, 10])
def test_one_trial_sets_the_pace(chooser, predicted, pace):
    choice = chooser.next({0: pace * predicted[0]})
    assert choice.expected_seconds == pytest.approx(pace * predicted[choice.index], rel=0.05)


def test_twins_of_a_measured_layout_wait(runs, chooser, predicted):
    assert len({groups_of(runs[n]) for n in predicted.argsort()[:5]}) < 5
    assert len({groups_of(runs[n]) for n in tune(chooser, predicted, stop_below=0, trials=5)}) == 5


def test_it_stops_soon_where_the_model_proves_right(chooser, predicted):
    outcomes = tune(chooser, predicted)
    assert len(outcomes) <= 6
    assert min(outcomes.values()) <= 1.02 * predicted.min()


def test_out_of_memory_rules_out_as_much_and_more(chooser, predicted):
    middle = int(chooser.peak_gib.argsort()[15])
    limit_gib = chooser.peak_gib[middle]
    assert chooser.ruled_out_gib({}) == chooser.ruled_out_gib({middle: "crash"}) == math.inf
    assert chooser.ruled_out_gib({middle: "oom"}) == limit_gib
    outcomes = {middle: "oom"}
    while choice := chooser.next(outcomes):
        outcomes[choice.index] = predicted[choice.index]
    assert set(outcomes) == {middle, *np.flatnonzero(chooser.peak_gib < limit_gib)}
    assert chooser.next({int(chooser.peak_gib.argmin()): "oom"}) is None


def test_what_has_fitted_is_not_ruled_out(chooser):
    least, middle, most = chooser.peak_gib.argsort()[[0, 50, -1]].tolist()
    limit_gib = chooser.ruled_out_gib({middle: 1.0, least: "oom"})
    assert chooser.peak_gib[middle] < limit_gib < chooser.peak_gib[most]


def test_the_risk_moves_with_what_was_seen():
    fill = np.array([0.4, 0.69, 0.7, 0.97, 0.99])
    before = chance_to_fit(fill, [], [])
    assert before[1] > 0.99 and before[3] < 0.8
    assert chance_to_fit(fill, [4], [])[3] > 0.9
    after = chance_to_fit(fill, [], [2])
    assert after[0] > 0.9 and 0.05 < after[1] < 0.5


@pytest.mark.parametrize("status", FAILURES)
def test_a_failure_puts_its_twin_later_but_not_out(status):
    base = recipe_for("llama3_8b", 16)
    layouts = [{"tp": 1, "pp": 4, "vpp": 4}, {"tp": 1, "pp": 4, "vpp": 2}, {"tp": 4, "pp": 1}]
    three = [planned_run("", modify_cfg(base, mbs=1, **layout)) for layout in layouts]
    assert Chooser(three[1:], CALIBRATION).next({}).index == 0
    chooser = Chooser(three, CALIBRATION)
    assert list(tune(chooser, [status] * 3)) == [0, 2, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "count"), [(0.01, 50), (0.05, 150)])
def test_learning_beats_the_predicted_order_on_hidden_clusters(
    runs, chooser, predicted, noise, count
):
    losses, counts = [], []
    for seed in range(count):
        random = np.random.default_rng(seed)
        needed_gib = chooser.peak_gib * random.lognormal(0, 0.02, len(runs))
        fits = needed_gib < random.uniform(60, 85)
        seconds = np.where(fits, hidden_cluster(runs, seed), np.inf)
        noisy = seconds * random.lognormal(0, noise, len(runs))
        tried = list(tune(chooser, [x if x < np.inf else "oom" for x in noisy]))
        counts.append(len(tried))
        # The rivals get as many trials, and the second is even told what fits.
        ranked = predicted.argsort()
        orders = tried, ranked[: len(tried)], ranked[fits[ranked]][: len(tried)]
        losses.append([1 - seconds.min() / seconds[min(x, key=noisy.__getitem__)] for x in orders])
    loss, blind_loss, told_loss = np.mean(losses, axis=0)
    assert loss < min(0.01 + noise / 2, blind_loss / 2, told_loss)
    assert np.median(counts) <= 15


@pytest.mark.slow
def test_the_replay_does_not_fall_back():
    """These limits may tighten, and never loosen. Two folds of models stand for one fit a model."""
    models = grouped(published_runs("runs.csv"), replay.model_of)
    folds = {model: n % 2 for n, model in enumerate(models)}
    sweeps = replay.left_out_sweeps(lambda run: folds.get(replay.model_of(run)))
    assert np.median([replay.trials_at_random(sweep) for sweep in sweeps]) == 12.5
    played = [(sweep, replay.tuned(sweep)) for sweep in sweeps]
    needed = [replay.trials_tuned(*pair) for pair in played]
    counts, losses = zip(*(replay.stopped(*pair, LIKELY) for pair in played), strict=True)
    assert np.median(needed) <= 2
    assert replay.nine_in_ten(needed) <= 4
    assert np.median(counts) <= 5
    assert np.mean(losses) <= 0.01
