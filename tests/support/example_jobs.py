"""Runs the jobs of the deepspeed and lightning engines, and says what they should have done."""

import contextlib
import io
import json
import shlex
import subprocess
from pathlib import Path

from configurator.cli.main import main
from configurator.files.recipe_file import read_recipe
from configurator.train.supervisor import free_port
from tests.support.processes import ENV, metrics
from tests.support.warm_python import with_warm_path

STEPS = 6
# Small, with two micro-batches a step, a warm-up that ends, and clipping that acts.
TINY = (
    f"gpu=cpu gpus=2 model.layers=2 seq=16 gbs=8 mbs=2 tokens={STEPS * 8 * 16 / 1000}k "
    "recompute=none lr=0.01 training.schedule.warmup_steps=2 training.optimizer.clip_grad=0.5 "
    "training.optimizer.weight_decay=2 training.validation.every_steps=2"
)


def plan(folder, *settings):
    """Of settings with the same key, the last wins."""
    words = {word.split("=")[0]: word for word in shlex.split(" ".join(settings))}
    with contextlib.redirect_stdout(io.StringIO()):
        assert main([*words.values(), f"out={folder}"]) == 0
    return folder


def logged(folder, name):
    return [record[name] for record in metrics(folder) if name in record]


def environment(**more):
    ranks = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"}
    return {**ENV, **ranks, "HF_HUB_OFFLINE": "1", **more}


@contextlib.contextmanager
def started(command, env):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), env=env, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its ranks


def finish(process):
    log, _ = process.communicate(timeout=600)
    assert process.returncode == 0, log[max(log.find("Traceback") - 500, 0) :][:8000]
    return log


def run_in_turn(engine, starts):
    """Each start is a job's folder and arguments. One pair of ranks runs all, to save imports."""
    env = with_warm_path(environment(DS_ACCELERATOR="cpu"))
    torchrun = ("torchrun", "--nproc-per-node", 2, "--master-port", env["MASTER_PORT"], "--")
    words = json.dumps([list(map(str, start)) for start in starts])
    with started(
        [*torchrun, Path(__file__).with_name("example_ranks.py"), engine, words], env
    ) as x:
        return finish(x)


def megatron_rates(folder):
    """The learning rate of each step, from the scheduler that our own trainer uses."""
    import torch

    from configurator.train.schedule import scheduler_for

    recipe, optimizer = read_recipe(folder / "recipe.yaml"), torch.optim.SGD([torch.zeros(1)])
    return [scheduler_for(recipe, optimizer, n).get_lr({}) for n in range(recipe.training.steps)]


def save_weights(job, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job))
    model.save_pretrained(folder)
    return folder


def plain_training(folder):
    """Losses and gradient norms of the recipe in one process of plain torch, in whole batches."""
    import numpy as np
    import torch
    from transformers import AutoModelForCausalLM

    from configurator.examples.example_data import Corpus

    training = read_recipe(folder / "recipe.yaml").training
    corpus, adam = Corpus(json.loads((folder / "training.json").read_text())), training.optimizer
    model = AutoModelForCausalLM.from_pretrained(training.init).train()
    groups = [
        {"params": [x], "weight_decay": 0 if "norm" in name else adam.weight_decay}
        for name, x in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(adam.beta1, adam.beta2), eps=adam.eps)
    losses, norms = [], []
    for step, rate in enumerate(megatron_rates(folder)):
        rows = [corpus.sample(step * training.gbs + n)["input_ids"] for n in range(training.gbs)]
        tokens = torch.from_numpy(np.array(rows))
        loss = model(input_ids=tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), adam.clip_grad).item())
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
    assert min(norms) > adam.clip_grad
    return losses, norms
