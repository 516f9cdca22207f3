"""Telling logs from scripts and lists of flags, and reading a log's arguments."""

import os

import pytest

from configurator.review.source import looks_like_launched, read_launched
from configurator.shell.launch_line import NoLaunchFound
from tests.shell.test_reading import START, read  # noqa: F401


def log_block(prefix="", **values):
    rows = [f"  {name} {'.' * (48 - len(name))} {value}" for name, value in sorted(values.items())]
    lines = ["------------ arguments ------------", *rows, "------- end of arguments -------"]
    return "".join(f"{prefix}{line}\n" for line in lines)


LOGGED = {
    "add_bias_linear": False,
    "data_path": ["1", "/my data/a"],
    "empty": "",
    "lr": 1e-05,
    "num_layers": 32,
    "params_dtype": "torch.bfloat16",
    "save": None,
    "split": "969,30,1",
    "use_a_name_of_at_least_forty_eight_letters_and_no_dots": True,
    "world_size": 64,
}


@pytest.mark.parametrize("prefix", ["", "[default0]:", " 0: ", "\x1b[32m[rank0]:\x1b[0m", "n1: "])
def test_a_log_gives_its_first_block_of_arguments(prefix, tmp_path):
    log = tmp_path / "slurm.out"
    noise = "warning: loading ... done\n" * 50_000  # more than one piece
    log.write_text(noise + log_block(prefix, **LOGGED) + log_block(prefix, num_layers=1, other=1))
    os.truncate(log, 2**33)
    launched = read_launched(log, {})
    assert (launched.kind, launched.logged, launched.gpus) == ("log", LOGGED, 64)
    assert "several blocks" in launched.notes[0] and looks_like_launched(log)


def test_a_log_that_lacks_arguments_says_so(read):  # noqa: F811
    assert "cut short" in read(log_block(**LOGGED).rpartition("  save")[0]).notes[0]
    with pytest.raises(NoLaunchFound, match="a log without"):
        read(" [2025-01-01] iteration       10/    1000 | consumed samples: 80 |\n")
    with pytest.raises(NoLaunchFound, match="no block of arguments in its first 64 MiB"):
        read("NCCL INFO\n" * 110_000)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("text", [f"#!/bin/sh\nA=1\n{START} \\\n $A\n", "--a \\\n1\n", None])
def test_files_from_windows_read_the_same(text, encoding, read, tmp_path):  # noqa: F811
    text, file = text or log_block(**LOGGED), tmp_path / "job.txt"
    file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert looks_like_launched(file) and read_launched(file, {}) == read(text)
