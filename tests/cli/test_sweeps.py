import csv
import json
from pathlib import Path

import pytest

from configurator.files.recipe_file import read_recipe
from configurator.files.tables import csv_text


def summary():
    return list(csv.DictReader(Path("generated/sweep/summary.csv").read_text().splitlines()))


@pytest.mark.slow
def test_a_folder_for_each_job_and_one_summary(configure):
    code, out, _ = configure("-m model=gpt3,llama size=1.3,7 gpus=32,64 top=1")
    rows = summary()
    assert code == 0 and out.count(" ok ") == len({row["recipe"] for row in rows}) == 8
    for row in rows:
        recipe = read_recipe(Path(row["recipe"]))
        assert (recipe.model.family, recipe.cluster.gpus) == (row["model"], int(row["gpus"]))


@pytest.mark.slow
def test_jobs_that_fail_stop_no_other(configure):
    code, out, err = configure("-m model=llama3_70b gpus=1,64,8 top=1 format=json")
    statuses = ["no plan", "ok", "no plan"]
    assert code == 1 and "gpus=8: Nothing fits" in err
    assert [job["status"] for job in json.loads(out)["jobs"]] == statuses
    assert [row["status"] for row in summary()] == statuses
    assert [x.name for x in Path("generated/sweep").iterdir() if x.is_dir()] == ["gpus-64"]


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["gpus=8,0", "gpu=h100,h10", "format=json,csv"])
def test_a_mistyped_value_is_refused_before_any_job(configure, setting):
    assert configure(f"-m model=gpt3_tiny {setting}").code == 2
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_lists_and_text_are_not_swept(configure):
    line = "-m model=gpt3_tiny gpus=2,4 tp=[1,2] env.A=a,b data=[1,a(1),2,b] top=1"
    assert configure(line).code == 0
    recipes = [read_recipe(Path(row["recipe"])) for row in summary()]
    assert [recipe.launch.env for recipe in recipes] == [{"A": "a,b"}] * 2


def test_an_edited_summary_stops_the_sweep_before_it_starts(configure):
    Path("out").mkdir()
    Path("out/summary.csv").write_text("mine")
    assert configure("-m model=gpt3_tiny gpus=1,2 out=out").code == 2
    assert [path.read_text() for path in Path("out").iterdir()] == ["mine"]


@pytest.mark.slow
def test_formulas_stay_text(configure):
    assert configure("-m model=gpt3_tiny gpus=1,2 top=1 model.name==SUM(1,2)").code == 0
    assert {row["model_name"] for row in summary()} == {"'=SUM(1,2)"}
    assert csv_text([{"a": "@x", "b": "+1", "c": "-x", "d": -1}]) == "a,b,c,d\n'@x,'+1,'-x,-1\n"


@pytest.mark.slow
def test_a_job_that_now_fails_names_its_earlier_folder(configure):
    assert configure("-m model=gpt3_tiny gpus=1,2 top=1 out=all").code == 0
    err = configure("-m model=gpt3_tiny gpus=1,2 top=1 out=all tp=2").err
    assert "all/gpus-1 is left from an earlier run" in err and "gpus-2" not in err
