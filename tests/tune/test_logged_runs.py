"""`configure calibrate logs=` and `configure predict logs=`."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from configurator.cost.calibration import read_calibration
from configurator.files.recipe_file import read_recipe
from configurator.train.supervisor import free_port
from tests.support.processes import ENV

ARGUMENTS = {
    "bf16": True,
    "ffn_hidden_size": 16384,
    "global_batch_size": 256,
    "hidden_size": 4096,
    "lr": 0.0001,
    "max_position_embeddings": 2048,
    "micro_batch_size": 1,
    "num_attention_heads": 32,
    "num_layers": 24,
    "padded_vocab_size": 32000,
    "pipeline_model_parallel_size": 1,
    "seq_length": 2048,
    "tensor_model_parallel_size": 1,
    "tokenizer_type": "NullTokenizer",
    "train_iters": 6,
    "use_distributed_optimizer": True,
    "use_legacy_models": False,
    "vocab_size": 32000,
    "world_size": 8,
}
LAYOUTS = [
    {"micro_batch_size": 1},
    {"micro_batch_size": 2},
    {"tensor_model_parallel_size": 2, "micro_batch_size": 2},
    {"tensor_model_parallel_size": 4, "micro_batch_size": 4},
    {"pipeline_model_parallel_size": 2, "world_size": 16},
]
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
MEMORY = "[Rank {}] (after 2 iterations) memory (MB) | allocated: 9.0 | max allocated: {} | r: 1\n"


def block(**changes):
    rows = (f"  {name} {'.' * (48 - len(name))} {x}\n" for name, x in (ARGUMENTS | changes).items())
    dashes = "-" * 20
    return f"{dashes} arguments {dashes}\n{''.join(rows)}{dashes} end of arguments {dashes}\n"


def steps(*seconds, gbs=256):
    line = " iteration {}/ 9 | elapsed time per iteration (ms): {:.1f} | global batch size: {} |\n"
    return "".join(line.format(n, 1000 * x, gbs) for n, x in enumerate(seconds, start=1))


def steady(seconds):
    return steps(90, 45, *[seconds] * 4)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture
def read(configure):
    def run(files, keys="logs=logs gpu=h100"):
        write(files)
        return {x["id"]: x for x in configure(f"predict {keys} format=json").json["runs"]}

    return run


def times(answers):
    return {name: x.get("measured_step_seconds") for name, x in answers.items()}


@pytest.fixture
def slow_cluster(read):
    """Five logs, each 1.4 times as slow as predicted."""
    names = [f"logs/{n}.log" for n in range(len(LAYOUTS))]
    answers = read({name: block(**x) + steady(5) for name, x in zip(names, LAYOUTS, strict=True)})
    for name, layout in zip(names, LAYOUTS, strict=True):
        write({name: block(**layout) + steady(1.4 * answers[name]["step_seconds"])})


@pytest.mark.slow
def test_a_log_is_predicted_as_check_predicts_it(configure, read):
    [answer] = read({"logs/a.log": block(**LAYOUTS[4]) + steady(3)}, "logs=logs gpu=a100").values()
    [checked] = configure("check logs/a.log gpu=a100 format=json").json["files"]
    assert (answer["layout"], answer["gpus"]) == ("tp1-pp2-dp8-mbs1-zero1", 16)
    assert answer["step_seconds"] == pytest.approx(checked["step_seconds"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("slow_cluster")
def test_five_logs_calibrate_a_cluster_and_bad_ones_are_named(configure, read):
    bad = {
        "logs/cut.log": (block()[:600], "cut short"),
        "logs/fast.log": (block(micro_batch_size=4) + steady(0.01), "Did it run on h100?"),
        "logs/idle.log": (block(), "no step time"),
        "logs/short.log": (block() + steps(90, 45), "2 of the 3 step times"),
        "logs/tail.log": (steady(3), "no block of arguments"),
        "logs/uneven.log": (block(tensor_model_parallel_size=3) + steady(3), "divide"),
    }
    write({name: text for name, (text, _) in bad.items()})
    write({"logs/crashed.log": block(tensor_model_parallel_size=8) + OUT_OF_MEMORY})
    result = configure("calibrate logs=logs gpu=h100 format=json")
    assert result.code == 0 and result.json["runs"] == 5
    assert result.json["error_after"] < 0.05 and result.json["error_before"] > 0.25
    errors = {x["id"]: x["error"] for x in result.json["logs"] if "error" in x}
    assert errors.keys() == bad.keys()
    for name, (_, words) in bad.items():
        assert words in errors[name] and f"{name}: {errors[name]}" in result.err
    assert "predicted to fit: logs/crashed.log" in result.err
    after = read({}, "logs=logs/[0-4].log gpu=h100 calibration=calibration.yaml")
    assert [x["step_seconds"] for x in after.values()] == pytest.approx(
        list(times(after).values()), rel=0.05
    )


@pytest.mark.slow
@pytest.mark.usefixtures("slow_cluster")
@pytest.mark.parametrize(
    ("keys", "runs"),
    [
        ("runs=logs", 5),
        ("logs=logs/**/*.log", 5),
        ("logs=[logs/0.log,logs/[12].log]", 3),
        ("logs=logs/0.log,logs/1.log", 2),
        ("runs=logs/0.log logs=logs", 5),
        ("runs=runs.txt logs=logs/0.log", 2),
    ],
)
def test_logs_and_tables_add_up(configure, keys, runs):
    table = "gpu,gpus,layers,hidden,heads,seq,gbs,mbs,step_seconds\nh100,8,24,4096,32,2048,64,1,2\n"
    write({"runs.txt": table})
    result = configure(f"calibrate {keys} format=json")
    assert result.json["runs"] == runs and result.err.count("taken to be h100") == 1


@pytest.mark.slow
@pytest.mark.usefixtures("slow_cluster")
def test_the_restarts_of_a_job_count_once(configure):
    assert configure("calibrate logs=logs out=once.yaml").code == 0
    write({"logs/again.log": 9 * Path("logs/0.log").read_text()})
    assert configure("calibrate logs=logs out=often.yaml format=json").json["runs"] == 5
    assert read_calibration(Path("often.yaml")) == read_calibration(Path("once.yaml"))


def test_the_step_time_leaves_out_warm_up_stalls_and_a_smaller_batch(read):
    files = {
        "logs/brief.log": block() + steps(90, 45, 4),
        "logs/killed.log": block()
        + steady(4)
        + " iteration 7 | elapsed time per iteration (ms): 4",
        "logs/ramp.log": block() + steps(*[1] * 20, gbs=64) + steady(4),
        "logs/ramping.log": block() + steps(*[1] * 20, gbs=64) + steps(9, 9, 4, gbs=128),
        "logs/stalls.log": block() + steps(90, 45, 7, 4, 4, 60, 4, 4, 30) + "RuntimeError: NCCL\n",
    }
    answers = read(files)
    assert times(answers) == dict.fromkeys(files, 4)
    half, whole = (answers[f"logs/{x}.log"]["step_seconds"] for x in ("ramping", "ramp"))
    assert half == pytest.approx(whole / 2, rel=0.1)


def test_the_vocabulary_is_the_tokenizers(read):
    start = block(padded_vocab_size=None, vocab_size=None, tokenizer_type="HuggingFaceTokenizer")
    line = " > padded vocab (size: 99999) with 97 dummy tokens (new size: 100096)\n"
    files = {"logs/a.log": block(padded_vocab_size=100096, vocab_size=99999)}
    files |= {"logs/b.log": start + line, "logs/c.log": start}
    in_block, after_it, unknown = read({k: x + steady(5) for k, x in files.items()}).values()
    assert (
        after_it["step_seconds"] == in_block["step_seconds"] and "model.vocab=" in unknown["error"]
    )
    *known, typed = read({}, "logs=logs gpu=h100 model.vocab=1000").values()
    assert known == [in_block, after_it] and typed["step_seconds"] < in_block["step_seconds"]


def test_a_flag_that_is_not_modelled_is_named(configure):
    write({"a.log": block(deterministic_mode=True) + steady(5)})
    result = configure("predict runs=a.log")
    assert result.code == 0 and "--deterministic-mode" in result.err and "5.00 (" in result.out


def test_experts_are_costed_as_uneven_only_early_in_a_run_from_random_weights(read):
    experts = {"num_experts": 8, "ffn_hidden_size": 4096, "expert_model_parallel_size": 8}
    files = {
        "logs/early.log": block(**experts) + steady(9),
        "logs/finetune.log": block(**experts, finetune=True, load="base") + steady(9),
        "logs/late.log": block(**experts) + steady(9).replace(" 6/", " 6000/"),
    }
    early, finetune, late = (x["step_seconds"] for x in read(files).values())
    assert early > late == finetune


def test_each_job_of_a_log_keeps_its_own_steps(read):
    jobs = block() + steady(5), block(micro_batch_size=32) + OUT_OF_MEMORY, block(**LAYOUTS[1])
    answers = read({"logs/sweep.out": "".join(jobs) + steady(4)}).values()
    assert [(x["layout"][12:], x["status"], x["measured_step_seconds"]) for x in answers] == [
        ("mbs1-zero1", "ok", 5),
        ("mbs32-zero1", "oom", None),
        ("mbs2-zero1", "ok", 4),
    ]


def test_a_job_is_joined_from_its_ranks_files_only_where_they_can_be_no_others(read):
    answers = read(
        {
            "logs/nodes/node0.log": block(),
            "logs/nodes/node1.log": steady(3),
            "logs/slurm-1.out": block() + steady(4),
            "logs/slurm-1.err": "a warning\n",
            "logs/slurm-2.out": block(),
            "logs/slurm-2.err": OUT_OF_MEMORY,
            "logs/stray.log": steady(5),
            "logs/torchrun/0/stdout.log": block(),
            "logs/torchrun/3/stderr.log": "",
            "logs/torchrun/7/stdout.log": steady(6),
        }
    )
    assert {k: x.get("measured_step_seconds") or x.get("status") for k, x in answers.items()} == {
        "logs/nodes/node0.log": 3,
        "logs/slurm-1.out": 4,
        "logs/slurm-2.out": "oom",
        "logs/stray.log": None,
        "logs/torchrun/0/stdout.log": 6,
    }


def test_memory_is_compared_on_the_stages_that_report_it(read):
    log = block(**LAYOUTS[4]) + steady(3) + MEMORY.format(0, 1024)
    first, both = read({"logs/a.log": log, "logs/b.log": log + MEMORY.format(8, 2048)}).values()
    assert (first["measured_memory_gib"], both["measured_memory_gib"]) == (1, 2)
    [unmeasured] = read({"c.log": block(**LAYOUTS[4]) + steady(3)}, "logs=c.log").values()
    assert first["peak_memory_gib"] <= both["peak_memory_gib"] < unmeasured["peak_memory_gib"]


@pytest.mark.slow
def test_a_job_folder_says_what_its_logs_do_not(configure, read):
    plan = "model=gpt3_5b gpus=16 gpu=a100 top=2 format=json"
    ours = configure(f"{plan} out=logs/ours").json["candidates"][0]
    bridge = configure(f"{plan} engine=bridge out=logs/bridge").json["candidates"][1]
    gbs = read_recipe(Path("logs/bridge")).training.gbs
    metrics = "".join(json.dumps({"step_seconds": x}) + "\n" for x in (9, 8, 7, 7))
    named = f"logs/bridge/{bridge['name']}.log"
    files = {
        "logs/ours/metrics.jsonl": metrics,
        named: steps(9, 8, 6, gbs=gbs),
        "logs/bridge/slurm-1.out": steps(9, 8, 6, gbs=gbs),
    }
    answers = read(files, "logs=logs")
    assert "which recipe" in answers.pop("logs/bridge/slurm-1.out")["error"]
    assert times(answers) == {named: 6, "logs/ours/metrics.jsonl": 7}
    assert [x["step_seconds"] for x in answers.values()] == pytest.approx(
        [bridge["step_seconds"], ours["step_seconds"]], rel=1e-3
    )
    [beside] = read({"logs/ours/a.log": block() + steady(9)}, "logs=logs/ours/a.log").values()
    assert [beside] == list(read({}, "logs=logs/ours/a.log gpu=a100").values())
    assert [beside] != list(read({}, "logs=logs/ours/a.log gpu=h100").values())


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("", "logs=logs/"),
        ("logs=nowhere/*.log", "no file or folder"),
        ("logs=empty", "holds no log"),
        ("logs=a.log", "at least 2 different runs"),
        ("logs=a.log gpu=h1000", "h1000 is not known"),
        ("logs=a.log gpus_per_node=0", "gpus_per_node"),
        ("logs=a.log tp=2", "has no meaning"),
        ("logs=. out=a.log overwrite=true", "holds the runs"),
        ("runs=runs.csv gpu=a100", "has no meaning"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(configure, keys, words):
    table = "gpu,gpus,layers,hidden,heads,seq,gbs\nh100,8,2,64,2,64,8\n"
    write({"a.log": block() + steady(4), "empty/notes.md": "", "runs.csv": table})
    result = configure(f"calibrate {keys}")
    assert result.code == 2 and words in result.err and "Unused" not in result.err
    assert not Path("calibration.yaml").exists()


def test_the_tuner_ranks_logs_by_their_own_arguments(configure):
    write(
        {
            "logs/a/log.txt": block() + steady(4),
            "logs/b/log.txt": block(micro_batch_size=32) + OUT_OF_MEMORY,
        }
    )
    trials = configure("tune logs=logs gpu=h200 out=best format=json").json["trials"]
    assert [(x["layout"]["mbs"], x["value"] or x["status"]) for x in trials] == [
        (1, 4),
        (32, "oom"),
    ]
    assert read_recipe(Path("best")).cluster.gpu.name == "h200"


@pytest.mark.slow
@pytest.mark.skipif("MEGATRON_LM" not in os.environ, reason="MEGATRON_LM names no checkout")
def test_a_real_log_gives_the_job_that_ran(configure, read):
    job = "model=llama_tiny engine=megatron-lm gpu=cpu mbs=2 recompute=full top=1 out=job"
    [planned] = configure(f"{job} format=json").json["candidates"]
    checkout = Path(__file__).parents[2] / os.environ["MEGATRON_LM"]
    env = {"MEGATRON_PATH": str(checkout), "MASTER_PORT": str(free_port())}
    log = subprocess.run(
        ["job/launch.sh", "--log-interval", "1", "--exit-interval", "3"],
        env={**ENV, **env, "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    ).stdout
    [answer] = read({"logs/real.log": log}, "logs=logs gpu=cpu").values()
    assert answer["layout"] == planned["name"]
    assert answer["step_seconds"] == pytest.approx(planned["step_seconds"], rel=1e-3)
    third = log.split("elapsed time per iteration (ms): ")[3].split()[0]
    assert answer["measured_step_seconds"] == pytest.approx(float(third) / 1000, rel=1e-3)
