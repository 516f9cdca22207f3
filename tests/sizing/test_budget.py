import re

import pytest


def test_a_stated_rate_gives_the_size_of_the_rule_of_thumb(configure):
    document = configure("model=gpt3 gpus=256 days=20 tflops=140 tokens=600 top=1 format=json").json
    assert document["model"]["parameters"] == pytest.approx(12.9e9, rel=0.05)
    assert document["training"]["tokens"] == 600 * 10**9
    assert any("size=12.9" in note for note in document["notes"])


def test_a_stated_rate_gives_the_days_of_the_rule_of_thumb(configure):
    document = configure("model=gpt3 size=175 gpus=1024 tflops=140 tokens=300 format=json").json
    assert document["candidates"][0]["days"] == 33.91


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt3", "llama", "mixtral", "t5"])
def test_without_a_rate_the_size_finishes_and_twice_that_does_not(configure, family):
    line = f"model={family} gpus=64 days=10 tokens=300B top=1 format=json"
    document = configure(line).json
    assert document["candidates"][0]["days"] <= 10
    size = float(re.search(r"size=([\d.]+) is the largest", " ".join(document["notes"]))[1])
    assert configure(f"{line} size={2 * size}").code == 1


@pytest.mark.slow
@pytest.mark.parametrize(("days", "code"), [(1, 1), (1000, 0)])
def test_a_budget_names_the_tokens_that_it_assumed(configure, days, code):
    result = configure(f"model=llama gpus=64 days={days} top=1")
    assert result.code == code and "tokens=15000B" in result.out + result.err


def test_a_budget_never_means_a_published_model(configure):
    document = configure("model=llama gpus=8 days=7 tflops=140 tokens=12.09 format=json").json
    assert any("size=7.0." in note for note in document["notes"])
    assert document["model"]["name"] != "llama2_7b"


def test_a_budget_beyond_the_family_gives_its_largest_size(configure):
    line = "model=gpt3 gpus=4096 days=3000 tflops=400 tokens=3 top=1 format=json"
    document = configure(line).json
    assert document["model"]["parameters"] > 1e12
    assert any("largest size of this family" in note for note in document["notes"])


@pytest.mark.parametrize("rate", ["", "tflops=100"])
def test_a_budget_too_small_for_any_model(configure, rate):
    code, _, err = configure(f"model=gpt3 gpus=8 days=0.00001 {rate}")
    assert code == 1 and "Raise days or gpus" in err


def test_a_mistake_is_not_blamed_on_the_budget(configure):
    code, _, err = configure("model=gpt3 days=7 gpu=v100 precision=bf16")
    assert code == 2 and "precision=bf16" in err


@pytest.mark.slow
@pytest.mark.parametrize(("field", "value"), [("layers", 30), ("hidden", 3072), ("vocab", 256000)])
def test_size_settles_what_overrides_leave_open(configure, field, value):
    model = configure(f"model=gpt3 size=6 model.{field}={value} top=1 format=json").json["model"]
    assert model[field] == value
    assert model["parameters"] == pytest.approx(6e9, rel=0.05)
