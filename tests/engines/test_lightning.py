"""trainer.yaml and the example script, against real Lightning on two CPU ranks."""

import contextlib
import json
import signal
from pathlib import Path

import pytest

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
from tests.support.warm_python import warm_python, with_warm_path

pytestmark = pytest.mark.xdist_group("lightning")  # so that its jobs run once

JOB = f"engine=lightning model=llama_tiny {TINY} zero=0"
# Planned for GPUs, and then run on CPUs: see example_ranks.py.
SHARDED = [f"gpu=h100 precision=fp32 zero={stage}" for stage in (1, 3)]
LAYOUTS = ["mbs=2", "mbs=4 recompute=full", "precision=bf16", *SHARDED]
MODELS = [f"model={name}_tiny" for name in ("mixtral", "bert", "t5")]
STOPS = [("mbs=2", 3), ("mbs=2", 4), (SHARDED[-1], 3)]  # step 4 ends with a validation


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root, folders, starts = tmp_path_factory.mktemp("lightning"), {}, []

    def add(name, settings, *arguments):
        folders[name] = plan(root / str(len(folders)), JOB, settings)
        starts.extend([folders[name], *words] for words in arguments or [()])

    add("dropout", "model=gpt3_tiny model.dropout=0.1")
    add("resumed dropout", "model=gpt3_tiny model.dropout=0.1", ["--trainer.max_steps=3"], [])
    init = f"init={save_weights(plan(root / 'shape', JOB), root / 'weights')}"
    add("unvalidated", f"{init} training.validation.share=0")
    add("fresh", init, ["--trainer.max_steps=3"], ["--model.fresh_scheduler=true"])
    for model in MODELS:
        add(model, model)
    for layout in LAYOUTS:
        add(layout, f"{init} {layout}")
    for layout, step in STOPS:
        add((layout, step), f"{init} {layout}", [f"--trainer.max_steps={step}"], [], [])
    run_in_turn("lightning", starts)
    return folders


@pytest.fixture(scope="module")
def plain(jobs):
    return plain_training(jobs["mbs=2"])


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_trains_on_the_global_batch_as_plain_torch_does(jobs, plain, layout):
    folder, (losses, norms) = jobs[layout], plain
    tolerance = 0.03 if "bf16" in layout else 1e-4
    assert logged(folder, "lr") == pytest.approx(megatron_rates(folder), rel=1e-12)
    assert logged(folder, "loss") == pytest.approx(losses, abs=tolerance)
    assert logged(folder, "grad_norm") == pytest.approx(norms, rel=tolerance)
    validation = logged(jobs["mbs=2"], "validation_loss")
    assert len(validation) == STEPS // 2
    assert logged(folder, "validation_loss") == pytest.approx(validation, abs=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("resumed", "whole"), [*((x, x[0]) for x in STOPS), ("resumed dropout", "dropout")]
)
def test_a_resumed_run_is_the_uninterrupted_one(jobs, resumed, whole):
    for name in ("step", "lr", "loss", "validation_loss"):
        assert logged(jobs[resumed], name) == logged(jobs[whole], name)


@pytest.mark.slow
def test_a_resume_without_the_scheduler_warms_up_again(jobs):
    assert logged(jobs["fresh"], "lr") == pytest.approx(megatron_rates(jobs["fresh"])[:3] * 2)
    assert logged(jobs["fresh"], "loss")[:4] == logged(jobs["mbs=2"], "loss")[:4]


@pytest.mark.slow
def test_validation_can_be_left_out(jobs):
    assert len(logged(jobs["unvalidated"], "loss")) == STEPS
    assert logged(jobs["unvalidated"], "validation_loss") == []


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_every_kind_of_model_trains(jobs, model):
    assert logged(jobs[model], "step") == list(range(1, STEPS + 1))
    assert all(norm > 0 for norm in logged(jobs[model], "grad_norm"))
    assert len(set(logged(jobs[model], "validation_loss"))) == STEPS // 2  # the weights move


@pytest.mark.slow
def test_ranks_of_srun_save_on_sigterm_and_the_launch_script_goes_on(tmp_path):
    folder = plan(tmp_path / "a $job's folder", JOB, "tokens=1B")
    command = [warm_python(), folder / "train_lightning.py", "fit", "--config"]
    env = environment(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_NODEID="0")
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(
                started(
                    [*command, folder / "trainer.yaml"],
                    env | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
                )
            )
            for rank in "01"
        ]
        assert any(line.startswith("step 2/") for line in ranks[0].stdout)
        for rank in ranks:
            rank.send_signal(signal.SIGTERM)
        for rank in ranks:
            finish(rank)
    stopped = logged(folder, "step")[-1]
    saved = json.loads((folder / "checkpoints/latest.json").read_text())["name"]
    assert saved == f"step-{stopped}.ckpt"
    command = [folder / "launch.sh", f"--trainer.max_steps={stopped + 2}"]
    with started(command, with_warm_path(environment())) as job:
        assert finish(job).count("  loss=") == 2
    assert logged(folder, "step") == list(range(1, stopped + 3))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("settings", ["zero=0", "zero=3 offload=parameters precision=fp16"])
def test_any_lightning_cli_takes_the_settings_for_64_gpus(tmp_path, monkeypatch, settings):
    from lightning.pytorch.cli import LightningCLI
    from lightning.pytorch.demos.boring_classes import BoringModel

    job = "engine=lightning model=llama32_1b gpus=64 gbs=512 seq=2048 mbs=2"
    config = plan(tmp_path, job, settings) / "trainer.yaml"
    monkeypatch.setattr("os.environ", environment(DS_ACCELERATOR="cpu"))  # Lightning writes to it
    monkeypatch.setattr("sys.argv", ["mine.py", f"--config={config}", "--trainer.accelerator=cpu"])
    trainer = LightningCLI(BoringModel, run=False).trainer
    assert trainer.world_size * 2 * trainer.accumulate_grad_batches == 512
    assert (trainer.num_nodes, trainer.gradient_clip_val) == (8, 1)
    if settings == "zero=0":
        assert trainer.precision == "bf16-mixed"
        assert trainer.strategy._ddp_kwargs["gradient_as_bucket_view"]
    else:
        assert trainer.strategy.zero_stage_3 and trainer.strategy.config["fp16"]["enabled"]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("gpu=cpu precision=fp16", "precision=fp16"),
        ("gpu=cpu gpus=2 zero=1", "zero=1"),
        ("gpus=12 gbs=12", "gpus=12"),
    ],
)
def test_what_lightning_cannot_express_is_refused_by_name(configure, settings, named):
    result = configure(f"engine=lightning model=llama_tiny out=job {settings}")
    assert result.code and named in result.err
    assert not Path("job").exists()
