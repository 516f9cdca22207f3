"""Reading a trial's logs."""

import json
import os
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from configurator.report.progress import progress_display
from configurator.tune import log_lines, log_numbers
from configurator.tune.log_numbers import samples_in
from configurator.tune.logs import result_of, samples
from configurator.tune.records import Metric
from configurator.tune.trial_outcome import Ending
from tests.support.warm_python import warm_python

DONE, FAILED, STOPPED = Ending(0, False, 9), Ending(1, False, 9), Ending(None, True, 9)
STEPS = "step_seconds=9\nstep_seconds=2\nstep_seconds=2\n"
CUDA_OOM = (
    "[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. If reserved "
    "but unallocated memory is large try setting max_split_size_mb to avoid fragmentation.  See "
    "documentation for Memory Management\n"
)
TORCHRUN = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"


@pytest.fixture
def log(tmp_path):
    def write(content, name="log.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [tmp_path / "log.txt", tmp_path / "metrics.jsonl"]

    return write


def result(files, ending=DONE, name=None):
    return result_of(files, Metric(name), 64, 1024, ending=ending, enough_samples=3)


def test_each_number_goes_to_its_name():
    for line, expected in {
        "step: 10 1.5 step/s loss: 3": {"step": 10, "step/s": 1.5, "loss": 3},
        "step: 10 step/s: 1.5e3 loss=-.5.": {"step": 10, "step/s": 1500, "loss": -0.5},
        "lm_loss: 1 train/loss: 2 loss_scale: 3 val-loss=4 top5loss=5": {"loss": None},
        "step: 10 loss scale: 1": {"loss": None, "loss scale": 1},
        "speed: 1.5 step/s ips: 12,345.5 tokens/s": {"step/s": 1.5, "ips": 12345.5},
        "9 tokens/s/gpu": {"tokens/s": None, "tokens/s/gpu": 9},
        "step 10 loss 3.2 lr 0.1": {"step": 10, "loss": 3.2, "lr": 0.1},
        "1.5 step/s 3.2 loss 7 acc": {"step/s": 1.5, "loss": 3.2, "acc": 7},
        '{"a.b": 1e-3, \'c\': \'2\', "axb": 5, "d": null}': {"a.b": 0.001, "c": 2, "d": None},
        "time (ms) [fwd]: 4 | x+: 5": {"time (ms) [fwd]": 4, "x+": 5},
        "3/9 [00:02<00:04,  1.50it/s, loss=tensor(2.5, device='cpu')]": {"it/s": 1.5, "loss": 2.5},
        "1 loss: nan 2 lr=inf 3 big=1e999 nan it/s": dict.fromkeys(["loss", "lr", "big", "it/s"]),
        "12:30:05 loss is low, time: 00:01:02": {"loss": None, "time": None},
    }.items():
        for name, value in expected.items():
            found = [sample.value for sample in samples_in([line, ""], name)]
            assert found == ([] if value is None else [value]), (line, name)


@settings(max_examples=40)
@given(
    st.text("ab/()[].*+\\é ", min_size=1, max_size=8).map("x{}y".format),
    st.floats(allow_nan=False, allow_infinity=False),
    st.sampled_from(["{0}: {1}", "{0}={1}", "{1} {0}", '"{0}": {1},']),
)
def test_any_name_and_any_number_are_read_back(name, value, form):
    lines = [f"step: 10 {form.format(name, value)} loss: 3", ""]
    assert [sample.value for sample in samples_in(lines, name)] == [value]


@pytest.mark.parametrize(
    "text",
    [
        " [2026-01-01 10:00:00.1] iteration        2/      10 | consumed samples:          128 | "
        "elapsed time per iteration (ms): 2500.0 | learning rate: 1.0E-04 |\n",
        " 0: Training epoch 0, iteration 1/9 | global_step: 1 | train_step_timing in s: 2.5 | x\n",
        "Epoch 0: :  2%| | 2/128 [00:47<49:46, global_step=1.000, train_step_timing in s=2.500]",
        "Epoch 0:  10%| 20/200 [16:40, train_loss=9.8, train_step_timing=2.5s]\n",
        "[NeMo I 2025-03-10 16:24:43 perf:42] train_step_timing in s: [9.0, 2.5, 2.5]\n",
    ],
)
def test_the_step_time_of_known_trainers(log, text):
    assert result(log(text))[:3] == ("ok", 2.5, 2.5)


def test_our_trainers_lines_and_its_metrics_which_are_preferred(log, capsys):
    records = [{"step": n, "loss": 3.0, "step_seconds": 1.2345} for n in (1, 2, 3)]
    with progress_display(0, 3) as show:
        for record in records:
            show(record)
    peak = "Peak memory: 61.5 GiB measured, 60.0 predicted. Step time: 1.23 s measured (median)\n"
    files = log(capsys.readouterr().out + peak)
    assert samples(files, Metric()) == [1.23] * 3
    log("\n".join(map(json.dumps, records))[:-4], "metrics.jsonl")
    assert samples(files, Metric()) == [1.2345] * 2
    assert result(files, STOPPED).status == "timeout"
    log("".join(f"{json.dumps(record)}\n" for record in records), "metrics.jsonl")
    assert result(files, name="loss") == ("ok", 3.0, 1.2345, 61.5, "")


def test_neither_warm_up_nor_a_pause_moves_the_average(log):
    times = [60, 30, 9, 2, 2, 50, 2, 2, 2]
    files = log("".join(f"step_seconds={seconds}\n" for seconds in times))
    assert samples(files, Metric()) == times and result(files).value == 2
    assert result(log("step_seconds=60\nstep_seconds=2")).value == 2


def test_the_unit_gives_the_step_time_only_where_it_is_plain(log):
    expected = {"step/s": 0.25, "it/s": 0.25, "train_steps_per_second": 0.25, "s/step": 4}
    expected |= {"ms/iter": 0.004, "samples/s": 16, "step time (s)": 4, "global tokens/s": 16384}
    expected |= {"interval_samples_per_second": 16, "interval_steps_per_second": 0.25}
    unclear = ["tokens/s", "samples/s/gpu", "eval_samples_per_second", "step_time", "ips"]
    for name, seconds in (expected | dict.fromkeys(unclear)).items():
        assert result(log(f"{name}: 4\n"), name=name)[:3] == ("ok", 4, seconds), name
    assert result(log("step/s: 0\n"), name="step/s")[:3] == ("ok", 0, None)


def test_a_step_counts_once_for_all_ranks_and_all_drawings_of_a_bar(log):
    for prefix in ("[rank{}]: ", "[default{}]:", " {}: ", "[1,{}]<stdout>:"):
        text = "".join(f"{prefix.format(rank)}x={step}\n" for step in (1, 2) for rank in range(4))
        assert samples(log(text), Metric("x")) == [1, 2]
    assert samples(log("1: x=5\n2: x=6\n"), Metric("x")) == [5, 6]
    bar = "".join(f"\r{n}/9 [00:01<00:08, x={x}]" for n, x in [(1, 5), (1, 5), (2, 5), (2, 6)])
    assert samples(log(bar), Metric("x")) == [5, 6]
    bar = "\r1/9 [00:04<00:32,  4.00s/it]\r2/9 [00:05<00:08,  1.25it/s]"
    assert samples(log(bar), Metric("it/s")) == [0.25, 1.25]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "latin-1"])
def test_encodings_colours_and_a_cut_line(log, encoding):
    text = "é \x1b[1mx\x1b[0m: \x1b[36m12.5\x1b[0m\r\nx: nan\r\nx: 13.5\rx: 1.4e"
    assert samples(log(text.encode(encoding)), Metric("x")) == [12.5, 13.5]


@pytest.mark.parametrize(
    "cap",
    [
        (log_lines, "END_BYTES", 1000),
        (log_lines, "END_LINES", 120),
        (log_numbers, "END_MENTIONS", 120),
    ],
)
def test_a_huge_log_is_read_at_its_ends(log, monkeypatch, cap):
    monkeypatch.setattr(*cap)
    files = log("x=12345\n" * 1000 + "y" + CUDA_OOM)
    found = samples(files, Metric("x"))
    assert set(found) == {12345} and 200 < len(found) <= 250
    assert result(files, FAILED).status == "oom"


def test_what_is_no_file_is_no_log(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    found = result([tmp_path, tmp_path / "pipe", tmp_path / "missing"], None)
    assert (found.status, found.detail) == ("no_metric", "There is no log.")


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.binary(max_size=300), st.integers(1, 30))
def test_garbage_gives_a_short_printable_detail(log, garbage, times):
    found = result(log(b"ValueError: " + garbage * times), FAILED)
    assert found.status == "crash" and len(found.detail) < 3000
    assert all(line.isprintable() for line in found.detail.split("\n"))


def test_every_way_to_run_out_of_memory(log):
    for line in [
        CUDA_OOM,
        "RuntimeError: CUDA error: out of memory",
        "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 20.00 MiB",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "n1:7:7 [0] include/alloc.h:102 NCCL WARN Cuda failure 2 'out of memory'",
        "Failed to CUDA calloc 10485760 bytes",
        "Out of memory error on GPU 0. Cannot allocate 1.0GB memory on GPU 0",
        "RuntimeError: [enforce fail at alloc_cpu.cpp:127] DefaultCPUAllocator: can't allocate "
        "memory: you tried to allocate 4 bytes.",
        "MemoryError",
        "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.",
        "slurmstepd: error: Detected 2 oom-kill event(s) in step 7.batch cgroup.",
    ]:
        for ending in (FAILED, STOPPED, None):
            found = result(log(f"{STEPS}{line.strip()}\n{TORCHRUN}"), ending)
            assert found.status == "oom" and found.value is None, (line, ending)
            assert line[10:40] in found.detail.split("\n")[0]


@pytest.mark.parametrize(
    ("text", "ending", "status", "cause"),
    [
        (CUDA_OOM + STEPS, DONE, "ok", ""),
        (CUDA_OOM + STEPS, None, "ok", ""),
        (CUDA_OOM + STEPS + TORCHRUN, FAILED, "oom", "CUDA out of memory"),
        (CUDA_OOM, DONE, "oom", "CUDA out of memory"),
        ("If you see CUDA out of memory, lower the batch\n", DONE, "no_metric", "no step time"),
        ("    except torch.OutOfMemoryError:\nKeyError: 'a'\n", FAILED, "crash", "KeyError"),
        (f"Got CUDA out of memory\n{STEPS}KeyError: 'a'\n", FAILED, "crash", "KeyError"),
        ("KeyError: 'a'\n\nDuring handling of the above\nOSError: b\n", FAILED, "crash", "OSError"),
        ("OSError: Connection reset by peer\nKeyError: 1\n", FAILED, "crash", "KeyError"),
        (STEPS, FAILED, "crash", "Exit code 1."),
        (STEPS, Ending(-9, False, 9), "crash", "Killed by SIGKILL. SIGKILL often means"),
        (f"{TORCHRUN}traceback : Signal 9 (SIGKILL) received", FAILED, "crash", "out of memory"),
        (STEPS, STOPPED, "ok", ""),
        ("step_seconds=9\n", STOPPED, "timeout", "after 9 s, with 1 of the 3 values"),
        (STEPS, Ending(None, False, 9, "OUT_OF_MEMORY"), "oom", "Slurm ended"),
        (STEPS, Ending(0, False, 9, "NODE_FAIL"), "crash", "NODE_FAIL"),
        ("step_seconds=nan\nstep_seconds=0\n", DONE, "no_metric", "no step time"),
        (f"{STEPS}KeyError: 'a'\n", None, "crash", "KeyError"),
        (f"{STEPS}KeyError: 'a'\n*** STEP 7.0 ON n CANCELLED AT 1 ***", None, "crash", "KeyError"),
        (f"{STEPS}Exception ignored in: <f>\nTraceback\n  File\nKeyError: 1\n", None, "ok", ""),
        (f"{STEPS}d: error: *** JOB 7 ON n CANCELLED AT 1 DUE TO TIME LIMIT ***", None, "ok", ""),
        ("d: error: *** JOB 7 ON n CANCELLED AT 1 DUE TO TIME LIMIT ***", None, "timeout", "0 of"),
    ],
)
def test_statuses(log, text, ending, status, cause):
    found = result(log(text), ending)
    assert found.status == status and cause in found.detail.split("\n")[0]


@pytest.mark.slow
def test_under_torchrun_the_error_is_shown_and_not_the_report_after_it(log, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("raise ValueError('30 layers, 4 stages')")
    words = [warm_python(), "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    words += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", script]
    printed = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout
    assert b"ChildFailedError" in printed
    cause, *lines = result(log(printed), FAILED).detail.split("\n")
    assert cause == "Exit code 1: ValueError: 30 layers, 4 stages"
    assert lines[-1] == "ValueError: 30 layers, 4 stages"
