"""`configure tune logs=`, on runs that the user launched."""

import json
import shutil
from pathlib import Path

import pytest

from configurator.files.recipe_file import read_recipe
from tests.tune.test_tune import JOB, history


def megatron_log(milliseconds):
    line = " iteration {}/ 9 | elapsed time per iteration (ms): {} | lm loss: 7.1E+00 |\n"
    return "".join(line.format(n, milliseconds * (9 if n == 1 else 1)) for n in range(1, 9))


@pytest.mark.slow
def test_logs_of_runs_launched_by_hand_stay_with_their_own_layouts(configure):
    candidates = configure("model=gpt3_5b gpus=8 top=5 engine=megatron-lm out=job format=json").json
    first, missing, third, fourth, fifth = candidates["candidates"]
    Path("job/recipe.log").write_text(megatron_log(4000))
    Path(third["recipe"]).with_suffix(".log").write_text(megatron_log(3000))
    Path(f"job/{fourth['name']}.out").write_text("RuntimeError: CUDA out of memory\n")
    assert configure(f"export recipe={fifth['recipe']} out=job/other").code == 0
    Path("job/other/slurm-7.out").write_text(megatron_log(5000))
    Path("job/slurm-8.out").write_text(megatron_log(1))
    document = configure("tune logs=job out=report format=json").json
    assert {x["name"]: x["value"] or x["status"] for x in document["trials"]} == {
        first["name"]: 4,
        missing["name"]: "no_log",
        third["name"]: 3,
        fourth["name"]: "oom",
        fifth["name"]: 5,
    }
    assert "slurm-8.out" in document["notes"][0] and len(history("report")) == 4
    assert read_recipe(Path("report")) == read_recipe(Path(third["recipe"]))

    shutil.rmtree("job")
    Path("tp2-sp-pp2-dp2-mbs1-zero1-full.log").write_text(megatron_log(2000))
    shutil.rmtree("report")
    result = configure("tune logs=. model=gpt3_5b gpus=8")
    assert result.code == 0 and "tp2-sp-pp2-dp2-mbs1-zero1-full  2.00 (" in result.out


def test_a_job_that_was_submitted_again_is_judged_by_its_last_log(configure):
    assert configure("model=gpt3_5b gpus=8 top=1 out=job").code == 0
    Path("job/slurm-99.out").write_text("FileNotFoundError: data\n")
    Path("job/slurm-100.out").write_text(megatron_log(2000))
    [trial] = configure("tune logs=job out=report format=json").json["trials"]
    assert (trial["value"], trial["log"]) == (2, "job/slurm-100.out")


def test_a_winner_that_cannot_be_started_from_here_is_written_and_not_started(configure):
    assert configure("model=gpt3_5b gpus=8 top=1 launcher=kubeflow image=x out=job").code == 0
    Path("job/pod.log").write_text("tokens/s: 123456\n")
    result = configure("tune logs=job metric=tokens/s run_best=true out=best")
    assert result.code and "Start it yourself" in result.err and "kubectl create" in result.out
    assert " 123,456 " in result.out
    assert "configure tune logs=job metric=tokens/s\n" in Path("best/recipe.yaml").read_text()


@pytest.mark.slow
def test_metrics_belong_to_the_layout_that_the_checkpoints_name(configure):
    first, second = configure(f"{JOB} top=2 format=json").json["candidates"]
    lines = (json.dumps({"step": n, "step_seconds": 2}) + "\n" for n in range(1, 9))
    Path("job/metrics.jsonl").write_text("".join(lines))
    for step, (candidate, best) in enumerate([(second, second["name"]), (first, None)]):
        Path(f"job/checkpoints/step-{step}").mkdir(parents=True)
        shutil.copy(candidate["recipe"], f"job/checkpoints/step-{step}/recipe.yaml")
        result = configure(f"tune logs=job out=report{step} format=json")
        assert (result.json["best"] if result.out else None) == best
