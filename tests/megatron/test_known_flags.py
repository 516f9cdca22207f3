"""The table of each release's flags."""

import pytest

from configurator.megatron.known_flags import TABLE_FILE, gone_flags, known_flags, oldest_release
from tests.support.real_megatron.flag_table import table_text


@pytest.mark.slow
def test_the_table_is_that_of_each_releases_parser():
    assert TABLE_FILE.read_text() == table_text()


def test_defaults_are_those_of_the_release():
    for flag, before, first, after in (
        ("--moe-grouped-gemm", ("0.20.1", "False"), "0.21.0", "True"),
        ("--moe-token-dispatcher-type", ("0.20.1", "allgather"), "0.21.0", "alltoall"),
        (
            "--data-parallel-sharding-strategy",
            ("0.17.1", "no_shard"),
            "0.18.2",
            "optim_grads_params",
        ),
    ):
        assert known_flags(before[0])[flag].default == before[1]
        assert known_flags(first)[flag].default == after


@pytest.mark.parametrize(
    ("words", "release", "gone"),
    [
        ("--bf16 --legacy-tokenizer", "0.16.1", []),
        ("--bf16 --legacy-tokenizer", "0.17.1", ["--legacy-tokenizer"]),
        ("--eval-global-batch-size=8", "0.17.1", ["--eval-global-batch-size"]),
        ("--rampup-batch-size 8 8 80", "0.17.1", []),
        ("--rampup-batch-size 8 8 80", "0.18.2", ["--rampup-batch-size"]),
        ("--optimizer lion", "0.16.1", ["--optimizer lion"]),
        ("--optimizer=lion --optimizer adam", "0.16.1", ["--optimizer lion"]),
        ("--optimizer lion", "0.17.1", []),
        ("--of-a-fork 3 --optimizer of-a-fork --batch-size 4 model.x=1", "0.21.0", []),
    ],
)
def test_gone_flags_are_those_of_other_releases(words, release, gone):
    assert gone_flags(words.split(), release) == gone


def test_the_oldest_release_is_the_first_that_lacks_the_fewest_flags():
    assert oldest_release(["--bf16", "--of-a-fork"]) == "0.16.1"
    assert oldest_release(["--no-moe-grouped-gemm"]) == "0.21.0"
    assert oldest_release(["--legacy-tokenizer", "--chat-template=x", "--nvtx-ranges"]) == "0.18.2"
