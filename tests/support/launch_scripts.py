"""Small Megatron-LM jobs as someone else would write them."""

import json
from pathlib import Path

from configurator.cli.arguments import ConfigPlaces, parse_arguments
from configurator.cli.job_settings import read_job
from configurator.cli.scripts import read_script

GPT = (
    "--num-layers 24 --hidden-size 2048 --num-attention-heads 16 --seq-length 2048 "
    "--max-position-embeddings 2048 --micro-batch-size 2 --global-batch-size 256 --bf16 "
    "--train-iters 5000 --lr 3e-4 --eval-interval 1000 --mock-data "
    "--tokenizer-type NullTokenizer --vocab-size 49999"
)
TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"


def write_script(flags, gpus=8, entry="gpt", head="", name="pretrain.sh"):
    Path(name).write_text(
        f"#!/bin/bash\nexport CUDA_DEVICE_MAX_CONNECTIONS=1\n{head}\n"
        f"torchrun --nnodes {-(-gpus // 8)} --nproc_per_node {min(gpus, 8)} "
        f"pretrain_{entry}.py {flags}\n"
    )
    return name


def checked(configure, *words):
    """Return the exit code of `configure check`, and its result for the one file."""
    code, out, _ = configure("check format=json", *words)
    return code, json.loads(out)["files"][0]


def imported(file, *keys):
    if not keys:  # Hydra takes longer than all the rest
        return read_script(
            Path(file), (), {x: {} for x in ("cluster", "model", "training", "pins")}
        )
    return read_job(
        parse_arguments([f"recipe={file}", *keys]).settings, ConfigPlaces(), searches=False
    ).script
