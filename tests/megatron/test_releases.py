"""`megatron=`: what a recipe records, and what `check` makes of it."""

import shlex
from pathlib import Path

import pytest

from configurator.files.recipe_file import read_recipe

JOB = "model=llama_tiny gpus=2 top=1 engine=megatron-lm out=job"


def with_line(line):
    file = Path("job/recipe.yaml")
    Path("edited.yaml").write_text(file.read_text().replace("megatron: 0.16.1", line))
    return "edited.yaml"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "recorded"),
    [("auto", "0.16.1"), ("0.16", "0.16.1"), ("0.18.0", "0.18.2"), ("0.20", "0.20.1")],
)
def test_the_recipe_records_the_release(configure, typed, recorded):
    assert configure(f"{JOB} megatron={typed} format=json").json["megatron"] == recorded
    assert f"\nmegatron: {recorded}\n" in Path("job/recipe.yaml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("typed", ["0.15", "0.22", "0.9.0", "21", "latest", "0.2.0"])
def test_another_release_is_refused_with_the_choices(configure, typed):
    result = configure(f"{JOB} megatron={typed}")
    assert result.code == 2 and f"megatron={typed} " in result.err and "0.16, 0.17" in result.err


def test_check_reads_the_line_of_a_recipe(configure):
    configure(JOB)
    refused = configure("check", with_line("megatron: 0.9.0"))
    assert refused.code == 2 and "megatron=0.9.0 is not a supported release" in refused.err
    assert read_recipe(Path(with_line("megatron: 0.20"))).launch.megatron == "0.20.1"


@pytest.mark.slow
def test_planning_again_keeps_the_release_unless_it_is_typed(configure):
    configure(f"{JOB} megatron=0.19")
    again = "recipe=job/recipe.yaml gpus=4 top=1 format=json"
    assert configure(f"{again} out=a").json["megatron"] == "0.19.2"
    assert configure(f"{again} out=b megatron=auto").json["megatron"] == "0.16.1"


@pytest.mark.slow
def test_check_judges_by_the_recipes_release_or_by_the_one_that_is_typed(configure):
    configure(f"{JOB} model.rope_scaling.kind=yarn model.rope_scaling.factor=4")
    substitution = "plain RoPE for yarn scaling"
    assert substitution in configure("check job/recipe.yaml").out
    assert substitution in configure("check", with_line("megatron: 0.18")).out
    for words in ([with_line("megatron: 0.19")], ["job/recipe.yaml", "megatron=0.21"]):
        result = configure("check", *words)
        assert result.code == 0 and substitution not in result.out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mine.yaml", "mine.yml", "job/mine.yml"])
def test_check_refuses_an_older_release_for_the_recipe_that_is_named(configure, name):
    assert configure(JOB).code == 0
    Path(with_line("megatron: 0.19")).rename(name)
    assert [configure(f"check {name} megatron={x}").code for x in ("0.18", "0.19")] == [1, 0]


@pytest.mark.slow
def test_an_export_records_its_release_in_the_recipe(configure):
    assert configure(JOB).code == configure("export recipe=job out=job megatron=0.19").code == 0
    assert read_recipe(Path("job")).launch.megatron == "0.19.2"


def test_auto_keeps_the_release_that_someones_script_needs(configure):
    yarn = "model.rope_scaling.kind=yarn model.rope_scaling.factor=4"
    plan = configure(f"{JOB} {yarn} megatron=0.19 format=json").json
    flags = plan["candidates"][0]["megatron_args"]
    Path("mine.sh").write_text(f"torchrun --nproc-per-node 2 pretrain_gpt.py {shlex.join(flags)}")
    result = configure("export recipe=mine.sh out=again megatron=auto")
    assert result.code == 0 and "plain RoPE" not in result.out
    assert read_recipe(Path("again")).launch.megatron == "0.19.2"


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.16", "0.19"])
@pytest.mark.parametrize("model", ["llama_tiny", "bert_tiny"])
def test_a_script_that_starts_our_launch_script_is_read_through(configure, model, release):
    assert configure(f"{JOB.replace('llama_tiny', model)} megatron={release}").code == 0
    Path("mine.sh").write_text("#!/bin/bash\nbash job/launch.sh --seed 3\n")
    for keys in ("", f"megatron={release}"):
        result = configure(f"check mine.sh {keys}")
        assert result.code == 0, result.err


@pytest.mark.slow
def test_a_sweep_over_releases_keeps_the_zero_of_0_20(configure):
    assert configure(f"-m {JOB} megatron=0.19,0.20").code == 0
    recorded = sorted(read_recipe(x).launch.megatron for x in Path("job").glob("*/recipe.yaml"))
    assert recorded == ["0.19.2", "0.20.1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "is_exact"),
    [("", False), ("megatron=0.19", True), ("engine=bridge", True)],
)
def test_yarn_under_the_other_engines(configure, words, is_exact):
    yarn = "model.rope_scaling.kind=yarn model.rope_scaling.factor=4"
    result = configure(f"model=llama_tiny top=1 {yarn} {words}")
    assert result.code == 0 and ("plain RoPE" not in result.out) == is_exact
    assert ("With megatron=0.19" in result.out) != is_exact


def test_yarn_on_part_of_a_head_stays_a_substitution(configure):
    yarn = "model.rope_scaling.kind=yarn model.rope_scaling.factor=4 model.rope_fraction=0.5"
    plan = configure(f"{JOB} {yarn} megatron=0.21 format=json").json
    assert any("plain RoPE" in note for note in plan["notes"])
    assert "yarn" not in plan["candidates"][0]["megatron_args"]
