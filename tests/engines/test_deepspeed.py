"""ds_config.json and the example script, against real DeepSpeed on two CPU ranks."""

import json
import math
import re
import signal
from pathlib import Path

import psutil
import pytest

from configurator.engines.command import TRAINER_METRICS
from tests.support.example_jobs import (
    STEPS,
    TINY,
    environment,
    finish,
    logged,
    megatron_rates,
    plain_training,
    plan,
    run_in_turn,
    save_weights,
    started,
)
from tests.support.warm_python import warm_python

pytestmark = pytest.mark.xdist_group("deepspeed")  # so that its jobs run once

JOB = f"engine=deepspeed model=llama_tiny {TINY}"
LAYOUTS = [
    *(f"zero={stage}" for stage in range(4)),
    *(f"zero={stage} offload=optimizer" for stage in (1, 2, 3)),
    "zero=3 offload=parameters",
    "zero=3 recompute=full mbs=4",
]
HALVED = [f"precision=bf16 zero={stage}" for stage in range(4)]
RESUMED = ["precision=bf16 zero=0", "zero=2 offload=optimizer", "zero=3"]
MODELS = [f"model={name}_tiny zero=3" for name in ("gpt3", "mixtral", "bert", "t5")]
DECAYS = ["cosine", "linear", "constant"]
FLOOR = "training.schedule.min_lr_fraction=0.2"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root, folders, starts = tmp_path_factory.mktemp("deepspeed"), {}, []

    def add(name, settings, *arguments):
        folders[name] = plan(root / str(len(folders)), JOB, settings)
        starts.extend([folders[name], *words] for words in arguments or [()])

    add("random", "zero=0")
    add("random under zero.Init", "zero=3")
    init = f"init={save_weights(folders['random'], root / 'weights')}"
    for layout in LAYOUTS + HALVED:
        add(layout, f"{init} {layout}")
    for layout in RESUMED:
        add(f"resumed {layout}", f"{init} {layout}", ["--steps", 3], [])
    add("fresh", f"{init} zero=1", ["--steps", 3], ["--fresh_scheduler"], [])
    for model in MODELS:
        add(model, model)
    for decay in DECAYS:
        add(decay, f"entrypoint=mine.py zero=1 {FLOOR} training.schedule.decay={decay}")
    run_in_turn("deepspeed", starts)
    return folders


@pytest.fixture(scope="module")
def plain(jobs):
    return plain_training(jobs["zero=0"])


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS + HALVED)
def test_every_layout_trains_as_one_process_of_plain_torch_does(jobs, plain, layout):
    folder, (losses, norms) = jobs[layout], plain
    tolerance = 0.03 if layout in HALVED else 1e-4
    assert logged(folder, "lr") == pytest.approx(megatron_rates(folder), rel=1e-12)
    assert logged(folder, "loss") == pytest.approx(losses, abs=tolerance)
    assert logged(folder, "grad_norm") == pytest.approx(norms, rel=tolerance)
    validation = logged(jobs["zero=0"], "validation_loss")
    assert len(validation) == STEPS // 2
    assert logged(folder, "validation_loss") == pytest.approx(validation, abs=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("layout", RESUMED)
def test_a_resumed_run_is_the_uninterrupted_one(jobs, layout):
    for name in ("step", "lr", "loss", "validation_loss"):
        assert logged(jobs[f"resumed {layout}"], name) == logged(jobs[layout], name)


@pytest.mark.slow
def test_a_resume_without_the_scheduler_warms_up_again(jobs):
    assert logged(jobs["fresh"], "lr") == pytest.approx(megatron_rates(jobs["fresh"])[:3] * 2)
    assert logged(jobs["fresh"], "loss")[:4] == logged(jobs["zero=1"], "loss")[:4]


@pytest.mark.slow
def test_weights_made_under_zero_init_have_the_models_own_spread(jobs):
    whole, sharded = (logged(jobs[x], "grad_norm")[0] for x in ("random", "random under zero.Init"))
    assert sharded == pytest.approx(whole, rel=0.2)
    first_loss = logged(jobs["random under zero.Init"], "loss")[0]
    assert first_loss == pytest.approx(math.log(1024), abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_every_kind_of_model_trains(jobs, model):
    assert logged(jobs[model], "step") == list(range(1, STEPS + 1))
    assert all(norm > 0 for norm in logged(jobs[model], "grad_norm"))
    assert len(set(logged(jobs[model], "validation_loss"))) == STEPS // 2  # the weights move


@pytest.mark.slow
@pytest.mark.parametrize("decay", DECAYS)
def test_deepspeeds_own_scheduler_is_the_recipes_at_most_a_step_late(jobs, decay):
    wanted = megatron_rates(jobs[decay])
    late = [0, *wanted[:-1]]
    expected = late[:3] + wanted[3:] if decay == "cosine" else late
    assert logged(jobs[decay], "lr") == pytest.approx(expected, rel=1e-12)


@pytest.mark.slow
def test_the_launch_script_saves_on_sigterm(tmp_path):
    folder = plan(tmp_path / "a $job's folder", JOB, "zero=2 tokens=1B")
    with started([folder / "launch.sh"], environment()) as job:
        line = next(line for line in job.stdout if line.startswith("step 2/"))
        psutil.Process(job.pid).children()[-1].send_signal(signal.SIGTERM)  # one is enough
        finish(job)
    for name, pattern in TRAINER_METRICS.items():
        value = logged(folder, name)[name != "validation_loss"]
        assert float(re.search(pattern, line)[1]) == pytest.approx(value, rel=1e-4)
    saved = json.loads((folder / "checkpoints/latest.json").read_text())["name"]
    assert saved == f"step-{logged(folder, 'step')[-1]}"
    assert len(list((folder / "checkpoints" / saved).glob("*optim_states.pt"))) == 2


_PARSE_ON_64_RANKS = """
import json, sys, deepspeed, torch
from deepspeed.runtime.config import DeepSpeedConfig
from torch.testing._internal.distributed.fake_pg import FakeStore
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=64)
deepspeed.init_distributed("fake", auto_mpi_discovery=False)
print(json.dumps([
    [x.world_size, x.train_batch_size, x.zero_optimization_stage, x.float16_config.enabled,
     x.bfloat16_config.enabled, bool(x.zero_config.offload_param), x.gradient_clipping]
    for x in map(DeepSpeedConfig, sys.argv[1:])
]))
"""


@pytest.mark.slow
def test_deepspeed_accepts_configs_for_64_gpus(tmp_path):
    cases = {
        "zero=1 precision=fp16": [64, 512, 1, True, False, False, 1],
        "zero=2 offload=optimizer training.optimizer.clip_grad=0": [
            64,
            512,
            2,
            False,
            True,
            False,
            0,
        ],
        "zero=3 offload=parameters": [64, 512, 3, False, True, True, 1],
    }
    job = "engine=deepspeed model=llama32_1b gpus=64 gbs=512 seq=2048"
    files = [plan(tmp_path / str(n), job, x) / "ds_config.json" for n, x in enumerate(cases)]
    command = [warm_python(), "-c", _PARSE_ON_64_RANKS, *files]
    with started(command, environment(DS_ACCELERATOR="cpu")) as parser:
        assert json.loads(re.search(r"^\[\[.*", finish(parser), re.M)[0]) == list(cases.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("gpu=cpu precision=fp16", "precision=fp16"),
        ("precision=fp8", "precision=fp8"),
        ("precision=fp16 zero=0", "zero=0 with precision=fp16"),
        ("tp=2", "tp=2"),
        ("zero=2 offload=parameters", "offload=parameters"),
        (
            "entrypoint=a.py training.schedule.decay=inverse-square-root",
            "decay=inverse-square-root",
        ),
    ],
)
def test_what_deepspeed_cannot_express_is_refused_by_name(configure, settings, named):
    result = configure(f"engine=deepspeed model=llama_tiny gpus=2 out=job {settings}")
    assert result.code and named in result.err
    assert not Path("job").exists()


def test_a_users_script_takes_the_examples_place(configure):
    job = "engine=deepspeed model=llama_tiny gpus=2 zero=0 entrypoint=-mine.py extra_args=--fast"
    result = configure(f"{job} training.schedule.warmup_steps=0 out=job")
    for warning in ("Your script must set", "at least 2 steps", "gradients in bf16"):
        assert warning in " ".join((result.out + result.err).split())
    script = Path("job/launch.sh").read_text()
    assert {"./-mine.py", "--fast"} <= set(re.split(r"[\s()]", script))
    assert not list(Path("job").glob("*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("data", ["data=a.txt", "data=corpus tokenizer=vocab.txt"])
def test_data_that_the_example_cannot_read_is_left_to_a_users_script(configure, data):
    job = f"engine=deepspeed model=llama_tiny gpu=cpu {data}"
    assert "tokenizer=" in configure(f"{job} out=example").out
    assert not Path("example/launch.sh").exists()
    assert configure(f"{job} entrypoint=mine.py out=own").code == 0
    assert Path("own/launch.sh").exists()
