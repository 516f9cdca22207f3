"""What `check` says of flags that Megatron refuses, or accepts and then runs wrongly."""

import json
from pathlib import Path

import pytest

from tests.support.launch_scripts import GPT, PP, TP, imported, write_script

RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"
SHARDED = f"--use-distributed-optimizer {RESHARDABLE}"
VPP = "--num-virtual-stages-per-pipeline-rank 2"
NO_OVERLAP = "--no-overlap-p2p-communication"


def checked(configure, flags, gpus=8):
    (result,) = json.loads(configure("check format=json", write_script(flags, gpus)).out)["files"]
    return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "tp", "problem"),
    [
        ("--hidden-size 3072 --num-attention-heads 24", 3, "needs tp of 2, 4, 8, 16 or 32: at 3"),
        ("--hidden-size 2064 --num-attention-heads 6", 2, "multiple of 32, not 2064"),
        ("--hidden-size 3072 --num-attention-heads 24", 2, None),
    ],
)
def test_tp_overlap_needs_a_kernel_of_transformer_engine(configure, shape, tp, problem):
    job = f"{GPT} {shape} --seq-length 1536 --global-batch-size 240 {TP} {tp} --sequence-parallel"
    result = checked(configure, f"{job} --tp-comm-overlap", gpus=6)
    assert [problem in text for text in result["problems"]] == ([True] if problem else [])
    if problem:
        assert result["change"]["flags"] == {"--tp-comm-overlap": None}


@pytest.mark.slow
def test_the_search_overlaps_tp_on_request_only_where_there_is_a_kernel(configure):
    line = "model=gpt3 size=175 gpus=72 gpu=gb200 seq=6144 tp=[3,6,8] top=20 format=json"
    free, bound = (configure(f"{line} {x}").json for x in ("", "extra_args=--tp-comm-overlap"))
    assert {x["layout"]["tp"] for x in free["candidates"]} - {8}
    assert {x["layout"]["tp"] for x in bound["candidates"]} == {8}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "gpus", "warning"),
    [
        (f"{PP} 4 {VPP}", 8, f"NaN gradients. Upgrade to 0.18.0, or add {NO_OVERLAP}."),
        (f"{PP} 2 {VPP}", 8, "NaN gradients. Upgrade to 0.18.0, or go without virtual stages."),
        (f"{PP} 4 {VPP} {NO_OVERLAP}", 8, None),
        (f"{PP} 4", 8, None),
        (SHARDED, 24, "shifted optimizer state, since dp x cp = 24"),
        (f"{SHARDED} --context-parallel-size 2 {TP} 2", 24, "dp x cp = 12 does not divide 128"),
        (SHARDED, 16, None),
        (f"{SHARDED} {PP} 3", 24, None),
        (RESHARDABLE, 24, None),
    ],
)
def test_megatrons_own_bugs_are_warned_of_and_fail_nothing(configure, flags, gpus, warning):
    result = checked(configure, f"{GPT} --global-batch-size 384 {flags}", gpus)
    warnings = [note for note in result["notes"] if note.startswith("Warning")]
    assert result["status"] == "ok"
    assert [warning in text for text in warnings] == ([True] if warning else [])


@pytest.mark.slow
def test_our_own_jobs_get_neither_warning(configure):
    line = f"model=gpt3_126m gpus=24 tp=1 cp=1 pp=2 vpp=2 zero=1 extra_args={RESHARDABLE}"
    assert configure(f"{line} top=1 out=job").code == 0
    code, out, _ = configure("check job job/launch.sh")
    assert code == 0 and "NaN" not in out and "shifted" not in out


def test_a_launch_file_with_the_flag_that_we_do_not_emit_is_warned_of(configure, monkeypatch):
    configure("model=gpt3_126m gpus=24 tp=1 cp=1 pp=1 zero=1 engine=megatron-lm top=1 out=job")
    script = Path("job/launch.sh")
    script.write_text(script.read_text().replace("  --bf16\n", f"  --bf16\n  {RESHARDABLE}\n"))
    monkeypatch.setattr("configurator.review.passthrough.emitted_flags", lambda _: {})
    assert "shifted optimizer state" in imported(script).bug_warnings[0]
