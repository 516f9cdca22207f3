"""The generated launch.sh trains on two CPU ranks under Megatron-LM's unmodified scripts."""

import contextlib
import math
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from configurator.megatron.releases import at_least
from configurator.train.supervisor import free_port
from tests.support.processes import ENV, wait_until
from tests.support.real_megatron.client import release_of
from tests.support.warm_python import with_warm_path

CHECKOUT = os.environ.get("MEGATRON_LM")
STEPS = 150  # BERT learns from only the masked tokens
NOISE = 0.03  # of the loss from one batch to the next
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHECKOUT, reason="MEGATRON_LM does not name a Megatron-LM checkout"),
]
if CHECKOUT:
    CHECKOUT = str(Path(CHECKOUT).resolve())  # the tests run in another folder


def launch(*arguments, stop_after=None, fails=False, checkout=CHECKOUT):
    env = {
        **(ENV if stop_after else with_warm_path(ENV)),  # a stop needs the real tree of processes
        "MEGATRON_PATH": checkout,
        "MASTER_PORT": str(free_port()),
        "PYTHONDONTWRITEBYTECODE": "1",  # the checkout stays as it is
    }
    command = ["job/launch.sh", "--log-interval", "1", *arguments]
    file = Path("job/log.txt")
    with (
        file.open("w") as output,
        subprocess.Popen(command, env=env, stdout=output, stderr=output) as job,
    ):
        try:
            if stop_after:
                wait_until(lambda: stop_after in file.read_text(), pause=0.1)
                # As torchrun and Slurm do: to the ranks, their loaders and their helpers.
                for process in psutil.Process(job.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.terminate()
            job.wait(300)
        finally:
            job.terminate()  # unlike a kill, this lets torchrun end its ranks
    log = file.read_text()
    assert bool(job.returncode) == fails, log[max(log.find("Traceback"), 0) :][:6000]
    return log


@pytest.mark.parametrize(
    "settings",
    [
        "model=llama_tiny tp=2 sequence_parallel=true",
        "model=mixtral_tiny ep=2 tp=1 pp=1 zero=1",
        "model=bert_tiny pp=2",
        "model=t5_tiny tp=1 zero=1",
        "model=gpt3_tiny model.experts=4 model.top_k=2 model.attention_sinks=true ep=2 pp=1",
    ],
)
def test_the_launch_script_trains_and_saves(configure, settings):
    job = f"engine=megatron-lm gpu=cpu gpus=2 tokens={STEPS * 8 * 64 / 1000}k out=job {settings}"
    assert configure(f"{job} lr=0.003").code == 0
    log = launch()
    losses = [float(x) for x in re.findall(r"iteration +\d+/.*? lm loss: (\S+)", log)]
    assert len(losses) == STEPS
    # Random weights spread their guess evenly over the 1024 tokens.
    assert losses[0] == pytest.approx(math.log(1024), abs=0.3)
    assert statistics.mean(losses[-20:]) < losses[0] - NOISE
    saved = Path("job/checkpoints-synthetic/latest_checkpointed_iteration.txt")
    assert saved.read_text().strip() == str(STEPS)


def test_on_sigterm_it_saves_and_the_next_start_goes_on(configure):
    job = "model=llama_tiny engine=megatron-lm gpu=cpu gpus=2 checkpoints.every_steps=20 out=job"
    assert configure(job).code == 0
    launch(stop_after="iteration       21/")
    saved = int(Path("job/checkpoints-synthetic/latest_checkpointed_iteration.txt").read_text())
    assert 20 < saved < 40
    log = launch("--exit-interval", str(saved + 2))
    steps = re.findall(r"iteration +(\d+)/.*? lm loss", log)
    assert list(map(int, steps)) == [saved + 1, saved + 2]


FEATURES = (
    "model=deepseek_tiny model.init_std=0.2 engine=megatron-lm gpu=cpu gpus=2 gbs=8 seq=32 mbs=1 "
    "zero=1 tp=1 pp=1 ep=2 etp=1 model.mtp_layers=0 out=job overwrite=true "
    "training.checkpoints.save=false"
)


@pytest.mark.parametrize(
    ("precision", "steps", "features"),
    [
        ("fp32", 4, "dispatcher=allgather loss=native recompute_modules=mla_up_proj+mlp+moe"),
        # It needs 16 bits, whose rounding soon sends some tokens to other experts.
        ("bf16", 2, "ep_overlap=true recompute_modules=core_attn+layernorm+shared_experts"),
    ],
)
def test_features_leave_losses_and_gradients_alone(configure, precision, steps, features):
    def losses_and_norms(keys):
        assert configure(f"{FEATURES} precision={precision} {keys}").code == 0
        log = launch("--exit-interval", str(steps))
        return [*map(float, re.findall(r" (?:lm loss|grad norm): (\S+)", log))]

    expected = losses_and_norms("recompute=none")
    assert len(expected) == 2 * steps
    assert losses_and_norms(features) == pytest.approx(expected, rel=2e-3)


DP_3 = (
    "model=llama_tiny engine=megatron-lm gpu=cpu gbs=6 seq=16 mbs=1 zero=1 cp=1 pp=1 "
    "recompute=none training.schedule.warmup_steps=1 checkpoints=saved checkpoints.every_steps=2 "
    "out=job overwrite=true"
)
MANY_BUCKETS = "--ddp-bucket-size", "20000"
RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"


def losses_of(log):
    """Without the second step of a start, whose line gives the mean of two steps."""
    first, *rest = re.findall(r"iteration +(\d+)/.*? lm loss: (\S+)", log)
    return {int(step): float(loss) for step, loss in (first, *rest[1:])}


def go_back_to(step):
    Path("saved/latest_checkpointed_iteration.txt").write_text(str(step))


def test_with_padded_buckets_it_resumes_exactly_and_can_change_its_layout(configure):
    assert configure(f"{DP_3} gpus=3 tp=1").code == 0
    whole = losses_of(launch(*MANY_BUCKETS, "--exit-interval", "6"))
    go_back_to(2)
    # The documented way to another layout: one step that is saved in the form that suits any.
    gentle = "--distrib-optim-fully-reshardable-mem-efficient"
    log = launch(*MANY_BUCKETS, RESHARDABLE, gentle, "--exit-interval", "1")
    assert losses_of(log) == {3: whole[3]}
    assert configure(f"{DP_3} gpus=2 tp=2").code == 0
    rest = losses_of(launch("--exit-interval", "6"))
    assert rest == pytest.approx({4: whole[4], 6: whole[6]}, abs=1e-5)


def test_latent_attention_has_the_same_gradients_under_tp(configure):
    def second_step():
        log = launch(RESHARDABLE, "--exit-interval", "2")
        (norm,) = re.findall(r"iteration +2/.*? grad norm: (\S+)", log)
        return float(norm)

    job = (
        "model=deepseek_tiny model.init_std=0.2 engine=megatron-lm gpu=cpu gpus=2 gbs=4 seq=32 "
        "mbs=1 zero=1 pp=1 ep=2 etp=1 checkpoints=saved checkpoints.every_steps=1 out=job "
        "overwrite=true"
    )
    assert configure(f"{job} tp=1").code == 0
    expected = second_step()
    go_back_to(1)
    assert configure(f"{job} tp=2").code == 0
    assert second_step() == pytest.approx(expected, abs=1.5e-3)  # three decimals are printed


def test_experts_are_not_resumed_under_another_split_of_the_same_size(configure):
    job = "model=mixtral_tiny engine=megatron-lm gpu=cpu gpus=4 tp=1 pp=1 zero=1 out=job"
    assert configure(f"{job} ep=4 etp=1").code == 0
    launch("--exit-interval", "1")
    assert configure(f"{job} ep=2 etp=2").code == 0
    assert "was saved with ep=4 etp=1" in launch("--exit-interval", "1", fails=True)


def test_a_shifted_checkpoint_is_refused_until_it_is_repaired(configure):
    if at_least(release_of(Path(CHECKOUT)), "0.20"):
        pytest.skip("this release saves no shifted checkpoint")
    assert configure(f"{DP_3} gpus=3 tp=1").code == 0
    unfixed, entry = Path("unfixed"), Path(CHECKOUT, "pretrain_gpt.py")
    unfixed.mkdir()
    for path in set(Path(CHECKOUT).iterdir()) - {entry}:
        (unfixed / path.name).symlink_to(path)
    (unfixed / entry.name).write_text(
        "from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer as Adam\n"
        "name = 'sharded_param_state_fully_reshardable'\n"
        "setattr(Adam, name, getattr(Adam, name).__wrapped__)\n" + entry.read_text()
    )
    log = launch(*MANY_BUCKETS, RESHARDABLE, "--exit-interval", "5", checkout="unfixed")
    whole = losses_of(log)
    go_back_to(2)
    assert "python -m configurator.train.repair" in launch("--exit-interval", "5", fails=True)
    subprocess.run([sys.executable, "-m", "configurator.train.repair", "saved"], check=True)
    rest = losses_of(launch("--exit-interval", "5"))
    assert rest == pytest.approx({3: whole[3], 5: whole[5]}, abs=1e-3)


def test_a_fine_tuning_script_starts_from_its_weights_and_then_resumes(configure):
    job = "model=llama_tiny engine=megatron-lm gpu=cpu gpus=1 out=job checkpoints=base"
    assert configure(job).code == 0
    launch("--exit-interval", "3")
    text = Path("job/launch.sh").read_text().replace("--save base", "--save tuned --finetune")
    Path("job/launch.sh").write_text(text)
    assert configure("export recipe=job/launch.sh out=job overwrite=true").code == 0
    first, second = (launch("--exit-interval", "1") for _ in range(2))
    assert re.search(r"loaded checkpoint from base .* iteration 0", first)
    assert re.search(r"loaded checkpoint from tuned .* iteration 1", second)
