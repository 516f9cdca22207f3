"""Ask the real Megatron code what it makes of a command line. No GPU is needed.

Request:
    world_size, argv
    entry        "gpt" (default), "bert", "t5", or "hybrid" (also "mamba")
    env          extra environment; CUDA_DEVICE_MAX_CONNECTIONS is unset unless given here
    capability   compute capability of the pretended GPU, [9, 0] by default
    build        also build the model, on the meta device
    tokenizer    also build the tokenizer, from local files
    log          also return, as log, what the validation prints
    until        the last stage to run (see worker.py); "container" leaves out the slow ones
    args, config names of the validated arguments and of TransformerConfig's fields to return
Reply:
    ok, error
    stage              the check that refused, or the last one run (see worker.py)
    dp                 data-parallel size; None if refused before it was known
    chunk_layers       per pipeline rank, the layers of each virtual chunk (T5: of the decoder)
    stage_parameters   with build: the parameters on one rank of each pipeline stage
    built_layers       with build, of a decoder: each layer's parts, softmax scale, window and RoPE
    vocab, padded_vocab, token_ids   with tokenizer: its sizes and its special tokens
    args, config       those of the requested names that the release has, with their values
The request {"parser": true} is answered with the rows of parser_rows.py instead.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from configurator.megatron.releases import series
from configurator.recipes.schema import MEGATRON_RELEASES
from tests.support.any_megatron import wheel_tree

WORKER = Path(__file__).with_name("worker.py")
WHEEL_RELEASES = MEGATRON_RELEASES[1:]  # the wheel of 0.16 has no command-line parser


def release_of(tree: Path) -> str:
    """Return the supported release of the series that a tree belongs to."""
    text = (tree / "megatron/core/package_info.py").read_text()
    found = "{}.{}".format(*re.findall(r"^(?:MAJOR|MINOR) = (\d+)", text, re.MULTILINE))
    return next(release for release in MEGATRON_RELEASES if series(release) == found)


def megatron_tree(release: str | None = None) -> Path | None:
    """Return a Megatron-LM checkout or an unpacked wheel that has the command-line parser.

    MEGATRON_TREE names a checkout, which then stands for its release and is the default.
    Without it, the default is the oldest wheel.
    """
    chosen = os.environ.get("MEGATRON_TREE")
    if chosen and release in (None, release_of(Path(chosen))):
        return Path(chosen)
    return wheel_tree(release or WHEEL_RELEASES[0])


def releases_at_hand() -> list[str]:
    """Return the releases that every test run has, and that of MEGATRON_TREE."""
    return [x for x in MEGATRON_RELEASES if x in WHEEL_RELEASES or megatron_tree(x)]


def ask_megatron(requests: list[dict], release: str | None = None) -> list[dict]:
    """Return one reply per request. Batch them: each call spends seconds importing torch."""
    tree = megatron_tree(release)
    if tree is None:
        raise RuntimeError(
            f"no tree of Megatron {release or ''}: scripts/test unpacks the wheels, and "
            "MEGATRON_TREE names a checkout"
        )
    # A subprocess, because the worker patches torch and imports its own megatron package.
    worker = subprocess.run(
        [sys.executable, str(WORKER), str(tree)],
        input="".join(json.dumps(request) + "\n" for request in requests),
        capture_output=True,
        env={**os.environ, "HF_HUB_OFFLINE": "1"},
        text=True,
        check=False,
    )
    replies = worker.stdout.splitlines()
    if worker.returncode or len(replies) != len(requests):
        raise RuntimeError(
            f"the Megatron worker exited with {worker.returncode} after {len(replies)} of "
            f"{len(requests)} replies:\n{worker.stderr[-4000:]}"
        )
    return [json.loads(reply) for reply in replies]
