"""The digest by which a history knows its job."""

from dataclasses import replace
from pathlib import Path

import pytest

from configurator.fields import patched
from configurator.files.recipe_file import read_recipe
from configurator.measurements.runs import cells_of
from configurator.recipes import llama, mixtral, t5
from configurator.recipes.kernels import kernels_of
from configurator.tune.history import job_digest
from configurator.tune.records import Metric

LLAMA = llama.pretrain_recipe("llama3_8b")
OWN_LAUNCH = {"engine": "megatron-lm", "extra_args": ["--seed", "1"], "env": {"A": "b"}}
GPT = (
    "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --max-position-embeddings 128 "
    "--micro-batch-size 1 --bf16 --lr 3e-4 --train-iters 10 --padded-vocab-size 1024 --mock-data "
    "--tokenizer-type NullTokenizer --vocab-size 1023 --eval-interval 5 --eval-iters 1"
)
# As release 0.1.0 computes them. Users' histories hold such digests, so never refresh these.
RELEASED = {
    "job-4e3885725bd5": (LLAMA, Metric()),
    "job-0eed0b94ef96": (mixtral.pretrain_recipe("mixtral_8x7b"), Metric()),
    "job-d61f52ab7ccc": (t5.pretrain_recipe("t5_3b"), Metric()),
    "job-3c8b397a2c71": (
        replace(LLAMA, launch=patched(LLAMA.launch, OWN_LAUNCH, "launch")),
        Metric("loss", maximize=True),
        ["train.sh"],
    ),
}


@pytest.mark.parametrize("digest", RELEASED)
def test_a_released_digest_survives_a_new_column(digest, monkeypatch):
    assert job_digest(*RELEASED[digest]) == digest
    monkeypatch.setattr("configurator.tune.history.cells_of", lambda x: cells_of(x) | {"new": 1})
    assert job_digest(*RELEASED[digest]) == digest


def test_other_kernels_make_another_job_and_another_oldest_release_does_not():
    usual = kernels_of(LLAMA)
    others = [
        replace(LLAMA, kernels=replace(usual, attention="unfused")),
        replace(LLAMA, kernels=replace(usual, dp_overlap=False)),
    ]
    assert len({job_digest(recipe, Metric()) for recipe in (LLAMA, *others)}) == 3
    pinned = replace(LLAMA, launch=replace(LLAMA.launch, megatron="0.21.0"))
    assert job_digest(pinned, Metric()) == job_digest(LLAMA, Metric())
    assert job_digest(replace(LLAMA, kernels=usual), Metric()) == job_digest(LLAMA, Metric())


def test_the_fusions_that_a_script_turns_off_stay_where_stored_digests_have_them(configure):
    flags = "--no-bias-dropout-fusion", "--seq-length=128", "--no-bias-gelu-fusion"
    Path("job.sh").write_text(
        f"torchrun --nproc-per-node 8 pretrain_gpt.py {GPT} {' '.join(flags)}"
    )
    assert configure("export recipe=job.sh out=job").code == 0
    assert job_digest(read_recipe(Path("job")), Metric()) == "job-492035c6d3f0"  # by release 0.1.0
