"""explain=true: its counts against a brute force, and its sentences against the estimates."""

import itertools
import re

import pytest

from configurator import modify_cfg, plan
from configurator.layouts.columns import decoded
from configurator.layouts.space import read_pins
from configurator.planning import explaining
from configurator.planning.request import Request
from configurator.planning.search import Search
from configurator.report.explanation import TIME_ITEMS
from tests.support.jobs import recipe_for


def request_of(base, **pins):
    return Request(base, base.cluster, pins=read_pins(pins))


@pytest.mark.slow
def test_the_counts_are_those_of_trying_every_combination():
    base = recipe_for("llama32_1b", 4, "a10g", model={"layers": 4}, gbs=4)
    plain = {"recompute_layers": "all", "recompute_modules": "usual", "activation_offload": "none"}
    plain |= {"offload": "none", "loss": "plain", "cuda_graphs": False, "cp": 1, "zero": [0, 1]}
    request = request_of(base, **plain)
    census = explaining.census_of(request)
    values = Search(base, request.pins, request.calibration.constants).space.values
    grid = [dict(zip(values, x, strict=True)) for x in itertools.product(*values.values())]
    legal = sum(bool(modify_cfg(base, **{k: decoded(k, v) for k, v in x.items()})) for x in grid)
    fitting = len(plan(base, top=10**6, **plain).candidates)
    assert census.is_exact and 0 < fitting < legal
    assert (census.combinations, census.fitting, census.too_large) == (
        len(grid),
        fitting,
        legal - fitting,
    )
    assert len(census.points(10**6)) == legal


@pytest.mark.slow
def test_a_sample_stands_for_a_large_space(monkeypatch):
    request = request_of(recipe_for("mixtral_8x7b", 16, gbs=16, model={"layers": 12}), cp=1)
    exact = explaining.census_of(request)
    monkeypatch.setattr(explaining, "MOST_COUNTED", 5000)
    sampled = explaining.census_of(request)
    assert exact.is_exact and not sampled.is_exact
    for name in ("combinations", "fitting", "too_large"):
        assert getattr(sampled, name) == pytest.approx(getattr(exact, name), rel=0.15)


@pytest.mark.slow
def test_the_text_adds_up_and_names_what_a_pin_costs(configure):
    job = "model=gpt3 size=7 gpus=64 recompute=full pp=4 top=1 explain=true"
    text, document = configure(job).out, configure(job, "format=json").json
    best, why = document["candidates"][0], document["explanation"]
    assert set(best["seconds_by_item"]) == set(TIME_ITEMS)
    stages = re.findall(
        r"^ +\d+ +(\d+) .* ([\d.]+)$", text.split("Memory of")[1].split("Its")[0], re.M
    )
    assert [int(layers) for layers, _ in stages] == best["layout"]["stage_layers"]
    assert max(float(gib) for _, gib in stages) == round(best["peak_memory_gib"], 1)
    assert sum(map(float, re.findall(r" ([\d.]+)%$", text, re.M))) == pytest.approx(100, abs=0.6)
    assert len(why["runners_up"]) == 3 and all(x["name"] in text for x in why["runners_up"])
    free = configure("model=gpt3 size=7 gpus=64 top=1 format=json").json["candidates"][0]
    assert why["free_choice"]["name"] == free["name"]
    gain = 1 - free["step_seconds"] / best["step_seconds"]
    assert re.search(rf"on auto, .* {gain:.0%} faster.* s less on recomputation", text)


def test_a_refusal_is_explained_too(configure):
    result = configure("model=gpt3_126m gpus=8 tp=8 explain=true")
    assert result.code == 1 and "0 are legal and fit" in result.err and "heads" in result.err
