"""`configure tune`, from the command to the winner's recipe."""

import csv
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from configurator import plan
from configurator.cli.arguments import Setting
from configurator.cli.verbs.tune_settings import read_tune_settings
from configurator.cost.calibration import shipped_calibration
from configurator.files.recipe_file import read_recipe
from configurator.measurements.prediction import Predictor
from configurator.measurements.runs import cells_of, run_of
from configurator.measurements.table import Row
from configurator.tune.trial_folder import shortened
from tests.support.jobs import recipe_for
from tests.support.processes import ENV, are_gone, wait_until
from tests.support.team import contents, edit
from tests.support.warm_python import with_warm_path

DATA = Path(__file__).parents[1] / "data"
TUNE = [sys.executable, "-m", "configurator", "tune"]
JOB = "model=gpt3_5b gpus=8 gbs=64 out=job"
# It notes its arguments, and does what the next line of `acts` says.
SCRIPT = """
import json, os, subprocess, sys, time
with open("calls", "a") as calls:
    print(json.dumps([os.getpid(), *sys.argv[1:]]), file=calls)
number = len(open("calls").readlines())
acts = open("acts").read().splitlines()
exec(acts[min(number, len(acts)) - 1])
"""
STEPS = "[print(f'step {n}/9  loss=2  step_seconds={%s}') for n in range(1, 9)]"
COMMAND = f"command={shlex.quote(sys.executable)} -S train.py {{tp}} {{pp}} {{mbs}}"
PADDLE = {
    **dict.fromkeys(("dp_degree", "mp_degree", "pp_degree", "micro_batch_size"), "auto"),
    **dict.fromkeys(("sharding_degree", "sharding_stage"), "auto"),
    **dict.fromkeys(("use_recompute", "recompute_granularity"), "auto"),
    "task_limit": 1,
    "max_time_per_task": 90,
    "model_cfg": {
        "hidden_size": 2048,
        "num_layers": 24,
        "num_attention_heads": 16,
        "vocab_size": 50304,
        "global_batch_size": 64,
    },
    "run_cmd": {
        "dp_degree": ["-o", "dist.dp"],
        "mp_degree": ["-o", "dist.mp"],
        "pp_degree": ["-o", "dist.pp"],
        "sharding_degree": ["-o", "dist.shards"],
        "sharding_stage": ["-o", "dist.stage"],
        "micro_batch_size": ["-o", "batch.micro"],
        "local_batch_size": ["-o", "batch.local"],
        "use_recompute": ["-o", "net.recompute"],
        "recompute_granularity": ["-o", "net.granularity"],
    },
    "metric_cfg": {"name": "step/s", "OptimizationDirection": "Maximize"},
}


def script_does(*acts):
    Path("train.py").write_text(SCRIPT)
    Path("acts").write_text("\n".join(acts))


def calls():
    lines = Path("calls").read_text().splitlines(True) if Path("calls").exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def history(out="job"):
    with Path(out, "history.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def require_sound_real_tuning(configure, document):
    trials = document["trials"]
    assert [x["status"] for x in trials] == ["ok", "ok"], trials
    best = min(trials, key=lambda x: x["measured"]["step_seconds"])
    winner = read_recipe(Path(document["recipe"]))
    assert winner.layout.name == best["name"] == document["best"]
    assert winner.training.steps > 4 and winner.training.checkpoints.save
    for trial in trials:
        lines = Path(trial["log"]).with_name("metrics.jsonl").read_text().splitlines()
        seconds = [json.loads(line)["step_seconds"] for line in lines]
        assert len(seconds) == 4 and min(seconds) <= trial["value"] <= max(seconds[1:])
    assert not list(Path().rglob("step-*"))
    predicted = configure("predict runs=job/history.csv format=json")
    assert predicted.err == ""
    assert [x["step_seconds"] for x in predicted.json["runs"]] == pytest.approx(
        [x["predicted"]["step_seconds"] for x in trials], rel=0.01
    )
    assert configure("calibrate runs=job/history.csv").code == 0


REAL = "model=llama_tiny gpu=cpu gpus=2 trials=2 steps=4 checkpoints=kept out=job format=json"


@pytest.mark.slow
def test_our_trainer_is_tuned_on_two_ranks(configure, monkeypatch):
    monkeypatch.setenv("PATH", with_warm_path(ENV)["PATH"])
    require_sound_real_tuning(configure, configure(f"tune {REAL} report=true").json)
    # The winner is a job like any other, and its figure stands until it becomes another job.
    assert configure("check job").code == 0
    tuned = contents("job")
    assert configure("update job").out.startswith("job: up to date.") and contents("job") == tuned
    subprocess.run(["git", "init", "--quiet"], check=True)
    listing = ["git", "ls-files", "--others", "--exclude-standard"]
    assert subprocess.check_output(listing, cwd="job", text=True).split() == [
        *(".generated.json", ".gitignore", "history.csv"),
        *("launch.sh", "recipe.yaml", "request.yaml"),
    ]
    edit("job/request.yaml", "^- gpus=2$", "- gpus=2\n- seq=32")
    assert configure("update job").code == 0
    assert "# Measured" not in Path("job/recipe.yaml").read_text()


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
def test_our_trainer_is_tuned_through_slurm(configure, slurm):
    done = slurm.run(*TUNE, *REAL.split(), "gpus_per_node=1", "launcher=slurm")
    require_sound_real_tuning(configure, json.loads(done.stdout))
    assert Path("job/job.sbatch").exists() and not slurm.run("squeue", "--noheader").stdout


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
def test_a_command_runs_on_each_node_and_a_killed_tuner_finds_its_job_again(configure, slurm):
    script_does("[time.sleep(0.1) for _ in iter(lambda: os.path.exists('go'), True)]; " + STEPS % 2)
    words = [*TUNE, *JOB.split(), "gpus_per_node=4", "launcher=slurm", "trials=1", COMMAND]
    with subprocess.Popen([*slurm.enter, *words], env=slurm.env) as tuner:
        wait_until(lambda: len(calls()) == 2, pause=0.1)
        tuner.kill()
    Path("go").touch()
    slurm.run(*words)
    assert len(calls()) == 2 and [x["step_seconds"] for x in history()] == ["2.0"]
    tuned = contents("job")
    assert configure("update job").code == 0 and contents("job") == tuned


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
def test_total_time_takes_a_trial_out_of_the_queue(configure, slurm):
    words = [*TUNE, *JOB.split(), "launcher=slurm", "sbatch_args=--hold", "total_time=3s"]
    options = {"env": slurm.env, "capture_output": True, "text": True, "timeout": 120}
    done = subprocess.run([*slurm.enter, *words, "trial_time=1s", COMMAND], **options)
    assert done.returncode == 1 and "total_time" in done.stdout, done.stderr
    assert not Path("job/history.csv").exists() and not slurm.run("squeue", "--noheader").stdout


@pytest.mark.slow
@pytest.mark.skipif("MEGATRON_LM" not in os.environ, reason="MEGATRON_LM names no checkout")
def test_megatron_lm_is_tuned_from_its_own_log(configure, monkeypatch):
    monkeypatch.setenv("PATH", ENV["PATH"])
    checkout = f"megatron_path={os.environ['MEGATRON_LM']}"
    trials = configure(f"tune {REAL}", checkout).json["trials"]
    assert [x["status"] for x in trials] == ["ok", "ok"] and not Path("kept").exists()


@pytest.mark.slow
def test_paddles_file_runs_exactly_one_consistent_trial(configure):
    Path("tuner.json").write_text(json.dumps(PADDLE))
    script_does("print('3.5 step/s')")
    result = configure(
        "tune auto_tuner_json=tuner.json gpus=2", f"command={sys.executable} train.py"
    )
    assert result.code == 0, result.err
    [[_, *words]] = calls()
    assert set(words[::2]) == {"-o"}
    got = dict(word.split("=") for word in words[1::2])
    dp, mp, pp, shards = (int(got[f"dist.{x}"]) for x in ("dp", "mp", "pp", "shards"))
    assert dp * mp * pp * shards == 2 and int(got["batch.local"]) * dp * shards == 64
    assert int(got["batch.local"]) % int(got["batch.micro"]) == 0
    assert "3.5" in result.out


@pytest.mark.slow
def test_it_learns_that_the_cluster_is_not_as_predicted_and_stops_by_itself(configure):
    script_does(STEPS % "float(sys.argv[1]) ** -1 + 0.1 * int(sys.argv[2])")  # tp is free here
    document = configure(f"tune {JOB} trials=30 format=json", COMMAND).json
    first, best = document["trials"][0], read_recipe(Path("job"))
    assert (first["layout"]["tp"], best.layout.tp) == (1, 8)
    assert "likely to win" in document["notes"][0]


@pytest.mark.slow
def test_each_kind_of_failure_is_told_apart_and_no_result_is_lost(configure):
    orphan = "subprocess.Popen(['sleep', '600'], start_new_session=True)"
    script_does(
        "print('torch.OutOfMemoryError: CUDA out of memory.'); sys.exit(1)",
        "print('=last <words>'); sys.exit(3)",
        "print('waiting', flush=True); time.sleep(600)",
        "sys.stdout.buffer.write(bytes(range(256)) * 99)",
        f"open('orphan', 'w').write(str({orphan}.pid)); {STEPS % 1.5}",
    )
    result = configure(f"tune {JOB} trials=4 trial_time=3s", COMMAND)
    assert result.code == 1 and not Path("job/recipe.yaml").exists()
    for words in ("ran out of memory", "crashed", "timed out", "never printed", "=last <words>"):
        assert words in result.out
    document = configure(f"tune {JOB} trials=5 trial_time=30s format=json", COMMAND).json
    trials = document["trials"]
    assert [x["status"] for x in trials] == ["oom", "crash", "timeout", "no_metric", "ok"]
    assert max(x["predicted_memory_gib"] for x in trials[1:]) < trials[0]["predicted_memory_gib"]
    assert len(calls()) == 5 and not psutil.pid_exists(int(Path("orphan").read_text()))
    assert len(configure("predict runs=job/history.csv format=json").json["runs"]) == 5


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_tuner_that_is_ended_mid_trial_goes_on_where_it_stopped(configure, number):
    script_does("sys.exit(1)", "time.sleep(600)", STEPS % 2)
    words = [*JOB.split(), "trials=2", COMMAND]
    with subprocess.Popen([*TUNE, *words]) as tuner:
        wait_until(lambda: len(calls()) == 2)
        trial = psutil.Process(calls()[1][0])
        tuner.send_signal(number)
    wait_until(lambda: are_gone([trial]), 60)
    assert [row["status"] for row in history()] == ["crash"]
    assert configure("tune", *words).code == 0
    assert [row["status"] for row in history()] == ["crash", "ok"]
    assert calls()[2][1:] == calls()[1][1:]


@pytest.mark.slow
def test_total_time_cuts_a_trial_short_without_holding_it_against_the_layout(configure):
    script_does("time.sleep(600)")
    result = configure(f"tune {JOB} total_time=1s", COMMAND)
    assert result.code == 1 and "total_time" in result.out
    assert not Path("job/history.csv").exists()


@pytest.mark.slow
def test_a_named_metric_decides_and_the_winner_runs_in_full_on_request(configure):
    script_does("print('tokens/s: 1e3')", "print('tokens/s=2e3')")
    command = f"{COMMAND} {{steps}} {{sequence_parallel:--sp}} " + "{{tp}}{{a:1}} {recipe}"
    result = configure(f"tune {JOB} trials=2 steps=5 metric=tokens/s run_best=true", command)
    assert result.code == 0, result.err
    _, second, full = calls()
    winner = read_recipe(Path(full[-1]))
    assert full[1:4] == second[1:4] and (second[4], full[4]) == ("5", str(winner.training.steps))
    assert ("--sp" in full) == winner.layout.sequence_parallel and full[-2] == "{tp}{a:1}"
    assert read_recipe(Path(second[-1])).layout == winner.layout


@pytest.mark.slow
def test_update_leaves_a_job_that_was_tuned_for_the_users_command(configure):
    script_does(STEPS % 2)
    assert configure(f"tune {JOB} trials=1", COMMAND).code == 0
    tuned = contents("job")
    result = configure("update .")
    assert result.code == 0 and "only configure tune" in result.out and contents("job") == tuned
    Path("job/recipe.yaml").unlink()  # as before there is a winner
    assert "trials" not in "".join(configure("update .")[1:]) and list(Path("job/trials").iterdir())


@pytest.mark.slow
def test_the_history_of_another_job_is_refused_or_set_aside(configure):
    script_does(STEPS % 2)
    assert configure(f"tune {JOB} trials=1", COMMAND).code == 0
    before = Path("job/history.csv").read_bytes()
    for other, named in (("seq=1024", "seq is 2048 there"), ("metric=loss", "metric")):
        result = configure(f"tune {JOB} trials=1 {other}", COMMAND)
        assert result.code == 2 and "another job" in result.err and named in result.err
    assert configure(f"tune {JOB} trials=1 seq=1024 overwrite=true", COMMAND).code == 0
    assert Path("job/history.1.csv").read_bytes() == before and len(calls()) == 2


@pytest.mark.slow
def test_a_stored_history_goes_on_and_keeps_the_users_own_columns(configure):
    Path("job").mkdir()
    shutil.copy(DATA / "history-format-1.csv", "job/history.csv")
    stored = [{"ticket": "T-1", **row} for row in history()]
    with Path("job/history.csv").open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.DictWriter(file, list(stored[0]), delimiter=";")  # as a spreadsheet saves it
        table.writeheader()
        table.writerows(stored)
    Path("act.sh").write_text("echo step 1/1 step_seconds=1")
    result = configure(f"tune {JOB} trials=3", "command=sh act.sh {tp} {pp} {mbs}")
    assert result.code == 0 and "Resuming from trial 2" in result.err
    *earlier, new = history()
    assert earlier == [dict.fromkeys(new, "") | row for row in stored]  # newer columns stay empty
    assert (new["ticket"], new["step_seconds"]) == ("", "1.0")


@pytest.mark.parametrize(
    "base",
    [
        recipe_for("llama3_70b", 64),
        recipe_for("mixtral_8x7b", 64, grad_precision="bf16"),
        recipe_for("t5_3b", 16, "v100", engine="megatron-core", precision="fp16"),
        recipe_for("llama2_7b", 8, engine="deepspeed"),
    ],
    ids=lambda x: x.model.name,
)
def test_a_historys_row_is_predicted_as_its_recipe_was(base):
    candidates = plan(base, top=8).candidates
    rows = ({k: v for k, v in cells_of(x.recipe).items() if v is not None} for x in candidates)
    predictor = Predictor([run_of(Row("", cells, None)) for cells in rows])
    seconds = predictor.step_seconds(shipped_calibration().constants)
    assert seconds == pytest.approx([x.step_seconds for x in candidates], rel=0.03)


def test_a_trial_keeps_the_slope_of_the_warm_up():
    recipe = recipe_for("llama3_8b", 8)
    real, short = recipe.training, shortened(recipe, 12, Path("cache")).training
    assert short.steps == 12 and short.checkpoints.folder is None
    assert short.lr / short.schedule.warmup_steps == pytest.approx(
        real.lr / real.schedule.warmup_steps
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (["gpus=64"], "launcher=slurm"),
        (["launcher=kubeflow", "image=x"], "logs=DIR"),
        (["command=python train.py"], "no placeholder for the layout"),
        (["command=python train.py {tpp}"], "Did you mean tp"),
        (["command=python train.py {tp} | tee log"], "no shell"),
        (["command=A=1 python {tp}"], "env.NAME"),
        (["command=python {tp}", "mbs=[1,2]"], "has no {mbs}"),
        (["command=python {tp} --hf-token x", "launcher=slurm"], "command seems to hold"),
        (["command=python {tp} --hf-token x", "report=true"], "command seems to hold"),
        (["extra_args=--save /runs/real"], "checkpoints="),
        (["top=3"], "no meaning"),
        (["trials=0"], "trials=0"),
        (["steps=1"], "steps=1"),
        (["trial_time=90"], "with its unit"),
        (["metric=score"], "direction=min or"),
        (["direction=max"], "slowest"),
        (["logs=.", "trials=2"], "runs no trial"),
        (["logs=nowhere"], "not a folder"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(configure, settings, named):
    result = configure("tune model=gpt3_126m", *settings)
    assert result.code == 2 and named in result.err, result.err
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_metrics_name_gives_its_direction():
    rates = ["tokens/s", "tokens/s/gpu", "samples/sec", "interval_samples_per_second", "speed"]
    costs = ["speed (ms/step)", "throughput s/it", "speed_sec_per_step", "batch_cost", "s/sample"]
    for name in rates + costs:
        metric = read_tune_settings([Setting("metric", "metric", name)]).metric
        assert metric == (name, name in rates)


def test_steps_are_refused_where_paddles_file_sets_them(configure):
    Path("tuner.json").write_text(json.dumps(PADDLE))
    result = configure("tune auto_tuner_json=tuner.json gpus=2 steps=5 command=true")
    assert result.code == 2 and "search_stage" in result.err


def test_the_tuners_keys_go_only_with_the_tuner(configure):
    assert "only with configure tune" in configure("model=gpt3_126m trials=2").err


@pytest.mark.slow
def test_a_trials_short_recipe_is_never_taken_for_the_job(configure):
    script_does(STEPS % 2)
    assert configure(f"tune {JOB} trials=1", f"{COMMAND} {{recipe}}").code == 0
    winner = read_recipe(Path("job"))
    Path("job/recipe.yaml").rename("winner.yaml")  # as if the tuner had been stopped
    assert "holds no recipe" in configure("tune logs=job out=report").err
    assert configure("tune logs=job recipe=winner.yaml out=report").code == 0
    assert read_recipe(Path("report")) == winner


@pytest.mark.slow
def test_nothing_that_was_asked_for_is_dropped_in_silence(configure):
    script_does(STEPS % 2)
    line = f"tune {JOB} trials=1 time_limit=5m extra_args=--verbose"
    result = configure(line, COMMAND, "env.GREETING=a b")
    assert "does not use time_limit" in result.err and "extra_args is not used" in result.err
    assert "Next: GREETING='a b' " in result.out
    result = configure(f"{line} format=csv", COMMAND, "env.GREETING=a b", "mbs=16")
    assert "1 of the history's trials lie outside this search" in result.err


def test_a_file_in_the_winners_way_is_found_before_any_trial(configure):
    Path("job").mkdir()
    Path("job/config.json").write_text("{}")
    result = configure("tune model=llama_tiny gpu=cpu gpus=2 engine=deepspeed out=job")
    assert result.code == 2 and "config.json" in result.err and not Path("job/trials").exists()


def test_a_trial_does_not_go_on_from_the_runs_checkpoint():
    recipe = recipe_for("gpt3_tiny", 1)
    words = ("--load", "a", "--manual-gc", "--load=b", "--pretrained-checkpoint", "c")
    recipe = replace(recipe, launch=replace(recipe.launch, extra_args=words))
    kept = shortened(recipe, 5, Path()).launch.extra_args
    assert kept == ("--manual-gc", "--pretrained-checkpoint", "c")
    own_script = replace(recipe, launch=replace(recipe.launch, engine="deepspeed"))
    assert shortened(own_script, 5, Path()).launch.extra_args == words


@pytest.mark.slow
def test_files_that_would_not_start_the_winner_are_pointed_out(configure):
    configure(f"{JOB} top=1")
    Path("tuner.json").write_text(json.dumps(PADDLE | {"sharding_degree": 2, "sharding_stage": 3}))
    script_does("print('3.5 step/s')")
    command = f"command={sys.executable} train.py"
    out = configure("tune auto_tuner_json=tuner.json gpus=2 out=job", command).out
    assert "only records the winner" in out and "job/launch.sh is left from before" in out
