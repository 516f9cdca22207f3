"""What more would gain: each suggestion is checked by typing it."""

import re
from pathlib import Path

import pytest

from configurator.cli.verbs import plan as plan_verb

DENSE = "model=llama3_8b gpus=16"
# A slow network, so that sending each token to a node only once gains under any constants.
EXPERTS = "model=qwen3_30b_a3b gpus=16 tp=1 pp=1 cp=1 ep=16 cluster.internode_gbps_per_gpu=50"


def keys_of(document):
    return {key for x in document["extras"] for key in re.findall(r"(\w+)=", x["setting"])}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (DENSE, {"precision"}),
        (EXPERTS, {"libraries"}),
        pytest.param(f"{DENSE} gpu=b200", {"precision"}, marks=pytest.mark.slow),
        pytest.param(f"{DENSE} tokens=1T days=99", {"precision"}, marks=pytest.mark.slow),
        pytest.param("model=llama3_8b tokens=1T days=30", {"gpus"}, marks=pytest.mark.slow),
        pytest.param(
            "model=qwen3_235b_a22b gpus=256 tp=2 cp=1 pp=4 ep=32",
            {"libraries"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_typing_an_extra_gives_its_gain(configure, line, expected):
    document = configure(f"{line} format=json").json
    assert keys_of(document) >= expected
    before = document["candidates"][0]["tokens_per_second"]
    for extra in document["extras"]:
        best = configure(f"{line} {extra['setting']} format=json out=b").json["candidates"][0]
        assert (best["name"], best["step_seconds"]) == (extra["name"], extra["step_seconds"])
        assert best["tokens_per_second"] / before == pytest.approx(extra["speedup"], rel=1e-4)
        assert extra["speedup"] > 1.05 and Path("b/launch.sh").exists()
        assert extra["changes_numerics"] == bool(re.search("precision|fp8", extra["setting"]))


def test_the_lines_say_which_extras_change_numerics(configure):
    assert re.search(r"\nWith libraries=\[\w+\] it would be \d+% faster\.", configure(EXPERTS).out)
    assert re.search(r"\nWith precision=fp8 .* \d+% faster, but the numerics", configure(DENSE).out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "key"),
    [
        (f"{DENSE} precision=bf16", "precision"),
        (f"{DENSE} engine=megatron-core", "precision"),  # which that engine cannot run
        (f"{DENSE} data=a.txt tokenizer=gpt2", "precision"),  # Megatron-LM reads no text
        (f"{EXPERTS} libraries=[]", "libraries"),
        (f"{EXPERTS} dispatcher=alltoall", "libraries"),
        (f"{EXPERTS} gpu=h100-pcie", "libraries"),
    ],
)
def test_nothing_is_suggested_that_was_set_or_cannot_run(configure, line, key):
    assert keys_of(configure(f"{line} top=1 format=json").json).isdisjoint({key, "engine"})


def test_a_stored_recipe_is_told_the_engine_too(configure):
    assert configure(f"{DENSE} top=1 out=job").code == 0
    settings = [x["setting"] for x in configure("recipe=job top=1 format=json").json["extras"]]
    assert "precision=fp8 engine=megatron-lm" in settings


@pytest.mark.slow
@pytest.mark.parametrize("words", ["-m seed=1,2", "gpus=[1,2]", "format=csv"])
def test_none_is_planned_where_nobody_sees_it(configure, monkeypatch, words):
    monkeypatch.delattr(plan_verb, "extras_of")
    assert configure(f"model=gpt3_tiny top=1 {words}").code == 0
