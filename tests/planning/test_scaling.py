"""The fewest nodes for a deadline, and lists of counts and GPUs."""

import csv
import re
import shlex
from pathlib import Path

import pytest

from configurator.files.recipe_file import read_recipe
from configurator.recipes.hardware import CONF_FOLDER


def days_on(configure, job, gpus):
    result = configure(f"{job} gpus={gpus} top=1 format=json out=other")
    return result.json["candidates"][0]["days"] if result.code == 0 else float("inf")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "days"),
    [
        ("model=gpt3 size=7", 3),
        ("model=llama3_8b tokens=200B gbs=96 gpu=a100", 21),
        ("model=mixtral_8x7b tokens=100B gpus_per_node=4", 9),
        ("model=llama3_70b tokens=1B", 100),  # memory decides, not time
        ("model=gpt3 size=7 tflops=150", 12),
    ],
)
def test_no_fewer_nodes_finish_in_time(configure, job, days):
    found = configure(f"{job} days={days} format=json").json
    gpus, node = found["cluster"]["gpus"], found["cluster"]["gpus_per_node"]
    assert gpus % node == 0 and gpus > node and found["candidates"][0]["days"] <= days
    fewer = configure(f"{job} gpus=[{','.join(map(str, range(node, gpus, node)))}] format=json")
    rows = fewer.json["scaling"] if fewer.code == 0 else []
    assert [row["gpus"] for row in rows if row["days"] and row["days"] <= days] == []
    assert rows or "Nothing fits" in fewer.err


@pytest.mark.slow
def test_every_recipe_of_a_deadline_names_the_command_that_makes_it_again(configure):
    configure("model=gpt3 size=7 days=3 top=2 out=job")
    for file in [Path("job/recipe.yaml"), *Path("job/candidates").iterdir()]:
        words = shlex.split(re.search("Made by: configure (.*)", file.read_text())[1])
        assert configure("out=again", *words).code == 0
        assert read_recipe(Path("again")) == read_recipe(file)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "named"),
    [
        ("model=llama3_70b days=0.01", "even at peak FLOP/s"),
        ("model=gpt3_126m gbs=8 days=0.5", "raise gbs"),
        ("model=gpt3_126m tp=5 days=1", "tp=5 must divide"),
    ],
)
def test_a_deadline_that_no_count_meets_says_why(configure, job, named):
    result = configure(job)
    assert result.code == 1 and named in result.err and not list(Path().iterdir())


@pytest.mark.slow
def test_a_list_gives_what_single_plans_give(configure):
    job = "model=gpt3_20b tokens=100B"
    lists = "gpus=[32,1,16] gpu=[a100,H100] price=[1.5,3] days=22"
    rows = configure(f"{job} {lists} format=json out=job").json["scaling"]
    assert [(x["gpu"], x["gpus"], x["status"]) for x in rows] == [
        *[("a100-80gb", 32, "late"), ("a100-80gb", 1, "no plan"), ("a100-80gb", 16, "late")],
        *[("h100", 32, "ok"), ("h100", 1, "no plan"), ("h100", 16, "ok")],
    ]
    for (large, _, small), price in ((rows[:3], 1.5), (rows[3:], 3)):
        assert large["days"] == days_on(configure, f"{job} gpu={large['gpu']}", 32)
        assert small["days"] == days_on(configure, f"{job} gpu={small['gpu']}", 16)
        assert large["gpu_hours"] == pytest.approx(large["days"] * 24 * 32, rel=1e-4)
        assert large["cost"] == pytest.approx(large["gpu_hours"] * price, rel=1e-4)
        assert small["efficiency"] == 1
        assert large["efficiency"] == pytest.approx(
            small["gpu_hours"] / large["gpu_hours"], rel=1e-3
        )
        assert read_recipe(Path(small["recipe"])).cluster.gpus == 16
    with Path("job/scaling.csv").open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == [x["status"] for x in rows]


def test_cards_named_alike_get_folders_that_any_file_system_tells_apart(configure):
    for folder, name in (("a", "Card"), ("b", "card")):
        Path(folder).mkdir()
        Path(folder, f"{name}.yaml").write_text((CONF_FOLDER / "gpu/h100.yaml").read_text())
    rows = configure("model=gpt3_tiny gpus=1 gpu=[a/Card.yaml,b/card.yaml] format=json").json
    assert [Path(x["recipe"]).parent.name for x in rows["scaling"]] == ["1xCard", "1xcard_2"]


def test_clusters_of_one_card_are_told_apart_and_scale_each_against_itself(configure):
    Path("slow.yaml").write_text("gpu: h100\ngpus_per_node: 1\ninternode_gbps_per_gpu: 1\n")
    out = configure("model=gpt3_126m gpus=[2,4] cluster=[slow.yaml,p5] out=job").out
    assert out.count("1 a node, 1 Gb/s") >= 2 and out.count("ml.p5.48xlarge") >= 2
    with Path("job/scaling.csv").open() as file:
        slow, _, fast, _ = csv.DictReader(file)
    assert float(slow["mfu"]) < 0.9 * float(fast["mfu"])
    assert float(slow["efficiency"]) == float(fast["efficiency"]) == 1


def test_a_price_adds_the_cost_to_a_single_plan(configure):
    best = configure("model=gpt3_126m gpus=2 price=3 top=1 format=json").json["candidates"][0]
    assert best["cost"] == pytest.approx(best["days"] * 24 * 2 * 3, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("gpus=[]", "must be a list"),
        ("gpus=[8,,16]", "must be a list"),
        ("gpus=[8,0]", "gpus=0"),
        ("gpus=[8,x]", "gpus=x"),
        ("gpu=[h100,h10]", "Did you mean h100"),
        ("gpus=[8,16] price=[1,2]", "one for each GPU"),
        ("price=-1", "price=-1"),
        ("price=cheap", "must be a number"),
        (f"gpus=[{','.join(map(str, range(1, 300)))}]", "limit of 200"),
        ("tune gpus=[8,16]", "several values"),
    ],
)
def test_bad_lists_are_refused_before_anything_is_written(configure, settings, named):
    result = configure(f"{settings} model=gpt3_tiny")
    assert result.code == 2 and named in result.err, result.err
    assert not list(Path().iterdir())
