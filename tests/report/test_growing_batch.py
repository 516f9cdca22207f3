"""A plan shows each batch of a schedule, and only then."""

import pytest

LINE = "model=llama3_8b gpus=8 seq=1024 top=1 tokens=3276800"
GROWS = "batch_schedule=[[0,16],[1638400,32]]"


def test_the_text_has_a_line_for_each_batch(configure):
    text = configure(f"{LINE} {GROWS} out=job").out
    assert "gbs 16 to 32" in text
    assert "gbs 16: 100 steps of" in text
    assert "gbs 32: 50 steps of" in text


@pytest.mark.slow
def test_the_days_of_the_json_are_the_sum_of_its_phases(configure):
    (best,) = configure(f"{LINE} {GROWS} out=job format=json").json["candidates"]
    assert [(x["gbs"], x["steps"]) for x in best["phases"]] == [(16, 100), (32, 50)]
    assert best["days"] == pytest.approx(sum(x["days"] for x in best["phases"]), rel=1e-4)
    assert "phases" not in configure(f"{LINE} gbs=32 out=plain format=json").out
