import csv

import pytest

from tests.cli.test_bad_input import assert_refused
from tests.support.team import edit


@pytest.fixture
def plans(configure):
    line = "model=llama3_8b top=1 format=json"
    return [configure(f"{line} gpus={n} out={n}").json["candidates"][0] for n in (16, 32)]


@pytest.mark.slow
def test_fields_predictions_and_checkpoints(configure, plans):
    document = configure("diff 16 32/recipe.yaml format=json").json
    assert document["fields"]["cluster.gpus"] == {"before": 16, "after": 32}
    for side, plan in zip(("before", "after"), plans, strict=True):
        for key in ("name", "step_seconds", "peak_memory_gib", "days"):
            assert document[side][key] == plan[key]
    code, out, _ = configure("diff 16 32")
    change = plans[1]["days"] / plans[0]["days"] - 1
    assert code == 0 and f"{change:+.1%}" in out and out.endswith("Checkpoints carry over.\n")
    rows = {
        x["field"]: x for x in csv.DictReader(configure("diff 16 32 format=csv").out.splitlines())
    }
    assert (
        float(rows["days"]["after"]) == plans[1]["days"] and rows["checkpoints"]["after"] == "yes"
    )
    assert configure("diff 16 16").out == "The recipes are the same.\n"


@pytest.mark.slow
def test_a_recipe_that_cannot_run_is_still_compared(configure, plans):
    edit("32/recipe.yaml", r"tp: \d+", "tp: 3")
    edit("32/recipe.yaml", "layers: 32", "layers: 30")
    code, out, _ = configure("diff 16 32")
    assert code == 0 and "The second recipe cannot run" in out
    assert "do not carry over: it is another model (model.layers)" in out


@pytest.mark.parametrize(
    ("line", "cause"), [("a", "two recipes"), ("a b", "cannot be read"), ("a b gpus=8", "gpus=8")]
)
def test_bad_input(configure, line, cause):
    assert_refused(configure(f"diff {line}"), cause)
