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

import atexit
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from configurator.megatron.releases import series
from configurator.recipes.schema import MEGATRON_RELEASES
from tests.support.any_megatron import wheel_tree

WORKER = Path(__file__).with_name("worker.py")
WHEEL_RELEASES = MEGATRON_RELEASES[1:]  # the wheel of 0.16 has no command-line parser
_OFFLINE = {"HF_HUB_OFFLINE": "1"}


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


class _Server:
    """A running fork_server.py. A subprocess, since it patches torch and has its own megatron."""

    def __init__(self, tree: Path):
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115 - open until stop()
        self.process = subprocess.Popen(
            [sys.executable, WORKER.with_name("fork_server.py"), tree],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env={**os.environ, **_OFFLINE},
            text=True,
        )

    def run(self, script: Path, stdin: str) -> subprocess.CompletedProcess:
        """Run a worker in the caller's present folder and environment."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "stdin").write_text(stdin)
            order = {"script": script, "folder": folder, "cwd": Path.cwd()}
            order["env"] = {**os.environ, **_OFFLINE}
            print(json.dumps(order, default=str), file=self.process.stdin, flush=True)
            if not (code := self.process.stdout.readline()):
                self.log.seek(0)
                raise RuntimeError(f"the Megatron server ended:\n{self.log.read()[-4000:]}")
            printed = [Path(folder, name).read_text() for name in ("stdout", "stderr")]
        return subprocess.CompletedProcess(script, int(code), *printed)

    def stop(self) -> None:
        with self.process, self.log:
            self.process.terminate()


_servers: dict[Path, _Server] = {}


@atexit.register
def _stop_servers() -> None:
    while _servers:
        _servers.popitem()[1].stop()


def ask_megatron(
    requests: list[dict], release: str | None = None, *, script: Path = WORKER
) -> list[dict]:
    """Return one reply per request. Nothing of one call is left for the next.

    Only the first call for a release spends seconds on importing it. `script` is another worker.
    """
    tree = megatron_tree(release)
    if tree is None:
        raise RuntimeError(
            f"no tree of Megatron {release or ''}: scripts/test unpacks the wheels, and "
            "MEGATRON_TREE names a checkout"
        )
    tree = tree.resolve()
    if tree not in _servers:
        _servers[tree] = _Server(tree)
    try:
        worker = _servers[tree].run(script, "".join(json.dumps(x) + "\n" for x in requests))
    except BaseException:  # or the next call would get this one's answer
        _servers.pop(tree).stop()
        raise
    replies = worker.stdout.splitlines()
    if worker.returncode or len(replies) != len(requests):
        raise RuntimeError(
            f"the Megatron worker exited with {worker.returncode} after {len(replies)} of "
            f"{len(requests)} replies:\n{worker.stderr[-4000:]}"
        )
    return [json.loads(reply) for reply in replies]
